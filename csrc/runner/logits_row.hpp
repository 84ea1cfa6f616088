// One row of fp32 logits, which a whole work-group works on.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Clamps a logit after a penalty or a bias, so that it stays finite when it is divided by the
// lowest temperature.
XE_FN f32 saturated(f32 logit) { return min(max(logit, -1e35f), 1e35f); }

struct LogitsRow {
  Out<f32> values;
  int vocabulary;

  template <class Visit>
  XE_FN void for_each(Visit visit) const {
    for (int i = thread_id(); i < vocabulary; i += thread_count()) visit(i, values[i]);
  }
  template <class Change>
  XE_FN void update(Change change) const {
    for_each([&](int i, f32 value) { values[i] = change(i, value); });
  }
  XE_FN f32 max_logit(Local<u8> scratch) const {
    f32 top = -kInfinity;
    for_each([&](int, f32 value) { top = xe::fmax(top, value); });
    return group_max(top, scratch);
  }
};

}  // namespace arc
