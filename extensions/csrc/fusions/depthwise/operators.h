// The operators of fusedbn/_fusions/depthwise.py, for one dimension or for two.
//
// A `Convolution` is made from the input, the weight, the stride and the padding, and refuses those that its
// kernels do not take. It gives their memory format and tiling and the result's sizes, and launches them. Its
// `taps` are the weights of a channel whose gradients the kernels add up.
#pragma once

#include <ATen/ops/empty.h>

#include "fusions/depthwise/work.h"
#include "fusions/gate/arguments.h"
#include "ops/library.h"
#include "ops/steps.h"

#define FUSEDBN_CONVOLUTION \
  "(" FUSEDBN_OPERANDS ", Tensor? coefficients, Tensor weight, int stride, int[] padding"
#define FUSEDBN_DEPTHWISE FUSEDBN_CONVOLUTION ", Tensor? bias, bool measures) -> (Tensor, Tensor)"
#define FUSEDBN_DEPTHWISE_BACKWARD                                                                      \
  FUSEDBN_CONVOLUTION                                                                                   \
  ", Tensor? z, int after_activation, float after_parameter, Tensor grad, Tensor? after_coefficients, " \
  "Tensor? after_totals, Tensor? plane_sums, Tensor? mean_grad" FUSEDBN_STEPS

namespace fusedbn::depthwise {

inline void check_types(const Tensor& x, const Tensor& weight) {
  check_input(x);
  check_device("conv_weight", weight, x);
  TORCH_CHECK(x.scalar_type() != at::kDouble && weight.scalar_type() == x.scalar_type(),
              "the kernels take no ", x.scalar_type(), " input with a ", weight.scalar_type(), " weight");
}

inline Choice forced_choice() { return current_inspection() ? current_inspection()->forced : Choice{}; }

template <class Convolution, class Work>
void launch_for(const Tensor& x, const Convolution& convolution, const Work& work) {
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  with_element_type(x.scalar_type(), [&]<class T>(T) {
    if constexpr (sizeof(T) < 8) convolution.template launch<T>(work, current_stream(x.device()));
  });
}

// Gives z, and if it `measures` the moments of z. Without coefficients, the input is convolved as it is.
template <class Convolution>
std::tuple<Tensor, Tensor> forward(const OperandList& list, int64_t activation, double parameter,
                                   const OptionalTensor& coefficients, const Tensor& weight, int64_t stride,
                                   at::IntArrayRef padding, const OptionalTensor& bias, bool measures) {
  const Operands operands(list, activation, parameter);
  const Convolution convolution(operands.input(), weight, stride, padding);
  Call call(operands.input(), Convolution::kFormat);
  const Tensor& x = call.dense_input();
  const int64_t channels = weight.size(0);
  const Tensor z = at::empty(convolution.result_sizes(), x.options(), Convolution::kFormat);
  const Tensor moments = call.new_tensor({measures ? 3 * channels + 1 : 0}, at::kDouble);
  ForwardWorkOf<typename Convolution::Tiling> work = {
      .tiling = convolution.tiling(x, false, false),
      .x = call.x(),
      .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), weight.numel()),
      .bias = present(bias) ? call.saved_buffer("conv_bias", *bias, x.scalar_type(), channels) : nullptr,
      .stats = call.saved_stats("coefficients", coefficients),
      .activation = operands.activation,
      .z = z.data_ptr()};
  Tensor partials;
  if (measures) {
    partials = call.new_tensor({channels, work.tiling.teams(), sizeof(PivotedSums)}, at::kByte);
    work.partials = static_cast<PivotedSums*>(partials.data_ptr());
    work.moments = moments.data_ptr<double>();
  }
  launch_for(x, convolution, work);
  return {z, moments};
}

// Without `z`, `grad` is the gradient of z. With it, `grad` is that of the result of the norm after it, whose
// first step has given the `after_totals`, and with a gate the `plane_sums`.
//
// The results are those of ops/steps.h for the norm before it, with the weight's gradient before any sums.
template <class Convolution>
std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const OptionalTensor& coefficients, const Tensor& weight, int64_t stride,
                             at::IntArrayRef padding, const OptionalTensor& z, int64_t after_activation,
                             double after_parameter, const Tensor& grad,
                             const OptionalTensor& after_coefficients, const OptionalTensor& after_totals,
                             const OptionalTensor& plane_sums, const OptionalTensor& mean_grad,
                             at::TensorList sums, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  const Convolution convolution(operands.input(), weight, stride, padding);
  Call call(operands.input(), Convolution::kFormat);
  const Tensor& x = call.dense_input();
  const int channels = int(x.size(1));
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
  TORCH_CHECK(grad.sizes() == at::IntArrayRef(convolution.result_sizes()),
              "grad_out does not have the output's shape: ", grad.sizes());
  Call after(grad.to(x.scalar_type()), Convolution::kFormat);
  const Tensor filtered = normalizes || steps.stops() ? call.new_like_input() : Tensor();
  const Tensor dweight = new_weight_gradient(weight);
  BackwardWorkOf<typename Convolution::Tiling> work = {
      .tiling = convolution.tiling(x, true, present(z)),
      .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), weight.numel()),
      .before = steps.layer,
      .channels = {.channels = channels, .count = count_of(double(x.numel() / channels))},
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
        static_cast<double*>(call.saved_buffer("totals", *after_totals, at::kDouble, 2 * grad.size(1) + 1));
  }
  work.after.dy = after.x();
  work.after.x = after.like_input("z", z);
  const int64_t planes = x.size(0) * channels;
  if (present(plane_sums)) {
    static_assert(planes::kGate == 0);
    TORCH_CHECK(Convolution::kFormat == at::MemoryFormat::ChannelsLast,
                "only channels-last input has a gate");
    work.gates = static_cast<float*>(
        call.saved_buffer("plane_sums", *plane_sums, at::kFloat, planes * planes::kPlaneSums));
    work.gate_pitch = int64_t(planes::kPlaneSums) * channels;
    work.dmean =
        present(mean_grad) ? call.saved_buffer("mean_grad", *mean_grad, x.scalar_type(), planes) : nullptr;
    work.share = 1.f / float(grad.numel() / planes);
  }
  const Tensor partials =
      call.new_tensor({convolution.taps() + 2, channels, work.tiling.teams()}, at::kFloat);
  work.partials = partials.data_ptr<float>();
  launch_for(x, convolution, work);
  if (normalizes && !steps.stops()) take_second_step(filtered);
  steps.add_result(dweight);
  return steps.results(filtered);
}

}  // namespace fusedbn::depthwise
