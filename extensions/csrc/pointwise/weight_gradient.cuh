// The small steps between backward's two passes: from the stripes' sums to the parameters' gradients, and to
// what the second pass needs.
#pragma once

#include "kernels/channel.cuh"
#include "kernels/reduce.cuh"
#include "pointwise/product.cuh"

namespace fusedbn::pointwise {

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

// What a block knows of its output channels, once a warp has finished each.
template <int Depth>
struct FinishedChannels {
  alignas(kChunkBytes) float weights[Depth][kBlockChannels];
  float centered[kBlockChannels][Depth];  // g^T (a - mean)
  float input_means[Depth];
  float scale[kBlockChannels], along_z[kBlockChannels], z_sum[kBlockChannels];
};

template <class T>
FUSEDBN_INLINE float weight_at(const Product& product, int output, int input) {
  const int64_t index = int64_t(output) * product.shape.inputs + input;
  if (!product.float32_weight) return to_real(static_cast<const T*>(product.weight)[index]);
  return to_real(T{uint16_t(round_pair(T{}, static_cast<const float*>(product.weight)[index], 0))});
}

// One warp's work. A channel past the last is packed as zeros.
template <class T, int Depth>
FUSEDBN_INLINE void finish_channel(const BackwardWork& work, FinishedChannels<Depth>& finished) {
  const Product& product = work.product;
  const Backward& layer = work.layer;
  const int inputs = product.shape.inputs, pitch = sums_pitch(inputs), member = thread_index() % 32;
  const int own = thread_index() / 32, channel = block_index() * kBlockChannels + own;
  const bool exists = channel < product.shape.outputs, has_sums = exists && work.totals;
  const auto plain_sum = [&](int row) {
    const float* const parts = work.totals + int64_t(row) * pitch + inputs;
    return double(parts[0]) + parts[1];
  };
  typename Channel<T, Backward>::Loading loading = {};
  if (exists && member == 0) loading = loading.start(layer, product.channels, channel);
  const double g_sum = has_sums ? plain_sum(channel) : 0;
  float weights[Depth / 32], products[Depth / 32];
  double input_sums[Depth / 32];
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Depth / 32; ++slice) {
    const int input = slice * 32 + member;
    const bool inside = input < inputs;
    weights[slice] = inside && exists ? weight_at<T>(product, channel, input) : 0;
    products[slice] = inside && has_sums ? work.totals[int64_t(channel) * pitch + input] : 0;
    input_sums[slice] = inside && product.shape.covariance ? plain_sum(product.shape.outputs + input) : 0;
  }

  char* const packed = work.packed + int64_t(channel / kSliceChannels) * packed_bytes(Depth);
  Sums<double> dots = {0, 0};  // of the weight with g^T (a - mean), and with the input's sums
  FUSEDBN_UNROLL
  for (int slice = 0; slice < Depth / 32; ++slice) {
    const int input = slice * 32 + member;
    const double mean = input_sums[slice] * product.channels.count.inverse;
    const double centered =
        product.shape.covariance && input < inputs ? products[slice] - g_sum * mean : products[slice];
    dots = dots + Sums<double>{weights[slice] * centered, weights[slice] * input_sums[slice]};
    finished.weights[input][own] = weights[slice];
    finished.centered[own][input] = float(centered);
    if (own == 0) finished.input_means[input] = float(mean);
    if (work.packed) {
      const int column = dealt(member), row = slice * kSliceChannels + dealt(channel % kSliceChannels);
      reinterpret_cast<uint16_t*>(packed + offset_of(row, column / kChunkChannels))[column % kChunkChannels] =
          uint16_t(round_pair(T{}, weights[slice], 0));
    }
  }
  dots = sum_over_group(dots, 32);
  if (member > 0) return;

  Coefficients<float> result = {};
  if (exists) {
    // The layer's step takes the sum of g (z - center). In training, the dot is about the exact mean.
    const Channel<T, Backward> saved = loading.get(layer, product.channels);
    const double to_center = layer.training ? saved.stats[kMeanLow] : -saved.stats[kMean];
    const double dot = to_center == 0 ? dots.first : dots.first + g_sum * to_center;
    result = saved.finish(layer, product.channels, channel, true, {g_sum, dot});
  }
  finished.scale[own] = result.scale;
  finished.along_z[own] = result.along_x;
  finished.z_sum[own] = float(dots.second);
  if (!work.packed) return;
  const float constants[kConstants] = {result.center, result.scale, result.shift,
                                       -result.scale * result.along_x, -result.scale * result.grad_mean};
  FUSEDBN_UNROLL
  for (int which = 0; which < kConstants; ++which) {
    write_constant(packed + packed_weight_bytes(Depth), Constant(which), channel % kSliceChannels,
                   constants[which]);
  }
}

// dW = scale * (g^T (a - mean) - along_z * W (a - mean)^T (a - mean)). A thread takes one column of some
// rows.
template <class T, int Depth>
FUSEDBN_INLINE void write_weight_gradient(const BackwardWork& work, const FinishedChannels<Depth>& finished) {
  constexpr int kColumns = int(std::bit_ceil(unsigned(Depth))),
                kRows = kBlockChannels * kColumns / kSmallThreads;
  constexpr int kBatch = 32;  // loads in flight
  const Shape& shape = work.product.shape;
  const int input = thread_index() % kColumns, first = thread_index() / kColumns * kRows;
  if (input >= shape.inputs) return;
  const int pitch = sums_pitch(shape.inputs);
  const float* const column = work.totals + int64_t(shape.outputs) * pitch + input;
  float with_z[kRows] = {};
  FUSEDBN_NO_UNROLL
  for (int start = 0; shape.covariance && start < shape.inputs; start += kBatch) {
    float batch[kBatch];
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i) batch[i] = start + i < shape.inputs ? column[(start + i) * pitch] : 0;
    FUSEDBN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      FUSEDBN_UNROLL
      for (int row = 0; row < kRows; ++row) {
        with_z[row] = fma(finished.weights[start + i][first + row], batch[i], with_z[row]);
      }
    }
  }
  FUSEDBN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const int own = first + row;
    float gradient = finished.centered[own][input];
    if (shape.covariance) {
      gradient -= finished.along_z[own] * fma(-finished.z_sum[own], finished.input_means[input], with_z[row]);
    }
    gradient *= finished.scale[own];
    const int64_t index = int64_t(block_index() * kBlockChannels + own) * shape.inputs + input;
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
  wait_for_previous_kernel();
  let_next_kernel_start();
  finish_channel<T, Depth>(work, finished);
  if (!work.dweight || block_index() * kBlockChannels >= work.product.shape.outputs) return;
  block_barrier();
  write_weight_gradient<T, Depth>(work, finished);
}

}  // namespace fusedbn::pointwise
