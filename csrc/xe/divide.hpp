// Integer division by a launch argument. A GPU has no instruction for it, and the compiler's
// sequence is a chain of some 25, which shows in a kernel that lasts microseconds.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Returns n / d exactly, for n below 2^31. `by_d` is launch_geometry.divider(d): a multiplier in
// its low half, and a shift in its high half.
XE_FN u32 divide(u32 n, i64 by_d) { return multiply_high(2 * n, u32(by_d)) >> u32(by_d >> 32); }

}  // namespace xe
