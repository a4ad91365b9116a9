// Average pooling after BatchNorm and an activation, where the windows lie side by side.
#include "fusions/average_pool/arguments.h"
#include "planes/place.cuh"

namespace fusedbn::planes {

// A thread takes the values of its first window, then those of its next.
struct WindowWalk {
  const Place& place;
  const Averaging& work;
  int steps = place.steps * work.by_count.divisor;

  FUSEDBN_INLINE int64_t chunk(int step) const {
    const int window = divide(step, work.by_count);
    int position = place.position(window), tap = step - window * work.by_count.divisor, index = 0;
    FUSEDBN_UNROLL
    for (int i = Averaging::kDimensions - 1; i >= 0; --i) {
      const int positions = divide(position, work.by_output[i]), taps = divide(tap, work.by_size[i]);
      const int size = work.by_size[i].divisor, within = position - positions * work.by_output[i].divisor;
      index += (within * size + tap - taps * size) * work.strides[i];
      position = positions, tap = taps;
    }
    return place.origin(work.input_positions) + index;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) average_kernel(const __grid_constant__ Averaging work) {
  const Place place(work.tiling);
  const WindowWalk walk = {place, work};
  wait_for_previous_kernel();
  const Stream stream(walk, work.x, nullptr);
  Normalizer<T> normalized(work.stats, place);
  const int count = work.by_count.divisor;
  Values<T> sums = {};
  stream.template for_each<T>([&, window = 0, left = count](int, Values<T> x, Values<T>) mutable {
    each_lane<T, kAnyActivation, kIdentity>(work.activation, [&](auto kind, int lane) {
      sums[lane] += activate<T, kind.value>(normalized(lane, x[lane]), work.activation);
    });
    if (--left > 0) return;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) sums[lane] *= Real<T>(work.share);
    store_chunk(work.result, place.chunk(window++), sums.rounded());
    sums = {}, left = count;
  });
}

template <class T>
void AveragePoolKernels<T>::average(const Averaging& work, void* stream) {
  launch_blocks<average_kernel<T>>(work.tiling.blocks(), kRingBytes, work, stream);
}

template struct AveragePoolKernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::planes
