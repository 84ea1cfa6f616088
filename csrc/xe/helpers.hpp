// Helpers that are built from the target's primitives, and are the same on every target.
#pragma once

namespace xe {

inline constexpr int kMaxSubgroups = 64;
inline constexpr int kBlockWords = 4 * kSubgroupSize;

template <class V>
XE_FN constexpr V min(V a, V b) {
  return b < a ? b : a;
}
template <class V>
XE_FN constexpr V max(V a, V b) {
  return a < b ? b : a;
}
XE_FN constexpr int ceil_div(int a, int b) { return u32(a + b - 1) / u32(b); }

// These two widen the 16-bit value in the low or the high half of a word.
template <class T>
XE_FN f32 low_of(u32 pair) {
  return to_float(T(pair & 0xffff));
}
template <class T>
XE_FN f32 high_of(u32 pair) {
  if constexpr (kSame<T, bf16>) return bit_cast<f32>(pair & 0xffff0000u);
  else return to_float(T(pair >> 16));
}

// Loads kCount consecutive values as fp32. Eight 16-bit values are one 16-byte access, and need
// that alignment.
template <int kCount, class T>
XE_FN void load_floats(f32 (&values)[kCount], In<T> from) {
  if constexpr (kCount == 8 && sizeof(T) == 2) {
    const Words words = load_words(from);
    XE_UNROLL for (int i = 0; i < 4; ++i) {
      values[2 * i] = low_of<T>(words.word[i]);
      values[2 * i + 1] = high_of<T>(words.word[i]);
    }
  } else {
    XE_UNROLL for (int i = 0; i < kCount; ++i) values[i] = to_float(from[i]);
  }
}

// Rounds kCount values to T and stores them. Two or eight 16-bit values are one access, and need
// its alignment.
template <int kCount, class T>
XE_FN void store_floats(Out<T> to, const f32 (&values)[kCount]) {
  if constexpr (kCount == 8 && sizeof(T) == 2) {
    Words words;
    XE_UNROLL for (int i = 0; i < 4; ++i) {
      words.word[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
    store_words(to, words);
  } else if constexpr (kCount == 2 && sizeof(T) == 2) {
    *reinterpret_cast<Out<u32>>(to) = pack_pair<T>(values[0], values[1]);
  } else {
    XE_UNROLL for (int i = 0; i < kCount; ++i) to[i] = from_float<T>(values[i]);
  }
}

XE_FN f32 fast_exp(f32 x) { return fast_exp2(x * kLog2E); }

XE_FN f32 sigmoid(f32 x) { return fast_reciprocal(1.f + fast_exp(-x)); }

// For results that stay in fp32, such as a recurrent state or a router's weights.
XE_FN f32 fine_exp(f32 x) { return kCoarseFastExp ? xe::exp(x) : fast_exp(x); }
XE_FN f32 fine_sigmoid(f32 x) { return fast_reciprocal(1.f + fine_exp(-x)); }

// The absolute error is near 1e-7, and large inputs saturate without NaN.
XE_FN f32 fast_tanh(f32 x) { return 1.f - 2.f * fast_reciprocal(1.f + fast_exp(2.f * x)); }

// Maps floats to integers that sort in the same order, with NaN above everything.
XE_FN i32 sort_key(f32 x) {
  const i32 bits = bit_cast<i32>(x + 0.f);
  return x != x ? 0x7fffffff : bits ^ (bits >> 31 & 0x7fffffff);
}
inline constexpr i32 kLowestKey = -0x7fffffff - 1;

// Work-group reductions in a fixed order. Every thread calls them and gets the result. `scratch`
// is kReduceBytes of local memory and is free again on return.
inline constexpr int kReduceBytes = kMaxSubgroups * 4;

template <class V, class Reduce, class Combine>
XE_FN V group_reduce(V x, Local<u8> scratch, Reduce across_lanes, Combine combine) {
  const auto slots = reinterpret_cast<Local<V>>(scratch);
  x = across_lanes(x);
  if (lane() == 0) slots[subgroup_id()] = x;
  barrier();
  x = slots[0];
  for (int i = 1; i < subgroup_count(); ++i) x = combine(x, slots[i]);
  barrier();
  return x;
}

XE_FN f32 group_sum(f32 x, Local<u8> scratch) {
  return group_reduce(
      x, scratch, [](f32 v) { return subgroup_sum(v); }, [](f32 a, f32 b) { return a + b; });
}

template <class V>
XE_FN V group_max(V x, Local<u8> scratch) {
  return group_reduce(
      x, scratch, [](V v) { return subgroup_max(v); }, [](V a, V b) { return max(a, b); });
}

}  // namespace xe
