// Quantization of one key or value into its slot of a packed block (see packed_block.hpp).
#pragma once

#include "attention/packed_block.hpp"

namespace arc {

// The orthonormal Walsh-Hadamard transform, in Sylvester's order. `size` is a power of two.
XE_FN void hadamard(Local<f32> vector, int size) {
  for (int gap = 1; gap < size; gap *= 2) {
    const f32 factor = gap == 1 ? xe::rsqrt(size) : 1.f;
    for (int i = lane(); i < size / 2; i += kSubgroupSize) {
      const int low = 2 * i - (i & (gap - 1));
      const f32 a = vector[low], b = vector[low + gap];
      vector[low] = (a + b) * factor;
      vector[low + gap] = (a - b) * factor;
    }
    barrier();
  }
}

// Converts to FP8, rounding to nearest with ties to even, and saturating.
XE_FN u32 fp8_code(f32 x, int coding) {
  const int mantissa = 3 - coding, bias = coding == kE4m3 ? 7 : 15, dropped = 23 - mantissa;
  const f32 size =
      min(coding == kE4m3 ? 448.f : 57344.f, bit_cast<f32>(bit_cast<u32>(x) & 0x7fffffff));
  const u32 bits = bit_cast<u32>(size), sign = bit_cast<u32>(x) >> 31 << 7;
  if (bits < u32(128 - bias) << 23) {  // subnormal: an addition rounds it
    const u32 magic = (128 - bias + dropped) << 23;
    return sign | (bit_cast<u32>(size + bit_cast<f32>(magic)) - magic);
  }
  const u32 rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  return sign | (rounded - ((127 - bias) << mantissa));
}

// Quantizes a vector in SLM, which it overwrites. The work-group must be a single sub-group.
struct VectorPacker {
  // 16-bit values often lie exactly between two codes. Slightly more than a half makes them round
  // the same way whatever the last bit of the GPU's division is.
  static constexpr f32 kHalf = 0.5001f;

  Local<f32> vector;
  int size;

  template <class Visit>
  XE_FN void for_each(Visit visit) const {
    for (int i = lane(); i < size; i += kSubgroupSize) visit(vector[i]);
  }

  // These three replace the values with their codes, and return the scale's bits.
  XE_FN u32 to_signed() const {
    f32 largest = 0.f;
    for_each([&](f32 x) { largest = xe::fmax(largest, xe::fmax(x, -x)); });
    const f32 step = xe::fmax(subgroup_max(largest) / 127.f, 1e-6f);
    for_each([&](auto& x) { x = 128 + i32(x / step + (x < 0.f ? -kHalf : kHalf)); });
    return bit_cast<u32>(step);
  }

  XE_FN u32 to_levels(int max_code) const {
    f32 largest = -kInfinity, negated = -kInfinity;
    for_each([&](f32 x) { largest = xe::fmax(largest, x), negated = xe::fmax(negated, -x); });
    const f32 minimum = -subgroup_max(negated);
    const f32 step = xe::fmax((subgroup_max(largest) - minimum) / max_code, 1e-8f);
    for_each([&](auto& x) { x = i32((x - minimum) / step + kHalf); });
    return pack_pair<f16>(step, minimum);
  }

  // The stored scale gives the dequantized vector the same norm as this one.
  XE_FN u32 to_centroids(In<f32> centroids, int max_code) const {
    f32 squares = 0.f, decoded = 0.f;
    for_each([&](f32 x) { squares += x * x; });
    squares = subgroup_sum(squares);
    const f32 factor = xe::rsqrt(squares / size + 1e-30f);
    for_each([&](auto& x) {
      int code = 0;
      for (int i = 0; i < max_code; ++i) {
        code += 2.f * factor * x >= centroids[i] + centroids[i + 1];
      }
      decoded += centroids[code] * centroids[code];
      x = code;
    });
    const f32 ratio = squares / subgroup_sum(decoded);
    return pack_pair<f16>(ratio * xe::rsqrt(ratio + 1e-30f), 0.f);
  }

  // Quantizes the vector and writes its codes and its scale. `fp8_scale` is the layer's static
  // scale.
  XE_FN void store(Out<u8> block, const PackedPart& part, int slot, f32 fp8_scale,
                   In<f32> centroids) const {
    const int coding = part.coding, bits = bits_of(coding), max_code = (1 << bits) - 1;
    const Out<u8> scale = block + part.scales + slot * scale_bytes(coding);
    if (coding <= kE5m2) {
      for_each([&](auto& x) { x = fp8_code(x / fp8_scale, coding); });
    } else if (coding < kCentroids4) {
      const u32 word = coding == kSigned8 ? to_signed() : to_levels(max_code);
      if (lane() == 0) *reinterpret_cast<Out<u32>>(scale) = word;
    } else {
      const u32 word = to_centroids(centroids, max_code);
      if (lane() == 0) *reinterpret_cast<Out<u16>>(scale) = word;
    }
    barrier();
    for (u32 index = lane(); index < size / kStrip * bits; index += kSubgroupSize) {
      u32 word = 0;
      for (u32 i = 32 * index / bits; i * bits < 32 * index + 32; ++i) {
        const u32 swapped = (i & ~3) | (i & 1) << 1 | (i >> 1 & 1);
        const int at = i * bits - 32 * index,
                  code = i32(vector[coding <= kE5m2 ? swapped : i]) & max_code;
        word |= at < 0 ? u32(code) >> -at : u32(code) << at;
      }
      *reinterpret_cast<Out<u32>>(block + part.word_at(slot, index / bits, index % bits)) = word;
    }
  }
};

}  // namespace arc
