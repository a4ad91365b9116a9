// Argument checks, made before any kernel runs. fusedbn/_ops/checks.py has those of the portable path.
#pragma once

#include <ATen/core/Tensor.h>

namespace fusedbn {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

inline bool present(const OptionalTensor& tensor) { return tensor.has_value() && tensor->defined(); }

inline at::ScalarType real_type(const Tensor& input) {
  return input.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
}

inline void check_input(const Tensor& input) {
  const auto type = input.scalar_type();
  TORCH_CHECK_VALUE(input.dim() >= 2, "input must have a batch and a channel dimension, but has shape ",
                    input.sizes());
  TORCH_CHECK_NOT_IMPLEMENTED(
      type == at::kHalf || type == at::kBFloat16 || type == at::kFloat || type == at::kDouble,
      "input must be float16, bfloat16, float32 or float64, not ", type);
  TORCH_CHECK(input.numel() > 0, "the kernels take no empty input");
}

inline void check_batch_size(const Tensor& input) {
  TORCH_CHECK_VALUE(input.numel() > input.size(1),
                    "Expected more than 1 value per channel when training, got input size ", input.sizes());
}

inline void check_device(const char* name, const Tensor& tensor, const Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device(), name, " is on ", tensor.device(), ", but input is on ",
              input.device());
}

inline void check_like_input(const char* name, const Tensor& tensor, const Tensor& input) {
  check_device(name, tensor, input);
  TORCH_CHECK(tensor.sizes() == input.sizes(), name, " must have input's shape ", input.sizes(), ", but has ",
              tensor.sizes());
  TORCH_CHECK(tensor.is_floating_point(), name, " must have a floating-point dtype, not ",
              tensor.scalar_type());
}

inline void check_per_channel(const char* name, const Tensor& vector, const Tensor& input) {
  check_device(name, vector, input);
  TORCH_CHECK(vector.dim() == 1 && vector.size(0) == input.size(1), name, " should contain ", input.size(1),
              " elements, one per channel, not shape ", vector.sizes());
  TORCH_CHECK(vector.scalar_type() == input.scalar_type() || vector.scalar_type() == real_type(input), name,
              " has dtype ", vector.scalar_type(), ", which does not suit ", input.scalar_type(), " input");
}

inline void check_buffer(const char* name, const Tensor& tensor, const Tensor& input, at::ScalarType type,
                         int64_t size) {
  check_device(name, tensor, input);
  TORCH_CHECK(tensor.scalar_type() == type && tensor.numel() == size, name, " must be ", size,
              " elements of ", type);
}

}  // namespace fusedbn
