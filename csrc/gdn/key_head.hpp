// What surrounds the delta rule, for one key head and the `ratio` value heads that share it: the
// causal convolution, the norms of queries and keys, the gates, and the gated output norm.
//
// Only the work-group that has a key head touches that head's convolution state, so none reads
// what another writes.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

inline constexpr int kConvWidth = 4;

// One input of the convolution: where it is in a token's projection, and in the weights and states.
struct Channel {
  int projected, own;
};

template <class Kernel>
struct KeyHead {
  using T = typename Kernel::T;
  const Kernel& k;
  int head;

  XE_FN int key_width() const { return k.key_heads * k.key_size; }
  XE_FN int value_heads() const { return k.key_heads * k.ratio; }
  XE_FN int value_width() const { return value_heads() * k.value_size; }
  XE_FN int channels() const { return 2 * key_width() + value_width(); }
  XE_FN int group_start() const { return head * 2 * (k.key_size + k.ratio * k.value_size); }

  // `which` is 0 for the query and 1 for the key.
  XE_FN Channel key_channel(int which, int dim) const {
    const int own = which * key_width() + head * k.key_size + dim;
    return {k.grouped ? group_start() + which * k.key_size + dim : own, own};
  }

  XE_FN Channel value_channel(int member, int dim) const {
    const int within = member * k.value_size + dim;
    const int own = 2 * key_width() + head * k.ratio * k.value_size + within;
    return {k.grouped ? group_start() + 2 * k.key_size + within : own, own};
  }

  struct Gates {
    f32 log_decay, beta;
  };

  XE_FN Gates gates(int token, int member) const {
    const int value_head = head * k.ratio + member;
    const In<T> b =
        k.gate_inputs + token * k.gate_stride + value_head + (k.grouped ? head * k.ratio : 0);
    const f32 a = to_float(b[k.grouped ? k.ratio : value_heads()]) + k.dt_bias[value_head];
    const f32 step = a > 20.f ? a : xe::log1p(xe::exp(a));
    return {-k.decay_rates[value_head] * step, k.beta_scale * sigmoid(to_float(*b))};
  }

  // A sub-group holds a vector as kOwn values a lane.
  static constexpr int kOwn = kHead / kSubgroupSize;
  static XE_FN int own(int i) { return i * kSubgroupSize + lane(); }

  // Scales a token's query (`which` is 0) or key, kHead values, to its length. By a sub-group.
  XE_FN void normalize(Local<f32> vector, int which) const {
    f32 x[kOwn], squares = 0.f;
    XE_UNROLL for (int i = 0; i < kOwn; ++i) x[i] = vector[own(i)], squares += x[i] * x[i];
    const f32 factor = xe::rsqrt((subgroup_sum(squares) + 1e-6f) * (which ? 1 : k.key_size));
    XE_UNROLL for (int i = 0; i < kOwn; ++i) vector[own(i)] = x[i] * factor;
  }

  // The norm's weight times the output's gate.
  XE_FN f32 output_factor(int token, int member, u32 dim) const {
    const In<T> gates = k.projected + token * k.projected_stride +
                        value_channel(member, 0).projected +
                        (k.grouped ? k.ratio * k.value_size : value_width());
    const f32 z = to_float(gates[dim]);
    return to_float(k.norm_weight[dim]) * sigmoid(z) * (k.sigmoid_gate ? 1.f : z);
  }

  XE_FN Out<T> output(int token, int member) const {
    return k.out + token * k.out_stride + (head * k.ratio + member) * k.value_size;
  }

  // Stores the RMSNorm of `from`, which may be that same output, times factor_of(dim). By a
  // sub-group.
  template <class Pointer, class Factor>
  XE_FN void finish(int token, int member, Pointer from, Factor factor_of) const {
    const Out<T> to = output(token, member);
    f32 x[kOwn], squares = 0.f;
    XE_UNROLL for (int i = 0; i < kOwn; ++i) {
      const u32 dim = min(own(i), k.value_size - 1);
      const f32 value = to_float(from[dim]);
      squares += own(i) < k.value_size ? value * value : 0.f;
      x[i] = value * factor_of(dim);
    }
    const f32 factor = xe::rsqrt(subgroup_sum(squares) * fast_reciprocal(k.value_size) + k.epsilon);
    XE_UNROLL for (int i = 0; i < kOwn; ++i) {
      if (own(i) < k.value_size) to[own(i)] = from_float<T>(x[i] * factor);
    }
  }
};

// The convolution of one channel of a sequence, token by token. The state is the last three inputs.
template <class Kernel>
struct Convolution {
  using T = typename Kernel::T;
  const Kernel& k;
  In<T> inputs;
  int own, channels;
  f32 weight[kConvWidth], window[kConvWidth - 1];

  XE_FN Convolution(const KeyHead<Kernel>& of, const Sequence& sequence, Channel channel)
      : k(of.k),
        inputs(k.projected + sequence.first_token * k.projected_stride + channel.projected),
        own(channel.own),
        channels(of.channels()) {
    XE_UNROLL for (int i = 0; i < kConvWidth; ++i) {
      weight[i] = to_float(k.conv_weight[i * channels + own]);
    }
  }

  XE_FN f32 input(int t) const { return to_float(inputs[t * k.projected_stride]); }
  XE_FN Out<T> state(int page) const { return k.conv_states + page * k.window_page_stride + own; }

  // Makes token t the next.
  XE_FN void seek(int t, int source) {
    XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
      const int at = t + i - (kConvWidth - 1);
      window[i] = at >= 0      ? input(at)
                  : source < 0 ? 0.f
                               : to_float(state(source)[(t + i) * channels]);
    }
  }

  XE_FN f32 take(f32 x) {
    f32 sum = weight[kConvWidth - 1] * x;
    XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
      sum += weight[i] * window[i];
      window[i] = i < kConvWidth - 2 ? window[i + 1] : x;
    }
    return sum * sigmoid(sum);
  }

  XE_FN void store(int page) const {
    XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
      state(page)[i * channels] = from_float<T>(window[i]);
    }
  }
};

}  // namespace arc
