// The bookkeeping of speculative decoding. A row of the batch has 1 + drafts rows of logits, from
// cu_logits[row] on. Unless noted, a thread takes a row of the batch.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

// The request of each row of logits, and how many drafts precede it.
template <class C>
struct ExpandRows {
  Out<i64> owners;
  Out<i32> depths;
  In<i64> idx_mapping;
  In<i32> cu_logits;
  i32 requests;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    for (int i = cu_logits[row]; i < cu_logits[row + 1]; ++i) {
      owners[i] = idx_mapping[row];
      depths[i] = i - cu_logits[row];
    }
  }
};

// The input token and the position of each row of logits, a thread each. The scheduler may pad the
// last token of a prompt with drafts that nobody proposed; those become -1.
template <class C>
struct GatherDrafts {
  Out<i32> inputs;
  Out<i64> input_positions;
  In<i64> idx_mapping;
  In<i32> depths;
  In<i64> logits_indices;
  In<i32> input_ids;
  In<i64> positions;
  In<i32> prefill_lens;
  i32 requests;  // rows of logits

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const i64 token = logits_indices[row], position = positions[token];
    const bool padding = depths[row] > 0 && position - depths[row] < prefill_lens[idx_mapping[row]];
    inputs[row] = padding ? -1 : input_ids[token];
    input_positions[row] = position;
  }
};

// Keeps the model's own draws up to the first that differs from its draft. A draft is one fixed
// token, so that is rejection sampling: it is kept with its probability, and otherwise the draw
// comes from the rest of the distribution.
template <class C>
struct AcceptDrafts {
  Out<i64> tokens;  // [requests, most]
  Out<i32> counts;
  In<i64> draws;   // for each row of logits
  In<i32> inputs;  // likewise
  In<i32> cu_logits;
  i32 requests;
  i32 most;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const int first = cu_logits[row], end = cu_logits[row + 1];
    int count = 1;
    while (first + count < end && draws[first + count - 1] == inputs[first + count]) ++count;
    for (int i = 0; i < most; ++i) tokens[row * most + i] = i < count ? draws[first + i] : -1;
    counts[row] = count;
  }
};

// Drafts what followed the latest of the longest earlier occurrences of the history's end, or
// repeats the last token. A work-group a row.
template <class C>
struct LookUpNgrams {
  Out<i64> drafts;  // [requests, count]
  In<i64> idx_mapping;
  In<i32> history;  // [slots, longest]
  In<i32> history_lens;
  In<i64> last_sampled;
  i64 history_stride;
  i32 shortest;
  i32 longest;
  i32 count;

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const i64 request = idx_mapping[group_id()];
    const In<i32> tokens = history + request * history_stride;
    const int length = history_lens[request];
    int best = 0, next = 0;
    for (int end = shortest + thread_id(); end < length; end += thread_count()) {
      int n = 0;
      while (n < min(longest, end) && tokens[end - 1 - n] == tokens[length - 1 - n]) ++n;
      if (n >= best) best = n, next = end;
    }
    const int overall = group_max(best, local);
    next = group_max(best == overall ? next : 0, local);
    for (int i = thread_id(); i < count; i += thread_count()) {
      const bool found = overall >= shortest && next + i < length;
      drafts[group_id() * count + i] = found ? tokens[next + i] : last_sampled[request];
    }
  }
};

// The inputs of an MTP head's first pass: the step's tokens moved up by one, so that each position
// has the token after it. Rejected ones stay as padding that nothing attends to. A work-group a
// row.
template <class C>
struct ShiftInputs {
  Out<i32> shifted;
  Out<i64> shifted_positions;
  Out<i64> last_indices;  // [requests]: the token that drafts
  Out<i64> draft_step;
  In<i64> idx_mapping;
  In<i32> cu_q_lens;
  In<i32> input_ids;
  In<i64> positions;
  In<i32> sampled;
  In<i32> rejected;
  In<i64> last_sampled;
  In<i32> upcoming;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id(), end = cu_q_lens[row + 1], last = end - 1 - rejected[row];
    const i64 request = idx_mapping[row];
    const int newest = sampled[row] > 0 ? last_sampled[request] : upcoming[request];
    for (int i = cu_q_lens[row] + thread_id(); i < end; i += thread_count()) {
      shifted[i] = i < last ? input_ids[i + 1] : newest;
      shifted_positions[i] = positions[i];
    }
    if (thread_id() != 0) return;
    last_indices[row] = last;
    if (row == 0) *draft_step = 0;
  }
};

// Makes each row's newest draft the one input of the MTP head's next pass.
template <class C>
struct FeedDraft {
  Out<i32> input_ids;
  Out<i64> positions;
  Out<i32> seq_lens;
  Out<i32> cu_q_lens;
  Out<i64> drafts;     // [requests, steps], or null when it is there already
  In<i64> draft_step;  // its column
  In<i64> newest;
  In<i32> known_lens;
  In<i32> rejected;  // or null
  In<i32> limit;     // the longest sequence, or null for `longest`
  i64 drafts_stride;
  i64 newest_stride;
  i32 requests;
  i32 longest;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    input_ids[row] = newest[row * newest_stride];
    if (drafts) drafts[row * drafts_stride + *draft_step] = input_ids[row];
    seq_lens[row] =
        min(known_lens[row] - (rejected ? rejected[row] : 0) + 1, limit ? *limit : longest);
    positions[row] = seq_lens[row] - 1;
    cu_q_lens[row + 1] = row + 1;
    if (row == 0) cu_q_lens[0] = 0;
  }
};

// The column of each row's recurrent state (see gdn/sequence.hpp). A step that starts before the
// end of the request's last one follows rejected drafts.
template <class C>
struct LocateStates {
  Out<i32> sources;
  Out<i32> last_steps;  // [slots, 2]: where each request's last step began and ended
  In<i64> idx_mapping;
  In<i32> cu_q_lens;
  In<i32> seq_lens;
  i32 requests;
  i32 page_tokens;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const Out<i32> last = last_steps + 2 * idx_mapping[row];
    const int end = seq_lens[row], begin = end - (cu_q_lens[row + 1] - cu_q_lens[row]);
    sources[row] = begin < last[1] ? state_column(last[1], page_tokens) + begin - last[0]
                                   : state_column(begin, page_tokens);
    last[0] = begin;
    last[1] = end;
  }
};

}  // namespace arc
