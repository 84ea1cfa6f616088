// Atomic integer additions, for the kernels that build histograms. Integer sums do not depend on
// the order of their terms, so results repeat from run to run.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Returns the value before the addition.
XE_FN u32 local_fetch_add(Local<u32> to, u32 x) {
  return __spirv_AtomicIAdd(to, spirv::kWorkgroup, 0, x);
}
XE_FN void atomic_add(Out<i64> to, i64 x) { __spirv_AtomicIAdd(to, spirv::kDevice, 0, x); }

}  // namespace xe
