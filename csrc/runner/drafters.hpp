// The inputs of the drafters that do not take the step's tokens shifted by one, which are a
// separate draft model and DFlash, and DFlash2's choice among its candidates.
//
// In a graph's batch, a spare row has a negative request slot. It gets inputs like any other, so
// that the sizes stay fixed, but writes nothing to the KV cache.
#pragma once

#include "runner/sampling.hpp"

namespace arc {

// Builds the inputs of a separate draft model's first pass: each row's accepted tokens, and then
// the token that was sampled after them. A row is one token longer than in the step, so the
// rejected positions stay as padding at its end. Each work-group takes one row, and one more pads
// the rest.
template <class C>
struct ExtendInputs {
  Out<i32> extended;            // [tokens + requests]
  Out<i64> extended_positions;  // [tokens + requests]
  Out<i32> extended_cu_q_lens;  // [capacity + 1]
  Out<i32> extended_lens;       // [capacity]
  Out<i64> last_indices;        // [capacity]: the token whose output gives the first draft
  In<i64> idx_mapping;          // [requests]
  In<i32> cu_q_lens;            // [requests + 1]
  In<i32> seq_lens;             // [requests]
  In<i32> input_ids;            // [tokens]
  In<i64> positions;            // [tokens]
  In<i32> rejected;             // [requests]
  In<i64> last_sampled;         // [slots]
  i32 requests;
  i32 capacity;
  i32 longest;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id(), begin = cu_q_lens[row], first = begin + row;
    if (row == requests) {
      for (int i = row + thread_id(); i <= capacity; i += thread_count()) {
        extended_cu_q_lens[i] = first;
        if (i < capacity) extended_lens[i] = 0, last_indices[i] = 0;
      }
      return;
    }
    const int count = cu_q_lens[row + 1] - begin, kept = count - rejected[row];
    const i64 request = idx_mapping[row];
    const int newest = request < 0 ? 0 : last_sampled[request];
    const int start = request < 0 ? 0 : positions[begin];
    for (int i = thread_id(); i <= count; i += thread_count()) {
      extended[first + i] = i < kept ? input_ids[begin + i] : i == kept ? newest : 0;
      extended_positions[first + i] = min(start + i, longest - 1);
    }
    if (thread_id() != 0) return;
    extended_cu_q_lens[row] = first;
    extended_lens[row] = min(seq_lens[row] + 1, longest);
    last_indices[row] = first + kept;
  }
};

// Builds the inputs of DFlash for one KV cache group. The step's accepted tokens become context,
// which gets cache slots. A row's block follows them: the newest token, and then mask tokens. The
// last `drafts` queries of a block each give a draft. Each work-group takes one row, and one more
// pads the rest.
template <class C>
struct BlockInputs {
  Out<i64> context_positions;  // [tokens]
  Out<i64> context_slots;      // [tokens], -1 where the draft was rejected
  Out<i32> block_ids;          // [token_capacity]
  Out<i64> block_positions;    // [token_capacity]
  Out<i64> block_slots;        // [token_capacity]
  Out<bool> is_padding;        // [token_capacity]
  Out<i32> block_cu_q_lens;    // [capacity + 1]
  Out<i32> block_lens;         // [capacity]
  Out<i64> draft_queries;      // [capacity, drafts]: the query that gives each draft
  Out<i64> draft_positions;    // [capacity, drafts]: where each draft will stand
  Out<i64> draft_owners;       // [capacity, drafts]: the request slot, or -1
  Out<f32> own_temperatures;   // [slots]: the drafter's copy
  Out<i64> own_seeds;          // [slots]: the drafter's copy
  In<i64> idx_mapping;         // [requests]
  In<i32> cu_q_lens;           // [requests + 1]
  In<i64> positions;           // [tokens]
  In<i32> sampled;             // [requests]
  In<i32> rejected;            // [requests]
  In<i64> last_sampled;        // [slots]
  In<i32> upcoming;            // [slots]: the next prompt token, from PrefillInputs
  In<f32> temperatures;        // [slots]
  In<i64> seeds;               // [slots]
  In<i32> page_table;          // [requests, table_stride]
  i64 table_stride;
  i32 page_size;
  i32 page_stride;  // in slots
  i32 mask_token;
  i32 block;  // the queries of a row: drafts + 1, or drafts if the newest token's query gives one
  i32 drafts;
  i32 requests;
  i32 capacity;
  i32 tokens;  // of the step, padding included
  i32 token_capacity;
  i32 longest;

  static constexpr int kLocalBytes = 0;

  // No page is allocated past the longest sequence, and the null page must stay empty.
  XE_FN i64 slot_of(int row, u32 position) const {
    if (position >= longest || idx_mapping[row] < 0) return -1;
    const i64 page = page_table[row * table_stride + position / page_size];
    return page == 0 ? -1 : page * page_stride + position % page_size;
  }

  XE_FN void pad() const {
    for (int i = cu_q_lens[requests] + thread_id(); i < tokens; i += thread_count()) {
      context_positions[i] = 0, context_slots[i] = -1;
    }
    for (int i = requests + thread_id(); i <= capacity; i += thread_count()) {
      block_cu_q_lens[i] = requests * block;
      if (i < capacity) block_lens[i] = 0;
    }
    for (int i = requests * drafts + thread_id(); i < capacity * drafts; i += thread_count()) {
      draft_queries[i] = 0, draft_positions[i] = 0, draft_owners[i] = -1;
    }
    for (int i = requests * block + thread_id(); i < token_capacity; i += thread_count()) {
      block_ids[i] = 0, block_positions[i] = 0, block_slots[i] = -1, is_padding[i] = true;
    }
  }

  XE_FN void run(Local<u8>) const {
    const int row = group_id();
    if (row == requests) return pad();
    const i64 request = idx_mapping[row];
    const int end = cu_q_lens[row + 1], kept_end = end - rejected[row];
    for (int i = cu_q_lens[row] + thread_id(); i < end; i += thread_count()) {
      context_positions[i] = i < kept_end ? positions[i] : 0;
      context_slots[i] = i < kept_end ? slot_of(row, positions[i]) : -1;
    }
    const int first = row * block;
    int start = 0, newest = 0;
    if (request >= 0) {
      start = positions[kept_end - 1] + 1;
      newest = sampled[row] > 0 ? last_sampled[request] : upcoming[request];
    }
    for (int i = thread_id(); i < block; i += thread_count()) {
      block_ids[first + i] = i == 0 ? newest : mask_token;
      block_positions[first + i] = min(start + i, longest - 1);
      block_slots[first + i] = slot_of(row, start + i);
      is_padding[first + i] = request < 0;
    }
    for (int i = thread_id(); i < drafts; i += thread_count()) {
      draft_queries[row * drafts + i] = first + block - drafts + i;
      draft_positions[row * drafts + i] = start + 1 + i;
      draft_owners[row * drafts + i] = request;
    }
    if (thread_id() != 0) return;
    block_cu_q_lens[row] = first;
    block_lens[row] = min(start + block, longest);
    if (request < 0) return;
    own_temperatures[request] = temperatures[request];
    own_seeds[request] = seeds[request];
  }
};

// Chooses DFlash2's drafts, each among its position's candidates and given the one before it. A
// sampled draft gets the noise with which the target model will draw at that position. Each
// work-group takes one row of the batch, and needs only one sub-group.
template <class C>
struct WalkCandidates {
  Out<i64> tokens;          // [rows, drafts]
  In<f32> scores;           // [rows, drafts, width, width], from ScoreEdges
  In<i64> candidates;       // [rows, drafts, width]
  In<i64> draft_positions;  // [rows, drafts], from BlockInputs
  In<i64> draft_owners;     // [rows, drafts], from BlockInputs
  In<f32> temperatures;     // [slots], or null for greedy drafts
  In<i64> seeds;            // [slots]
  i32 drafts;
  i32 width;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int first = group_id() * drafts;
    const i64 request = draft_owners[first];
    if (request < 0) return;
    const f32 temperature = temperatures ? temperatures[request] : 0.f;
    int previous = 0;
    for (int draft = first; draft < first + drafts; ++draft) {
      const NoiseStream noise(seeds[request], draft_positions[draft] - 1);
      const In<f32> edges = scores + (i64(draft) * width + previous) * width;
      const In<i64> own = candidates + i64(draft) * width;
      Argmax best;
      for (int i = lane(); i < width; i += kSubgroupSize) {
        const f32 score = edges[i];
        best.offer(temperature == 0.f ? sort_key(score) : noise.score(score / temperature, own[i]),
                   i);
      }
      best.reduce_subgroup();
      previous = best.token;
      if (thread_id() == 0) tokens[draft] = own[previous];
    }
  }
};

}  // namespace arc
