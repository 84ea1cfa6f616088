// csrc/xe/prefetch.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr int kLineBytes = 64;

XE_FN void prefetch_line(In<void> at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
XE_FN void prefetch_line_near(In<void>) {}

}  // namespace xe
