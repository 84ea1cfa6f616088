// The layout of a Mamba-2 layer, and its time steps.
//
// Mamba-2 is the gated delta rule without its correction, so these kernels share the parts and the
// words of those in csrc/gdn/. For each head, with the state S [value_size, key_size]:
//
//   S = exp(-rate dt) S + dt x B^T;  output = S C + D x
//
// A group is a key head, with B as its key and C as its query. Its `ratio` heads are value heads,
// with x as their value. key_size is the state size, and value_size the head size.
#pragma once

#include "gdn/convolution.hpp"

namespace arc {

// A token's projection is [output gates, x, B, C, dt]. The middle three are convolved.
template <class Kernel>
struct MambaLayout {
  using T = typename Kernel::T;
  const Kernel& k;

  XE_FN int heads() const { return k.key_heads * k.ratio; }
  XE_FN int width() const { return heads() * k.value_size; }
  XE_FN int channels() const { return width() + 2 * k.key_heads * k.key_size; }

  XE_FN Channel channel(int conv) const { return {width() + conv, conv}; }

  // Returns the index in the convolution. `which` is 0 for the query and 1 for the key.
  XE_FN int key_channel(int group, int which, int dim) const {
    return width() + ((1 - which) * k.key_heads + group) * k.key_size + dim;
  }

  XE_FN T dt_input(int token, int head) const {
    return k.projected[token * k.projected_stride + width() + channels() + head];
  }

  // It limits dt with comparisons, so that NaN propagates.
  XE_FN f32 time_step(T input, f32 bias) const {
    const f32 dt = softplus(to_float(input) + bias);
    return dt < k.dt_min ? k.dt_min : dt > k.dt_max ? k.dt_max : dt;
  }
};

}  // namespace arc
