// The recurrent form of Mamba-2, for decodes and for the verification of draft tokens.
#pragma once

#include "gdn/state_rows.hpp"
#include "mamba/gated_norm.hpp"
#include "mamba/layout.hpp"
#include "xe/arrival.hpp"
#include "xe/divide.hpp"

namespace arc {

// Computes the convolution and the selective state update, for sequences of at most `short_tokens`
// tokens. Each work-group takes `span` adjacent heads of one group and sequence, which need B and C
// convolved only once. Its sub-groups share out the rows of their states. A journal's correction is
// dt x.
//
// The work-groups of a group all read the conv state of B and C, which a step may overwrite. So the
// last of them to arrive stores that part. With `norms` they arrive only once their outputs are
// stored, and the last one also applies the group's gated RMSNorm.
template <class C>
struct MambaStep {
  using T = typename C::T;

  Out<T> out;           // [tokens, heads, value_size], with rows that are 16-byte aligned
  Out<void> states;     // [pages, heads, value_size, key_size]; see StatePage
  Out<T> conv_states;   // [pages, at least 3, channels]; 2 + short_tokens rows for a journal
  Out<i32> arrivals;    // [sequences, groups]; see Arrival
  In<T> projected;      // [tokens, ...]; see MambaLayout
  In<T> conv_weight;    // [4, channels]
  In<T> conv_bias;      // [channels]
  In<f32> decay_rates;  // [heads]: -A
  In<f32> dt_bias;      // [heads]
  In<f32> skips;        // [heads]: D
  In<T> norm_weight;    // [heads, value_size] or null
  In<i32> page_table;   // this and the next four are as in DeltaStep
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;
  In<i32> journals;
  i64 out_stride;
  i64 state_page_bytes;
  i64 window_page_stride;  // of conv_states
  i64 projected_stride;
  i64 table_stride;
  i64 by_sharers;  // for divide(), as are the next two
  i64 by_key_heads;
  i64 by_value_size;
  i32 page_tokens;  // this and the next eight are as in DeltaStep
  i32 short_tokens;
  i32 page_entries;
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  i32 wide_states;
  i32 f16_states;
  i32 span;       // at most C::kHeads, which is 1 in the instances for several tokens
  i32 sharers;    // the work-groups of a group: ratio / span
  i32 norms;      // only in the instance for one token
  i32 gate_last;  // see GatedNorm
  f32 epsilon;
  f32 dt_min;
  f32 dt_max;

  // The items of a token are the dimensions of its query, then of its key, then of its values.
  static constexpr int kValues = 2 * C::kKeyDims, kItems = kValues + C::kValueDims;
  static constexpr int kEntries = C::kTokens - 1;
  static constexpr int kSubgroups = C::kThreads / kSubgroupSize;  // at most

  using Layout = MambaLayout<MambaStep>;
  using Rows = StateRows<MambaStep, C>;
  using History = ConvHistory<T, C::kTokens, kItems>;

  struct alignas(16) Shared {
    f32 vectors[C::kTokens][kItems];
    History history;
    JournalEntries<kEntries, C::kKeyDims> journal;                  // the last one
    f32 dt[C::kTokens * C::kHeads], decay[C::kTokens * C::kHeads];  // by token, or else by head
    f32 skip[C::kHeads];
    i32 is_last;
  };
  static constexpr int kLocalBytes = sizeof(Shared);

  XE_FN int own_heads() const { return C::kHeads > 1 ? span : 1; }
  XE_FN int own_rows() const { return own_heads() * value_size; }

  // Returns an item's index in the convolution, which is negative past the end of its vector.
  XE_FN int conv_of(int group, int head, u32 i) const {
    const int dim = i >= kValues ? i - kValues : i % C::kKeyDims;
    if (i >= kValues) return dim < own_rows() ? head * value_size + dim : -1;
    return dim < key_size ? Layout{*this}.key_channel(group, i / C::kKeyDims, dim) : -1;
  }

  struct Item : ChannelInputs<T, C::kTokens> {
    T bias;
    bool live;
  };

  XE_FN Item load_item(const ShortSequence& sequence, int conv) const {
    const Layout layout{*this};
    Item item = {};
    if (conv < 0) return item;
    item.live = true, item.bias = conv_bias[u32(conv)];
    item.load_tokens(*this, sequence, layout.channel(conv).projected);
    item.load_window(*this, sequence, conv, layout.channels());
    return item;
  }

  // Computes item i of every token into SLM. One that is not live has zeros for all its inputs.
  XE_FN void stage(Local<Shared> shared, int length, u32 i, const Item& item) const {
    if (i >= kValues && !item.live) return;
    History::convolve(&shared->history, i, item, to_float(item.bias), length,
                      [&](int t, f32 x) { shared->vectors[t][i] = x; });
  }

  // Runs the recurrence over all the tokens for these rows, and stores the states that are kept.
  XE_FN void advance(Rows& rows, Local<Shared> shared, const ShortSequence& sequence, int head,
                     bool keeps) const {
    const int head_in_span = C::kHeads > 1 ? divide(rows.row, by_value_size) : 0;
    const f32 skip = shared->skip[head_in_span];
    // Without this loop, the compiler would read B and C early, and keep them for the next rows.
    _Pragma("unroll 1") for (int t = 0; t < (C::kAhead ? 1 : sequence.length); ++t) {
      rows.unpack(*this);
      const Local<f32> token = shared->vectors[t];
      const f32 decay = shared->decay[t + head_in_span], dt = shared->dt[t + head_in_span];
      f32 x[C::kPasses], output[C::kPasses] = {};
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        x[p] = token[kValues + rows.row + Rows::row_of_pass(p)];
      }
      XE_UNROLL for (int i = 0; i < 4 * Rows::kRuns; ++i) {
        const int dim = Rows::dim_of(i / 4) + i % 4;
        const f32 query = token[dim], key = token[C::kKeyDims + dim];
        XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
          f32& value = rows.state[p][i / 4][i % 4];
          value = xe::fma(dt * x[p], key, value * decay);
          output[p] += value * query;
        }
      }
      const Out<T> to = out + (sequence.first_token + t) * out_stride + head * value_size;
      XE_UNROLL for (int p = 0; p < C::kPasses; ++p) {
        const f32 y = sum_of_lanes<C::kTeamLanes>(output[p]) + skip * x[p];
        if (Rows::is_leader()) to[u32(rows.row + Rows::row_of_pass(p))] = from_float<T>(y);
      }
      rows.pack(*this);
      if (keeps) rows.keep(*this, sequence, t);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const auto shared = reinterpret_cast<Local<Shared>>(local);
    const int unit = divide(group_id(), by_sharers), row = divide(unit, by_key_heads);
    const int group = unit - row * key_heads;
    const int head = (group_id() - row * key_heads * sharers) * own_heads();
    const ShortSequence sequence(*this, row);
    if (sequence.length == 0 || sequence.length > short_tokens) return;
    const Layout layout{*this};
    const int length = kEntries ? sequence.length : 1;
    const bool late = kEntries == 0 && norms;
    const auto conv_at = [&](u32 i) { return conv_of(group, head, i); };

    // The small loads go first, so that the convolution runs while the state arrives. There are
    // more items than threads, so with C::kAhead each has two in flight.
    const u32 threads = thread_count();
    const Item first = load_item(sequence, conv_at(thread_id()));
    const Item second = load_item(sequence, C::kAhead ? conv_at(thread_id() + threads) : -1);
    // The last threads each compute the dt of one token or head.
    const int timed = threads - 1 - thread_id();
    const int timed_head = C::kHeads > 1 ? head + min(timed, span - 1) : head;
    const T dt_input = layout.dt_input(sequence.first_token + min(timed, length - 1), timed_head);
    const f32 bias = dt_bias[timed_head], rate = decay_rates[timed_head], skip = skips[timed_head];
    Rows rows = Rows::load(*this, head, sequence, subgroup_id() * Rows::kCount, own_heads());
    const Journal<MambaStep, C::kKeyDims> journal{*this, head};
    if constexpr (kEntries > 0) journal.load(&shared->journal, sequence);
    stage(shared, length, thread_id(), first);
    if constexpr (C::kAhead) stage(shared, length, thread_id() + threads, second);
    _Pragma("unroll 1") for (u32 i = thread_id() + threads * (1 + C::kAhead);
                             i < kValues + own_rows(); i += threads) {
      stage(shared, length, i, load_item(sequence, conv_at(i)));
    }
    if (timed < length * own_heads()) {
      const f32 dt = shared->dt[timed] = layout.time_step(dt_input, bias);
      shared->decay[timed] = xe::exp(-rate * dt);  // not fast_exp: the error compounds
      if (timed < own_heads()) shared->skip[timed] = skip;
    }
    barrier();
    // The conv state has reached SLM, so this work-group's reads of it are over.
    Arrival arrival(arrivals + unit);
    const bool reports = thread_id() == threads - kSubgroupSize;
    if (reports && !late) arrival.arrive();
    if (late) {
      GatedGroup<MambaStep>::prefetch(*this, sequence.first_token, head * value_size, own_rows());
    }
    // Arriving with results waits for earlier stores, so the last rows' states are stored after it.
    while (rows.row < own_rows()) {
      if constexpr (kEntries > 0) rows.redo(*this, &shared->journal, sequence.redone);
      const int next = rows.row + subgroup_count() * Rows::kCount;
      const bool keeps = !late || next < own_rows();
      advance(rows, shared, sequence, head, keeps);
      if (!keeps) break;
      rows = Rows::load(*this, head, sequence, next, own_heads());
    }
    if (late) {
      global_barrier();
      if (reports) arrival.arrive_with_results();
    }
    if (reports) shared->is_last = arrival.is_last_of(sharers);
    if (late) global_barrier();
    else barrier();
    if (late && rows.row < own_rows()) rows.keep(*this, sequence, 0);
    // The journal's pages may be those of the initial state, which is no longer read.
    if constexpr (kEntries > 0) {
      const int end = sequence.keeps_journal ? length : 0;
      for (int t = subgroup_count() - subgroup_id(); t < end; t += subgroup_count()) {
        const Local<f32> token = shared->vectors[t];
        journal.store(sequence, t - 1, token + C::kKeyDims, token + kValues, shared->decay[t],
                      shared->dt[t]);
      }
    }
    const bool is_last = shared->is_last;
    History::keep(&shared->history, *this, sequence, is_last ? 0 : kValues, layout.channels(),
                  conv_at);
    if (!late || !is_last) return;
    const int size = ratio * value_size;
    GatedGroup<MambaStep> outputs(*this, sequence.first_token, group, size);
    outputs.store(outputs.sum_of_squares(local) * fast_reciprocal(size));  // over the dead vectors
  }
};

}  // namespace arc
