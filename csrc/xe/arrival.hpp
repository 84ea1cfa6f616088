// Lets the last of several work-groups finish their common work, without any of them waiting.
#pragma once

#include <xe/atomics.hpp>  // not in quotes, so that a target can supply its own

namespace xe {

// A work-group's place in the order in which those that share a counter arrive. One thread of each
// takes part, and it must be the first lane of its sub-group. The counter is zero before the launch
// and after it; see vllm_arc/ops/arrivals.py.
//
// The order differs from run to run, so whichever work-group is last must compute the same result.
class Arrival {
 public:
  // With an address that all lanes share, Intel's compiler would add code to combine their terms.
  XE_FN explicit Arrival(Out<i32> counter) : counter(counter + lane()) {}

  XE_FN void arrive() { earlier = fetch_add(counter, 1); }
  // For a last work-group that reads what the others stored; see ordered_fetch_add.
  XE_FN void arrive_with_results() { earlier = ordered_fetch_add(counter, 1); }

  // Call it once, after arriving. Work between the two hides the atomic's latency.
  XE_FN bool is_last_of(int groups) const {
    if (earlier == groups - 1) atomic_add(counter, -groups);
    return earlier == groups - 1;
  }

 private:
  Out<i32> counter;
  int earlier = 0;
};

}  // namespace xe
