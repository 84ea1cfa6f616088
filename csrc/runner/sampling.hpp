// Sampling by the Gumbel-max trick: an argmax over the logits plus Gumbel noise. The noise depends
// on (seed, position, token) alone, so a seeded request gets the same noise in any batch.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// The Gumbel noise of one position. It is MurmurHash3 (x86, 32-bit, seed 0) of the same four words
// that vLLM hashes, so that seeds carry over.
struct NoiseStream {
  u32 state = 0;

  XE_FN NoiseStream(u64 seed, u32 position) {
    state = absorb(absorb(absorb(0, seed), seed >> 32), position);
  }
  static XE_FN u32 rotate(u32 x, int by) { return x << by | x >> (32 - by); }
  static XE_FN u32 absorb(u32 hash, u32 word) {
    return rotate(hash ^ rotate(word * 0xcc9e2d51u, 15) * 0x1b873593u, 13) * 5 + 0xe6546b64u;
  }
  XE_FN f32 gumbel(u32 token) const {
    u32 hash = absorb(state, token) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    hash ^= hash >> 16;
    // With 1 - u in place of u, large noise comes from small u, where floats are dense.
    const f32 uniform = f32(hash >> 16) * 0x1p-16f + (f32(hash & 0xffff) + 0.5f) * 0x1p-32f;
    return -xe::log(-xe::log1p(-min(uniform, 1.f - 0x1p-24f)));
  }
};

// A thread's running argmax, which reduce() turns into the work-group's. Ties go to the lowest
// token.
struct Argmax {
  i32 key = kLowestKey, token = 0x7fffffff;

  XE_FN void offer(i32 other_key, i32 other_token) {
    if (other_key > key) key = other_key, token = other_token;
  }
  XE_FN void reduce(Local<u8> local) {
    const i32 top = group_max(key, local);
    token = -group_max(key == top ? -token : kLowestKey, local);
    key = top;
  }
};

// Samples one token per row, greedily at temperature 0. Each work-group takes one part of the
// vocabulary of one row. With several parts, PickCandidate finishes the argmax.
template <class C>
struct Sample {
  using T = typename C::T;

  Out<i64> tokens;       // [rows], when there is one part
  Out<i32> candidates;   // [rows, parts, 2]: sort key and token, when there are several
  In<T> logits;          // [rows, vocabulary]
  In<i64> idx_mapping;   // [rows]; negative for a dummy
  In<f32> temperatures;  // [slots]
  In<i64> seeds;         // [slots]
  In<i64> positions;     // [rows]
  i64 logits_stride;
  i32 vocabulary;
  i32 parts;
  i32 divide;  // whether the temperature is still to be applied

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const int row = u32(group_id()) / parts, span = ceil_div(vocabulary, parts);
    const int begin = (group_id() - row * parts) * span, end = min(begin + span, vocabulary);
    const In<T> values = logits + row * logits_stride;
    const i64 request = idx_mapping[row];
    const f32 temperature = request >= 0 ? temperatures[request] : 0.f;
    Argmax best;
    if (temperature == 0.f) {
      for (int i = begin + thread_id(); i < end; i += thread_count()) {
        best.offer(sort_key(to_float(values[i])), i);
      }
    } else {
      const NoiseStream noise(seeds[request], positions[row]);
      for (int i = begin + thread_id(); i < end; i += thread_count()) {
        f32 value = to_float(values[i]);
        if (value != -kInfinity) value = (divide ? value / temperature : value) + noise.gumbel(i);
        best.offer(sort_key(value), i);
      }
    }
    best.reduce(local);
    if (thread_id() != 0) return;
    if (parts == 1) {
      tokens[row] = best.token;
    } else {
      candidates[2 * group_id()] = best.key;
      candidates[2 * group_id() + 1] = best.token;
    }
  }
};

// Counts the NaNs in each row of logits. Each work-group takes one row.
template <class C>
struct CountNans {
  using T = typename C::T;

  Out<i32> counts;  // [rows]
  In<T> logits;     // [rows, vocabulary]
  i64 logits_stride;
  i32 vocabulary;
  i32 wide;           // how many of a row's values can be read eight at a time
  i32 if_all_masked;  // the count of a row that holds only minus infinity

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const In<T> row = logits + group_id() * logits_stride;
    f32 count = 0.f, top = -kInfinity, values[8];
    const auto see = [&](f32 value) {
      count += value != value;
      top = xe::fmax(top, value);
    };
    _Pragma("unroll 4") for (int i = 8 * thread_id(); i < wide; i += 8 * thread_count()) {
      load_floats(values, row + i);
      XE_UNROLL for (const f32 value : values) see(value);
    }
    for (int i = wide + thread_id(); i < vocabulary; i += thread_count()) {
      see(to_float(row[i]));
    }
    count = group_sum(count, local);
    if (if_all_masked && count == 0.f && group_max(top, local) == -kInfinity) count = if_all_masked;
    if (thread_id() == 0) counts[group_id()] = count;
  }
};

// Picks the best of the candidates that Sample found. Each work-group takes one row.
template <class C>
struct PickCandidate {
  Out<i64> tokens;     // [rows]
  In<i32> candidates;  // [rows, parts, 2]
  i32 parts;

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const In<i32> row_candidates = candidates + 2 * group_id() * parts;
    Argmax best;
    for (int i = thread_id(); i < parts; i += thread_count()) {
      best.offer(row_candidates[2 * i], row_candidates[2 * i + 1]);
    }
    best.reduce(local);
    if (thread_id() == 0) tokens[group_id()] = best.token;
  }
};

}  // namespace arc
