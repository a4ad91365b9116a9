// Forward's last pass, and eval's only one: z, and from it the output.
#pragma once

#include "fusions/conv1x1/input_norm.cuh"
#include "kernels/channel.cuh"

namespace fusedbn::conv1x1 {

// A warp keeps one slice of the weight in registers, and takes every `row_warps`th group of each tile.
struct OutputPlace : BlockPlace {
  int row_warp, own_slice, slice;

  FUSEDBN_INLINE explicit OutputPlace(const Tiling& tiling)
      : BlockPlace(tiling),
        row_warp(warp / tiling.slices),
        own_slice(warp % tiling.slices),
        slice(across * tiling.slices + own_slice) {}
};

// z for one group of the input's tile.
template <class T, int Slices>
FUSEDBN_INLINE Sums16x32 project(const Lane& lane, const char* group, int bytes_of_slice,
                                 const Chunk (&weights)[Slices][4]) {
  Sums16x32 z = {};
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Slices; ++slice) {
    const Factor input(lane, group + slice * bytes_of_slice);
    FUSEDBN_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int step = i / 4, fragment = i % 4;
      const uint32_t (&words)[4] = weights[slice][fragment].words;
      multiply_add<T>(z.fragments[fragment], input.steps[step], words[2 * step], words[2 * step + 1]);
    }
  }
  return z;
}

template <class T>
FUSEDBN_INLINE Coefficients<float> output_coefficients(const Forward& layer, const Plan& plan, int channel,
                                                       bool owner) {
  if (!layer.training) {
    const auto loading = Channel<T, Forward>::Loading::start(layer, plan, channel);
    return loading.get(layer, plan).from_running(layer, plan, channel, owner);
  }
  const float* const stats = static_cast<const float*>(layer.stats) + channel;
  return {stats[kMean * plan.channels], stats[kScale * plan.channels], stats[kShift * plan.channels]};
}

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kOutput, Depth), 1)
    output_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling,
                  const __grid_constant__ Forward layer, const bool follows_moments) {
  const OutputPlace place(tiling);
  const Lane lane;
  const int rows = product.shape.rows, outputs = product.shape.outputs;
  const int slices = product.shape.slices(),
            residual_offset = tiling.side_offset + place.own_slice * slice_bytes(tiling.rows);
  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    const int first_row = first_row_of<true>(tiling, tile);
    start_input_tile<Depth>(stage, tiling, place.warp, product, first_row);
    if (layer.residual) {
      const Share own_rows = {place.row_warp * kGroupRows, tiling.row_warps * kGroupRows, tiling.rows};
      start_share<1>(stage + residual_offset, 0, own_rows, DenseRows(layer.residual, outputs, rows),
                     first_row, place.slice);
    }
    tile += tiling.stripes;
  };
  // The kernel that finishes the moments writes only statistics, and has waited for everything earlier.
  if (!follows_moments) wait_for_previous_kernel();
  Ring ring = {tiling};
  Chunk weights[Depth / kSliceChannels][4];
  const auto output_of = [&](int fragment) {
    return place.slice * kSliceChannels + dealt(8 * fragment + lane.row);
  };
  ring.start(fill, [&] { load_weights<T>(weights, product, lane, output_of); });
  wait_for_previous_kernel();
  char* const table =
      shared_memory() + tiling.ring_bytes + place.own_slice * kOutputConstants * kConstantBytes;
  if (product.shape.normalizes) fill_input_table<Depth>(product, tiling);
  if (place.row_warp == 0) {
    const int channel = place.slice * kSliceChannels + lane.index;
    Coefficients<float> coefficients = {};
    if (channel < outputs) {
      coefficients =
          with_residual(output_coefficients<T>(layer, product.channels, channel, place.stripe == 0), layer,
                        outputs, channel);
    }
    write_constant(table, kResidualCenter, lane.index, coefficients.residual_center);
    write_constant(table, kResidualScale, lane.index, coefficients.residual_scale);
    write_constant(table, kCenter, lane.index, coefficients.center);
    write_constant(table, kOutputScale, lane.index, coefficients.scale);
    write_constant(table, kOutputShift, lane.index, coefficients.shift);
  }
  block_barrier();
  const Constants center = read_constants(table, kCenter, lane),
                  scale = read_constants(table, kOutputScale, lane),
                  shift = read_constants(table, kOutputShift, lane);

  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    char* const stage = ring.wait();
    const int first_row = first_row_of<true>(tiling, tile);
    if (product.shape.normalizes)
      normalize_tile<T, Depth>(stage, tiling, place.warp, product,
                               rows_in_tile(tiling, product.shape, first_row));
    block_barrier();
    ring.refill(fill);
    const int end = place.slice < slices ? rows_in_tile(tiling, product.shape, first_row) : 0;
    FUSEDBN_NO_UNROLL
    for (int row = place.row_warp * kGroupRows; row < end; row += tiling.row_warps * kGroupRows) {
      char* const group = stage + row * kSliceRowBytes;
      const Sums16x32 z = project<T>(lane, group, slice_bytes(tiling.rows), weights);
      Values<T> y[2] = {row_of<T>(z, 0), row_of<T>(z, 1)};
      FUSEDBN_UNROLL
      for (int i = 0; i < 2 * kChunkChannels; ++i) {
        y[i / 8][i % 8] = fma(scale[i % 8], y[i / 8][i % 8] - center[i % 8], shift[i % 8]);
      }
      if (layer.residual) {
        Values<T> added[2] = {Values<T>(lane.in(group + residual_offset, 0)),
                              Values<T>(lane.in(group + residual_offset, 1))};
        if (layer.residual_stats) {  // read where they are used, since the weights take the registers
          const Constants from = read_constants(table, kResidualCenter, fresh_lane()),
                          by = read_constants(table, kResidualScale, fresh_lane());
          FUSEDBN_UNROLL
          for (int i = 0; i < 2 * kChunkChannels; ++i)
            added[i / 8][i % 8] = by[i % 8] * (added[i / 8][i % 8] - from[i % 8]);
        }
        FUSEDBN_UNROLL
        for (int i = 0; i < 2 * kChunkChannels; ++i) y[i / 8][i % 8] += added[i / 8][i % 8];
      }
      if (layer.mask) {
        uint32_t open = 0;
        FUSEDBN_UNROLL
        for (int i = 0; i < 2 * kChunkChannels; ++i) {
          if (is_open<T>(y[i / 8][i % 8])) open |= 1u << mask_bit(i / 8, i % 8);
        }
        const int64_t unit = int64_t((first_row + row) / kGroupRows) * slices + place.slice;
        reinterpret_cast<uint16_t*>(layer.mask)[unit * 32 + lane.index] = uint16_t(open);
      }
      with_kind<kIdentity>(layer.activation.kind, [&](auto kind) {
        FUSEDBN_UNROLL
        for (int i = 0; i < 2 * kChunkChannels; ++i) {
          y[i / 8][i % 8] = activate<T, kind.value>(y[i / 8][i % 8], layer.activation);
        }
      });
      store_group({layer.y, outputs, rows}, lane, first_row + row, place.slice,
                  {y[0].rounded(), y[1].rounded()});
    }
  }
}

}  // namespace fusedbn::conv1x1
