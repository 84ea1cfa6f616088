// Asks for memory ahead of its use, without holding a register for it.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr int kLineBytes = 64;

// Each lane starts to bring the cache line at its address into L2. The address must be a valid one,
// and a multiple of 4.
XE_FN void prefetch_line(In<void> at) { __spirv_ocl_prefetch(static_cast<In<u32>>(at), u64(1)); }

// The same into L1, for a line that is needed soon. Only the XMX targets do anything.
XE_FN void prefetch_line_near([[maybe_unused]] In<void> at) {
#ifdef XE_XMX_INSTRUCTIONS
  asm volatile("lsc_load.ugm.ca.ca (M1,%1) %%null:d32 flat[%0]:a64" ::"rw"(at), "P"(kSubgroupSize));
#endif
}

}  // namespace xe
