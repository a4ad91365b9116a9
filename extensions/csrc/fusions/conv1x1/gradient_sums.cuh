// Backward's first pass. With g the gradient before the activation and a the input, each stripe sums g^T a
// and the columns of g. For the covariance, the same is done with a in place of g. A warp takes one band of
// either.
#pragma once

#include "fusions/conv1x1/bands.cuh"
#include "fusions/conv1x1/pivots.cuh"

namespace fusedbn::conv1x1 {

// One band's products with all of the input's channels, and its plain sums.
template <class T, int Depth>
struct BandSums {
  static constexpr int kSlices = Depth / kSliceChannels;

  Sums16x32 products[kSlices] = {};
  float of_tile[4] = {};  // the plain sums, which then go on in float64

  // Tensor cores truncate as they add, which a long sum would pile up. So they sum only these runs of 32
  // rows.
  template <bool Recomputes, int Runs>
  FUSEDBN_INLINE void add(const Factor (&bands)[Runs], const char* input_rows, int bytes_of_slice,
                          const char* ones, int inputs) {
    // As many slices as there are registers for. Recomputing takes some for the weights.
    constexpr int kAtOnce = Recomputes    ? (kSlices % 2 == 0 && kSlices < 8 ? 2 : 1)
                            : kSlices > 4 ? kSlices / 2
                                          : kSlices;
    FUSEDBN_UNROLL
    for (int first = 0; first < kSlices; first += kAtOnce) {
      // The branch also keeps the compiler from holding the terms of several turns at once.
      if (first > 0 && first * kSliceChannels >= inputs) break;
      Sums16x32 terms[kAtOnce] = {};
      begin_batch(terms, of_tile);
      start_over_rows<T, false>(terms, bands[0], input_rows, bytes_of_slice, first);
      FUSEDBN_UNROLL
      for (int run = 1; run < Runs; ++run)
        start_over_rows<T, true>(terms, bands[run], input_rows + run * slice_bytes(kBandRows), bytes_of_slice,
                                 first);
      FUSEDBN_UNROLL
      for (int step = 0; step < 2 * Runs && first == 0; ++step)
        start_row_sums<T>(of_tile, bands[step / 2].steps[step % 2], ones);
      end_batch();
      wait_for_products(terms, of_tile);
      FUSEDBN_UNROLL
      for (int i = 0; i < 16 * kAtOnce; ++i) {
        products[first + i / 16].fragments[i / 4 % 4][i % 4] += terms[i / 16].fragments[i / 4 % 4][i % 4];
      }
    }
  }

  FUSEDBN_INLINE void end_tile(WarpState& state, const Lane& lane) {
    if (lane.chunk < 2)
      state.plain_sums[8 * lane.chunk + lane.row] += lane.chunk == 0 ? of_tile[0] : of_tile[2];
    of_tile[0] = of_tile[1] = of_tile[2] = of_tile[3] = 0;
  }

  // `to` is the row of the band's first channel.
  FUSEDBN_INLINE void store(const WarpState& state, const Lane& lane, float* to, int inputs) const {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane.row + 8 * half >= state.role.channels_left) continue;
      float* const row = to + (lane.row + 8 * half) * sums_pitch(inputs);
      FUSEDBN_UNROLL
      for (int i = 0; i < Depth / 8; ++i) {
        const float (&sums)[4] = products[i / 4].fragments[i % 4];
        if (8 * i < inputs)
          reinterpret_cast<FloatPair*>(row + 8 * i)[lane.chunk] = {sums[2 * half], sums[2 * half + 1]};
      }
      if (lane.chunk == half) {
        const double plain = state.plain_sums[8 * half + lane.row];
        const float high = float(plain), low = isfinite(high) ? float(plain - high) : 0;
        store_words(row + inputs, {same_bits<uint32_t>(high), same_bits<uint32_t>(low), 0, 0});
        store_words(row + inputs + 4, {0, 0, 0, 0});
      }
    }
  }
};

FUSEDBN_INLINE void start_gradient_tile(char* stage, const BackwardWork& work, int first_row) {
  const Shape& shape = work.product.shape;
  const Tiling& tiling = work.sums;
  const Role role = WarpState::own(tiling).role;
  if (!role.copies(tiling)) return;
  const Share rows = role.own_rows(tiling);
  const auto start = [&](int offset, const void* matrix) {
    start_share<1>(stage + offset, 0, rows, DenseRows(matrix, shape.outputs, shape.rows), first_row,
                   role.slice());
  };
  start(role.offset, work.layer.dy);
  if (shape.two_gradients) start(role.second_offset(tiling), work.layer.second_dy);
  if (shape.side == Side::kResidual) start(role.residual_offset(tiling), work.layer.residual);
  if (const Lane lane = fresh_lane(); shape.side == Side::kMask && lane.row < tiling.rows >> 5) {
    const int group = ((first_row + rows.first) >> 4) + lane.row;
    const uint8_t* const bits =
        work.layer.mask + (int64_t(group) * shape.slices() + role.slice()) * kSliceRowBytes;
    start_copy_or_zeros(stage + role.mask_offset(tiling) + lane.index * kChunkBytes,
                        bits + lane.chunk * kChunkBytes, group < shape.groups());
  }
}

template <class T>
FUSEDBN_INLINE Chunk rounded_sum(const Chunk& first, const Chunk& second) {
  Values<T> sum(first), added(second);
  FUSEDBN_UNROLL
  for (int i = 0; i < kChunkChannels; ++i) sum[i] += added[i];
  return sum.rounded();
}

// Adds the second dy to the rows that this warp copied, and filters them, in place. They are also the
// residual's gradient.
template <class T>
FUSEDBN_INLINE void complete_gradient(char* stage, const BackwardWork& work, int first_row) {
  const Shape& shape = work.product.shape;
  const Role role = WarpState::own(work.sums).role;
  if (!role.copies(work.sums)) return;
  const Lane lane = fresh_lane();
  const Share rows = role.own_rows(work.sums);
  const uint16_t* bits = reinterpret_cast<const uint16_t*>(stage + role.mask_offset(work.sums)) + lane.index;
  warp_barrier();
  FUSEDBN_NO_UNROLL
  for (int row = rows.first; row < rows.end; row += kGroupRows, bits += 32) {
    char* const group = stage + role.offset + row * kSliceRowBytes;
    Chunk g[2] = {lane.in(group, 0), lane.in(group, 1)};
    if (shape.two_gradients) {
      char* const second = stage + role.second_offset(work.sums) + row * kSliceRowBytes;
      FUSEDBN_UNROLL
      for (int half = 0; half < 2; ++half) g[half] = rounded_sum<T>(g[half], lane.in(second, half));
    }
    if (shape.side == Side::kMask) filter_by_mask(g, *bits);
    lane.in(group, 0) = g[0], lane.in(group, 1) = g[1];
    if (work.layer.dresidual)
      store_group({work.layer.dresidual, shape.outputs, shape.rows}, lane, first_row + row, role.slice(), g);
  }
}

template <class T>
FUSEDBN_INLINE void filter_band(Factor& band, Sums16x32& z, const BackwardWork& work, const char* rows,
                                int first_row) {
  const Shape& shape = work.product.shape;
  WarpState::own(work.sums).normalize(z, fresh_lane());
  if (shape.side == Side::kResidual) {
    const Role role = WarpState::own(work.sums).role;
    add_transposed<T>(
        z, transposed_band(rows + role.residual_offset(work.sums) + band_offset(fresh_lane(), role.band)));
  }
  filter_transposed<T>(band, z, work.layer.activation);
  if (shape.side == Side::kResidual && work.layer.dresidual) {
    store_transposed({work.layer.dresidual, shape.outputs, shape.rows}, fresh_lane(), first_row,
                     WarpState::own(work.sums).role.first_channel, band);
  }
}

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kGradientSums, Depth), 1)
    gradient_sums_kernel(const __grid_constant__ BackwardWork work) {
  const Product& product = work.product;
  const Shape& shape = product.shape;
  const Tiling& tiling = work.sums;
  const BlockPlace place(tiling);
  const Role role(tiling, shape, place);
  if (const Lane lane; lane.chunk < 2) WarpState::own(tiling).plain_sums[8 * lane.chunk + lane.row] = 0;
  if (Lane().index == 0) WarpState::own(tiling).role = role;
  warp_barrier();
  const auto own_warp = [] { return recomputed(thread_index()) >> 5; };
  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    start_gradient_tile(stage, work, first_row_of<false>(tiling, tile));
    start_input_tile<Depth>(stage, tiling, own_warp(), product, first_row_of<false>(tiling, tile));
    tile += tiling.stripes;
  };
  wait_for_previous_kernel();

  char* const ones = shared_memory() + tiling.ring_bytes;
  Chunk* const pivots =
      reinterpret_cast<Chunk*>(ones + kOnesBytes + kWarpStateBytes * resident_warps(kGradientSums, Depth));
  Ring ring = {tiling};
  Factor weights[Depth / kSliceChannels] = {};  // to compute z again
  ring.start(fill, [&] {
    if (thread_index() < kOnesBytes / 4)
      reinterpret_cast<uint32_t*>(ones)[thread_index()] = round_pair(T{}, 1, 1);
    if (shape.normalizes) {
      fill_input_table<Depth>(product, tiling);
      block_barrier();
    }
    FUSEDBN_NO_UNROLL
    for (int own = (tiling.threads >> 5) - 1 - role.band; own < Depth / kSliceChannels;
         own += tiling.threads >> 5) {
      choose_pivots<T>(pivots, product, tiling, Lane(), own);
    }
    if (shape.recomputes && role.filters(tiling)) {
      load_band<T>(weights, product, Lane(), role.first_channel);
      WarpState::own(tiling).load_constants(work, Lane());
    }
  });
  block_barrier();
  const bool pivoted = any_pivot<Depth>(pivots, Lane());
  bool* const pivoted_by_warp =
      reinterpret_cast<bool*>(pivots + Depth / kChunkChannels);  // for want of a register
  if (Lane().index == 0) pivoted_by_warp[own_warp()] = pivoted;
  warp_barrier();
  if (work.pivots && block_index() == 0 && thread_index() < shape.inputs / kChunkChannels)
    static_cast<Chunk*>(work.pivots)[thread_index()] = pivots[thread_index()];
  if (pivoted && shape.recomputes && role.filters(tiling)) {
    const Lane lane;
    const FloatPair lacking = project_pivots<T>(weights, pivots, lane);
    FloatPair& center = WarpState::own(tiling).center[lane.row];
    if (lane.chunk == 0) center = {center.first - lacking.first, center.second - lacking.second};
  }

  BandSums<T, Depth> sums;
  const bool filters = role.filters(tiling);
  const int own_offset = recomputed(role.offset + band_offset(Lane(), role.first_channel >> 4));
  const auto add_tiles = [&](auto recomputes) {
    for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
      char* const stage = ring.wait();
      const int first_row = first_row_of<false>(tiling, tile), rows = rows_in_tile(tiling, shape, first_row);
      if (shape.normalizes) normalize_tile<T, Depth>(stage, tiling, own_warp(), product, rows);
      if (pivoted_by_warp[own_warp()]) subtract_pivots<T, Depth>(stage, tiling, own_warp(), rows, pivots);
      if (!recomputes && (shape.side == Side::kMask || shape.two_gradients))
        complete_gradient<T>(stage, work, first_row);
      publish_to_warp_groups();
      block_barrier();
      ring.refill(fill);
      constexpr int kRuns = runs_at_once(Depth, recomputes, std::is_same_v<T, BFloat16>);
      FUSEDBN_NO_UNROLL
      for (int row = 0; row < rows; row += kRuns * kBandRows) {
        const char* const start = stage + row * kSliceRowBytes;
        Factor bands[kRuns];
        FUSEDBN_UNROLL
        for (int run = 0; run < kRuns; ++run)
          bands[run] = transposed_band(start + own_offset + run * slice_bytes(kBandRows));
        if constexpr (recomputes) {
          Sums16x32 z[1] = {};
          start_times_rows<T>(z, weights, start, slice_bytes(tiling.rows));
          wait_for_products(z);
          if (filters) filter_band<T>(bands[0], z[0], work, start, first_row + row);
        }
        sums.template add<recomputes>(bands, start, slice_bytes(tiling.rows), ones, shape.inputs);
      }
      sums.end_tile(WarpState::own(tiling), fresh_lane());
    }
  };
  shape.recomputes ? add_tiles(std::true_type()) : add_tiles(std::false_type());
  let_next_kernel_start();
  const Role own = WarpState::own(tiling).role;
  const int first_output = own.band < 2 * tiling.slices ? 0 : shape.outputs;
  const int64_t row =
      int64_t(BlockPlace(tiling).stripe) * work.sums_rows() + first_output + own.first_channel;
  sums.store(WarpState::own(tiling), fresh_lane(), work.partials + row * sums_pitch(shape.inputs),
             shape.inputs);
}

}  // namespace fusedbn::conv1x1
