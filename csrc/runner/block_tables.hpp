// The model runner's block tables. There is one table per KV cache group, reached through a tensor
// of addresses. Those are unsigned, because device addresses can exceed 2^63.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Copies staged runs of 32-bit or 64-bit values into rows of one tensor, or of several. Each
// work-group takes one run.
template <class C>
struct ApplyWrites {
  Out<void> single;   // the destination; null when there are several
  In<u64> addresses;  // [tensors]
  In<i64> strides;    // [tensors]
  In<i32> tensor_of;  // [runs]
  In<i32> row_of;     // [runs]
  In<i32> start_of;   // [runs]
  In<i32> ends;       // [runs]: where each ends in `contents`
  In<void> contents;  // the values of all runs, end to end
  i64 single_stride;
  i32 value_words;  // 2 for 64-bit values

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int run = group_id(), begin = run > 0 ? ends[run - 1] : 0;
    const Out<u32> tensor = single ? static_cast<Out<u32>>(single)
                                   : reinterpret_cast<Out<u32>>(addresses[tensor_of[run]]);
    const i64 stride = single ? single_stride : strides[tensor_of[run]];
    const Out<u32> to = tensor + (row_of[run] * stride + start_of[run]) * value_words;
    const In<u32> from = static_cast<In<u32>>(contents) + i64(begin) * value_words;
    const int words = (ends[run] - begin) * value_words;
    for (int i = thread_id(); i < words; i += thread_count()) to[i] = from[i];
  }
};

// Copies the requests' block tables into batch order. Padding rows, and pages that a sliding window
// has left behind, point to the null page. Each work-group takes one row of one KV cache group.
template <class C>
struct GatherBlockTables {
  In<i64> idx_mapping;   // [requests]
  In<u64> sources;       // [groups]
  In<u64> destinations;  // [groups]
  In<i64> strides;       // [groups]
  In<i32> page_counts;   // [groups, request slots]
  In<i32> computed;      // [request slots], or null to keep every page
  In<i32> reaches;       // [groups]: how many tokens a window looks back; 0 without one
  In<i32> page_sizes;    // [groups]
  i64 page_counts_stride;
  i32 requests;
  i32 rows;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int group = u32(group_id()) / rows, row = group_id() - group * rows;
    const i64 stride = strides[group];
    const Out<i32> to = reinterpret_cast<Out<i32>>(destinations[group]) + row * stride;
    const i64 request = row < requests ? idx_mapping[row] : 0;
    const In<i32> from = reinterpret_cast<In<i32>>(sources[group]) + request * stride;
    int count = stride, first_kept = stride;
    if (row < requests) {
      count = page_counts[group * page_counts_stride + request];
      const bool windowed = computed && reaches[group] > 0;
      first_kept = windowed ? max(computed[request] - reaches[group], 0) / page_sizes[group] : 0;
    }
    for (int i = thread_id(); i < count; i += thread_count()) to[i] = i < first_kept ? 0 : from[i];
  }
};

// Computes the KV cache slot of every token. Each work-group takes one request of one KV cache
// group, and one more per group fills the slots after the last token with `padding`.
template <class C>
struct SlotMappings {
  Out<i64> slots;       // [groups, capacity]
  In<i64> idx_mapping;  // [requests]; negative for a dummy
  In<i32> cu_q_lens;    // [requests + 1]
  In<i64> positions;    // [tokens]
  In<u64> tables;       // [groups]
  In<i64> strides;      // [groups]
  In<i32> page_sizes;   // [groups]
  In<bool> enabled;     // [groups]
  i64 slots_stride;
  i32 capacity;
  i32 requests;
  i32 padding;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int group = u32(group_id()) / (requests + 1), row = group_id() - group * (requests + 1);
    const i64 request = row < requests && enabled[group] ? idx_mapping[row] : -1;
    const In<i32> table = reinterpret_cast<In<i32>>(tables[group]) + request * strides[group];
    const int end = row < requests ? cu_q_lens[row + 1] : capacity;
    const u32 page_size = page_sizes[group];
    for (int i = cu_q_lens[row] + thread_id(); i < end; i += thread_count()) {
      i64 slot = padding;
      if (request >= 0) {
        const u32 position = positions[i];
        slot = i64(table[position / page_size]) * page_size + position % page_size;
      }
      slots[group * slots_stride + i] = slot;
    }
  }
};

// Moves a batch in which every request decodes `width` tokens on to its next step: its last token,
// and then its drafts. It does the work of Positions, AxisPositions, DecodeInputs and SlotMappings,
// and leaves the padding rows as they are. Each thread takes one token of one KV cache group.
template <class C>
struct AdvanceDecode {
  Out<i32> input_ids;       // [requests * width]
  Out<i64> positions;       // [requests * width]
  Out<i64> axis_positions;  // [axes, capacity]; null with no axes
  Out<i32> seq_lens;        // [requests]
  Out<i64> slots;           // [groups, capacity]; the rows of disabled groups are not written
  In<i64> idx_mapping;      // [requests]
  In<i32> computed;         // [request slots]
  In<i64> last_sampled;     // [request slots]
  In<i64> drafts;           // [request slots, width - 1]
  In<i32> shifts;           // [request slots]: of the M-RoPE positions; null with no axes
  In<u64> tables;           // [groups]
  In<i64> strides;          // [groups]
  In<i32> page_sizes;       // [groups]
  In<bool> enabled;         // [groups]
  i64 axes_stride;
  i64 slots_stride;
  i32 requests;
  i32 width;
  i32 groups;
  i32 axes;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * thread_count() + thread_id();
    const u32 tokens = requests * width, group = index / tokens, token = index - group * tokens;
    const u32 row = token / width, depth = token - row * width;
    if (group >= groups) return;
    const i64 request = idx_mapping[row];
    const u32 position = computed[request] + depth, page_size = page_sizes[group];
    if (enabled[group]) {
      const In<i32> table = reinterpret_cast<In<i32>>(tables[group]) + request * strides[group];
      slots[group * slots_stride + token] =
          i64(table[position / page_size]) * page_size + position % page_size;
    }
    if (group > 0) return;
    input_ids[token] = depth ? drafts[request * (width - 1) + depth - 1] : last_sampled[request];
    positions[token] = position;
    if (depth == 0) seq_lens[row] = position + width;
    for (int axis = 0; axis < axes; ++axis) {
      axis_positions[axis * axes_stride + token] = i64(position) + shifts[request];
    }
  }
};

}  // namespace arc
