// Repetition, frequency and presence penalties.
#pragma once

#include "runner/logits_row.hpp"

namespace arc {

// Initializes a request's set of prompt tokens and its counts of output tokens from the history
// that it arrives with. Each work-group takes one request.
template <class C>
struct CountTokens {
  Out<i32> prompt_bits;    // [slots, ceil(vocabulary / 32)]
  Out<i32> output_counts;  // [slots, vocabulary]
  In<i64> requests;        // [new requests]: their slots
  In<i32> history;         // [slots, longest]
  In<i32> prompt_lens;     // [slots]
  In<i32> prefill_lens;    // [slots]; longer than the prompt after a preemption
  i64 history_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 request = requests[group_id()];
    const int words = ceil_div(vocabulary, 32);
    const Out<i32> bits = prompt_bits + request * words;
    const Out<i32> counts = output_counts + request * vocabulary;
    for (int i = thread_id(); i < words; i += thread_count()) bits[i] = 0;
    for (int i = thread_id(); i < vocabulary; i += thread_count()) counts[i] = 0;
    global_barrier();
    for (int i = thread_id(); i < prefill_lens[request]; i += thread_count()) {
      const u32 token = history[request * history_stride + i];
      if (token >= u32(vocabulary)) continue;  // a multimodal placeholder
      if (i < prompt_lens[request]) atomic_or(bits + token / 32, 1u << token % 32);
      else atomic_add(counts + token, 1);
    }
  }
};

// Applies the three penalties in place. The draft tokens before a row count as output. Each
// work-group takes one row of logits.
template <class C>
struct Penalties {
  Out<f32> logits;        // [rows, vocabulary]
  In<i64> idx_mapping;    // [rows]
  In<i32> input_ids;      // [rows]
  In<i32> draft_depth;    // [rows]: draft tokens up to and including the row's own input
  In<f32> repetition;     // [slots]
  In<f32> frequency;      // [slots]
  In<f32> presence;       // [slots]
  In<i32> prompt_bits;    // [slots, ceil(vocabulary / 32)]
  In<i32> output_counts;  // [slots, vocabulary]
  i64 logits_stride;
  i64 bits_stride;
  i64 counts_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 request = idx_mapping[group_id()];
    // A request's penalty is a double, which may be zero or infinity in fp32. It is clamped because
    // zero times infinity is NaN.
    const f32 repetition_penalty = min(max(repetition[request], 1e-30f), 1e30f);
    const f32 frequency_penalty = frequency[request], presence_penalty = presence[request];
    if (repetition_penalty == 1.f && frequency_penalty == 0.f && presence_penalty == 0.f) return;
    const In<i32> bits = prompt_bits + request * bits_stride;
    const In<i32> counts = output_counts + request * counts_stride;
    const int drafts = draft_depth[group_id()];
    const LogitsRow row{logits + group_id() * logits_stride, vocabulary};
    row.update([&](int token, f32 value) {
      int count = counts[token];
      for (int back = 0; back < drafts; ++back) count += input_ids[group_id() - back] == token;
      const bool is_masked = value == -kInfinity;
      if (!is_masked && (count > 0 || (bits[token >> 5] >> (token & 31) & 1))) {
        value = saturated(value > 0.f ? value / repetition_penalty : value * repetition_penalty);
      }
      return count > 0 ? value - frequency_penalty * count - presence_penalty : value;
    });
  }
};

}  // namespace arc
