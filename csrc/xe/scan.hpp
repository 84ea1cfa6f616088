// The prefix sum within a sub-group, with which lanes find their places in a list.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Returns the sum of x over the lanes before this one.
XE_FN i32 sum_of_earlier_lanes(i32 x) {
  constexpr int kExclusiveScan = 2;
  return __spirv_GroupIAdd(spirv::kSubgroup, kExclusiveScan, x);
}

}  // namespace xe
