// Atomic integer additions, for histograms and for counting work-groups. Integer sums do not depend
// on the order of their terms, so results repeat from run to run.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// These two return the value before the addition.
XE_FN u32 local_fetch_add(Local<u32> to, u32 x) {
  return __spirv_AtomicIAdd(to, spirv::kWorkgroup, 0, x);
}
XE_FN i32 fetch_add(Out<i32> to, i32 x) { return __spirv_AtomicIAdd(to, spirv::kDevice, 0, x); }
XE_FN void atomic_add(Out<i64> to, i64 x) { __spirv_AtomicIAdd(to, spirv::kDevice, 0, x); }

// A fetch_add() that orders global memory between work-groups. With a global_barrier() on each side
// of it, a work-group sees what those that added earlier had stored. A separate fence will not do:
// Intel's compiler removes one that precedes a relaxed atomic.
XE_FN i32 ordered_fetch_add(Out<i32> to, i32 x) {
  using namespace spirv;
  return __spirv_AtomicIAdd(to, kDevice, kAcquireRelease | kGlobalMemory, x);
}

}  // namespace xe
