// The operators of fusedbn/_fusions/depthwise.py.
#include <ATen/ops/empty.h>

#include "fusions/depthwise/arguments.h"
#include "fusions/gate/arguments.h"
#include "ops/library.h"
#include "ops/steps.h"

namespace fusedbn::depthwise {
namespace {

// The kernels count rows, channels and the bytes of a row in 32 bits.
constexpr int64_t kMaxRows = 1 << 29, kMaxChannels = 1 << 19, kMaxRowElements = 1 << 29;

Shape shape_of(const Tensor& x, const Tensor& weight, int64_t stride, at::IntArrayRef padding) {
  check_input(x);
  check_device("conv_weight", weight, x);
  TORCH_CHECK(x.scalar_type() != at::kDouble && weight.scalar_type() == x.scalar_type(),
              "the kernels take no ", x.scalar_type(), " input with a ", weight.scalar_type(), " weight");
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

std::array<int64_t, 4> result_sizes(const Shape& shape) {
  return {shape.samples, shape.channels, shape.output[0], shape.output[1]};
}

Tiling tiling_of(const Tensor& x, const Shape& shape, bool backward, bool reads_result) {
  const Inspection* const inspection = current_inspection();
  return make_tiling(shape, backward, reads_result, planning_limits(x.device()),
                     inspection ? inspection->forced : Choice{});
}

template <size_t Index = 0, class Work>
void launch(const Work& work, const Tensor& x, const Shape& shape) {
  if constexpr (Index + 1 < std::size(kWindows)) {
    if (shape.window != kWindows[Index]) return launch<Index + 1>(work, x, shape);
  }
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  with_element_type(x.scalar_type(), [&]<class T>(T) {
    if constexpr (sizeof(T) < 8)
      Kernels<T, kWindows[Index]>::launch(work, shape.stride, current_stream(x.device()));
  });
}

// Gives z, and if it `measures` the moments of z. Without coefficients, the input is convolved as it is.
std::tuple<Tensor, Tensor> forward(const OperandList& list, int64_t activation, double parameter,
                                   const OptionalTensor& coefficients, const Tensor& weight, int64_t stride,
                                   at::IntArrayRef padding, const OptionalTensor& bias, bool measures) {
  const Operands operands(list, activation, parameter);
  const Shape shape = shape_of(operands.input(), weight, stride, padding);
  Call call(operands.input(), at::MemoryFormat::ChannelsLast);
  const Tensor& x = call.dense_input();
  const Tensor z = at::empty(result_sizes(shape), x.options(), at::MemoryFormat::ChannelsLast);
  const Tensor moments = call.new_tensor({measures ? 3 * shape.channels + 1 : 0}, at::kDouble);
  ForwardWork work = {.tiling = tiling_of(x, shape, false, false),
                      .x = call.x(),
                      .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), weight.numel()),
                      .bias = present(bias)
                                  ? call.saved_buffer("conv_bias", *bias, x.scalar_type(), shape.channels)
                                  : nullptr,
                      .stats = call.saved_stats("coefficients", coefficients),
                      .activation = operands.activation,
                      .z = z.data_ptr()};
  Tensor partials;
  if (measures) {
    partials = call.new_tensor({shape.channels, work.tiling.teams(), sizeof(PivotedSums)}, at::kByte);
    work.partials = static_cast<PivotedSums*>(partials.data_ptr());
    work.moments = moments.data_ptr<double>();
  }
  launch(work, x, shape);
  return {z, moments};
}

// Without `z`, `grad` is the gradient of z. With it, `grad` is that of the result of the norm after it, whose
// first step has given the `after_totals`, and with a gate the `plane_sums`.
//
// The results are those of ops/steps.h for the norm before it, with the weight's gradient before any sums.
std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const OptionalTensor& coefficients, const Tensor& weight, int64_t stride,
                             at::IntArrayRef padding, const OptionalTensor& z, int64_t after_activation,
                             double after_parameter, const Tensor& grad,
                             const OptionalTensor& after_coefficients, const OptionalTensor& after_totals,
                             const OptionalTensor& plane_sums, const OptionalTensor& mean_grad,
                             at::TensorList sums, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  const Shape shape = shape_of(operands.input(), weight, stride, padding);
  Call call(operands.input(), at::MemoryFormat::ChannelsLast);
  const Tensor& x = call.dense_input();
  const bool normalizes = present(coefficients);
  BackwardSteps steps(call, operands,
                      normalizes ? call.backward_arguments(operands, {}, *coefficients, {}, training, eps)
                                 : Backward{.x = call.x()},
                      sums, wanted);
  const auto take_second_step = [&](const Tensor& filtered) {
    steps.layer.dy = call.like_input("sums", filtered);
    steps.layer.activation = {kIdentity, 0};
    call.run(steps.layer, kApply);
  };
  if (steps.resumes) {
    TORCH_CHECK(normalizes && sums.size() == 3, "these sums do not come from the first step");
    take_second_step(sums[1]);
    return steps.results();
  }

  check_device("grad_out", grad, x);
  TORCH_CHECK(grad.sizes() == at::IntArrayRef(result_sizes(shape)),
              "grad_out does not have the output's shape: ", grad.sizes());
  Call after(grad.to(x.scalar_type()), at::MemoryFormat::ChannelsLast);
  const Tensor filtered = normalizes || steps.stops() ? call.new_like_input() : Tensor();
  const Tensor dweight = new_weight_gradient(weight);
  BackwardWork work = {
      .tiling = tiling_of(x, shape, true, present(z)),
      .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), weight.numel()),
      .before = steps.layer,
      .channels = {.channels = shape.channels, .count = count_of(double(x.numel() / shape.channels))},
      .dweight = dweight.data_ptr()};
  if (filtered.defined()) work.before.dx = filtered.data_ptr();
  if (present(z)) {
    TORCH_CHECK(present(after_coefficients) && present(after_totals),
                "z needs its norm's coefficients and totals");
    OperandList alone;
    alone.resize(kOperands);
    alone.set(kInput, z);
    work.after = after.backward_arguments({alone, after_activation, after_parameter}, {}, *after_coefficients,
                                          {}, true, 0);
    work.after.totals =
        static_cast<double*>(call.saved_buffer("totals", *after_totals, at::kDouble, 2 * shape.channels + 1));
  }
  work.after.dy = after.x();
  work.after.x = after.like_input("z", z);
  const int64_t planes = int64_t(shape.samples) * shape.channels;
  if (present(plane_sums)) {
    static_assert(planes::kGate == 0);
    work.gates = static_cast<float*>(
        call.saved_buffer("plane_sums", *plane_sums, at::kFloat, planes * planes::kPlaneSums));
    work.gate_pitch = int64_t(planes::kPlaneSums) * shape.channels;
    work.dmean =
        present(mean_grad) ? call.saved_buffer("mean_grad", *mean_grad, x.scalar_type(), planes) : nullptr;
    work.share = 1.f / (float(shape.output[0]) * shape.output[1]);
  }
  const Tensor partials =
      call.new_tensor({shape.window * shape.window + 2, shape.channels, work.tiling.teams()}, at::kFloat);
  work.partials = partials.data_ptr<float>();
  launch(work, x, shape);
  if (normalizes && !steps.stops()) take_second_step(filtered);
  steps.add_result(dweight);
  return steps.results(filtered);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_CONVOLUTION \
  "(" FUSEDBN_OPERANDS ", Tensor? coefficients, Tensor weight, int stride, int[] padding"
  library.def("_depthwise" FUSEDBN_CONVOLUTION ", Tensor? bias, bool measures) -> (Tensor, Tensor)");
  library.def(
      "_depthwise_backward" FUSEDBN_CONVOLUTION
      ", Tensor? z, int after_activation, float after_parameter, Tensor grad, Tensor? after_coefficients, "
      "Tensor? after_totals, Tensor? plane_sums, Tensor? mean_grad" FUSEDBN_STEPS);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_depthwise", forward);
  library.impl("_depthwise_backward", backward);
}

}  // namespace fusedbn::depthwise
