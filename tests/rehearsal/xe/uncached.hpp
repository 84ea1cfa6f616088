// csrc/xe/uncached.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

XE_FN u32 load_uncached(In<u32> from) { return *static_cast<In<volatile u32>>(from); }
XE_FN void store_uncached(Out<u32> to, u32 x) { *static_cast<Out<volatile u32>>(to) = x; }

XE_FN Words load_uncached_words(In<void> from) {
  Words w;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
               : "l"(from)
               : "memory");
  return w;
}
XE_FN void store_uncached_words(Out<void> to, const Words& w) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(w.word[0]),
               "r"(w.word[1]), "r"(w.word[2]), "r"(w.word[3])
               : "memory");
}

XE_FN void system_fence() { __threadfence_system(); }

}  // namespace xe
