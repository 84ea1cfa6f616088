// Experts that live in host memory, with the most recently used ones in slots on the card. The
// device decides and copies by itself, so a step reads nothing back and can be replayed.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Gives each expert of this step an address on the card, and lists those that must be fetched. One
// that finds every slot in use by this step goes to spare room, for this step only. One work-group.
template <class C>
struct AdmitExperts {
  Out<u64> addresses;  // [experts]
  Out<i32> misses;     // [1 + experts]: their number, then the experts
  Out<i64> last_used;  // [experts + 1]: the step of each; and last, the number of steps so far
  Out<i32> slot_of;    // [experts]; negative if it has none
  Out<i32> holder;     // [slots]: their experts
  In<i32> topk_ids;    // [pairs]
  In<u8> slots;        // [slots, record_bytes]
  In<u8> spare;
  i64 record_bytes;
  i32 pairs;
  i32 experts;
  i32 slot_count;

  static constexpr int kLocalBytes = 0;

  XE_FN int least_recent_slot() const {
    int slot = 0;
    i64 oldest = last_used[holder[0]];
    for (int s = 1; s < slot_count; ++s) {
      if (const i64 step = last_used[holder[s]]; step < oldest) oldest = step, slot = s;
    }
    return slot;
  }

  XE_FN void run(Local<u8>) const {
    const i64 now = last_used[experts] + 1;
    for (int i = thread_id(); i < pairs; i += thread_count()) last_used[topk_ids[i]] = now;
    global_barrier();
    if (thread_id() != 0) return;
    last_used[experts] = now;
    int count = 0, spared = 0;
    for (int e = 0; e < experts; ++e) {
      if (last_used[e] != now) continue;
      if (slot_of[e] < 0) {
        misses[++count] = e;
        const int slot = spared ? 0 : least_recent_slot();
        if (last_used[holder[slot]] == now) {
          addresses[e] = reinterpret_cast<u64>(spare + spared++ * record_bytes);
          continue;
        }
        slot_of[holder[slot]] = -1;
        slot_of[e] = slot;
        holder[slot] = e;
      }
      addresses[e] = reinterpret_cast<u64>(slots + slot_of[e] * record_bytes);
    }
    misses[0] = count;
  }
};

// All work-groups share each copy.
template <class C>
struct FetchExperts {
  In<u64> addresses;
  In<u64> sources;  // [experts]: in pinned host memory
  In<i32> misses;
  i32 record_words;  // a multiple of 4

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int first = 4 * (group_id() * thread_count() + thread_id()),
              stride = 4 * group_count() * thread_count();
    for (int miss = 1; miss <= misses[0]; ++miss) {
      const auto from = reinterpret_cast<In<u32>>(sources[misses[miss]]);
      const auto to = reinterpret_cast<Out<u32>>(addresses[misses[miss]]);
      for (int i = first; i < record_words; i += stride) store_words(to + i, load_words(from + i));
    }
  }
};

}  // namespace arc
