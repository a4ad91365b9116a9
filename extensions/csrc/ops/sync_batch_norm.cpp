// The extension of sync_batch_norm: each direction in two halves, with the caller's collective between them.
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

Tensor rank_moments(const Tensor& input) {
  const Call call(input);
  const Tensor moments = call.new_tensor({3 * input.size(1) + 1}, at::kDouble);
  call.run(Forward{.x = call.x(), .training = true, .own_moments = moments.data_ptr<double>()},
           kReduce | kFinish);
  return moments;
}

// With `moments`, a row for each rank, it trains. Without, the buffers are the mean and the inverse
// deviation.
std::tuple<Tensor, Tensor, Tensor> pooled_forward(const Tensor& input, const OptionalTensor& residual,
                                                  int64_t activation, double parameter, bool for_backward,
                                                  const OptionalTensor& weight, const OptionalTensor& bias,
                                                  const OptionalTensor& moments, const OptionalTensor& mean,
                                                  const OptionalTensor& spread, const OptionalTensor& counter,
                                                  std::optional<double> momentum, double eps) {
  Call call(input);
  const Tensor y = call.new_like_input(), stats = call.new_stats(for_backward);
  const Tensor mask = call.new_mask(for_backward && present(residual) && activation == kRelu);
  Forward arguments = {.x = call.x(),
                       .residual = call.like_input("residual", residual),
                       .y = y.data_ptr(),
                       .mask = mask.numel() > 0 ? mask.data_ptr<uint8_t>() : nullptr,
                       .weight = call.per_channel("weight", weight),
                       .bias = call.per_channel("bias", bias),
                       .spread = present(moments) ? Spread::kVariance : Spread::kInvstd,
                       .training = present(moments),
                       .eps = eps,
                       .activation = make_activation(activation, parameter),
                       .stats = for_backward ? stats.data_ptr() : nullptr};
  if (present(moments)) {
    arguments.ranks = int(moments->size(0));
    check_buffer("moments", *moments, input, at::kDouble, arguments.ranks * (3 * input.size(1) + 1));
    arguments.ranks_moments = moments->const_data_ptr<double>();
  }
  bind_running_stats(arguments, call, input, {mean, spread, counter, momentum});
  call.run(arguments, kApply);
  return {y, stats, mask};
}

// The totals, dweight, dbias and, with a gate, the gradient after it.
std::vector<Tensor> rank_gradient_sums(const Tensor& grad, const Tensor& input, const Tensor& stats,
                                       const OptionalTensor& gate, const OptionalTensor& weight,
                                       int64_t activation, double parameter) {
  Call call(input);
  std::vector<Tensor> results = {call.new_tensor({2 * input.size(1) + 1}, at::kDouble),
                                 call.new_per_channel(weight), call.new_per_channel(weight)};
  Backward arguments = {.dy = call.like_input("grad_out", grad),
                        .x = call.x(),
                        .training = true,
                        .activation = make_activation(activation, parameter),
                        .dweight = call.per_channel("dweight", results[1]),
                        .dbias = call.per_channel("dbias", results[2]),
                        .totals = results[0].data_ptr<double>()};
  call.restore(arguments, stats, gate);
  if (present(gate)) arguments.dresidual = results.emplace_back(call.new_like_input()).data_ptr();
  call.run(arguments, kReduce | kFinish);
  return results;
}

Tensor pooled_input_gradient(const Tensor& grad, const Tensor& input, const Tensor& stats,
                             const Tensor& totals, int64_t activation, double parameter) {
  Call call(input);
  check_buffer("totals", totals, input, at::kDouble, 2 * input.size(1) + 1);
  const Tensor dx = call.new_like_input();
  Backward arguments = {.dy = call.like_input("grad_out", grad),
                        .x = call.x(),
                        .dx = dx.data_ptr(),
                        .training = true,
                        .activation = make_activation(activation, parameter),
                        .totals = totals.data_ptr<double>()};
  call.restore(arguments, stats, {});
  call.run(arguments, kApply);
  return dx;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("rank_moments(Tensor input) -> Tensor");
  library.def(
      "pooled_forward(Tensor input, Tensor? residual, int activation, float activation_parameter, bool "
      "for_backward, "
      "Tensor? weight, Tensor? bias, Tensor? moments, Tensor(a!)? mean, Tensor(b!)? spread, Tensor(c!)? "
      "counter, "
      "float? momentum, float eps) -> (Tensor, Tensor, Tensor)");
  library.def(
      "rank_gradient_sums(Tensor grad, Tensor input, Tensor stats, Tensor? gate, Tensor? weight, int "
      "activation, "
      "float activation_parameter) -> Tensor[]");
  library.def(
      "pooled_input_gradient(Tensor grad, Tensor input, Tensor stats, Tensor totals, int activation, "
      "float activation_parameter) -> Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("rank_moments", rank_moments);
  library.impl("pooled_forward", pooled_forward);
  library.impl("rank_gradient_sums", rank_gradient_sums);
  library.impl("pooled_input_gradient", pooled_input_gradient);
}

}  // namespace fusedbn
