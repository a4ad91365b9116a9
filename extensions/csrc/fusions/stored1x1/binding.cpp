// The operators of fusedbn/_fusions/stored1x1.py.
#include <ATen/ops/empty.h>

#include "fusions/cat/pitch.h"
#include "fusions/stored1x1/arguments.h"
#include "ops/library.h"
#include "ops/steps.h"

namespace fusedbn::stored1x1 {
namespace {

using cat::pitch_of;

// The kernels count rows, a tile past the last, and planes in int.
constexpr int64_t kMaxRows = INT32_MAX - (1 << 20), kMaxChannels = 1 << 15, kMaxPlanes = 1 << 30;

// One call's input and weight. With `parts`, the input is their `cat`, and `input` has only its channels and
// type.
class Convolution {
 public:
  Convolution(const Tensor& input, at::TensorList parts, const Tensor& weight, const OptionalTensor& gate)
      : call(input, parts.empty() ? rows_format(input) : at::MemoryFormat::Contiguous),
        parts_(parts.empty() ? std::vector<Tensor>{call.dense_input()} : parts.vec()) {
    const Tensor x = parts_[0];
    const int64_t inputs = input.size(1), outputs = weight.dim() == x.dim() ? weight.size(0) : 0;
    const auto suits = [](int64_t channels) {
      return channels > 0 && channels % 8 == 0 && channels <= kMaxChannels;
    };
    const bool has_rows = x.dim() >= 4 && x.dim() <= 5 && x.numel() > 0;
    const int64_t rows = has_rows ? x.numel() / x.size(1) : 0, samples = present(gate) ? x.size(0) : 1;
    TORCH_CHECK(has_rows && x.element_size() == 2 && suits(inputs) && suits(outputs) &&
                    weight.size(1) == inputs && rows <= kMaxRows && samples * inputs <= kMaxPlanes &&
                    parts_.size() <= kMaxParts,
                "the kernels take no ", x.scalar_type(), " input of shape ", x.sizes(),
                " with a weight of shape ", weight.sizes());
    product = {.shape = {int(samples), int(rows / samples), int(inputs), int(outputs)},
               .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), outputs * inputs)};
    if (present(gate)) product.gate = call.saved_buffer("gate", *gate, x.scalar_type(), samples * inputs);
    int64_t first = 0;
    for (size_t index = 0; index < parts_.size(); first += parts_[index++].size(1)) {
      Tensor& part = parts_[index];
      check_device("parts", part, input);
      TORCH_CHECK(part.scalar_type() == input.scalar_type() && part.dim() == x.dim() && suits(part.size(1)) &&
                      part.sizes() == at::IntArrayRef(sizes_with(part.size(1))),
                  "a ", part.scalar_type(), " part of shape ", part.sizes(), " does not suit the first");
      if (!pitch_of(part)) part = new_rows(part.size(1)).copy_(part);
      product.parts[index] = {.x = static_cast<const char*>(part.const_data_ptr()) - 2 * first,
                              .x_pitch = *pitch_of(part),
                              .end = index + 1 < parts_.size() ? int(first + part.size(1)) : INT32_MAX};
    }
    TORCH_CHECK(first == inputs, "the parts have ", first, " channels, and not ", inputs);
  }

  Call call;
  Product product;

  void normalize(const Operands& operands, const OptionalTensor& coefficients) {
    TORCH_CHECK(present(coefficients) || !product.gate, "a gate needs the coefficients of a norm");
    product.stats = call.saved_stats("coefficients", coefficients);
    product.activation = operands.activation;
  }
  at::DimVector sizes_with(int64_t channels) const {
    at::DimVector sizes(parts_[0].sizes());
    sizes[1] = channels;
    return sizes;
  }
  Tensor new_rows(int64_t channels) const {
    return at::empty(sizes_with(channels), parts_[0].options(), rows_format(parts_[0]));
  }
  DeviceLimits limits() const { return planning_limits(call.dense_input().device()); }
  static Choice forced() { return current_inspection() ? current_inspection()->forced : Choice{}; }

  template <size_t Index = 0, class Work>
  void launch(const Work& work) const {
    if constexpr (Index + 1 < std::size(kSlices)) {
      if (work.tiling.slices != kSlices[Index]) return launch<Index + 1>(work);
    }
    if (Inspection* const inspection = current_inspection()) ++inspection->launches;
    void* const stream = current_stream(call.dense_input().device());
    call.dense_input().scalar_type() == at::kHalf ? Kernels<Half, kSlices[Index]>::launch(work, stream)
                                                  : Kernels<BFloat16, kSlices[Index]>::launch(work, stream);
  }

  // Gives the weight's gradient, in float32 if `wide`, and then each part's. `work` has the other arguments.
  std::vector<Tensor> launch_backward(BackwardWork& work, const Tensor& weight, bool wide,
                                      const Tensor& grad) {
    const Tensor& x = parts_[0];
    const Shape& shape = product.shape;
    check_device("grad_out", grad, x);
    TORCH_CHECK(grad.sizes() == at::IntArrayRef(sizes_with(shape.outputs)),
                "grad_out does not have the output's shape: ", grad.sizes());
    const int most = kSliceChannels * (product.stats ? kMostNormalizedSlices : std::ranges::max(kSlices));
    TORCH_CHECK(shape.outputs <= most, "backward's kernel takes at most ", most, " output channels");
    product.tiling = backward_tiling(shape, product.before(), work.shortcut, limits(), forced());
    static_cast<Product&>(work) = product;
    const Tensor dz = dense_and_aligned(grad, x.scalar_type(), rows_format(x));
    const Tensor dweight = new_weight_gradient(weight, wide);
    const int64_t stripes = work.tiling.stripes;
    const Tensor partial_weights = call.new_tensor({stripes, work.weight_sums()}, at::kFloat);
    const Tensor partial_sums = call.new_tensor(
        {product.stats ? stripes + shape.samples : 0, planes::kPlaneSums, shape.inputs}, at::kFloat);
    work.dz = dz.const_data_ptr();
    work.dweight = {static_cast<char*>(dweight.data_ptr()), wide ? 4u : 2u, wide ? 4 : 2};
    work.partial_weights = partial_weights.data_ptr<float>();
    work.partial_sums = partial_sums.data_ptr<float>();
    work.channels = {.channels = shape.inputs, .count = count_of(shape.rows())};
    std::vector<Tensor> gradients = {dweight};
    for (size_t index = 0, first = 0; index < parts_.size(); first += parts_[index++].size(1)) {
      work.parts[index].dy =
          static_cast<char*>(gradients.emplace_back(new_rows(parts_[index].size(1))).data_ptr()) - 2 * first;
      work.parts[index].dy_pitch = 2 * parts_[index].size(1);
    }
    launch(work);
    return gradients;
  }

 private:
  std::vector<Tensor> parts_;
};

// Gives z, and if it `measures` the moments of z. Without coefficients, the input is convolved as it is.
std::tuple<Tensor, Tensor> forward(const OperandList& list, int64_t activation, double parameter,
                                   const OptionalTensor& coefficients, at::TensorList parts,
                                   const OptionalTensor& gate, const Tensor& weight, bool measures) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), parts, weight, gate);
  convolution.normalize(operands, coefficients);
  const Call& call = convolution.call;
  ForwardWork work = {convolution.product, make_divider(convolution.product.shape.positions)};
  work.tiling = forward_tiling(work.shape, convolution.limits(), Convolution::forced());
  const Tensor z = convolution.new_rows(work.shape.outputs);
  const Tensor moments = call.new_tensor({measures ? 3 * work.shape.outputs + 1 : 0}, at::kDouble);
  work.z = z.data_ptr();
  Tensor partials;
  if (measures) {
    partials = call.new_tensor({work.shape.outputs, work.tiling.stripes, 2}, at::kDouble);
    work.partials = static_cast<Sums<double>*>(partials.data_ptr());
    work.moments = moments.data_ptr<double>();
  }
  convolution.launch(work);
  return {z, moments};
}

// The results are those of ops/steps.h for the norm before it. The weight's gradient stands before any sums,
// which start with the gradient before the activation, in as many parts as the input has.
std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const Tensor& coefficients, at::TensorList parts, const Tensor& weight,
                             bool wide, const Tensor& grad, at::TensorList sums, bool training, double eps,
                             c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), parts, weight, {});
  convolution.normalize(operands, coefficients);
  Call& call = convolution.call;
  BackwardSteps steps(call, operands, call.backward_arguments(operands, {}, coefficients, {}, training, eps),
                      sums, wanted);
  TORCH_CHECK(!steps.resumes || sums.size() == 3, "these sums do not come from the first step");
  TORCH_CHECK(parts.empty() || steps.stops(), "the parts take their second steps themselves");
  std::vector<Tensor> gradients = sums.vec();
  if (!steps.resumes) {
    BackwardWork work = {};
    work.layer = steps.layer;
    gradients = convolution.launch_backward(work, weight, wide, grad);
    for (size_t index = 0; index < (steps.stops() ? gradients.size() : 1); ++index)
      steps.add_result(gradients[index]);
  }
  if (!steps.stops()) {
    steps.layer.dy = call.like_input("sums", gradients[1]);
    steps.layer.activation = {kIdentity, 0};
    call.run(steps.layer, kApply);
  }
  return steps.results();
}

// Gives the gradient of the gate's result, what `_gate_sums` gives for that, and the weight's gradient.
std::tuple<Tensor, Tensor, Tensor, Tensor> gated_backward(const OperandList& list, int64_t activation,
                                                          double parameter, const Tensor& coefficients,
                                                          const Tensor& gate, const Tensor& weight, bool wide,
                                                          const Tensor& grad) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), {}, weight, gate);
  convolution.normalize(operands, coefficients);
  const Call& call = convolution.call;
  const Shape& shape = convolution.product.shape;
  const Tensor dgate = call.new_tensor({shape.samples, shape.inputs}, weight.scalar_type());
  const Tensor sums = call.new_tensor({shape.samples, planes::kPlaneSums, shape.inputs}, at::kFloat);
  BackwardWork work = {};
  work.dgate = dgate.data_ptr(), work.plane_sums = sums.data_ptr<float>();
  const std::vector<Tensor> gradients = convolution.launch_backward(work, weight, wide, grad);
  return {gradients[1], dgate, sums, gradients[0]};
}

// For an input that no norm stands before. Gives the weight's gradient, and then the input's or each part's.
std::vector<Tensor> plain_backward(const Tensor& input, at::TensorList parts, const OptionalTensor& shortcut,
                                   bool strided, const Tensor& weight, bool wide, const Tensor& grad) {
  Convolution convolution(input, parts, weight, {});
  TORCH_CHECK(parts.empty() || !present(shortcut), "parts have no shortcut");
  BackwardWork work = {};
  Tensor dense;
  if (present(shortcut)) {
    at::DimVector sizes(input.sizes());
    for (int i = 2; i < 4 && strided; ++i) sizes[i] = ceil_div(sizes[i], 2);
    check_device("shortcut", *shortcut, input);
    TORCH_CHECK(shortcut->sizes() == at::IntArrayRef(sizes) && (!strided || input.dim() == 4),
                "a shortcut of shape ", shortcut->sizes(), " does not suit the input");
    dense = dense_and_aligned(*shortcut, input.scalar_type(), rows_format(input));
    work.shortcut = dense.const_data_ptr(), work.is_strided = strided;
    work.by_height = make_divider(input.size(2)), work.by_width = make_divider(input.size(3));
  }
  return convolution.launch_backward(work, weight, wide, grad);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_GRADIENT ", Tensor weight, bool wide, Tensor grad"
  library.def("_stored1x1(" FUSEDBN_OPERANDS
              ", Tensor? coefficients, Tensor[] parts, Tensor? gate, Tensor weight, bool measures) -> "
              "(Tensor, Tensor)");
  library.def("_stored1x1_backward" FUSEDBN_NORMALIZED ", Tensor[] parts" FUSEDBN_GRADIENT FUSEDBN_STEPS);
  library.def("_stored1x1_gated_backward" FUSEDBN_NORMALIZED ", Tensor gate" FUSEDBN_GRADIENT
              ") -> (Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "_stored1x1_plain_backward(Tensor input, Tensor[] parts, Tensor? shortcut, bool "
      "strided" FUSEDBN_GRADIENT ") -> Tensor[]");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_stored1x1", forward);
  library.impl("_stored1x1_backward", backward);
  library.impl("_stored1x1_gated_backward", gated_backward);
  library.impl("_stored1x1_plain_backward", plain_backward);
}

}  // namespace fusedbn::stored1x1
