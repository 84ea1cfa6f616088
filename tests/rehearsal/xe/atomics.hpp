// csrc/xe/atomics.hpp in CUDA. This directory comes before csrc/ on nvcc's include path.
#pragma once

#include "xe/xe.hpp"

namespace xe {

XE_FN u32 local_fetch_add(Local<u32> to, u32 x) { return atomicAdd(to, x); }
XE_FN i32 fetch_add(Out<i32> to, i32 x) { return atomicAdd(to, x); }
XE_FN void atomic_add(Out<i64> to, i64 x) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), x);
}

XE_FN i32 ordered_fetch_add(Out<i32> to, i32 x) {
  asm volatile("atom.acq_rel.gpu.add.s32 %0, [%1], %0;" : "+r"(x) : "l"(to) : "memory");
  return x;
}

}  // namespace xe
