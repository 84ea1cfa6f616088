// All of the chunked delta rule that does not depend on the state, one work-group for each key head
// of each chunk: the convolution, the norms, the gates' cumulative sums, K K^T and Q K^T on the
// tile, and the triangular solve.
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

#include "gdn/key_head.hpp"

namespace arc {

template <class C>
struct PrepareChunks {
  using T = typename C::T;

  Out<T> vectors;   // [chunks, key_heads, kChunk, 2 * kHead]: queries and keys
  Out<T> values;    // [chunks, value heads, value_size, kChunk]
  Out<T> matrices;  // [chunks, value heads, kChunk, 2 * kChunk]: Write and Read
  Out<f32> gates;   // [chunks, value heads, 3, kChunk]: exp(G), and each token's log decay and beta
  Out<T> conv_states;  // from here on, as for DeltaStep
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

  static constexpr int kPitch = 2 * kHead;
  static constexpr int kLocalBytes = kChunk * kPitch * 4;

  using Head = KeyHead<PrepareChunks>;

  // Tokens past the end are zero. The first chunk is the only one that reads the convolution's
  // state, so it is the one that replaces it.
  XE_FN void convolve(f32 (&result)[kChunk], const Head& head, const Sequence& sequence, int start,
                      Channel which) const {
    Convolution<PrepareChunks> channel(head, sequence, which);
    channel.seek(start, sequence.source);
    XE_UNROLL for (int t = 0; t < kChunk; ++t) {
      result[t] = channel.input(min(start + t, sequence.length - 1));
    }
    XE_UNROLL for (int t = 0; t < kChunk; ++t) {
      const f32 value = channel.take(result[t]);
      result[t] = start + t < sequence.length ? value : 0.f;
    }
    if (start == 0 && sequence.pages[0] > 0) {
      channel.seek(sequence.length, sequence.source);
      channel.store(sequence.pages[0]);
    }
  }

  // products[which][i][j] is token i's query (which is 0) or key times token j's key.
  static XE_FN void multiply(Local<f32> products, In<T> own) {
    for (int unit = subgroup_id(); unit < 4 * kChunk / kTileColumns; unit += subgroup_count()) {
      const int which = unit & 1, row = 8 * (unit >> 1 & 1), column = (unit >> 2) * kTileColumns;
      Accumulator<8> sums = {};
      for (int depth = 0; depth < kHead; depth += 32) {
        FragmentA<T, 8> rows[2];
        load_fragment_a(rows, own + row * kPitch, kPitch, 8, which * kHead + depth);
        XE_UNROLL for (int step = 0; step < 2; ++step) {
          PackedB pairs;
          XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
            const auto key =
                reinterpret_cast<In<u32>>(own + (column + column_of(c)) * kPitch + kHead + depth);
            XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
              pairs.pair[c][r] = key[chunk_pair_of(step, r)];
            }
          }
          multiply_add(sums, rows[step], to_fragment_b<T>(pairs));
        }
      }
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          products[(which * kChunk + row + row_of(r)) * kChunk + column + column_of(c)] =
              sums.value[c][r];
        }
      }
    }
  }

  // Column j of a value head's two matrices, by forward substitution.
  static XE_FN void solve(Out<T> to, Out<f32> own_gates, Local<f32> products, int j) {
    const In<f32> log_decay = own_gates + kChunk, beta = own_gates + 2 * kChunk;
    // Sums from token j on, rather than differences of sums, which a large early decay would blur.
    f32 until = 0.f, after = 0.f;
    XE_UNROLL for (int i = 0; i < kChunk; ++i) {
      until += i <= j ? log_decay[i] : 0.f;
      after += i > j ? log_decay[i] : 0.f;
    }
    own_gates[j] = xe::exp(until);  // its error compounds
    const f32 to_the_end = fast_exp(after) * beta[j];
    f32 x[kChunk], since = 0.f, lost = 0.f;
    XE_UNROLL for (int i = 0; i < kChunk; ++i) {
      f32 overlap = 0.f, read = 0.f;
      XE_UNROLL for (int m = 0; m < i; ++m) overlap += products[(kChunk + i) * kChunk + m] * x[m];
      x[i] = i == j ? 1.f : -beta[i] * overlap;
      XE_UNROLL for (int m = 0; m <= i; ++m) read += products[i * kChunk + m] * x[m];
      since += i > j ? log_decay[i] : 0.f;
      // What rounding took from the previous token's entry goes to this one's, as far as their keys
      // agree. Over a run of one token repeated, the errors would add up otherwise.
      const f32 write =
          x[i] * to_the_end + (i ? lost * products[(kChunk + i) * kChunk + i - 1] : 0.f);
      const T rounded = from_float<T>(write);
      to[2 * kChunk * i + j] = rounded, lost = write - to_float(rounded);
      to[2 * kChunk * i + kChunk + j] = from_float<T>(read * fast_exp(since) * beta[j]);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const int chunk = u32(group_id()) / key_heads, row = row_of_chunk(cu_q_lens, sequences, chunk);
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
        convolve(result, head, sequence, start,
                 vector < 2 ? head.key_channel(vector, dim) : head.value_channel(vector - 2, dim));
      }
      if (vector < 2) {
        XE_UNROLL for (int t = 0; t < kChunk; ++t) staged[t * kPitch + i] = result[t];
      } else if (live) {
        XE_UNROLL for (int half = 0; half < kChunk; half += 8) {
          f32 eight[8];
          XE_UNROLL for (int t = 0; t < 8; ++t) eight[t] = result[half + t];
          store_floats(values + ((first_member + vector - 2) * value_size + dim) * kChunk + half,
                       eight);
        }
      }
    }
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      const int member = i / kChunk, t = i % kChunk;
      typename Head::Gates own = {};
      if (start + t < sequence.length) own = head.gates(sequence.first_token + start + t, member);
      gates[(3 * (first_member + member) + 1) * kChunk + t] = own.log_decay;
      gates[(3 * (first_member + member) + 2) * kChunk + t] = own.beta;
    }
    barrier();
    const Out<T> own = vectors + i64(group_id()) * kChunk * kPitch;
    for (int v = subgroup_id(); v < 2 * kChunk; v += subgroup_count()) {
      head.normalize(staged + v * kHead, v & 1);
      for (int i = v * kHead + lane(); i < (v + 1) * kHead; i += kSubgroupSize) {
        own[i] = from_float<T>(staged[i]);
      }
    }
    global_barrier();
    multiply(staged, own);
    barrier();
    for (u32 i = thread_id(); i < ratio * kChunk; i += thread_count()) {
      const i64 member = first_member + i / kChunk;
      solve(matrices + member * 2 * kChunk * kChunk, gates + member * 3 * kChunk, staged,
            i % kChunk);
    }
  }
};

}  // namespace arc
