// What a request may or must say: grammars, token lists, logit bias, bad words and the thinking
// budget. All work in place on the logits.
#pragma once

#include "runner/logits_row.hpp"

namespace arc {

// A work-group a mask.
template <class C>
struct GrammarMask {
  using T = typename C::T;

  Out<T> logits;
  In<i32> masks;    // [masks, ceil(vocabulary / 32)]; a set bit allows a token
  In<i32> targets;  // [masks]: batch row * masks_per_request + which of its logits rows
  In<i32> cu_logits;
  i64 logits_stride;
  i64 masks_stride;
  i32 masks_per_request;
  i32 vocabulary;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 target = targets[group_id()], request = target / masks_per_request;
    const int row = cu_logits[request] + target % masks_per_request;
    if (row >= cu_logits[request + 1]) return;
    const In<i32> mask = masks + group_id() * masks_stride;
    for (int i = thread_id(); i < vocabulary; i += thread_count()) {
      if (mask[i >> 5] >> (i & 31) & 1) continue;
      logits[row * logits_stride + i] = from_float<T>(-kInfinity);
    }
  }
};

// Allowed tokens, then logit bias, then no stop token before the minimum length. The lists are
// [slots, at most kLongestList]. A work-group a row.
template <class C>
struct TokenLists {
  Out<f32> logits;
  In<i64> idx_mapping;
  In<i64> positions;
  In<i32> allowed;
  In<i32> allowed_counts;
  In<i32> biased;
  In<f32> biases;
  In<i32> biased_counts;
  In<i32> stops;
  In<i32> stop_counts;
  In<i32> min_lens;
  In<i32> must_stay_open;  // or null: keep the stop tokens if a grammar allows nothing else
  i64 logits_stride;
  i64 allowed_stride;
  i64 biased_stride;
  i64 stops_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = kReduceBytes + C::kLongestList * 4;

  XE_FN void run(Local<u8> local) const {
    const i64 request = idx_mapping[group_id()];
    const LogitsRow row{logits + group_id() * logits_stride, vocabulary};
    const auto saved = reinterpret_cast<Local<f32>>(local + kReduceBytes);
    const auto each = [&](In<i32> list, int count, auto visit) {
      for (int i = thread_id(); i < count; i += thread_count()) visit(i, list[i]);
      global_barrier();
    };
    const auto save = [&](int i, int token) { saved[i] = row.values[token]; };
    const auto restore = [&](int i, int token) { row.values[token] = saved[i]; };

    if (const int count = allowed_counts[request]; count > 0) {
      each(allowed + request * allowed_stride, count, save);
      row.update([](int, f32) { return -kInfinity; });
      global_barrier();
      each(allowed + request * allowed_stride, count, restore);
    }
    // A bias of minus infinity masks its token, and none brings a masked one back.
    each(biased + request * biased_stride, biased_counts[request], [&](int i, int token) {
      const f32 bias = biases[request * biased_stride + i], value = row.values[token];
      const bool is_masked = bias == -kInfinity || value == -kInfinity;
      row.values[token] = is_masked ? -kInfinity : saturated(value + bias);
    });
    const int count = stop_counts[request];
    if (count == 0 || positions[group_id()] + 1 >= min_lens[request]) return;
    const In<i32> list = stops + request * stops_stride;
    each(list, count, save);
    each(list, count, [&](int, int token) { row.values[token] = -kInfinity; });
    if (must_stay_open && must_stay_open[request] && row.peak(local) == -kInfinity) {
      each(list, count, restore);
    }
  }
};

// What a request has said before a row of logits: its history, then the drafts up to that row.
struct Said {
  In<i32> history, drafts;
  int committed, length;

  XE_FN Said(In<i32> all, int known, In<i32> row_input, int draft_depth)
      : history(all),
        drafts(row_input + 1 - draft_depth),
        committed(known),
        length(known + draft_depth) {}

  XE_FN bool has_at(int start, In<i32> tokens, int count) const {
    if (start < 0 || start + count > length) return false;
    for (int i = 0; i < count; ++i) {
      const int at = start + i;
      if (tokens[i] != (at < committed ? history[at] : drafts[at - committed])) return false;
    }
    return true;
  }
};

// Bans the last token of a bad word when the output ends in the rest of it. A work-group a row.
template <class C>
struct BadWords {
  Out<f32> logits;
  In<i64> idx_mapping;
  In<i32> input_ids;
  In<i32> draft_depth;
  In<i32> words;        // [slots, tokens], end to end
  In<i32> word_starts;  // [slots, words + 1]
  In<i32> word_counts;
  In<i32> history;
  In<i32> history_lens;
  In<i32> prompt_lens;
  i64 logits_stride;
  i64 words_stride;
  i64 starts_stride;
  i64 history_stride;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id();
    const i64 request = idx_mapping[row];
    const int prompt = prompt_lens[request];
    const Said output(history + request * history_stride + prompt, history_lens[request] - prompt,
                      input_ids + row, draft_depth[row]);
    const In<i32> starts = word_starts + request * starts_stride;
    for (int i = thread_id(); i < word_counts[request]; i += thread_count()) {
      const In<i32> word = words + request * words_stride + starts[i];
      const int lead = starts[i + 1] - starts[i] - 1;
      if (output.has_at(output.length - lead, word, lead)) {
        logits[row * logits_stride + word[lead]] = -kInfinity;
      }
    }
  }
};

// Forces the next token of the closing phrase once open reasoning has used its budget.
// A work-group a row.
template <class C>
struct ThinkingBudget {
  Out<f32> logits;
  In<i64> idx_mapping;
  In<i32> input_ids;
  In<i32> draft_depth;
  In<i32> budgets;  // negative for none
  In<i32> history;
  In<i32> history_lens;
  In<i32> opener;
  In<i32> closer;
  In<i32> forced;
  i64 logits_stride;
  i64 history_stride;
  i32 opener_length;
  i32 closer_length;
  i32 forced_length;

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const int row = group_id();
    const i64 request = idx_mapping[row];
    if (budgets[request] < 0) return;
    const Said said(history + request * history_stride, history_lens[request], input_ids + row,
                    draft_depth[row]);
    int opened = -1, closed = -1;
    for (int i = thread_id(); i < said.length; i += thread_count()) {
      if (said.has_at(i, opener, opener_length)) opened = i;
      if (said.has_at(i, closer, closer_length)) closed = i;
    }
    opened = group_max(opened, local);
    closed = group_max(closed, local);
    if (thread_id() != 0 || opened <= closed) return;
    if (said.length - opened - opener_length < budgets[request]) return;
    int done = forced_length - 1;
    while (done > 0 && !said.has_at(said.length - done, forced, done)) --done;
    const Out<f32> logit = logits + row * logits_stride + forced[done];
    if (*logit != -kInfinity) *logit = 1e9f;
  }
};

}  // namespace arc
