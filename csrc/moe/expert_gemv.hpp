// The MoE experts' projections in decode, where few tokens share an expert and nothing is sorted.
// A record is the block of bytes that holds all the packed weights of one expert.
#pragma once

#include "fused/deferred_norm.hpp"
#include "fused/relu_squared.hpp"
#include "gemm/packed_matrix.hpp"

namespace arc {

// A token has top_k + shared_count slots: one for each of its experts, and then one for each part
// of the shared experts' MLP that is as wide as an expert.
//
// In the gate and up projection, a work-group computes a block of output channels for one slot. It
// can consume a deferred RMSNorm. In the down projection it does so for all of a token's slots, and
// adds them up with the router's weights. It can produce a deferred RMSNorm. Sub-groups split K.
template <class C>
struct ExpertGemv {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;             // gate and up: [tokens * slots, n]; down: [tokens, n]
  In<T> x;                // gate and up: [tokens, k]; down: [tokens * slots, k]; 64-byte aligned
  In<u8> records;         // [experts, record_bytes]
  In<u64> addresses;      // [experts], of their records; or null if they are in `records`
  In<T> bias;             // [experts, halves, n] or null
  In<i32> topk_ids;       // [tokens, top_k]; negative for an expert on another rank
  In<f32> weights;        // [tokens, top_k], the router's; null except in the down projection
  In<u32> shared_packed;  // the shared experts' projection, packed as a linear layer is
  In<Scale> shared_scales;
  In<u8> shared_zeros;  // or null
  In<T> addend;         // down: [tokens, n], the output of shared experts without slots; or null
  In<T> shared_gate;    // down: [tokens], logits whose sigmoid weights the shared experts; or null
  In<f32> squares;      // of the hidden states whose RMSNorm x defers, or null
  In<T> residual;       // see NormProducer for this and the next three
  In<T> norm_weight;
  Out<T> scaled_out;
  Out<f32> squares_out;
  i64 record_bytes;
  i32 words_offset;  // in bytes within a record, like the next two
  i32 scales_offset;
  i32 zeros_offset;  // negative for none
  i32 half_tiles;    // column tiles from an expert's gate to its up projection
  i32 scale_coding;  // of a block format; see block_scales.hpp
  i32 n;
  i32 k;  // a multiple of 32
  i32 top_k;
  i32 shared_count;
  i32 activation;  // see split_k.hpp
  i32 ungated;     // whether this is the up projection of experts that take its squared ReLU
  f32 shared_scale;
  i32 square_count;
  i32 squares_pitch;  // see NormProducer for this and the next two
  f32 weight_scale;
  f32 weight_shift;
  f32 norm_gain;  // of the deferred norm of x, like the next
  f32 epsilon;

  using Matrix = MatrixOf<C>;
  using OutputBlock = SplitKTiles<C>;
  static constexpr int kLocalBytes = OutputBlock::kLocalBytes + 4;
  static constexpr int kStep = 1 + C::kAhead;  // K tiles that a sub-group loads together

  XE_FN Matrix matrix_of(int expert) const {
    const In<u8> record =
        addresses ? reinterpret_cast<In<u8>>(addresses[expert]) : records + expert * record_bytes;
    return {reinterpret_cast<In<u32>>(record + words_offset),
            reinterpret_cast<In<Scale>>(record + scales_offset),
            zeros_offset < 0 ? In<u8>() : record + zeros_offset, scale_coding};
  }

  XE_FN f32 shared_weight(int token) const {
    return shared_gate ? shared_scale * sigmoid(to_float(shared_gate[token])) : shared_scale;
  }

  // Adds this sub-group's K tiles of one slot to `acc`, from `k_tile` on. What `k_tile` then has
  // beyond the end counts in the next slot, so the slots are shared out like one long K.
  XE_FN void add_slot(typename Matrix::Tile (&acc)[1][C::kTiles], const OutputBlock& out_block,
                      int token, int slot, int& k_tile) const {
    const int k_tiles = ceil_div(k, kKTileSize), stride = kStep * out_block.split.count();
    const int part = slot - top_k, pair = token * top_k + slot;
    Matrix matrix{shared_packed, shared_scales, shared_zeros, scale_coding};
    int tile = out_block.weight_tile, pitch = k_tiles, offset = 0;
    f32 factor = 1.f;
    if (part < 0) {
      const int expert = topk_ids[pair];
      if (weights) factor = weights[pair];
      if (expert < 0) {
        while (k_tile < k_tiles) k_tile += stride;
        return;
      }
      matrix = matrix_of(expert);
    } else if (weights) {  // the parts lie side by side along K
      pitch *= shared_count, offset = part * k_tiles, factor = shared_weight(token);
    } else {  // all the parts' gates come before all their up projections
      tile += (part + out_block.split.half() * (shared_count - 1)) * half_tiles;
    }
    const In<T> inputs = x + i64(weights ? token * (top_k + shared_count) + slot : token) * k;
    for (; k_tile < k_tiles; k_tile += stride) {
      typename Matrix::LoadedKTile loaded[kStep];
      XE_UNROLL for (int i = 0; i < kStep; ++i) {
        matrix.load(loaded[i], tile, pitch, offset + (i ? min(k_tile + i, k_tiles - 1) : k_tile));
      }
      XE_UNROLL for (int i = 0; i < kStep; ++i) {
        if (i && k_tile + i >= k_tiles) break;
        matrix.multiply(acc, loaded[i], out_block, inputs, k, k_tile + i, factor);
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const SplitK split(activation);
    const u32 blocks = ceil_div(n, OutputBlock::kOutputs), row = group_id() / blocks;
    const u32 slots = top_k + shared_count, token = weights ? row : row / slots;
    const int first_slot = weights ? 0 : row - token * slots;
    const int end_slot = weights ? slots : first_slot + 1;
    const OutputBlock out_block(split, group_id() - row * blocks, half_tiles, 0, 1);
    const NormProducer<ExpertGemv, OutputBlock::kOutputs> producer{*this};
    const auto early =
        producer.load(row, thread_id() < OutputBlock::kOutputs ? out_block.own_output() : n);

    const auto factor = reinterpret_cast<Local<f32>>(local + OutputBlock::kLocalBytes);
    if (squares) stage_norm_factors<kSubgroupSize>(*this, factor, token, 1);
    typename Matrix::Tile acc[1][C::kTiles] = {};
    const int k_tiles = kStep * ceil_div(k, kStep * kKTileSize);
    for (int slot = first_slot, k_tile = kStep * split.index(); slot < end_slot;
         ++slot, k_tile -= k_tiles) {
      if (k_tile < k_tiles) add_slot(acc, out_block, token, slot, k_tile);
    }

    out_block.reduce(acc, local, n, [&](bool live, int, int output, Local<f32> partials) {
      const auto total = [&](int half) {
        f32 sum = split.total<f32>(partials, OutputBlock::kPartialCount, half);
        if (squares) sum *= *factor;
        _Pragma("unroll 1") for (int slot = first_slot; bias && slot < min(end_slot, top_k);
                                 ++slot) {
          const int pair = token * top_k + slot, expert = topk_ids[pair];
          if (expert < 0) continue;
          sum += (weights ? weights[pair] : 1.f) *
                 to_float(bias[((expert << split.gated) + half) * n + output]);
        }
        return sum;
      };
      f32 value = 0.f;
      if (live) {
        value = split.gated ? gate(total(0), total(1), activation) : total(0);
        if (ungated) value = relu_squared(value);
        if (addend) value += shared_weight(token) * to_float(addend[i64(row) * n + output]);
      }
      const bool is_early = output == out_block.own_output();
      producer.store(live, row, output, value,
                     is_early ? early : producer.load(row, live ? output : n));
    });
  }
};

}  // namespace arc
