// The extension of bn_backward: backward from statistics that the caller holds, and its sums on their own.
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

std::vector<Tensor> batch_norm_backward(const Tensor& grad, const Tensor& input, const OptionalTensor& weight,
                                        const Tensor& mean, const Tensor& spread, bool training, double eps,
                                        std::array<bool, 3> wanted) {
  Call call(input);
  Backward arguments = {.dy = call.like_input("grad_out", grad),
                        .x = call.x(),
                        .weight = call.per_channel("weight", weight),
                        .spread = training ? Spread::kInvstd : Spread::kVariance,
                        .training = training,
                        .eps = eps};
  arguments.stats[kMean] = call.per_channel(training ? "save_mean" : "running_mean", mean);
  arguments.stats[kInvstd] = call.per_channel(training ? "save_invstd" : "running_var", spread);
  std::vector<Tensor> results;
  if (wanted[0]) arguments.dx = results.emplace_back(call.new_like_input()).data_ptr();
  if (wanted[1])
    arguments.dweight = call.per_channel("dweight", results.emplace_back(call.new_per_channel(weight)));
  if (wanted[2])
    arguments.dbias = call.per_channel("dbias", results.emplace_back(call.new_per_channel(weight)));
  const bool reduces = training || wanted[1] || wanted[2];
  if (!results.empty()) call.run(arguments, (reduces ? kReduce | kFinish : 0) | (wanted[0] ? kApply : 0));
  return results;
}

// With a standard deviation of 1, dbias and dweight are the sum and the dot.
std::tuple<Tensor, Tensor> channel_sums(const Tensor& x, const Tensor& dy, const OptionalTensor& mean) {
  Call call(x);
  const Tensor sum = call.new_per_channel({}), dot = call.new_per_channel({});
  Backward arguments = {.dy = dy.is_same(x) ? call.x() : call.like_input("dy", dy),
                        .x = call.x(),
                        .spread = Spread::kInvstd,
                        .dweight = call.per_channel("dot", dot),
                        .dbias = call.per_channel("sum", sum)};
  arguments.stats[kMean] = call.per_channel("mean", mean);
  call.run(arguments, kReduce | kFinish);
  return {sum, dot};
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def(
      "batch_norm_backward(Tensor grad, Tensor input, Tensor? weight, Tensor mean, Tensor spread, bool "
      "training, "
      "float eps, bool[3] wanted) -> Tensor[]");
  library.def("channel_sums(Tensor x, Tensor dy, Tensor? mean) -> (Tensor, Tensor)");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("batch_norm_backward", batch_norm_backward);
  library.impl("channel_sums", channel_sums);
}

}  // namespace fusedbn
