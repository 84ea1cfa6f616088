// Collectives through host memory that the cards of one machine all map.
//
// In each round, every rank publishes its part in a slot of its own and raises its flag to the
// round's number. Once all flags are up, a second kernel gathers or sums the slots. Rounds
// alternate between two sets of slots: a rank that has seen every flag at n knows that all ranks
// have read round n - 1. The card counts the rounds itself, so a graph can replay these launches.
#pragma once

#include "fused/rms_norm.hpp"
#include "xe/arrival.hpp"
#include "xe/uncached.hpp"

namespace arc {

// The words of a rank's `state`, which is in its card's own memory.
enum StagingState { kRounds, kGaveUp, kArrivals };

inline constexpr int kPieceBytes = sizeof(Words);

// A tensor may start anywhere and end within a piece, of which `left` bytes then exist.
XE_FN Words load_piece(In<u8> from, int left) {
  if (left >= kPieceBytes && u64(from) % kPieceBytes == 0) return load_words(from);
  Words piece = {};
  XE_UNROLL for (int i = 0; i < kPieceBytes; ++i) {
    if (i < left) piece.word[i / 4] |= u32(from[i]) << i % 4 * 8;
  }
  return piece;
}

XE_FN void store_piece(Out<u8> to, int left, const Words& piece) {
  if (left >= kPieceBytes && u64(to) % kPieceBytes == 0) return store_words(to, piece);
  XE_UNROLL for (int i = 0; i < kPieceBytes; ++i) {
    if (i < left) to[i] = piece.word[i / 4] >> i % 4 * 8;
  }
}

XE_FN int slot_offset(u32 round, int rank, int ranks, int slot_bytes) {
  return (round % 2 * ranks + rank) * slot_bytes;
}

// Copies x into this rank's slot and raises its flag. One thread then waits for the other flags,
// and gives up after `polls` reads. From then on the rank publishes nothing, since the others may
// still be reading its slots, and its results are NaN.
template <class C>
struct PublishSlot {
  In<void> x;      // `bytes` bytes
  Out<u8> slots;   // [2, ranks, slot_bytes], in host memory
  Out<u32> flags;  // [ranks, flag_words], in host memory: the round, and whether the rank gave up
  Out<i32> state;
  i64 polls;  // 0 if the host waits instead
  i32 flag_words;
  i32 bytes;
  i32 slot_bytes;
  i32 rank;
  i32 ranks;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    if (state[kGaveUp]) return;
    const u32 round = u32(state[kRounds]) + 1;
    const Out<u8> slot = slots + slot_offset(round, rank, ranks, slot_bytes);
    const int stride = group_count() * thread_count() * kPieceBytes;
    for (int i = (group_id() * thread_count() + thread_id()) * kPieceBytes; i < bytes;
         i += stride) {
      store_uncached_words(slot + i, load_piece(static_cast<In<u8>>(x) + i, bytes - i));
    }
    system_fence();
    global_barrier();
    if (thread_id() != 0) return;
    Arrival arrival(state + kArrivals);
    arrival.arrive_with_results();
    if (!arrival.is_last_of(group_count())) return;

    state[kRounds] = round;
    system_fence();
    store_uncached(flags + rank * flag_words, round);
    system_fence();
    if (polls && !all_reach(round)) {
      state[kGaveUp] = 1;
      store_uncached(flags + rank * flag_words + 1, 1);
      system_fence();
    }
  }

  // The rounds wrap around after some days of decoding, so only their difference has a meaning.
  XE_FN bool all_reach(u32 round) const {
    i64 left = polls;
    for (int other = 0; other < ranks; ++other) {
      while (other != rank && i32(load_uncached(flags + other * flag_words) - round) < 0) {
        if (--left == 0) return false;
      }
    }
    return true;
  }
};

// Copies every rank's part of the round that was published last.
template <class C>
struct GatherSlots {
  Out<void> out;  // `ranks` rows of `bytes` bytes
  In<void> x;     // this rank's part, which is nearer than its slot
  In<u8> slots;
  In<i32> state;
  i64 out_stride;  // in bytes
  i32 bytes;
  i32 slot_bytes;
  i32 rank;
  i32 ranks;
  u32 poison;  // fills the result if the rank has given up

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int stride = group_count() * thread_count() * kPieceBytes;
    for (int i = (group_id() * thread_count() + thread_id()) * kPieceBytes; i < bytes;
         i += stride) {
      for (int other = 0; other < ranks; ++other) {
        const In<u8> slot = slots + slot_offset(state[kRounds], other, ranks, slot_bytes);
        const Words piece = state[kGaveUp]  ? Words{{poison, poison, poison, poison}}
                            : other == rank ? load_piece(static_cast<In<u8>>(x) + i, bytes - i)
                                            : load_uncached_words(slot + i);
        store_piece(static_cast<Out<u8>>(out) + other * out_stride + i, bytes - i, piece);
      }
    }
  }
};

// Sums every rank's part of the round that was published last. All ranks add in the same order, and
// so get the same bits. Each work-group takes a row. If it `normalizes`, the result is what RmsNorm
// makes of the rounded sum.
template <class C>
struct SumSlots {
  using T = typename C::T;

  Out<T> out;           // [count]
  Out<T> residual_out;  // [count], or null
  In<T> x;              // [count]; this rank's part
  In<T> residual;       // [count], or null
  In<T> weight;         // [width], or null
  In<u8> slots;
  In<i32> state;
  i32 count;
  i32 width;  // whole pieces; without a norm, the last row may be shorter
  i32 slot_bytes;
  i32 rank;
  i32 ranks;
  i32 normalizes;
  f32 epsilon;
  f32 weight_offset;

  static constexpr int kLocalBytes = kReduceBytes;
  static constexpr int kSize = sizeof(T);

  struct NormConfig {
    using T = typename C::T;
    static constexpr int kRun = kPieceBytes / sizeof(T), kQuantize = 0;
  };

  XE_FN void run(Local<u8> local) const {
    const int begin = group_id() * width * kSize, end = min(begin + width * kSize, count * kSize);
    const u32 round = state[kRounds];
    const f32 start = state[kGaveUp] ? bit_cast<f32>(0x7fc00000u) : 0.f;
    for (int i = begin + thread_id() * kPieceBytes; i < end; i += thread_count() * kPieceBytes) {
      f32 low[4] = {start, start, start, start}, high[4] = {start, start, start, start};
      for (int other = 0; other < ranks; ++other) {
        const In<u8> slot = slots + slot_offset(round, other, ranks, slot_bytes);
        const Words piece = other == rank ? load_piece(reinterpret_cast<In<u8>>(x) + i, end - i)
                                          : load_uncached_words(slot + i);
        XE_UNROLL for (int j = 0; j < 4; ++j) {
          if constexpr (kSize == 4) low[j] += bit_cast<f32>(piece.word[j]);
          else low[j] += low_of<T>(piece.word[j]), high[j] += high_of<T>(piece.word[j]);
        }
      }
      Words sum;
      XE_UNROLL for (int j = 0; j < 4; ++j) {
        if constexpr (kSize == 4) sum.word[j] = bit_cast<u32>(low[j]);
        else sum.word[j] = pack_pair<T>(low[j], high[j]);
      }
      store_piece(reinterpret_cast<Out<u8>>(out) + i, end - i, sum);
    }
    if constexpr (kSize == 2) {
      if (!normalizes) return;
      // Each thread reads back only the pieces that it has written, so no barrier is needed.
      const RmsNorm<NormConfig> norm = {.out = out,
                                        .residual_out = residual_out,
                                        .x = out,
                                        .residual = residual,
                                        .weight = weight,
                                        .outer_stride = width,
                                        .inner = 1,
                                        .width = width,
                                        .epsilon = epsilon,
                                        .weight_offset = weight_offset};
      norm.run(local);
    }
  }
};

}  // namespace arc
