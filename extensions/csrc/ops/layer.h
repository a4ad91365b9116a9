// The operators below autograd, which are what torch.compile sees of a layer.
#pragma once

#include "ops/operands.h"

namespace fusedbn {

// Gives y, the coefficients and the mask. The limits are none for BatchNorm; for Renorm they are rmax, dmax,
// then the steps of any schedule.
using ForwardOperator = std::tuple<Tensor, Tensor, Tensor>(const OperandList&, int64_t, double, bool,
                                                           const OptionalTensor&, const OptionalTensor&,
                                                           const OptionalTensor&, std::optional<double>,
                                                           double, at::ArrayRef<double>);
#define FUSEDBN_FORWARD_SCHEMA(stats)                \
  "(" FUSEDBN_OPERANDS ", bool for_backward, " stats \
  ", float eps, float[] limits) -> (Tensor, Tensor, Tensor)"

// Takes the operands that forward kept, and a flag for each operand. Gives the gradients that are flagged.
// An output that was used twice has a second gradient.
using BackwardOperator = std::vector<Tensor>(const OperandList&, int64_t, double, const Tensor&,
                                             const OptionalTensor&, const Tensor&, const OptionalTensor&,
                                             bool, double, c10::List<bool>);
#define FUSEDBN_BACKWARD_SCHEMA                                                                              \
  "(" FUSEDBN_OPERANDS                                                                                       \
  ", Tensor grad, Tensor? second_grad, Tensor coefficients, Tensor? mask, bool training, float eps, bool[] " \
  "wanted) -> Tensor[]"

}  // namespace fusedbn
