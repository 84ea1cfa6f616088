// Scales integer codes without widening them, on the targets that have instructions for it.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Turns values into (value - zero) * scale, rounded once. It is made from a zero and a scale for
// each of the lane's columns. T must hold those, and the differences, exactly.
template <class T>
class Dequantizer;
// The same for bf16, which cannot hold a byte and an offset. A pair is bytes 0 and 2 of a word.
class ByteDequantizer;

#ifndef XE_XMX_INSTRUCTIONS
inline constexpr bool kHasDequantizer = false, kHasByteDequantizer = false;
#else
inline constexpr bool kHasDequantizer = true, kHasByteDequantizer = true;

// These are in Intel's virtual ISA (vISA), because from SPIR-V the compiler widens, narrows and
// packs each value with moves. Operand 0 is a B fragment, which is changed in place. The next four
// count its 16-bit values in half a register, one, four and all eight.
// clang-format off
#define XE_COUNTS "P"(kSubgroupSize), "P"(2 * kSubgroupSize), "P"(8 * kSubgroupSize), "P"(16 * kSubgroupSize)
#define XE_VIEW(name, type, count, of) ".decl " name " v_type=G type=" type " num_elts=" count " alias=<" of ",0>\n"
#define XE_EACH_REGISTER(line) line("0") line("1") line("2") line("3") line("4") line("5") line("6") line("7")

#define XE_SHIFT(i) "add (M1_NM,%2) B(" i ",0)<1> B(" i ",0)<1;1,0> SHIFT(0,0)<1;1,0>\n"
#define XE_SCALE(i) "mul (M1_NM,%2) B(" i ",0)<1> B(" i ",0)<1;1,0> SCALE(0,0)<1;1,0>\n"
#define XE_DEQUANTIZE_F16 "{\n" \
  XE_VIEW("B", "HF", "%4", "%0") XE_VIEW("SCALE", "HF", "%2", "%5") XE_VIEW("SHIFT", "HF", "%2", "%6") \
  XE_EACH_REGISTER(XE_SHIFT) XE_EACH_REGISTER(XE_SCALE) "}"

// bf16 has no arithmetic of its own, but fp32 instructions can read and write it, half a register at
// a time. A multiply-add cannot write the upper half.
#define XE_SHIFT_UPPER(i) "add (M1_NM,%1) UPPER(" i ",0)<1> B(" i ",%1)<1;1,0> %8(0,0)<1;1,0>\n"
#define XE_WHOLE_LOWER(i) "mad (M1_NM,%1) B(" i ",0)<1> %5(0,0)<1;1,0> B(" i ",0)<1;1,0> %6(0,0)<1;1,0>\n"
#define XE_SCALE_UPPER(i) "mul (M1_NM,%1) B(" i ",%1)<1> UPPER(" i ",0)<1;1,0> %7(0,0)<1;1,0>\n"
#define XE_DEQUANTIZE_BF16 "{\n" \
  XE_VIEW("B", "BF", "%4", "%0") ".decl UPPER v_type=G type=F num_elts=%3 align=GRF\n" \
  XE_EACH_REGISTER(XE_SHIFT_UPPER) XE_EACH_REGISTER(XE_WHOLE_LOWER) XE_EACH_REGISTER(XE_SCALE_UPPER) "}"

// A byte b becomes the float 2^23 + b. Both of a pair are read before the first is overwritten.
#define XE_WIDEN(to, i, byte) "or (M1_NM,%1) " to "_BITS(" i ",0)<1> BYTES(" i "," byte ")<4;1,0> 0x4b000000:ud\n"
#define XE_NARROW(from, i, half) "add (M1_NM,%1) " from "(" i ",0)<1> " from "(" i ",0)<1;1,0> %6(0,0)<1;1,0>\n" \
  "mul (M1_NM,%1) B(" i "," half ")<2> " from "(" i ",0)<1;1,0> %5(0,0)<1;1,0>\n"
#define XE_BYTE_PAIR(i) XE_WIDEN("LOW", i, "0") XE_WIDEN("HIGH", i, "2") XE_NARROW("LOW", i, "0") XE_NARROW("HIGH", i, "1")
#define XE_FLOATS(name) ".decl " name " v_type=G type=F num_elts=%3 align=GRF\n" XE_VIEW(name "_BITS", "UD", "%3", name)
#define XE_DEQUANTIZE_BYTES "{\n" \
  XE_VIEW("B", "BF", "%4", "%0") XE_VIEW("BYTES", "UB", "%7", "%0") XE_FLOATS("LOW") XE_FLOATS("HIGH") \
  XE_EACH_REGISTER(XE_BYTE_PAIR) "}"
// clang-format on

XE_FN Vector<u32, 8> in_registers(const PackedB& values) {
  const u32 (&pair)[8] = values.pair[0];
  return {pair[0], pair[1], pair[2], pair[3], pair[4], pair[5], pair[6], pair[7]};
}

template <class T>
class Dequantizer {
 public:
  Dequantizer() = default;
  XE_FN Dequantizer(const f32 (&zeros)[1], const f32 (&scales)[1]) {
    const f32 shift = -zeros[0], scale = scales[0];
    if constexpr (kSame<T, f16>) {
      terms[0] = bit_cast<f32>(pack_pair<T>(scale, scale));
      terms[1] = bit_cast<f32>(pack_pair<T>(shift, shift));
    } else {
      terms[0] = for_half<0>(scale), terms[1] = for_half<0>(shift * scale);
      terms[2] = for_half<1>(scale), terms[3] = for_half<1>(shift);
    }
  }

  XE_FN FragmentB<T> operator()(const PackedB& values) const {
    Vector<u32, 8> b = in_registers(values);
    if constexpr (kSame<T, f16>) {
      asm(XE_DEQUANTIZE_F16 : "+rw"(b) : XE_COUNTS, "rw"(terms[0]), "rw"(terms[1]));
    } else {
      asm(XE_DEQUANTIZE_BF16
          : "+rw"(b)
          : XE_COUNTS, "rw"(terms[0]), "rw"(terms[1]), "rw"(terms[2]), "rw"(terms[3]));
    }
    return {{b.s0, b.s1, b.s2, b.s3, b.s4, b.s5, b.s6, b.s7}};
  }

 private:
  f32 terms[kSame<T, f16> ? 2 : 4];  // operands 5 and on

  // Half a register of pairs belongs to half of the lanes. Returns their values of x, each twice.
  template <int kHalf>
  static XE_FN f32 for_half(f32 x) {
    f32 twice;
    asm("mov (M1_NM,%2) %0(0,0)<1> %1(0,%3)<1;2,0>"
        : "=rw"(twice)
        : "rw"(x), "P"(kSubgroupSize), "P"(kHalf * kSubgroupSize / 2));
    return twice;
  }
};

class ByteDequantizer {
 public:
  ByteDequantizer() = default;
  XE_FN ByteDequantizer(const f32 (&zeros)[1], const f32 (&scales)[1])
      : scale(scales[0]), shift(-0x1p23f - zeros[0]) {}

  XE_FN FragmentB<bf16> operator()(const PackedB& values) const {
    Vector<u32, 8> b = in_registers(values);
    asm(XE_DEQUANTIZE_BYTES
        : "+rw"(b)
        : XE_COUNTS, "rw"(scale), "rw"(shift), "P"(32 * kSubgroupSize));
    return {{b.s0, b.s1, b.s2, b.s3, b.s4, b.s5, b.s6, b.s7}};
  }

 private:
  f32 scale, shift;
};

#endif

}  // namespace xe
