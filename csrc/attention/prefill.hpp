// Paged FlashAttention over the prefilling sequences of a ragged batch.
#pragma once

#include "attention/query_tile.hpp"
#include "attention/staging.hpp"
#include "xe/tile_reader.hpp"

namespace arc {

// Computes softmax(scale * Q K^T) V with an online softmax.
//
// Both GEMMs are transposed, S^T = K Q^T and O^T = V^T P^T, so the accumulators' columns are
// queries and a query's softmax stays within a lane. The queries are all (token, head) pairs of a
// sequence that share one KV head, so K and V are read once for all the heads of a GQA group.
//
// Each work-group takes kColumns queries of one KV head, and stages kKeys keys at a time in SLM.
// Its sub-groups form a kSlices x kTeams grid: a team takes kTiles tiles of queries, and each of
// its members takes kSlice of the head's dimensions. The members add up their partial scores
// between the two GEMMs. A sub-group thus needs the same registers at every head size.
//
// With kMla, a slot holds one latent vector that is both key and value. With kPacked, the cache is
// quantized. If kValueHead is less than kHead, the values and the output have only value_size
// dimensions, as MLA's have once they are decompressed.
template <class C>
struct PrefillAttention {
  using T = typename C::T;

  Out<T> out;            // [tokens, heads, head_size], the last two contiguous
  In<T> queries;         // [tokens, heads, head_size]
  In<T> cache;           // [pages, kv_heads, page_size, 2 * head_size], K then V
  In<void> packed;       // kPacked: replaces `cache`; see packed_block.hpp; strides are in bytes
  In<f32> centroids;     // [16], for keys that are coded with centroids
  In<i32> page_table;    // [sequences, pages per sequence]
  In<i32> kv_lens;       // [sequences], new tokens included
  In<i32> cu_q_lens;     // [sequences + 1]
  In<f32> sinks;         // [heads] or null
  In<f32> alibi_slopes;  // [heads] or null
  In<T> gates;           // as the queries, or null: their sigmoid multiplies the output
  i64 out_token_stride;
  i64 query_token_stride;
  i64 query_head_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i64 kv_head_stride;
  i64 table_stride;
  i64 by_kv_heads;  // this and the next are for divide()
  i64 by_group;
  u32 page_stride;
  i32 slot_stride;
  i32 page_blocks;      // page_size / 16
  u32 page_reciprocal;  // ceil(2^31 / page_blocks)
  i32 key_coding;       // see Coding in packed_block.hpp
  i32 value_coding;
  i32 first_group;  // this launch's first work-group; long work takes several launches
  i32 all_groups;   // the work-groups of all those launches
  i32 first_sequence;
  i32 end_sequence;
  i32 kv_heads;
  i32 group;  // query heads per KV head
  i32 head_size;
  i32 causal;
  i32 window;  // 0 for none
  f32 scale;
  f32 value_scale;
  f32 soft_cap;    // 0 for none
  i32 value_size;  // read only if kNarrow

  static constexpr int kSlices = C::kHead / C::kSlice;
  static constexpr int kSubgroups = C::kTeams * kSlices;
  static constexpr int kTeamColumns = C::kTiles * kTileColumns;
  static constexpr int kColumns = C::kTeams * kTeamColumns;
  static constexpr int kKeyTiles = C::kKeys / 8;
  static constexpr int kValueSlice = C::kValueHead / kSlices;
  static_assert(C::kValueHead % (16 * kSlices) == 0);
  static_assert(!kFusedEngines || C::kTeams % 2 == 0, "a fused pair must read the same slice");

  // If the keys are copied a step before their values, the barrier of the partial scores also
  // guards the stages, and a step needs no other.
  static constexpr bool kOneBarrier = !C::kPacked && C::kAhead && C::kStages == 2 && kSlices == 2;

  // Without XMX there is one team, and the narrow kernel's wide slices would spill on Meteor Lake.
  static constexpr bool kHoldsQueries = C::kTeams > 1 || C::kValueHead == C::kHead;

  using Staged = Stages<PrefillAttention, C>;
  using PlainLoader =
      typename Choose<bool(C::kAhead), PrefetchingLoader<PrefillAttention, C, kOneBarrier>,
                      DirectLoader<PrefillAttention, C>>::Type;
  using Loader =
      typename Choose<bool(C::kPacked), PackedLoader<PrefillAttention, C>, PlainLoader>::Type;
  using KeyReader = TileReader<typename Staged::Keys>;
  using ValueReader = TileReader<typename Staged::Values>;
  using Tile = QueryTile<PrefillAttention>;
  using State = SoftmaxState<kValueSlice / 8>;
  using Scores = Accumulator<8>[C::kTiles][kKeyTiles];
  using Queries = FragmentB<T>[C::kTiles][C::kSlice / 16];

  static constexpr int kScoreCount = kTeamColumns * C::kKeys;
  static constexpr int kScoresAt = C::kStages * Staged::kStageBytes;
  static constexpr int kCentroidsAt = kScoresAt + (kSlices > 1 ? kSubgroups * kScoreCount * 4 : 0);
  static constexpr int kLocalBytes = kCentroidsAt + (C::kPacked ? 64 : 0);

  // The softmax's reference may lag the largest score by this many powers of two, which makes
  // rescaling rare. The probabilities then reach 256, and still fit in fp16.
  static constexpr f32 kSlack = 8.f;

  static XE_FN Local<f32> centroid_table(Local<u8> local) {
    return reinterpret_cast<Local<f32>>(local + kCentroidsAt);
  }

  XE_FN int output_size() const { return C::kValueHead < C::kHead ? value_size : head_size; }

  // Returns the number of a sequence's first block of queries. Each sequence leaves room for one
  // partial block, so the number follows from cu_q_lens alone, and a binary search finds the
  // sequence of a block.
  XE_FN int first_block(int sequence) const {
    const u32 tokens = cu_q_lens[sequence] - cu_q_lens[first_sequence];
    return tokens * group / kColumns + sequence - first_sequence;
  }

  // What one work-group computes.
  struct Work {
    SharedQueries all;
    int sequence, first_column;
  };

  // Maps the work-group's id to its work, and returns false if it has none.
  XE_FN bool find_work(Work& work) const {
    const u32 id = first_group + group_uniform(group_id()), index = divide(id, by_kv_heads);
    // Late queries see the most keys, so they start first.
    const int wanted = divide(all_groups, by_kv_heads) - 1 - index;
    int low = first_sequence, high = end_sequence;
    while (high - low > 1) {
      const int middle = (low + high) >> 1;
      if (first_block(middle) <= wanted) low = middle;
      else high = middle;
    }
    const int first_token = cu_q_lens[low], q_len = cu_q_lens[low + 1] - first_token;
    const int kv_head = id - index * kv_heads, kv_len = kv_lens[low];
    work.all = SharedQueries{kv_head, first_token, kv_len - q_len, q_len * group, kv_len};
    work.sequence = low;
    work.first_column = (wanted - first_block(low)) * kColumns;
    return (work.first_column < work.all.count) & (kv_len >= q_len);
  }

  // The first GEMM: this sub-group's slice of K Q^T.
  static XE_FN void multiply_qk(Scores& scores, const Queries& q, KeyReader keys) {
    XE_UNROLL for (int d = 0; d < C::kSlice / 16; ++d) {
      XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
        typename KeyReader::Operand halves[2];
        keys.read(halves, 8 * k, 16 * d);
        XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
          multiply_add(scores[t][k], halves[0], q[t][d]);
          multiply_add(scores[t][k + 1], halves[1], q[t][d]);
        }
      }
    }
  }

  // Adds the partial scores of the team's other members, through SLM. `team` has a place for each.
  static XE_FN void add_slices(Scores& scores, Local<f32> team, u32 own_place, bool active) {
    constexpr int count = C::kTiles * kKeyTiles, size = 8 * kTileColumns;
    if (active) {
      XE_UNROLL for (int i = 0; i < count; ++i) {
        store_accumulator(team + own_place * kScoreCount + i * size,
                          scores[i / kKeyTiles][i % kKeyTiles]);
      }
    }
    barrier();
    if (!active) return;
    _Pragma("nounroll") for (int other = 1; other < kSlices; ++other) {
      const Local<f32> from = team + (own_place + other) % kSlices * kScoreCount;
      XE_UNROLL for (int i = 0; i < count; ++i) {
        Accumulator<8> sum = load_accumulator(from + i * size);
        sum.add(scores[i / kKeyTiles][i % kKeyTiles]);
        overwrite(scores[i / kKeyTiles][i % kKeyTiles], sum);
      }
    }
  }

  // Makes the scores exponents, relative to their columns' references.
  XE_FN void to_exponents(State (&state)[C::kTiles], Scores& scores) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      state[t].raise_max(scores[t], scale * kLog2E, kSlack);
      XE_UNROLL for (Accumulator<8>& tile : scores[t]) {
        Accumulator<8> exponents = tile;
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (f32& s : exponents.value[c]) {
            s = s * (scale * kLog2E) - state[t].max_score[c];
          }
        }
        overwrite(tile, exponents);
      }
    }
  }

  // The second GEMM: adds this sub-group's slice of V^T P^T to the output accumulators. Each 16
  // keys are exponentiated while the 16 before them are multiplied, because a barrier lines up the
  // sub-groups, and so no other one would use XMX meanwhile.
  static XE_FN void multiply_pv(State (&state)[C::kTiles], Scores& exponents, ValueReader values) {
    // On Alchemist each run of DPAS costs a dummy one. Longer runs need the registers of 16 keys.
    constexpr int run = kFusedEngines && C::kKeys == 16 && kValueSlice % 32 == 0 ? 2 : 1;
    constexpr int blocks = kValueSlice / 16, rows = 2 * kLaneRows;
    const auto weigh = [&](int k, int first, int end) {
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < rows; ++r) {
            f32& s = exponents[t][k + r / kLaneRows].value[c][r % kLaneRows];
            if (r >= first && r < end) s = state[t].weigh(s, c);
          }
        }
      }
    };
    weigh(0, 0, rows);
    XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
      FragmentB<T> p[C::kTiles];
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        p[t] = to_fragment_b<T>(exponents[t][k], exponents[t][k + 1]);
      }
      XE_UNROLL for (int d = 0; d < blocks; d += run) {
        typename ValueReader::Operand halves[run][2];
        XE_UNROLL for (int i = 0; i < run; ++i) values.read(halves[i], 8 * k, 16 * (d + i));
        if (k + 2 < kKeyTiles) weigh(k + 2, d * rows / blocks, (d + run) * rows / blocks);
        XE_UNROLL for (int i = 0; i < 2 * run; ++i) {
          XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
            multiply_add(state[t].acc[2 * d + i], halves[i / 2][i % 2], p[t]);
          }
        }
      }
    }
  }

  // The epilogue: stores a tile's normalized output.
  XE_FN void store(const State& state, const Tile& tile, int first_dim) const {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const f32 exp_sum = column_sum(state.exp_sum[c]);
      const int column = opaque(column_of(c));
      if (tile.first + column >= tile.all.count) continue;
      const Query query = tile.at(column);
      const f32 factor = normalizer(state.max_score[c], exp_sum, sinks, query.head);
      store_output<kLaneRows == 8 ? 2 : 1>(
          out + query.token * out_token_stride + query.head * output_size(), state.acc, c,
          first_dim, output_size(), C::kPacked ? factor * value_scale : factor,
          gates ? gates + query.token * gate_token_stride + query.head * gate_head_stride
                : nullptr);
    }
  }

  XE_FN void run(Local<u8> local) const {
    Work work;
    if (!find_work(work)) return;
    const u32 team = u32(subgroup_id()) % C::kTeams, slice = u32(subgroup_id()) / C::kTeams;
    const int first_dim = kSlices > 1 ? slice * C::kSlice : 0;
    const int first_value = kSlices > 1 ? slice * kValueSlice : 0;
    const Tile block{*this, work.all, work.first_column};
    const auto tile = [&](int t) {
      return Tile{*this, work.all, int(block.first + team * kTeamColumns + t * kTileColumns)};
    };
    const auto position = [&](int column) { return block.at(column).position; };

    Loader loader{{*this, local, work.sequence, work.all.kv_head, first_key(position(0), window),
                   block.visible_end(position(kColumns - 1))}};
    const auto advance = [&](int step) {
      loader.copy(step);
      if constexpr (C::kAhead) loader.request(step + 1);
      if constexpr (!C::kPacked) commit_fills();
    };
    Queries q;
    const auto load_queries = [&] {
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        tile(t).template load<false>(q[t], first_dim,
                                     [](int step, int r) { return 8 * step + pair_of(r); });
      }
    };
    // Loaded after the first codes, the queries could make every step wait for the next one's.
    if constexpr (C::kPacked) load_queries();
    if constexpr (C::kAhead) loader.request(-kOneBarrier);
    if constexpr (C::kPacked) {
      if (centroids && thread_id() < 16) {
        centroid_table(local)[thread_id()] = centroids[thread_id()];
      }
      if constexpr (C::kStages > 1) barrier();
    }
    XE_UNROLL for (int step = -kOneBarrier; step < C::kStages - 1; ++step) advance(step);
    if constexpr (!C::kPacked && kHoldsQueries) load_queries();
    if constexpr (kOneBarrier) barrier();

    // Every query of the team attends to the keys in [unmasked_begin, unmasked_end). The team rests
    // from team_end on, where its queries and those of a fused partner see nothing.
    const int unmasked_begin = block.visible_begin(position((team + 1) * kTeamColumns - 1));
    const int unmasked_end = block.visible_end(position(team * kTeamColumns));
    const int idle = block.first + int(team & ~u32(kFusedEngines)) * kTeamColumns >= work.all.count;
    const int last = ((team | kFusedEngines) + 1) * kTeamColumns - 1;
    const int team_end = group_uniform(idle ? 0 : block.visible_end(position(last)));

    State state[C::kTiles];
    for (int step = 0, key = loader.begin; key < loader.end; ++step, key += C::kKeys) {
      await_fills<xe::max(C::kStages - 2, 0)>();
      if constexpr (!kOneBarrier) barrier();
      if constexpr (C::kStages == 1) {
        advance(step);
        await_fills<0>();
        barrier();
      } else if constexpr (kAsynchronousFills) {
        advance(step + C::kStages - 1);
      }
      const bool active = C::kTeams == 1 || key < team_end;
      Scores scores = {};
      if constexpr (!kHoldsQueries) load_queries();
      if (active) multiply_qk(scores, q, {loader.keys(step), first_dim});
      if constexpr (kSlices > 1) {
        // With one barrier, a member may overwrite only the place that it has itself just read.
        add_slices(scores,
                   reinterpret_cast<Local<f32>>(local + kScoresAt) + team * kSlices * kScoreCount,
                   kOneBarrier ? slice ^ (step & 1) : slice, active);
      }
      if (active) {
        const bool masked = key < unmasked_begin || key + C::kKeys > unmasked_end;
        // Most steps pass all three with one branch.
        if (masked | (soft_cap > 0.f) | bool(alibi_slopes)) {
          XE_UNROLL for (int t = 0; t < C::kTiles; ++t) tile(t).mask(scores[t], key, masked);
        }
        to_exponents(state, scores);
        multiply_pv(state, scores, {loader.values(step), first_value});
      }
      // A fill that passes through registers runs while the scores hold none.
      if constexpr (C::kStages > 1 && !kAsynchronousFills) advance(step + C::kStages - 1);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) store(state[t], tile(t), first_value);
  }
};

}  // namespace arc
