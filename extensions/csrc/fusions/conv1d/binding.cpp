// The operators of a 1-D depthwise convolution.
#include "fusions/conv1d/tiling.h"
#include "fusions/depthwise/operators.h"

namespace fusedbn::conv1d {
namespace {

// The kernels count a plane's positions, a channel's slots and all the weights in 32 bits.
constexpr int64_t kMaxLength = 1 << 28, kMaxPositions = int64_t(1) << 31, kMaxChannels = 1 << 19;
constexpr int kMostIdlePositions = 128;  // in the slots of one plane

struct Convolution {
  using Tiling = conv1d::Tiling;
  static constexpr at::MemoryFormat kFormat = at::MemoryFormat::Contiguous;
  Shape shape;

  Convolution(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding) {
    depthwise::check_types(x, weight);
    const int64_t channels = x.size(1), window = weight.dim() == 3 ? weight.size(2) : 0;
    const bool is_padded = padding.size() == 1 && padding[0] >= 0 && padding[0] <= kMaxLength;
    const int64_t padded = is_padded ? x.size(-1) + 2 * padding[0] : 0;
    TORCH_CHECK(x.dim() == 3 && weight.sizes() == at::IntArrayRef({channels, 1, window}) && window >= 1 &&
                    window <= kMaxWindow && (stride == 1 || stride == 2) && channels <= kMaxChannels &&
                    padded >= window && padded <= kMaxLength &&
                    x.size(0) <= kMaxPositions / (padded + kMostIdlePositions),
                "the kernels take no input of shape ", x.sizes(), " with a weight of shape ", weight.sizes(),
                ", stride ", stride, " and padding ", padding);
    shape = {.samples = int(x.size(0)),
             .channels = int(channels),
             .element_bytes = int(x.element_size()),
             .input = int(x.size(2)),
             .output = int((padded - window) / stride + 1),
             .padding = int(padding[0]),
             .window = int(window),
             .stride = int(stride)};
  }

  std::array<int64_t, 3> result_sizes() const { return {shape.samples, shape.channels, shape.output}; }

  Tiling tiling(const Tensor& x, bool backward, bool) const {
    return make_tiling(shape, backward, planning_limits(x.device()), depthwise::forced_choice());
  }

  template <class T, class Work>
  void launch(const Work& work, void* stream) const {
    Kernels<T>::launch(work, stream);
  }
};

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_depthwise1d" FUSEDBN_DEPTHWISE);
  library.def("_depthwise1d_backward" FUSEDBN_DEPTHWISE_BACKWARD);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_depthwise1d", depthwise::forward<Convolution>);
  library.impl("_depthwise1d_backward", depthwise::backward<Convolution>);
}

}  // namespace fusedbn::conv1d
