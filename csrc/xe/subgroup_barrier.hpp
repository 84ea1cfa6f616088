// Lets the lanes of a sub-group pass values to each other through SLM.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Orders the sub-group's accesses to local memory. Other sub-groups do not take part.
XE_FN void subgroup_barrier() {
  using namespace spirv;
  __spirv_ControlBarrier(kSubgroup, kSubgroup, kAcquireRelease | kLocalMemory);
}

}  // namespace xe
