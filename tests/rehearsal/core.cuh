// csrc/xe/spirv.hpp in CUDA: a work-group is a block and a sub-group is a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "xe/types.hpp"

#define XE_FN __device__ __forceinline__

// The launcher reads the size of local memory from the module.
// clang-format off
#define XE_ENTRY(name, Kernel)                                                              \
  extern "C" { __device__ int local_bytes = Kernel::kLocalBytes; }                          \
  extern "C" __global__ void __launch_bounds__(xe::most_threads<arc::Config, Kernel>(),     \
                                               xe::least_groups<arc::Config, Kernel>())     \
  name(const __grid_constant__ Kernel kernel) {                                             \
    extern __shared__ __align__(128) xe::u8 local[];                                        \
    kernel.run(local);                                                                      \
  }
// clang-format on

namespace xe {

inline constexpr int kSubgroupSize = 32;
inline constexpr u32 kAllLanes = ~0u;

template <class Config, class Kernel>
constexpr int most_threads() {
  if constexpr (requires { Config::kMaxSplits; }) return Config::kMaxSplits * kSubgroupSize;
  else if constexpr (requires { Kernel::kSubgroups; }) return Kernel::kSubgroups * kSubgroupSize;
  else return 512;
}

// Told nothing (0), nvcc saves registers by keeping fewer loads in flight.
template <class Config, class Kernel>
constexpr int least_groups() {
  if constexpr (requires { Config::kResident; }) return Config::kResident;
  else if constexpr (requires { Config::kValueHead; }) return Config::kPacked;
  else if constexpr (requires { Config::kGroupsPerCore; }) return Config::kGroupsPerCore;
  else if constexpr (requires { Config::kPerCore; }) return Config::kPerCore / Config::kMaxSplits;
  else return requires { &Kernel::records; } || requires { Config::kBatch; };
}

template <class T>
using In = const T*;
template <class T>
using Out = T*;
template <class T>
using Local = T*;

template <class To, class From>
XE_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

XE_FN int group_id() { return blockIdx.x; }
XE_FN int group_count() { return gridDim.x; }
XE_FN int thread_id() { return threadIdx.x; }
XE_FN int thread_count() { return blockDim.x; }
XE_FN int subgroup_id() { return threadIdx.x / kSubgroupSize; }
XE_FN int subgroup_count() { return blockDim.x / kSubgroupSize; }
XE_FN int lane() { return threadIdx.x % kSubgroupSize; }

XE_FN void barrier() { __syncthreads(); }
XE_FN void global_barrier() { __syncthreads(); }

inline constexpr bool kAsynchronousFills = true;
inline constexpr bool kCoarseFastExp = false;
XE_FN void commit_fills() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillPending>
XE_FN void await_fills() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

template <int kLanes>
XE_FN f32 sum_of_lanes(f32 x) {
  XE_UNROLL for (int i = kLanes / 2; i > 0; i /= 2) x += __shfl_xor_sync(kAllLanes, x, i);
  return x;
}
template <int kLanes>
XE_FN f32 max_of_lanes(f32 x) {
  XE_UNROLL for (int i = kLanes / 2; i > 0; i /= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, i));
  return x;
}
XE_FN f32 subgroup_sum(f32 x) { return sum_of_lanes<kSubgroupSize>(x); }
XE_FN f32 subgroup_max(f32 x) { return max_of_lanes<kSubgroupSize>(x); }
XE_FN i32 subgroup_max(i32 x) { return __reduce_max_sync(kAllLanes, x); }
XE_FN bool subgroup_any(bool x) { return __any_sync(kAllLanes, x); }

XE_FN void atomic_add(Out<i32> to, i32 x) { atomicAdd(to, x); }
XE_FN void atomic_or(Out<i32> to, i32 x) { atomicOr(to, x); }

XE_FN f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
XE_FN f32 fast_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
XE_FN f32 exp(f32 x) { return expf(x); }
XE_FN f32 log(f32 x) { return logf(x); }
XE_FN f32 log1p(f32 x) { return log1pf(x); }
XE_FN f32 erf(f32 x) { return erff(x); }
XE_FN f32 rsqrt(f32 x) { return rsqrtf(x); }
XE_FN f32 fmax(f32 a, f32 b) { return fmaxf(a, b); }
XE_FN f32 fma(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
XE_FN u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

XE_FN Words load_words(In<void> from) { return bit_cast<Words>(*static_cast<In<uint4>>(from)); }
XE_FN void store_words(Out<void> to, const Words& w) {
  *static_cast<Out<uint4>>(to) = bit_cast<uint4>(w);
}
XE_FN Words load_block(In<u32> from) { return load_words(from + 4 * lane()); }
XE_FN Words stream_block(In<u32> from) {
  Words w;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
               : "l"(from + 4 * lane()));
  return w;
}
XE_FN void store_block(Out<u32> to, const Words& w) { store_words(to + 4 * lane(), w); }

// With two constants, nvcc would make this two instructions.
XE_FN u32 and_or(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

XE_FN u32 byte_of(u32 word, int i) { return __byte_perm(word, 0, 0x4440 | i); }
// Conversions from integers are slow here.
XE_FN f32 float_of_byte(u32 word, int i) {
  return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 | i)) - 0x1p23f;
}

XE_FN f32 to_float(f32 x) { return x; }
XE_FN f32 to_float(f16 x) { return __half2float(__ushort_as_half(u16(x))); }
XE_FN f32 to_float(bf16 x) { return __uint_as_float(u32(x) << 16); }

template <class T>
XE_FN T from_float(f32 x) {
  if constexpr (kSame<T, bf16>) return T(__bfloat16_as_ushort(__float2bfloat16_rn(x)));
  else if constexpr (kSame<T, f16>) return T(__half_as_ushort(__float2half_rn(x)));
  else return x;
}

template <class T>
XE_FN u32 pack_pair(f32 low, f32 high) {
  if constexpr (kSame<T, bf16>) return bit_cast<u32>(__floats2bfloat162_rn(low, high));
  else return bit_cast<u32>(__floats2half2_rn(low, high));
}

template <class T>
XE_FN u32 scale_pair(u32 pair, f32 factor) {
  using Two = typename Choose<kSame<T, bf16>, __nv_bfloat162, __half2>::Type;
  return bit_cast<u32>(__hmul2(bit_cast<Two>(pair), bit_cast<Two>(pack_pair<T>(factor, factor))));
}

// Returns (value - zero) * scale for both values, rounded once. T must hold `zero`, `scale` and the
// differences exactly.
template <class T>
XE_FN u32 dequantize_pair(u32 pair, f32 zero, f32 scale) {
  using Two = typename Choose<kSame<T, bf16>, __nv_bfloat162, __half2>::Type;
  const Two difference = __hsub2(bit_cast<Two>(pair), bit_cast<Two>(pack_pair<T>(zero, zero)));
  return bit_cast<u32>(__hmul2(difference, bit_cast<Two>(pack_pair<T>(scale, scale))));
}

}  // namespace xe
