// Asks for memory ahead of its use, without holding a register for it.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr int kLineBytes = 64;

// Each lane starts to bring the cache line at its address into L2. The address must be a valid one,
// and a multiple of 4.
XE_FN void prefetch_line(In<void> at) { __spirv_ocl_prefetch(static_cast<In<u32>>(at), u64(1)); }

}  // namespace xe
