// Two operations that change no value, and keep Intel's compiler from spending registers. They
// matter in a loop that already uses nearly all of them.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// Returns x. What is computed from the result stays inside the loop that calls this.
XE_FN int opaque(int x) {
#ifdef XE_XMX_INSTRUCTIONS
  x = xmx::opaque(x);
#endif
  return x;
}

// Assigns to an accumulator within its registers. After a plain assignment under a branch, the
// compiler would keep the old and the new values apart, and copy them on every path.
XE_FN void overwrite(Accumulator<8>& acc, const Accumulator<8>& with) {
#ifdef XE_XMX_INSTRUCTIONS
  xmx::overwrite(acc.value[0], with.value[0]);
#else
  acc = with;
#endif
}

}  // namespace xe
