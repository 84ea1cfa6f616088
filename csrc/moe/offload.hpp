// Expert offloading. The experts live in host memory, and an LRU cache of slots on the card holds
// the recently used ones. The device itself decides what to copy and copies it, so a step reads
// nothing back to the host and can be replayed as a graph.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Gives each expert that this step uses an address on the card, and lists the cache misses. When
// this step already uses every slot, a missing expert goes to the spare buffer, for this step only.
// There is one work-group: all its threads mark the experts in use, and then one assigns the slots.
template <class C>
struct AdmitExperts {
  Out<u64> addresses;  // [experts]
  Out<i32> misses;     // [1 + experts]: their number, then the experts
  Out<i64> last_used;  // [experts + 1]: each one's latest step, then the step counter
  Out<i32> slot_of;    // [experts]; negative if it has none
  Out<i32> holder;     // [slots]: the expert in each
  In<i32> topk_ids;    // [pairs]
  In<u8> slots;        // [slots, record_bytes]
  In<u8> spare;        // [experts that find no slot, record_bytes]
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

// Copies the records of the missing experts from the host to the card. All work-groups share each
// copy.
template <class C>
struct FetchExperts {
  In<u64> addresses;  // [experts], from AdmitExperts
  In<u64> sources;    // [experts]: in pinned host memory
  In<i32> misses;     // [1 + experts], from AdmitExperts
  i32 record_words;   // a multiple of 4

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
