// The operators of a 2-D depthwise convolution.
#include "fusions/depthwise/arguments.h"
#include "fusions/depthwise/operators.h"

namespace fusedbn::depthwise {
namespace {

// The kernels count rows, channels and the bytes of a row in 32 bits.
constexpr int64_t kMaxRows = 1 << 29, kMaxChannels = 1 << 19, kMaxRowElements = 1 << 29;

Shape shape_of(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding) {
  check_types(x, weight);
  const int64_t channels = x.size(1), window = weight.dim() == 4 ? weight.size(3) : 0;
  bool suits = x.dim() == 4 && weight.sizes() == at::IntArrayRef{channels, 1, window, window} &&
               std::ranges::count(kWindows, window) && (stride == 1 || stride == 2) && padding.size() == 2 &&
               channels * x.element_size() % kChunkBytes == 0 && channels <= kMaxChannels;
  Shape shape = {int(x.size(0)), int(channels), int(x.element_size()), {}, {}, {}, int(window), int(stride)};
  for (int i = 0; i < 2 && suits; ++i) {
    const int64_t padded = x.size(2 + i) + 2 * padding[i];
    suits = padding[i] >= 0 && padding[i] <= window && padded >= window &&
            (i == 0 ? padded * x.size(0) <= kMaxRows : padded * channels <= kMaxRowElements);
    shape.input[i] = int(x.size(2 + i)), shape.padding[i] = int(padding[i]);
    shape.output[i] = int((padded - window) / stride + 1);
  }
  TORCH_CHECK(suits, "the kernels take no input of shape ", x.sizes(), " with a weight of shape ",
              weight.sizes(), ", stride ", stride, " and padding ", padding);
  return shape;
}

struct Convolution {
  using Tiling = depthwise::Tiling;
  static constexpr at::MemoryFormat kFormat = at::MemoryFormat::ChannelsLast;
  Shape shape;

  Convolution(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding)
      : shape(shape_of(x, weight, stride, padding)) {}

  std::array<int64_t, 4> result_sizes() const {
    return {shape.samples, shape.channels, shape.output[0], shape.output[1]};
  }

  int taps() const { return shape.window * shape.window; }

  Tiling tiling(const Tensor& x, bool backward, bool reads_result) const {
    return make_tiling(shape, backward, reads_result, planning_limits(x.device()), forced_choice());
  }

  template <class T, size_t Index = 0, class Work>
  void launch(const Work& work, void* stream) const {
    if constexpr (Index + 1 < std::size(kWindows)) {
      if (shape.window != kWindows[Index]) return launch<T, Index + 1>(work, stream);
    }
    Kernels<T, kWindows[Index]>::launch(work, shape.stride, stream);
  }
};

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_depthwise" FUSEDBN_DEPTHWISE);
  library.def("_depthwise_backward" FUSEDBN_DEPTHWISE_BACKWARD);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_depthwise", forward<Convolution>);
  library.impl("_depthwise_backward", backward<Convolution>);
}

}  // namespace fusedbn::depthwise
