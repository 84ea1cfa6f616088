// Makes a B fragment of value * scale + addend, computed in fp32 and rounded once, for a scale and
// an addend of each column. Unlike in dequantize.hpp, those may be any fp32 values.
#pragma once

#include <xe/dequantize.hpp>

namespace xe {

#ifndef XE_XMX_INSTRUCTIONS
inline constexpr bool kHasAffineFragments = false;
template <class T>
FragmentB<T> affine_fragment(const f32 (&values)[2 * kLaneRows], f32 scale, f32 addend);
template <class T>
FragmentB<T> affine_fragment(const PackedB& values, f32 scale, f32 addend);
#else
inline constexpr bool kHasAffineFragments = true;

// From SPIR-V, the compiler puts each instruction right behind the one that it waits for.
// clang-format off
#define XE_MULTIPLY_ADD(to, from, i) "mad (M1_NM,%1) " to "(" i ",0)<1> " from "(" i ",0)<1;1,0> %7(0,0)<1;1,0> %8(0,0)<1;1,0>\n"
#define XE_BOTH_SUMS(i) XE_MULTIPLY_ADD("LOW", "%5", i) XE_MULTIPLY_ADD("HIGH", "%6", i)
#define XE_ROUND_LOW(i) "mov (M1_NM,%1) B(" i ",0)<2> LOW(" i ",0)<1;1,0>\n"
#define XE_ROUND_HIGH(i) "mov (M1_NM,%1) B(" i ",1)<2> HIGH(" i ",0)<1;1,0>\n"
#define XE_AFFINE_FLOATS(type) "{\n" XE_VIEW("B", type, "%4", "%0") XE_FLOATS("LOW") XE_FLOATS("HIGH") \
  XE_EACH_REGISTER(XE_BOTH_SUMS) XE_EACH_REGISTER(XE_ROUND_LOW) XE_EACH_REGISTER(XE_ROUND_HIGH) "}"

// As XE_DEQUANTIZE_BF16, with the upper half's product before its sum.
#define XE_UPPER_PRODUCT(i) "mul (M1_NM,%1) UPPER(" i ",0)<1> B(" i ",%1)<1;1,0> %7(0,0)<1;1,0>\n"
#define XE_UPPER_SUM(i) "add (M1_NM,%1) B(" i ",%1)<1> UPPER(" i ",0)<1;1,0> %8(0,0)<1;1,0>\n"
#define XE_AFFINE_BF16 "{\n" \
  XE_VIEW("B", "BF", "%4", "%0") ".decl UPPER v_type=G type=F num_elts=%3 align=GRF\n" \
  XE_EACH_REGISTER(XE_UPPER_PRODUCT) XE_EACH_REGISTER(XE_WHOLE_LOWER) XE_EACH_REGISTER(XE_UPPER_SUM) "}"
// clang-format on

// `values` run along K.
template <class T>
XE_FN FragmentB<T> affine_fragment(const f32 (&values)[16], f32 scale, f32 addend) {
  Vector<f32, 8> low, high;
  XE_UNROLL for (int i = 0; i < 8; ++i) low[i] = values[2 * i], high[i] = values[2 * i + 1];
  Vector<u32, 8> b;
  if constexpr (kSame<T, f16>) {
    asm(XE_AFFINE_FLOATS("HF")
        : "=rw"(b)
        : XE_COUNTS, "rw"(low), "rw"(high), "rw"(scale), "rw"(addend));
  } else {
    asm(XE_AFFINE_FLOATS("BF")
        : "=rw"(b)
        : XE_COUNTS, "rw"(low), "rw"(high), "rw"(scale), "rw"(addend));
  }
  return {{b.s0, b.s1, b.s2, b.s3, b.s4, b.s5, b.s6, b.s7}};
}

// Half a register of pairs belongs to half of the lanes. Returns their values of x, each twice.
template <int kHalf>
XE_FN f32 twice_for_half(f32 x) {
  f32 twice;
  [[clang::noconvergent]] asm("mov (M1_NM,%2) %0(0,0)<1> %1(0,%3)<1;2,0>" : "=rw"(twice) : "rw"(x),
                              "P"(kSubgroupSize), "P"(kHalf * kSubgroupSize / 2));
  return twice;
}

// `values` are pairs of T, which must be bf16. Their products with `scale` must be exact.
template <class T>
XE_FN FragmentB<T> affine_fragment(const PackedB& values, f32 scale, f32 addend) {
  static_assert(kSame<T, bf16>);
  Vector<u32, 8> b = in_registers(values);
  asm(XE_AFFINE_BF16
      : "+rw"(b)
      : XE_COUNTS, "rw"(twice_for_half<0>(scale)), "rw"(twice_for_half<0>(addend)),
        "rw"(twice_for_half<1>(scale)), "rw"(twice_for_half<1>(addend)));
  return {{b.s0, b.s1, b.s2, b.s3, b.s4, b.s5, b.s6, b.s7}};
}
#endif

}  // namespace xe
