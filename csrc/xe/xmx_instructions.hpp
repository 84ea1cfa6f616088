// The instructions that only a GPU with XMX has. A test swaps this file for a wrong one.
#pragma once

#include "xe/spirv.hpp"

template <class Result, class A>
XE_BUILTIN Result __spirv_SubgroupMatrixMultiplyAccumulateINTEL(int k, A a, xe::Vector<int, 8> b,
                                                                Result c, int operands);
XE_BUILTIN xe::u16 __spirv_ConvertFToBF16INTEL(float x);
XE_BUILTIN void __spirv_Subgroup2DBlockLoadINTEL(int element_bytes, int block_width,
                                                 int block_height, int block_count,
                                                 const XE_GLOBAL void* base, int width, int height,
                                                 int pitch, xe::Vector<int, 2> xy,
                                                 __attribute__((opencl_private)) void* to);
XE_BUILTIN void __spirv_Subgroup2DBlockLoadTransposeINTEL(int element_bytes, int block_width,
                                                          int block_height, int block_count,
                                                          const XE_GLOBAL void* base, int width,
                                                          int height, int pitch,
                                                          xe::Vector<int, 2> xy,
                                                          __attribute__((opencl_private)) void* to);
XE_BUILTIN void __spirv_Subgroup2DBlockLoadTransformINTEL(int element_bytes, int block_width,
                                                          int block_height, int block_count,
                                                          const XE_GLOBAL void* base, int width,
                                                          int height, int pitch,
                                                          xe::Vector<int, 2> xy,
                                                          __attribute__((opencl_private)) void* to);
XE_BUILTIN void __spirv_Subgroup2DBlockPrefetchINTEL(int element_bytes, int block_width,
                                                     int block_height, int block_count,
                                                     const XE_GLOBAL void* base, int width,
                                                     int height, int pitch, xe::Vector<int, 2> xy);
// SPIR-V has no instruction for these, so they keep their names in OpenCL C.
XE_BUILTIN xe::Vector<float, 8> intel_sub_group_f16_f16_split_matrix_mad_k16(
    xe::Vector<int, 4> a, xe::Vector<int, 8> b, xe::Vector<float, 8> c);
XE_BUILTIN xe::Vector<float, 8> intel_sub_group_bf16_bf16_split_matrix_mad_k16(
    xe::Vector<int, 4> a, xe::Vector<int, 8> b, xe::Vector<float, 8> c);

namespace xe {

XE_FN bf16 round_to_bf16(f32 x) { return bf16(__spirv_ConvertFToBF16INTEL(x)); }

namespace xmx {

// SPV_INTEL_subgroup_matrix_multiply_accumulate, for one row or eight.
template <class T, class V, class Element, int kRows>
XE_FN void dpas(V (&c)[kRows], const Element (&a)[kRows], const u32 (&b)[8]) {
  // Both operands are packed: fp16, bf16, or signed int8.
  constexpr int operands = kSame<T, f16> ? 0xc00 : kSame<T, bf16> ? 0x3000 : 0x33;
  constexpr int depth = kSame<T, i8x2> ? 32 : 16;
  using Signed = typename Choose<sizeof(Element) == 2, short, int>::Type;
  Vector<int, 8> vb;
  XE_UNROLL for (int i = 0; i < 8; ++i) vb[i] = b[i];
  if constexpr (kRows == 1) {
    c[0] = __spirv_SubgroupMatrixMultiplyAccumulateINTEL(depth, Signed(a[0]), vb, c[0], operands);
  } else {
    Vector<Signed, kRows> va;
    Vector<V, kRows> vc;
    XE_UNROLL for (int i = 0; i < kRows; ++i) va[i] = a[i], vc[i] = c[i];
    vc = __spirv_SubgroupMatrixMultiplyAccumulateINTEL(depth, va, vb, vc, operands);
    XE_UNROLL for (int i = 0; i < kRows; ++i) c[i] = vc[i];
  }
}

// An accumulator's eight registers. Accessed as a whole, they stay one variable across branches.
typedef Vector<f32, 8> __attribute__((may_alias, aligned(4))) Rows;

// cl_intel_subgroup_split_matrix_multiply_accumulate, on Alchemist only. `a` is half of the rows.
template <class T>
XE_FN void dpasw(f32 (&c)[8], Vector<int, 4> a, const u32 (&b)[8]) {
  Vector<int, 8> vb;
  XE_UNROLL for (int i = 0; i < 8; ++i) vb[i] = b[i];
  Rows& sums = reinterpret_cast<Rows&>(c);
  if constexpr (kSame<T, f16>) sums = intel_sub_group_f16_f16_split_matrix_mad_k16(a, vb, sums);
  else sums = intel_sub_group_bf16_bf16_split_matrix_mad_k16(a, vb, sums);
}

// These two are moves in inline vISA, which the optimizer cannot see through. See hints.hpp.
XE_FN int opaque(int x) {
  asm volatile("mov (M1,%2) %0(0,0)<1> %1(0,0)<1;1,0>" : "=rw"(x) : "rw"(x), "P"(kSubgroupSize));
  return x;
}
XE_FN void overwrite(f32 (&to)[8], const f32 (&x)[8]) {
  Vector<f32, 8> rows = reinterpret_cast<Rows&>(to);
  // clang-format off
#define XE_ROW(row, operand) "mov (M1,%9) %0(" #row ",0)<1> %" #operand "(0,0)<1;1,0>\n"
  asm volatile(XE_ROW(0, 1) XE_ROW(1, 2) XE_ROW(2, 3) XE_ROW(3, 4)
               XE_ROW(4, 5) XE_ROW(5, 6) XE_ROW(6, 7) XE_ROW(7, 8)
               : "+rw"(rows)
               : "rw"(x[0]), "rw"(x[1]), "rw"(x[2]), "rw"(x[3]),
                 "rw"(x[4]), "rw"(x[5]), "rw"(x[6]), "rw"(x[7]), "P"(kSubgroupSize));
#undef XE_ROW
  // clang-format on
  reinterpret_cast<Rows&>(to) = rows;
}

// Block accesses to local memory: element i of lane l is at index i * kSubgroupSize + l.
template <class Element>
XE_FN void read_local(Element (&to)[8], Local<Element> from) {
  const auto v = __spirv_SubgroupBlockReadINTEL<Vector<Element, 8>>(from);
  XE_UNROLL for (int i = 0; i < 8; ++i) to[i] = v[i];
}
template <class Element>
XE_FN void write_local(Local<Element> to, const Element (&from)[8]) {
  Vector<Element, 8> v;
  XE_UNROLL for (int i = 0; i < 8; ++i) v[i] = from[i];
  __spirv_SubgroupBlockWriteINTEL(to, v);
}

// SPV_INTEL_2d_block_io, on Xe2 only. `width` and `pitch` are in bytes, `x` in elements.
// Two blocks of kHeight x 16 side by side; a lane gets one column of each.
template <int kHeight>
XE_FN void load_2d(u16 (&to)[2 * kHeight], In<void> base, int width, int height, int pitch, int x,
                   int y) {
  __spirv_Subgroup2DBlockLoadINTEL(2, 16, kHeight, 2, base, width, height, pitch,
                                   Vector<int, 2>{x, y}, (__attribute__((opencl_private)) void*)to);
}
// One block of 16 x 8 words; a lane gets one row.
XE_FN void load_2d_transposed(u32 (&to)[8], In<void> base, int width, int height, int pitch, int x,
                              int y) {
  __spirv_Subgroup2DBlockLoadTransposeINTEL(4, 8, 16, 1, base, width, height, pitch,
                                            Vector<int, 2>{x, y},
                                            (__attribute__((opencl_private)) void*)to);
}
// Two blocks of 16 x 16 side by side, as eight words each. With kColumns a lane gets one column of
// each block. Otherwise the words of a block are in the order of memory.
template <bool kColumns>
XE_FN Vector<u32, 16> load_2d_words(In<void> base, int width, int height, int pitch, int x, int y) {
  Vector<u32, 16> words;
  const auto to = (__attribute__((opencl_private)) void*)&words;
  if constexpr (kColumns) {
    __spirv_Subgroup2DBlockLoadTransformINTEL(2, 16, 16, 2, base, width, height, pitch,
                                              Vector<int, 2>{x, y}, to);
  } else {
    __spirv_Subgroup2DBlockLoadINTEL(4, 8, 16, 2, base, width, height, pitch,
                                     Vector<int, 2>{x >> 1, y}, to);
  }
  return words;
}
// Starts to bring 16 x 32 values into L1.
XE_FN void prefetch_2d(In<void> base, int width, int height, int pitch, int x) {
  __spirv_Subgroup2DBlockPrefetchINTEL(2, 32, 16, 1, base, width, height, pitch,
                                       Vector<int, 2>{x, 0});
}

}  // namespace xmx
}  // namespace xe
