// The operators of 1-D convolutions: depthwise and 1x1.
#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>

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
  int outputs;

  // `suits`: the weight's channels and the settings are those of its kind.
  Convolution(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding, bool suits) {
    depthwise::check_types(x, weight);
    const int64_t window = weight.dim() == 3 ? weight.size(2) : 0;
    const bool is_padded = padding.size() == 1 && padding[0] >= 0 && padding[0] <= kMaxLength;
    const int64_t padded = is_padded ? x.size(-1) + 2 * padding[0] : 0;
    TORCH_CHECK(suits && x.dim() == 3 && window >= 1 && window <= kMaxWindow &&
                    (stride == 1 || stride == 2) && weight.numel() > 0 &&
                    std::max(x.size(1), weight.size(0)) <= kMaxChannels && padded >= window &&
                    padded <= kMaxLength && x.size(0) <= kMaxPositions / (padded + kMostIdlePositions),
                "the kernels take no input of shape ", x.sizes(), " with a weight of shape ", weight.sizes(),
                ", stride ", stride, " and padding ", padding);
    shape = {.samples = int(x.size(0)),
             .channels = int(x.size(1)),
             .input = int(x.size(2)),
             .output = int((padded - window) / stride + 1),
             .padding = int(padding[0]),
             .window = int(window),
             .stride = int(stride)};
    outputs = int(weight.size(0));
  }

  std::array<int64_t, 3> result_sizes() const { return {shape.samples, outputs, shape.output}; }
};

struct Depthwise : Convolution {
  Depthwise(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding)
      : Convolution(x, weight, stride, padding,
                    weight.dim() == 3 && weight.size(0) == x.size(1) && weight.size(1) == 1) {}

  int taps() const { return shape.window; }

  Tiling tiling(const Tensor& x, bool backward, bool) const {
    return make_tiling(shape, backward, resident_blocks(backward, shape.window, int(x.element_size())),
                       planning_limits(x.device()), depthwise::forced_choice());
  }

  template <class T, class Work>
  void launch(const Work& work, void* stream) const {
    Kernels<T>::launch(work, stream);
  }
};

// The products are cuBLAS's. Its fast kernels need aligned rows, and the weight's gradient needs the batch in
// one matrix. So the tensors must be copied anyway, and these copies take the norms' halves.
class OneByOne : public Convolution {
 public:
  OneByOne(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding)
      : Convolution(x, weight, stride, padding,
                    weight.dim() == 3 && weight.size(1) == x.size(1) && weight.size(2) == 1 && stride == 1 &&
                        padding == at::IntArrayRef{0} && x.element_size() == 2),
        options_(x.options()) {}

  int taps() const { return 0; }

  Tiling tiling(const Tensor&, bool backward, bool) const {
    return tiling_for(backward ? shape.channels : outputs, shape.input);
  }

  template <class T>
  void launch(const ForwardWork& work, void* stream) const {
    if constexpr (sizeof(T) == 2) {
      const Tensor y = packed<T>(shape.channels, {{}, work.x, work.stats, work.activation}, stream);
      const Tensor z = at::empty({outputs, y.size(1)}, options_);
      multiply(z, matrix_at(work.weight), y);
      Kernels<T>::unpack(work, z.data_ptr(), stream);
    }
  }

  template <class T>
  void launch(const BackwardWork& work, void* stream) const {
    if constexpr (sizeof(T) == 2) {
      const Backward& before = work.before;
      const Tensor dz = packed<T>(outputs, {.tensor = work.after.dy, .layer = work.after}, stream);
      const Tensor y =
          packed<T>(shape.channels, {{}, before.x, before.stats[0].data, before.activation}, stream);
      // In 16 bits, cuBLAS may round the parts of so long a sum.
      const Tensor wide = at::empty({outputs, shape.channels}, options_.dtype(at::kFloat));
      multiply(wide, dz, y.t());
      matrix_at(work.dweight).copy_(wide);
      multiply(y, matrix_at(work.weight).t(), dz);  // dy takes y's place
      Kernels<T>::unpack(work, y.data_ptr(), stream);
    }
  }

 private:
  Tiling tiling_for(int channels, int result_length) const {
    Shape copy = shape;
    copy.channels = channels, copy.output = result_length;
    return make_tiling(copy, false, kResidentPackingBlocks, planning_limits(options_.device()),
                       depthwise::forced_choice());
  }

  template <class T>
  Tensor packed(int channels, PackingWork work, void* stream) const {
    work.tiling = tiling_for(channels, packed_length(shape.input));
    const Tensor result = at::empty({channels, int64_t(shape.samples) * work.tiling.columns}, options_);
    Kernels<T>::pack(work, result.data_ptr(), stream);
    return result;
  }

  Tensor matrix_at(const void* weight) const {
    return at::from_blob(const_cast<void*>(weight), {outputs, shape.channels}, options_);
  }

  // Always with sums in float32, as a convolution has them. Autocast leaves these forms alone.
  static void multiply(Tensor result, const Tensor& left, const Tensor& right) {
    if (left.is_cpu() ||
        (left.scalar_type() == at::kHalf && at::globalContext().allowFP16AccumulationCuBLAS())) {
      Tensor wide = at::empty(result.sizes(), result.options().dtype(at::kFloat));
      result.copy_(at::mm_out(wide, left.to(at::kFloat), right.to(at::kFloat)));
    } else if (result.scalar_type() == at::kFloat) {
      at::mm_out(result, left, right, at::kFloat);
    } else {
      at::mm_out(result, left, right);
    }
  }

  at::TensorOptions options_;
};

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_depthwise1d" FUSEDBN_DEPTHWISE);
  library.def("_depthwise1d_backward" FUSEDBN_DEPTHWISE_BACKWARD);
  library.def("_planar1x1" FUSEDBN_DEPTHWISE);
  library.def("_planar1x1_backward" FUSEDBN_DEPTHWISE_BACKWARD);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_depthwise1d", depthwise::forward<Depthwise>);
  library.impl("_depthwise1d_backward", depthwise::backward<Depthwise>);
  library.impl("_planar1x1", depthwise::forward<OneByOne>);
  library.impl("_planar1x1_backward", depthwise::backward<OneByOne>);
}

}  // namespace fusedbn::conv1d
