// Loads of fewer words than a block has, and operations on the bits of a word.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Loads data that is read once per launch. Word i of a lane is from[i * kSubgroupSize + lane()].
template <int kCount>
XE_FN void stream_words(u32* to, In<u32> from) {
  if constexpr (kWideBlocks && kCount > 1) {
    const auto words = __spirv_SubgroupBlockReadINTEL<Vector<u32, kCount>>(from);
    XE_UNROLL for (int i = 0; i < kCount; ++i) to[i] = words[i];
  } else {
    XE_UNROLL for (int i = 0; i < kCount; ++i) {
      to[i] = __spirv_SubgroupBlockReadINTEL<u32>(from + i * kSubgroupSize);
    }
  }
}

// Whether the target can permute bytes, and so defines the next two functions.
inline constexpr bool kPermutesBytes = false;
// Returns a byte for each of the four low nibbles: that byte of `table`, or 0 if the nibble is 8 or
// more. The table's bytes must be under 128.
XE_BUILTIN u32 look_up_nibbles(u64 table, u32 nibbles);
// Returns (byte - 128) / 64 for bytes `first` and `first` + 2 of a word.
XE_BUILTIN u32 bytes_as_bf16(u32 word, int first);

XE_FN u32 rotate_left(u32 word, int count) { return word << (count & 31) | word >> (-count & 31); }

// These take the bits of `if_set` where `mask` has ones, and the others from `if_clear`. The mask
// of the second is a constant.
#ifdef XE_XMX_INSTRUCTIONS
// The compiler would make two or three instructions of the C++ expression. Unless they are
// marked as not convergent, it does not merge equal statements.
XE_FN u32 select_bits(u32 mask, u32 if_set, u32 if_clear) {
  u32 result;
  [[clang::noconvergent]] asm(
      "bfn.xd8 (M1,%4) %0(0,0)<1> %1(0,0)<1;1,0> %2(0,0)<1;1,0> %3(0,0)<1;1,0>" : "=rw"(
          result) : "rw"(mask),
      "rw"(if_set), "rw"(if_clear), "P"(kSubgroupSize));
  return result;
}
XE_FN u32 select_fixed_bits(u32 mask, u32 if_set, u32 if_clear) {
  u32 result;
  [[clang::noconvergent]] asm(
      "bfn.xd8 (M1,%4) %0(0,0)<1> %1(0,0)<0;1,0> %2(0,0)<1;1,0> %3(0,0)<1;1,0>" : "=rw"(
          result) : "rw.u"(mask),
      "rw"(if_set), "rw"(if_clear), "P"(kSubgroupSize));
  return result;
}
#else
XE_FN u32 select_bits(u32 mask, u32 if_set, u32 if_clear) {
  return (mask & if_set) | (~mask & if_clear);
}
XE_FN u32 select_fixed_bits(u32 mask, u32 if_set, u32 if_clear) {
  return select_bits(mask, if_set, if_clear);
}
#endif

}  // namespace xe
