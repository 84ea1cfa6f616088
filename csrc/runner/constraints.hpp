// Logits processors that forbid or force tokens: grammars, allowed tokens, logit bias, min_tokens,
// bad words and the thinking budget. All work in place.
#pragma once

#include "runner/logits_row.hpp"

namespace arc {

// Sets the logits that a structured-output bitmask forbids to -inf. Each work-group takes one mask.
template <class C>
struct GrammarMask {
  using T = typename C::T;

  Out<T> logits;      // [rows, vocabulary]
  In<i32> masks;      // [masks, ceil(vocabulary / 32)]; a set bit allows a token
  In<i32> targets;    // [masks]: batch row * masks_per_request + which of its logits rows
  In<i32> cu_logits;  // [requests + 1]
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

// Applies allowed_token_ids, then logit_bias, and then masks the stop tokens until min_tokens is
// reached. Each work-group takes one row of logits.
template <class C>
struct TokenLists {
  Out<f32> logits;         // [rows, vocabulary]
  In<i64> idx_mapping;     // [rows]
  In<i64> positions;       // [rows]
  In<i32> allowed;         // [slots, at most kLongestList]
  In<i32> allowed_counts;  // [slots]
  In<i32> biased;          // [slots, at most kLongestList]
  In<f32> biases;          // [slots, at most kLongestList]
  In<i32> biased_counts;   // [slots]
  In<i32> stops;           // [slots, at most kLongestList]
  In<i32> stop_counts;     // [slots]
  In<i32> min_lens;        // [slots]
  In<i32> must_stay_open;  // [slots] or null: keep stop tokens if a grammar allows no other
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
    // A bias of minus infinity masks its token, and no bias unmasks one.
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
    if (must_stay_open && must_stay_open[request] && row.max_logit(local) == -kInfinity) {
      each(list, count, restore);
    }
  }
};

// The tokens that precede a row of logits: the request's history, and then its draft tokens up to
// that row.
struct TokenPrefix {
  In<i32> history, drafts;
  int committed, length;

  XE_FN TokenPrefix(In<i32> all, int history_len, In<i32> row_input, int draft_depth)
      : history(all),
        drafts(row_input + 1 - draft_depth),
        committed(history_len),
        length(history_len + draft_depth) {}

  XE_FN bool matches_at(int start, In<i32> tokens, int count) const {
    if (start < 0 || start + count > length) return false;
    for (int i = 0; i < count; ++i) {
      const int at = start + i;
      if (tokens[i] != (at < committed ? history[at] : drafts[at - committed])) return false;
    }
    return true;
  }
};

// Masks the last token of a bad word when the output ends in the rest of that word. Each work-group
// takes one row of logits, and its threads share out the words.
template <class C>
struct BadWords {
  Out<f32> logits;       // [rows, vocabulary]
  In<i64> idx_mapping;   // [rows]
  In<i32> input_ids;     // [rows]
  In<i32> draft_depth;   // [rows]; see Penalties
  In<i32> words;         // [slots, tokens], end to end
  In<i32> word_starts;   // [slots, words + 1]
  In<i32> word_counts;   // [slots]
  In<i32> history;       // [slots, longest]
  In<i32> history_lens;  // [slots]
  In<i32> prompt_lens;   // [slots]
  i64 logits_stride;
  i64 words_stride;
  i64 starts_stride;
  i64 history_stride;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id();
    const i64 request = idx_mapping[row];
    const int prompt = prompt_lens[request];
    const TokenPrefix output(history + request * history_stride + prompt,
                             history_lens[request] - prompt, input_ids + row, draft_depth[row]);
    const In<i32> starts = word_starts + request * starts_stride;
    for (int i = thread_id(); i < word_counts[request]; i += thread_count()) {
      const In<i32> word = words + request * words_stride + starts[i];
      const int prefix_len = starts[i + 1] - starts[i] - 1;
      if (output.matches_at(output.length - prefix_len, word, prefix_len)) {
        logits[row * logits_stride + word[prefix_len]] = -kInfinity;
      }
    }
  }
};

// Forces the next token of the closing phrase once an open reasoning section has used up its
// budget. Each work-group takes one row of logits, and its threads search the history for the
// markers.
template <class C>
struct ThinkingBudget {
  Out<f32> logits;       // [rows, vocabulary]
  In<i64> idx_mapping;   // [rows]
  In<i32> input_ids;     // [rows]
  In<i32> draft_depth;   // [rows]; see Penalties
  In<i32> budgets;       // [slots]; negative for none
  In<i32> history;       // [slots, longest]
  In<i32> history_lens;  // [slots]
  In<i32> opener;        // [opener_length]: the tokens that start reasoning
  In<i32> closer;        // [closer_length]: the tokens that end it
  In<i32> forced;        // [forced_length]: the closing phrase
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
    const TokenPrefix prefix(history + request * history_stride, history_lens[request],
                             input_ids + row, draft_depth[row]);
    int opened = -1, closed = -1;
    for (int i = thread_id(); i < prefix.length; i += thread_count()) {
      if (prefix.matches_at(i, opener, opener_length)) opened = i;
      if (prefix.matches_at(i, closer, closer_length)) closed = i;
    }
    opened = group_max(opened, local);
    closed = group_max(closed, local);
    if (thread_id() != 0 || opened <= closed) return;
    if (prefix.length - opened - opener_length < budgets[request]) return;
    int done = forced_length - 1;
    while (done > 0 && !prefix.matches_at(prefix.length - done, forced, done)) --done;
    const Out<f32> logit = logits + row * logits_stride + forced[done];
    if (*logit != -kInfinity) *logit = 1e9f;
  }
};

}  // namespace arc
