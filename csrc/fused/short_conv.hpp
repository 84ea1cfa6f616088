// LFM2's gated short convolution: out = C * conv(B * x), causal along a sequence's tokens and with
// weights for each channel. The state of a sequence is its last taps - 1 values of B * x.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

// A thread takes eight channels of one chunk of a sequence. Only the first chunk reaches back into
// the state, and the same thread stores the new one, so both may be in one page.
template <class C>
struct ShortConv {
  using T = typename C::T;

  Out<T> out;       // [tokens, channels]
  In<T> projected;  // [tokens, B + C + x], contiguous
  In<T> weights;    // [taps, channels]; the last tap is the token's own
  In<T> bias;       // [channels]
  Out<T> states;    // [pages, taps - 1, channels], oldest first
  In<i32> page_table;
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;
  i64 state_stride;  // between pages
  i64 table_stride;
  i32 page_tokens;
  i32 rows;
  i32 channels;
  i32 taps;  // at most kChunk + 1
  i32 groups_per_chunk;

  static constexpr int kLocalBytes = 0;
  static constexpr int kRun = 8;

  // Loads B * x of token t, which is negative for one of an earlier step. It is rounded as the
  // state is, so that a result does not depend on where a step ends.
  XE_FN void load_input(f32 (&values)[kRun], const Sequence& sequence, int t, int channel) const {
    if (t >= 0) {
      const In<T> row = projected + i64(sequence.first_token + t) * 3 * channels + channel;
      f32 gates[kRun];
      load_floats(gates, row);
      load_floats(values, row + 2 * channels);
      XE_UNROLL for (int i = 0; i < kRun; ++i) {
        values[i] = to_float(from_float<T>(gates[i] * values[i]));
      }
    } else if (sequence.source >= 0) {
      const In<T> page = states + sequence.source * state_stride;
      load_floats(values, page + (taps - 1 + t) * channels + channel);
    } else {
      XE_UNROLL for (f32& value : values) value = 0.f;
    }
  }

  XE_FN void run(Local<u8>) const {
    const int chunk = u32(group_id()) / groups_per_chunk;
    const int part = group_id() - chunk * groups_per_chunk;
    const int channel = kRun * (part * thread_count() + thread_id());
    if (channel >= channels) return;
    const int row = row_of_chunk(cu_q_lens, rows, chunk);
    const Sequence sequence(*this, row);
    const int start = kChunk * (chunk - first_chunk(cu_q_lens, row));
    f32 sums[kRun], values[kRun], factors[kRun];
    for (int t = start; t < min(start + kChunk, sequence.length); ++t) {
      load_floats(sums, bias + channel);
      for (int tap = 0; tap < taps; ++tap) {
        load_input(values, sequence, t - (taps - 1) + tap, channel);
        load_floats(factors, weights + tap * channels + channel);
        XE_UNROLL for (int i = 0; i < kRun; ++i) sums[i] += factors[i] * values[i];
      }
      const i64 token = sequence.first_token + t;
      load_floats(factors, projected + (3 * token + 1) * channels + channel);
      XE_UNROLL for (int i = 0; i < kRun; ++i) sums[i] *= factors[i];
      store_floats(out + token * channels + channel, sums);
    }
    if (start > 0 || sequence.length == 0 || sequence.pages[0] <= 0) return;
    // What remains of the old state moves to earlier rows, so each is read before it is written.
    const Out<T> page = states + sequence.pages[0] * state_stride;
    for (int kept = 0; kept < taps - 1; ++kept) {
      load_input(values, sequence, sequence.length - (taps - 1) + kept, channel);
      store_floats(page + kept * channels + channel, values);
    }
  }
};

}  // namespace arc
