// The layer in three operators: the moments, their finishing, and the consumer that stores the result.
#include "ops/steps.h"

#include "ops/library.h"

namespace fusedbn {
namespace {

int64_t moments_size(const Tensor& input) { return 3 * input.size(1) + 1; }

Tensor moments(const Tensor& input) {
  const Call call(input);
  const Tensor result = call.new_tensor({moments_size(input)}, at::kDouble);
  call.run(Forward{.x = call.x(), .training = true, .own_moments = result.data_ptr<double>()},
           kReduce | kFinish);
  return result;
}

Forward finishing(Call& call, const Operands& operands, const Tensor& coefficients, bool training, double eps,
                  at::ArrayRef<double> limits) {
  const Tensor nothing = call.new_stats(false);
  Forward arguments = call.forward_arguments(operands, {nothing, coefficients, nothing}, training, eps);
  bind_limits(arguments, limits);
  return arguments;
}

// With `moments`, a row for each part of the batch, it moves the buffers. Without, it only reads them.
Tensor finish(const OperandList& list, int64_t activation, double parameter, const OptionalTensor& moments,
              const OptionalTensor& mean, const OptionalTensor& spread, const OptionalTensor& counter,
              std::optional<double> momentum, double eps, at::ArrayRef<double> limits) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input());
  const Tensor coefficients = call.new_stats(true);
  Forward arguments = finishing(call, operands, coefficients, present(moments), eps, limits);
  if (present(moments)) {
    arguments.ranks = int(moments->size(0));
    arguments.ranks_moments = static_cast<double*>(call.saved_buffer(
        "moments", *moments, at::kDouble, arguments.ranks * moments_size(operands.input())));
  }
  call.bind_running_stats(arguments, {mean, spread, counter, momentum});
  call.finish(arguments);
  return coefficients;
}

Tensor finish_running(const OperandList& list, int64_t activation, double parameter,
                      const OptionalTensor& mean, const OptionalTensor& spread, double eps,
                      at::ArrayRef<double> limits) {
  return finish(list, activation, parameter, {}, mean, spread, {}, 0, eps, limits);
}

// `moments` and then `finish`, in one launch.
Tensor measure(const OperandList& list, int64_t activation, double parameter, const OptionalTensor& mean,
               const OptionalTensor& spread, const OptionalTensor& counter, std::optional<double> momentum,
               double eps, at::ArrayRef<double> limits) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input());
  check_batch_size(operands.input());
  const Tensor coefficients = call.new_stats(true);
  Forward arguments = finishing(call, operands, coefficients, true, eps, limits);
  call.bind_running_stats(arguments, {mean, spread, counter, momentum});
  call.run(arguments, kReduce | kFinish);
  return coefficients;
}

// Gives y, and for backward any mask.
std::tuple<Tensor, Tensor> store(const OperandList& list, int64_t activation, double parameter,
                                 const Tensor& coefficients, bool for_backward) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input());
  const Tensor y = call.new_like_input(), mask = call.new_mask(operands, for_backward);
  Forward arguments = call.forward_arguments(operands, {y, call.new_stats(false), mask}, true, 0);
  arguments.stats = call.saved_stats("coefficients", coefficients);
  call.run(arguments, kApply);
  return {y, mask};
}

// With a mean and an inverse deviation in place of the coefficients, as Apex's functions have them.
Tensor store_with(const OperandList& list, int64_t activation, double parameter, const Tensor& mean,
                  const Tensor& invstd) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input());
  const ForwardResults results = call.new_results(operands, false);
  Forward arguments = call.forward_arguments(operands, results, false, 0);
  arguments.spread = Spread::kInvstd;
  call.bind_running_stats(arguments, {mean, invstd, {}, 0});
  call.run(arguments, kApply);
  return std::get<0>(results);
}

std::vector<Tensor> store_backward(const OperandList& list, int64_t activation, double parameter,
                                   const Tensor& coefficients, const OptionalTensor& mask, const Tensor& grad,
                                   at::TensorList sums, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input(), format_of_mask(operands.input(), mask));
  const bool is_filtered = sums.size() > 1;
  BackwardSteps steps(
      call, operands,
      call.backward_arguments(operands, is_filtered ? sums[0] : grad, coefficients, mask, training, eps),
      sums, wanted);
  Backward& layer = steps.layer;
  if (is_filtered) layer.mask = nullptr, layer.residual = nullptr, layer.activation = {kIdentity, 0};
  const Tensor filtered = layer.mask || layer.residual ? call.new_like_input() : Tensor();
  if (filtered.defined()) layer.dresidual = filtered.data_ptr();
  call.run(layer, (steps.resumes ? 0 : kReduce | kFinish) | (steps.stops() ? 0 : kApply));
  return steps.results(filtered);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_FINISHING ", float eps, float[] limits) -> Tensor"
  library.def("_moments(Tensor input) -> Tensor");
  library.def("_finish(" FUSEDBN_OPERANDS ", Tensor? moments, " FUSEDBN_MOVED_STATS FUSEDBN_FINISHING);
  library.def("_finish_running(" FUSEDBN_OPERANDS
              ", Tensor? running_mean, Tensor? running_spread" FUSEDBN_FINISHING);
  library.def("_measure(" FUSEDBN_OPERANDS ", " FUSEDBN_MOVED_STATS FUSEDBN_FINISHING);
  library.def("_store" FUSEDBN_NORMALIZED ", bool for_backward) -> (Tensor, Tensor)");
  library.def("_store_with(" FUSEDBN_OPERANDS ", Tensor mean, Tensor invstd) -> Tensor");
  library.def("_store_backward" FUSEDBN_NORMALIZED ", Tensor? mask, Tensor grad" FUSEDBN_STEPS);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_moments", moments);
  library.impl("_finish", finish);
  library.impl("_finish_running", finish_running);
  library.impl("_measure", measure);
  library.impl("_store", store);
  library.impl("_store_with", store_with);
  library.impl("_store_backward", store_backward);
}

}  // namespace fusedbn
