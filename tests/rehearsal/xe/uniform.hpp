// csrc/xe/uniform.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr bool kFusedEngines = false;
XE_FN int group_uniform(int x) { return x; }

}  // namespace xe
