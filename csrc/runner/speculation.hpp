// The bookkeeping of speculative decoding. A row of the batch has 1 + drafts rows of logits, from
// cu_logits[row] on.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

// Finds the request slot of each row of logits, and how many draft tokens precede it. Each thread
// takes one row of the batch.
template <class C>
struct ExpandRows {
  Out<i64> owners;      // [rows of logits]
  Out<i32> depths;      // [rows of logits]
  In<i64> idx_mapping;  // [requests]
  In<i32> cu_logits;    // [requests + 1]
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

// Gathers the input token and the position of each row of logits. The scheduler may pad the last
// token of a prompt with drafts that were never proposed, and those become -1. Each thread takes
// one row of logits.
template <class C>
struct GatherDrafts {
  Out<i32> inputs;           // [rows of logits]
  Out<i64> input_positions;  // [rows of logits]
  In<i64> idx_mapping;       // [rows of logits]
  In<i32> depths;            // [rows of logits]
  In<i64> logits_indices;    // [rows of logits]
  In<i32> input_ids;         // [tokens]
  In<i64> positions;         // [tokens]
  In<i32> prefill_lens;      // [slots]
  i32 requests;              // the number of rows of logits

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

// Keeps the target model's own samples up to and including the first that differs from its draft. A
// draft is one fixed token, so this is exact rejection sampling: the draft is accepted with its
// probability, and otherwise the sample comes from the rest of the distribution. Each thread takes
// one row of the batch.
template <class C>
struct AcceptDrafts {
  Out<i64> tokens;    // [requests, most], padded with -1
  Out<i32> counts;    // [requests]
  Out<i32> nans;      // [requests]: the most of any of its rows; or null
  In<i32> row_nans;   // [rows of logits]: the NaNs in each
  In<i64> draws;      // [rows of logits]: the target model's samples
  In<i32> inputs;     // [rows of logits], from GatherDrafts
  In<i32> cu_logits;  // [requests + 1]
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
    if (!nans) return;
    int worst = 0;
    for (int i = first; i < end; ++i) worst = max(worst, row_nans[i]);
    nans[row] = worst;
  }
};

// The n-gram drafter. It finds the longest suffix of the history, of `shortest` to `longest`
// tokens, that also occurs earlier, and proposes what followed its latest occurrence. Without a
// match it repeats the last token. Each work-group takes one row of the batch, and its threads
// share out the places where a match may end.
template <class C>
struct LookUpNgrams {
  Out<i64> drafts;       // [requests, count]
  In<i64> idx_mapping;   // [requests]
  In<i32> history;       // [slots, history_stride]
  In<i32> history_lens;  // [slots]
  In<i64> last_sampled;  // [slots]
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

// Builds the inputs of an MTP head's first pass: the step's tokens shifted by one, so that each
// position holds the token after it. Rejected positions stay as padding that nothing attends to.
// Each work-group takes one row of the batch.
template <class C>
struct ShiftInputs {
  Out<i32> shifted;            // [tokens]
  Out<i64> shifted_positions;  // [tokens]
  Out<i64> last_indices;       // [requests]: the token whose output gives the first draft
  Out<i64> draft_step;         // [1], reset to 0
  In<i64> idx_mapping;         // [requests]; negative for padding
  In<i32> cu_q_lens;           // [requests + 1]
  In<i32> input_ids;           // [tokens]
  In<i64> positions;           // [tokens]
  In<i32> sampled;             // [requests]
  In<i32> rejected;            // [requests]
  In<i64> last_sampled;        // [slots]
  In<i32> upcoming;            // [slots]: the next prompt token, from PrefillInputs

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id(), end = cu_q_lens[row + 1], last = end - 1 - rejected[row];
    const i64 request = idx_mapping[row];
    const int newest = request < 0        ? 0
                       : sampled[row] > 0 ? last_sampled[request]
                                          : upcoming[request];
    for (int i = cu_q_lens[row] + thread_id(); i < end; i += thread_count()) {
      shifted[i] = i < last ? input_ids[i + 1] : newest;
      shifted_positions[i] = positions[i];
    }
    if (thread_id() != 0) return;
    last_indices[row] = last;
    if (row == 0) *draft_step = 0;
  }
};

// Makes each row's newest draft token the only input of the MTP head's next pass. Each thread takes
// one row of the batch.
template <class C>
struct FeedDraft {
  Out<i32> input_ids;        // [requests]
  Out<i64> positions;        // [requests]
  Out<i32> seq_lens;         // [requests]
  Out<i32> cu_q_lens;        // [requests + 1]
  Out<i64> noise_positions;  // [requests]: the position that keys a sampled draft's noise
  Out<i64> drafts;           // [requests, steps], or null when the draft is already stored
  In<i64> draft_step;        // [1]: the column of `drafts` to write
  In<i64> newest;            // [requests]: the draft tokens
  In<i32> known_lens;        // [requests]: the sequence lengths of the previous pass
  In<i32> rejected;          // [requests] or null
  In<i32> limit;             // [1]: the longest sequence, or null to use `longest`
  i64 drafts_stride;
  i64 newest_stride;
  i32 requests;
  i32 longest;
  i32 advance;  // 1, or 0 for a head that has no cache of its own and stays at one position

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    ++noise_positions[row];
    input_ids[row] = newest[row * newest_stride];
    if (drafts) drafts[row * drafts_stride + *draft_step] = input_ids[row];
    const int length = known_lens[row] - (rejected ? rejected[row] : 0) + advance;
    seq_lens[row] = min(max(length, 1), limit ? *limit : longest);  // padding has a length of 0
    positions[row] = seq_lens[row] - 1;
    cu_q_lens[row + 1] = row + 1;
    if (row == 0) cu_q_lens[0] = 0;
  }
};

// Tells the gated delta step where each row's initial recurrent state is, and what to do with
// journals (see gdn/journal.hpp). A step of several tokens that ends beyond its prompt has drafts.
// How many of those were accepted shows in where the next step begins. Each thread takes one row of
// the batch.
template <class C>
struct LocateStates {
  Out<i32> sources;      // [requests]: a column of the page table
  Out<i32> journals;     // [requests, 2]: entries to redo, and whether to keep a journal
  Out<i32> last_steps;   // [slots, 2]: where each request's last step began and ended
  In<i64> idx_mapping;   // [requests]
  In<i32> cu_q_lens;     // [requests + 1]
  In<i32> seq_lens;      // [requests]
  In<i32> prefill_lens;  // [slots]
  i32 requests;
  i32 page_tokens;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id() * thread_count() + thread_id();
    if (row >= requests) return;
    const i64 request = idx_mapping[row];
    const auto has_drafts = [&](int from, int to) {
      return to > max(from + 1, prefill_lens[request]);
    };
    const Out<i32> last = last_steps + 2 * request;
    const int end = seq_lens[row], begin = end - (cu_q_lens[row + 1] - cu_q_lens[row]);
    const bool had_drafts = has_drafts(last[0], last[1]);
    sources[row] = state_column(had_drafts ? last[1] : begin, page_tokens) + had_drafts;
    journals[2 * row] = had_drafts ? begin - last[0] - 1 : 0;
    journals[2 * row + 1] = has_drafts(begin, end);
    last[0] = begin;
    last[1] = end;
  }
};

}  // namespace arc
