// A whole gated delta layer between its projections, for sequences of a few tokens: decodes, and
// the verification of drafts. A work-group takes one key head of one sequence. A team of a few
// lanes keeps kPasses rows of a state in registers for all the tokens.
#pragma once

#include "gdn/key_head.hpp"

namespace arc {

template <class C>
struct DeltaStep {
  using T = typename C::T;

  Out<T> out;           // [tokens, value heads, value_size]
  Out<void> states;     // see StatePage
  Out<T> conv_states;   // [pages, at least 3, channels]
  In<T> projected;      // [tokens, ...]: queries, keys, values and output gates
  In<T> gate_inputs;    // [tokens, ...]: those of beta, and of the decay
  In<T> conv_weight;    // [4, channels]
  In<f32> decay_rates;  // [value heads]
  In<f32> dt_bias;      // [value heads]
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
  static constexpr int kRuns = kHead / (4 * C::kTeamLanes);  // of four values, in a lane
  static constexpr int kTeams = kSubgroupSize / C::kTeamLanes;
  static constexpr int kRows = kTeams * C::kPasses;  // of a sub-group
  static_assert(8 % kRows == 0);

  struct alignas(16) Token {
    f32 query_and_key[2][kHead];
    f32 value[kMembers][kHead];   // and then the output
    f32 factor[kMembers][kHead];  // of the output
    f32 decay[kMembers], beta[kMembers];
    f32 padding[2];
  };
  static constexpr int kLocalBytes = C::kTokens * sizeof(Token);

  using Head = KeyHead<DeltaStep>;

  static XE_FN int row_of_pass(int pass) { return pass * kTeams + u32(lane()) / C::kTeamLanes; }
  static XE_FN int dim_of(int run) {
    return 4 * (run * C::kTeamLanes + u32(lane()) % C::kTeamLanes);
  }

  // Two channels from `i`. Vectors 0 and 1 are the query and the key.
  XE_FN void convolve(Local<Token> tokens, const Head& head, const Sequence& sequence, int first,
                      u32 i) const {
    const int vector = i / kHead, dim = i % kHead;
    const auto cells = [&](int t) { return reinterpret_cast<Local<f32>>(tokens + t) + i; };
    if (dim >= (vector < 2 ? key_size : value_size)) {
      for (int t = 0; t < sequence.length; ++t) cells(t)[0] = cells(t)[1] = 0.f;
      return;
    }
    const Channel low =
        vector < 2 ? head.key_channel(vector, dim) : head.value_channel(first + vector - 2, dim);
    Convolution<DeltaStep> even(head, sequence, low),
        odd(head, sequence, {low.projected + 1, low.own + 1});
    f32 inputs[2] = {even.input(0), odd.input(0)};
    even.seek(0, sequence.source);
    odd.seek(0, sequence.source);
    _Pragma("unroll 1") for (int t = 0; t < sequence.length; ++t) {
      if (t) inputs[0] = even.input(t), inputs[1] = odd.input(t);
      cells(t)[0] = even.take(inputs[0]);
      cells(t)[1] = odd.take(inputs[1]);
      sequence.keep(t, [&](int page) { even.store(page), odd.store(page); });
    }
  }

  // All that is read besides the states, shared out so that no load waits for another. The first
  // value heads bring the query and the key along.
  XE_FN void gather(Local<Token> tokens, const Head& head, const Sequence& sequence, int first,
                    int members) const {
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
        tokens[t].decay[member] = xe::exp(gates.log_decay);  // its error compounds
        tokens[t].beta[member] = gates.beta;
      }
    }
  }

  // kRows rows of a value head's state.
  struct Part {
    int member, row;
    int at;  // in a page
    bool live;
    f32 state[C::kPasses][kRuns][4];
  };

  // Calls visit(page, four values, their place).
  template <class Visit>
  XE_FN void each_run(Part& part, int page, Visit visit) const {
    const auto all = [&](const StatePage<T>& within) {
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        const i64 start = part.at + row_of_pass(p) * key_size + dim_of(0);
        XE_UNROLL for (int run = 0; run < kRuns; ++run) {
          if (dim_of(run) < key_size) {
            visit(within, part.state[p][run], start + run * 4 * C::kTeamLanes);
          }
        }
      }
    };
    if (wide_states) all({*this, page, true});
    else all({*this, page, false});
  }

  // The rows from the i-th of the members', were they kHead each. It does not wait for the values.
  XE_FN Part load(const Head& head, const Sequence& sequence, int first, int members, u32 i) const {
    Part part = {int(i / kHead), int(i % kHead)};
    part.at = ((head.head * ratio + first + part.member) * value_size + part.row) * key_size;
    part.live = part.member < members && part.row < value_size;
    if (part.live && sequence.source >= 0) {
      each_run(part, sequence.source,
               [](auto from, f32 (&values)[4], i64 at) { from.load(values, at); });
    }
    return part;
  }

  XE_FN void advance(Part& part, Local<Token> tokens, const Sequence& sequence) const {
    auto& state = part.state;
    _Pragma("unroll 1") for (int t = 0; t < sequence.length; ++t) {
      const Local<Token> token = tokens + t;
      const Local<f32> values = token->value[part.member] + part.row;
      const f32 decay = token->decay[part.member], beta = token->beta[part.member];
      const auto element = [&](int which, int i) {
        return token->query_and_key[which][dim_of(i / 4) + i % 4];
      };
      const bool leads = dim_of(0) == 0;  // it alone reads the value, and replaces it
      f32 key[4 * kRuns], read[C::kPasses] = {};
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) key[i] = element(1, i);
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        f32 error = leads ? values[row_of_pass(p)] : 0.f;
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          error -= (state[p][i / 4][i % 4] *= decay) * key[i];
        }
        error = beta * sum_of_lanes<C::kTeamLanes>(error);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) state[p][i / 4][i % 4] += error * key[i];
      }
      sequence.keep(t, [&](int page) {
        each_run(part, page, [](auto to, f32 (&values)[4], i64 at) { to.store(at, values); });
      });
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        const f32 query = element(0, i);
        XE_UNROLL for (int p = 0; p < C::kPasses; ++p) read[p] += state[p][i / 4][i % 4] * query;
      }
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        read[p] = sum_of_lanes<C::kTeamLanes>(read[p]);
        if (leads) values[row_of_pass(p)] = read[p];
      }
      // The next token sees what it would in a step of its own.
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
    const u32 own = subgroup_id() * kRows, round = subgroup_count() * kRows;
    for (int first = 0; first < ratio; first += kMembers) {
      const int members = min(ratio - first, kMembers);
      if (first) barrier();
      gather(tokens, head, sequence, first, members);
      // Any earlier, these loads would hold up the small ones above.
      Part parts[C::kParts];
      XE_UNROLL for (int p = 0; p < C::kParts; ++p) {
        parts[p] = load(head, sequence, first, members, own + p * round);
      }
      barrier();
      for (int i = subgroup_id(); i < (first ? 0 : 2 * sequence.length); i += subgroup_count()) {
        head.normalize(tokens[i >> 1].query_and_key[i & 1], i & 1);
      }
      barrier();
      for (u32 i = own; i < members * kHead;) {
        XE_UNROLL for (Part& part : parts) {
          if (part.live) advance(part, tokens, sequence);
          part = load(head, sequence, first, members, i + C::kParts * round);
          i += round;
        }
      }
      barrier();
      for (u32 i = subgroup_id(); i < 4 * sequence.length; i += subgroup_count()) {
        const int t = i / 4, member = i % 4;
        if (member >= members) continue;
        head.finish(sequence.first_token + t, first + member, +tokens[t].value[member],
                    [&](int dim) { return tokens[t].factor[member][dim]; });
      }
    }
  }
};

}  // namespace arc
