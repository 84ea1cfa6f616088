// Repetition, frequency and presence penalties.
#pragma once

#include "runner/logits_row.hpp"
#include "runner/logits_tiles.hpp"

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

// One request's penalties, for one row of logits. The draft tokens before the row count as output.
struct Penalties {
  f32 repetition = 1.f, frequency = 0.f, presence = 0.f;
  In<i32> prompt_bits = nullptr;    // [ceil(vocabulary / 32)]
  In<i32> output_counts = nullptr;  // [vocabulary]
  int vocabulary = 0;               // later tokens are left alone
  In<i32> newest_draft = nullptr;   // the earlier ones lie before it
  int drafts = 0;

  XE_FN void apply(f32 (&logits)[kRun], int first) const {
    if ((repetition == 1.f && frequency == 0.f && presence == 0.f) || first >= vocabulary) return;
    i32 counts[kRun];
    load_run<i32>(counts, output_counts, first, vocabulary, 0);
    const u32 in_prompt = u32(prompt_bits[first >> 5]) >> (first & 31) & (1 << kRun) - 1;
    for (int back = 0; back < drafts; ++back) {
      const int draft = newest_draft[-back];
      XE_UNROLL for (int i = 0; i < kRun; ++i) counts[i] += draft == first + i;
    }
    u32 seen = in_prompt;
    XE_UNROLL for (const i32 count : counts) seen |= count;
    if (!seen) return;
    // A request's penalty is a double, which may be zero or infinity in fp32. It is clamped because
    // zero times infinity is NaN.
    const f32 factor = min(max(repetition, 1e-30f), 1e30f);
    XE_UNROLL for (int i = 0; i < kRun; ++i) {
      f32 logit = logits[i];
      if (logit != -kInfinity && (counts[i] > 0 || (in_prompt >> i & 1))) {
        logit = saturated(logit > 0.f ? logit / factor : logit * factor);
      }
      logits[i] = counts[i] > 0 ? logit - frequency * counts[i] - presence : logit;
    }
  }
};

}  // namespace arc
