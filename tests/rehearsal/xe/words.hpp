// csrc/xe/words.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

template <int kCount>
XE_FN void stream_words(u32 (&to)[kCount], In<u32> from) {
  XE_UNROLL for (int i = 0; i < kCount; ++i) {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];"
                 : "=r"(to[i])
                 : "l"(from + lane() + i * kSubgroupSize));
  }
}

inline constexpr bool kPermutesBytes = true;
XE_FN u32 permute_bytes(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

}  // namespace xe
