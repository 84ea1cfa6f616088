// Ids, synchronisation, memory access and math of a SYCL free-function kernel.
//
// These are the SPIR-V built-ins that the SYCL headers wrap. Naming them directly keeps the device
// library, which is not linked in this mode, out of the modules, and compiles twenty times faster.
// The target header defines xe::kSubgroupSize and xe::kWideBlocks first.
#pragma once

#include "xe/types.hpp"

#define XE_FN __attribute__((always_inline)) inline
#define XE_BUILTIN __attribute__((sycl_device, convergent))
#define XE_GLOBAL __attribute__((opencl_global))
#define XE_LOCAL __attribute__((opencl_local))

// The attribute is needed: the sub_group_size property is dropped in a device-only compilation.
// The function is inline so that it is not exported too, which would have the driver compile it
// twice.
// clang-format off
#define XE_ENTRY(name, Kernel)                                                   \
  extern "C" [[sycl::reqd_sub_group_size(xe::kSubgroupSize)]]                    \
  [[__sycl_detail__::add_ir_attributes_function("sycl-nd-range-kernel", 1)]]     \
  XE_FN void name(Kernel kernel) {                                               \
    if constexpr (Kernel::kLocalBytes == 0) kernel.run(nullptr);                 \
    else kernel.run(__sycl_allocateLocalMemory(Kernel::kLocalBytes, 64));        \
  }
// clang-format on

namespace xe {
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
}

extern "C" {
extern const xe::Vector<xe::u64, 3> __spirv_BuiltInWorkgroupId, __spirv_BuiltInNumWorkgroups,
    __spirv_BuiltInLocalInvocationId, __spirv_BuiltInWorkgroupSize;
extern const xe::u32 __spirv_BuiltInSubgroupId, __spirv_BuiltInNumSubgroups,
    __spirv_BuiltInSubgroupLocalInvocationId;
XE_BUILTIN XE_LOCAL xe::u8* __sycl_allocateLocalMemory(xe::u64 bytes, xe::u64 alignment);
}
template <class Result, class Element>
XE_BUILTIN Result __spirv_SubgroupBlockReadINTEL(const Element* from);
template <class Data, class Element>
XE_BUILTIN void __spirv_SubgroupBlockWriteINTEL(Element* to, Data data);

namespace xe {

template <class T>
using In = const XE_GLOBAL T*;
template <class T>
using Out = XE_GLOBAL T*;
template <class T>
using Local = XE_LOCAL T*;

namespace spirv {
inline constexpr int kDevice = 1, kWorkgroup = 2, kSubgroup = 3;
inline constexpr int kAcquireRelease = 0x8, kLocalMemory = 0x100, kGlobalMemory = 0x200;
inline constexpr int kReduce = 0, kClusteredReduce = 3;
}  // namespace spirv

template <class To, class From>
XE_FN To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

XE_FN int group_id() { return __spirv_BuiltInWorkgroupId.x; }
XE_FN int group_count() { return __spirv_BuiltInNumWorkgroups.x; }
XE_FN int thread_id() { return __spirv_BuiltInLocalInvocationId.x; }
XE_FN int thread_count() { return __spirv_BuiltInWorkgroupSize.x; }
XE_FN int subgroup_id() { return __spirv_BuiltInSubgroupId; }
XE_FN int subgroup_count() { return __spirv_BuiltInNumSubgroups; }
XE_FN int lane() { return __spirv_BuiltInSubgroupLocalInvocationId; }

// Orders the work-group's accesses to local memory.
XE_FN void barrier() {
  using namespace spirv;
  __spirv_ControlBarrier(kWorkgroup, kWorkgroup, kAcquireRelease | kLocalMemory);
}

// Orders the work-group's accesses to global memory as well.
XE_FN void global_barrier() {
  using namespace spirv;
  __spirv_ControlBarrier(kWorkgroup, kWorkgroup, kAcquireRelease | kLocalMemory | kGlobalMemory);
}

// SlmTile fills complete at once here; a target with asynchronous copies batches and awaits them.
inline constexpr bool kAsynchronousFills = false;
XE_FN void commit_fills() {}
template <int kStillPending>
XE_FN void await_fills() {}

// Sums within each aligned run of kLanes lanes.
template <int kLanes>
XE_FN f32 sum_of_lanes(f32 x) {
  return __spirv_GroupNonUniformFAdd(spirv::kSubgroup, spirv::kClusteredReduce, x, u32(kLanes));
}
XE_FN f32 subgroup_sum(f32 x) { return __spirv_GroupFAdd(spirv::kSubgroup, spirv::kReduce, x); }
XE_FN f32 subgroup_max(f32 x) { return __spirv_GroupFMax(spirv::kSubgroup, spirv::kReduce, x); }
XE_FN i32 subgroup_max(i32 x) { return __spirv_GroupSMax(spirv::kSubgroup, spirv::kReduce, x); }
XE_FN bool subgroup_any(bool x) { return __spirv_GroupAny(spirv::kSubgroup, x); }

XE_FN void atomic_add(Out<i32> to, i32 x) { __spirv_AtomicIAdd(to, spirv::kDevice, 0, x); }
XE_FN void atomic_or(Out<i32> to, i32 x) { __spirv_AtomicOr(to, spirv::kDevice, 0, x); }

XE_FN f32 fast_exp2(f32 x) { return __spirv_ocl_native_exp2(x); }
// The native built-in is not used, because it has only 12 bits on the CPU device.
XE_FN f32 fast_reciprocal(f32 x) { return 1.f / x; }
XE_FN f32 exp(f32 x) { return __spirv_ocl_exp(x); }
XE_FN f32 log(f32 x) { return __spirv_ocl_log(x); }
XE_FN f32 log1p(f32 x) { return __spirv_ocl_log1p(x); }
XE_FN f32 erf(f32 x) { return __spirv_ocl_erf(x); }
XE_FN f32 rsqrt(f32 x) { return __spirv_ocl_rsqrt(x); }
XE_FN f32 fmax(f32 a, f32 b) { return __spirv_ocl_fmax(a, b); }
XE_FN f32 fma(f32 a, f32 b, f32 c) { return __spirv_ocl_fma(a, b, c); }
XE_FN u32 multiply_high(u32 a, u32 b) { return __spirv_ocl_u_mul_hi(a, b); }

// `from` and `to` are 16-byte aligned.
XE_FN Words load_words(In<void> from) {
  const Vector<u32, 4> v = *static_cast<In<Vector<u32, 4>>>(from);
  return {{v.x, v.y, v.z, v.w}};
}
XE_FN void store_words(Out<void> to, const Words& w) {
  *static_cast<Out<Vector<u32, 4>>>(to) =
      Vector<u32, 4>{w.word[0], w.word[1], w.word[2], w.word[3]};
}

// A sub-group moves one block of 4 * kSubgroupSize words, 16-byte aligned. Which lane holds which
// word is the target's choice; it is the same for loads and stores.
XE_FN Words load_block(In<u32> from) {
  if constexpr (kWideBlocks) {
    const auto v = __spirv_SubgroupBlockReadINTEL<Vector<u32, 4>>(from);
    return {{v.x, v.y, v.z, v.w}};
  }
  Words words;
  XE_UNROLL for (int i = 0; i < 4; ++i) {
    words.word[i] = __spirv_SubgroupBlockReadINTEL<u32>(from + i * kSubgroupSize);
  }
  return words;
}
// The same for data that is read once per launch.
XE_FN Words stream_block(In<u32> from) { return load_block(from); }
XE_FN void store_block(Out<u32> to, const Words& w) {
  __spirv_SubgroupBlockWriteINTEL(to, Vector<u32, 4>{w.word[0], w.word[1], w.word[2], w.word[3]});
}

// (word & mask) | bits
XE_FN u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }

XE_FN u32 byte_of(u32 word, int i) { return bit_cast<Vector<u8, 4>>(word)[i]; }
XE_FN f32 float_of_byte(u32 word, int i) { return byte_of(word, i); }

XE_FN f32 to_float(f32 x) { return x; }
XE_FN f32 to_float(f16 x) { return bit_cast<_Float16>(x); }
XE_FN f32 to_float(bf16 x) { return bit_cast<f32>(u32(x) << 16); }

// Defined by the target: to nearest, ties to even, and NaN stays NaN.
XE_FN bf16 round_to_bf16(f32 x);

XE_FN bf16 round_to_bf16_by_integers(f32 x) {
  const u32 bits = bit_cast<u32>(x);
  return bf16(x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

template <class T>
XE_FN T from_float(f32 x) {
  if constexpr (kSame<T, bf16>) return round_to_bf16(x);
  else if constexpr (kSame<T, f16>) return bit_cast<f16>(static_cast<_Float16>(x));
  else return x;
}

// Rounds two values to 16 bits and packs them in a word, the first in the low half.
template <class T>
XE_FN u32 pack_pair(f32 low, f32 high) {
  return bit_cast<u32>(Vector<u16, 2>{u16(from_float<T>(low)), u16(from_float<T>(high))});
}

// Multiplies both values by a power of two. The results must be exact.
template <class T>
XE_FN u32 scale_pair(u32 pair, f32 factor) {
  if constexpr (kSame<T, f16>) {
    return bit_cast<u32>(bit_cast<Vector<_Float16, 2>>(pair) * static_cast<_Float16>(factor));
  } else {
    const auto low = bit_cast<Vector<u16, 2>>(bit_cast<f32>(pair << 16) * factor);
    const auto high = bit_cast<Vector<u16, 2>>(bit_cast<f32>(pair & 0xffff0000) * factor);
    return bit_cast<u32>(Vector<u16, 2>{low.y, high.y});
  }
}

}  // namespace xe
