// Sixteen slots of one head of a quantized cache. They take the bytes that vLLM gives them, in an
// order in which neighbouring lanes, a slot each, read neighbouring memory:
//
//   keys' codes, values' codes   [strips of 32 dimensions, planes, 16 slots, the plane's bytes]
//   keys' and values' scales     [16 slots, the scale's bytes]
//
// A slot's strip is 32 codes in a row, from the lowest bit. It has two planes of 16 bytes, one of
// 16, or one of 12. FP8 codes swap the middle two of every four, so that a word's halves pair up.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

// As in vllm_arc/ops/kv_cache_formats.py.
enum Coding : int {
  kE4m3,
  kE5m2,
  kSigned8,  // (code - 128) * an f32 scale
  kLevels4,  // code * scale + least, both f16
  kLevels3,
  kCentroids4,  // centroids[code] * an f16 length, of the vector's Hadamard transform
  kCentroids3,
};

inline constexpr int kStrip = 32;

XE_FN constexpr int bits_of(int coding) { return coding <= kSigned8 ? 8 : coding % 2 ? 4 : 3; }
XE_FN constexpr int scale_bytes(int coding) {
  return coding <= kE5m2 ? 0 : coding < kCentroids4 ? 4 : 2;
}

// Where the keys' or the values' part is, in bytes from the block's start.
struct PackedPart {
  int coding, codes, scales;

  template <class Kernel>
  XE_FN PackedPart(const Kernel& k, bool values) {
    const int key_codes = 2 * k.head_size * bits_of(k.key_coding);
    coding = values ? k.value_coding : k.key_coding;
    codes = values ? key_codes : 0;
    scales = key_codes + 2 * k.head_size * bits_of(k.value_coding) +
             (values ? 16 * scale_bytes(k.key_coding) : 0);
  }

  XE_FN int word_at(int slot, int strip, int word) const {
    const int bits = bits_of(coding);
    return codes + 64 * bits * strip + word / 4 * 256 + (bits == 3 ? 12 : 16) * slot + word % 4 * 4;
  }
};

// One slot's strip, in registers. Loading does not wait for the data; decoding does.
struct PackedStrip {
  u32 word[8], scale;

  // Every coding takes the same loads. Twelve bytes come within two aligned runs of sixteen; the
  // last slot's second run is still inside the block, since scales follow.
  XE_FN void load(In<u8> block, const PackedPart& part, int slot, int strip) {
    const int bits = bits_of(part.coding), bytes = scale_bytes(part.coding);
    const In<u8> from = block + u32(part.word_at(slot, strip, 0) & ~15);
    const Words low = load_words(from),
                high = bits == 4 ? Words{} : load_words(from + (bits == 8 ? 256 : 16));
    XE_UNROLL for (int i = 0; i < 4; ++i) word[i] = low.word[i], word[4 + i] = high.word[i];
    scale = bytes ? *reinterpret_cast<In<u32>>(block + u32(part.scales + (slot * bytes & ~3))) : 0;
  }

  // Moves a slot's twelve bytes to the front. A select would index the array.
  XE_FN void align_three_words(int slot) {
    const u32 two = -(3 * slot >> 1 & 1), one = -(slot & 1);
    XE_UNROLL for (int i = 0; i < 4; ++i) word[i] ^= (word[i] ^ word[i + 2]) & two;
    XE_UNROLL for (int i = 0; i < 3; ++i) word[i] ^= (word[i] ^ word[i + 1]) & one;
  }

  // Code i at bit `to`, amid other bits.
  template <int kBits>
  XE_FN u32 field(int i, int to) const {
    const int at = i * kBits / 32, from = i * kBits % 32;
    if (from + kBits <= 32) return move_bits(word[at], from, to);
    return (word[at] >> from | word[at + 1] << (32 - from)) << to;
  }

  // Values [8 * eighth, 8 * eighth + 8). A slot that is not `live` gives zeros, whatever it holds.
  template <class T, int kCoding>
  XE_FN Words decode(int eighth, int slot, bool live, Local<f32> centroids) const {
    Words out;
    if constexpr (kCoding <= kE5m2) {
      using Format = Minifloat<T, 4 + kCoding, 3 - kCoding>;
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        out.word[i] = Format::decode(live ? word[2 * eighth + i / 2] : 0, i % 2, 0);
      }
    } else {
      constexpr int bits = bits_of(kCoding), top = (1 << bits) - 1;
      const u32 own = live ? scale : 0;
      f32 step = low_of<f16>(kCoding >= kCentroids4 ? own >> 16 * (slot & 1) : own);
      f32 least = high_of<f16>(own);
      if constexpr (kCoding == kSigned8) step = bit_cast<f32>(own), least = -128.f * step;
      const auto value = [&](int i) {
        // Every other nibble of a word, each in a byte.
        [[maybe_unused]] const auto nibbles = [&](int to) {
          return move_bits(word[i / 8], i % 2 * 4, to) & 0x0f0f0f0f << to;
        };
        if constexpr (kCoding == kCentroids4) {
          const u32 offset = byte_of(nibbles(2), i / 2 % 4);
          return step *
                 *reinterpret_cast<Local<f32>>(reinterpret_cast<Local<u8>>(centroids) + offset);
        }
        if constexpr (kCoding == kCentroids3) return step * centroids[field<bits>(i, 0) & top];
        if constexpr (bits > 3) {
          return (bits == 8 ? float_of_byte(word[i / 4], i % 4)
                            : float_of_byte(nibbles(0), i / 2 % 4)) *
                     step +
                 least;
        }
        // At the top of the mantissa of 2^bits, a code is the number 2^bits + code.
        const u32 raised =
            and_or(field<bits>(i, 23 - bits), top << (23 - bits), (127 + bits) << 23);
        return bit_cast<f32>(raised) * step + (least - (top + 1) * step);
      };
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        out.word[i] = pack_pair<T>(value(8 * eighth + 2 * i), value(8 * eighth + 2 * i + 1));
      }
    }
    return out;
  }
};

// A sub-group's 16 x kPutWidth values on their way from a block to a panel.
template <class T, bool kValues>
struct PackedUnit {
  PackedStrip strips[kPutRows];

  XE_FN void load(In<u8> block, const PackedPart& part, int column, int head_size) {
    const int strip = u32(min(column + put_column(), head_size - 1)) / kStrip;
    XE_UNROLL for (int i = 0; i < kPutRows; ++i) strips[i].load(block, part, put_row(i), strip);
  }

  template <int kCoding = 0, class SlmTile>
  XE_FN void put(SlmTile slm_tile, int coding, int row, int column, int live_rows, int head_size,
                 Local<f32> centroids) const {
    constexpr int next = kCoding == kSigned8 && !kValues ? kCentroids4 : kCoding + 1;
    if constexpr (kCoding != (kValues ? kLevels3 : kCentroids3)) {
      if (coding != kCoding) {
        return put<next>(slm_tile, coding, row, column, live_rows, head_size, centroids);
      }
    }
    if (column + put_column() >= head_size) live_rows = 0;
    PackedStrip own[kPutRows];
    XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
      own[i] = strips[i];
      if constexpr (bits_of(kCoding) == 3) own[i].align_three_words(put_row(i));
    }
    XE_UNROLL for (int eighth = 0; eighth < kStrip / 8; ++eighth) {
      Words words[kPutRows];
      XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
        words[i] = own[i].template decode<T, kCoding>(eighth, put_row(i), put_row(i) < live_rows,
                                                      centroids);
      }
      slm_tile.put(row, column + put_column() + 8 * eighth, words);
    }
  }
};

}  // namespace arc
