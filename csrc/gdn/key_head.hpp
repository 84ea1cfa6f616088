// The operations around the delta rule: the L2 norms of queries and keys, the gates, and the gated
// RMSNorm of the output. They work on one key head and the `ratio` value heads that share it.
// `member` numbers those value heads from 0.
#pragma once

#include "gdn/convolution.hpp"

namespace arc {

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
    const f32 step = softplus(to_float(inputs.of_decay) + inputs.bias);
    return {-inputs.rate * step, k.beta_scale * fine_sigmoid(to_float(inputs.of_beta))};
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

}  // namespace arc
