// csrc/xe/scan.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

XE_FN i32 sum_of_earlier_lanes(i32 x) {
  i32 sum = x;
  XE_UNROLL for (int i = 1; i < kSubgroupSize; i *= 2) {
    const i32 earlier = __shfl_up_sync(kAllLanes, sum, i);
    if (lane() >= i) sum += earlier;
  }
  return sum - x;
}

}  // namespace xe
