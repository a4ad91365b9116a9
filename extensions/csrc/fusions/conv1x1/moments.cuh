// Forward's first pass computes z for its moments alone. A warp takes one band.
#pragma once

#include "fusions/conv1x1/input_norm.cuh"
#include "kernels/channel.cuh"
#include "kernels/reduce.cuh"

namespace fusedbn::conv1x1 {

// A thread's sums for one channel, about the first value that it sees, so that a large mean costs no digits.
struct ThreadMoments {
  float pivot, sum, squares;

  FUSEDBN_INLINE void add(float z) {
    const float deviation = z - pivot;
    sum += deviation;
    squares = fma(deviation, deviation, squares);
  }
  FUSEDBN_INLINE Sums<double> about_zero(int count) const {
    const double center = pivot, total = sum + count * center;
    return {total, squares + center * (sum + total)};
  }
};

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kMoments, Depth), 1)
    moments_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling,
                   Sums<double>* const partials) {
  const BlockPlace place(tiling);
  const Lane lane;
  const int band = band_of(tiling, place.warp);
  const int first_output = (2 * place.across * tiling.slices + band) * kBandChannels;
  const bool works = band < 2 * tiling.slices && first_output < product.shape.outputs;
  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    start_input_tile<Depth>(stage, tiling, place.warp, product, first_row_of<false>(tiling, tile));
    tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  Ring ring = {tiling};
  Factor weights[Depth / kSliceChannels];
  ring.start(fill, [&] {
    if (product.shape.normalizes) fill_input_table<Depth>(product, tiling);
    load_band<T>(weights, product, lane, first_output);
  });
  if (product.shape.normalizes) block_barrier();

  ThreadMoments moments[2] = {};
  int count = 0;
  // `rows` of these sums' 64 columns exist.
  const auto add = [&](const Sums16x32(&z)[2], int rows) {
    if (count == 0) moments[0].pivot = z[0].fragments[0][0], moments[1].pivot = z[0].fragments[0][2];
    const auto add_where = [&](const auto& exists) {
      FUSEDBN_UNROLL
      for (int i = 0; i < 16; ++i) {
        if (!exists(i / 2 * 8 + 2 * lane.chunk + i % 2)) continue;
        moments[0].add(z[i / 8].fragments[i / 2 % 4][i % 2]);
        moments[1].add(z[i / 8].fragments[i / 2 % 4][2 + i % 2]);
        ++count;
      }
    };
    rows >= 2 * kBandRows ? add_where([](int) { return true; })
                          : add_where([&](int row) { return row < rows; });
  };
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    char* const stage = ring.wait();
    const int rows = rows_in_tile(tiling, product.shape, first_row_of<false>(tiling, tile));
    if (product.shape.normalizes) normalize_tile<T, Depth>(stage, tiling, place.warp, product, rows);
    publish_to_warp_groups();
    block_barrier();
    ring.refill(fill);
    FUSEDBN_NO_UNROLL
    for (int row = 0; row < rows; row += 2 * kBandRows) {
      Sums16x32 z[2] = {};
      start_times_rows<T>(z, weights, stage + row * kSliceRowBytes, slice_bytes(tiling.rows));
      wait_for_products(z);
      if (works) add(z, rows - row);
    }
  }
  let_next_kernel_start();

  FUSEDBN_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Sums<double> total = sum_over_group(moments[half].about_zero(count), kSliceChunks);
    const int channel = first_output + lane.row + 8 * half;
    if (works && lane.chunk == 0 && channel < product.shape.outputs) {
      partials[int64_t(channel) * tiling.stripes + place.stripe] = total;
    }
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

}  // namespace fusedbn::conv1x1
