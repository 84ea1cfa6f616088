// Split-KV decode over a paged cache: attention for sequences that have few queries each.
#pragma once

#include <xe/uniform.hpp>

#include "attention/decode_loaders.hpp"
#include "attention/partials.hpp"
#include "attention/query_tile.hpp"
#include "xe/arrival.hpp"

namespace arc {

// Computes softmax(scale * Q K^T) V with an online softmax. As in PrefillAttention, both GEMMs
// are transposed, so the accumulators' columns are the queries that share a KV head.
//
// Each work-group takes kTiles tiles of queries and one split of the keys (see splits.hpp), kKeys
// keys at a time. Each of its sub-groups takes kSlice of the head's dimensions, of the keys and of
// the values. They add up their partial scores between the two GEMMs, and share nothing else.
//
// With kMla, a slot holds one latent vector that is both key and value. With kPacked, the cache is
// quantized.
template <class C>
struct Decode {
  using T = typename C::T;

  Out<T> out;            // [tokens, heads, head_size], the last two contiguous
  In<T> queries;         // [tokens, heads, head_size]
  In<T> cache;           // [pages, kv_heads, page_size, 2 * head_size], K then V
  In<void> packed;       // kPacked: replaces `cache`; see packed_block.hpp; strides are in bytes
  In<f32> centroids;     // [16], for keys that are coded with centroids
  In<i32> page_table;    // [sequences, table_columns]
  In<i32> kv_lens;       // [sequences], new tokens included
  In<i32> cu_q_lens;     // [sequences + 1]
  In<f32> sinks;         // [heads] or null
  In<f32> alibi_slopes;  // [heads] or null
  In<T> gates;           // as the queries, or null: their sigmoid multiplies the output
  Out<f32> partials;     // see MergeSplits
  Out<i32> arrivals;     // one for each Work::unit, or null if MergeSplits follows
  i64 out_token_stride;
  i64 query_token_stride;
  i64 query_head_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i64 page_stride;
  i64 kv_head_stride;
  i64 table_stride;
  i64 by_kv_heads;  // this and the next three are for divide()
  i64 by_group;
  i64 by_blocks;  // the blocks of kColumns queries of a sequence
  i64 by_sequences;
  i32 table_columns;
  i32 slot_stride;
  i32 page_blocks;      // page_size / 16
  u32 page_reciprocal;  // ceil(2^31 / page_blocks)
  i32 key_coding;       // see Coding in packed_block.hpp
  i32 value_coding;
  i32 first_group;  // this launch's first work-group; long work takes several launches
  i32 sequences;
  i32 kv_heads;
  i32 group;  // query heads per KV head
  i32 head_size;
  i32 causal;
  i32 window;         // 0 for none
  i32 decode_tokens;  // the most query tokens that one sequence has
  i32 splits;         // see Splits for this and the next two
  i32 wanted_splits;
  i32 shortest_bits;
  f32 scale;
  f32 value_scale;
  f32 soft_cap;  // 0 for none

  static constexpr int kSubgroups = C::kSubgroups, kKeyTiles = C::kKeys / 8;
  static constexpr int kThreads = kSubgroups * kSubgroupSize, kColumns = C::kTiles * kTileColumns;
  static_assert(kSubgroups * C::kSlice >= C::kHead && Splits::kShortest % C::kKeys == 0);
  static_assert(!kFusedEngines || kSubgroups % 2 == 0);

  using Span = KeySpan<Decode>;
  using Plain = Choose<kHasRegisterTile, DirectLoader<C, Span>, StagedLoader<C, Span>>;
  using Loader = typename Choose<C::kPacked, PackedLoader<C, Span>, typename Plain::Type>::Type;
  using Tile = QueryTile<Decode>;
  using State = SoftmaxState<C::kSlice / 8>;
  using Scores = Accumulator<8>[C::kTiles][kKeyTiles];
  using Queries = FragmentB<T>[C::kTiles][C::kSlice / 16];

  static constexpr int kScoreCount = kColumns * C::kKeys;
  static constexpr int kLocalBytes =
      Loader::kBytes + (kSubgroups > 1 ? kSubgroups * kScoreCount : 16) * 4;

  // What one work-group computes.
  struct Work {
    SharedQueries queries;
    int sequence, first_column;
    int unit;  // the number of this block of queries
    int split, unit_splits;
  };

  // Maps the work-group's id to its work and its keys, and returns false if it has none.
  XE_FN bool find_work(Work& work, Span& span) const {
    // Splits vary slowest, so that the surplus ones are dispatched last.
    const u32 id = first_group + group_uniform(group_id());
    const u32 blocks = ceil_div(decode_tokens * group, kColumns);
    const u32 index = divide(id, by_kv_heads), row = divide(index, by_blocks);
    const u32 kv_head = id - index * kv_heads, block = index - row * blocks;
    work.split = divide(row, by_sequences);
    work.sequence = row - work.split * sequences;
    work.unit = (work.sequence * blocks + block) * kv_heads + kv_head;
    work.first_column = block * kColumns;

    // A short sequence's split starts here, so its first page need not wait for the length.
    span.pages = page_table + work.sequence * table_stride;
    span.known_column = min(span.column_of_key(work.split << shortest_bits), table_columns - 1);
    span.known_page = span.pages[span.known_column];
    const int first_token = cu_q_lens[work.sequence], kv_len = kv_lens[work.sequence];
    const int q_len = cu_q_lens[work.sequence + 1] - first_token;
    work.queries = {int(kv_head), first_token, kv_len - q_len, q_len * group, kv_len};
    // No length is negative. Testing for it keeps the compiler from moving the page's load down.
    const bool never = (span.known_page & kv_len) < 0;
    if ((work.first_column >= work.queries.count) | (kv_len < q_len) | never) return false;

    // All of a sequence's tokens use the same splits, which MergeSplits relies on.
    const int begin = first_key(kv_len - q_len, window);
    const Splits plan(kv_len - begin, wanted_splits, splits, C::kKeys, shortest_bits);
    work.unit_splits = plan.count;
    span.kv_head = kv_head;
    span.begin = begin + work.split * plan.span;
    span.end = min(kv_len, span.begin + plan.span);
    return work.split < plan.count;
  }

  XE_FN Tile tile_of(const Work& work, int t) const {
    return {*this, work.queries, work.first_column + t * kTileColumns};
  }

  // The first GEMM: this sub-group's slice of K Q^T.
  static XE_FN void multiply_qk(Scores& scores, const Queries& q, const Loader& loader) {
    XE_UNROLL for (int d = 0; d < C::kSlice / 16; ++d) {
      XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
        typename Loader::KeyOperand halves[2];
        loader.read_keys(halves, 8 * k, 16 * d);
        XE_UNROLL for (int i = 0; i < 2 * C::kTiles; ++i) {
          const int half = i / C::kTiles, t = i % C::kTiles;
          multiply_add(scores[t][k + half], halves[half], q[t][d]);
        }
      }
    }
  }

  // Adds up the sub-groups' partial scores through SLM. All add them in the same order, so all get
  // the same result.
  static XE_FN void add_slices(Scores& scores, Local<f32> place) {
    constexpr int count = C::kTiles * kKeyTiles, size = 8 * kTileColumns;
    XE_UNROLL for (int i = 0; i < count; ++i) {
      store_accumulator(place + subgroup_id() * kScoreCount + i * size,
                        scores[i / kKeyTiles][i % kKeyTiles]);
    }
    barrier();
    // With many slices, a second barrier costs less than reading them all in every sub-group.
    constexpr bool shared = kSubgroups > 4;
    if constexpr (shared) {
      // A thread's run of scores is one message. Without XMX there are no registers for a run.
      constexpr int each = kHasRegisterTile ? kScoreCount / kThreads : 1;
      constexpr int run = each >= 4 ? 4 : each >= 2 ? 2 : 1;
      _Pragma("unroll 1") for (u32 i = run * thread_id(); i < kScoreCount; i += run * kThreads) {
        const Local<f32> own = place + i;
        f32 sums[run];
        XE_UNROLL for (int slice = 0; slice < kSubgroups; ++slice) {
          XE_UNROLL for (int j = 0; j < run; ++j) {
            sums[j] = slice ? sums[j] + own[slice * kScoreCount + j] : own[j];
          }
        }
        XE_UNROLL for (int j = 0; j < run; ++j) own[j] = sums[j];
      }
      barrier();
    }
    XE_UNROLL for (int i = 0; i < count; ++i) {
      Accumulator<8>& sum = scores[i / kKeyTiles][i % kKeyTiles];
      sum = load_accumulator(place + i * size);
      XE_UNROLL for (int slice = 1; slice < (shared ? 1 : kSubgroups); ++slice) {
        sum.add(load_accumulator(place + slice * kScoreCount + i * size));
      }
    }
  }

  // The second GEMM: adds this sub-group's slice of V^T P^T to the output accumulators.
  static XE_FN void multiply_pv(State (&state)[C::kTiles], const Scores& probabilities,
                                const Loader& loader) {
    XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
      FragmentB<T> p[C::kTiles];
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        p[t] = to_fragment_b<T>(probabilities[t][k], probabilities[t][k + 1]);
      }
      XE_UNROLL for (int d = 0; d < C::kSlice / 8; d += 2) {
        typename Loader::ValueOperand halves[2];
        loader.read_values(halves, 8 * k, 8 * d);
        XE_UNROLL for (int i = 0; i < 2 * C::kTiles; ++i) {
          const int half = i / C::kTiles, t = i % C::kTiles;
          multiply_add(state[t].acc[d + half], halves[half], p[t]);
        }
      }
    }
  }

  XE_FN Out<f32> partial_of(const Work& work, const Query& query, int split) const {
    const int slot = work.sequence * decode_tokens + query.token - work.queries.first_token;
    return partials +
           (i64(slot * kv_heads * group + query.head) * splits + split) * (head_size + 4);
  }

  // The epilogue: stores the normalized output, or this split's partial result.
  XE_FN void store(const State& state, const Work& work, const Tile& tile, int first_dim) const {
    const f32 factor = C::kPacked ? value_scale : 1.f;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const f32 exp_sum = column_sum(state.exp_sum[c]);
      if (tile.first + column_of(c) >= work.queries.count) continue;
      const Query query = tile.at(column_of(c));
      if (work.unit_splits > 1) {
        const Out<f32> to = partial_of(work, query, work.split);
        store_output(to, state.acc, c, first_dim, head_size, factor, In<T>{});
        if (first_dim == 0 && row_of(0) == 0) {
          to[head_size] = state.max_score[c];
          to[head_size + 1] = exp_sum;
        }
      } else {
        store_output(out + query.token * out_token_stride + query.head * head_size, state.acc, c,
                     first_dim, head_size,
                     factor * normalizer(state.max_score[c], exp_sum, sinks, query.head),
                     gates ? gates + query.token * gate_token_stride + query.head * gate_head_stride
                           : nullptr);
      }
    }
  }

  // Does the work of MergeSplits, if this is the last split of its queries to finish. That saves a
  // launch, but is slower for many splits, since one work-group reads them all.
  XE_FN void merge_if_last(const Work& work, Local<i32> is_last) const {
    global_barrier();
    if (thread_id() == 0) {
      Arrival split(arrivals + work.unit);
      split.arrive_with_results();
      *is_last = split.is_last_of(work.unit_splits);
    }
    global_barrier();
    if (!*is_last) return;
    const u32 width = u32(head_size) / 4;
    const u32 items = min(work.queries.count - work.first_column, kColumns) * width;
    _Pragma("unroll 1") for (u32 i = thread_id(); i < items; i += kThreads) {
      const u32 column = i / width, index = i - column * width;
      const Query query = tile_of(work, 0).at(column);
      T gate[4] = {};
      load_gates(gate, *this, query.token, query.head, 4 * index);
      MergedOutput merged;
      const In<f32> results = partial_of(work, query, 0);
      merged.merge<4>([&](u32 at) { return load_words(results + at); }, 0, 1, work.unit_splits,
                      head_size, 4 * index);
      merged.store<T>(out + query.token * out_token_stride + query.head * head_size + 4 * index,
                      sinks, query.head, gates, gate);
    }
  }

  XE_FN void run(Local<u8> local) const {
    Work work;
    Span span{*this};
    if (!find_work(work, span)) return;
    const int first_dim = kSubgroups == 1 ? 0 : subgroup_id() * C::kSlice;
    const auto exchange = reinterpret_cast<Local<f32>>(local + Loader::kBytes);
    Loader loader(span, local, exchange + (kSubgroups == 1 ? 0 : subgroup_id() * kScoreCount),
                  first_dim);

    // Loaded after the first codes, the queries could make every step wait for the next one's.
    Queries q;
    if constexpr (!C::kAhead) loader.start();
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      tile_of(work, t).template load<kHasRegisterTile>(
          q[t], first_dim, [](int d, int r) { return Loader::pair_at(d, r); });
    }
    if constexpr (C::kAhead) loader.start();

    // Every query attends to the keys in [unmasked_begin, unmasked_end).
    const Tile first = tile_of(work, 0);
    const int unmasked_begin = first.visible_begin(first.at(kColumns - 1).position);
    const int unmasked_end = first.visible_end(first.at(0).position);
    State state[C::kTiles];
    for (int step = 0, key = span.begin; key < span.end; ++step, key += C::kKeys) {
      Scores scores = {};
      loader.fetch_keys(step, key);
      multiply_qk(scores, q, loader);
      loader.fetch_values(key);
      if constexpr (kSubgroups > 1) add_slices(scores, exchange);
      const bool masked = key < unmasked_begin || key + C::kKeys > unmasked_end;
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        tile_of(work, t).mask(scores[t], key, masked);
        state[t].update(scores[t], scale * kLog2E);
      }
      multiply_pv(state, scores, loader);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t)
        store(state[t], work, tile_of(work, t), first_dim);
    if (arrivals && work.unit_splits > 1) merge_if_last(work, reinterpret_cast<Local<i32>>(local));
  }
};

}  // namespace arc
