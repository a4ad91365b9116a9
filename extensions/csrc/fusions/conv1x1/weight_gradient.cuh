// The small steps between backward's two passes: from the stripes' sums to the parameters' gradients, and to
// what the second pass needs.
#pragma once

#include "fusions/conv1x1/product.cuh"
#include "kernels/channel.cuh"
#include "kernels/reduce.cuh"

namespace fusedbn::conv1x1 {

constexpr int kSmallThreads = 256;

struct alignas(kChunkBytes) FourSums {
  float values[4];
};

// Adds up the stripes' sums, always in the same order. `members` threads, a power of two, share four sums.
// The template only gives each compiled unit a kernel of its own.
template <class T, int Depth>
__global__ void __launch_bounds__(kSmallThreads, 1)
    add_stripes_kernel(const FourSums* const partials, FourSums* const totals, const int count,
                       const int stripes, const int members) {
  constexpr int kBatch = 8;  // loads in flight
  const int across = kSmallThreads / members, member = thread_index() / across;
  const int index = block_index() * across + thread_index() % across;
  wait_for_previous_kernel();
  let_next_kernel_start();
  double sums[4] = {};
  for (int first = index < count ? member : stripes; first < stripes; first += kBatch * members) {
    FourSums batch[kBatch];
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int stripe = first + i * members;
      batch[i] = stripe < stripes ? partials[int64_t(stripe) * count + index] : FourSums{};
    }
    FUSEDBN_UNROLL
    for (int i = 0; i < 4 * kBatch; ++i) sums[i % 4] += batch[i / 4].values[i % 4];
  }
  double* const shares = reinterpret_cast<double*>(shared_memory());
  FUSEDBN_UNROLL
  for (int i = 0; i < 4; ++i) shares[4 * thread_index() + i] = sums[i];
  block_barrier();
  for (int own = thread_index(); own < 4 * across && block_index() * across + own / 4 < count;
       own += kSmallThreads) {
    double total = 0;
    for (int from = 0; from < members; ++from) total += shares[4 * across * from + own];
    totals[block_index() * across + own / 4].values[own % 4] = float(total);
  }
}
constexpr int kAddStripesBytes = kSmallThreads * 4 * sizeof(double);

constexpr int kBlockChannels = kSmallThreads / 32;
static_assert(kBlockChannels == kChunkChannels);

// What a block knows of its output channels, once a warp has finished each.
template <int Depth>
struct FinishedChannels {
  static constexpr int kParts = Depth <= 128 ? 8 : 4;

  Constants weights[Depth];
  FourSums with_input[kParts][kBlockChannels][Depth / 4];
  float centered[kBlockChannels][Depth];  // g^T (a - mean)
  float input_means[Depth];
  float scale[kBlockChannels], along_z[kBlockChannels], z_sum[kBlockChannels];
  float dz_sum[kBlockChannels];  // over the scale. It is zero but on one rank of several.
};

// This thread's share of a channel's weights, which it also packs. A channel past the last has zeros.
template <class T, int Depth>
FUSEDBN_INLINE void pack_weights(const BackwardWork& work, int channel, float (&weights)[Depth / 32]) {
  const Product& product = work.product;
  const int member = thread_index() & 31, inputs = product.shape.inputs;
  const auto load_all = [&](const auto& read) {
    FUSEDBN_UNROLL
    for (int slice = 0; slice < Depth / 32; ++slice) {
      const bool inside = slice * 32 + member < inputs && channel < product.shape.outputs;
      const float weight = read(inside ? channel * inputs + slice * 32 + member : 0);
      weights[slice] = inside ? weight : 0;
    }
  };
  if (product.float32_weight) {
    load_all([&](int index) { return static_cast<const float*>(product.weight)[index]; });
  } else {
    load_all([&](int index) { return to_real(static_cast<const T*>(product.weight)[index]); });
  }
  char* const own =
      work.packed + int64_t(channel >> 5) * packed_bytes(Depth) + offset_of(dealt(channel & 31), member >> 3);
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Depth / 32; ++slice) {
    const T rounded = {uint16_t(round_pair(T{}, weights[slice], 0))};
    weights[slice] = to_real(rounded);
    if (work.packed) reinterpret_cast<T*>(own + slice * slice_bytes(kSliceChannels))[member & 7] = rounded;
  }
}

// One warp's work.
template <class T, int Depth>
FUSEDBN_INLINE void finish_channel(const BackwardWork& work, FinishedChannels<Depth>& finished) {
  const Product& product = work.product;
  const Backward& layer = work.layer;
  const int inputs = product.shape.inputs, pitch = sums_pitch(inputs), member = thread_index() & 31;
  const int own = thread_index() >> 5, channel = block_index() * kBlockChannels + own;
  const bool exists = channel < product.shape.outputs, has_sums = exists && work.totals;
  // The kernel that adds the stripes writes only the totals, and has waited for everything earlier.
  if (!work.partials) wait_for_previous_kernel();
  const auto loading = Channel<T, Backward>::Loading::start(layer, product.channels, exists ? channel : 0);
  float weights[Depth / 32], products[Depth / 32] = {};
  pack_weights<T, Depth>(work, channel, weights);
  wait_for_previous_kernel();
  let_next_kernel_start();

  FloatPair g_parts = {}, input_parts[Depth / 32] = {};
  const auto plain_sum = [&](int row) {
    return *reinterpret_cast<const FloatPair*>(work.totals + int64_t(row) * pitch + inputs);
  };
  if (has_sums) g_parts = plain_sum(channel);
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Depth / 32; ++slice) {
    const int input = slice * 32 + member;
    if (input < inputs && has_sums) products[slice] = work.totals[int64_t(channel) * pitch + input];
    if (input < inputs && product.shape.covariance)
      input_parts[slice] = plain_sum(product.shape.outputs + input);
  }
  const double g_sum = double(g_parts.first) + g_parts.second;
  Sums<double> dots = {0, 0};  // of the weight with g^T (a - mean), and with the input's sums
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Depth / 32; ++slice) {
    const int input = slice * 32 + member;
    const double input_sum = double(input_parts[slice].first) + input_parts[slice].second;
    const double mean = input_sum * product.channels.count.inverse;
    const double centered = products[slice] - (product.shape.covariance && input < inputs ? g_sum * mean : 0);
    dots = dots + Sums<double>{weights[slice] * centered, weights[slice] * input_sum};
    finished.weights[input].values[own] = weights[slice];
    finished.centered[own][input] = float(centered);
    if (own == 0) finished.input_means[input] = float(mean);
  }
  dots = sum_over_group(dots, 32);
  if (member > 0) return;

  Coefficients<float> result = {};
  finished.dz_sum[own] = 0;
  if (exists) {
    // The layer's step takes the sum of g (z - center). In training, the dot is about these rows' exact mean.
    const Channel<T, Backward> saved = loading.get(layer, product.channels);
    double to_center = layer.training ? saved.stats[kMeanLow] : -saved.stats[kMean];
    if (work.own_moments)
      to_center = (work.own_moments[channel] - saved.stats[kMean]) +
                  work.own_moments[product.shape.outputs + channel];
    if (work.own_moments && !work.partials) {  // the ranks have added up their sums
      result = saved.given(layer, product.channels, channel, true);
      finished.dz_sum[own] =
          float(g_sum - product.channels.count.value * (result.grad_mean + result.along_x * to_center));
    } else {
      const double dot = to_center == 0 ? dots.first : dots.first + g_sum * to_center;
      result = saved.finish(layer, product.channels, channel, true, {g_sum, dot});
    }
  }
  finished.scale[own] = result.scale;
  finished.along_z[own] = result.along_x;
  finished.z_sum[own] = float(dots.second);
  if (!work.packed) return;
  const double slope = -double(result.scale) * result.along_x;
  const double offset = -double(result.scale) * result.grad_mean;
  const float constants[kPackedConstants] = {
      result.center, result.scale, result.shift, float(slope), float(offset - slope * result.center),
      float(offset)};
  FUSEDBN_UNROLL
  for (int which = 0; which < kPackedConstants; ++which) {
    write_constant(work.packed + int64_t(channel >> 5) * packed_bytes(Depth) + packed_weight_bytes(Depth),
                   which, channel % kSliceChannels, constants[which]);
  }
}

// The products of the block's weights with the input's own sums a^T a. A thread takes four columns, and one
// part of the rows.
template <int Depth>
FUSEDBN_INLINE void multiply_by_input_sums(const BackwardWork& work, FinishedChannels<Depth>& finished) {
  constexpr int kParts = FinishedChannels<Depth>::kParts, kRows = Depth / kParts,
                kBatch = kRows % 16 == 0 ? 16 : kRows;
  const Shape& shape = work.product.shape;
  const int part = thread_index() / (Depth / 4), first_input = thread_index() % (Depth / 4) * 4;
  if (part >= kParts || first_input >= shape.inputs) return;
  const int pitch = sums_pitch(shape.inputs);
  const float* const columns = work.totals + int64_t(shape.outputs) * pitch + first_input;
  FourSums sums[kBlockChannels] = {};
  FUSEDBN_NO_UNROLL
  for (int start = part * kRows; start < (part + 1) * kRows; start += kBatch) {
    FourSums rows[kBatch];  // loads in flight. Past the last input the weights are zero.
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      rows[i] =
          *reinterpret_cast<const FourSums*>(columns + (start + i < shape.inputs ? start + i : 0) * pitch);
    }
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const Constants weights = finished.weights[start + i];
      FUSEDBN_UNROLL
      for (int j = 0; j < 4 * kBlockChannels; ++j) {
        sums[j / 4].values[j % 4] = fma(weights[j / 4], rows[i].values[j % 4], sums[j / 4].values[j % 4]);
      }
    }
  }
  FUSEDBN_UNROLL
  for (int own = 0; own < kBlockChannels; ++own) finished.with_input[part][own][first_input / 4] = sums[own];
}

// dW = scale * (g^T (a - mean) - along_z * W (a - mean)^T (a - mean) + dz_sum * mean). A warp takes its
// channel again.
template <class T, int Depth>
FUSEDBN_INLINE void write_weight_gradient(const BackwardWork& work, const FinishedChannels<Depth>& finished) {
  const Shape& shape = work.product.shape;
  const int own = thread_index() >> 5;
  FUSEDBN_NO_UNROLL
  for (int input = thread_index() & 31; input < shape.inputs; input += 32) {
    float gradient = finished.centered[own][input];
    if (shape.covariance) {
      float with_z = -finished.z_sum[own] * finished.input_means[input];
      FUSEDBN_UNROLL
      for (const auto& part : finished.with_input) with_z += part[own][input >> 2].values[input & 3];
      gradient -= finished.along_z[own] * with_z;
    }
    if (work.pivots) {
      const float pivot = to_real(static_cast<const T*>(work.pivots)[input]);
      gradient += finished.dz_sum[own] * (finished.input_means[input] + pivot);
    }
    gradient *= finished.scale[own];
    const int index = (block_index() * kBlockChannels + own) * shape.inputs + input;
    if (work.product.float32_weight) {
      static_cast<float*>(work.dweight)[index] = gradient;
    } else {
      static_cast<uint16_t*>(work.dweight)[index] = uint16_t(round_pair(T{}, gradient, 0));
    }
  }
}

template <class T, int Depth>
__global__ void __launch_bounds__(kSmallThreads, 1)
    weight_gradient_kernel(const __grid_constant__ BackwardWork work) {
  auto& finished = *reinterpret_cast<FinishedChannels<Depth>*>(shared_memory());
  finish_channel<T, Depth>(work, finished);
  if (!work.dweight || block_index() * kBlockChannels >= work.product.shape.outputs) return;
  block_barrier();
  if (work.product.shape.covariance) multiply_by_input_sums(work, finished);
  block_barrier();
  write_weight_gradient<T, Depth>(work, finished);
}

}  // namespace fusedbn::conv1x1
