// Backward's second pass: z again, from it dz as BatchNorm's backward forms it, and the input's gradient dz
// W.
//
// A warp keeps its rows of the input in registers, and the sums for them. The ring brings each tile's input
// first, and then the output's slices, each with its packed weights and constants.
#pragma once

#include "pointwise/product.cuh"

namespace fusedbn::pointwise {

struct alignas(8) HalfChunk {
  uint32_t words[2];
};

template <class T, int Depth>
struct WarpGradient {
  static constexpr int kGroups = groups_per_warp(Depth), kInputSlices = Depth / kSliceChannels;
  static constexpr int kWeightSliceBytes = kSliceChannels * kSliceRowBytes;

  Factor inputs[kGroups][kInputSlices];
  Sums16x32 sums[kGroups][kInputSlices];

  FUSEDBN_INLINE void take_inputs(const Lane& lane, const char* groups, int which) {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < kInputSlices; ++slice) {
      if (slice != which) continue;  // registers have no index
      FUSEDBN_UNROLL
      for (int group = 0; group < kGroups; ++group)
        inputs[group][slice] = Factor(lane, groups + group * kGroupBytes);
    }
  }

  // One step is half a slice: two fragments, or four of each thread's eight channels.
  FUSEDBN_INLINE void project_step(float (&z)[kGroups][2][4], const Lane& lane, char* packed,
                                   int step) const {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < kInputSlices; ++slice) {
      char* const rows = packed + slice * kWeightSliceBytes + step * kGroupBytes;
      const Chunk weights[2] = {lane.in(rows, 0), lane.in(rows, 1)};
      FUSEDBN_UNROLL
      for (int i = 0; i < 4 * kGroups; ++i) {
        const int fragment = i % 2, group = i / 2 % kGroups, half = i / 2 / kGroups;
        multiply_add<T>(z[group][fragment], inputs[group][slice].steps[half],
                        weights[fragment].words[2 * half], weights[fragment].words[2 * half + 1]);
      }
    }
  }

  FUSEDBN_INLINE void add_step(const Lane& lane, char* groups, char* packed, int step, const Backward& layer,
                               bool gates) {
    float z[kGroups][2][4] = {}, g[kGroups][2][4];
    project_step(z, lane, packed, step);
    const auto constants = [&](Constant which) {
      return Constants<4>::read(packed + packed_weight_bytes(Depth), which,
                                lane.chunk * kChunkChannels + 4 * step);
    };
    // Calls `visit(z, g, channel)` for each of this thread's elements.
    const auto for_elements = [&](const auto& visit) {
      FUSEDBN_UNROLL
      for (int i = 0; i < 8 * kGroups; ++i)
        visit(z[i / 8][i / 4 % 2][i % 4], g[i / 8][i / 4 % 2][i % 4], i / 4 % 2 * 2 + i % 2);
    };
    FUSEDBN_UNROLL
    for (int i = 0; i < 2 * kGroups; ++i) {
      const HalfChunk half =
          reinterpret_cast<HalfChunk*>(&lane.in(groups + i / 2 * kGroupBytes, i % 2))[step];
      Values<T> values(Chunk{{half.words[0], half.words[1]}});
      FUSEDBN_UNROLL
      for (int channel = 0; channel < 4; ++channel)
        g[i / 2][channel / 2][i % 2 * 2 + channel % 2] = values[channel];
    }
    const auto center = constants(kCenter), scale = constants(kGain);
    for_elements([&](float& z, float&, int channel) { z -= center[channel]; });
    if (gates) {
      const auto shift = constants(kShifted);
      with_kind<kRelu>(layer.activation.kind, [&](auto kind) {
        for_elements([&](float& z, float& g, int channel) {
          g = gate<T, decltype(kind)::value>(g, fma(scale[channel], z, shift[channel]), layer.activation);
        });
      });
    }
    if (layer.training) {
      const auto slope = constants(kSlope), offset = constants(kOffset);
      for_elements([&](float& z, float& g, int channel) {
        g = fma(scale[channel], g, fma(slope[channel], z, offset[channel]));
      });
    } else {
      for_elements([&](float&, float& g, int channel) { g *= scale[channel]; });
    }

    uint32_t dz[kGroups][4];
    FUSEDBN_UNROLL
    for (int i = 0; i < 4 * kGroups; ++i) {
      const float (&fragment)[4] = g[i / 4][i / 2 % 2];
      dz[i / 4][i % 4] = round_pair(T{}, fragment[i % 2 * 2], fragment[i % 2 * 2 + 1]);
    }
    FUSEDBN_UNROLL
    for (int pair = 0; pair < 2 * kInputSlices; ++pair) {
      uint32_t weights[4];
      load_matrices<true>(weights, packed + pair / 2 * kWeightSliceBytes + step * kGroupBytes +
                                       offset_of(lane.index % 16, pair % 2 * 2 + lane.index / 16));
      FUSEDBN_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        auto& fragments = sums[group][pair / 2].fragments;
        multiply_add<T>(fragments[pair % 2 * 2], dz[group], weights[0], weights[1]);
        multiply_add<T>(fragments[pair % 2 * 2 + 1], dz[group], weights[2], weights[3]);
      }
    }
  }
};

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kInputGradient, Depth), 1)
    input_gradient_kernel(const __grid_constant__ BackwardWork work) {
  using Warp = WarpGradient<T, Depth>;
  const Shape& shape = work.product.shape;
  const Tiling& tiling = work.input_gradient;
  const Backward& layer = work.layer;
  const int slices = shape.slices(), own_row = warp_index() * Warp::kGroups * kGroupRows;
  const Share own_rows = {own_row, 8, own_row + Warp::kGroups * kGroupRows};

  // The input's slices count from the negative end, up to the output's at zero.
  int next_tile = block_index(), next_slice = -Warp::kInputSlices;
  auto fill = [&](char* stage) {
    if (next_tile >= tiling.tiles) return;
    const int first_row = first_row_of<true>(tiling, next_tile);
    const int left = (next_slice < 0 ? 0 : slices) - next_slice,
              count = left < tiling.slices ? left : tiling.slices;
    if (next_slice < 0) {
      start_input_tile(stage, tiling.rows, own_rows, work.product, first_row, next_slice + Warp::kInputSlices,
                       count);
      next_slice += count;
      return;
    }
    const DenseRows g(layer.dresidual ? layer.dresidual : layer.dy, shape.outputs, shape.rows);
    start_tile(stage, tiling.rows, own_rows, g, first_row, next_slice, count);
    const char* const packed = work.packed + int64_t(next_slice) * packed_bytes(Depth);
    FUSEDBN_NO_UNROLL
    for (int at = recomputed(thread_index()) * kChunkBytes; at < count * packed_bytes(Depth);
         at += tiling.threads * kChunkBytes) {
      start_copy_or_zeros(stage + tiling.side_offset + at, packed + at, true);
    }
    next_slice += count;
    if (next_slice == slices) next_slice = -Warp::kInputSlices, next_tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  Ring ring = {tiling};
  ring.start(fill);

  const bool gates = shape.replays && !layer.dresidual;
  for (int tile = block_index(); tile < tiling.tiles; tile += tiling.stripes) {
    Warp warp = {};
    char* stage = nullptr;
    FUSEDBN_NO_UNROLL
    for (int slice = -Warp::kInputSlices, in_stage = tiling.slices; slice < slices; ++slice, ++in_stage) {
      if (in_stage == tiling.slices || slice == 0) {
        stage = ring.wait();
        ring.advance(fill);
        in_stage = 0;
      }
      const Lane lane = fresh_lane();
      char* const groups = stage + in_stage * slice_bytes(tiling.rows) + own_row * kSliceRowBytes;
      if (slice < 0) {
        warp.take_inputs(lane, groups, slice + Warp::kInputSlices);
        continue;
      }
      char* const packed = stage + tiling.side_offset + in_stage * packed_bytes(Depth);
      FUSEDBN_NO_UNROLL
      for (int step = 0; step < 2; ++step) warp.add_step(lane, groups, packed, step, layer, gates);
    }
    const Lane lane = fresh_lane();
    FUSEDBN_UNROLL
    for (int i = 0; i < Warp::kGroups * Warp::kInputSlices; ++i) {
      const int group = i / Warp::kInputSlices, slice = i % Warp::kInputSlices;
      const Sums16x32& sums = warp.sums[group][slice];
      store_group({layer.dx, shape.inputs, shape.rows}, lane,
                  first_row_of<true>(tiling, tile) + own_row + group * kGroupRows, slice,
                  {sums.chunk<T>(0).rounded(), sums.chunk<T>(1).rounded()});
    }
  }
}

}  // namespace fusedbn::pointwise
