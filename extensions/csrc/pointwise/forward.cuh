// Forward computes z twice: once for its moments, and once for the output.
#pragma once

#include "kernels/channel.cuh"
#include "kernels/reduce.cuh"
#include "pointwise/product.cuh"

namespace fusedbn::pointwise {

// A warp keeps one slice of the weight in registers, and takes every `row_warps`th group of each tile.
struct ForwardPlace : BlockPlace {
  int row_warp, own_slice, slice;

  FUSEDBN_INLINE explicit ForwardPlace(const Tiling& tiling)
      : BlockPlace(tiling),
        row_warp(warp / tiling.slices),
        own_slice(warp % tiling.slices),
        slice(across * tiling.slices + own_slice) {}
};

// A thread's sums about the first values that it sees, so that a large mean costs no digits.
struct ThreadMoments {
  float pivot[kChunkChannels] = {}, sum[kChunkChannels] = {}, squares[kChunkChannels] = {};
  int count = 0;

  template <class T>
  FUSEDBN_INLINE void start_at(Values<T> z) {
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) pivot[i] = z[i];
  }
  template <class T>
  FUSEDBN_INLINE void add(Values<T> z) {
    FUSEDBN_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) {
      const float deviation = z[i] - pivot[i];
      sum[i] += deviation;
      squares[i] = fma(deviation, deviation, squares[i]);
    }
    ++count;
  }
  FUSEDBN_INLINE Sums<double> about_zero(int i) const {
    const double center = pivot[i], total = sum[i] + count * center;
    return {total, squares[i] + center * (sum[i] + total)};
  }
};

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kMoments, Depth), 1)
    moments_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling,
                   Sums<double>* const partials) {
  const ForwardPlace place(tiling);
  const Lane lane;
  const int rows = product.shape.rows;
  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    start_input_tile<Depth>(stage, tiling, place.warp, product, first_row_of<false>(tiling, tile));
    tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  let_next_kernel_start();
  Ring ring = {tiling};
  ring.start(fill);
  HeldWeights<T, Depth> weights;
  weights.load(product, lane, place.slice);

  ThreadMoments moments;
  bool started = false;
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    char* const stage = ring.wait();
    ring.advance(fill);
    const int rows_left = rows - first_row_of<false>(tiling, tile);
    FUSEDBN_NO_UNROLL
    for (int row = place.row_warp * kGroupRows; row < tiling.rows; row += tiling.row_warps * kGroupRows) {
      const Sums16x32 z = project_group<T, Depth>(lane, stage + row * kSliceRowBytes, tiling.rows, weights);
      if (!started) moments.start_at(z.chunk<T>(0));
      started = true;
      if (row + lane.row < rows_left) moments.add(z.chunk<T>(0));
      if (row + lane.row + 8 < rows_left) moments.add(z.chunk<T>(1));
    }
  }

  // Each exchange halves the channels that a thread holds, until it has one, summed over the warp's rows.
  Sums<double> totals[kChunkChannels];
  FUSEDBN_UNROLL
  for (int i = 0; i < kChunkChannels; ++i) totals[i] = moments.about_zero(i);
  FUSEDBN_UNROLL
  for (int held = kChunkChannels / 2; held > 0; held /= 2) {
    FUSEDBN_UNROLL
    for (int i = 0; i < held; ++i) {
      const Sums<double> low = totals[i], high = totals[i + held];
      const Sums<double> kept = lane.row & held ? high : low, given = lane.row & held ? low : high;
      totals[i] =
          kept + Sums<double>{shuffle_xor(given.first, 4 * held), shuffle_xor(given.second, 4 * held)};
    }
  }
  const int64_t channel = place.slice * kSliceChannels + lane.chunk * kChunkChannels + lane.row;
  if (channel < product.shape.outputs) {
    partials[(channel * tiling.stripes + place.stripe) * tiling.row_warps + place.row_warp] = totals[0];
  }
}

constexpr int kFinishThreads = 128;

// A warp finishes one channel, as the layer does: it saves the statistics and moves the running ones.
// The depth only gives each compiled unit a kernel of its own.
template <class T, int Depth>
__global__ void __launch_bounds__(kFinishThreads, 1)
    finish_moments_kernel(const __grid_constant__ Forward layer, const __grid_constant__ Plan plan,
                          const Sums<double>* const partials, const int count) {
  const int index = block_index() * (kFinishThreads / 32) + thread_index() / 32, member = thread_index() % 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= plan.channels) return;
  const auto loading = Channel<T, Forward>::Loading::start(layer, plan, index);
  const Sums<double> total =
      sum_over_group(sum_share(partials + int64_t(index) * count, count, member, 32), 32);
  if (member > 0) return;
  Channel<T, Forward> channel = loading.get(layer, plan);
  channel.pivot = 0;
  channel.finish(layer, plan, index, true, total);
}

template <class T>
FUSEDBN_INLINE Coefficients<float> output_coefficients(const Forward& layer, const Plan& plan, int channel,
                                                       bool owner) {
  if (channel >= plan.channels) return {};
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
                  const __grid_constant__ Forward layer) {
  const ForwardPlace place(tiling);
  const Lane lane;
  const int rows = product.shape.rows, outputs = product.shape.outputs;
  const int slices = product.shape.slices(),
            residual_offset = tiling.side_offset + place.own_slice * slice_bytes(tiling.rows);
  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    const int first_row = first_row_of<true>(tiling, tile);
    start_input_tile<Depth>(stage, tiling, place.warp, product, first_row);
    if (layer.residual) {
      start_tile(stage + residual_offset, tiling.rows,
                 {8 * place.row_warp, 8 * tiling.row_warps, tiling.rows},
                 DenseRows(layer.residual, outputs, rows), first_row, place.slice, Slices<1>());
    }
    tile += tiling.stripes;
  };
  // In training, the kernel before this one writes only statistics, and has waited for everything earlier.
  if (!layer.training) wait_for_previous_kernel();
  Ring ring = {tiling};
  ring.start(fill);
  HeldWeights<T, Depth> weights;
  weights.load(product, lane, place.slice);
  wait_for_previous_kernel();
  char* const table =
      shared_memory() + tiling.constants_offset + place.own_slice * kForwardConstants * kConstantBytes;
  if (place.row_warp == 0) {
    const int channel = place.slice * kSliceChannels + lane.index;
    const auto coefficients = output_coefficients<T>(layer, product.channels, channel, place.stripe == 0);
    write_constant(table, kCenter, lane.index, coefficients.center);
    write_constant(table, kGain, lane.index, coefficients.scale);
    write_constant(table, kShifted, lane.index, coefficients.shift);
  }
  block_barrier();
  const Normalizer normalizer(table, lane);

  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    char* const stage = ring.wait();
    ring.advance(fill);
    const int first_row = first_row_of<true>(tiling, tile);
    const int end = place.slice >= slices            ? 0
                    : rows - first_row < tiling.rows ? rows - first_row
                                                     : tiling.rows;
    FUSEDBN_NO_UNROLL
    for (int row = place.row_warp * kGroupRows; row < end; row += tiling.row_warps * kGroupRows) {
      char* const group = stage + row * kSliceRowBytes;
      Values<T> y[2];
      normalizer.apply(project_group<T, Depth>(lane, group, tiling.rows, weights), y);
      if (layer.residual) add_group(y, lane, group + residual_offset);
      if (layer.mask) {
        uint32_t open = 0;
        FUSEDBN_UNROLL
        for (int i = 0; i < 2 * kChunkChannels; ++i) {
          if (!(y[i / 8][i % 8] <= 0)) open |= 1u << mask_bit(i / 8, i % 8);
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

}  // namespace fusedbn::pointwise
