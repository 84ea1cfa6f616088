// The XMX instructions as their Khronos specifications describe them, for the CPU device:
// SPV_INTEL_subgroup_matrix_multiply_accumulate, SPV_INTEL_2d_block_io and the restrictions of
// cl_intel_subgroup_2d_block_io. A call that the specification leaves undefined yields NaN.
#pragma once

#include "xe/spirv.hpp"

template <class V>
XE_BUILTIN V __spirv_SubgroupShuffleINTEL(V value, xe::u32 from_lane);

namespace xe {

XE_FN bf16 round_to_bf16(f32 x) { return round_to_bf16_by_integers(x); }

namespace xmx {

// A: lower lanes hold lower columns, packed from the low bits up when there are fewer lanes than
// columns. B: a lane holds a column, lower rows in lower words and bits. C: a lane holds a column.
template <class T, class V, class Element, int kRows>
XE_FN void dpas(V (&c)[kRows], const Element (&a)[kRows], const u32 (&b)[8]) {
  static_assert(sizeof(Element) * kSubgroupSize == 32, "this is the other generation's A operand");
  constexpr int bits = kSame<T, i8x2> ? 8 : 16, depth = 256 / bits;
  constexpr int per_lane = depth / kSubgroupSize, per_word = 32 / bits;
  const auto value = [](u32 packed, int index) -> V {
    if constexpr (kSame<T, i8x2>) return i8(packed >> (bits * index));
    else return to_float(T(packed >> (bits * index) & 0xffff));
  };
  _Pragma("nounroll") for (int k = 0; k < depth; ++k) {
    const V from_b = value(b[k / per_word], k % per_word);
    XE_UNROLL for (int m = 0; m < kRows; ++m) {
      c[m] += value(__spirv_SubgroupShuffleINTEL(u32(a[m]), k / per_lane), k % per_lane) * from_b;
    }
  }
}

template <class Element>
XE_FN void read_local(Element (&to)[8], Local<Element> from) {
  for (int i = 0; i < 8; ++i) to[i] = from[i * kSubgroupSize + lane()];
}
template <class Element>
XE_FN void write_local(Local<Element> to, const Element (&from)[8]) {
  for (int i = 0; i < 8; ++i) to[i * kSubgroupSize + lane()] = from[i];
}

// The element at (x, y) of a surface; zero outside it.
template <class Element>
XE_FN Element surface_at(In<void> base, int width, int height, int pitch, int block_x, int x,
                         int y) {
  constexpr int limit = 1 << 24;
  const bool defined = kSubgroupSize == 16 && block_x * sizeof(Element) % 4 == 0 &&
                       reinterpret_cast<u64>(base) % 64 == 0 && width >= 64 && width <= limit &&
                       width % 4 == 0 && height > 0 && height <= limit && pitch >= width &&
                       pitch % 16 == 0;
  if (!defined) return Element(~0u);
  if (x < 0 || x >= width / int(sizeof(Element)) || y < 0 || y >= height) return 0;
  return reinterpret_cast<In<Element>>(static_cast<In<u8>>(base) + i64(y) * pitch)[x];
}

template <int kHeight>
XE_FN void load_2d(u16 (&to)[2 * kHeight], In<void> base, int width, int height, int pitch, int x,
                   int y) {
  _Pragma("nounroll") for (int i = 0; i < 2 * kHeight; ++i) {
    to[i] = surface_at<u16>(base, width, height, pitch, x, x + 16 * (i / kHeight) + lane(),
                            y + i % kHeight);
  }
}

XE_FN void load_2d_transposed(u32 (&to)[8], In<void> base, int width, int height, int pitch, int x,
                              int y) {
  _Pragma("nounroll") for (int i = 0; i < 8; ++i) {
    to[i] = surface_at<u32>(base, width, height, pitch, x, x + i, y + lane());
  }
}

}  // namespace xmx
}  // namespace xe
