// The extension of batch_renorm.
#include "ops/layer.h"
#include "ops/library.h"

namespace fusedbn {

static Tensor batch_renorm(const Tensor& input, const OptionalTensor& residual, const OptionalTensor& weight,
                           const OptionalTensor& bias, const Tensor& mean, const Tensor& std,
                           const OptionalTensor& counter, std::optional<double> momentum, bool training,
                           double eps, at::ArrayRef<double> limits, int64_t activation, double parameter) {
  TORCH_CHECK_VALUE(!limits.empty(), "limits must hold rmax and dmax");
  return normalize({input,
                    residual,
                    weight,
                    bias,
                    std::nullopt,
                    std::nullopt,
                    {mean, std, counter, momentum},
                    training,
                    eps,
                    limits,
                    activation,
                    parameter});
}

FUSEDBN_LIBRARY(library) {
  library.def(
      "batch_renorm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, "
      "Tensor(b!) running_std, Tensor(c!)? counter, float? momentum, bool training, float eps, float[] "
      "limits, "
      "int activation, float activation_parameter) -> Tensor",
      batch_renorm);
}

}  // namespace fusedbn
