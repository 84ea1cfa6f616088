// csrc/xe/chunk_halves.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr bool kStepsMixHalves = true;

template <class Fragment>
XE_FN Fragment only_half(const Fragment& step, int half) {
  const bool own = chunk_pair_of(0, 0) / 8 == half;
  return {{own ? step.pair[0] : 0, own ? step.pair[1] : 0}};
}

}  // namespace xe
