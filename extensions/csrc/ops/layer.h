// The differentiable layer that each extension's operators call.
#pragma once

#include "ops/core.h"

namespace fusedbn {

// activation(norm((input + pre_bias) * pre_scale) * weight + bias + residual)
struct Layer {
  const Tensor& input;
  const OptionalTensor &residual, &weight, &bias, &pre_scale, &pre_bias;
  RunningStats running;
  bool training;
  double eps;
  at::ArrayRef<double> limits;  // none for BatchNorm; for Renorm rmax, dmax, then the steps of any schedule
  int64_t activation;
  double activation_parameter;
};

Tensor normalize(const Layer& layer);

// The operators that it is made of, which torch.compile sees. Forward gives y, the statistics and the mask.
using ForwardOperator = std::tuple<Tensor, Tensor, Tensor>(
    const Tensor& input, const OptionalTensor& residual, int64_t activation, double activation_parameter,
    bool for_backward, const OptionalTensor& weight, const OptionalTensor& bias,
    const OptionalTensor& pre_scale, const OptionalTensor& pre_bias, const OptionalTensor& running_mean,
    const OptionalTensor& running_spread, const OptionalTensor& counter, std::optional<double> momentum,
    double eps, at::ArrayRef<double> limits);

// Flags for the gradients of a Layer's first six tensors, in their order. Backward gives those that are set.
enum Operand { kInput, kResidual, kWeight, kBias, kPreScale, kPreBias, kOperands };
using BackwardOperator = std::vector<Tensor>(const Tensor& grad, const Tensor& input, const Tensor& stats,
                                             const OptionalTensor& gate, const OptionalTensor& weight,
                                             const OptionalTensor& pre_scale, const OptionalTensor& pre_bias,
                                             bool training, double eps, int64_t activation,
                                             double activation_parameter, c10::List<bool> wanted);

}  // namespace fusedbn
