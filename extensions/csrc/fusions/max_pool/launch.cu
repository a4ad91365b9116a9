// Max-pooling after BatchNorm and a non-decreasing activation. The largest output then comes from the
// largest x, or from the smallest where the scale is negative. So these kernels only choose, and scatter
// back.
#include "fusions/max_pool/arguments.h"
#include "planes/place.cuh"

namespace fusedbn::planes {

// A byte for each lane.
template <class T>
using PackedPlaces =
    std::conditional_t<sizeof(T) == 2, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

// The indices [first, end) along one dimension.
struct Range {
  int first, end;
};

FUSEDBN_INLINE Range within(int first, int end, int size) {
  return {first < 0 ? 0 : first, end > size ? size : end};
}

// Of equal values the first wins, as in PyTorch. With a scale of zero all are equal.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) choose_kernel(const __grid_constant__ Choosing work) {
  constexpr int kBatch = 9;  // loads in flight
  const Place place(work.tiling);
  const Window& window = work.window;
  wait_for_previous_kernel();
  Values<T> sign = load_row<T>(work.stats, kScale, place);
  FUSEDBN_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) sign[lane] = sign[lane] == 0 ? 0 : sign[lane] < 0 ? -1 : 1;
  const Chunk* const x = chunks(work.x) + place.origin(window.input[0] * window.input[1]);

  FUSEDBN_NO_UNROLL
  for (int step = 0; step < place.steps; ++step) {
    const int position = place.position(step), row = divide(position, window.by_output_width);
    const int top = row * window.stride[0] - window.padding[0];
    const int left = (position - row * window.output[1]) * window.stride[1] - window.padding[1];
    const Range rows = within(top, top + window.size[0], window.input[0]);
    const Range columns = within(left, left + window.size[1], window.input[1]);
    const int count = (rows.end - rows.first) * (columns.end - columns.first);
    int h = rows.first, w = columns.first, places[kLanes<T>];
    Values<T> best;
    Chunk first;
    FUSEDBN_NO_UNROLL
    for (int done = 0; done < count; done += kBatch) {
      Chunk taps[kBatch];
      int names[kBatch];
      FUSEDBN_UNROLL
      for (int i = 0; i < kBatch; ++i) {  // past the window's end, its last value is taken again
        taps[i] = x[(h * window.input[1] + w) * work.tiling.across];
        names[i] = (h - top) * window.size[1] + (w - left);
        if (done + i + 1 < count && ++w == columns.end) w = columns.first, ++h;
      }
      if (done == 0) first = taps[0];
      FUSEDBN_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        Values<T> values(taps[i]);
        FUSEDBN_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          const Real<T> key = values[lane] * sign[lane];
          if ((i == 0 && done == 0) || key > best[lane]) best[lane] = key, places[lane] = names[i];
        }
      }
    }
    Values<T> chosen(first);
    PackedPlaces<T> packed = 0;
    FUSEDBN_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (sign[lane] != 0) chosen[lane] = best[lane] * sign[lane];
      packed |= PackedPlaces<T>(places[lane]) << 8 * lane;
    }
    store_chunk(work.chosen, place.chunk(step), chosen.rounded());
    if (work.places) reinterpret_cast<PackedPlaces<T>*>(work.places)[place.chunk(step)] = packed;
  }
}

// The windows that hold this index of the input.
FUSEDBN_INLINE Range windows_over(int index, const Window& window, int dimension) {
  const int padded = index + window.padding[dimension], beyond = padded - window.size[dimension];
  const Divider& by = window.by_stride[dimension];
  return within(beyond < 0 ? 0 : divide(beyond, by) + 1, divide(padded, by) + 1, window.output[dimension]);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    pool_backward_kernel(const __grid_constant__ PoolBackward work) {
  const Place place(work.tiling);
  const Window& window = work.window;
  wait_for_previous_kernel();
  const Stream stream(place, work.layer.x, nullptr);
  LaneCoefficients<T> lanes;
  load_for_input_gradient<T>(lanes, work, place);
  const int64_t origin = place.origin(window.output[0] * window.output[1]);
  const Chunk* const dy = chunks(work.layer.dy) + origin;
  const auto* const places = reinterpret_cast<const PackedPlaces<T>*>(work.places) + origin;

  stream.template for_each<T>([&](int step, Values<T> x, Values<T>) {
    const int position = place.position(step), h = divide(position, window.by_input_width);
    const int w = position - h * window.input[1];
    const Range rows = windows_over(h, window, 0), columns = windows_over(w, window, 1);
    Values<T> g(Chunk{});
    // Two by two windows at a time, so that their loads overlap.
    for (int first_row = rows.first; first_row < rows.end; first_row += 2) {
      for (int first_column = columns.first; first_column < columns.end; first_column += 2) {
        const auto for_windows = [&](const auto& visit) {
          FUSEDBN_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int row = first_row + i / 2, column = first_column + i % 2;
            if (row < rows.end && column < columns.end) visit(i, row, column);
          }
        };
        Chunk gradients[4];
        PackedPlaces<T> chosen[4];
        for_windows([&](int i, int row, int column) {
          const int index = (row * window.output[1] + column) * work.tiling.across;
          gradients[i] = dy[index], chosen[i] = places[index];
        });
        for_windows([&](int i, int row, int column) {
          const uint32_t name = (h + window.padding[0] - row * window.stride[0]) * window.size[1] +
                                (w + window.padding[1] - column * window.stride[1]);
          const uint32_t differences[2] = {uint32_t(chosen[i]) ^ name * 0x01010101u,
                                           uint32_t(uint64_t(chosen[i]) >> 32) ^ name * 0x01010101u};
          Values<T> values(gradients[i]);
          FUSEDBN_UNROLL
          for (int lane = 0; lane < kLanes<T>; ++lane) {
            if ((differences[lane / 4] & 0xffu << lane % 4 * 8) == 0) g[lane] += values[lane];
          }
        });
      }
    }
    store_chunk(work.layer.dx, place.chunk(step), input_gradient<T>(lanes, g, x, work.layer.training));
  });
}

template <class T>
void MaxPoolKernels<T>::choose(const Choosing& work, void* stream) {
  launch_blocks<choose_kernel<T>>(work.tiling.blocks(), 0, work, stream);
}

template <class T>
void MaxPoolKernels<T>::backward(const PoolBackward& work, void* stream) {
  launch_blocks<pool_backward_kernel<T>>(work.tiling.blocks(), kInputGradientBytes<T>, work, stream);
}

template struct MaxPoolKernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::planes
