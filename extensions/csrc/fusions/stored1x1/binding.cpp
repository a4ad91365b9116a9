// The operators of fusedbn/_fusions/stored1x1.py.
#include <ATen/ops/empty.h>

#include "fusions/stored1x1/arguments.h"
#include "ops/library.h"
#include "ops/steps.h"

namespace fusedbn::stored1x1 {
namespace {

// The kernels count rows, a tile past the last, and planes in int.
constexpr int64_t kMaxRows = INT32_MAX - (1 << 20), kMaxChannels = 1 << 15, kMaxPlanes = 1 << 30;

// One call's input and weight.
class Convolution {
 public:
  Convolution(const Tensor& input, const Tensor& weight, const OptionalTensor& gate)
      : call(input, rows_format(input)) {
    const Tensor& x = call.dense_input();
    const int64_t inputs = x.size(1), outputs = weight.dim() == x.dim() ? weight.size(0) : 0;
    const int64_t rows = x.numel() / inputs, samples = present(gate) ? x.size(0) : 1;
    const auto suits = [](int64_t channels) { return channels % 8 == 0 && channels <= kMaxChannels; };
    TORCH_CHECK(x.element_size() == 2 && x.dim() >= 4 && x.dim() <= 5 && suits(inputs) && outputs > 0 &&
                    suits(outputs) && weight.size(1) == inputs && rows <= kMaxRows &&
                    samples * inputs <= kMaxPlanes,
                "the kernels take no ", x.scalar_type(), " input of shape ", x.sizes(),
                " with a weight of shape ", weight.sizes());
    product = {.shape = {int(samples), int(rows / samples), int(inputs), int(outputs)},
               .x = call.x(),
               .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), outputs * inputs)};
    if (present(gate)) product.gate = call.saved_buffer("gate", *gate, x.scalar_type(), samples * inputs);
  }

  Call call;
  Product product;

  void normalize(const Operands& operands, const OptionalTensor& coefficients) {
    TORCH_CHECK(present(coefficients) || !product.gate, "a gate needs the coefficients of a norm");
    product.stats = call.saved_stats("coefficients", coefficients);
    product.activation = operands.activation;
  }
  at::DimVector result_sizes() const {
    at::DimVector sizes(call.dense_input().sizes());
    sizes[1] = product.shape.outputs;
    return sizes;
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

  // Gives the weight's gradient, in float32 if `wide`. `work` has only the places for the other results yet.
  Tensor launch_backward(BackwardWork work, const Tensor& weight, bool wide, const Tensor& grad) {
    const Tensor& x = call.dense_input();
    const Shape& shape = product.shape;
    check_device("grad_out", grad, x);
    TORCH_CHECK(grad.sizes() == at::IntArrayRef(result_sizes()),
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
    launch(work);
    return dweight;
  }
};

// Gives z, and if it `measures` the moments of z. Without coefficients, the input is convolved as it is.
std::tuple<Tensor, Tensor> forward(const OperandList& list, int64_t activation, double parameter,
                                   const OptionalTensor& coefficients, const OptionalTensor& gate,
                                   const Tensor& weight, bool measures) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), weight, gate);
  convolution.normalize(operands, coefficients);
  const Call& call = convolution.call;
  const Tensor& x = call.dense_input();
  ForwardWork work = {convolution.product, make_divider(convolution.product.shape.positions)};
  work.tiling = forward_tiling(work.shape, convolution.limits(), Convolution::forced());
  const Tensor z = at::empty(convolution.result_sizes(), x.options(), rows_format(x));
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
// which start with the gradient of the norm's result.
std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const Tensor& coefficients, const Tensor& weight, bool wide, const Tensor& grad,
                             at::TensorList sums, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), weight, {});
  convolution.normalize(operands, coefficients);
  Call& call = convolution.call;
  BackwardSteps steps(call, operands, call.backward_arguments(operands, {}, coefficients, {}, training, eps),
                      sums, wanted);
  TORCH_CHECK(!steps.resumes || sums.size() == 3, "these sums do not come from the first step");
  const Tensor dy = steps.resumes ? sums[1] : call.new_like_input();
  if (!steps.resumes) {
    BackwardWork work = {};
    work.dy = dy.data_ptr(), work.layer = steps.layer;
    steps.add_result(convolution.launch_backward(work, weight, wide, grad));
  }
  if (!steps.stops()) {
    steps.layer.dy = call.like_input("sums", dy);
    call.run(steps.layer, kApply);
  }
  return steps.results(dy);
}

// Gives the gradient of the gate's result, what `_gate_sums` gives for that, and the weight's gradient.
std::tuple<Tensor, Tensor, Tensor, Tensor> gated_backward(const OperandList& list, int64_t activation,
                                                          double parameter, const Tensor& coefficients,
                                                          const Tensor& gate, const Tensor& weight, bool wide,
                                                          const Tensor& grad) {
  const Operands operands(list, activation, parameter);
  Convolution convolution(operands.input(), weight, gate);
  convolution.normalize(operands, coefficients);
  const Call& call = convolution.call;
  const Shape& shape = convolution.product.shape;
  const Tensor dy = call.new_like_input();
  const Tensor dgate = call.new_tensor({shape.samples, shape.inputs}, dy.scalar_type());
  const Tensor sums = call.new_tensor({shape.samples, planes::kPlaneSums, shape.inputs}, at::kFloat);
  BackwardWork work = {};
  work.dy = dy.data_ptr(), work.dgate = dgate.data_ptr(), work.plane_sums = sums.data_ptr<float>();
  return {dy, dgate, sums, convolution.launch_backward(work, weight, wide, grad)};
}

// For an input that no norm stands before. Gives its gradient and the weight's.
std::tuple<Tensor, Tensor> plain_backward(const Tensor& input, const OptionalTensor& shortcut,
                                          const Tensor& weight, bool wide, const Tensor& grad) {
  Convolution convolution(input, weight, {});
  const Tensor dy = convolution.call.new_like_input();
  BackwardWork work = {};
  work.dy = dy.data_ptr(), work.shortcut = convolution.call.like_input("shortcut", shortcut);
  return {dy, convolution.launch_backward(work, weight, wide, grad)};
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_GRADIENT ", Tensor weight, bool wide, Tensor grad"
  library.def("_stored1x1(" FUSEDBN_OPERANDS
              ", Tensor? coefficients, Tensor? gate, Tensor weight, bool measures) -> (Tensor, Tensor)");
  library.def("_stored1x1_backward" FUSEDBN_NORMALIZED FUSEDBN_GRADIENT FUSEDBN_STEPS);
  library.def("_stored1x1_gated_backward" FUSEDBN_NORMALIZED ", Tensor gate" FUSEDBN_GRADIENT
              ") -> (Tensor, Tensor, Tensor, Tensor)");
  library.def("_stored1x1_plain_backward(Tensor input, Tensor? shortcut" FUSEDBN_GRADIENT
              ") -> (Tensor, Tensor)");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_stored1x1", forward);
  library.impl("_stored1x1_backward", backward);
  library.impl("_stored1x1_gated_backward", gated_backward);
  library.impl("_stored1x1_plain_backward", plain_backward);
}

}  // namespace fusedbn::stored1x1
