// Loads of fewer words than a block has, and the byte permutation that some targets offer.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Loads data that is read once per launch. Word i of a lane is from[i * kSubgroupSize + lane()].
template <int kCount>
XE_FN void stream_words(u32 (&to)[kCount], In<u32> from) {
  constexpr int kRun = kWideBlocks ? min(kCount, 8) : 1;
  XE_UNROLL for (int first = 0; first < kCount; first += kRun) {
    const In<u32> run = from + first * kSubgroupSize;
    if constexpr (kRun == 1) {
      to[first] = __spirv_SubgroupBlockReadINTEL<u32>(run);
    } else {
      const auto words = __spirv_SubgroupBlockReadINTEL<Vector<u32, kRun>>(run);
      XE_UNROLL for (int i = 0; i < kRun; ++i) to[first + i] = words[i];
    }
  }
}

// Whether the target defines permute_bytes(). Byte i of its result is the one among the eight of
// `low` and `high` that nibble i of `selector` names, or that byte's sign bit eight times if the
// nibble's top bit is set.
inline constexpr bool kPermutesBytes = false;
XE_BUILTIN u32 permute_bytes(u32 low, u32 high, u32 selector);

}  // namespace xe
