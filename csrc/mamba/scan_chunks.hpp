// The second kernel of Mamba-2's chunked form. prepare_chunks.hpp has the formulas.
#pragma once

#include "gdn/chunk_dots.hpp"
#include "gemm/sum_tiles.hpp"
#include "xe/prefetch.hpp"
#include "xe/tile_reader.hpp"

namespace arc {

// Carries the recurrent state through a sequence's chunks in order, and computes the outputs before
// their norm. The state stays in fp32 accumulators from the first chunk to the last.
//
// The accumulators' columns are dimensions of a head, and each work-group takes C::kTeams tiles of
// them. A team takes one tile, and each of its members C::kSlice of the state's dimensions. No
// member needs another's state, and their shares of a chunk's outputs are added up during the next.
//
// A launch covers kHead of the state's dimensions. Each later `part` adds to the outputs.
template <class C>
struct MambaScan {
  using T = typename C::T;

  Out<T> out;  // this and the next are as in MambaStep
  Out<void> states;
  In<T> vectors;  // this and the next three are the outputs of MambaPrepare
  In<T> values;
  In<T> matrices;
  In<f32> gates;
  In<i32> page_table;  // this and the following arguments are as in those two kernels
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
  i32 matrix_pitch;
  i32 parts;
  i32 part;

  static constexpr int kSlices = kHead / C::kSlice, kColumns = C::kTeams * kTileColumns;
  static constexpr int kSubgroups = C::kTeams * kSlices, kThreads = kSubgroups * kSubgroupSize;
  static_assert(C::kStages > 1 && (C::kTeams % 2 == 0 || !kFusedEngines));

  using Queries = SlmTile<T, kChunk, kHead, false>;
  using KeysTransposed = SlmTile<T, kChunk, kHead, true>;
  // Where a fill is wider than Read, it also brings the next head's.
  using Read = SlmTile<T, kChunk, SlmTile<T, kChunk, 2 * kChunk, false>::kFillWidth, false>;
  using Sums = SumTiles<kColumns>;
  using State = Accumulator<8>[C::kSlice / 8];

  static constexpr int kReadAt = Queries::kBytes + KeysTransposed::kBytes;
  static constexpr int kStageBytes = kReadAt + Read::kBytes;
  // Chunks alternate between two places for their outputs. Where that would cost a core some of
  // its work-groups, they share one, and have a second barrier.
  static constexpr int kStagesBytes = C::kStages * kStageBytes,
                       kSumsBytes = kSlices * 2 * Sums::kFloats * 4;
  static constexpr int kPlaces =
      kAsynchronousFills || kStagesBytes + 2 * kSumsBytes <= 32 << 10 ? 2 : 1;
  static constexpr int kLocalBytes = kStagesBytes + kPlaces * kSumsBytes;

  // Where a work-group's inputs for one chunk are. Later chunks are read early without a check, so
  // the buffers must have C::kStages + 1 spare ones at their ends.
  struct Chunk {
    In<T> vectors, values, matrices;
    In<f32> gates;
  };

  XE_FN Chunk after(const Chunk& chunk, i64 count) const {
    const int heads = key_heads * ratio;
    return {chunk.vectors + count * (key_heads * parts * kChunk * kVectorPitch),
            chunk.values + count * (heads * value_size * kChunk),
            chunk.matrices + count * (kChunk * matrix_pitch),
            chunk.gates + count * (heads * 3 * kChunk)};
  }

  // What a lane needs of a chunk besides the SLM tiles. With C::kAhead it is loaded a chunk early.
  struct LaneInputs {
    PackedB x;
    f32 write[kLaneRows][2], decay[2][kLaneRows], last_decay;
  };

  XE_FN void fill(Local<u8> stage, const Chunk& from, int head) const {
    constexpr int each = kHead / Queries::kFillWidth;
    for (int unit = subgroup_id(); unit <= 2 * each; unit += kSubgroups) {
      if (unit < each) {
        Queries{stage}.fill(0, unit * Queries::kFillWidth,
                            {from.vectors, kVectorPitch, kChunk, 0, kVectorPitch});
      } else if (unit < 2 * each) {
        KeysTransposed{stage + Queries::kBytes}.fill(
            0, (unit - each) * Queries::kFillWidth,
            {from.vectors, kVectorPitch, kChunk, kHead, kVectorPitch});
      } else {
        Read{stage + kReadAt}.fill(
            0, 0, {from.matrices, matrix_pitch, kChunk, head * kChunk, matrix_pitch});
      }
    }
  }

  // A chunk's loads have only one chunk's time, which is less than DRAM takes. So each thread asks
  // for a line of the vectors, where fills are not early already, and for one of the other inputs.
  static XE_FN void prefetch_vectors(In<T> vectors) {
    constexpr u32 kLine = kLineBytes / 2, kLines = kChunk * kVectorPitch / kLine;
    XE_UNROLL for (u32 i = 0; i < kLines; i += kThreads) {
      prefetch_line_near(vectors + (i + thread_id()) % kLines * kLine);
    }
  }

  // Returns this thread's line of the other inputs. Spare threads repeat the last of the values.
  XE_FN In<u8> other_line(const Chunk& chunk, int head, int first_column) const {
    const int i = thread_id() - kChunk - 2;
    if (i < -2)
      return reinterpret_cast<In<u8>>(chunk.matrices + thread_id() * matrix_pitch + head * kChunk);
    if (i < 0) return reinterpret_cast<In<u8>>(chunk.gates + (i + 2) * kChunk);
    const int column = first_column + min(i * kLineBytes / (2 * kChunk), kColumns - 1);
    return reinterpret_cast<In<u8>>(chunk.values + min(column, value_size - 1) * kChunk);
  }

  // Columns past the head's end repeat its last one and are not stored.
  XE_FN void fetch(LaneInputs& inputs, const Chunk& from, int column) const {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const u32 dim = min(column + column_of(c), value_size - 1);
      const auto pairs = reinterpret_cast<In<u32>>(from.values + dim * kChunk);
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) inputs.x.pair[c][r] = pairs[pair_of(r)];
    }
    XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
      load_floats(inputs.write[r], from.gates + kChunk + 2 * pair_of(r));
    }
    XE_UNROLL for (int half = 0; half < 2; ++half) {
      load_floats(inputs.decay[half], from.gates + 8 * half + row_of(0));
    }
    inputs.last_decay = from.gates[kChunk - 1];
  }

  template <class Visit>
  static XE_FN void for_each(Accumulator<8>& acc, Visit visit) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) visit(acc.value[c][r], r);
    }
  }

  // Computes this sub-group's share of the outputs, and moves its state past the chunk.
  XE_FN void advance(Accumulator<8> (&outputs)[2], State& state, Local<u8> stage,
                     const LaneInputs& inputs, int slice) const {
    PackedB written;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        const u32 x = inputs.x.pair[c][r];
        written.pair[c][r] =
            pack_pair<T>(low_of<T>(x) * inputs.write[r][0], high_of<T>(x) * inputs.write[r][1]);
      }
    }
    const FragmentB<T> written_x = to_fragment_b<T>(written);
    const TileReader<Queries> queries{Queries{stage}, slice * C::kSlice};
    const TileReader<KeysTransposed> keys{KeysTransposed{stage + Queries::kBytes},
                                          slice * C::kSlice};
    XE_UNROLL for (int d = 0; d < C::kSlice / 8; d += 2) {
      typename TileReader<Queries>::Operand query[2];
      typename TileReader<KeysTransposed>::Operand key[2];
      queries.read(query, 0, 8 * d);
      keys.read(key, 0, 8 * d);
      const FragmentB<T> rounded = to_fragment_b<T>(state[d], state[d + 1]);
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        for_each(state[d + half], [&](f32& s, int) { s *= inputs.last_decay; });
      }
      XE_UNROLL for (int half = 0; half < 2; ++half)
          multiply_add(outputs[half], query[half], rounded);
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        multiply_add(state[d + half], key[half], written_x);
      }
    }
    XE_UNROLL for (int half = 0; half < 2; ++half) {
      for_each(outputs[half], [&](f32& y, int r) { y *= inputs.decay[half][r]; });
    }
    if (group_uniform(slice + part)) return;
    typename TileReader<Read>::Operand read[2];
    TileReader<Read>{Read{stage + kReadAt}, 0}.read(read, 0, 0);
    const FragmentB<T> x = to_fragment_b<T>(inputs.x);
    XE_UNROLL for (int half = 0; half < 2; ++half) multiply_add(outputs[half], read[half], x);
  }

  // Returns where a member leaves eight rows of a chunk's outputs.
  static XE_FN Sums sums_of(Local<u8> local, u32 chunk, int slice, int half) {
    return {reinterpret_cast<Local<f32>>(local + kStagesBytes) +
            ((chunk % kPlaces * kSlices + slice) * 2 + half) * Sums::kFloats};
  }

  // Adds up a chunk's outputs, and stores `rows` x `columns` of them, eight to a thread.
  // Where not all threads are needed, the last do it, since the first have the fills and Read.
  XE_FN void store_outputs(Out<T> to, Local<u8> local, int chunk, int rows, int columns) const {
    constexpr u32 kRuns = kChunk * kColumns / 8, kIdle = max<int>(kThreads - kRuns, 0);
    for (u32 i = thread_id() - kIdle; i < kRuns; i += kThreads) {
      const u32 row = i / (kColumns / 8), column = i % (kColumns / 8) * 8;
      if (row >= rows || column >= columns) continue;
      const Out<T> run = to + (row * u32(out_stride) + column);
      f32 total[8] = {};
      if (part) load_floats(total, run);
      XE_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
        const Local<f32> from = sums_of(local, chunk, slice, row / 8).at(row % 8, column);
        XE_UNROLL for (int j = 0; j < 8; ++j) total[j] += from[j];
      }
      store_floats(run, total);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const u32 blocks = ceil_div(value_size, kColumns), heads = key_heads * ratio;
    const u32 id = group_uniform(group_id()), index = id / blocks, row = index / heads;
    const u32 head = index - row * heads, group = head / ratio;
    const Sequence sequence(*this, row);
    if (sequence.length <= short_tokens) return;
    // The two sub-groups of a fused pair read the same fragments.
    const int team = u32(subgroup_id()) % C::kTeams, slice = u32(subgroup_id()) / C::kTeams;
    const int first_column = (id - index * blocks) * kColumns;
    const int column = first_column + team * kTileColumns;
    const int chunks = ceil_div(sequence.length, kChunk);
    const Chunk own = {vectors + (group * parts + part) * kChunk * kVectorPitch,
                       values + head * value_size * kChunk, matrices, gates + head * 3 * kChunk};
    Chunk ahead = after(own, first_chunk(cu_q_lens, row));
    const auto stage = [&](u32 chunk) { return local + chunk % C::kStages * kStageBytes; };
    const auto fill_chunk = [&](int chunk, const Chunk& from) {
      if (chunk < chunks) fill(stage(chunk), from, head);
      commit_fills();
    };
    Out<T> to_rows = out + sequence.first_token * out_stride + head * value_size + first_column;
    const auto store_chunk = [&](int chunk) {
      store_outputs(to_rows, local, chunk, sequence.length - chunk * kChunk,
                    value_size - first_column);
      to_rows += kChunk * out_stride;
    };
    XE_UNROLL for (int chunk = 0; chunk < C::kStages - 1; ++chunk)
        fill_chunk(chunk, after(ahead, chunk));
    In<u8> line = other_line(after(ahead, C::kStages), head, first_column);
    const u32 line_stride = other_line(after(ahead, C::kStages + 1), head, first_column) - line;

    State state = {};
    const auto for_each_run = [&](auto visit) {
      XE_UNROLL for (int d = 0; d < C::kSlice / 8; ++d) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const int dim = column + column_of(c);
          const int at = part * kHead + slice * C::kSlice + 8 * d + row_of(0);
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

    LaneInputs next;
    if constexpr (C::kAhead) fetch(next, ahead, column);
    _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk) {
      if constexpr (!C::kAhead) fetch(next, ahead, column);
      const LaneInputs inputs = next;
      ahead = after(ahead, 1);
      if constexpr (C::kAhead) fetch(next, ahead, column);
      if constexpr (!kAsynchronousFills) prefetch_vectors(after(ahead, C::kStages).vectors);
      line += line_stride;
      if (subgroup_id() * kSubgroupSize < kChunk + 2 + kColumns / 2) prefetch_line(line);
      await_fills<C::kStages - 2>();
      barrier();
      fill_chunk(chunk + C::kStages - 1, after(ahead, C::kStages - 2));
      if (chunk) store_chunk(chunk - 1);
      Accumulator<8> outputs[2] = {};
      advance(outputs, state, stage(chunk), inputs, slice);
      if constexpr (kPlaces == 1) barrier();
      XE_UNROLL for (int half = 0; half < 2; ++half) {
        sums_of(local, chunk, slice, half).store(team, outputs[half]);
      }
    }
    barrier();
    store_chunk(chunks - 1);
    if (sequence.pages[0] <= 0) return;
    const StatePage to(*this, sequence.pages[0]);
    for_each_run([&](f32 (&run)[kLaneRows], int at) { to.store(at, run); });
  }
};

}  // namespace arc
