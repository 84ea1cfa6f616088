// The causal conv1d and its SiLU, in a chunk of a prefill and in a short step. The conv state is
// the last three inputs.
#pragma once

#include "gdn/journal.hpp"

namespace arc {

inline constexpr int kConvWidth = 4;
inline constexpr int kWindow = kConvWidth - 1;
inline constexpr f32 kNoBias = -0.f;  // the compiler drops an addition of this zero

// One channel of the convolution: its index in a token's projection, and its index in the conv
// weight and the conv state.
struct Channel {
  int projected, conv;
};

// Slides the window over the next input, and returns the SiLU of the convolution.
XE_FN f32 convolve(f32 (&window)[kWindow], const f32 (&weight)[kConvWidth], f32 bias, f32 x) {
  f32 sum = weight[kWindow] * x + bias;
  XE_UNROLL for (int i = 0; i < kWindow; ++i) {
    sum += weight[i] * window[i];
    window[i] = i < kWindow - 1 ? window[i + 1] : x;
  }
  return sum * fine_sigmoid(sum);
}

// Convolves one of `channels` for the chunk that begins at token `start`. Tokens past the end give
// zero. Only the first chunk reads the conv state, so that chunk also writes the new one, without a
// race.
template <class Kernel>
XE_FN void convolve_chunk(f32 (&result)[kChunk], const Kernel& k, const Sequence& sequence,
                          int start, Channel channel, int channels, f32 bias = kNoBias) {
  using T = typename Kernel::T;
  const In<T> inputs = k.projected + sequence.first_token * k.projected_stride + channel.projected;
  const auto input = [&](int t) { return to_float(inputs[t * k.projected_stride]); };
  const auto state = [&](int page) {
    return k.conv_states + page * k.window_page_stride + channel.conv;
  };
  f32 weight[kConvWidth], window[kWindow];
  XE_UNROLL for (int i = 0; i < kConvWidth; ++i) {
    weight[i] = to_float(k.conv_weight[i * channels + channel.conv]);
  }
  // Loads the three inputs before token t, from the conv state where they precede this step.
  const auto seek = [&](int t) {
    XE_UNROLL for (int i = 0; i < kWindow; ++i) {
      const int at = t + i - kWindow;
      window[i] = at >= 0               ? input(at)
                  : sequence.source < 0 ? 0.f
                                        : to_float(state(sequence.source)[(t + i) * channels]);
    }
  };
  seek(start);
  XE_UNROLL for (int t = 0; t < kChunk; ++t) result[t] = input(min(start + t, sequence.length - 1));
  XE_UNROLL for (int t = 0; t < kChunk; ++t) {
    const f32 value = convolve(window, weight, bias, result[t]);
    result[t] = start + t < sequence.length ? value : 0.f;
  }
  if (start > 0 || sequence.pages[0] <= 0) return;
  seek(sequence.length);
  XE_UNROLL for (int i = 0; i < kWindow; ++i) {
    state(sequence.pages[0])[i * channels] = from_float<T>(window[i]);
  }
}

// Stores a value channel's chunk as the scan reads it: its kChunk tokens side by side.
template <class T>
XE_FN void store_chunk(Out<T> to, const f32 (&result)[kChunk]) {
  XE_UNROLL for (int half = 0; half < kChunk; half += 8) {
    f32 eight[8];
    XE_UNROLL for (int t = 0; t < 8; ++t) eight[t] = result[half + t];
    store_floats(to + half, eight);
  }
}

// What one channel of a short step needs from memory. Nothing that loads it uses the values, so all
// the loads are in flight together.
template <class T, int kTokens>
struct ChannelInputs {
  T weight[kConvWidth], window[kWindow], token[kTokens];

  template <class Kernel>
  XE_FN void load_tokens(const Kernel& k, const Sequence& sequence, int projected) {
    const In<T> from = k.projected + sequence.first_token * k.projected_stride + projected;
    // Tokens are loaded four at a time, since Intel's compiler waits for each conditional load.
    XE_UNROLL for (int t = 0; t < kTokens; ++t) {
      if (t && t % 4 == 0 && t >= sequence.length) break;
      token[t] = from[(t ? min(t, sequence.length - 1) : 0) * k.projected_stride];
    }
  }

  template <class Kernel>
  XE_FN void load_window(const Kernel& k, const ShortSequence& sequence, int conv, int channels) {
    XE_UNROLL for (int j = 0; j < kConvWidth; ++j) {
      weight[j] = k.conv_weight[u32(j * channels + conv)];
    }
    if (sequence.source < 0) return;
    const In<T> page =
        k.conv_states + sequence.source * k.window_page_stride + u32(sequence.redone * channels);
    XE_UNROLL for (int j = 0; j < kWindow; ++j) window[j] = page[u32(j * channels + conv)];
  }
};

// The convolution of a work-group's kItems channels in a short step, whose inputs it keeps in SLM.
template <class T, int kTokens, int kItems>
struct ConvHistory {
  T rows[kWindow + kTokens][kItems];  // the conv state, and then the tokens' inputs

  // Calls store(t, result) for each token of item i.
  template <class Store>
  static XE_FN void convolve(Local<ConvHistory> history, u32 i,
                             const ChannelInputs<T, kTokens>& inputs, f32 bias, int length,
                             Store store) {
    f32 weight[kConvWidth], window[kWindow];
    XE_UNROLL for (int j = 0; j < kConvWidth; ++j) weight[j] = to_float(inputs.weight[j]);
    XE_UNROLL for (int j = 0; j < kWindow; ++j) {
      window[j] = to_float(history->rows[j][i] = inputs.window[j]);
    }
    XE_UNROLL for (int t = 0; t < kTokens; ++t) {
      if (t && t >= length) break;
      history->rows[kWindow + t][i] = inputs.token[t];
    }
    // This loop stays rolled, so that a token is rounded alike at every place in a step.
    _Pragma("unroll 1") for (int t = 0; t < length; ++t) {
      store(t, arc::convolve(window, weight, bias, to_float(history->rows[kWindow + t][i])));
    }
  }

  // Stores the conv states that the sequence keeps, for the items from `first` on. conv_of(i) is an
  // item's index among the `channels`, or negative if it has none.
  template <class Kernel, class ConvOf>
  static XE_FN void keep(Local<ConvHistory> history, const Kernel& k, const ShortSequence& sequence,
                         u32 first, int channels, ConvOf conv_of) {
    constexpr int kReach = kTokens > 1;  // one token stores only in its own column
    _Pragma("unroll 1") for (int offset = -kReach; offset <= kReach; ++offset) {
      const int t = sequence.token_of(offset), page = t < 0 ? 0 : sequence.pages[offset];
      if (page <= 0) continue;
      const Out<T> to = k.conv_states + page * k.window_page_stride;
      const int count = kWindow + (offset > 0 ? sequence.length - 1 : 0);
      for (u32 i = first + thread_id(); i < kItems; i += thread_count()) {
        const int conv = conv_of(i);
        for (int j = 0; j < count && conv >= 0; ++j) {
          to[u32(j * channels + conv)] = history->rows[t + 1 + j][i];
        }
      }
    }
  }
};

}  // namespace arc
