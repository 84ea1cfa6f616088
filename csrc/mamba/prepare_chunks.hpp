// The first kernel of Mamba-2's chunked form, which prefills use.
//
// With G the cumulative log decay and S the state before the chunk, the chunk's outputs are
// exp(G) C S + Read X, and the next state is exp(G_last) S + B^T (Write X), where
//
//   Read[i][j] = exp(G_i - G_j) lower(C B^T)[i][j] dt_j + D I[i][j]
//   Write[j] = exp(G_last - G_j) dt_j, a diagonal
//
// Every exponent is at most zero.
#pragma once

#include "gdn/chunk_dots.hpp"
#include "mamba/layout.hpp"

namespace arc {

// Computes all that does not depend on the recurrent state. A chunk has a work-group for each
// group, which convolves B and C and makes its heads' Read and Write. Then it has `value_blocks`
// more, whose threads convolve one channel of X each.
template <class C>
struct MambaPrepare {
  using T = typename C::T;

  Out<T> vectors;      // [chunks, groups, parts, kChunk, 2 * kHead]: kHead dimensions of C and of B
  Out<T> values;       // [chunks, heads, value_size, kChunk]
  Out<T> matrices;     // [chunks, kChunk, matrix_pitch]: the heads' Read, side by side
  Out<f32> gates;      // [chunks, heads, 3, kChunk]: exp(G), Write and dt
  Out<T> conv_states;  // this and the following arguments are as in MambaStep
  In<T> projected;
  In<T> conv_weight;
  In<T> conv_bias;
  In<f32> decay_rates;
  In<f32> dt_bias;
  In<f32> skips;
  In<i32> page_table;
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;
  i64 window_page_stride;
  i64 projected_stride;
  i64 table_stride;
  i32 page_tokens;
  i32 short_tokens;
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  f32 dt_min;
  f32 dt_max;
  i32 sequences;
  i32 parts;
  i32 value_blocks;
  i32 matrix_pitch;

  static constexpr int kSubgroups = C::kThreads / kSubgroupSize;  // at most
  static constexpr int kLocalBytes = kChunk * kChunk * 4;

  using Layout = MambaLayout<MambaPrepare>;

  // Computes column j of a head's Read, and element j of its exp(G) and Write.
  XE_FN void weigh(Local<f32> dots, i64 chunk, int head, int j) const {
    const Out<f32> own = gates + (chunk * Layout{*this}.heads() + head) * 3 * kChunk;
    const Out<T> read = matrices + chunk * kChunk * matrix_pitch + u32(head * kChunk + j);
    const In<f32> steps = own + 2 * kChunk;
    const f32 rate = -decay_rates[head], skip = skips[head], dt = steps[j];
    f32 times[kChunk];
    load_floats(times, steps);
    // The time from token j on is summed directly. A difference of cumulative sums would lose
    // precision after a large early step.
    f32 until_j = 0.f, since_j = 0.f;
    XE_UNROLL for (int i = 0; i < kChunk; ++i) {
      until_j += i <= j ? times[i] : 0.f;
      since_j += i > j ? times[i] : 0.f;
      const f32 weight = dots[i * kChunk + j] * dt * fine_exp(rate * since_j);
      read[u32(i * matrix_pitch)] = from_float<T>(i < j ? 0.f : i == j ? weight + skip : weight);
    }
    own[j] = xe::exp(rate * until_j);  // not fast_exp: the error compounds
    own[kChunk + j] = dt * fine_exp(rate * since_j);
  }

  XE_FN void run(Local<u8> local) const {
    const u32 id = group_uniform(group_id()), per_chunk = key_heads + value_blocks;
    const int chunk = id / per_chunk, group = id - chunk * per_chunk;
    const int row = row_of_chunk(cu_q_lens, sequences, chunk);
    const Sequence sequence(*this, row);
    const int start = (chunk - first_chunk(cu_q_lens, row)) * kChunk;
    if (sequence.length <= short_tokens || start >= sequence.length) return;
    const Layout layout{*this};
    const auto convolve = [&](f32 (&result)[kChunk], int conv) {
      convolve_chunk(result, *this, sequence, start, layout.channel(conv), layout.channels(),
                     to_float(conv_bias[conv]));
    };

    if (group >= key_heads) {
      const int conv = (group - key_heads) * thread_count() + thread_id();
      if (conv >= layout.width()) return;
      f32 result[kChunk];
      convolve(result, conv);
      return store_chunk<T>(values + (i64(chunk) * layout.width() + conv) * kChunk, result);
    }
    const Out<T> qk = vectors + (i64(chunk) * key_heads + group) * parts * kChunk * kVectorPitch;
    for (u32 i = thread_id(); i < parts * kVectorPitch; i += thread_count()) {
      const u32 part = i / kVectorPitch, column = i % kVectorPitch;
      const int dim = part * kHead + column % kHead;
      f32 result[kChunk] = {};
      if (dim < key_size) convolve(result, layout.key_channel(group, column / kHead, dim));
      XE_UNROLL for (int t = 0; t < kChunk; ++t) {
        qk[(part * kChunk + t) * kVectorPitch + column] = from_float<T>(result[t]);
      }
    }
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      const int head = group * ratio + i / kChunk, t = start + i % kChunk;
      const T input = layout.dt_input(sequence.first_token + min(t, sequence.length - 1), head);
      gates[((i64(chunk) * layout.heads() + head) * 3 + 2) * kChunk + i % kChunk] =
          t < sequence.length ? layout.time_step(input, dt_bias[head]) : 0.f;
    }
    global_barrier();
    const auto dots = reinterpret_cast<Local<f32>>(local);
    compute_dots<1, T>(dots, qk, parts);
    barrier();
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      weigh(dots, chunk, group * ratio + i / kChunk, i % kChunk);
    }
  }
};

}  // namespace arc
