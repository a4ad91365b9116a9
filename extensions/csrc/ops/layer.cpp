// The layer's forward and backward on real tensors.
#include "ops/layer.h"

#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

template <bool Training>
ForwardResults forward(const OperandList& list, int64_t activation, double parameter, bool for_backward,
                       const OptionalTensor& running_mean, const OptionalTensor& running_spread,
                       const OptionalTensor& counter, std::optional<double> momentum, double eps,
                       at::ArrayRef<double> limits) {
  const Operands operands(list, activation, parameter, /*takes_first=*/true);
  Call call(operands.input());
  if (Training) check_batch_size(operands.input());
  const ForwardResults results = call.new_results(operands, for_backward);
  Forward arguments = call.forward_arguments(operands, results, Training, eps);
  if (operands.activation.comes_first()) std::swap(arguments.pre_bias, arguments.first_bias);
  bind_limits(arguments, limits);
  call.bind_running_stats(arguments, {running_mean, running_spread, counter, momentum});
  call.run(arguments, Training ? kReduce | kFinish | kApply : kApply);
  return results;
}

std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const Tensor& grad, const OptionalTensor& second_grad, const Tensor& stats,
                             const OptionalTensor& mask, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter, /*takes_first=*/true);
  const bool filtered = present(mask) || operands.has(kResidual) || present(second_grad);
  TORCH_CHECK(wanted.size() == kOperands && (!wanted[kResidual] || filtered), "invalid gradient flags");
  Call call(operands.input(), format_of_mask(operands.input(), mask));
  Backward arguments = call.backward_arguments(operands, grad, stats, mask, training, eps);
  arguments.second_dy = call.like_input("grad_out", second_grad);
  std::vector<Tensor> results;
  // Before an activation, the bias's gradient is the sum of dx, and no longer follows from the kernel's sums.
  const bool first = operands.activation.comes_first(), sums_dx = first && wanted[kPreBias];
  if (first) arguments.stats[kShift] = arguments.pre_bias;
  const Tensor dx = wanted[kInput] || sums_dx ? call.new_like_input() : Tensor();
  if (dx.defined()) arguments.dx = dx.data_ptr();
  if (wanted[kInput]) results.push_back(dx);
  call.add_channel_gradients(arguments, operands, wanted, results);
  if (wanted[kResidual]) arguments.dresidual = results.emplace_back(call.new_like_input()).data_ptr();
  const bool only_dx = wanted[kInput] && results.size() == 1;
  const bool reduces = training || filtered || !only_dx;
  call.run(arguments, (reduces ? kReduce | kFinish : 0) | (dx.defined() ? kApply : 0));
  if (sums_dx) {
    std::vector<int64_t> others = {0};
    for (int64_t dim = 2; dim < dx.dim(); ++dim) others.push_back(dim);
    results.back() = dx.sum(others, false, results.back().scalar_type());
  }
  return results;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_train" FUSEDBN_FORWARD_SCHEMA(FUSEDBN_MOVED_STATS));
  library.def("_evaluate" FUSEDBN_FORWARD_SCHEMA(FUSEDBN_FROZEN_STATS));
  library.def("_backward" FUSEDBN_BACKWARD_SCHEMA);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_train", forward<true>);
  library.impl("_evaluate", forward<false>);
  library.impl("_backward", backward);
}

}  // namespace fusedbn
