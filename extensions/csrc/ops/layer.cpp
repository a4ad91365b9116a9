// The layer's forward and backward on real tensors.
#include "ops/layer.h"

#include "ops/library.h"

namespace fusedbn {
namespace {

RenormLimits make_limits(at::ArrayRef<double> limits) {
  if (limits.empty()) return {};
  if (limits.size() == 2) return {1 / limits[0], limits[0], limits[1]};
  TORCH_CHECK_VALUE(limits.size() == 5, "limits must hold 0, 2 or 5 numbers");
  return {1 / limits[0], limits[0], limits[1], true, limits[2], limits[3], limits[4]};
}

template <bool Training>
std::tuple<Tensor, Tensor, Tensor> forward(const Tensor& input, const OptionalTensor& residual,
                                           int64_t activation, double activation_parameter, bool for_backward,
                                           const OptionalTensor& weight, const OptionalTensor& bias,
                                           const OptionalTensor& pre_scale, const OptionalTensor& pre_bias,
                                           const OptionalTensor& running_mean,
                                           const OptionalTensor& running_spread,
                                           const OptionalTensor& counter, std::optional<double> momentum,
                                           double eps, at::ArrayRef<double> limits) {
  Call call(input);
  TORCH_CHECK_VALUE(!Training || input.numel() > input.size(1),
                    "Expected more than 1 value per channel when training, got input size ", input.sizes());
  const Tensor y = call.new_like_input(), stats = call.new_stats(for_backward);
  const Tensor mask = call.new_mask(for_backward && present(residual) && activation == kRelu);
  Forward arguments = {.x = call.x(),
                       .residual = call.like_input("residual", residual),
                       .y = y.data_ptr(),
                       .mask = mask.numel() > 0 ? mask.data_ptr<uint8_t>() : nullptr,
                       .weight = call.per_channel("weight", weight),
                       .bias = call.per_channel("bias", bias),
                       .pre_scale = call.per_channel("scale", pre_scale),
                       .pre_bias = call.per_channel("linear_bias", pre_bias),
                       .spread = limits.empty() ? Spread::kVariance : Spread::kStd,
                       .training = Training,
                       .eps = eps,
                       .limits = make_limits(limits),
                       .activation = make_activation(activation, activation_parameter),
                       .stats = for_backward ? stats.data_ptr() : nullptr};
  bind_running_stats(arguments, call, input, {running_mean, running_spread, counter, momentum});
  call.run(arguments, Training ? kReduce | kFinish | kApply : kApply);
  return {y, stats, mask};
}

std::vector<Tensor> backward(const Tensor& grad, const Tensor& input, const Tensor& stats,
                             const OptionalTensor& gate, const OptionalTensor& weight,
                             const OptionalTensor& pre_scale, const OptionalTensor& pre_bias, bool training,
                             double eps, int64_t activation, double activation_parameter,
                             c10::List<bool> wanted) {
  TORCH_CHECK(wanted.size() == kOperands && (!wanted[kResidual] || present(gate)), "invalid gradient flags");
  Call call(input);
  Backward arguments = {.dy = call.like_input("grad_out", grad),
                        .x = call.x(),
                        .weight = call.per_channel("weight", weight),
                        .pre_scale = call.per_channel("scale", pre_scale),
                        .pre_bias = call.per_channel("linear_bias", pre_bias),
                        .training = training,
                        .eps = eps,
                        .activation = make_activation(activation, activation_parameter)};
  call.restore(arguments, stats, gate);
  std::vector<Tensor> results;
  if (wanted[kInput]) arguments.dx = results.emplace_back(call.new_like_input()).data_ptr();
  if (wanted[kResidual]) arguments.dresidual = results.emplace_back(call.new_like_input()).data_ptr();
  const auto gradient_of = [&](Operand operand, const OptionalTensor& like) {
    return wanted[operand] ? call.per_channel("gradient", results.emplace_back(call.new_per_channel(like)))
                           : ChannelVector{};
  };
  arguments.dweight = gradient_of(kWeight, weight);
  arguments.dbias = gradient_of(kBias, weight);
  arguments.dpre_scale = gradient_of(kPreScale, pre_scale);
  arguments.dpre_bias = gradient_of(kPreBias, pre_bias);
  const bool only_dx = wanted[kInput] && results.size() == 1;
  const bool reduces = training || present(gate) || !only_dx;
  call.run(arguments, (reduces ? kReduce | kFinish : 0) | (wanted[kInput] ? kApply : 0));
  return results;
}

std::string forward_schema(const std::string& name, const std::string& buffers) {
  return name +
         "(Tensor input, Tensor? residual, int activation, float activation_parameter, bool for_backward, "
         "Tensor? weight, Tensor? bias, Tensor? pre_scale, Tensor? pre_bias, " +
         buffers + ", float? momentum, float eps, float[] limits) -> (Tensor, Tensor, Tensor)";
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def(
      forward_schema("_train", "Tensor(a!)? running_mean, Tensor(b!)? running_spread, Tensor(c!)? counter")
          .c_str());
  library.def(
      forward_schema("_evaluate", "Tensor? running_mean, Tensor? running_spread, Tensor? counter").c_str());
  library.def(
      "_backward(Tensor grad, Tensor input, Tensor stats, Tensor? gate, Tensor? weight, Tensor? pre_scale, "
      "Tensor? pre_bias, bool training, float eps, int activation, float activation_parameter, bool[] "
      "wanted) "
      "-> Tensor[]");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_train", forward<true>);
  library.impl("_evaluate", forward<false>);
  library.impl("_backward", backward);
}

}  // namespace fusedbn
