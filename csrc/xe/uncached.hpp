// Access to host memory that another card, or the host, uses while a kernel runs.
//
// A card does not snoop the host's writes, so a cached line stays as it was first read. Intel's
// compiler caches volatile accesses too, and narrows a fence of system scope to the card. The XMX
// targets therefore name their messages. The generic forms are right only on the CPU device.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// The address of Words is 16-byte aligned. system_fence() makes this thread's earlier stores reach
// the host before its later ones.
#ifdef XE_XMX_INSTRUCTIONS

XE_FN u32 load_uncached(In<u32> from) {
  u32 x;
  asm volatile("lsc_load.ugm.uc.uc (M1,%2) %0:d32 flat[%1]:a64"
               : "=rw"(x)
               : "rw"(from), "P"(kSubgroupSize)
               : "memory");
  return x;
}

XE_FN void store_uncached(Out<u32> to, u32 x) {
  asm volatile("lsc_store.ugm.uc.uc (M1,%2) flat[%0]:a64 %1:d32" ::"rw"(to), "rw"(x),
               "P"(kSubgroupSize)
               : "memory");
}

XE_FN Words load_uncached_words(In<void> from) {
  Vector<u32, 4> v;
  asm volatile("lsc_load.ugm.uc.uc (M1,%2) %0:d32x4 flat[%1]:a64"
               : "=rw"(v)
               : "rw"(from), "P"(kSubgroupSize)
               : "memory");
  return {{v.x, v.y, v.z, v.w}};
}

XE_FN void store_uncached_words(Out<void> to, const Words& w) {
  const Vector<u32, 4> v = {w.word[0], w.word[1], w.word[2], w.word[3]};
  asm volatile("lsc_store.ugm.uc.uc (M1,%2) flat[%0]:a64 %1:d32x4" ::"rw"(to), "rw"(v),
               "P"(kSubgroupSize)
               : "memory");
}

XE_FN void system_fence() { asm volatile("lsc_fence.ugm.none.sysrel" ::: "memory"); }

#else

XE_FN u32 load_uncached(In<u32> from) { return *static_cast<In<volatile u32> >(from); }
XE_FN void store_uncached(Out<u32> to, u32 x) { *static_cast<Out<volatile u32> >(to) = x; }
XE_FN Words load_uncached_words(In<void> from) { return load_words(from); }
XE_FN void store_uncached_words(Out<void> to, const Words& w) { store_words(to, w); }

XE_FN void system_fence() {
  constexpr int kCrossDevice = 0;
  __spirv_MemoryBarrier(kCrossDevice, spirv::kAcquireRelease | spirv::kGlobalMemory);
}

#endif

}  // namespace xe
