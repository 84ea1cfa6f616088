// A sub-group's weights for one stage of the tiled GEMM's loop over K.
#pragma once

#include <xe/dequantize.hpp>

#include "gemm/formats.hpp"

namespace arc {

// Whether a load can stay in flight past the end of its branch. Arc's compiler waits for it there,
// so on those targets the loop loads what it does not need instead of branching.
inline constexpr bool kSkipsLoads = kAsynchronousFills;

// 16-bit weights, held in registers as codes are.
struct Verbatim {
  static constexpr int kBits = 16, kPlanes = 1, kOffset = 0;
};

// Returns (code - zero) * scale, exactly, for the kBits-bit code at bit `from` of a word. The code
// is placed in a float's mantissa, so high up that the product with a 16-bit scale loses no bit.
// Neighbouring nibbles share a shift.
template <int kBits>
XE_FN f32 scaled_code(u32 word, int from, f32 zero, f32 scale) {
  const int at = kBits == 4 && from % 8 == 0 ? 16 : 12;
  const u32 offset = (127 + 23 - at) << 23;
  const u32 placed = and_or(move_bits(word, from, at), ((1 << kBits) - 1) << at, offset);
  return xe::fma(bit_cast<f32>(placed), scale, (bit_cast<f32>(offset) + zero) * -scale);
}

// One value of an array, fetched as the whole word that holds it. Arc's compiler would narrow a
// shorter load at once, and so wait for it.
template <class V>
struct Fetched {
  static constexpr u32 kPerWord = 4 / sizeof(V);
  u32 word;

  // Fetches column c of the lane from row `row` of an array [rows, kTileColumns].
  XE_FN void load(In<void> array, u32 first_row, u32 row, int c) {
    constexpr u32 pitch = kTileColumns / kPerWord;
    const In<u32> own = static_cast<In<u32>>(array) + (first_row * pitch + column_of(0) / kPerWord);
    word = own[row * pitch + c * (pitch / kLaneColumns)];
  }
  XE_FN V value() const {
    if constexpr (kPerWord == 1) return bit_cast<V>(word);
    else return V(word >> column_of(0) % kPerWord * (32 / kPerWord));
  }
};

// C::kDepth values along K of C::kTiles column tiles, with their scales and zero points. Its
// fragments hold the weights rounded to T, the very values that Dequantize writes. So the GEMM
// needs no second accumulator for a quantization group, and no sums of the activations.
template <class C>
struct WeightStage {
  using T = typename C::T;
  using Scale = typename C::Scale;

  static constexpr bool kScaled = C::kBits < 16;
  // Integer codes are scaled in T where the target can, and T holds both them and the scale.
  // Otherwise codes are scaled in fp32. Small floats get there through f16, which holds any of
  // them.
  static constexpr bool kScaledInT = kHasDequantizer && kSame<Scale, T> &&
                                     C::template Format<T>::kPlanes == 1 &&
                                     C::template Format<T>::kOffset != 0;
  using W = typename Choose<kScaledInT, T, f16>::Type;
  using Format = typename Choose<kScaled, typename C::template Format<W>, Verbatim>::Type;
  using Codes = KTile<Format>;
  static constexpr bool kInteger = Format::kOffset != 0;
  static constexpr bool kFromBytes =
      kHasByteDequantizer && kSame<T, bf16> && kInteger && C::kBits == 8;
  static constexpr bool kDequantizes = kScaledInT || kFromBytes;  // whole fragments at a time
  using Scaler = typename Choose<kFromBytes, ByteDequantizer, Dequantizer<T>>::Type;
  static constexpr int kBlocks = Codes::kBlocks * C::kDepth / kKTileSize;
  static constexpr int kGroups = (C::kDepth + C::kGroup - 1) / C::kGroup;
  static_assert(Format::kPlanes == 1 && kBlocks * kKTileSize == Codes::kBlocks * C::kDepth);

  // A packed weight, and where the sub-group's column tiles start in it.
  struct Source {
    In<u32> packed;
    In<Scale> scales;
    In<u8> zeros;      // or null
    int scale_coding;  // only BlockStage reads it
    u32 first_stage[C::kTiles];

    XE_FN u32 scale_bytes() const { return kKTileSize / C::kGroup * kTileColumns * sizeof(Scale); }
  };

  Words blocks[C::kTiles][kBlocks];
  Fetched<Scale> scales[C::kTiles][kGroups][kLaneColumns];
  Fetched<u8> zeros[C::kTiles][kGroups][kLaneColumns];
  typename Choose<kDequantizes, Scaler, bool>::Type dequantizers[C::kTiles];

  XE_FN void load(const Source& from, int stage) {
    // Where addresses are per sub-group, the part that the loop does not change is added first.
    const u32 early = kSkipsLoads ? stage : 0, late = stage - early;
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const u64 index = from.first_stage[t] + early;
      XE_UNROLL for (int b = 0; b < kBlocks; ++b) {
        blocks[t][b] = stream_block(from.packed + (index * kBlocks + b) * kBlockWords +
                                    late * (kBlocks * kBlockWords));
      }
    }
    // Without zero points the scales are read in their place, or nothing is.
    const In<void> some_zeros = from.zeros ? In<void>(from.zeros) : In<void>(from.scales);
    const auto group_of = [](u32 stage) { return stage * (C::kDepth / 32) / (C::kGroup / 32); };
    XE_UNROLL for (int t = 0; t < (kScaled ? C::kTiles : 0); ++t) {
      const u32 first = group_of(from.first_stage[t] + early);
      XE_UNROLL for (int i = 0; i < kGroups * kLaneColumns; ++i) {
        const int g = i / kLaneColumns, c = i % kLaneColumns;
        scales[t][g][c].load(from.scales, first, group_of(late) + g, c);
        if (kInteger && (!(kSkipsLoads || C::kAhead) || from.zeros)) {
          zeros[t][g][c].load(some_zeros, first, group_of(late) + g, c);
        }
      }
    }
  }

  XE_FN f32 zero_at(const Source& from, int t, int g, int c) const {
    return from.zeros ? u32(zeros[t][g][c].value()) : zero_point_of<Format>(nullptr, 0);
  }

  XE_FN auto dequantizer_of(const Source& from, int t, int g) const {
    f32 zero[kLaneColumns], scale[kLaneColumns];
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      zero[c] = (kFromBytes ? 0 : Format::kOffset) + zero_at(from, t, g, c);
      scale[c] = scale_of(scales[t][g][c].value());
    }
    return Scaler(zero, scale);
  }

  // Returns the lane's pair r in column c, for one of the stage's steps. With kDequantizes it is
  // not scaled yet.
  XE_FN u32 pair_at(const Source& from, int t, int step, int c, int r) const {
    const int index = Codes::pair_index(step, c, r), field = index % Codes::kWordPairs;
    const int at = index / Codes::kWordPairs, g = 16 * step / C::kGroup;
    const u32 word = blocks[t][at / 4].word[at % 4];
    if constexpr (!kScaled) {
      return word;
    } else if constexpr (kFromBytes) {
      return word >> 8 * field;
    } else if constexpr (kScaledInT) {
      return Format::decode(word, field, 0);
    } else if constexpr (kInteger) {
      const f32 scale = scale_of(scales[t][g][c].value()), zero = zero_at(from, t, g, c);
      return pack_pair<T>(scaled_code<C::kBits>(word, field * C::kBits, zero, scale),
                          scaled_code<C::kBits>(word, field * C::kBits + 16, zero, scale));
    } else {
      const f32 scale = scale_of(scales[t][g][c].value());
      const u32 pair = Format::decode(word, field, 0);
      return pack_pair<T>(low_of<W>(pair) * scale, high_of<W>(pair) * scale);
    }
  }

  // Returns the B fragment of column tile t for one of the stage's steps of 16 along K. A tile's
  // steps must be taken in order.
  XE_FN FragmentB<T> fragment(const Source& from, int t, int step) {
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) pairs.pair[c][r] = pair_at(from, t, step, c, r);
    }
    if constexpr (kDequantizes) {
      if (16 * step % C::kGroup == 0)
        dequantizers[t] = dequantizer_of(from, t, 16 * step / C::kGroup);
      return dequantizers[t](pairs);
    } else {
      return to_fragment_b<T>(pairs);
    }
  }
};

}  // namespace arc
