// Backward's second pass: z again, from it dz as BatchNorm's backward forms it, and the input's gradient dz
// W.
//
// A warp keeps one group of the input in registers, and the sums for it. Each stage of the ring brings it one
// slice of its own rows: first the input's, then the gradient's. The packed weights stay in shared memory if
// they fit, and then no warp waits for the block. Otherwise they come with the stages.
#pragma once

#include "fusions/conv1x1/input_norm.cuh"
#include "fusions/conv1x1/weight_stream.cuh"

namespace fusedbn::conv1x1 {

// A thread's dz from its g, which is its chunk of both its rows.
template <class T>
FUSEDBN_INLINE Factor dz_of(Sums16x32& z, Factor incoming, const char* table, const Lane& lane,
                            const Backward& layer, bool filters) {
  Values<T> g[2] = {Values<T>(step_of(incoming, 0)), Values<T>(step_of(incoming, 1))};
  const auto constants = [&](int which) { return read_constants(table, which, lane); };
  const auto for_elements = [&](const auto& visit) {
    FUSEDBN_UNROLL
    for (int i = 0; i < 16; ++i) visit(z.fragments[i / 4][i % 4], g[i / 8][i % 8], i / 4 * 2 + i % 2);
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
  FUSEDBN_UNROLL
  for (int i = 0; i < 8; ++i) incoming.steps[i / 4][i % 4] = g[i / 4].rounded().words[i % 4];
  return incoming;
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
    const Factor dz = dz_of<T>(z[0], incoming, packed + packed_weight_bytes(Depth), lane, layer, filters);
    begin_batch(sums);
    start_over_rows<T, true>(sums, dz, packed, kWeightSliceBytes);
    end_batch();
    wait_for_products(sums);
  }

  FUSEDBN_INLINE void store(const DenseRows& to, const Lane& lane, int first_row) const {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < kInputSlices; ++slice) {
      const auto chunk = [&](int half) { return exchanged(row_of<T>(sums[slice], half).rounded(), lane); };
      store_group(to, lane, first_row, slice, {chunk(0), chunk(1)});
    }
  }
};

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kInputGradient, Depth), 1)
    input_gradient_kernel(const __grid_constant__ BackwardWork work) {
  const Shape& shape = work.product.shape;
  const int input_slices =
      Depth > kSliceChannels ? Depth / kSliceChannels : (shape.inputs + 31) >> 5;  // see take_input()
  const Tiling& tiling = work.input_gradient;
  const Backward& layer = work.layer;
  const int slices = shape.slices(), own_row = warp_index() * kGroupRows;

  // The input's slices count from the negative end, up to the gradient's at zero.
  auto fill = [&, tile = block_index(), slice = -input_slices](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    const Lane lane = fresh_lane();
    const int first_row = first_row_of<true>(tiling, tile) + own_row;
    char* const group = stage + own_row * kSliceRowBytes;
    if (slice < 0) {
      with_input_rows(work.product, [&](const auto& rows) {
        start_group<1>(group, 0, lane, rows, first_row, slice + input_slices);
      });
    } else {
      start_group<1>(group, 0, lane, DenseRows(work.gradient, shape.outputs, shape.rows), first_row, slice);
      if (tiling.streams_weights)
        WeightStream<Depth>::start(stage + tiling.side_offset,
                                   work.packed + int64_t(slice) * packed_bytes(Depth), tiling);
    }
    if (++slice == slices) slice = -input_slices, tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  char* const kept = shared_memory() + tiling.ring_bytes;
  tiling.streams_weights ? WeightStream<Depth>::open(tiling)
                         : start_bytes(kept, work.packed, slices * packed_bytes(Depth), tiling);
  Ring ring = {tiling};
  ring.start(fill, [&] {
    if (shape.normalizes) fill_input_table<Depth>(work.product, tiling);
  });
  if (!tiling.streams_weights) {
    wait_until_pending(tiling.stages - 2);
    publish_to_warp_groups();
    block_barrier();
  }

  for (int tile = block_index(); tile < tiling.tiles; tile += tiling.stripes) {
    GroupGradient<T, Depth> gradient = {};
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < input_slices; ++slice) {
      char* const group = ring.wait() + own_row * kSliceRowBytes;
      if (tiling.streams_weights && slice == 0) block_barrier();  // the stage before this one has weights
      if (shape.normalizes)
        normalize_group<T, 1>(group, tiling, work.product.input_activation, slice, kGroupRows);
      warp_barrier();
      gradient.take_input(fresh_lane(), group, slice);
      ring.refill(fill);
    }
    warp_barrier();  // from here on a thread reads only what it copied itself
    FUSEDBN_NO_UNROLL
    for (int slice = 0; slice < slices; ++slice) {
      char* const stage = ring.wait();
      if (tiling.streams_weights) {
        WeightStream<Depth>::wait(stage + tiling.side_offset);
        block_barrier();
      }
      const char* const packed =
          tiling.streams_weights ? stage + tiling.side_offset : kept + slice * packed_bytes(Depth);
      gradient.add_slice(fresh_lane(), stage + own_row * kSliceRowBytes, packed, layer, work.filters_again,
                         [&] { ring.refill(fill); });
    }
    gradient.store({layer.dx, shape.inputs, shape.rows}, fresh_lane(),
                   first_row_of<true>(tiling, tile) + own_row);
  }
}

}  // namespace fusedbn::conv1x1
