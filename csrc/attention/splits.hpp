// Split-KV for decode: how a sequence's keys are shared among work-groups. The device decides it
// from the sequence's length, so the launch grid is the same for every length.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// A running maximum starts here, not at -inf, so that a fully masked span gives zeros, not NaN.
inline constexpr f32 kNoScore = -1e30f;

// The first key that a query at `position` can need, rounded down to a block of 16.
XE_FN int first_key(int position, int window) {
  return window > 0 ? max(position - window + 1, 0) & ~15 : 0;
}

struct Splits {
  static constexpr int kShortest = 64;   // below this, merging costs more than splitting gains
  static constexpr int kLongest = 4096;  // above this, one long sequence holds up the batch
  int span, count;

  // `wanted` is the number of splits that fills the card at this batch size, and `available` the
  // number that the grid has room for. Splits start at multiples of `step` keys. All but the last
  // have at least 2^shortest_bits keys, which is kShortest or more.
  XE_FN Splits(int keys, int wanted, int available, int step, int shortest_bits) {
    // The first two cases need no division, which would show in so short a launch.
    if (keys <= wanted << shortest_bits) {
      span = 1 << shortest_bits, count = (keys + span - 1) >> shortest_bits;
      return;
    }
    if (wanted == 1 && keys <= kLongest) {
      span = keys, count = 1;
      return;
    }
    const int aim = max(wanted, ceil_div(keys, kLongest));
    span = ceil_div(ceil_div(keys, min(aim, available)), step) * step;
    count = ceil_div(keys, span);
  }
};

}  // namespace arc
