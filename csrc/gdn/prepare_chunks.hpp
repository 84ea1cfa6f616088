// The first of the three kernels of the chunked delta rule, which prefills use.
//
// With G the cumulative log decay, S the state before the chunk and R = V - exp(G) K S, the chunk's
// outputs are exp(G) Q S + Read R, and the next state is exp(G_last) S + K^T Write R. So the W and
// U of the usual formulation are never stored; the two 16 x 16 matrices stand for them:
//
//   X = inverse(I + strictly_lower(beta K K^T))
//   Write[i][j] = exp(G_last - G_j) X[i][j] beta_j
//   Read[i][j] = exp(G_i - G_j) (lower(Q K^T) X)[i][j] beta_j
//
// The decay commutes out of the solve, and every exponent is at most zero.
#pragma once

#include "gdn/chunk_dots.hpp"
#include "gdn/key_head.hpp"

namespace arc {

// Computes all that does not depend on the recurrent state: the convolution, the L2 norms, the
// cumulative decays, K K^T and Q K^T, and the triangular solve. Each work-group takes one key head
// of one chunk. Its threads share out the channels of the convolution, its sub-groups the tiles of
// the two GEMMs, and its threads again the columns of the solve.
template <class C>
struct PrepareChunks {
  using T = typename C::T;

  Out<T> vectors;   // [chunks, key_heads, kChunk, 2 * kHead]: queries and keys
  Out<T> values;    // [chunks, value heads, value_size, kChunk]
  Out<T> matrices;  // [chunks, value heads, kChunk, 2 * kChunk]: Write and Read
  Out<f32> gates;   // [chunks, value heads, 3, kChunk]: exp(G), and each token's log decay and beta
  Out<T> conv_states;  // this and the following arguments are as in DeltaStep
  In<T> projected;
  In<T> gate_inputs;
  In<T> conv_weight;
  In<f32> decay_rates;
  In<f32> dt_bias;
  In<i32> page_table;
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;
  i64 window_page_stride;
  i64 projected_stride;
  i64 gate_stride;
  i64 table_stride;
  i32 page_tokens;
  i32 short_tokens;
  i32 sequences;
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  i32 grouped;
  f32 beta_scale;

  static constexpr int kLocalBytes = kChunk * kVectorPitch * 4;

  using Head = KeyHead<PrepareChunks>;

  // Computes column j of a value head's Write and Read matrices, by forward substitution.
  static XE_FN void solve(Out<T> to, Out<f32> head_gates, Local<f32> dots, int j) {
    const In<f32> log_decay = head_gates + kChunk, beta = head_gates + 2 * kChunk;
    // The decay from token j on is summed directly. A difference of cumulative sums would lose
    // precision after a large early decay.
    f32 log_decay_to_j = 0.f, log_decay_after_j = 0.f;
    XE_UNROLL for (int i = 0; i < kChunk; ++i) {
      log_decay_to_j += i <= j ? log_decay[i] : 0.f;
      log_decay_after_j += i > j ? log_decay[i] : 0.f;
    }
    head_gates[j] = xe::exp(log_decay_to_j);  // not fast_exp: the error compounds
    const f32 to_the_end = fine_exp(log_decay_after_j) * beta[j];
    f32 x[kChunk], log_decay_since_j = 0.f, rounding_error = 0.f;
    XE_UNROLL for (int i = 0; i < kChunk; ++i) {
      f32 overlap = 0.f, read = 0.f;
      XE_UNROLL for (int m = 0; m < i; ++m) overlap += dots[(kChunk + i) * kChunk + m] * x[m];
      x[i] = i == j ? 1.f : -beta[i] * overlap;
      XE_UNROLL for (int m = 0; m <= i; ++m) read += dots[i * kChunk + m] * x[m];
      log_decay_since_j += i > j ? log_decay[i] : 0.f;
      // The rounding error of the previous token's entry is carried into this one, in proportion to
      // the dot product of their keys. Otherwise the errors would add up over a run of one repeated
      // token.
      const f32 write =
          x[i] * to_the_end + (i ? rounding_error * dots[(kChunk + i) * kChunk + i - 1] : 0.f);
      const T rounded = from_float<T>(write);
      to[2 * kChunk * i + j] = rounded, rounding_error = write - to_float(rounded);
      to[2 * kChunk * i + kChunk + j] = from_float<T>(read * fine_exp(log_decay_since_j) * beta[j]);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const int chunk = u32(group_uniform(group_id())) / key_heads;
    const int row = row_of_chunk(cu_q_lens, sequences, chunk);
    const Head head{*this, group_id() - chunk * key_heads};
    const Sequence sequence(*this, row);
    const int start = (chunk - first_chunk(cu_q_lens, row)) * kChunk;
    if (sequence.length <= short_tokens || start >= sequence.length) return;
    const auto staged = reinterpret_cast<Local<f32>>(local);
    const i64 first_member = i64(group_id()) * ratio;

    for (u32 i = thread_id(); i < (2 + ratio) * kHead; i += thread_count()) {
      const int vector = i / kHead, dim = i % kHead;
      const bool live = dim < (vector < 2 ? key_size : value_size);
      f32 result[kChunk] = {};
      if (live) {
        const Channel channel =
            vector < 2 ? head.key_channel(vector, dim) : head.value_channel(vector - 2, dim);
        convolve_chunk(result, *this, sequence, start, channel, head.channels());
      }
      if (vector < 2) {
        XE_UNROLL for (int t = 0; t < kChunk; ++t) staged[t * kVectorPitch + i] = result[t];
      } else if (live) {
        store_chunk<T>(values + ((first_member + vector - 2) * value_size + dim) * kChunk, result);
      }
    }
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      const int member = i / kChunk, t = i % kChunk;
      typename Head::Gates gate = {};
      if (start + t < sequence.length) {
        gate = head.gates(head.gate_inputs(sequence.first_token + start + t, member));
      }
      gates[(3 * (first_member + member) + 1) * kChunk + t] = gate.log_decay;
      gates[(3 * (first_member + member) + 2) * kChunk + t] = gate.beta;
    }
    barrier();
    const Out<T> qk = vectors + i64(group_id()) * kChunk * kVectorPitch;
    for (int v = subgroup_id(); v < 2 * kChunk; v += subgroup_count()) {
      head.normalize(staged + v * kHead, v & 1);
      for (int i = v * kHead + lane(); i < (v + 1) * kHead; i += kSubgroupSize) {
        qk[i] = from_float<T>(staged[i]);
      }
    }
    global_barrier();
    compute_dots<2, T>(staged, qk);
    barrier();
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      const i64 member = first_member + i / kChunk;
      solve(matrices + member * 2 * kChunk * kChunk, gates + member * 3 * kChunk, staged,
            i % kChunk);
    }
  }
};

}  // namespace arc
