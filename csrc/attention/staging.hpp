// How prefill copies keys and values from the paged cache to SLM, one step of kKeys at a time.
//
// There are three loaders with the same two calls. copy(step) puts a step into its pipeline stage.
// With kAhead, request(step) comes a step earlier and starts the loads. Slots past the end read as
// zero: they may hold NaN, which a zero probability would not hide.
#pragma once

#include "attention/packed_block.hpp"

namespace arc {

// The keys that one work-group attends to, and their stages in SLM. `k` is the kernel.
template <class Kernel, class C>
struct Stages {
  using T = typename C::T;
  using Keys = SlmTile<T, C::kKeys, C::kHead, false>;
  using Values = SlmTile<T, C::kKeys, C::kValueHead, true>;
  static constexpr int kSubgroups = C::kTeams * C::kHead / C::kSlice;
  static constexpr int kStageBytes = Keys::kBytes + Values::kBytes;

  const Kernel& k;
  Local<u8> memory;
  int sequence, kv_head, begin, end;

  XE_FN int key_of(int step) const { return begin + step * C::kKeys; }
  XE_FN Keys keys(u32 step) const { return {memory + step % C::kStages * kStageBytes}; }
  XE_FN Values values(u32 step) const { return {keys(step).memory + Keys::kBytes}; }

  // Returns the cache offset of the block of 16 slots that holds `key`, or of the last live block.
  XE_FN i64 block_offset(int key) const {
    const u32 block = u32(min(key, end - 1)) / 16;
    const u32 column = multiply_high(2 * block, k.page_reciprocal);
    const u32 page = (k.page_table + sequence * k.table_stride)[column];
    return kv_head * k.kv_head_stride + u64(page) * k.page_stride +
           (block - column * k.page_blocks) * 16 * k.slot_stride;
  }

  // Returns the keys or the values of the block at `base`, whose first slot holds `key`.
  XE_FN RowBlock<T> rows(In<T> base, int key, bool values) const {
    const int first = values && !C::kMla ? k.head_size : 0;
    return {base, k.slot_stride, min(end - key, 16), first,
            first + (values ? k.output_size() : k.head_size)};
  }
};

// For a 16-bit cache, where fills are asynchronous or nothing can be prefetched.
template <class Kernel, class C>
struct DirectLoader : Stages<Kernel, C> {
  using Base = Stages<Kernel, C>;

  XE_FN void copy(int step) const {
    constexpr int width = Base::Keys::kFillWidth, strips = C::kHead / width;
    constexpr int units = C::kKeys / 16 * strips;
    // Fills that pass through registers would spill if they overlapped.
    constexpr int overlap = kAsynchronousFills ? units : 1;
    const int key = this->key_of(step);
    if (key >= this->end) return;
    _Pragma("unroll overlap") for (int first = 0; first < units; first += Base::kSubgroups) {
      const u32 unit = first + subgroup_id();
      if (units % Base::kSubgroups != 0 && unit >= units) break;
      const int row = unit / strips * 16, column = unit % strips * width;
      const auto base = this->k.cache + this->block_offset(key + row);
      this->keys(step).fill(row, column, this->rows(base, key + row, false));
      if (C::kValueHead < C::kHead && column >= C::kValueHead) continue;
      this->values(step).fill(row, column, this->rows(base, key + row, true));
    }
  }
};

// For a 16-bit cache on XMX, whose kernels have no registers to hold the next step. A request
// prefetches it instead. The keys are copied kKeyLead steps before their values.
template <class Kernel, class C, int kKeyLead>
struct PrefetchingLoader : Stages<Kernel, C> {
  using Base = Stages<Kernel, C>;
  static constexpr int kWidth = Base::Keys::kFillWidth, kKeyStrips = C::kHead / kWidth;
  static constexpr int kStrips = kKeyStrips + C::kValueHead / kWidth;
  static constexpr int kUnits = C::kKeys / 16 * kStrips;
  static constexpr int kRounds = ceil_div(kUnits, Base::kSubgroups);

  In<typename C::T> requested[kRounds];

  // Visits this sub-group's strips of keys or values.
  template <class Visit>
  XE_FN void for_each_strip(int step, Visit visit) {
    XE_UNROLL for (int round = 0; round < kRounds; ++round) {
      const u32 unit = round * Base::kSubgroups + subgroup_id(), strip = unit % kStrips;
      if (kUnits % Base::kSubgroups != 0 && unit >= kUnits) break;
      const bool values = strip >= kKeyStrips;
      const int own_step = values ? step : step + kKeyLead, row = unit / kStrips * 16;
      visit(requested[round], max(own_step, 0), row, (strip - values * kKeyStrips) * kWidth,
            values);
    }
  }

  XE_FN void request(int step) {
    for_each_strip(step, [&](auto& base, int step, int row, int column, bool values) {
      const int key = this->key_of(step) + row;
      base = this->k.cache + this->block_offset(key);
      Base::Keys::prefetch(column, this->rows(base, key, values));
    });
  }

  XE_FN void copy(int step) {
    for_each_strip(step, [&](auto base, int step, int row, int column, bool values) {
      const int key = this->key_of(step) + row;
      if (values) this->values(step).fill(row, column, this->rows(base, key, true));
      else this->keys(step).fill(row, column, this->rows(base, key, false));
    });
  }
};

// For a quantized cache, which is dequantized on its way. A request loads the codes into registers.
template <class Kernel, class C>
struct PackedLoader : Stages<Kernel, C> {
  using Base = Stages<Kernel, C>;
  static constexpr int kStrips = C::kHead / kPutWidth, kUnits = C::kKeys / 16 * kStrips;
  static constexpr int kRounds = ceil_div(kUnits, Base::kSubgroups);
  // With sub-groups to spare, some take the keys and others the values.
  static constexpr bool kApart = !C::kAhead && 2 * kUnits <= Base::kSubgroups;

  struct Codes {
    PackedUnit<typename C::T, false> keys;
    PackedUnit<typename C::T, true> values;
  };
  Codes held[C::kAhead ? kRounds : 1];

  XE_FN void request(int step) {
    if (this->key_of(step) < this->end) move<true, false>(step);
  }
  XE_FN void copy(int step) {
    if (C::kStages == 1 || this->key_of(step) < this->end) move<!C::kAhead, true>(step);
  }

  // With kLoad, loads codes from the cache into `held`. With kPut, dequantizes them into SLM.
  template <bool kLoad, bool kPut>
  XE_FN void move(int step) {
    constexpr int overlap = C::kAhead ? kRounds : 1;
    const Kernel& k = this->k;
    _Pragma("unroll overlap") for (int round = 0; round < kRounds; ++round) {
      u32 unit = round * Base::kSubgroups + subgroup_id();
      const bool only_values = kApart && unit >= kUnits;
      if (only_values) unit -= kUnits;
      if (kUnits % Base::kSubgroups != 0 && unit >= kUnits) break;
      const int row = unit / kStrips * 16, column = unit % kStrips * kPutWidth;
      const int key = this->key_of(step) + row;
      Codes& codes = held[C::kAhead ? round : 0];
      const In<u8> block =
          kLoad ? static_cast<In<u8>>(k.packed) + this->block_offset(key) : nullptr;
      const auto load = [&](auto& half, bool values) {
        if constexpr (kLoad)
          half.template load<!C::kAhead>(block, PackedPart(k, values), column, k.head_size);
      };
      const auto put = [&](const auto& half, auto tile, int coding) {
        if constexpr (kPut) {
          half.put(tile, coding, row, column, this->end - key, k.head_size,
                   Kernel::centroid_table(this->memory));
        }
      };
      // The largest heads have no registers for both loads at once.
      constexpr bool together = C::kHead < 512 && !kApart;
      if (!only_values) {
        load(codes.keys, false);
        if (together) load(codes.values, true);
        put(codes.keys, this->keys(step), k.key_coding);
        if (kApart) break;
      }
      if (!together) load(codes.values, true);
      put(codes.values, this->values(step), k.value_coding);
    }
  }
};

}  // namespace arc
