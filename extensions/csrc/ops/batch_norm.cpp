// The extension of batch_norm and bn_add_relu.
#include "ops/layer.h"
#include "ops/library.h"

namespace fusedbn {

static Tensor batch_norm(const Tensor& input, const OptionalTensor& residual, const OptionalTensor& weight,
                         const OptionalTensor& bias, const OptionalTensor& mean,
                         const OptionalTensor& variance, const OptionalTensor& counter,
                         std::optional<double> momentum, bool training, double eps, int64_t activation,
                         double parameter) {
  return normalize({input,
                    residual,
                    weight,
                    bias,
                    std::nullopt,
                    std::nullopt,
                    {mean, variance, counter, momentum},
                    training,
                    eps,
                    {},
                    activation,
                    parameter});
}

FUSEDBN_LIBRARY(library) {
  library.def(
      "batch_norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor(a!)? running_mean, "
      "Tensor(b!)? running_var, Tensor(c!)? counter, float? momentum, bool training, float eps, int "
      "activation, "
      "float activation_parameter) -> Tensor",
      batch_norm);
}

}  // namespace fusedbn
