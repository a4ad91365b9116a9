// From tensors to the tilings and launches of the kernels that work on planes.
#pragma once

#include <ATen/ops/empty.h>

#include "ops/library.h"
#include "ops/steps.h"
#include "planes/tiling.h"

namespace fusedbn::planes {

constexpr int64_t kMaxSampleChunks = 1 << 30;  // the kernels count within a sample in int
constexpr int kMaxWidth = 32;                  // so that a block has a thread for each of its channels

inline int64_t lanes_of(const Tensor& x) { return kChunkBytes / x.element_size(); }

inline const Tensor& checked_input(const Operands& operands) {
  const Tensor& x = operands.input();
  check_input(x);
  TORCH_CHECK((x.dim() == 4 || x.dim() == 5) && x.size(1) % lanes_of(x) == 0 &&
                  x.numel() / x.size(0) / lanes_of(x) <= kMaxSampleChunks,
              "the kernels take no input of shape ", x.sizes());
  return x;
}

struct PlaneCall : Call {
  explicit PlaneCall(const Operands& operands)
      : Call(checked_input(operands), rows_format(operands.input())) {}

  template <class Use>
  void launch(const Use& use) const {
    if (Inspection* const inspection = current_inspection()) ++inspection->launches;
    void* const stream = current_stream(dense_input().device());
    with_element_type(dense_input().scalar_type(), [&]<class T>(T) { use(T(), stream); });
  }
};

// Short blocks balance the SMs best. Blocks that sum are longer, since they end with more work.
// `reads` are those of a thread for each position.
inline Tiling tiling_of(const Tensor& x, bool sums, int reads = 1) {
  const int samples = int(x.size(0)), channels = int(x.size(1)),
            positions = int(x.numel() / samples / channels);
  const int across = int(channels / lanes_of(x)),
            even = int(ceil_div(across, 2 * ceil_div(across, kMaxWidth))) * 2;
  const int width = std::min(across, even), stripes = int(ceil_div(across, width)), rows = kThreads / width;
  const int64_t steps = ceil_div(positions, rows), planes = int64_t(samples) * stripes;
  const int64_t wanted_blocks = planning_limits(x.device()).sms * (sums ? 6 : 16);
  const int64_t in_part =
      std::clamp<int64_t>(ceil_div(steps * planes, wanted_blocks), sums ? 32 : ceil_div(16, reads),
                          sums ? 256 : ceil_div(32, reads));
  const int span = int(ceil_div(steps, ceil_div(steps, in_part))) * rows,
            parts = int(ceil_div(positions, span));
  TORCH_CHECK(planes * parts <= INT32_MAX, "the kernels take no input of shape ", x.sizes());
  return {samples,
          positions,
          channels,
          across,
          width,
          rows,
          span,
          make_divider(width),
          make_divider(rows),
          make_divider(stripes),
          make_divider(parts)};
}

inline InputGradient input_gradient_of(const Call& call, const BackwardSteps& steps) {
  const Tensor& x = call.dense_input();
  const Plan channels = {.channels = int(x.size(1)), .count = count_of(double(x.numel() / x.size(1)))};
  return {tiling_of(x, false), steps.layer, channels, steps.resumes};
}

}  // namespace fusedbn::planes
