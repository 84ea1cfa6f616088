// The recurrent form of Gated DeltaNet, for decodes and for the verification of draft tokens.
#pragma once

#include "gdn/key_head.hpp"
#include "gdn/state_rows.hpp"
#include "xe/arrival.hpp"
#include "xe/divide.hpp"

namespace arc {

// Computes a whole GDN layer between its projections, for sequences of at most `short_tokens`
// tokens. For each token, with the state S [value_size, key_size]:
//
//   S *= decay;  S += beta (v - S k) k^T;  output = S q
//
// Each work-group takes one value head of one sequence. The sub-groups share out the rows of the
// state, and keep them in registers across all the tokens.
//
// The work-groups of a key head all convolve its query and key, and so all read that part of the
// conv state. A step may overwrite the page that it reads, so the last reader stores that part.
template <class C>
struct DeltaStep {
  using T = typename C::T;

  Out<T> out;           // [tokens, value heads, value_size]
  Out<void> states;     // [pages, value heads, value_size, key_size]; see StatePage
  Out<T> conv_states;   // [pages, at least 3, channels]; 2 + short_tokens rows for a journal
  Out<i32> arrivals;    // [sequences, key heads]; see Arrival
  In<T> projected;      // [tokens, ...]: queries, keys, values and output gates
  In<T> gate_inputs;    // [tokens, 2 * value heads]: the inputs of beta and of the decay
  In<T> conv_weight;    // [4, channels]
  In<f32> decay_rates;  // [value heads]
  In<f32> dt_bias;      // [value heads]
  In<T> norm_weight;    // [value_size]
  In<i32> page_table;   // [sequences, columns]; see sequence.hpp
  In<i32> kv_lens;      // [sequences], this step's tokens included
  In<i32> cu_q_lens;    // [sequences + 1]
  In<i32> sources;      // [sequences]: each initial state's column; null without drafts
  In<i32> journals;     // [sequences, 2]: entries to redo, and whether to keep a journal; or null
  i64 out_stride;
  i64 state_page_bytes;
  i64 window_page_stride;  // of conv_states
  i64 projected_stride;
  i64 gate_stride;
  i64 table_stride;
  i64 by_ratio;  // for divide(), as is the next
  i64 by_key_heads;
  i32 page_tokens;   // 0 without prefix caching
  i32 short_tokens;  // longer sequences are left to the chunked kernels
  i32 page_entries;  // of a journal
  i32 key_heads;
  i32 ratio;  // value heads per key head
  i32 key_size;
  i32 value_size;
  i32 grouped;       // whether the projections are grouped by key head, as in Qwen3-Next
  i32 wide_states;   // whether the states are fp32
  i32 f16_states;    // whether they are fp16; with neither they are bf16
  i32 sigmoid_gate;  // whether the output gate is a sigmoid rather than SiLU
  f32 beta_scale;
  f32 epsilon;

  // The four vectors of kHead values that a token gives a value head. The first three are
  // convolved.
  enum Vector { kQuery, kKey, kValue, kOutputGate };
  static constexpr int kChannels = 3 * kHead, kItems = 4 * kHead;
  static constexpr int kEntries = C::kTokens - 1;

  using Rows = StateRows<DeltaStep, C>;
  using History = ConvHistory<T, C::kTokens, kChannels>;

  struct alignas(16) Shared {
    // The output replaces the value, and KeyHead::output_factor replaces the output gate.
    f32 vectors[C::kTokens][kItems];
    History history;
    // The last journal. The corrections of this step's tokens replace those that are redone.
    JournalEntries<kEntries, kHead> journal;
    f32 decay[C::kTokens], beta[C::kTokens];
    i32 is_last_reader;
  };
  static constexpr int kLocalBytes = sizeof(Shared);

  using Head = KeyHead<DeltaStep>;

  // An item is one dimension of one Vector. Those past a head's size repeat its last dimension.
  struct Item {
    int vector, dim;
    bool live;
    Channel channel;  // for an output gate, that of its value
  };

  XE_FN Item item_at(const Head& head, int member, u32 i) const {
    const int vector = i / kHead, size = vector < kValue ? key_size : value_size;
    const int dim = min(int(i % kHead), size - 1);
    return {vector, dim, i % kHead < size,
            vector < kValue ? head.key_channel(vector, dim) : head.value_channel(member, dim)};
  }

  // All that an item needs from memory. The first output gates also bring the tokens' Gates.
  struct Inputs : ChannelInputs<T, C::kTokens> {
    typename Head::GateInputs gates;
  };

  // Nothing here uses the values, so all the loads are in flight together.
  XE_FN Inputs load_inputs(const Head& head, int member, const ShortSequence& sequence,
                           u32 i) const {
    const Item item = item_at(head, member, i);
    Inputs inputs = {};
    // Each branch loads the tokens itself, or Intel's compiler would wait for them before it.
    if (item.vector == kOutputGate) {
      inputs.load_tokens(*this, sequence, item.channel.projected + head.output_gate_offset());
      inputs.weight[0] = norm_weight[item.dim];
      if (i % kHead < sequence.length) {
        inputs.gates = head.gate_inputs(sequence.first_token + i % kHead, member);
      }
      return inputs;
    }
    inputs.load_tokens(*this, sequence, item.channel.projected);
    inputs.load_window(*this, sequence, item.channel.conv, head.channels());
    return inputs;
  }

  // Computes item i of every token into SLM.
  XE_FN void stage(Local<Shared> shared, const Head& head, int member, int length, u32 i,
                   const Inputs& inputs) const {
    const Item item = item_at(head, member, i);
    if (item.vector == kOutputGate) {
      XE_UNROLL for (int t = 0; t < C::kTokens; ++t) {
        if (t && t >= length) break;
        shared->vectors[t][i] = head.output_factor(inputs.weight[0], inputs.token[t]);
      }
      if (i % kHead >= length) return;
      const auto gates = head.gates(inputs.gates);
      shared->decay[i % kHead] = xe::exp(gates.log_decay);  // not fast_exp: the error compounds
      shared->beta[i % kHead] = gates.beta;
      return;
    }
    History::convolve(&shared->history, i, inputs, kNoBias, length,
                      [&](int t, f32 x) { shared->vectors[t][i] = item.live ? x : 0.f; });
  }

  // Runs the recurrence over all the tokens for these rows, and stores the states that are kept.
  XE_FN void advance(Rows& rows, Local<Shared> shared, const ShortSequence& sequence) const {
    constexpr int kRuns = Rows::kRuns;
    auto& state = rows.state;
    _Pragma("unroll 1") for (int t = 0; t < (kEntries ? sequence.length : 1); ++t) {
      rows.unpack(*this);
      const Local<f32> values = shared->vectors[t] + kValue * kHead + rows.row;
      const f32 decay = shared->decay[t], beta = shared->beta[t];
      const auto element = [&](int which, int i) {
        return shared->vectors[t][which * kHead + Rows::dim_of(i / 4) + i % 4];
      };
      const bool is_leader = Rows::is_leader();  // this lane reads v and writes the output
      f32 key[4 * kRuns], output[C::kPasses] = {};
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) key[i] = element(kKey, i);
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        f32 delta = is_leader ? values[Rows::row_of_pass(p)] : 0.f;
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          delta -= (state[p][i / 4][i % 4] *= decay) * key[i];
        }
        delta = beta * sum_of_lanes<C::kTeamLanes>(delta);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          state[p][i / 4][i % 4] = xe::fma(delta, key[i], state[p][i / 4][i % 4]);
        }
        if constexpr (kEntries > 0) {
          if (t && is_leader)
            shared->journal.corrections[t - 1][rows.row + Rows::row_of_pass(p)] = delta;
        }
      }
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        const f32 query = element(kQuery, i);
        XE_UNROLL for (int p = 0; p < C::kPasses; ++p) output[p] += state[p][i / 4][i % 4] * query;
      }
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        output[p] = sum_of_lanes<C::kTeamLanes>(output[p]);
        if (is_leader) values[Rows::row_of_pass(p)] = output[p];
      }
      rows.pack(*this);
      rows.keep(*this, sequence, t);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const auto shared = reinterpret_cast<Local<Shared>>(local);
    const int unit = divide(group_id(), by_ratio), row = divide(unit, by_key_heads);
    const Head head{*this, unit - row * key_heads};
    const int member = group_id() - unit * ratio, value_head = head.head * ratio + member;
    const ShortSequence sequence(*this, row);
    if (sequence.length == 0 || sequence.length > short_tokens) return;

    // The small loads go first, so that the convolution runs while the state arrives.
    Inputs inputs = load_inputs(head, member, sequence, thread_id());
    Rows rows = Rows::load(*this, value_head, sequence, subgroup_id() * Rows::kCount);
    const Journal<DeltaStep, kHead> journal{*this, value_head};
    if constexpr (kEntries > 0) journal.load(&shared->journal, sequence);
    _Pragma("unroll 1") for (u32 i = thread_id();;) {
      stage(shared, head, member, sequence.length, i, inputs);
      if ((i += thread_count()) >= kItems) break;
      inputs = load_inputs(head, member, sequence, i);
    }
    barrier();
    // The conv state has reached SLM, so this work-group's reads of it are over.
    Arrival reader(arrivals + unit);
    const bool reports = thread_id() == thread_count() - kSubgroupSize;
    if (reports) reader.arrive();
    for (int i = subgroup_id(); i < 2 * sequence.length; i += subgroup_count()) {
      head.normalize(shared->vectors[i >> 1] + (i & 1) * kHead, i & 1);
    }
    barrier();
    while (rows.row < value_size) {
      if constexpr (kEntries > 0) rows.redo(*this, &shared->journal, sequence.redone);
      advance(rows, shared, sequence);
      rows = Rows::load(*this, value_head, sequence, rows.row + subgroup_count() * Rows::kCount);
    }
    if (reports) shared->is_last_reader = reader.is_last_of(ratio);
    barrier();
    // The last sub-groups have no conv state to store.
    for (int t = subgroup_count() - 1 - subgroup_id(); t < sequence.length; t += subgroup_count()) {
      const Local<f32> token = shared->vectors[t];
      head.store_normed(sequence.first_token + t, member, token + kValue * kHead,
                        [&](int dim) { return token[kOutputGate * kHead + dim]; });
      // The journal's pages may be those of the initial state, which is no longer read.
      if constexpr (kEntries > 0) {
        if (t == 0 || !sequence.keeps_journal) continue;
        journal.store(sequence, t - 1, token + kKey * kHead, shared->journal.corrections[t - 1],
                      shared->decay[t]);
      }
    }
    const u32 first = shared->is_last_reader ? 0 : kValue * kHead;
    History::keep(&shared->history, *this, sequence, first, head.channels(), [&](u32 i) {
      const Item item = item_at(head, member, i);
      return item.live ? item.channel.conv : -1;
    });
  }
};

}  // namespace arc
