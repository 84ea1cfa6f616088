// Copies many ranges of bytes in one launch, such as the pages of a prefix between the KV cache and
// pinned host memory. The driver would take a call for each range, and a prefix has thousands.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Each range has `parts` work-groups, which copy C::kPartBytes of it each. No ranges may overlap.
template <class C>
struct CopyRanges {
  In<u64> ranges;  // [count, 3]: the destination's address, the source's, and the bytes
  i32 parts;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const In<u64> range = ranges + 3 * (group_id() / parts);
    const i64 first = i64(group_id() % parts) * C::kPartBytes, left = i64(range[2]) - first;
    if (left <= 0) return;
    const int bytes = left < C::kPartBytes ? int(left) : C::kPartBytes;
    const auto to = reinterpret_cast<Out<u8>>(range[0] + first);
    const auto from = reinterpret_cast<In<u8>>(range[1] + first);
    const int in_words = (range[0] | range[1]) % 16 ? 0 : bytes / 16 * 16;
    for (int i = 16 * thread_id(); i < in_words; i += 16 * thread_count()) {
      store_words(to + i, load_words(from + i));
    }
    for (int i = in_words + thread_id(); i < bytes; i += thread_count()) to[i] = from[i];
  }
};

}  // namespace arc
