// Multiplies one half of the 32 values that load_fragment_a() fetches, for groups of 16.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Whether each of the two steps has values of both halves. If not, step h is half h.
inline constexpr bool kStepsMixHalves = false;

// Returns a step's fragment with zeros in place of the other half's values.
template <class Fragment>
XE_FN Fragment only_half(const Fragment& step, int) {
  return step;
}

}  // namespace xe
