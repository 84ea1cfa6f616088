// The second of the three kernels of the chunked delta rule. prepare_chunks.hpp has the formulas.
#pragma once

#include "gdn/sequence.hpp"
#include "xe/uniform.hpp"

namespace arc {

// Carries the recurrent state through a sequence's chunks in order, and computes the outputs before
// their norm. The state stays in fp32 accumulators from the first chunk to the last.
//
// The accumulators' columns are dimensions of the value, which are independent of each other. Each
// work-group takes kTeams tiles of them, for one value head of one sequence. As in attention, its
// sub-groups form a kTeams x kSlices grid: a team takes one tile of columns, and each of its
// members kSlice of the key's dimensions.
template <class C>
struct ScanChunks {
  using T = typename C::T;

  Out<T> out;        // [tokens, value heads, value_size], not yet normed
  Out<void> states;  // [pages, value heads, value_size, key_size]; see StatePage
  In<T> vectors;     // this and the next three are the outputs of PrepareChunks
  In<T> values;
  In<T> matrices;
  In<f32> gates;
  In<i32> page_table;  // this and the following arguments are as in DeltaStep
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<i32> sources;
  i64 out_stride;
  i64 state_page_bytes;
  i64 table_stride;
  i32 page_tokens;
  i32 short_tokens;
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  i32 wide_states;
  i32 f16_states;

  static constexpr int kSlices = kHead / C::kSlice;
  static constexpr int kSubgroups = C::kTeams * kSlices;
  static constexpr int kAccumulatorSize = 8 * kTileColumns;
  static_assert(kSlices >= 2, "two members share a chunk's outputs");

  using Vectors = SlmTile<T, kChunk, 2 * kHead, false>;
  using KeysTransposed = SlmTile<T, kChunk, kHead, true>;
  using Matrices = SlmTile<T, kChunk, 2 * kChunk, false>;
  using State = Accumulator<8>[C::kSlice / 8];

  static constexpr int kMatricesAt = Vectors::kBytes + KeysTransposed::kBytes;
  static constexpr int kStageBytes = kMatricesAt + Matrices::kBytes;
  static constexpr int kLocalBytes =
      C::kStages * kStageBytes + kSubgroups * 4 * kAccumulatorSize * 4;

  // What a lane needs of a chunk besides the SLM tiles. With several pipeline stages, it is loaded
  // one chunk ahead.
  struct LaneInputs {
    Accumulator<8> value[2];
    f32 decay[2][kLaneRows], last_decay;
  };

  // Copies a chunk's Q and K, K^T, and Write and Read matrices into one pipeline stage in SLM.
  XE_FN void fill(Local<u8> stage, i64 key_head, i64 value_head) const {
    constexpr int first = 2 * kHead / Vectors::kFillWidth;
    constexpr int second = first + kHead / KeysTransposed::kFillWidth;
    constexpr int all = second + 2 * kChunk / Matrices::kFillWidth;
    const In<T> from = vectors + key_head * kChunk * 2 * kHead;
    for (int unit = subgroup_id(); unit < all; unit += kSubgroups) {
      if (unit < first) {
        Vectors{stage}.fill(0, unit * Vectors::kFillWidth, {from, 2 * kHead, kChunk, 0, 2 * kHead});
      } else if (unit < second) {
        KeysTransposed{stage + Vectors::kBytes}.fill(0, (unit - first) * KeysTransposed::kFillWidth,
                                                     {from, 2 * kHead, kChunk, kHead, 2 * kHead});
      } else {
        Matrices{stage + kMatricesAt}.fill(
            0, (unit - second) * Matrices::kFillWidth,
            {matrices + value_head * 2 * kChunk * kChunk, 2 * kChunk, kChunk, 0, 2 * kChunk});
      }
    }
  }

  // Columns past the value's end repeat its last one and are not stored.
  XE_FN int value_dim(int column, int c) const {
    return min(column + column_of(c), value_size - 1);
  }

  XE_FN void fetch(LaneInputs& inputs, i64 value_head, int column) const {
    const In<f32> decays = gates + value_head * 3 * kChunk;
    inputs.last_decay = decays[kChunk - 1];
    XE_UNROLL for (int half = 0; half < 2; ++half) {
      load_floats(inputs.decay[half], decays + 8 * half + row_of(0));
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        load_floats(inputs.value[half].value[c],
                    values + (value_head * value_size + value_dim(column, c)) * kChunk + 8 * half +
                        row_of(0));
      }
    }
  }

  // Stores this sub-group's partial sums of Q S and K S, two accumulators each, in `partials`.
  static XE_FN void multiply_state(Local<f32> partials, const State& state, Vectors slm_tile,
                                   int first_dim) {
    Accumulator<8> terms[4] = {};
    XE_UNROLL for (int d = 0; d < C::kSlice / 8; d += 2) {
      const FragmentB<T> b = to_fragment_b<T>(state[d], state[d + 1]);
      XE_UNROLL for (int which = 0; which < 2; ++which) {
        typename Vectors::Operand halves[2];
        slm_tile.read(halves, 0, which * kHead + first_dim + 8 * d);
        multiply_add(terms[2 * which], halves[0], b);
        multiply_add(terms[2 * which + 1], halves[1], b);
      }
    }
    XE_UNROLL for (int i = 0; i < 4; ++i) {
      store_accumulator(partials + i * kAccumulatorSize, terms[i]);
    }
  }

  // Adds up one of those four accumulators over the members of a team.
  static XE_FN Accumulator<8> team_sum(Local<f32> team, int tile) {
    Accumulator<8> acc = load_accumulator(team + tile * kAccumulatorSize);
    XE_UNROLL for (int s = 1; s < kSlices; ++s) {
      acc.add(load_accumulator(team + (4 * s + tile) * kAccumulatorSize));
    }
    return acc;
  }

  template <class Visit>
  static XE_FN void for_each(Accumulator<8>& acc, Visit visit) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) visit(acc.value[c][r], c, r);
    }
  }

  // Computes S = decay * S + K^T (Write R), where R is the residual.
  static XE_FN void update(State& state, Local<u8> stage, const FragmentB<T>& residual, f32 decay,
                           int first_dim) {
    typename Matrices::Operand write[2];
    Matrices{stage + kMatricesAt}.read(write, 0, 0);
    Accumulator<8> written[2] = {};
    XE_UNROLL for (int half = 0; half < 2; ++half) {
      multiply_add(written[half], write[half], residual);
    }
    const FragmentB<T> b = to_fragment_b<T>(written[0], written[1]);
    XE_UNROLL for (int d = 0; d < C::kSlice / 8; d += 2) {
      typename KeysTransposed::Operand halves[2];
      KeysTransposed{stage + Vectors::kBytes}.read(halves, 0, first_dim + 8 * d);
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        for_each(state[d + half], [&](f32& s, int, int) { s *= decay; });
        multiply_add(state[d + half], halves[half], b);
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const u32 blocks = ceil_div(value_size, C::kTeams * kTileColumns), heads = key_heads * ratio;
    const u32 id = group_uniform(group_id()), index = id / blocks, row = index / heads,
              head = index - row * heads;
    const Sequence sequence(*this, row);
    if (sequence.length <= short_tokens) return;
    const int team = u32(subgroup_id()) / kSlices, slice = u32(subgroup_id()) % kSlices;
    const int column = ((id - index * blocks) * C::kTeams + team) * kTileColumns;
    const int first_dim = slice * C::kSlice, chunks = ceil_div(sequence.length, kChunk);
    const int key_head = head / ratio;
    const i64 first = first_chunk(cu_q_lens, row);
    const auto stage = [&](u32 chunk) { return local + chunk % C::kStages * kStageBytes; };
    const auto fill_chunk = [&](int chunk) {
      if (chunk < chunks) {
        fill(stage(chunk), (first + chunk) * key_heads + key_head, (first + chunk) * heads + head);
      }
      commit_fills();
    };
    XE_UNROLL for (int chunk = 0; chunk < C::kStages - 1; ++chunk) fill_chunk(chunk);

    State state = {};
    const auto for_each_run = [&](auto visit) {
      XE_UNROLL for (int d = 0; d < C::kSlice / 8; ++d) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const int dim = column + column_of(c), at = first_dim + 8 * d + row_of(0);
          if (dim < value_size && at < key_size) {
            visit(state[d].value[c], (head * value_size + dim) * key_size + at);
          }
        }
      }
    };
    if (sequence.source >= 0) {
      const StatePage from(*this, sequence.source);
      for_each_run([&](f32 (&run)[kLaneRows], int at) { from.load(run, at); });
    }

    const auto exchange = reinterpret_cast<Local<f32>>(local + C::kStages * kStageBytes) +
                          team * kSlices * 4 * kAccumulatorSize;
    LaneInputs next;
    if constexpr (C::kStages > 1) fetch(next, first * heads + head, column);
    for (int chunk = 0; chunk < chunks; ++chunk) {
      await_fills<xe::max(C::kStages - 2, 0)>();
      barrier();
      fill_chunk(chunk + C::kStages - 1);
      if constexpr (C::kStages == 1) {
        await_fills<0>();
        barrier();
      }
      multiply_state(exchange + slice * 4 * kAccumulatorSize, state, Vectors{stage(chunk)},
                     first_dim);
      LaneInputs inputs;
      if constexpr (C::kStages > 1) {
        inputs = next;
        fetch(next, (first + min(chunk + 1, chunks - 1)) * heads + head, column);
      } else {
        fetch(inputs, (first + chunk) * heads + head, column);
      }
      barrier();
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        const Accumulator<8> k_state = team_sum(exchange, 2 + half);
        for_each(inputs.value[half],
                 [&](f32& v, int c, int r) { v -= inputs.decay[half][r] * k_state.value[c][r]; });
      }
      const FragmentB<T> residual = to_fragment_b<T>(inputs.value[0], inputs.value[1]);
      update(state, stage(chunk), residual, inputs.last_decay, first_dim);

      // The first two members of a team compute the outputs of eight tokens each.
      if (group_uniform(slice >= 2)) continue;
      typename Matrices::Operand read[2];
      Matrices{stage(chunk) + kMatricesAt}.read(read, 0, kChunk);
      Accumulator<8> intra_chunk[2] = {};
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        multiply_add(intra_chunk[half], read[half], residual);
      }
      Accumulator<8> outputs = team_sum(exchange, slice);
      const f32 second = slice, first_half = 1.f - second;  // a select would index registers
      for_each(outputs, [&](f32& o, int c, int r) {
        o = first_half * (o * inputs.decay[0][r] + intra_chunk[0].value[c][r]) +
            second * (o * inputs.decay[1][r] + intra_chunk[1].value[c][r]);
        const int t = chunk * kChunk + 8 * slice + row_of(r), dim = column + column_of(c);
        if (t < sequence.length && dim < value_size) {
          out[(sequence.first_token + t) * out_stride + head * value_size + dim] = from_float<T>(o);
        }
      });
    }
    if (sequence.pages[0] <= 0) return;
    const StatePage to(*this, sequence.pages[0]);
    for_each_run([&](f32 (&run)[kLaneRows], int at) { to.store(at, run); });
  }
};

}  // namespace arc
