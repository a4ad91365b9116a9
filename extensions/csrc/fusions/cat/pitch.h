// How the kernels read a 16-bit tensor that is a slice of another's channels.
#pragma once

#include "ops/core.h"

namespace fusedbn::cat {

constexpr int64_t kMaxPitch = 1 << 24;

// From one position to the next, in bytes, if that is always as far and their channels are whole chunks.
inline std::optional<uint32_t> pitch_of(const Tensor& part) {
  int64_t pitch = 0, count = 1;
  for (int dimension = part.dim() - 1; dimension >= 0; dimension -= dimension == 2 ? 2 : 1) {
    if (part.size(dimension) == 1) continue;
    if (count == 1) pitch = part.stride(dimension);
    if (part.stride(dimension) != pitch * count) return {};
    count *= part.size(dimension);
  }
  if (part.stride(1) != 1 || pitch % 8 != 0 || pitch > kMaxPitch || !is_aligned(part)) return {};
  return 2 * pitch;
}

}  // namespace fusedbn::cat
