// Backward's first pass. With g the gradient before the activation and a the input, each stripe sums g^T a
// and the columns of g. For the covariance, the same is done with a in place of g. A warp takes one band of
// either.
#pragma once

#include <utility>

#include "pointwise/pivots.cuh"

namespace fusedbn::pointwise {

// Where this lane points, in a slice, for transposed_band().
FUSEDBN_INLINE int band_offset(const Lane& lane, int band) {
  return offset_of((lane.index >> 4) * 8 + (lane.index & 7), 2 * (band & 1) + (lane.index >> 3 & 1));
}

// A band of 32 rows of a tile, transposed: the first factor of a product that sums over the rows.
FUSEDBN_INLINE Factor transposed_band(const char* own) {
  Factor factor;
  load_matrices<true>(factor.steps[0], own);
  load_matrices<true>(factor.steps[1], own + kGroupBytes);
  return factor;
}

FUSEDBN_INLINE Chunk step_of(const Factor& factor, int step) {
  const uint32_t (&words)[4] = factor.steps[step];
  return {{words[0], words[1], words[2], words[3]}};
}

// Computes the activation's argument again, for this thread's two channels of a band.
template <class T, int Depth>
struct Replay {
  Factor weights[Depth / kSliceChannels];
  float center[2], scale[2], shift[2];

  FUSEDBN_INLINE void load(const BackwardWork& work, const Lane& lane, int first_output) {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int channel = first_output + lane.row + 8 * half;
      const auto saved = [&](StatsRow row) {
        return *reinterpret_cast<const float*>(
            address_of(work.layer.stats[row], channel < work.product.shape.outputs ? channel : 0));
      };
      center[half] = saved(kMean), scale[half] = saved(kScale), shift[half] = saved(kShift);
    }
    load_band<T>(weights, work.product, lane, first_output);
  }

  FUSEDBN_INLINE void allow_for(const Chunk* pivots, const Lane& lane) {
    float lacking[4] = {};
    project_pivots<T>(lacking, weights, pivots, lane);
    center[0] -= lacking[0], center[1] -= lacking[2];
  }

  // Element i of the sums is element i % 8 of the factor's step i / 8.
  FUSEDBN_INLINE void normalize(Sums16x32& z) const {
    FUSEDBN_UNROLL
    for (int i = 0; i < 16; ++i) {
      float& value = z.fragments[i / 4][i % 4];
      value = fma(scale[i / 2 % 2], value - center[i / 2 % 2], shift[i / 2 % 2]);
    }
  }
};

template <class T>
FUSEDBN_INLINE void add_transposed(Sums16x32& y, const Factor& residual) {
  Values<T> added[2] = {Values<T>(step_of(residual, 0)), Values<T>(step_of(residual, 1))};
  FUSEDBN_UNROLL
  for (int i = 0; i < 16; ++i) y.fragments[i / 4][i % 4] += added[i / 8][i % 8];
}

template <class T>
FUSEDBN_INLINE void gate_transposed(Factor& g, const Sums16x32& y, const Activation& activation) {
  with_kind<kRelu>(activation.kind, [&](auto kind) {
    FUSEDBN_UNROLL
    for (int step = 0; step < 2; ++step) {
      Values<T> values(step_of(g, step));
      FUSEDBN_UNROLL
      for (int i = 0; i < 8; ++i)
        values[i] = gate<T, kind.value>(values[i], y.fragments[2 * step + i / 4][i % 4], activation);
      const Chunk gated = values.rounded();
      FUSEDBN_UNROLL
      for (int i = 0; i < 4; ++i) g.steps[step][i] = gated.words[i];
    }
  });
}

FUSEDBN_INLINE void store_transposed(const DenseRows& to, const Lane& lane, int first_row, int first_output,
                                     const Factor& g) {
  FUSEDBN_UNROLL
  for (int step = 0; step < 2; ++step) {
    Chunk words;
    FUSEDBN_UNROLL
    for (int i = 0; i < 4; ++i) words.words[i] = transpose_matrix(g.steps[step][i]);
    words = exchanged(words, lane);
    const int row = first_row + step * kGroupRows + (lane.chunk >> 1) * 8 + lane.row;
    const int chunk = (first_output >> 3) + (lane.chunk & 1);
    if (row < to.rows && chunk < to.chunks)
      store_words(const_cast<char*>(to.at(row)) + chunk * kChunkBytes, words.words);
  }
}

// One band's products with all of the input's channels, and its plain sums.
template <class T, int Depth>
struct BandSums {
  Sums16x32 products[Depth / kSliceChannels] = {};
  // The tensor cores truncate, and dbias has no other error to hide that. So they sum only one tile.
  float of_tile[4] = {};
  double plain = 0;  // of the upper channel in even lanes, and of the lower in odd ones

  FUSEDBN_INLINE void start_adding(const Factor& band, const char* input_rows, int bytes_of_slice,
                                   const char* ones) {
    begin_batch();
    start_adding_rows<T>(products, band, input_rows, bytes_of_slice);
    start_row_sums<T>(of_tile, band.steps[0], ones);
    start_row_sums<T>(of_tile, band.steps[1], ones);
    end_batch();
  }

  FUSEDBN_INLINE void end_tile(const Lane& lane) {
    wait_for_products(products, of_tile);
    plain += lane.chunk & 1 ? of_tile[2] : of_tile[0];
    of_tile[0] = of_tile[1] = of_tile[2] = of_tile[3] = 0;
  }

  // `to` is the row of the band's first channel, and `channels` how many exist from there on.
  FUSEDBN_INLINE void store(const Lane& lane, float* to, int channels, int inputs) const {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (lane.row + 8 * half >= channels) continue;
      float* const row = to + (lane.row + 8 * half) * sums_pitch(inputs);
      FUSEDBN_UNROLL
      for (int i = 0; i < Depth / 8; ++i) {
        const float (&sums)[4] = products[i / 4].fragments[i % 4];
        if (8 * i < inputs)
          reinterpret_cast<FloatPair*>(row + 8 * i)[lane.chunk] = {sums[2 * half], sums[2 * half + 1]};
      }
      const float high = float(plain), low = isfinite(high) ? float(plain - high) : 0;
      if (lane.chunk == half) {
        store_words(row + inputs, {same_bits<uint32_t>(high), same_bits<uint32_t>(low), 0, 0});
        store_words(row + inputs + 4, {0, 0, 0, 0});
      }
    }
  }
};

// What a warp sums. The block's first bands are the gradient's, two to a slice. The input's follow, and then
// spare warps. It is kept in shared memory, since the sums leave no registers for it.
struct alignas(kChunkBytes) Role {
  int band, first_channel, channels_left;
  int offset;  // of its slice within a stage

  Role() = default;
  FUSEDBN_INLINE Role(const Tiling& tiling, const Shape& shape, const BlockPlace& place)
      : band(band_of(tiling, place.warp)) {
    const int input_band = band - 2 * tiling.slices;
    const bool of_input = input_band >= 0;
    first_channel = kBandChannels * (of_input ? place.across * tiling.input_bands + input_band
                                              : place.across * 2 * tiling.slices + band);
    channels_left =
        input_band >= tiling.input_bands ? 0 : (of_input ? shape.inputs : shape.outputs) - first_channel;
    // A warp with nothing to sum reads the input's first slice.
    offset = of_input && channels_left > 0 ? slice() * slice_bytes(tiling.rows) : 0;
    if (!of_input && slice() < shape.slices())
      offset = tiling.wide_offset + (band >> 1) * slice_bytes(tiling.rows);
  }

  static FUSEDBN_INLINE Role& own(const Tiling& tiling) {
    return reinterpret_cast<Role*>(shared_memory() + tiling.ring_bytes +
                                   kOnesBytes)[recomputed(thread_index()) >> 5];
  }

  FUSEDBN_INLINE int slice() const { return first_channel >> 5; }
  FUSEDBN_INLINE bool gates(const Tiling& tiling) const { return copies(tiling) && channels_left > 0; }
  // A slice's two warps each copy half of its rows, and with a mask gate and store them.
  FUSEDBN_INLINE bool copies(const Tiling& tiling) const { return offset >= tiling.wide_offset; }
  FUSEDBN_INLINE Share own_rows(const Tiling& tiling) const {
    const int half = tiling.rows >> 1;
    return {(band & 1) * half, kGroupRows, (band & 1) * half + half};
  }
  FUSEDBN_INLINE int residual_offset(const Tiling& tiling) const {
    return offset - tiling.wide_offset + tiling.side_offset;
  }
  FUSEDBN_INLINE int mask_offset(const Tiling& tiling) const {
    return tiling.side_offset + band * slice_bytes(tiling.rows >> 5);
  }
};
static_assert(sizeof(Role) == kRoleBytes);

FUSEDBN_INLINE void start_gradient_tile(char* stage, const BackwardWork& work, int first_row) {
  const Shape& shape = work.product.shape;
  const Tiling& tiling = work.sums;
  const Role role = Role::own(tiling);
  if (!role.copies(tiling)) return;
  const Share rows = role.own_rows(tiling);
  const auto start = [&](int offset, const void* matrix) {
    start_share<1>(stage + offset, 0, rows, DenseRows(matrix, shape.outputs, shape.rows), first_row,
                   role.slice());
  };
  start(role.offset, work.layer.dy);
  if (shape.side == Side::kResidual) start(role.residual_offset(tiling), work.layer.residual);
  if (const Lane lane = fresh_lane(); shape.side == Side::kMask && lane.row < tiling.rows >> 5) {
    const int group = ((first_row + rows.first) >> 4) + lane.row;
    const uint8_t* const bits =
        work.layer.mask + (int64_t(group) * shape.slices() + role.slice()) * kSliceRowBytes;
    start_copy_or_zeros(stage + role.mask_offset(tiling) + lane.index * kChunkBytes,
                        bits + lane.chunk * kChunkBytes, group < shape.groups());
  }
}

// Gates the rows that this warp copied, in place. They are also the residual's gradient.
FUSEDBN_INLINE void apply_mask(char* stage, const BackwardWork& work, int first_row) {
  const Shape& shape = work.product.shape;
  const Role role = Role::own(work.sums);
  if (!role.copies(work.sums)) return;
  const Lane lane = fresh_lane();
  const Share rows = role.own_rows(work.sums);
  const uint16_t* bits = reinterpret_cast<const uint16_t*>(stage + role.mask_offset(work.sums)) + lane.index;
  warp_barrier();
  FUSEDBN_NO_UNROLL
  for (int row = rows.first; row < rows.end; row += kGroupRows, bits += 32) {
    char* const group = stage + role.offset + row * kSliceRowBytes;
    Chunk g[2] = {lane.in(group, 0), lane.in(group, 1)};
    gate_by_mask(g, *bits);
    lane.in(group, 0) = g[0], lane.in(group, 1) = g[1];
    if (work.layer.dresidual)
      store_group({work.layer.dresidual, shape.outputs, shape.rows}, lane, first_row + row, role.slice(), g);
  }
}

template <class T, int Depth>
FUSEDBN_INLINE void gate_band(Factor& band, Sums16x32& z, const Replay<T, Depth>& replay,
                              const BackwardWork& work, const char* rows, int first_row) {
  const Shape& shape = work.product.shape;
  replay.normalize(z);
  if (shape.side == Side::kResidual) {
    const Role role = Role::own(work.sums);
    add_transposed<T>(
        z, transposed_band(rows + role.residual_offset(work.sums) + band_offset(fresh_lane(), role.band)));
  }
  gate_transposed<T>(band, z, work.layer.activation);
  if (shape.side == Side::kResidual && work.layer.dresidual) {
    store_transposed({work.layer.dresidual, shape.outputs, shape.rows}, fresh_lane(), first_row,
                     Role::own(work.sums).first_channel, band);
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
  if (Lane().index == 0) Role::own(tiling) = role;
  warp_barrier();
  const auto own_warp = [] { return recomputed(thread_index()) >> 5; };
  const auto fill_with = [&](int tile) {
    return [&, tile](char* stage) {
      if (tile >= tiling.tiles) return;
      start_gradient_tile(stage, work, first_row_of<false>(tiling, tile));
      start_input_tile<Depth>(stage, tiling, own_warp(), product, first_row_of<false>(tiling, tile));
    };
  };
  wait_for_previous_kernel();
  let_next_kernel_start();

  char* const ones = shared_memory() + tiling.ring_bytes;
  Chunk* const pivots =
      reinterpret_cast<Chunk*>(ones + kOnesBytes + kRoleBytes * resident_warps(kGradientSums, Depth));
  Ring<> ring = {tiling};
  Replay<T, Depth> replay = {};
  auto fill_first = [&, tile = place.stripe](char* stage) mutable {
    fill_with(std::exchange(tile, tile + tiling.stripes))(stage);
  };
  ring.start(fill_first, [&] {
    if (thread_index() < kOnesBytes / 4)
      reinterpret_cast<uint32_t*>(ones)[thread_index()] = round_pair(T{}, 1, 1);
    FUSEDBN_NO_UNROLL
    for (int own = (tiling.threads >> 5) - 1 - role.band; own < Depth / kSliceChannels;
         own += tiling.threads >> 5) {
      choose_pivots<T>(pivots, product, Lane(), own);
    }
    if (shape.replays && role.gates(tiling)) replay.load(work, Lane(), role.first_channel);
  });
  block_barrier();
  const bool pivoted = any_pivot<Depth>(pivots, Lane());
  if (pivoted && shape.replays) replay.allow_for(pivots, Lane());

  BandSums<T, Depth> sums;
  const bool gates = role.gates(tiling);
  const int own_offset = recomputed(role.offset + band_offset(Lane(), role.first_channel >> 4));
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    const int first_row = first_row_of<false>(tiling, tile), rows = rows_in_tile(tiling, shape, first_row);
    char* const stage = ring.wait();
    if (pivoted) subtract_pivots<T, Depth>(stage, tiling, own_warp(), rows, pivots);
    if (shape.side == Side::kMask) apply_mask(stage, work, first_row);
    publish_to_warp_groups();
    sums.end_tile(fresh_lane());  // the one before, whose last products ran beside the lines above
    block_barrier();
    FUSEDBN_NO_UNROLL
    for (int row = 0; row < rows; row += kBandRows) {
      const char* const start = stage + row * kSliceRowBytes;
      Factor band;
      if (shape.replays) {
        Sums16x32 z[1] = {};
        start_times_rows<T>(z, replay.weights, start, slice_bytes(tiling.rows));
        wait_for_products(z);
        band = transposed_band(start + own_offset);
        if (gates) gate_band(band, z[0], replay, work, start, first_row + row);
      } else {
        wait_for_products();
        band = transposed_band(start + own_offset);
      }
      sums.start_adding(band, start, slice_bytes(tiling.rows), ones);
      if (row == 0) ring.refill(fill_with(tile + (tiling.stages - 1) * tiling.stripes));
    }
  }
  sums.end_tile(fresh_lane());
  const Role own = Role::own(tiling);
  const int first_output = own.band < 2 * tiling.slices ? 0 : shape.outputs;
  const int64_t row =
      int64_t(BlockPlace(tiling).stripe) * work.sums_rows() + first_output + own.first_channel;
  sums.store(fresh_lane(), work.partials + row * sums_pitch(shape.inputs), own.channels_left, shape.inputs);
}

}  // namespace fusedbn::pointwise
