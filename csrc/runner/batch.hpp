// Kernels that build a step's inputs from the per-request state, and fold its results back in. That
// state has one slot per request, and `idx_mapping` maps a row of the batch to its slot.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Copies the next prompt tokens of each request that is still prefilling into input_ids. Each
// work-group takes one row of the batch.
template <class C>
struct PrefillInputs {
  Out<i32> input_ids;    // [tokens]
  Out<i32> upcoming;     // [lookahead, slots]: the prompt tokens after this chunk
  In<i64> idx_mapping;   // [requests]
  In<i32> cu_q_lens;     // [requests + 1]
  In<i32> history;       // [slots, longest]: every token of each request
  In<i32> prefill_lens;  // [slots]
  In<i32> computed;      // [slots]
  i64 upcoming_stride;
  i64 history_stride;
  i32 lookahead;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 request = idx_mapping[group_id()];
    const int left = prefill_lens[request] - computed[request];
    if (left <= 0) return;
    const int start = cu_q_lens[group_id()], length = cu_q_lens[group_id() + 1] - start;
    const In<i32> from = history + request * history_stride + computed[request];
    for (int i = thread_id(); i < length; i += thread_count()) input_ids[start + i] = from[i];
    for (int i = thread_id(); i < lookahead; i += thread_count()) {
      upcoming[i * upcoming_stride + request] = length + i < left ? from[length + i] : 0;
    }
  }
};

// Computes each token's position and each row's sequence length, and zeroes the lengths of the
// padding rows. Each work-group takes one row of the batch.
template <class C>
struct Positions {
  Out<i64> positions;   // [tokens]
  Out<i32> seq_lens;    // [capacity]
  In<i64> idx_mapping;  // [requests]
  In<i32> cu_q_lens;    // [requests + 1]
  In<i32> computed;     // [slots]
  i32 requests;
  i32 capacity;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id();
    if (row == 0) {
      for (int i = requests + thread_id(); i < capacity; i += thread_count()) seq_lens[i] = 0;
    }
    if (row >= requests) return;
    const int start = cu_q_lens[row], length = cu_q_lens[row + 1] - start;
    const int first_position = computed[idx_mapping[row]];
    if (thread_id() == 0) seq_lens[row] = first_position + length;
    for (int i = thread_id(); i < length; i += thread_count()) {
      positions[start + i] = first_position + i;
    }
  }
};

// Computes the M-RoPE positions along each axis. Those of a prompt are stored, and later ones are
// the plain positions plus the request's shift. Each work-group takes one row of the batch.
template <class C>
struct AxisPositions {
  Out<i64> out;          // [axes, tokens]
  In<i32> of_prompts;    // [slots, axes, longest]
  In<i32> shifts;        // [slots]
  In<i64> idx_mapping;   // [requests]
  In<i32> cu_q_lens;     // [requests + 1]
  In<i32> prefill_lens;  // [slots]
  In<i64> positions;     // [tokens]
  i64 out_stride;
  i64 longest;
  i32 axes;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 request = idx_mapping[group_id()];
    const int end = cu_q_lens[group_id() + 1];
    for (int i = cu_q_lens[group_id()] + thread_id(); i < end; i += thread_count()) {
      const i64 position = positions[i];
      for (int axis = 0; axis < axes; ++axis) {
        out[axis * out_stride + i] = position < prefill_lens[request]
                                         ? of_prompts[(request * axes + axis) * longest + position]
                                         : position + shifts[request];
      }
    }
  }
};

// Writes the last sampled token and the draft tokens of each decoding request into input_ids, and
// lists the tokens that need logits. Each thread takes one row of the batch.
template <class C>
struct DecodeInputs {
  Out<i32> input_ids;       // [tokens]
  Out<i64> logits_indices;  // [rows of logits]
  In<i64> idx_mapping;      // [requests]
  In<i64> last_sampled;     // [slots]
  In<i64> drafts;           // [slots, steps]
  In<i32> cu_q_lens;        // [requests + 1]
  In<i32> seq_lens;         // [requests]
  In<i32> prefill_lens;     // [slots]
  In<i32> cu_logits;        // [requests + 1]
  i64 drafts_stride;
  i32 requests;
  i32 sampled_per_step;  // 0 or 1

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const int count = cu_logits[row + 1] - cu_logits[row], first = cu_q_lens[row + 1] - count;
    for (int i = 0; i < count; ++i) logits_indices[cu_logits[row] + i] = first + i;
    const i64 request = idx_mapping[row];
    const int generated = seq_lens[row] - prefill_lens[request];
    if (generated <= 0) return;
    if (sampled_per_step && generated >= count) input_ids[first] = last_sampled[request];
    for (int i = sampled_per_step; i < count; ++i) {
      input_ids[first + i] = drafts[request * drafts_stride + i - sampled_per_step];
    }
  }
};

// Counts each request's rejected draft tokens. A request in the middle of its prompt has sampled
// nothing and rejected nothing. Each thread takes one row of the batch.
template <class C>
struct CountSampled {
  Out<i32> sampled;      // [requests], updated in place
  Out<i32> rejected;     // [requests]
  In<i64> idx_mapping;   // [requests]
  In<i32> seq_lens;      // [requests]
  In<i32> prefill_lens;  // [slots]
  In<i32> cu_logits;     // [requests + 1]
  i32 requests;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const bool prompt_done = seq_lens[row] >= prefill_lens[idx_mapping[row]];
    rejected[row] = prompt_done ? cu_logits[row + 1] - cu_logits[row] - sampled[row] : 0;
    if (!prompt_done) sampled[row] = 0;
  }
};

// Appends the sampled tokens to each request's history, and advances its count of computed tokens.
// Each thread takes one row of the batch.
template <class C>
struct PostUpdate {
  Out<i32> computed;       // [slots]
  Out<i64> last_sampled;   // [slots]
  Out<i32> history;        // [slots, longest]
  Out<i32> history_lens;   // [slots]
  Out<i32> output_counts;  // [slots, vocabulary] or null
  In<i64> idx_mapping;     // [requests]; negative for a request that has finished
  In<i64> tokens;          // [requests, most sampled]
  In<i32> sampled;         // [requests]; null when nothing was sampled
  In<i32> rejected;        // [requests]; null with `sampled`
  In<i32> cu_q_lens;       // [requests + 1]; null when the step's tokens are already counted
  i64 history_stride;
  i64 counts_stride;
  i64 tokens_stride;
  i32 requests;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests || idx_mapping[row] < 0) return;
    const i64 request = idx_mapping[row];
    if (cu_q_lens) computed[request] += cu_q_lens[row + 1] - cu_q_lens[row];
    if (!sampled) return;
    computed[request] -= rejected[row];
    for (int i = 0; i < sampled[row]; ++i) {
      const i64 token = tokens[row * tokens_stride + i];
      history[request * history_stride + history_lens[request]++] = token;
      last_sampled[request] = token;
      if (output_counts) ++output_counts[request * counts_stride + token];
    }
  }
};

}  // namespace arc
