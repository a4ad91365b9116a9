// What a call of a normalisation consists of. fusedbn/_ops/operands.py is the same in Python.
#pragma once

#include <ATen/core/List.h>

#include "math/activations.h"
#include "ops/checks.h"

namespace fusedbn {

// activation(norm((project(input) + pre_bias) * pre_scale) * weight + bias + residual), where `project` is
// the 1x1 convolution with the weight `projection`, or without one does nothing. With
// `residual_coefficients`, the residual is another BatchNorm's input, and is normalised with those as it is
// added. An activation that comes first is applied after `pre_bias` instead.
enum Operand {
  kInput,
  kWeight,
  kBias,
  kPreScale,
  kPreBias,
  kResidual,
  kProjection,
  kResidualCoefficients,
  kOperands
};

// Every operator's schema starts with these three arguments, which make an Operands.
#define FUSEDBN_OPERANDS "Tensor?[] operands, int activation, float activation_parameter"
using OperandList = c10::List<OptionalTensor>;

struct Operands {
  std::array<OptionalTensor, kOperands> tensors;
  Activation activation;

  Operands(const OperandList& list, int64_t kind, double parameter, bool takes_first = false)
      : activation{int(kind), parameter} {
    const bool first =
        takes_first && activation.comes_first() && may_come_first(activation.kind - kComesFirst);
    TORCH_CHECK_VALUE(first || (kind >= 0 && kind < kActivationKinds), "unknown activation ", kind);
    TORCH_CHECK_VALUE(list.size() == kOperands, "expected ", int(kOperands), " operands, got ", list.size());
    for (int operand = 0; operand < kOperands; ++operand) tensors[operand] = list.get(operand);
    TORCH_CHECK_VALUE(has(kInput), "input must be a tensor");
    TORCH_CHECK_VALUE(!first || !(has(kPreScale) || has(kResidual) || has(kProjection)),
                      "an activation that comes first takes no scale, residual or projection");
    TORCH_CHECK_VALUE(!has(kResidualCoefficients) || (has(kResidual) && derivative_needs_no_residual()),
                      "a residual can be normalised only as it is added before a ReLU or no activation");
  }

  const OptionalTensor& operator[](int operand) const { return tensors[operand]; }
  bool has(int operand) const { return present(tensors[operand]); }
  const Tensor& input() const { return *tensors[kInput]; }
  // A ReLU after a residual saves a bit for each element, in place of the residual.
  bool saves_mask() const { return activation.in_backward().kind == kRelu && has(kResidual); }
  bool derivative_needs_no_residual() const {
    return activation.in_backward().kind == kIdentity || saves_mask();
  }
};

struct RunningStats {
  const OptionalTensor &mean, &spread, &counter;
  std::optional<double> momentum;  // none: the cumulative average
};

// For a schema: as an operator that moves the buffers declares them, and as one that only reads them does.
#define FUSEDBN_MOVED_STATS \
  "Tensor(a!)? running_mean, Tensor(b!)? running_spread, Tensor(c!)? counter, float? momentum"
#define FUSEDBN_FROZEN_STATS "Tensor? running_mean, Tensor? running_spread, Tensor? counter, float? momentum"

}  // namespace fusedbn
