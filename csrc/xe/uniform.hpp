// Keeps EU fusion on Alchemist, whose vector engines run a work-group's sub-groups in pairs.
//
// The two sub-groups of a pair must execute each DPAS together. Intel's compiler turns the pairing
// off for a whole kernel if a DPAS depends on a branch that can differ anywhere in the grid, even
// if only between work-groups (DpasScan.cpp in intel-graphics-compiler).
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr bool kFusedEngines = kSubgroupSize == 8;

// Returns x, which the compiler then takes to be the same in the whole grid. x must be the same in
// sub-groups 2i and 2i + 1, the work-group must have an even number of sub-groups, and all lanes
// must call this. The simulator checks that each pair stays together.
XE_FN int group_uniform(int x) {
  // A broadcast of a value that differs between lanes counts as being as uniform as its index.
  if constexpr (kFusedEngines) return __spirv_GroupBroadcast(spirv::kSubgroup, x + lane(), 0u);
  else return x;
}

}  // namespace xe
