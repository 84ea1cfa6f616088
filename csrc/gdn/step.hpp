// A whole gated delta layer between its projections, for sequences of a few tokens: decodes, and
// the verification of drafts. A work-group takes one key head of one sequence. A sub-group keeps
// some rows of a state in registers, with the key's dimensions over its lanes, for all the tokens.
#pragma once

#include "gdn/key_head.hpp"

namespace arc {

template <class C>
struct DeltaStep {
  using T = typename C::T;

  Out<T> out;           // [tokens, value heads, value_size]
  Out<void> states;     // see StatePage
  Out<T> windows;       // [pages, at least 3, channels]
  In<T> projected;      // [tokens, ...]: queries, keys, values and output gates
  In<T> gate_inputs;    // [tokens, ...]: those of beta, and of the decay
  In<T> taps;           // [4, channels]
  In<f32> decay_rates;  // [value heads]
  In<f32> step_bias;    // [value heads]
  In<T> norm_weight;    // [value_size]
  In<i32> page_table;
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;  // [sequences]: the column of each state so far; null when no draft is rejected
  i64 out_stride;
  i64 state_page_bytes;
  i64 window_page_stride;
  i64 projected_stride;
  i64 gate_stride;
  i64 table_stride;
  i32 page_tokens;   // 0 without prefix caching
  i32 short_tokens;  // longer sequences are left to the chunked kernels
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  i32 grouped;  // the projections are in the order of key heads, as Qwen3-Next's
  i32 wide_states;
  i32 sigmoid_gate;
  f32 beta_scale;
  f32 epsilon;

  static constexpr int kMembers = 3;                         // value heads at a time
  static constexpr int kRuns = kHead / (4 * kSubgroupSize);  // of four values, in a lane
  static constexpr int kRows = kSubgroupSize / 4;

  struct Token {
    f32 query_and_key[2][kHead];
    f32 value[kMembers][kHead];  // and then the output
    f32 decay[kMembers], beta[kMembers];
    f32 padding[2];
  };
  static constexpr int kLocalBytes = C::kTokens * sizeof(Token);

  using Head = KeyHead<DeltaStep>;

  static XE_FN int dim_of(int run) { return 4 * (run * kSubgroupSize + lane()); }

  // Vectors 0 and 1 are the query and the key, which the first value heads bring along.
  XE_FN void convolve(Local<Token> tokens, const Head& head, const Sequence& sequence, int first,
                      int members) const {
    for (u32 i = thread_id() + (first ? 2 * kHead : 0); i < (2 + members) * kHead;
         i += thread_count()) {
      const int vector = i / kHead, dim = i % kHead;
      const auto cell = [&](int t) { return reinterpret_cast<Local<f32>>(tokens + t) + i; };
      if (dim >= (vector < 2 ? key_size : value_size)) {
        for (int t = 0; t < sequence.length; ++t) *cell(t) = 0.f;
        continue;
      }
      Convolution<DeltaStep> channel(
          head, sequence,
          vector < 2 ? head.key_channel(vector, dim) : head.value_channel(first + vector - 2, dim));
      channel.seek(0, sequence.source);
      for (int t = 0; t < sequence.length; ++t) {
        *cell(t) = channel.take(channel.input(t));
        sequence.keep(t, [&](int page) { channel.store(page); });
      }
    }
    for (u32 i = thread_id(); i < sequence.length * members; i += thread_count()) {
      const int t = i / members, member = i - t * members;
      const auto gates = head.gates(sequence.first_token + t, first + member);
      tokens[t].decay[member] = xe::exp(gates.log_decay);  // its error compounds
      tokens[t].beta[member] = gates.beta;
    }
  }

  // Rows from `row` of a value head, which starts at `at` in a page.
  XE_FN void advance(Local<Token> tokens, const Sequence& sequence, int member, int row,
                     int at) const {
    f32 state[kRows][kRuns][4] = {};
    const auto each_run = [&](auto visit) {
    XE_UNROLL for (int run = 0; run < kRuns; ++run) {
        if (dim_of(run) >= key_size) break;
        XE_UNROLL for (int r = 0; r < kRows; ++r) visit(state[r][run], at + (row + r) * key_size + dim_of(run));
      }
    };
    if (sequence.source >= 0) {
      const StatePage<T> from(*this, sequence.source);
      each_run([&](f32 (&values)[4], int index) { from.load(values, index); });
    }
    for (int t = 0; t < sequence.length; ++t) {
      const Local<Token> token = tokens + t;
      const f32 decay = token->decay[member], beta = token->beta[member];
      f32 query[4 * kRuns], key[4 * kRuns];
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        query[i] = token->query_and_key[0][dim_of(i / 4) + i % 4];
        key[i] = token->query_and_key[1][dim_of(i / 4) + i % 4];
      }
      XE_UNROLL for (int r = 0; r < kRows; ++r) {
        // Lane r alone reads the value, and replaces it.
        f32 error = lane() == r ? token->value[member][row + r] : 0.f, read = 0.f;
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) error -= (state[r][i / 4][i % 4] *= decay) * key[i];
        error = beta * subgroup_sum(error);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) read += (state[r][i / 4][i % 4] += error * key[i]) * query[i];
        read = subgroup_sum(read);
        if (lane() == r) token->value[member][row + r] = read;
      }
      sequence.keep(t, [&](int page) {
        const StatePage<T> to(*this, page);
        each_run([&](f32 (&values)[4], int index) { to.store(index, values); });
      });
      // The next token sees what it would in a step of its own.
      if (!wide_states) {
        each_run([](f32 (&values)[4], int) {
          XE_UNROLL for (f32& value : values) value = to_float(from_float<T>(value));
        });
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const int row = u32(group_id()) / key_heads;
    const Head head{*this, group_id() - row * key_heads};
    const Sequence sequence(*this, row);
    if (sequence.length == 0 || sequence.length > short_tokens) return;
    const auto tokens = reinterpret_cast<Local<Token>>(local);
    for (int first = 0; first < ratio; first += kMembers) {
      const int members = min(ratio - first, kMembers);
      if (first) barrier();
      convolve(tokens, head, sequence, first, members);
      barrier();
      if (first == 0) {
        for (int i = subgroup_id(); i < 2 * sequence.length; i += subgroup_count()) {
          head.normalize(tokens[i >> 1].query_and_key[i & 1], i & 1);
        }
        barrier();
      }
      for (u32 i = subgroup_id() * kRows; i < members * kHead; i += subgroup_count() * kRows) {
        const int member = i / kHead, value_head = head.head * ratio + first + member;
        if (i % kHead < value_size) advance(tokens, sequence, member, i % kHead, value_head * value_size * key_size);
      }
      barrier();
      for (u32 i = subgroup_id(); i < sequence.length * members; i += subgroup_count()) {
        const int t = i / members, member = i - t * members;
        head.finish(sequence.first_token + t, first + member, +tokens[t].value[member]);
      }
    }
  }
};

}  // namespace arc
