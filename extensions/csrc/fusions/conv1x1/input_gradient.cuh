// Backward's second pass: z again, from it dz as BatchNorm's backward forms it, and the input's gradient dz
// W.
//
// A warp keeps one group of the input in registers, and the sums for it. Each stage of the ring brings it one
// slice of its own rows: first the input's, then the gradient's. The packed weights stay in shared memory if
// they fit, and then no warp waits for the block. Otherwise they come with the stages. For the sums of a norm
// before the input, the input's slices come once more at the end.
#pragma once

#include "fusions/conv1x1/input_norm.cuh"

namespace fusedbn::conv1x1 {

// Half of a thread's dz: two fragments, which are four channels of both its rows.
template <class T>
FUSEDBN_INLINE Chunk step_of_dz(Sums16x32& z, Chunk incoming, int step, const char* table, const Lane& lane,
                                const Backward& layer, bool filters) {
  Values<T> g(incoming);
  const auto constants = [&](int which) { return read_constants(table, which, lane); };
  const auto for_elements = [&](const auto& visit) {
    FUSEDBN_UNROLL
    for (int i = 0; i < 8; ++i)
      visit(z.fragments[2 * step + i / 4][i % 4], g[i], 4 * step + i / 4 * 2 + i % 2);
  };
  const Constants scale = constants(kOutputScale);
  if (filters) {  // as forward computed it, so that the activation sees the same argument
    const Constants center = constants(kCenter), shift = constants(kOutputShift);
    for_elements([&](float& z, float&, int channel) { z -= center[channel]; });
    with_kind<kRelu>(layer.activation.kind, [&](auto kind) {
      for_elements([&](float z, float& g, int channel) {
        g = through_activation<T, decltype(kind)::value>(g, fma(scale[channel], z, shift[channel]),
                                                         layer.activation);
      });
    });
  }
  if (layer.training) {
    const Constants slope = constants(kSlope), offset = constants(filters ? kCenteredOffset : kOffset);
    for_elements([&](float z, float& g, int channel) {
      g = fma(scale[channel], g, fma(slope[channel], z, offset[channel]));
    });
  } else {
    for_elements([&](float, float& g, int channel) { g *= scale[channel]; });
  }
  return g.rounded();
}

template <class T, int Depth>
struct GroupGradient {
  static constexpr int kInputSlices = Depth / kSliceChannels, kWeightSliceBytes = slice_bytes(kSliceChannels);

  Factor inputs[kInputSlices];
  Sums16x32 sums[kInputSlices];

  // `which` must not be a constant, even where there is one slice. If a load alone defines a factor, ptxas
  // 12.9 and 13.0 give its registers away after the first product, although the next slice needs them.
  // .ci/wgmma_fault.py looks for that in the machine code.
  FUSEDBN_INLINE void take_input(const Lane& lane, const char* group, int which) {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < kInputSlices; ++slice) {
      if (slice == which) inputs[slice] = Factor(lane, group);  // registers have no index
    }
  }

  // `meanwhile` runs beside the tensor cores.
  template <class Meanwhile>
  FUSEDBN_INLINE void add_slice(const Lane& lane, char* group, const char* packed, const Backward& layer,
                                bool filters, const Meanwhile& meanwhile) {
    Sums16x32 z[1] = {};
    start_times_rows<T>(z, inputs, packed, kWeightSliceBytes);
    meanwhile();
    const Factor incoming(lane.in(group, 0), lane.in(group, 1));
    wait_for_products(z);
    Factor dz;
    FUSEDBN_UNROLL
    for (int step = 0; step < 2; ++step) {  // one after the other, which takes fewer registers
      const Chunk result = step_of_dz<T>(z[0], step_of(incoming, step), step,
                                         packed + packed_weight_bytes(Depth), lane, layer, filters);
      FUSEDBN_UNROLL
      for (int i = 0; i < 4; ++i) dz.steps[step][i] = result.words[i];
    }
    begin_batch(sums);
    start_over_rows<T, true>(sums, dz, packed, kWeightSliceBytes);
    end_batch();
    wait_for_products(sums);
  }

  FUSEDBN_INLINE void store(const DenseRows& to, const Lane& lane, int first_row,
                            Chunk (&stored)[kInputSlices][2]) const {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < kInputSlices; ++slice) {
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half)
        stored[slice][half] = exchanged(row_of<T>(sums[slice], half).rounded(), lane);
      store_group(to, lane, first_row, slice, stored[slice]);
    }
  }
};

// Of the gradient as it is stored, so that a constant one cancels. `rows` of the group exist.
// Registers have no index, so it takes the first two chunks of `stored`, and moves the others up.
template <class T, int Slices>
FUSEDBN_INLINE void add_input_norm_sums(const BackwardWork& work, char* group, int rows, int slice,
                                        Chunk (&stored)[Slices][2]) {
  const Lane lane = fresh_lane();
  float sums[2 * kChunkChannels] = {};
  FUSEDBN_NO_UNROLL
  for (int half = 0; half < 2 && lane.row + 8 * half < rows; ++half, stored[0][0] = stored[0][1]) {
    InputNorm<T>(work.product, work.input_gradient, slice).add_sums(sums, lane.in(group, half), stored[0][0]);
  }
  InputNormSums<Slices * kSliceChannels>::add(work.input_gradient, lane, slice, sums);
  FUSEDBN_UNROLL
  for (int i = 0; i < 2 * Slices - 2; ++i) stored[i / 2][i % 2] = stored[i / 2 + 1][i % 2];
}

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kInputGradient, Depth), 1)
    input_gradient_kernel(const __grid_constant__ BackwardWork work) {
  const Shape& shape = work.product.shape;
  const int input_slices =
      Depth > kSliceChannels ? Depth / kSliceChannels : (shape.inputs + 31) >> 5;  // see take_input()
  const Tiling& tiling = work.input_gradient;
  const Backward& layer = work.layer;
  const int slices = shape.slices(), own_row = warp_index() * kGroupRows;

  const auto start_packed = [&](char* to, int first_slice, int bytes) {
    const char* const from = work.packed + int64_t(first_slice) * packed_bytes(Depth);
    const int step = tiling.threads * kChunkBytes;
    FUSEDBN_NO_UNROLL
    for (int first = recomputed(thread_index()) * kChunkBytes; first < bytes; first += 4 * step) {
      FUSEDBN_UNROLL
      for (int at = first, i = 0; i < 4; ++i, at += step) {
        if (at < bytes) start_copy_or_zeros(to + at, from + at, true);
      }
    }
  };
  // The input's slices count from the negative end, up to the gradient's at zero.
  auto fill = [&, tile = block_index(), slice = -input_slices](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    const Lane lane = fresh_lane();
    const int first_row = first_row_of<true>(tiling, tile) + own_row;
    char* const group = stage + own_row * kSliceRowBytes;
    if (slice < 0 || slice >= slices) {
      with_input_rows(work.product, [&](const auto& rows) {
        start_group<1>(group, 0, lane, rows, first_row, slice < 0 ? slice + input_slices : slice - slices);
      });
    } else {
      start_group<1>(group, 0, lane, DenseRows(work.gradient, shape.outputs, shape.rows), first_row, slice);
      if (tiling.streams_weights) start_packed(stage + tiling.side_offset, slice, packed_bytes(Depth));
    }
    if (++slice == slices + (shape.normalizes ? input_slices : 0))
      slice = -input_slices, tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  char* const kept = shared_memory() + tiling.ring_bytes;
  if (!tiling.streams_weights) start_packed(kept, 0, slices * packed_bytes(Depth));
  Ring ring = {tiling};
  ring.start(fill, [&] {
    if (!shape.normalizes) return;
    fill_input_table<Depth>(work.product, tiling);
    InputNormSums<Depth>::clear(tiling);
  });
  if (!tiling.streams_weights) {
    wait_until_pending(tiling.stages - 2);
    publish_to_warp_groups();
    block_barrier();
  }
  const auto next_stage = [&] {
    char* const stage = ring.wait();
    if (tiling.streams_weights) {
      publish_to_warp_groups();
      block_barrier();
    }
    return stage;
  };

  for (int tile = block_index(); tile < tiling.tiles; tile += tiling.stripes) {
    GroupGradient<T, Depth> gradient = {};
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < input_slices; ++slice) {
      char* const group = next_stage() + own_row * kSliceRowBytes;
      if (shape.normalizes) InputNorm<T>(work.product, tiling, slice).apply(group, kGroupRows);
      warp_barrier();
      gradient.take_input(fresh_lane(), group, slice);
      ring.refill(fill);
    }
    warp_barrier();  // from here on a thread reads only what it copied itself
    const Lane lane = fresh_lane();
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      char* const stage = next_stage();
      const char* const packed =
          tiling.streams_weights ? stage + tiling.side_offset : kept + slice * packed_bytes(Depth);
      gradient.add_slice(lane, stage + own_row * kSliceRowBytes, packed, layer, work.filters_again,
                         [&] { ring.refill(fill); });
    }
    const int first_row = first_row_of<true>(tiling, tile) + own_row;
    Chunk stored[Depth / kSliceChannels][2];
    gradient.store({layer.dx, shape.inputs, shape.rows}, fresh_lane(), first_row, stored);
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < input_slices && shape.normalizes; ++slice) {
      char* const group = next_stage() + own_row * kSliceRowBytes;
      ring.refill(fill);
      add_input_norm_sums<T>(work, group, shape.rows - first_row, slice, stored);
    }
  }
  if (shape.normalizes) InputNormSums<Depth>::store(tiling, work.input_norm_sums, shape.inputs);
}

}  // namespace fusedbn::conv1x1
