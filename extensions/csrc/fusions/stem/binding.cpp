// The operator of fusedbn/_fusions/stem.py.
#include <ATen/ops/empty.h>

#include "fusions/stem/arguments.h"
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn::stem {
namespace {

constexpr int64_t kMaxSide = 1 << 24;  // The kernel counts the chunks of a row in int.

// `shape` is the result's. Whatever lies outside the image counts as zero.
Tensor patches(const Tensor& image, at::IntArrayRef window, at::IntArrayRef step, at::IntArrayRef padding,
               at::IntArrayRef shape, at::ScalarType type) {
  const c10::DeviceGuard guard(image.device());
  bool suits = image.dim() == 4 && image.numel() > 0 && window.size() == 2 && step.size() == 2 &&
               padding.size() == 2 && shape.size() == 4 && (type == at::kHalf || type == at::kBFloat16) &&
               (image.scalar_type() == type || image.scalar_type() == at::kFloat);
  suits = suits && shape[0] == image.size(0) && shape[1] % 8 == 0 && shape[1] <= 64 &&
          shape[1] >= image.size(1) * window[0] * window[1];
  for (int i = 0; i < 2 && suits; ++i) {
    suits = std::min({window[i], step[i], shape[2 + i]}) > 0 && padding[i] >= 0 &&
            std::max({(shape[2 + i] - 1) * step[i], padding[i], image.size(2 + i)}) <= 2 * kMaxSide;
  }
  TORCH_CHECK(suits, "the kernel makes no patches of shape ", shape, " from a ", image.scalar_type(),
              " image of shape ", image.sizes());
  const Tensor result = at::empty(shape, image.options().dtype(type), at::MemoryFormat::ChannelsLast);
  const Patches work = {.image = image.const_data_ptr(),
                        .is_float32 = image.scalar_type() == at::kFloat,
                        .strides = {image.stride(0), image.stride(1), image.stride(2), image.stride(3)},
                        .channels = int(image.size(1)),
                        .plane = {int(image.size(2)), int(image.size(3))},
                        .window = {int(window[0]), int(window[1])},
                        .step = {int(step[0]), int(step[1])},
                        .padding = {int(padding[0]), int(padding[1])},
                        .result = result.data_ptr(),
                        .samples = int(shape[0]),
                        .rows = int(shape[2]),
                        .columns = int(shape[3]),
                        .chunks = int(shape[1] / 8),
                        .rows_in_block = int(ceil_div(kPositionsInBlock, shape[3])),
                        .by_columns = make_divider(shape[3])};
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  (type == at::kHalf ? launch_patches<Half> : launch_patches<BFloat16>)(work, current_stream(image.device()));
  return result;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def(
      "_patches(Tensor image, int[] window, int[] step, int[] padding, SymInt[] shape, ScalarType type) -> "
      "Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) { library.impl("_patches", patches); }

}  // namespace fusedbn::stem
