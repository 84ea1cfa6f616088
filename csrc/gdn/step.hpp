// The recurrent form of Gated DeltaNet, for decodes and for the verification of draft tokens.
#pragma once

#include "gdn/key_head.hpp"

namespace arc {

// Computes a whole GDN layer between its projections, for sequences of at most `short_tokens`
// tokens. For each token, with the state S [value_size, key_size]:
//
//   S *= decay;  S += beta (v - S k) k^T;  output = S q
//
// Each work-group takes one key head of one sequence, and its value heads kMembers at a time. The
// sub-groups share out the rows of the states. Within a sub-group, a team of kTeamLanes lanes keeps
// kPasses rows in registers across all the tokens.
template <class C>
struct DeltaStep {
  using T = typename C::T;

  Out<T> out;           // [tokens, value heads, value_size]
  Out<void> states;     // [pages, value heads, value_size, key_size]; see StatePage
  Out<T> conv_states;   // [pages, at least 3, channels]
  In<T> projected;      // [tokens, ...]: queries, keys, values and output gates
  In<T> gate_inputs;    // [tokens, 2 * value heads]: the inputs of beta and of the decay
  In<T> conv_weight;    // [4, channels]
  In<f32> decay_rates;  // [value heads]
  In<f32> dt_bias;      // [value heads]
  In<T> norm_weight;    // [value_size]
  In<i32> page_table;   // [sequences, columns]; see sequence.hpp
  In<i32> kv_lens;      // [sequences], this step's tokens included
  In<i32> cu_q_lens;    // [sequences + 1]
  In<i32> sources;      // [sequences]: each initial state's column; null if no draft is rejected
  i64 out_stride;
  i64 state_page_bytes;
  i64 window_page_stride;  // of conv_states
  i64 projected_stride;
  i64 gate_stride;
  i64 table_stride;
  i32 page_tokens;   // 0 without prefix caching
  i32 short_tokens;  // longer sequences are left to the chunked kernels
  i32 key_heads;
  i32 ratio;  // value heads per key head
  i32 key_size;
  i32 value_size;
  i32 grouped;       // whether the projections are grouped by key head, as in Qwen3-Next
  i32 wide_states;   // whether the states are fp32 rather than T
  i32 sigmoid_gate;  // whether the output gate is a sigmoid rather than SiLU
  f32 beta_scale;
  f32 epsilon;

  static constexpr int kMembers = 3;                         // value heads at a time
  static constexpr int kRuns = kHead / (4 * C::kTeamLanes);  // runs of four values per lane and row
  static constexpr int kTeams = kSubgroupSize / C::kTeamLanes;
  static constexpr int kRows = kTeams * C::kPasses;  // state rows per sub-group
  static_assert(8 % kRows == 0);

  // What the recurrence needs of one token, in SLM.
  struct alignas(16) Token {
    f32 query_and_key[2][kHead];
    f32 value[kMembers][kHead];   // overwritten by the output
    f32 factor[kMembers][kHead];  // see KeyHead::output_factor
    f32 decay[kMembers], beta[kMembers];
    f32 padding[2];
  };
  static constexpr int kLocalBytes = C::kTokens * sizeof(Token);

  using Head = KeyHead<DeltaStep>;

  static XE_FN int row_of_pass(int pass) { return pass * kTeams + u32(lane()) / C::kTeamLanes; }
  static XE_FN int dim_of(int run) {
    return 4 * (run * C::kTeamLanes + u32(lane()) % C::kTeamLanes);
  }

  // Convolves channels i and i + 1 of every token into SLM. The channels are numbered as in Token:
  // the query, the key, and then the values.
  XE_FN void convolve(Local<Token> tokens, const Head& head, const Sequence& sequence, int first,
                      u32 i) const {
    const int vector = i / kHead, dim = i % kHead;
    const auto staged = [&](int t) { return reinterpret_cast<Local<f32>>(tokens + t) + i; };
    if (dim >= (vector < 2 ? key_size : value_size)) {
      for (int t = 0; t < sequence.length; ++t) staged(t)[0] = staged(t)[1] = 0.f;
      return;
    }
    const Channel low =
        vector < 2 ? head.key_channel(vector, dim) : head.value_channel(first + vector - 2, dim);
    Convolution<DeltaStep> even(head, sequence, low),
        odd(head, sequence, {low.projected + 1, low.conv + 1});
    f32 inputs[2] = {even.input(0), odd.input(0)};
    even.seek(0, sequence.source);
    odd.seek(0, sequence.source);
    _Pragma("unroll 1") for (int t = 0; t < sequence.length; ++t) {
      if (t) inputs[0] = even.input(t), inputs[1] = odd.input(t);
      staged(t)[0] = even.push(inputs[0]);
      staged(t)[1] = odd.push(inputs[1]);
      sequence.for_each_page(t, [&](int page) { even.store(page), odd.store(page); });
    }
  }

  // Fills SLM with every input but the states. Each thread takes a different item, so that no load
  // waits for another. The query and the key are computed only with the first value heads.
  XE_FN void stage_inputs(Local<Token> tokens, const Head& head, const Sequence& sequence,
                          int first, int members) const {
    const u32 pairs = (2 + members) * kHead / 2, factors = pairs + members * kHead / 4;
    for (u32 i = thread_id() + (first ? kHead : 0); i < factors + 4 * sequence.length;
         i += thread_count()) {
      if (i < pairs) {
        convolve(tokens, head, sequence, first, 2 * i);
      } else if (i < factors) {
        const int member = 4 * (i - pairs) / kHead, dim = 4 * (i - pairs) % kHead;
        _Pragma("unroll 1") for (int t = 0; t < sequence.length && dim < value_size; ++t) {
          f32 four[4];
          XE_UNROLL for (int j = 0; j < 4; ++j) {
            four[j] = head.output_factor(sequence.first_token + t, first + member, dim + j);
          }
          XE_UNROLL for (int j = 0; j < 4; ++j) tokens[t].factor[member][dim + j] = four[j];
        }
      } else if (const int t = (i - factors) / 4, member = (i - factors) % 4; member < members) {
        const auto gates = head.gates(sequence.first_token + t, first + member);
        tokens[t].decay[member] = xe::exp(gates.log_decay);  // not fast_exp: the error compounds
        tokens[t].beta[member] = gates.beta;
      }
    }
  }

  // kRows rows of a value head's state, in a sub-group's registers.
  struct StateRows {
    int member, row;
    int at;  // the offset of the first row in a page
    bool live;
    f32 state[C::kPasses][kRuns][4];
  };

  // Calls visit(page, values, offset) for each run of four state values that this lane holds.
  template <class Visit>
  XE_FN void for_each_run(StateRows& rows, int page, Visit visit) const {
    const auto all = [&](const StatePage<T>& within) {
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        const i64 start = rows.at + row_of_pass(p) * key_size + dim_of(0);
        XE_UNROLL for (int run = 0; run < kRuns; ++run) {
          if (dim_of(run) < key_size) {
            visit(within, rows.state[p][run], start + run * 4 * C::kTeamLanes);
          }
        }
      }
    };
    if (wide_states) all({*this, page, true});
    else all({*this, page, false});
  }

  // Starts loading kRows state rows from row i, where every value head counts as kHead rows.
  // Nothing here uses the values, so the loads overlap with what follows.
  XE_FN StateRows load(const Head& head, const Sequence& sequence, int first, int members,
                       u32 i) const {
    StateRows rows = {int(i / kHead), int(i % kHead)};
    rows.at = ((head.head * ratio + first + rows.member) * value_size + rows.row) * key_size;
    rows.live = rows.member < members && rows.row < value_size;
    if (rows.live && sequence.source >= 0) {
      for_each_run(rows, sequence.source,
                   [](auto from, f32 (&values)[4], i64 at) { from.load(values, at); });
    }
    return rows;
  }

  // Runs the recurrence over all the tokens for these rows, and stores the states that are kept.
  XE_FN void advance(StateRows& rows, Local<Token> tokens, const Sequence& sequence) const {
    auto& state = rows.state;
    _Pragma("unroll 1") for (int t = 0; t < sequence.length; ++t) {
      const Local<Token> token = tokens + t;
      const Local<f32> values = token->value[rows.member] + rows.row;
      const f32 decay = token->decay[rows.member], beta = token->beta[rows.member];
      const auto element = [&](int which, int i) {
        return token->query_and_key[which][dim_of(i / 4) + i % 4];
      };
      const bool is_leader = dim_of(0) == 0;  // this lane reads v and writes the output
      f32 key[4 * kRuns], output[C::kPasses] = {};
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) key[i] = element(1, i);
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        f32 delta = is_leader ? values[row_of_pass(p)] : 0.f;
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          delta -= (state[p][i / 4][i % 4] *= decay) * key[i];
        }
        delta = beta * sum_of_lanes<C::kTeamLanes>(delta);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) state[p][i / 4][i % 4] += delta * key[i];
      }
      sequence.for_each_page(t, [&](int page) {
        for_each_run(rows, page, [](auto to, f32 (&values)[4], i64 at) { to.store(at, values); });
      });
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        const f32 query = element(0, i);
        XE_UNROLL for (int p = 0; p < C::kPasses; ++p) output[p] += state[p][i / 4][i % 4] * query;
      }
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        output[p] = sum_of_lanes<C::kTeamLanes>(output[p]);
        if (is_leader) values[row_of_pass(p)] = output[p];
      }
      // The state is rounded as if stored, so that results do not depend on the step's length.
      if (wide_states) continue;
      XE_UNROLL for (int i = 0; i < C::kPasses * kRuns * 4; ++i) {
        f32& value = state[i / 4 / kRuns][i / 4 % kRuns][i % 4];
        value = to_float(from_float<T>(value));
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const int row = u32(group_id()) / key_heads;
    const Head head{*this, group_id() - row * key_heads};
    const Sequence sequence(*this, row);
    if (sequence.length == 0 || sequence.length > short_tokens) return;
    const auto tokens = reinterpret_cast<Local<Token>>(local);
    const u32 first_row = subgroup_id() * kRows, row_stride = subgroup_count() * kRows;
    for (int first = 0; first < ratio; first += kMembers) {
      const int members = min(ratio - first, kMembers);
      if (first) barrier();
      stage_inputs(tokens, head, sequence, first, members);
      // The states are loaded only now, since they would delay the small loads above.
      StateRows in_flight[C::kParts];
      XE_UNROLL for (int p = 0; p < C::kParts; ++p) {
        in_flight[p] = load(head, sequence, first, members, first_row + p * row_stride);
      }
      barrier();
      for (int i = subgroup_id(); i < (first ? 0 : 2 * sequence.length); i += subgroup_count()) {
        head.normalize(tokens[i >> 1].query_and_key[i & 1], i & 1);
      }
      barrier();
      for (u32 i = first_row; i < members * kHead;) {
        XE_UNROLL for (StateRows& rows : in_flight) {
          if (rows.live) advance(rows, tokens, sequence);
          rows = load(head, sequence, first, members, i + C::kParts * row_stride);
          i += row_stride;
        }
      }
      barrier();
      for (u32 i = subgroup_id(); i < 4 * sequence.length; i += subgroup_count()) {
        const int t = i / 4, member = i % 4;
        if (member >= members) continue;
        head.store_normed(sequence.first_token + t, first + member, +tokens[t].value[member],
                          [&](int dim) { return tokens[t].factor[member][dim]; });
      }
    }
  }
};

}  // namespace arc
