// The operations around the delta rule: the causal conv1d, the L2 norms of queries and keys, the
// gates, and the gated RMSNorm of the output. They work on one key head and the `ratio` value heads
// that share it. `member` numbers those value heads from 0.
#pragma once

#include "gdn/sequence.hpp"

namespace arc {

inline constexpr int kConvWidth = 4;

// One channel of the convolution: its index in a token's projection, and its index in the conv
// weight and the conv state. They differ when the projection is grouped by key head.
struct Channel {
  int projected, conv;
};

// The layout and the elementwise operations of one key head.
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
    const int conv = which * key_width() + head * k.key_size + dim;
    return {k.grouped ? group_start() + which * k.key_size + dim : conv, conv};
  }

  XE_FN Channel value_channel(int member, int dim) const {
    const int within = member * k.value_size + dim;
    const int conv = 2 * key_width() + head * k.ratio * k.value_size + within;
    return {k.grouped ? group_start() + 2 * k.key_size + within : conv, conv};
  }

  struct Gates {
    f32 log_decay, beta;
  };

  // What gates() computes from. A caller can work between the two, while the loads are in flight.
  struct GateInputs {
    T of_beta, of_decay;
    f32 bias, rate;
  };

  XE_FN GateInputs gate_inputs(int token, int member) const {
    const int value_head = head * k.ratio + member;
    const In<T> b =
        k.gate_inputs + token * k.gate_stride + value_head + (k.grouped ? head * k.ratio : 0);
    return {*b, b[k.grouped ? k.ratio : value_heads()], k.dt_bias[value_head],
            k.decay_rates[value_head]};
  }

  XE_FN Gates gates(const GateInputs& inputs) const {
    const f32 a = to_float(inputs.of_decay) + inputs.bias;
    const f32 softplus = a > 20.f ? a : xe::log1p(xe::exp(a));
    return {-inputs.rate * softplus, k.beta_scale * fine_sigmoid(to_float(inputs.of_beta))};
  }

  // A sub-group holds a vector in registers, kLaneDims values in each lane.
  static constexpr int kLaneDims = kHead / kSubgroupSize;
  static XE_FN int lane_dim(int i) { return i * kSubgroupSize + lane(); }

  // L2-normalizes a query (`which` is 0) or a key of kHead values, in place. A query is also scaled
  // by 1 / sqrt(key_size). A whole sub-group calls it.
  XE_FN void normalize(Local<f32> vector, int which) const {
    f32 x[kLaneDims], squares = 0.f;
    XE_UNROLL for (int i = 0; i < kLaneDims; ++i) {
      x[i] = vector[lane_dim(i)], squares += x[i] * x[i];
    }
    const f32 factor = xe::rsqrt((subgroup_sum(squares) + 1e-6f) * (which ? 1 : k.key_size));
    XE_UNROLL for (int i = 0; i < kLaneDims; ++i) vector[lane_dim(i)] = x[i] * factor;
  }

  // How far a value's output gate lies behind it in a token's projection.
  XE_FN int output_gate_offset() const {
    return k.grouped ? k.ratio * k.value_size : value_width();
  }

  // Returns the RMSNorm's weight times the output gate, for one dimension.
  XE_FN f32 output_factor(T weight, T gate) const {
    const f32 z = to_float(gate);
    return to_float(weight) * sigmoid(z) * (k.sigmoid_gate ? 1.f : z);
  }

  XE_FN f32 output_factor(int token, int member, u32 dim) const {
    const In<T> gates = k.projected + token * k.projected_stride +
                        value_channel(member, 0).projected + output_gate_offset();
    return output_factor(k.norm_weight[dim], gates[dim]);
  }

  XE_FN Out<T> output(int token, int member) const {
    return k.out + token * k.out_stride + (head * k.ratio + member) * k.value_size;
  }

  // Stores the RMSNorm of `from`, times factor_of(dim), as the output of a value head. `from` may
  // be that output itself. A whole sub-group calls it.
  template <class Pointer, class Factor>
  XE_FN void store_normed(int token, int member, Pointer from, Factor factor_of) const {
    const Out<T> to = output(token, member);
    f32 x[kLaneDims], squares = 0.f;
    XE_UNROLL for (int i = 0; i < kLaneDims; ++i) {
      const u32 dim = min(lane_dim(i), k.value_size - 1);
      const f32 value = to_float(from[dim]);
      squares += lane_dim(i) < k.value_size ? value * value : 0.f;
      x[i] = value * factor_of(dim);
    }
    const f32 factor = xe::rsqrt(subgroup_sum(squares) * fast_reciprocal(k.value_size) + k.epsilon);
    XE_UNROLL for (int i = 0; i < kLaneDims; ++i) {
      if (lane_dim(i) < k.value_size) to[lane_dim(i)] = from_float<T>(x[i] * factor);
    }
  }
};

// Slides the window over the next input, and returns the SiLU of the convolution.
XE_FN f32 convolve(f32 (&window)[kConvWidth - 1], const f32 (&weight)[kConvWidth], f32 x) {
  f32 sum = weight[kConvWidth - 1] * x;
  XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
    sum += weight[i] * window[i];
    window[i] = i < kConvWidth - 2 ? window[i + 1] : x;
  }
  return sum * fine_sigmoid(sum);
}

// The causal convolution of one channel of a sequence, token by token. The conv state is the last
// three inputs.
template <class Kernel>
struct Convolution {
  using T = typename Kernel::T;
  const Kernel& k;
  In<T> inputs;
  int conv, channels;
  f32 weight[kConvWidth], window[kConvWidth - 1];

  XE_FN Convolution(const KeyHead<Kernel>& of, const Sequence& sequence, Channel channel)
      : k(of.k),
        inputs(k.projected + sequence.first_token * k.projected_stride + channel.projected),
        conv(channel.conv),
        channels(of.channels()) {
    XE_UNROLL for (int i = 0; i < kConvWidth; ++i) {
      weight[i] = to_float(k.conv_weight[i * channels + conv]);
    }
  }

  XE_FN f32 input(int t) const { return to_float(inputs[t * k.projected_stride]); }
  XE_FN Out<T> state(int page) const { return k.conv_states + page * k.window_page_stride + conv; }

  // Loads the three inputs before token t, from the conv state in page `source` where they precede
  // this step.
  XE_FN void seek(int t, int source) {
    XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
      const int at = t + i - (kConvWidth - 1);
      window[i] = at >= 0      ? input(at)
                  : source < 0 ? 0.f
                               : to_float(state(source)[(t + i) * channels]);
    }
  }

  XE_FN f32 push(f32 x) { return convolve(window, weight, x); }

  XE_FN void store(int page) const {
    XE_UNROLL for (int i = 0; i < kConvWidth - 1; ++i) {
      state(page)[i * channels] = from_float<T>(window[i]);
    }
  }
};

}  // namespace arc
