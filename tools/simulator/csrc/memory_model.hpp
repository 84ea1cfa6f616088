// When global memory answers: each core's L1 and its link to L2, then L2 and DRAM.
#pragma once

#include <algorithm>
#include <utility>

#include "timing.hpp"

namespace simulator {

// A pipe or a bus, which serves requests in the order of their arrival.
struct Unit {
  double free_at = 0, busy = 0;

  // Returns when the request's turn starts.
  double take(double now, double cycles) {
    const double start = std::max(now, free_at);
    free_at = start + cycles;
    busy += cycles;
    return start;
  }
};

// Set-associative, and evicting the least recently used line.
class Cache {
 public:
  struct Line {
    u64 name = ~u64();
    double arrives = 0;  // a line that is still on its way is a hit that has to wait
  };

  explicit Cache(double bytes) : sets_(std::max<size_t>(bytes / kLineBytes / kWays, 1)) {}

  // Returns the line, and whether it was there already.
  std::pair<Line*, bool> touch(u64 name) {
    auto& set = sets_[(name * 0x9e3779b97f4a7c15 >> 32) % sets_.size()];
    const auto found =
        std::find_if(set.begin(), set.end() - 1, [&](Line& line) { return line.name == name; });
    std::rotate(set.begin(), found, found + 1);
    return {&set[0], std::exchange(set[0].name, name) == name};
  }

 private:
  static constexpr int kWays = 8;
  std::vector<std::array<Line, kWays>> sets_;
};

class GlobalMemory {
 public:
  Unit dram;
  std::vector<Unit> links;  // between each core and L2

  GlobalMemory(const Trace& trace, const Rates& rates, const Slice& slice)
      : links(slice.cores),
        rates_(rates),
        slice_(slice),
        l1_(slice.cores, Cache(slice.l1_size)),
        l2_(slice.l2_size) {
    for (size_t t = 0; t < trace.tensor_lines.size(); ++t) {
      const bool exceeds_l2 = trace.tensor_lines[t] * kLineBytes > slice.l2_size;
      tensors_.push_back({slice.own_shares.at(t), rates.sharers_wait_for_dram && exceeds_l2});
    }
  }

  // Returns when the line is in the core's L1.
  double load(int core, u64 name, double now) {
    const auto [line, hit] = l1_[core].touch(name);
    if (!hit)
      line->arrives =
          std::max(links[core].take(now, kLineBytes / rates_.l2_bytes) + rates_.l2_latency,
                   in_l2(name, now));
    return line->arrives;
  }

  // Brings a line as far as L2.
  void prefetch(u64 name, double now) { in_l2(name, now); }

  // A store goes through to L2 and on to DRAM, and no thread waits for it.
  void store(int core, u64 name, double now) {
    links[core].take(now, kLineBytes / rates_.l2_bytes);
    const auto [line, hit] = l2_.touch(name | kWritten);
    if (!hit)
      dram.take(now, tensors_[name >> kLineBits].own_share * kLineBytes / slice_.dram_bytes);
  }

 private:
  struct Sharing {
    double own_share;
    bool always_waits;
    double owed = 0;  // spreads the misses that wait for DRAM evenly
  };
  // Marks a line's dirty copy, so that a line which is read and then written crosses the bus twice.
  static constexpr u64 kWritten = u64(1) << 63;

  double in_l2(u64 name, double now) {
    const auto [line, hit] = l2_.touch(name);
    if (hit) return line->arrives;
    Sharing& tensor = tensors_[name >> kLineBits];
    const double turn = dram.take(now, tensor.own_share * kLineBytes / slice_.dram_bytes);
    const bool fetches = (tensor.owed += tensor.own_share) >= 1;
    tensor.owed -= fetches;
    return line->arrives = fetches || tensor.always_waits ? turn + rates_.dram_latency : now;
  }

  const Rates& rates_;
  const Slice& slice_;
  std::vector<Cache> l1_;
  Cache l2_;
  std::vector<Sharing> tensors_;
};

}  // namespace simulator
