// csrc/xe/subgroup_barrier.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

XE_FN void subgroup_barrier() { __syncwarp(); }

}  // namespace xe
