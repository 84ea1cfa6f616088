// Paged FlashAttention over a ragged batch. One body serves prefill and decode, which differ in
// their tiling and in how a work-group finds its work.
#pragma once

#include "attention/packed_block.hpp"
#include "attention/partials.hpp"
#include "xe/arrival.hpp"
#include "xe/divide.hpp"

namespace arc {

// Computes softmax(scale * Q K^T) V with an online softmax.
//
// Both GEMMs are transposed, S^T = K Q^T and O^T = V^T P^T, so the accumulators' columns are
// queries and a query's softmax stays within a lane. The queries are all (token, head) pairs of a
// sequence that share one KV head, so K and V are read once for all the heads of a GQA group.
//
// Each work-group takes kColumns queries of one KV head, and in decode one split of the keys (see
// splits.hpp). It stages kKeys keys at a time in SLM. Its sub-groups form a kTeams x kSlices grid:
// a team takes kTiles tiles of queries, and each of its members takes kSlice of the head's
// dimensions. The members add up their partial scores between the two GEMMs. A sub-group thus needs
// the same registers at every head size.
//
// With kMla, a slot holds one latent vector that is both key and value. With kPacked, the cache is
// quantized, and is dequantized on its way to SLM. If kValueHead is less than kHead, the values and
// the output have only value_size dimensions, as MLA's have once they are decompressed.
template <class C>
struct Attention {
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
  Out<f32> partials;     // decode: see MergeSplits
  Out<i32> arrivals;     // decode: one for each Work::unit, or null if MergeSplits follows
  i64 out_token_stride;
  i64 query_token_stride;
  i64 query_head_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i64 page_stride;
  i64 kv_head_stride;
  i64 table_stride;
  i64 by_kv_heads;  // decode: this and the next three are for divide()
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
  i32 all_groups;   // the work-groups of all those launches
  i32 first_sequence;
  i32 end_sequence;
  i32 kv_heads;
  i32 group;  // query heads per KV head
  i32 head_size;
  i32 causal;
  i32 window;         // 0 for none
  i32 decode_tokens;  // the most query tokens that one sequence has
  i32 splits;         // see Splits for this and the next
  i32 wanted_splits;
  f32 scale;
  f32 value_scale;
  f32 soft_cap;    // 0 for none
  i32 value_size;  // read only if kNarrow

  static constexpr int kSlices = C::kHead / C::kSlice;
  static constexpr int kSubgroups = C::kTeams * kSlices;
  static constexpr int kTeamColumns = C::kTiles * kTileColumns;
  static constexpr int kColumns = C::kTeams * kTeamColumns;
  static constexpr int kKeyTiles = C::kKeys / 8;
  static constexpr bool kNarrow = C::kValueHead < C::kHead;
  static constexpr int kValueSlice = C::kValueHead / kSlices;
  static_assert(C::kValueHead % (16 * kSlices) == 0);
  static_assert(!C::kDecode || Splits::kShortest % C::kKeys == 0);

  using Keys = SlmTile<T, C::kKeys, C::kHead, false>;
  using Values = SlmTile<T, C::kKeys, C::kValueHead, true>;
  using State = SoftmaxState<kValueSlice / 8>;
  using Scores = Accumulator<8>[C::kTiles][kKeyTiles];
  using Queries = FragmentB<T>[C::kTiles][C::kSlice / 16];

  static constexpr int kStageBytes = Keys::kBytes + Values::kBytes;
  static constexpr int kScoreCount = kTeamColumns * C::kKeys;
  static constexpr int kCentroidsAt =
      C::kStages * kStageBytes + (kSlices > 1 ? kSubgroups * kScoreCount * 4 : 0);
  static constexpr int kLocalBytes = kCentroidsAt + (C::kPacked ? 64 : 0);

  // What one work-group computes.
  struct Work {
    int sequence, kv_head, split;
    int unit, unit_splits;  // decode: the number of these queries, and how many splits they have
    int first_column, live_columns;  // of the sequence's q_len * group
    int first_token, first_position, kv_len;
    int begin, end;                  // the range of keys
    int likely_column, likely_page;  // decode: one entry of the page table
  };

  // The query in a column. Columns past the end repeat the last one and are not stored.
  struct Query {
    int token, head, position;
  };

  XE_FN int output_size() const { return kNarrow ? value_size : head_size; }

  // Decode is short enough for divisions to show. Prefill is not, and has no registers to spare.
  static XE_FN f32 ratio(f32 a, f32 b) { return C::kDecode ? a * fast_reciprocal(b) : a / b; }
  static XE_FN u32 quotient(u32 n, u32 d, i64 by_d) { return C::kDecode ? divide(n, by_d) : n / d; }

  XE_FN Query query_at(const Work& work, int column) const {
    column = min(column, work.live_columns - 1);
    const int token = quotient(column, group, by_group);
    return {work.first_token + token, work.kv_head * group + column - token * group,
            work.first_position + token};
  }

  // The range of keys that a query attends to.
  XE_FN int visible_begin(int position) const { return window > 0 ? position - window + 1 : 0; }
  XE_FN int visible_end(int position, int kv_len) const {
    return causal ? position + 1 : window > 0 ? min(kv_len, position + window) : kv_len;
  }

  // Returns the number of a sequence's first block of queries in prefill. Each sequence leaves room
  // for one partial block, so the number follows from cu_q_lens alone, and a binary search finds
  // the sequence of a block.
  XE_FN int first_block(int sequence) const {
    const u32 tokens = cu_q_lens[sequence] - cu_q_lens[first_sequence];
    return tokens * group / kColumns + sequence - first_sequence;
  }

  // Returns the column of the page table that names the page of a key.
  XE_FN int column_of_key(u32 key) const { return multiply_high(key / 16 * 2, page_reciprocal); }

  // Maps the work-group's id to its work, and returns false if it has none.
  XE_FN bool find_work(Work& work) const {
    u32 index = quotient(first_group + group_id(), kv_heads, by_kv_heads);
    work.kv_head = first_group + group_id() - index * kv_heads;
    work.split = 0;
    int block;
    if constexpr (C::kDecode) {
      // Splits vary slowest, so that the surplus ones are dispatched last.
      const u32 blocks = ceil_div(decode_tokens * group, kColumns), sequences = end_sequence;
      const u32 row = divide(index, by_blocks);
      block = index - row * blocks;
      work.split = divide(row, by_sequences);
      work.sequence = row - work.split * sequences;
      // A short sequence's split starts here, so its first page need not wait for the length.
      work.likely_column = min(column_of_key(work.split * Splits::kShortest), table_columns - 1);
      work.likely_page = (page_table + work.sequence * table_stride)[work.likely_column];
      work.unit = (work.sequence * blocks + block) * kv_heads + work.kv_head;
    } else {
      // Late queries see the most keys, so they start first.
      const int wanted = u32(all_groups) / u32(kv_heads) - 1 - index;
      int low = first_sequence, high = end_sequence;
      while (high - low > 1) {
        const int middle = (low + high) >> 1;
        if (first_block(middle) <= wanted) low = middle;
        else high = middle;
      }
      work.sequence = low;
      block = wanted - first_block(low);
    }
    work.first_token = cu_q_lens[work.sequence];
    const int q_len = cu_q_lens[work.sequence + 1] - work.first_token;
    work.kv_len = kv_lens[work.sequence];
    work.first_column = block * kColumns;
    work.live_columns = q_len * group;
    // No length is negative. Testing for it keeps the compiler from moving the page's load down.
    const bool never = C::kDecode && C::kStages > 1 && (work.likely_page & work.kv_len) < 0;
    if ((work.first_column >= work.live_columns) | (work.kv_len < q_len) | never) return false;
    work.first_position = work.kv_len - q_len;
    if constexpr (!C::kDecode) {
      work.begin = first_key(query_at(work, work.first_column).position, window);
      work.end =
          visible_end(query_at(work, work.first_column + kColumns - 1).position, work.kv_len);
    } else {
      // All of a sequence's tokens use the same splits, which MergeSplits relies on.
      work.begin = first_key(work.first_position, window);
      work.end = work.kv_len;
      const Splits plan(work.end - work.begin, wanted_splits, splits, C::kKeys);
      if (work.split >= plan.count) return false;
      work.begin += work.split * plan.span;
      work.end = min(work.end, work.begin + plan.span);
      work.unit_splits = plan.count;
    }
    return true;
  }

  XE_FN void load_queries(Queries& q, const Work& work, int column, int first_dim) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      In<u32> row[kLaneColumns];
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        const Query query = query_at(work, column + t * kTileColumns + column_of(c));
        row[c] = reinterpret_cast<In<u32>>(queries + query.token * query_token_stride +
                                           query.head * query_head_stride);
      }
      XE_UNROLL for (int d = 0; d < C::kSlice / 16; ++d) {
        PackedB pairs;
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
            // Head sizes are multiples of 8. Past the end the keys are zero, so any of the
            // query's own values will do.
            const int eight = min(first_dim + 16 * d + (pair_of(r) & 4) * 2, head_size - 8);
            pairs.pair[c][r] = (row[c] + (eight >> 1))[pair_of(r) & 3];
          }
        }
        q[t][d] = to_fragment_b<T>(pairs);
      }
    }
  }

  // Returns the cache offset of the block of 16 slots that holds `key`, or of the last live block.
  XE_FN i64 block_offset(const Work& work, int key, bool in_prologue = false) const {
    const u32 live_key = min(key, work.end - 1), column = column_of_key(live_key);
    const int page = C::kDecode && in_prologue && column == work.likely_column
                         ? work.likely_page
                         : (page_table + work.sequence * table_stride)[column];
    return work.kv_head * kv_head_stride + page * page_stride +
           (live_key / 16 - column * page_blocks) * 16 * slot_stride;
  }

  // Copies the next kKeys keys and values into one pipeline stage in SLM. Slots from work.end on
  // read as zero: they may hold NaN, which a zero probability would not hide.
  XE_FN void fill(Local<u8> stage, const Work& work, int key, bool in_prologue) const {
    constexpr int strips = C::kHead / Keys::kFillWidth, units = C::kKeys / 16 * strips;
    // Fills that pass through registers would spill if they overlapped.
    constexpr int overlap = kAsynchronousFills ? units : 1;
    _Pragma("unroll overlap") for (int first = 0; first < units; first += kSubgroups) {
      const u32 unit = first + subgroup_id();
      if (units % kSubgroups != 0 && unit >= units) break;
      const int row = unit / strips * 16, column = unit % strips * Keys::kFillWidth;
      const In<T> base = cache + block_offset(work, key + row, in_prologue);
      const int live = min(work.end - key - row, 16);
      const int values = C::kMla ? 0 : head_size;
      Keys{stage}.fill(row, column, {base, slot_stride, live, 0, head_size});
      if (kNarrow && column >= C::kValueHead) continue;
      Values{stage + Keys::kBytes}.fill(row, column,
                                        {base, slot_stride, live, values, values + output_size()});
    }
  }

  static constexpr int kPackedStrips = C::kHead / kPutWidth;
  static constexpr int kPackedUnits = C::kKeys / 16 * kPackedStrips;
  static constexpr int kRounds = (kPackedUnits + kSubgroups - 1) / kSubgroups;

  // The quantized keys and values that a sub-group moves in one round. With kAhead, it prefetches
  // all the rounds of the next step into registers.
  struct Codes {
    PackedUnit<T, false> keys;
    PackedUnit<T, true> values;
  };
  using HeldCodes = Codes[C::kAhead ? kRounds : 1];

  // With kLoad, loads codes from the cache into `held`. With kPut, dequantizes them into SLM.
  template <bool kLoad, bool kPut>
  XE_FN void move_codes(HeldCodes& held, Local<u8> local, const Work& work, int key) const {
    constexpr int overlap = C::kAhead ? kRounds : 1;
    _Pragma("unroll overlap") for (int round = 0; round < kRounds; ++round) {
      const u32 unit = round * kSubgroups + subgroup_id();
      if (kPackedUnits % kSubgroups != 0 && unit >= kPackedUnits) break;
      const int row = unit / kPackedStrips * 16, column = unit % kPackedStrips * kPutWidth;
      Codes& codes = held[C::kAhead ? round : 0];
      const In<u8> block =
          kLoad ? static_cast<In<u8>>(packed) + block_offset(work, key + row) : nullptr;
      const auto load = [&](auto& half, bool values) {
        if constexpr (kLoad) half.load(block, PackedPart(*this, values), column, head_size);
      };
      const auto put = [&](const auto& half, auto slm_tile, int coding) {
        [[maybe_unused]] const auto table = reinterpret_cast<Local<f32>>(local + kCentroidsAt);
        if constexpr (kPut) {
          half.put(slm_tile, coding, row, column, work.end - key - row, head_size, table);
        }
      };
      // The largest heads have no registers for both loads at once.
      load(codes.keys, false);
      if (C::kHead < 512) load(codes.values, true);
      put(codes.keys, Keys{local}, key_coding);
      if (C::kHead == 512) load(codes.values, true);
      put(codes.values, Values{local + Keys::kBytes}, value_coding);
    }
  }

  // The first GEMM: this sub-group's slice of K Q^T.
  XE_FN void multiply_qk(Scores& scores, const Queries& q, Keys keys, int first_dim) const {
    XE_UNROLL for (int d = 0; d < C::kSlice / 16; ++d) {
      XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
        typename Keys::Operand halves[2];
        keys.read(halves, 8 * k, first_dim + 16 * d);
        XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
          multiply_add(scores[t][k], halves[0], q[t][d]);
          multiply_add(scores[t][k + 1], halves[1], q[t][d]);
        }
      }
    }
  }

  template <class Visit>
  static XE_FN void for_each(Scores& scores, Visit visit) {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        XE_UNROLL for (int k = 0; k < kKeyTiles; ++k) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
            visit(scores[t][k].value[c][r], t, c, 8 * k + row_of(r));
          }
        }
      }
    }
  }

  // Adds up a team's partial scores through SLM. Every member adds them in the same order, so all
  // get the same result.
  XE_FN void add_slices(Scores& scores, Local<f32> exchange, bool active) const {
    constexpr int count = C::kTiles * kKeyTiles, size = 8 * kTileColumns;
    const Local<f32> own_scores = exchange + subgroup_id() * kScoreCount;
    const Local<f32> team = own_scores - u32(subgroup_id()) % kSlices * kScoreCount;
    if (active) {
      XE_UNROLL for (int i = 0; i < count; ++i) {
        store_accumulator(own_scores + i * size, scores[i / kKeyTiles][i % kKeyTiles]);
      }
    }
    barrier();
    if (!active) return;
    XE_UNROLL for (int i = 0; i < count; ++i) {
      scores[i / kKeyTiles][i % kKeyTiles] = load_accumulator(team + i * size);
    }
    _Pragma("nounroll") for (int slice = 1; slice < kSlices; ++slice) {
      XE_UNROLL for (int i = 0; i < count; ++i) {
        scores[i / kKeyTiles][i % kKeyTiles].add(
            load_accumulator(team + slice * kScoreCount + i * size));
      }
    }
  }

  // Applies the soft cap, ALiBi and the mask. The scores stay unscaled, because the scale is folded
  // into the exponential.
  XE_FN void mask_scores(Scores& scores, const Work& work, int column, int key, bool masked) const {
    if (soft_cap > 0.f) {
      const f32 to_tanh = ratio(scale, soft_cap), from_tanh = ratio(soft_cap, scale);
      for_each(scores, [&](f32& s, int, int, int) { s = from_tanh * fast_tanh(s * to_tanh); });
    }
    if (!masked && !alibi_slopes) return;
    Query query[C::kTiles][kLaneColumns];
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        query[t][c] = query_at(work, column + t * kTileColumns + column_of(c));
      }
    }
    if (alibi_slopes) {
      const f32 unscale = fast_reciprocal(scale);
      for_each(scores, [&](f32& s, int t, int c, int row) {
        const f32 distance = f32(key - query[t][c].position) + f32(row);
        s -= alibi_slopes[query[t][c].head] * unscale * xe::fmax(distance, -distance);
      });
    }
    for_each(scores, [&](f32& s, int t, int c, int row) {
      const int position = query[t][c].position;
      const int begin = max(visible_begin(position) - key, 0);
      const int end = min(visible_end(position, work.kv_len) - key, C::kKeys);
      if (row < begin || row >= end) s = -kInfinity;
    });
  }

  // The second GEMM: adds this sub-group's slice of V^T P^T to the output accumulators.
  XE_FN void multiply_pv(State (&state)[C::kTiles], const Scores& probabilities, Values values,
                         int first_dim) const {
    XE_UNROLL for (int k = 0; k < kKeyTiles; k += 2) {
      FragmentB<T> p[C::kTiles];
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        p[t] = to_fragment_b<T>(probabilities[t][k], probabilities[t][k + 1]);
      }
      XE_UNROLL for (int d = 0; d < kValueSlice / 8; d += 2) {
        typename Values::Operand halves[2];
        values.read(halves, 8 * k, first_dim + 8 * d);
        XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
          multiply_add(state[t].acc[d], halves[0], p[t]);
          multiply_add(state[t].acc[d + 1], halves[1], p[t]);
        }
      }
    }
  }

  template <class V>
  XE_FN void store_column(Out<V> to, const State& state, int c, int first_dim, f32 factor,
                          In<T> gate) const {
    XE_UNROLL for (int d = 0; d < kValueSlice / 8; ++d) {
      if (first_dim + 8 * d >= output_size()) break;
      f32 values[kLaneRows];
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        values[r] = state.acc[d].value[c][r] * (C::kPacked ? factor * value_scale : factor);
      }
      if (gate) {
        f32 logits[kLaneRows];
        load_floats(logits, gate + (first_dim + 8 * d + row_of(0)));
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) values[r] *= sigmoid(logits[r]);
      }
      store_floats(to + (first_dim + 8 * d + row_of(0)), values);
    }
  }

  XE_FN Out<f32> partial_of(const Work& work, const Query& query, int split) const {
    const int slot = work.sequence * decode_tokens + query.token - work.first_token;
    return partials +
           (i64(slot * kv_heads * group + query.head) * splits + split) * (head_size + 4);
  }

  // The epilogue: stores a tile's normalized output, or its partial result.
  XE_FN void store(const State& state, const Work& work, int tile_column, int first_dim) const {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const f32 exp_sum = column_sum(state.exp_sum[c]);
      const int column = tile_column + column_of(c);
      if (column >= work.live_columns) continue;
      const Query query = query_at(work, column);
      if (C::kDecode && work.unit_splits > 1) {
        const Out<f32> to = partial_of(work, query, work.split);
        store_column(to, state, c, first_dim, 1.f, nullptr);
        if (first_dim == 0 && row_of(0) == 0) {
          to[head_size] = state.max_score[c];
          to[head_size + 1] = exp_sum;
        }
      } else {
        store_column(out + query.token * out_token_stride + query.head * output_size(), state, c,
                     first_dim, normalizer(state.max_score[c], exp_sum, sinks, query.head),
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
    const u32 items = min(work.live_columns - work.first_column, kColumns) * width;
    _Pragma("unroll 1") for (u32 i = thread_id(); i < items; i += kSubgroups * kSubgroupSize) {
      const u32 column = i / width, index = i - column * width;
      const Query query = query_at(work, work.first_column + column);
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
    if (!find_work(work)) return;
    const int column = work.first_column + u32(subgroup_id()) / kSlices * kTeamColumns;
    const int first_dim = u32(subgroup_id()) % kSlices * C::kSlice;
    const int first_value = u32(subgroup_id()) % kSlices * kValueSlice;
    const auto stage = [&](u32 step) { return local + step % C::kStages * kStageBytes; };
    [[maybe_unused]] HeldCodes held;
    const auto fill_step = [&](int step, bool in_prologue) {
      const int key = work.begin + step * C::kKeys;
      if constexpr (C::kPacked) {
        move_codes<!C::kAhead, true>(held, local, work, key);
        if (C::kAhead && key + C::kKeys < work.end) {
          move_codes<true, false>(held, local, work, key + C::kKeys);
        }
      } else {
        if (key < work.end) fill(stage(step), work, key, in_prologue);
        commit_fills();
      }
    };
    // Loaded after the first codes, the queries could make every step wait for the next one's.
    Queries q;
    if constexpr (C::kAhead) load_queries(q, work, column, first_dim);
    if constexpr (C::kPacked) {
      static_assert(!C::kPacked || C::kStages == 1);
      if (C::kAhead) move_codes<true, false>(held, local, work, work.begin);
      if (centroids && thread_id() < 16) {
        reinterpret_cast<Local<f32>>(local + kCentroidsAt)[thread_id()] = centroids[thread_id()];
      }
    }
    XE_UNROLL for (int step = 0; step < C::kStages - 1; ++step) fill_step(step, true);

    // Every query of the team attends to the keys in [unmasked_begin, unmasked_end), and none to
    // those from team_end on.
    const int earliest = query_at(work, column).position;
    const int latest = query_at(work, column + kTeamColumns - 1).position;
    const int unmasked_begin = visible_begin(latest),
              unmasked_end = visible_end(earliest, work.kv_len);
    const int team_end = column < work.live_columns ? visible_end(latest, work.kv_len) : 0;

    if constexpr (!C::kAhead) load_queries(q, work, column, first_dim);
    State state[C::kTiles];
    for (int step = 0, key = work.begin; key < work.end; ++step, key += C::kKeys) {
      await_fills<xe::max(C::kStages - 2, 0)>();
      barrier();
      fill_step(step + C::kStages - 1, false);
      if constexpr (C::kStages == 1) {
        await_fills<0>();
        barrier();
      }
      const bool active = C::kTeams == 1 || key < team_end;
      Scores scores = {};
      if (active) multiply_qk(scores, q, Keys{stage(step)}, first_dim);
      if constexpr (kSlices > 1) {
        add_slices(scores, reinterpret_cast<Local<f32>>(local + C::kStages * kStageBytes), active);
      }
      if (!active) continue;
      mask_scores(scores, work, column, key, key < unmasked_begin || key + C::kKeys > unmasked_end);
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) state[t].update(scores[t], scale * kLog2E);
      multiply_pv(state, scores, Values{stage(step) + Keys::kBytes}, first_value);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      store(state[t], work, column + t * kTileColumns, first_value);
    }
    if constexpr (C::kDecode) {
      static_assert(!C::kDecode || !kNarrow);
      const auto is_last = reinterpret_cast<Local<i32>>(local);
      if (arrivals && work.unit_splits > 1) merge_if_last(work, is_last);
    }
  }
};

}  // namespace arc
