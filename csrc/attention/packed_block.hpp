// The layout of a quantized KV cache. A packed block is 16 slots of one head. It takes exactly the
// bytes that vLLM allots to them, ordered so that neighbouring lanes, which take a slot each, read
// neighbouring memory:
//
//   keys' codes, values' codes   [strips of 32 dimensions, planes, 16 slots, the plane's bytes]
//   keys' and values' scales     [16 slots, the scale's bytes]
//
// A slot's strip is 32 consecutive codes, from the lowest bit up. That is two planes of 16 bytes
// for 8-bit codes, one of 16 bytes for 4-bit codes, and one of 12 bytes for 3-bit codes. FP8 swaps
// the middle two of every four codes, so that the two halves of a word decode to consecutive
// values.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

// How keys or values are quantized. The order is that of vllm_arc/ops/kv_cache_formats.py.
enum Coding : int {
  kE4m3,
  kE5m2,
  kSigned8,  // (code - 128) * an f32 scale
  kLevels4,  // code * scale + minimum, both f16
  kLevels3,
  kCentroids4,  // centroids[code] * an f16 norm, in the Hadamard basis
  kCentroids3,
};

inline constexpr int kStrip = 32;

XE_FN constexpr int bits_of(int coding) { return coding <= kSigned8 ? 8 : coding % 2 ? 4 : 3; }
XE_FN constexpr int scale_bytes(int coding) {
  return coding <= kE5m2 ? 0 : coding < kCentroids4 ? 4 : 2;
}

// Where the codes and the scales of the keys, or of the values, are in a block. Offsets are in
// bytes.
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

// One slot's strip, in registers. Loading and decoding are separate, so that other work can hide
// the latency of the load.
struct PackedStrip {
  u32 word[8], scale;

  // Every coding uses aligned 16-byte loads. The 12 bytes of a 3-bit strip lie within two of them.
  // The second load of the last slot is still inside the block, since the scales follow.
  //
  // Intel's compiler awaits a load under a branch at once. With kBranchFree, a load that the coding
  // does not need reads the start of the block instead.
  template <bool kBranchFree>
  XE_FN void load(In<u8> block, const PackedPart& part, int slot, int strip) {
    const int bits = bits_of(part.coding), bytes = scale_bytes(part.coding);
    const u32 first = part.word_at(slot, strip, 0) & ~15;
    const u32 second = kBranchFree && bits == 4 ? 0 : first + (bits == 8 ? 256 : 16);
    const Words low = load_words(block + first),
                high = kBranchFree || bits != 4 ? load_words(block + second) : Words{};
    XE_UNROLL for (int i = 0; i < 4; ++i) word[i] = low.word[i], word[4 + i] = high.word[i];
    const u32 third = kBranchFree && !bytes ? 0 : part.scales + (slot * bytes & ~3);
    scale = kBranchFree || bytes ? *reinterpret_cast<In<u32>>(block + third) : 0;
  }

  // Moves a slot's 12 bytes to the front. It uses bit masks because the compiler would turn a
  // select into dynamic indexing of the registers.
  XE_FN void align_three_words(int slot) {
    const u32 two = -(3 * slot >> 1 & 1), one = -(slot & 1);
    XE_UNROLL for (int i = 0; i < 4; ++i) word[i] ^= (word[i] ^ word[i + 2]) & two;
    XE_UNROLL for (int i = 0; i < 3; ++i) word[i] ^= (word[i] ^ word[i + 1]) & one;
  }

  // Returns a word that has code i at bit `to`. The caller masks off the other bits.
  template <int kBits>
  XE_FN u32 field(int i, int to) const {
    const int at = i * kBits / 32, from = i * kBits % 32;
    if (from + kBits <= 32) return move_bits(word[at], from, to);
    return (word[at] >> from | word[at + 1] << (32 - from)) << to;
  }

  // Dequantizes the eight values from 8 * octet on. A slot that is not `live` gives zeros, whatever
  // it holds.
  template <class T, int kCoding>
  XE_FN Words decode(int octet, int slot, bool live, Local<f32> centroids) const {
    Words out;
    if constexpr (kCoding <= kE5m2) {
      using Format = Minifloat<T, 4 + kCoding, 3 - kCoding>;
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        out.word[i] = Format::decode(live ? word[2 * octet + i / 2] : 0, i % 2, 0);
      }
    } else {
      constexpr int bits = bits_of(kCoding), max_code = (1 << bits) - 1;
      const u32 scale_bits = live ? scale : 0;
      f32 step = low_of<f16>(kCoding >= kCentroids4 ? scale_bits >> 16 * (slot & 1) : scale_bits);
      f32 minimum = high_of<f16>(scale_bits);
      if constexpr (kCoding == kSigned8) step = bit_cast<f32>(scale_bits), minimum = -128.f * step;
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
        if constexpr (kCoding == kCentroids3) return step * centroids[field<bits>(i, 0) & max_code];
        if constexpr (bits > 3) {
          return (bits == 8 ? float_of_byte(word[i / 4], i % 4)
                            : float_of_byte(nibbles(0), i / 2 % 4)) *
                     step +
                 minimum;
        }
        // At the top of the mantissa of 2^bits, a code is the number 2^bits + code.
        const u32 raised =
            and_or(field<bits>(i, 23 - bits), max_code << (23 - bits), (127 + bits) << 23);
        return bit_cast<f32>(raised) * step + (minimum - (max_code + 1) * step);
      };
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        out.word[i] = pack_pair<T>(value(8 * octet + 2 * i), value(8 * octet + 2 * i + 1));
      }
    }
    return out;
  }
};

// A sub-group's 16 x kPutWidth values on their way from a packed block to an SLM tile.
template <class T, bool kValues>
struct PackedUnit {
  PackedStrip strips[kPutRows];

  template <bool kBranchFree = false>
  XE_FN void load(In<u8> block, const PackedPart& part, int column, int head_size) {
    const int strip = u32(min(column + put_column(), head_size - 1)) / kStrip;
    XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
      strips[i].template load<kBranchFree>(block, part, put_row(i), strip);
    }
  }

  // Dequantizes the strips into the SLM tile. The recursion over kCoding turns the run-time
  // `coding` into a compile-time one.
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
    PackedStrip aligned[kPutRows];
    XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
      aligned[i] = strips[i];
      if constexpr (bits_of(kCoding) == 3) aligned[i].align_three_words(put_row(i));
    }
    XE_UNROLL for (int octet = 0; octet < kStrip / 8; ++octet) {
      Words words[kPutRows];
      XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
        words[i] = aligned[i].template decode<T, kCoding>(octet, put_row(i), put_row(i) < live_rows,
                                                          centroids);
      }
      slm_tile.put(row, column + put_column() + 8 * octet, words);
    }
  }
};

}  // namespace arc
