// The extension of sync_batch_norm: each direction in two steps, with the caller's collective between them.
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
ForwardResults pooled_forward(const OperandList& list, int64_t activation, double parameter,
                              bool for_backward, const OptionalTensor& moments, const OptionalTensor& mean,
                              const OptionalTensor& spread, const OptionalTensor& counter,
                              std::optional<double> momentum, double eps, at::ArrayRef<double> limits) {
  const Operands operands(list, activation, parameter);
  const Tensor& input = operands.input();
  Call call(input);
  const ForwardResults results = call.new_results(operands, for_backward);
  Forward arguments = call.forward_arguments(operands, results, present(moments), eps);
  arguments.spread = Spread::kInvstd;
  if (present(moments)) {
    bind_limits(arguments, limits);
    arguments.ranks = int(moments->size(0));
    arguments.ranks_moments = static_cast<double*>(
        call.saved_buffer("moments", *moments, at::kDouble, arguments.ranks * (3 * input.size(1) + 1)));
  }
  call.bind_running_stats(arguments, {mean, spread, counter, momentum});
  // Every block of Renorm needs the running statistics, and here none waits for the block that moves them.
  Tensor mean_before, spread_before;
  if (!limits.empty() && present(mean)) {
    arguments.running_mean = call.per_channel("running_mean", mean_before = mean->clone());
    arguments.running_spread = call.per_channel("running_std", spread_before = spread->clone());
  }
  call.run(arguments, kApply);
  return results;
}

// The totals, dweight, dbias and, with a mask or a residual, the gradient before the activation.
std::vector<Tensor> rank_gradient_sums(const OperandList& list, int64_t activation, double parameter,
                                       const Tensor& grad, const Tensor& stats, const OptionalTensor& mask) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input(), format_of_mask(operands.input(), mask));
  Backward arguments = call.backward_arguments(operands, grad, stats, mask, true, 0);
  std::vector<Tensor> results = {call.new_tensor({2 * operands.input().size(1) + 1}, at::kDouble),
                                 call.new_per_channel(operands[kWeight]),
                                 call.new_per_channel(operands[kWeight])};
  arguments.totals = results[0].data_ptr<double>();
  arguments.dweight = call.per_channel("dweight", results[1]);
  arguments.dbias = call.per_channel("dbias", results[2]);
  if (arguments.mask || arguments.residual)
    arguments.dresidual = results.emplace_back(call.new_like_input()).data_ptr();
  call.run(arguments, kReduce | kFinish);
  return results;
}

Tensor pooled_input_gradient(const OperandList& list, int64_t activation, double parameter,
                             const Tensor& grad, const Tensor& stats, const Tensor& totals) {
  const Operands operands(list, activation, parameter);
  Call call(operands.input());
  const Tensor dx = call.new_like_input();
  Backward arguments = call.backward_arguments(operands, grad, stats, {}, true, 0);
  arguments.dx = dx.data_ptr();
  arguments.totals = static_cast<double*>(
      call.saved_buffer("totals", totals, at::kDouble, 2 * operands.input().size(1) + 1));
  call.run(arguments, kApply);
  return dx;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("rank_moments(Tensor input) -> Tensor");
  library.def("pooled_forward(" FUSEDBN_OPERANDS ", bool for_backward, Tensor? moments, " FUSEDBN_MOVED_STATS
              ", float eps, float[] limits) -> (Tensor, Tensor, Tensor)");
  library.def("rank_gradient_sums(" FUSEDBN_OPERANDS
              ", Tensor grad, Tensor stats, Tensor? mask) -> Tensor[]");
  library.def("pooled_input_gradient(" FUSEDBN_OPERANDS
              ", Tensor grad, Tensor stats, Tensor totals) -> Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("rank_moments", rank_moments);
  library.impl("pooled_forward", pooled_forward);
  library.impl("rank_gradient_sums", rank_gradient_sums);
  library.impl("pooled_input_gradient", pooled_input_gradient);
}

}  // namespace fusedbn
