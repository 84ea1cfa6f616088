// The ways in which decode gets its keys and values from the cache into A fragments.
//
// A loader serves one sub-group, which takes C::kSlice dimensions of C::kKeys keys in each step:
//
//   start()                     before the first step
//   fetch_keys(step, key)       makes the step's keys readable, and includes a barrier
//   fetch_values(key)           the same for its values, once the keys have been read
//   read_keys(), read_values()  give 16 keys x 16 dimensions of the slice, as SlmTile::read() does
//   pair_at(step, r)            the order of the keys' dimensions; see RegisterTile
//   kBytes                      of SLM, for the whole work-group
//
// It may use the sub-group's own 16 floats of `scratch` within fetch_keys(), after the barrier.
#pragma once

#include <xe/prefetch.hpp>
#include <xe/subgroup_barrier.hpp>

#include "attention/packed_block.hpp"
#include "xe/register_tile.hpp"

namespace arc {

// The keys in [begin, end) of one KV head of one sequence. `k` is the kernel.
template <class Kernel>
struct KeySpan {
  const Kernel& k;
  In<i32> pages;  // the sequence's row of the page table
  int kv_head, begin, end;
  int known_column, known_page;  // one entry of that row, which is loaded already

  // Returns the column of the page table that names the page of a key.
  XE_FN int column_of_key(u32 key) const { return multiply_high(key / 16 * 2, k.page_reciprocal); }

  // Returns the page that holds `key`. Here and below, a key past the end stands for the last one.
  XE_FN int page_of(int key, bool may_be_known = false) const {
    const u32 column = column_of_key(min(key, end - 1));
    return may_be_known && column == known_column ? known_page : pages[column];
  }

  // Returns the cache offset of the block of 16 slots that holds `key`.
  XE_FN i64 offset_in(u32 page, int key) const {
    const u32 live_key = min(key, end - 1);
    return kv_head * k.kv_head_stride + page * k.page_stride +
           (live_key / 16 - column_of_key(live_key) * k.page_blocks) * 16 * k.slot_stride;
  }
  XE_FN i64 offset_of(int key, bool may_be_known) const {
    return offset_in(page_of(key, may_be_known), key);
  }

  // Returns the 16-bit keys or values of the block at `offset`, whose first is `key`.
  XE_FN RowBlock<typename Kernel::T> rows(i64 offset, int key, int first_column) const {
    return {k.cache + offset, k.slot_stride, min(end - key, 16), first_column,
            first_column + k.head_size};
  }
};

// A 16-bit cache, read straight into registers. Each step prefetches the next.
template <class C, class Span>
struct DirectLoader {
  using T = typename C::T;
  using Keys = RegisterTile<T, C::kSlice, false>;
  using Values = RegisterTile<T, C::kSlice, true>;
  using KeyOperand = FragmentA<T, 8>;
  using ValueOperand = FragmentA<T, 8>;
  static constexpr int kBytes = 0, kBlocks = C::kKeys / 16;

  const Span& span;
  int first_dim;
  i64 offsets[kBlocks];
  int next_pages[kBlocks];
  Keys keys[kBlocks];
  Values values[kBlocks];

  XE_FN DirectLoader(const Span& span, Local<u8>, Local<f32>, int first_dim)
      : span(span), first_dim(first_dim) {}

  static XE_FN int pair_at(int step, int r) { return Keys::pair_at(step, r); }
  XE_FN int values_column() const { return C::kMla ? 0 : span.k.head_size; }

  // A lane asks for the slice of one slot's key and value.
  XE_FN void prefetch(i64 offset) const {
    XE_UNROLL for (int row = 0; row < 16; row += kSubgroupSize) {
      XE_UNROLL for (int dim = 0; dim < C::kSlice; dim += kLineBytes / 2) {
        const In<T> key =
            span.k.cache + offset +
            u32((row + lane()) * span.k.slot_stride + min(first_dim + dim, span.k.head_size - 8));
        prefetch_line(key);
        if (!C::kMla) prefetch_line(key + u32(span.k.head_size));
      }
    }
  }

  XE_FN void start() {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      prefetch(offsets[b] = span.offset_of(span.begin + 16 * b, true));
    }
  }

  XE_FN void fetch_keys(int, int key) {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      next_pages[b] = span.page_of(key + C::kKeys + 16 * b);
      keys[b].load(first_dim, span.rows(offsets[b], key + 16 * b, 0));
      values[b].load(first_dim, span.rows(offsets[b], key + 16 * b, values_column()));
    }
    barrier();
  }

  XE_FN void fetch_values(int key) {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      prefetch(offsets[b] = span.offset_in(next_pages[b], key + C::kKeys + 16 * b));
    }
  }

  XE_FN void read_keys(KeyOperand (&halves)[2], int row, int dim) const {
    keys[row / 16].read(halves, dim);
  }
  XE_FN void read_values(ValueOperand (&halves)[2], int row, int dim) const {
    values[row / 16].read(halves, dim);
  }
};

// The SLM tiles of one step's keys and values, from which the other two loaders read.
template <class C>
struct StagedStep {
  using Keys = SlmTile<typename C::T, C::kKeys, C::kHead, false>;
  using Values = SlmTile<typename C::T, C::kKeys, C::kHead, true>;
  using KeyOperand = typename Keys::Operand;
  using ValueOperand = typename Values::Operand;
  static constexpr int kStepBytes = Keys::kBytes + Values::kBytes;
  static_assert(C::kSubgroups * C::kSlice == C::kHead);

  int first_dim;
  Keys keys;
  Values values;

  static XE_FN int pair_at(int step, int r) { return 8 * step + pair_of(r); }

  XE_FN void read_keys(KeyOperand (&halves)[2], int row, int dim) const {
    keys.read(halves, row, first_dim + dim);
  }
  XE_FN void read_values(ValueOperand (&halves)[2], int row, int dim) const {
    values.read(halves, row, first_dim + dim);
  }
};

// A 16-bit cache on a target with no RegisterTile. The work-group copies C::kStages - 1 steps ahead
// into SLM. Slots past the span's end read as zero: they may hold NaN, which a zero probability
// would not hide.
template <class C, class Span>
struct StagedLoader : StagedStep<C> {
  using Step = StagedStep<C>;
  using Keys = typename Step::Keys;
  using Values = typename Step::Values;
  static constexpr int kBytes = C::kStages * Step::kStepBytes;

  const Span& span;
  Local<u8> memory;

  XE_FN StagedLoader(const Span& span, Local<u8> memory, Local<f32>, int first_dim)
      : Step{first_dim, {}, {}}, span(span), memory(memory) {}

  XE_FN Local<u8> stage(u32 step) const { return memory + step % C::kStages * Step::kStepBytes; }

  XE_FN void fill(int step, bool at_start) const {
    constexpr int subgroups = C::kSubgroups, strips = C::kHead / Keys::kFillWidth,
                  units = C::kKeys / 16 * strips;
    // Fills that pass through registers would spill if they overlapped.
    constexpr int overlap = kAsynchronousFills ? units : 1;
    const int key = span.begin + step * C::kKeys;
    if (key < span.end) {
      _Pragma("unroll overlap") for (int first = 0; first < units; first += subgroups) {
        const u32 unit = first + subgroup_id();
        if (units % subgroups != 0 && unit >= units) break;
        const int row = unit / strips * 16, column = unit % strips * Keys::kFillWidth;
        const i64 offset = span.offset_of(key + row, at_start);
        Keys{stage(step)}.fill(row, column, span.rows(offset, key + row, 0));
        Values{stage(step) + Keys::kBytes}.fill(
            row, column, span.rows(offset, key + row, C::kMla ? 0 : span.k.head_size));
      }
    }
    commit_fills();
  }

  XE_FN void start() const {
    XE_UNROLL for (int step = 0; step < C::kStages - 1; ++step) fill(step, true);
  }

  XE_FN void fetch_keys(int step, int) {
    await_fills<xe::max(C::kStages - 2, 0)>();
    barrier();
    fill(step + C::kStages - 1, false);
    if constexpr (C::kStages == 1) {
      await_fills<0>();
      barrier();
    }
    this->keys = {stage(step)}, this->values = {stage(step) + Keys::kBytes};
  }

  XE_FN void fetch_values(int) const {}
};

// A quantized cache. A sub-group dequantizes its slice into SLM, a strip of kPutWidth at a time.
// If the slices are narrower than that, the sub-groups that share a strip share out the blocks.
//
// With C::kAhead, the next step's codes wait in registers. Otherwise they are prefetched, and the
// values take the keys' place in SLM, so that a core holds twice the work-groups.
template <class C, class Span>
struct PackedLoader : StagedStep<C> {
  using T = typename C::T;
  using Step = StagedStep<C>;
  static constexpr int kSharers = ceil_div(kPutWidth, C::kSlice);
  static constexpr int kBlocks = ceil_div(C::kKeys / 16, kSharers),
                       kStrips = ceil_div(C::kSlice, kPutWidth);
  static constexpr int kValuesAt = C::kAhead ? Step::Keys::kBytes : 0;
  static constexpr int kBytes = kValuesAt + Step::Values::kBytes;
  static constexpr int kLaneCentroids = ceil_div(16, kSubgroupSize);

  const Span& span;
  // Each step stores the centroids anew. A place of their own would take the work-group's SLM just
  // past a power of two, to the next of which the driver rounds it.
  Local<f32> centroids;
  f32 own_centroids[kLaneCentroids];
  i64 offsets[kBlocks];
  int next_pages[kBlocks];
  PackedUnit<T, false> key_codes[kBlocks][kStrips];
  PackedUnit<T, true> value_codes[kBlocks][kStrips];

  XE_FN PackedLoader(const Span& span, Local<u8> memory, Local<f32> scratch, int first_dim)
      : Step{first_dim, {memory}, {memory + kValuesAt}}, span(span), centroids(scratch) {}

  // Where the sub-group's block `b` and strip `s` start, within a step.
  static XE_FN int row_at(int b) { return 16 * (b * kSharers + u32(subgroup_id()) % kSharers); }
  XE_FN int column_at(int s) const { return (this->first_dim & -kPutWidth) + s * kPutWidth; }
  static XE_FN u32 centroid_at(int i) { return u32(i * kSubgroupSize + lane()) % 16; }
  XE_FN In<u8> block(int b) const { return static_cast<In<u8>>(span.k.packed) + offsets[b]; }

  static XE_FN void await_strips() {
    if constexpr (kSharers > 1) barrier();
    else subgroup_barrier();
  }

  template <class Codes>
  XE_FN void load(Codes& codes, bool values) const {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      XE_UNROLL for (int s = 0; s < kStrips; ++s) {
        codes[b][s].template load<!C::kAhead>(block(b), PackedPart(span.k, values), column_at(s),
                                              span.k.head_size);
      }
    }
  }

  template <class Codes, class Tile>
  XE_FN void put(const Codes& codes, Tile tile, int coding, int key) const {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      if (16 * kBlocks * kSharers > C::kKeys && row_at(b) >= C::kKeys) break;
      XE_UNROLL for (int s = 0; s < kStrips; ++s) {
        codes[b][s].put(tile, coding, row_at(b), column_at(s), span.end - key - row_at(b),
                        span.k.head_size, centroids);
      }
    }
  }

  // Starts to fetch the blocks at `offsets`. A block is contiguous, so the lanes prefetch its lines
  // in order, whatever they will read.
  XE_FN void request() {
    if constexpr (C::kAhead) {
      load(key_codes, false), load(value_codes, true);
    } else {
      constexpr int lanes = C::kSubgroups / kSharers * kSubgroupSize;
      constexpr int most_bytes = 16 * (2 * C::kHead + 8);
      const u32 first = u32(subgroup_id()) / kSharers * kSubgroupSize + lane();
      XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
        XE_UNROLL for (int line = 0; line * kLineBytes < most_bytes; line += lanes) {
          const u32 at = (first + line) * kLineBytes;
          prefetch_line(block(b) + min<u32>(at, 16 * span.k.slot_stride - 4));
        }
      }
    }
  }

  XE_FN void start() {
    XE_UNROLL for (int i = 0; i < kLaneCentroids; ++i) {
      own_centroids[i] = span.k.centroids ? span.k.centroids[centroid_at(i)] : 0.f;
    }
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      offsets[b] = span.offset_of(span.begin + row_at(b), true);
    }
    request();
  }

  XE_FN void fetch_keys(int, int key) {
    const int next = key + C::kKeys;
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) next_pages[b] = span.page_of(next + row_at(b));
    if constexpr (!C::kAhead) load(key_codes, false), load(value_codes, true);
    barrier();
    XE_UNROLL for (int i = 0; i < kLaneCentroids; ++i) centroids[centroid_at(i)] = own_centroids[i];
    subgroup_barrier();
    put(key_codes, this->keys, span.k.key_coding, key);
    if constexpr (C::kAhead) put(value_codes, this->values, span.k.value_coding, key);
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
      offsets[b] = span.offset_in(next_pages[b], next + row_at(b));
    }
    if (!C::kAhead || next < span.end) request();
    await_strips();
  }

  XE_FN void fetch_values(int key) const {
    if constexpr (!C::kAhead) {
      await_strips();
      put(value_codes, this->values, span.k.value_coding, key);
      await_strips();
    }
  }
};

}  // namespace arc
