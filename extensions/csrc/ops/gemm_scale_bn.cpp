// The part of gemm_scale_bn after its product: the Linear's bias, the scale and BatchNorm.
#include "ops/layer.h"
#include "ops/library.h"

namespace fusedbn {

static Tensor scaled_batch_norm(const Tensor& product, const OptionalTensor& weight,
                                const OptionalTensor& bias, const OptionalTensor& scale,
                                const OptionalTensor& linear_bias, const OptionalTensor& mean,
                                const OptionalTensor& variance, const OptionalTensor& counter,
                                std::optional<double> momentum, bool training, double eps) {
  return normalize({product,
                    std::nullopt,
                    weight,
                    bias,
                    scale,
                    linear_bias,
                    {mean, variance, counter, momentum},
                    training,
                    eps,
                    {},
                    kIdentity,
                    0});
}

FUSEDBN_LIBRARY(library) {
  library.def(
      "scaled_batch_norm(Tensor product, Tensor? weight, Tensor? bias, Tensor? scale, Tensor? linear_bias, "
      "Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor(c!)? counter, float? momentum, bool "
      "training, "
      "float eps) -> Tensor",
      scaled_batch_norm);
}

}  // namespace fusedbn
