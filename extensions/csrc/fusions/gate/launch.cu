// The mean over each plane, and a gate for each sample: squeeze-excite, a network's head, and drop-path.
//
// In squeeze-excite the gate is computed from the mean. So backward's first pass must give the gate's
// gradient before the mean's is known. It takes BatchNorm's sums for each sample too, and no further pass is
// needed until the one that writes dx.
#include "fusions/gate/plane_sums.cuh"
#include "kernels/reduce.cuh"

namespace fusedbn::planes {

template <class T>
FUSEDBN_INLINE Real<T> gate_at(const PlaneWork& work, int sample, int channel) {
  if (!work.gate) return 1;
  return to_real(static_cast<const T*>(
      work.gate)[work.one_gate ? sample : int64_t(sample) * work.tiling.channels + channel]);
}

template <class T>
FUSEDBN_INLINE void store_result(const PlaneWork& work, int sample, int channel, Real<T> value) {
  char* const row = static_cast<char*>(work.result) + int64_t(sample) * work.tiling.channels * sizeof(T);
  store_channel<T>({row, sizeof(T), sizeof(T)}, channel, value);
}

template <class T>
struct MeanSink {
  static constexpr int kSums = 1;

  static FUSEDBN_INLINE void store(const PlaneWork& work, int sample, int, int channel, Real<T> total) {
    store_result<T>(work, sample, channel, total / work.tiling.positions);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) plane_mean_kernel(const __grid_constant__ PlaneWork work) {
  const Place place(work.tiling);
  wait_for_previous_kernel();
  const Stream stream(place, work.x, nullptr);
  Normalizer<T> normalized(work.stats, place);
  Values<T> sums[1] = {};
  stream.template for_each<T>([&](int, Values<T> x, Values<T>) {
    each_lane<T, kAnyActivation, kIdentity>(work.activation, [&](auto kind, int lane) {
      sums[0][lane] += activate<T, kind.value>(normalized(lane, x[lane]), work.activation);
    });
  });
  sum_over_part<T, MeanSink<T>>(work, place, sums);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) gate_kernel(const __grid_constant__ PlaneWork work) {
  const Place place(work.tiling);
  wait_for_previous_kernel();
  const Stream stream(place, work.x, work.other);
  Normalizer<T> normalized(work.stats, place);
  Values<T> gates, offsets(work.offset ? chunks(work.offset)[place.origin(1)] : Chunk{});
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane)
    gates[lane] = gate_at<T>(work, place.sample, place.column * kLanes<T> + lane);
  stream.template for_each<T>([&](int step, Values<T> x, Values<T> y) {
    each_lane<T, kAnyActivation, kIdentity>(work.activation, [&](auto kind, int lane) {
      y[lane] = fma(activate<T, kind.value>(normalized(lane, x[lane]), work.activation), gates[lane],
                    y[lane] - offsets[lane]);
    });
    store_chunk(work.result, place.chunk(step), y.rounded());
  });
}

// In the gate's own row, the threads sum its gradient.
template <class T>
struct GradientSink {
  static constexpr int kSums = kPlaneSums;

  static FUSEDBN_INLINE void store(const PlaneWork& work, int sample, int sum, int channel, Real<T> total) {
    if (sum == kGate) store_result<T>(work, sample, channel, total);
    static_cast<Real<T>*>(work.sums)[(int64_t(sample) * kSums + sum) * work.tiling.channels + channel] =
        as_kept(sum, total, gate_at<T>(work, sample, channel));
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) gate_sums_kernel(const __grid_constant__ PlaneWork work) {
  const Place place(work.tiling);
  wait_for_previous_kernel();
  const Stream stream(place, work.x, work.other);
  Normalizer<T> normalized(work.stats, place);
  Values<T> sums[kPlaneSums] = {};
  stream.template for_each<T>([&](int, Values<T> x, Values<T> dy) {
    each_lane<T, kAnyActivation, kIdentity>(work.activation, [&](auto kind, int lane) {
      const Real<T> z = normalized(lane, x[lane]), offset = x[lane] - normalized.center[lane];
      const Real<T> g = through_activation<T, kind.value>(dy[lane], z, work.activation);
      const Real<T> slope = through_activation<T, kind.value>(Real<T>(1), z, work.activation);
      sums[kGate][lane] += dy[lane] * activate<T, kind.value>(z, work.activation);
      sums[kGatedSum][lane] += g;
      sums[kGatedDot][lane] += g * offset;
      sums[kSlopeSum][lane] += slope;
      sums[kSlopeDot][lane] += slope * offset;
    });
  });
  sum_over_part<T, GradientSink<T>>(work, place, sums);
}

// A warp adds up the samples of one channel, and finishes it as the layer does.
template <class T>
__global__ void __launch_bounds__(kThreads) finish_gate_kernel(const __grid_constant__ GateBackward work) {
  const Tiling& tiling = work.tiling;
  const int channel = block_index() * (kThreads / 32) + thread_index() / 32, member = thread_index() % 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (channel >= tiling.channels) return;
  const auto loading = Channel<T, Backward>::Loading::start(work.layer, work.channels, channel);
  const double share = 1.0 / tiling.positions;
  Sums<double> total = {0, 0};
  for (int64_t sample = member; sample < tiling.samples; sample += 32) {
    const auto sum = [&](PlaneSum row) -> double {
      return static_cast<const Real<T>*>(work.sums)[(sample * kPlaneSums + row) * tiling.channels + channel];
    };
    total = total + Sums<double>{sum(kGatedSum), sum(kGatedDot)};
    if (!work.dmean) continue;
    const double each =
        share * to_real(static_cast<const T*>(work.dmean)[sample * tiling.channels + channel]);
    total = total + Sums<double>{each * sum(kSlopeSum), each * sum(kSlopeDot)};
  }
  total = sum_over_group(total, 32);
  if (member == 0) {
    loading.get(work.layer, work.channels)
        .finish(work.layer, work.channels, channel, true, {total.first, total.second});
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    gate_backward_kernel(const __grid_constant__ GateBackward work) {
  const Place place(work.tiling);
  const Backward& layer = work.layer;
  // Otherwise the kernel before this one writes only the totals, and has waited for everything earlier.
  if (work.resumes) wait_for_previous_kernel();
  const Stream stream(place, layer.x, layer.dy);
  Values<T> gates = load_row<T>(work.sums, int64_t(place.sample) * kPlaneSums + kGate, place);
  Values<T> spread(work.dmean ? chunks(work.dmean)[place.origin(1)] : Chunk{});
  const Real<T> share = Real<T>(1) / work.tiling.positions;
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) spread[lane] *= share;
  wait_for_previous_kernel();
  LaneCoefficients<T> lanes;
  load_for_input_gradient<T>(lanes, work, place);
  stream.template for_each<T>([&](int step, Values<T> x, Values<T> g) {
    each_lane<T, kAnyActivation, kIdentity>(layer.activation, [&](auto kind, int lane) {
      const auto& c = lanes[lane];
      const Real<T> z = fma(c.scale, x[lane] - c.center, c.shift);
      g[lane] =
          through_activation<T, kind.value>(fma(g[lane], gates[lane], spread[lane]), z, layer.activation);
    });
    store_chunk(layer.dx, place.chunk(step), input_gradient<T>(lanes, g, x, work.layer.training));
  });
}

template <class T>
void GateKernels<T>::plane_mean(const PlaneWork& work, void* stream) {
  launch_sums<T, plane_mean_kernel<T>, MeanSink<T>>(work, stream);
}

template <class T>
void GateKernels<T>::gate(const PlaneWork& work, void* stream) {
  launch_blocks<gate_kernel<T>>(work.tiling.blocks(), kRingBytes, work, stream);
}

template <class T>
void GateKernels<T>::gate_sums(const PlaneWork& work, void* stream) {
  launch_sums<T, gate_sums_kernel<T>, GradientSink<T>>(work, stream);
}

template <class T>
void GateKernels<T>::backward(const GateBackward& work, void* stream) {
  if (!work.resumes)
    launch_blocks<finish_gate_kernel<T>>(ceil_div(work.tiling.channels, kThreads / 32), 0, work, stream);
  if (work.layer.dx)
    launch_blocks<gate_backward_kernel<T>>(work.tiling.blocks(), kInputGradientBytes<T>, work, stream);
}

template struct GateKernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::planes
