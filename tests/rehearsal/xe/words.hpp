// csrc/xe/words.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

template <int kCount>
XE_FN void stream_words(u32* to, In<u32> from) {
  XE_UNROLL for (int i = 0; i < kCount; ++i) {
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];"
                 : "=r"(to[i])
                 : "l"(from + lane() + i * kSubgroupSize));
  }
}

inline constexpr bool kPermutesBytes = true;

// For a nibble of 8 or more, prmt repeats the byte's sign bit.
XE_FN u32 look_up_nibbles(u64 table, u32 nibbles) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(u32(table)), "r"(u32(table >> 32)));
  return nibbles;
}

// The values whose bits are 0 to 255 are 2^-133 apart.
XE_FN u32 bytes_as_bf16(u32 word, int first) {
  asm("prmt.b32 %0, %0, 0, %1; fma.rn.bf16x2 %0, %0, %2, %3;"
      : "+r"(word)
      : "r"(0x4240 + 0x0101 * first), "r"(0x7f007f00), "r"(0xc000c000));
  return word;
}

XE_FN u32 rotate_left(u32 word, int count) { return word << (count & 31) | word >> (-count & 31); }

XE_FN u32 select_bits(u32 mask, u32 if_set, u32 if_clear) {
  return (mask & if_set) | (~mask & if_clear);
}
XE_FN u32 select_fixed_bits(u32 mask, u32 if_set, u32 if_clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(if_set) : "r"(if_clear), "r"(mask));
  return if_set;
}

}  // namespace xe
