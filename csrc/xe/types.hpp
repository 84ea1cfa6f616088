// Scalar types and compile-time helpers. No standard header is used: device code links to nothing.
#pragma once

#define XE_UNROLL _Pragma("unroll")

namespace xe {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long;
using i32 = int;
using i64 = long;
using f32 = float;

// 16-bit floats are storage only. Arithmetic is always fp32.
enum class f16 : u16 {};
enum class bf16 : u16 {};

// Two int8 values. With this type, an int8 GEMM has the fragment layouts of a 16-bit one.
enum class i8x2 : u16 {};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <bool kFirst, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};

inline constexpr f32 kInfinity = __builtin_huge_valf();
inline constexpr f32 kLog2E = 1.44269504f;

// Sixteen bytes, the widest access of one lane.
struct Words {
  u32 word[4];
};

}  // namespace xe
