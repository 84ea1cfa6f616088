// Prefetches a sub-group's packed weights (see formats.hpp). Each lane looks after
// one cache line, so a stage of all the column tiles takes two or three instructions.
#pragma once

#include <xe/prefetch.hpp>

#include "gemm/formats.hpp"

namespace arc {

// A stage is kDepth values along K. `first_stages` says where the sub-group's column tiles start.
template <class C, int kDepth>
class CodePrefetcher {
 public:
  XE_FN CodePrefetcher(In<u32> packed, const u32 (&first_stages)[C::kTiles])
      : first_stage(first_stages[0]) {
    // A choice among the elements would move the array from registers to memory.
    XE_UNROLL for (int t = 1; t < C::kTiles; ++t) {
      first_stage += lane() >= t * kTileLanes ? first_stages[t] - first_stages[t - 1] : 0;
    }
    XE_UNROLL for (int i = 0; i < kPasses; ++i) {
      lines[i] = line_of(packed, kStageBytes, i * kTileLanes + own_line()) +
                 u64(first_stage) * kStageBytes;
    }
  }

  XE_FN void prefetch(u32 stage) const {
    XE_UNROLL for (In<u8> line : lines) prefetch_line_near(line + stage * kStageBytes);
  }

 protected:
  static constexpr u32 kTileLanes = kSubgroupSize / C::kTiles;
  u32 first_stage;  // of the lane's tile

  static XE_FN u32 own_line() { return u32(lane()) % kTileLanes; }
  // Returns an address in that line of the `bytes` at `first`, or else in their last one.
  static XE_FN In<u8> line_of(In<void> first, u32 bytes, u32 line) {
    return static_cast<In<u8>>(first) + min(line * kLineBytes, bytes - 4);
  }

 private:
  static constexpr u32 kStageBytes = kDepth * kTileColumns * C::kBits / 8;
  static constexpr int kPasses = ceil_div(kStageBytes, kTileLanes* kLineBytes);
  In<u8> lines[kPasses];
};

// The same with the scales and zero points. `from` has a weight's arrays, and the size of the
// scales of one K tile.
template <class C, int kDepth>
class WeightPrefetcher : CodePrefetcher<C, kDepth> {
  using Codes = CodePrefetcher<C, kDepth>;

 public:
  template <class Weight>
  XE_FN WeightPrefetcher(const Weight& from, const u32 (&first_stages)[C::kTiles])
      : Codes(from.packed, first_stages) {
    // A tile's last lane takes its zero points.
    const bool takes_zeros = from.zeros && Codes::own_line() == Codes::kTileLanes - 1;
    bytes = takes_zeros ? kKTileSize / C::kGroup * kTileColumns : from.scale_bytes();
    line = takes_zeros ? from.zeros : Codes::line_of(from.scales, bytes, Codes::own_line());
  }

  XE_FN void prefetch(u32 stage) const {
    Codes::prefetch(stage);
    if constexpr (C::kBits < 16) {
      prefetch_line_near(line + (Codes::first_stage + stage) / (kKTileSize / kDepth) * bytes);
    }
  }

 private:
  In<u8> line;
  u32 bytes;  // from one K tile to the next
};

}  // namespace arc
