// Backward's first pass. With g the gradient before the activation and a the input, each stripe sums g^T a
// and the columns of g. For the covariance, the same is done with a in place of g.
#pragma once

#include "pointwise/product.cuh"

namespace fusedbn::pointwise {

// An input channel whose values lie close together has one of them subtracted, its pivot. That is exact, and
// keeps a large mean out of the sums. Nothing that backward computes from them depends on the pivots.
template <class T>
FUSEDBN_INLINE T choose_pivot(const Product& product, int channel) {
  constexpr int kSamples = 16;
  if (channel >= product.shape.inputs) return {};
  const InputRows<false> input(product);
  T samples[kSamples];
  FUSEDBN_UNROLL
  for (int i = 0; i < kSamples; ++i) {
    // Steps of the golden ratio, which no period of the data keeps in step with.
    samples[i] =
        reinterpret_cast<const T*>(input.at(multiply_high(0x9e3779b9u * (i + 1), input.rows)))[channel];
  }
  const float first = to_real(samples[0]);
  bool close = true;
  FUSEDBN_UNROLL
  for (int i = 0; i < kSamples; ++i) close = close && fabsf(to_real(samples[i]) - first) < fabsf(first) / 2;
  return close ? samples[0] : T{};
}

// From the chunks that this thread copied. Rows past the end stay zero.
template <class T, int Depth>
FUSEDBN_INLINE void subtract_pivots(char* tile, const Tiling& tiling, int warp, int rows_left,
                                    const Chunk* pivots) {
  const Lane lane = fresh_lane();
  for_own_rows(tile, lane, share_among_all(tiling, warp), [&](char* address, int row) {
    FUSEDBN_NO_UNROLL
    for (int slice = 0; row < rows_left && slice < Depth / kSliceChannels; ++slice) {
      Chunk& chunk = *reinterpret_cast<Chunk*>(address + slice * slice_bytes(tiling.rows));
      Values<T> values(chunk), pivot(pivots[slice * kSliceChunks + lane.chunk]);
      FUSEDBN_UNROLL
      for (int i = 0; i < kChunkChannels; ++i) values[i] -= pivot[i];
      chunk = values.rounded();
    }
  });
}

// A slice of the weight in shared memory, as each thread's chunks.
template <class T, int Depth>
struct SharedWeights {
  Chunk* own;

  FUSEDBN_INLINE void load(const Product& product, const Lane& lane, int slice, int part) {
    constexpr int kCount = ceil_div(Depth / kSliceChannels, parts_of(Depth));
    load_weights<T, kCount>(product, lane, slice, part, parts_of(Depth),
                            [&](int input_slice, int fragment, Chunk chunk) {
                              if (input_slice < Depth / kSliceChannels)
                                (*this)(input_slice, fragment) = chunk;
                            });
  }
  FUSEDBN_INLINE Chunk& operator()(int input_slice, int fragment) const {
    return own[(input_slice * kFragments + fragment) * 32];
  }
};

FUSEDBN_INLINE void gate_by_mask(Chunk (&g)[2], uint32_t open) {
  const uint32_t pairs = (open & 0xff) | (open & 0xff00) << 8;
  FUSEDBN_UNROLL
  for (int word = 0; word < 8; ++word) g[word / 4].words[word % 4] &= (pairs >> word & 0x10001) * 0xffff;
}

template <class T>
FUSEDBN_INLINE void gate_by_argument(Chunk (&g)[2], Values<T> (&y)[2], const Activation& activation) {
  with_kind<kRelu>(activation.kind, [&](auto kind) {
    FUSEDBN_UNROLL
    for (int half = 0; half < 2; ++half) {
      Values<T> values(g[half]);
      FUSEDBN_UNROLL
      for (int i = 0; i < kChunkChannels; ++i)
        values[i] = gate<T, kind.value>(values[i], y[half][i], activation);
      g[half] = values.rounded();
    }
  });
}

// A warp's sums: one slice, of g or of the input, times one part of the input's channels.
template <class T, int Depth>
struct WarpSums {
  static constexpr int kColumns = Depth / parts_of(Depth), kTiles = kColumns / 8;

  float products[2][kTiles][4] = {};
  double plain = 0;  // of channel 8 * lane.chunk + lane.row, in the warp of part 0

  FUSEDBN_INLINE void add_tile(const Lane& lane, char* slice, char* input, int rows, int part) {
    const uint32_t ones = round_pair(T{}, 1, 1);
    float tile_sums[2][4] = {};  // kept short: dbias has no other error to hide the tensor cores' truncation
    FUSEDBN_NO_UNROLL
    for (int group = 0; group < rows * kSliceRowBytes; group += kGroupBytes) {
      uint32_t left[2][4];
      FUSEDBN_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int row = lane.index / 16 * 8 + lane.index % 8;
        load_matrices<true>(left[i], slice + group + offset_of(row, 2 * i + lane.index / 8 % 2));
      }
      FUSEDBN_UNROLL
      for (int tile = 0; tile < kTiles; tile += 2) {
        const int chunk = part * kTiles + tile;
        uint32_t right[4];
        load_matrices<true>(right, input + chunk / kSliceChunks * slice_bytes(rows) + group +
                                       offset_of(lane.index % 16, chunk % kSliceChunks + lane.index / 16));
        FUSEDBN_UNROLL
        for (int i = 0; i < 2; ++i) {
          multiply_add<T>(products[i][tile], left[i], right[0], right[1]);
          multiply_add<T>(products[i][tile + 1], left[i], right[2], right[3]);
        }
      }
      if (part == 0) {
        multiply_add<T>(tile_sums[0], left[0], ones, ones);
        multiply_add<T>(tile_sums[1], left[1], ones, ones);
      }
    }
    const bool lower = lane.chunk % 2 == 1;
    plain += lane.chunk < 2 ? (lower ? tile_sums[0][2] : tile_sums[0][0])
                            : (lower ? tile_sums[1][2] : tile_sums[1][0]);
  }

  // `to` is the row of the slice's first channel, and `channels` how many of them exist.
  FUSEDBN_INLINE void store(const Lane& lane, float* to, int channels, int inputs, int part) const {
    struct alignas(8) Pair {
      float first, second;
    };
    FUSEDBN_UNROLL
    for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
      const int channel = chunk * kChunkChannels + lane.row;
      if (channel >= channels) continue;
      float* const row = to + channel * sums_pitch(inputs);
      FUSEDBN_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        const int column = part * kColumns + tile * 8 + 2 * lane.chunk;
        const float (&sums)[4] = products[chunk / 2][tile];
        if (column < inputs)
          *reinterpret_cast<Pair*>(row + column) = {sums[chunk % 2 * 2], sums[chunk % 2 * 2 + 1]};
      }
      if (part == 0 && chunk == lane.chunk) {
        const float high = float(plain), low = isfinite(high) ? float(plain - high) : 0;
        store_words(row + inputs, {same_bits<uint32_t>(high), same_bits<uint32_t>(low), 0, 0});
        store_words(row + inputs + 4, {0, 0, 0, 0});
      }
    }
  }
};

template <class T, int Depth>
__global__ void __launch_bounds__(32 * resident_warps(kGradientSums, Depth), 1)
    gradient_sums_kernel(const __grid_constant__ BackwardWork work) {
  const Product& product = work.product;
  const Shape& shape = product.shape;
  const Tiling& tiling = work.sums;
  const Backward& layer = work.layer;
  const BlockPlace place(tiling);
  const Lane lane;
  const int rows = shape.rows, outputs = shape.outputs, warp = place.warp;
  const int part = warp / (tiling.slices + tiling.input_slices);
  const int own_slice = warp - part * (tiling.slices + tiling.input_slices);
  const bool of_input = own_slice >= tiling.slices;
  const int slice = of_input ? place.across * tiling.input_slices + own_slice - tiling.slices
                             : place.across * tiling.slices + own_slice;
  const int channels_left = (of_input ? shape.inputs : outputs) - slice * kSliceChannels;
  const bool gates = !of_input && channels_left > 0;

  auto fill = [&, tile = place.stripe](char* stage) mutable {
    if (tile >= tiling.tiles) return;
    const int first_row = first_row_of<false>(tiling, tile);
    start_input_tile<Depth>(stage, tiling, warp, product, first_row);
    const auto start_own = [&](int offset, int count, const DenseRows& from, int first) {
      start_tile(stage + offset + own_slice * slice_bytes(count), count,
                 {8 * part, 8 * parts_of(Depth), count}, from, first, slice, Slices<1>());
    };
    if (gates) {
      start_own(tiling.wide_offset, tiling.rows, {layer.dy, outputs, rows}, first_row);
      if (shape.side == Side::kResidual) {
        start_own(tiling.side_offset, tiling.rows, {layer.residual, outputs, rows}, first_row);
      } else if (shape.side == Side::kMask) {  // a matrix with a row for each group
        start_own(tiling.side_offset, tiling.rows >> 4,
                  {layer.mask, shape.slices() * kSliceChannels, shape.groups()}, first_row >> 4);
      }
    }
    tile += tiling.stripes;
  };
  wait_for_previous_kernel();
  let_next_kernel_start();

  // The small loads go first. Behind the copies they would wait until those had landed.
  Chunk* const pivots = reinterpret_cast<Chunk*>(shared_memory() + tiling.pivots_offset);
  for (int channel = thread_index(); channel < Depth; channel += tiling.threads) {
    const T pivot = shape.covariance ? choose_pivot<T>(product, channel) : T{};
    memcpy(reinterpret_cast<T*>(pivots) + channel, &pivot, sizeof(T));
  }
  std::conditional_t<sums_hold_weights(Depth), HeldWeights<T, Depth>, SharedWeights<T, Depth>> weights = {};
  char* const table =
      shared_memory() + tiling.constants_offset + own_slice * kForwardConstants * kConstantBytes;
  if (gates && shape.replays) {
    if constexpr (sums_hold_weights(Depth)) {
      weights.load(product, lane, slice);
    } else {
      char* const start = shared_memory() + tiling.weights_offset + own_slice * packed_weight_bytes(Depth);
      weights.own = reinterpret_cast<Chunk*>(start) + lane.index;
      weights.load(product, lane, slice, part);
    }
    if (part == 0) {
      const auto saved = [&](StatsRow row) {
        const char* const address = address_of(layer.stats[row], slice * kSliceChannels + lane.index);
        return lane.index < channels_left ? *reinterpret_cast<const float*>(address) : 0;
      };
      const float center = saved(kMean), scale = saved(kScale), shift = saved(kShift);
      write_constant(table, kCenter, lane.index, center);
      write_constant(table, kGain, lane.index, scale);
      write_constant(table, kShifted, lane.index, shift);
    }
  }
  Ring ring = {tiling};
  ring.start(fill);
  block_barrier();

  uint32_t any_pivot = 0;
  for (int chunk = 0; chunk < Depth / kChunkChannels; ++chunk) {
    const Chunk pivot = pivots[chunk];
    any_pivot |= pivot.words[0] | pivot.words[1] | pivot.words[2] | pivot.words[3];
  }
  if (any_pivot && shape.replays) {  // z will lack the pivots' product, so the centre must too
    if (gates && part == 0) {
      const auto factor_of = [&](int input_slice) {
        Factor rows_of_pivots;
        FUSEDBN_UNROLL
        for (int i = 0; i < 8; ++i)
          rows_of_pivots.steps[i / 4][i % 4] = pivots[input_slice * kSliceChunks + i / 2].words[lane.chunk];
        return rows_of_pivots;
      };
      Values<T> lacking = project<T, Depth>(factor_of, weights).template chunk<T>(0);
      float* const centers = reinterpret_cast<float*>(table + kCenter * kConstantBytes);
      FUSEDBN_UNROLL
      for (int i = 0; i < kChunkChannels; ++i) {
        if (lane.row == 0) centers[lane.chunk * kChunkChannels + i] -= lacking[i];
      }
    }
    block_barrier();
  }
  constexpr bool kHoldsConstants = Depth <= 32;
  Normalizer normalizer = {};
  if (kHoldsConstants && gates && shape.replays) normalizer = Normalizer(table, lane);

  WarpSums<T, Depth> sums;
  for (int tile = place.stripe; tile < tiling.tiles; tile += tiling.stripes) {
    const int first_row = first_row_of<false>(tiling, tile);
    char* const stage = ring.wait();
    if (any_pivot) subtract_pivots<T, Depth>(stage, tiling, warp, rows - first_row, pivots);
    ring.advance(fill);
    char* const own = of_input ? stage + slice * slice_bytes(tiling.rows)
                               : stage + tiling.wide_offset + own_slice * slice_bytes(tiling.rows);
    if (layer.activation.kind != kIdentity) {
      const Lane lane = fresh_lane();
      char* const side = stage + tiling.side_offset;
      FUSEDBN_NO_UNROLL
      for (int row = gates ? part * kGroupRows : tiling.rows; row < tiling.rows;
           row += parts_of(Depth) * kGroupRows) {
        const int group = row * kSliceRowBytes;
        Chunk g[2];
        if (shape.replays) {
          const Sums16x32 z = project_group<T, Depth>(lane, stage + group, tiling.rows, weights);
          Values<T> y[2];
          (kHoldsConstants ? normalizer : Normalizer(table, lane)).apply(z, y);
          if (shape.side == Side::kResidual)
            add_group(y, lane, side + own_slice * slice_bytes(tiling.rows) + group);
          g[0] = lane.in(own + group, 0), g[1] = lane.in(own + group, 1);
          gate_by_argument(g, y, layer.activation);
        } else {
          const char* const mask =
              side + own_slice * slice_bytes(tiling.rows >> 4) + offset_of(row >> 4, lane.index / 8);
          g[0] = lane.in(own + group, 0), g[1] = lane.in(own + group, 1);
          gate_by_mask(g, reinterpret_cast<const uint16_t*>(mask)[lane.index % 8]);
        }
        lane.in(own + group, 0) = g[0], lane.in(own + group, 1) = g[1];
        if (shape.side != Side::kNone && layer.dresidual)
          store_group({layer.dresidual, outputs, rows}, lane, first_row + row, slice, g);
      }
      block_barrier();
    }
    if (channels_left > 0) sums.add_tile(fresh_lane(), own, stage, tiling.rows, part);
  }
  const int64_t row =
      int64_t(place.stripe) * work.sums_rows() + (of_input ? outputs : 0) + slice * kSliceChannels;
  sums.store(fresh_lane(), work.partials + row * sums_pitch(shape.inputs), channels_left, shape.inputs, part);
}

}  // namespace fusedbn::pointwise
