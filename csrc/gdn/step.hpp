// The recurrent form of Gated DeltaNet, for decodes and for the verification of draft tokens.
#pragma once

#include "gdn/journal.hpp"
#include "gdn/key_head.hpp"
#include "xe/arrival.hpp"
#include "xe/divide.hpp"

namespace arc {

// Computes a whole GDN layer between its projections, for sequences of at most `short_tokens`
// tokens. For each token, with the state S [value_size, key_size]:
//
//   S *= decay;  S += beta (v - S k) k^T;  output = S q
//
// Each work-group takes one value head of one sequence. The sub-groups share out the rows of the
// state. Within a sub-group, a team of kTeamLanes lanes keeps kPasses rows in registers across all
// the tokens.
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
  i32 wide_states;   // whether the states are fp32 rather than T
  i32 sigmoid_gate;  // whether the output gate is a sigmoid rather than SiLU
  f32 beta_scale;
  f32 epsilon;

  static constexpr int kRuns = kHead / (4 * C::kTeamLanes);  // runs of four values per lane and row
  static constexpr int kTeams = kSubgroupSize / C::kTeamLanes;
  static constexpr int kRows = kTeams * C::kPasses;  // state rows per sub-group
  static_assert(8 % kRows == 0);

  // The four vectors of kHead values that a token gives a value head. The first three are
  // convolved.
  enum Vector { kQuery, kKey, kValue, kOutputGate };
  static constexpr int kWindow = kConvWidth - 1, kChannels = 3 * kHead, kItems = 4 * kHead;
  static constexpr int kEntries = C::kTokens - 1;

  struct alignas(16) Shared {
    // The output replaces the value, and KeyHead::output_factor replaces the output gate.
    f32 vectors[C::kTokens][kItems];
    T history[kWindow + C::kTokens][kChannels];  // the conv state, and then the tokens' inputs
    // The last journal. The corrections of this step's tokens replace those that are redone.
    JournalEntries<kEntries> journal;
    f32 decay[C::kTokens], beta[C::kTokens];
    i32 is_last_reader;
  };
  static constexpr int kLocalBytes = sizeof(Shared);

  using Head = KeyHead<DeltaStep>;

  static XE_FN int row_of_pass(int pass) { return pass * kTeams + u32(lane()) / C::kTeamLanes; }
  static XE_FN int dim_of(int run) {
    return 4 * (run * C::kTeamLanes + u32(lane()) % C::kTeamLanes);
  }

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
  struct Inputs {
    T weight[kConvWidth], window[kWindow], token[C::kTokens];
    typename Head::GateInputs gates;
  };

  // Nothing here uses the values, so all the loads are in flight together.
  XE_FN Inputs load_inputs(const Head& head, int member, const ShortSequence& sequence,
                           u32 i) const {
    const Item item = item_at(head, member, i);
    const bool is_gate = item.vector == kOutputGate;
    Inputs inputs = {};
    const In<T> from = projected + sequence.first_token * projected_stride +
                       (item.channel.projected + (is_gate ? head.output_gate_offset() : 0));
    // Tokens are loaded four at a time, since Intel's compiler waits for each conditional load.
    XE_UNROLL for (int t = 0; t < C::kTokens; ++t) {
      if (t && t % 4 == 0 && t >= sequence.length) break;
      inputs.token[t] = from[(t ? min(t, sequence.length - 1) : 0) * projected_stride];
    }
    if (is_gate) {
      inputs.weight[0] = norm_weight[item.dim];
      if (i % kHead < sequence.length) {
        inputs.gates = head.gate_inputs(sequence.first_token + i % kHead, member);
      }
      return inputs;
    }
    XE_UNROLL for (int j = 0; j < kConvWidth; ++j) {
      inputs.weight[j] = conv_weight[u32(j * head.channels() + item.channel.conv)];
    }
    if (sequence.source < 0) return inputs;
    const In<T> page =
        conv_states + sequence.source * window_page_stride + u32(sequence.redone * head.channels());
    XE_UNROLL for (int j = 0; j < kWindow; ++j) {
      inputs.window[j] = page[u32(j * head.channels() + item.channel.conv)];
    }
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
    f32 weight[kConvWidth], window[kWindow];
    XE_UNROLL for (int j = 0; j < kConvWidth; ++j) weight[j] = to_float(inputs.weight[j]);
    XE_UNROLL for (int j = 0; j < kWindow; ++j) {
      window[j] = to_float(shared->history[j][i] = inputs.window[j]);
    }
    XE_UNROLL for (int t = 0; t < C::kTokens; ++t) {
      if (t && t >= length) break;
      shared->history[kWindow + t][i] = inputs.token[t];
    }
    // This loop stays rolled, so that a token is rounded alike at every place in a step.
    _Pragma("unroll 1") for (int t = 0; t < length; ++t) {
      const f32 x = convolve(window, weight, to_float(shared->history[kWindow + t][i]));
      shared->vectors[t][i] = item.live ? x : 0.f;
    }
  }

  // A step of one token stores only in its own column.
  static constexpr int kReach = kEntries > 0;

  XE_FN void store_conv_states(Local<Shared> shared, const Head& head, int member,
                               const ShortSequence& sequence) const {
    _Pragma("unroll 1") for (int offset = -kReach; offset <= kReach; ++offset) {
      const int t = sequence.token_of(offset), page = t < 0 ? 0 : sequence.pages[offset];
      if (page <= 0) continue;
      const Out<T> to = conv_states + page * window_page_stride;
      const int rows = kWindow + (offset > 0 ? sequence.length - 1 : 0);
      const u32 first = shared->is_last_reader ? 0 : kValue * kHead;
      for (u32 i = first + thread_id(); i < kChannels; i += thread_count()) {
        const Item item = item_at(head, member, i);
        for (int j = 0; j < rows && item.live; ++j) {
          to[u32(j * head.channels() + item.channel.conv)] = shared->history[t + 1 + j][i];
        }
      }
    }
  }

  // kRows rows of a value head's state, in a sub-group's registers.
  struct StateRows {
    int row;
    int at;  // the offset of the first row in a page
    f32 state[C::kPasses][kRuns][4];
  };

  // Calls visit(values, address) for each run of four state values that this lane holds. A Run is
  // four values as they are stored. kWhole says that key_size is kHead.
  template <class Run, bool kWhole = false, class Visit>
  XE_FN void for_each_run(StateRows& rows, int page, Visit visit) const {
    const auto base = reinterpret_cast<Out<Run>>(StatePage<T>(*this, page, wide_states).base);
    XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
      const Out<Run> row = base + u32(rows.at + row_of_pass(p) * key_size + dim_of(0)) / 4;
      XE_UNROLL for (int run = 0; run < kRuns; ++run) {
        if (kWhole || dim_of(run) < key_size) visit(rows.state[p][run], row + run * C::kTeamLanes);
      }
    }
  }

  // A run of a 16-bit state stays packed in its first two floats, until advance().
  template <bool kWhole>
  XE_FN void load_runs(StateRows& rows, int page) const {
    if (wide_states) {
      for_each_run<Words, kWhole>(rows, page, [](f32 (&values)[4], Out<Words> from) {
        const Words words = load_words(from);
        XE_UNROLL for (int j = 0; j < 4; ++j) values[j] = bit_cast<f32>(words.word[j]);
      });
    } else {
      for_each_run<u64, kWhole>(rows, page, [](f32 (&values)[4], Out<u64> from) {
        const u64 run = *from;
        values[0] = bit_cast<f32>(u32(run)), values[1] = bit_cast<f32>(u32(run >> 32));
      });
    }
  }

  // Starts loading kRows state rows. Nothing here uses the values, so the loads overlap with what
  // follows.
  XE_FN StateRows load_rows(int value_head, const ShortSequence& sequence, int row) const {
    StateRows rows = {row, (value_head * value_size + row) * key_size};
    if (row >= value_size || sequence.source < 0) return rows;
    // Intel's compiler waits for a conditional load before it issues the next.
    if (key_size == kHead) load_runs<true>(rows, sequence.source);
    else load_runs<false>(rows, sequence.source);
    return rows;
  }

  XE_FN void store_rows(StateRows& rows, int page) const {
    if (wide_states) {
      for_each_run<Words>(rows, page, [](f32 (&values)[4], Out<Words> to) {
        Words words;
        XE_UNROLL for (int j = 0; j < 4; ++j) words.word[j] = bit_cast<u32>(values[j]);
        store_words(to, words);
      });
    } else {
      for_each_run<u64>(rows, page, [](f32 (&values)[4], Out<u64> to) {
        *to = bit_cast<u32>(values[0]) | u64(bit_cast<u32>(values[1])) << 32;
      });
    }
  }

  XE_FN void unpack(StateRows& rows) const {
    if (wide_states) return;
    XE_UNROLL for (int i = 0; i < C::kPasses * kRuns; ++i) {
      f32 (&run)[4] = rows.state[i / kRuns][i % kRuns];
      const u32 low = bit_cast<u32>(run[0]), high = bit_cast<u32>(run[1]);
      run[0] = low_of<T>(low), run[1] = high_of<T>(low);
      run[2] = low_of<T>(high), run[3] = high_of<T>(high);
    }
  }

  // Each token starts from the rounded state, so results do not depend on the step's length.
  XE_FN void pack(StateRows& rows) const {
    if (wide_states) return;
    XE_UNROLL for (int i = 0; i < C::kPasses * kRuns; ++i) {
      f32 (&run)[4] = rows.state[i / kRuns][i % kRuns];
      run[0] = bit_cast<f32>(pack_pair<T>(run[0], run[1]));
      run[1] = bit_cast<f32>(pack_pair<T>(run[2], run[3]));
    }
  }

  // Applies the last journal's entries to these rows, exactly as advance() did.
  XE_FN void redo(StateRows& rows, Local<Shared> shared, int entries) const {
    _Pragma("unroll 1") for (int e = 0; e < entries; ++e) {
      unpack(rows);
      const f32 decay = shared->journal.decays[e];
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        // Only the lane that will overwrite a correction reads it.
        const f32 delta = sum_of_lanes<C::kTeamLanes>(
            dim_of(0) == 0 ? shared->journal.corrections[e][rows.row + row_of_pass(p)] : 0.f);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          f32& value = rows.state[p][i / 4][i % 4];
          value = xe::fma(delta, shared->journal.keys[e][dim_of(i / 4) + i % 4], value * decay);
        }
      }
      pack(rows);
    }
  }

  // Runs the recurrence over all the tokens for these rows, and stores the states that are kept.
  XE_FN void advance(StateRows& rows, Local<Shared> shared, const ShortSequence& sequence) const {
    auto& state = rows.state;
    _Pragma("unroll 1") for (int t = 0; t < (kEntries ? sequence.length : 1); ++t) {
      unpack(rows);
      const Local<f32> values = shared->vectors[t] + kValue * kHead + rows.row;
      const f32 decay = shared->decay[t], beta = shared->beta[t];
      const auto element = [&](int which, int i) {
        return shared->vectors[t][which * kHead + dim_of(i / 4) + i % 4];
      };
      const bool is_leader = dim_of(0) == 0;  // this lane reads v and writes the output
      f32 key[4 * kRuns], output[C::kPasses] = {};
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) key[i] = element(kKey, i);
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        f32 delta = is_leader ? values[row_of_pass(p)] : 0.f;
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          delta -= (state[p][i / 4][i % 4] *= decay) * key[i];
        }
        delta = beta * sum_of_lanes<C::kTeamLanes>(delta);
        XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
          state[p][i / 4][i % 4] = xe::fma(delta, key[i], state[p][i / 4][i % 4]);
        }
        if constexpr (kEntries > 0) {
          if (t && is_leader) shared->journal.corrections[t - 1][rows.row + row_of_pass(p)] = delta;
        }
      }
      XE_UNROLL for (int i = 0; i < 4 * kRuns; ++i) {
        const f32 query = element(kQuery, i);
        XE_UNROLL for (int p = 0; p < C::kPasses; ++p) output[p] += state[p][i / 4][i % 4] * query;
      }
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        output[p] = sum_of_lanes<C::kTeamLanes>(output[p]);
        if (is_leader) values[row_of_pass(p)] = output[p];
      }
      pack(rows);
      _Pragma("unroll 1") for (int offset = -kReach; offset <= kReach; ++offset) {
        if (t != sequence.token_of(offset)) continue;
        if (const int page = sequence.pages[offset]; page > 0) store_rows(rows, page);
      }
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
    StateRows rows = load_rows(value_head, sequence, subgroup_id() * kRows);
    const Journal<DeltaStep> journal{*this, value_head};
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
      if constexpr (kEntries > 0) redo(rows, shared, sequence.redone);
      advance(rows, shared, sequence);
      rows = load_rows(value_head, sequence, rows.row + subgroup_count() * kRows);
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
    store_conv_states(shared, head, member, sequence);
  }
};

}  // namespace arc
