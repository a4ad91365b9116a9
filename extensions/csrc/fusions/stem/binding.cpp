// The operators of fusedbn/_fusions/stem.py.
#include <ATen/ops/empty.h>

#include "fusions/stem/arguments.h"
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn::stem {
namespace {

constexpr int64_t kMaxSide = 1 << 24;  // The kernel counts the chunks of a row in int.

constexpr int64_t kMaxPositions = 1 << 30, kMaxOutputs = 1 << 10;
constexpr int kMostTilesInASum = 256;  // that a warp adds up in float32

template <class Launch>
void launch_for(const Tensor& like, const Launch& launch) {
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  void* const stream = current_stream(like.device());
  like.scalar_type() == at::kHalf ? launch(Kernels<Half>(), stream) : launch(Kernels<BFloat16>(), stream);
}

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
  launch_for(result, [&](auto kernels, void* stream) { kernels.patches(work, stream); });
  return result;
}

Convolution convolution_of(const Call& call, int64_t outputs, int tile_rows, int stage_bytes) {
  const Tensor& x = call.dense_input();
  TORCH_CHECK(
      x.element_size() == 2 && x.size(1) == 16 && std::min(x.size(2), x.size(3)) >= kWindow &&
          x.numel() / 16 <= kMaxPositions && outputs > 0 && outputs % 8 == 0 && outputs <= kMaxOutputs,
      "the kernels take no ", x.scalar_type(), " input of shape ", x.sizes(), " for ", outputs, " channels");
  const DeviceLimits limits = planning_limits(x.device());
  Convolution work = {call.x()};
  work.samples = int(x.size(0)), work.outputs = int(outputs);
  work.rows = int(x.size(2)) - kWindow + 1, work.columns = int(x.size(3)) - kWindow + 1;
  work.tile_columns = 16 * int(ceil_div(work.columns, 16 * ceil_div(work.columns, kMostColumns)));
  work.by_tiles_across = make_divider(ceil_div(work.columns, work.tile_columns));
  work.by_tiles_down = make_divider(ceil_div(work.rows, tile_rows));
  work.tiles = work.samples * work.by_tiles_across.divisor * work.by_tiles_down.divisor;
  const int64_t stripes =
      std::max(limits.sms / ceil_div(outputs, kBlockOutputs), ceil_div(work.tiles, kMostTilesInASum));
  work.stripes = int(std::min<int64_t>(stripes, work.tiles));
  work.stages = std::min(limits.shared_per_block / stage_bytes, 3);
  TORCH_CHECK(work.stages >= 2, "this GPU has too little shared memory");
  return work;
}

// Gives the result, and if it `measures` its moments.
std::tuple<Tensor, Tensor> forward(const Tensor& input, const Tensor& weight, bool measures) {
  Call call(input, at::MemoryFormat::ChannelsLast);
  Convolution work = convolution_of(call, weight.size(0), kForwardRows, kForwardStageBytes);
  TORCH_CHECK(weight.sizes() == at::IntArrayRef({work.outputs, 16, kWindow, kWindow}),
              "the kernels take no weight of shape ", weight.sizes());
  work.weight =
      call.saved_buffer("conv_weight", weight.permute({0, 2, 3, 1}), input.scalar_type(), weight.numel());
  const Tensor result = at::empty({work.samples, work.outputs, work.rows, work.columns}, input.options(),
                                  at::MemoryFormat::ChannelsLast);
  const Tensor moments = call.new_tensor({measures ? 3 * work.outputs + 1 : 0}, at::kDouble);
  const Tensor parts =
      call.new_tensor({measures ? work.outputs : 0, work.stripes, kForwardRows, 2}, at::kDouble);
  work.result = result.data_ptr();
  work.moment_parts = measures ? static_cast<Sums<double>*>(parts.data_ptr()) : nullptr;
  launch_for(input,
             [&](auto kernels, void* stream) { kernels.forward(work, moments.data_ptr<double>(), stream); });
  return {result, moments};
}

// In float32.
Tensor weight_gradient(const Tensor& input, const Tensor& grad) {
  const Call call(input, at::MemoryFormat::ChannelsLast);
  Convolution work = convolution_of(call, grad.size(1), kBackwardRows, kBackwardStageBytes);
  check_device("grad_out", grad, input);
  TORCH_CHECK(grad.sizes() == at::IntArrayRef({work.samples, work.outputs, work.rows, work.columns}),
              "grad_out does not have the output's shape: ", grad.sizes());
  const Tensor dz = dense_and_aligned(grad, input.scalar_type(), at::MemoryFormat::ChannelsLast);
  const Tensor parts =
      call.new_tensor({work.stripes * kBackwardRows, work.outputs, kWindow, kWindow, 16}, at::kFloat);
  work.result = dz.data_ptr(), work.weight_parts = parts.data_ptr<float>();
  launch_for(input, [&](auto kernels, void* stream) { kernels.weight_gradient(work, stream); });
  return parts.sum(0).permute({0, 3, 1, 2});
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_stem(Tensor input, Tensor weight, bool measures) -> (Tensor, Tensor)");
  library.def("_stem_backward(Tensor input, Tensor grad) -> Tensor");
  library.def(
      "_patches(Tensor image, int[] window, int[] step, int[] padding, SymInt[] shape, ScalarType type) -> "
      "Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_patches", patches);
  library.impl("_stem", forward);
  library.impl("_stem_backward", weight_gradient);
}

}  // namespace fusedbn::stem
