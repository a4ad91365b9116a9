// The operators of fusedbn/_fusions/max_pool.py.
#include "fusions/max_pool/arguments.h"
#include "planes/call.h"

namespace fusedbn::planes {
namespace {

// `settings` are the pairs of sizes, strides and paddings.
Window window_of(const Tensor& x, at::IntArrayRef settings, at::IntArrayRef output) {
  TORCH_CHECK(x.dim() == 4 && settings.size() == 6 && output.size() == 2, "only two dimensions are pooled");
  Window window;
  for (int i = 0; i < 2; ++i) {
    const int64_t size = settings[i], stride = settings[2 + i], padding = settings[4 + i];
    TORCH_CHECK(size > 0 && settings[0] * settings[1] <= 256 && stride > 0 && stride <= 256 && padding >= 0 &&
                    2 * padding <= size && output[i] > 0 &&
                    (output[i] - 1) * stride - padding < x.size(2 + i),
                "the kernels take no pooling ", settings, " from ", x.sizes(), " to ", output);
    window.size[i] = int(size), window.stride[i] = int(stride), window.padding[i] = int(padding);
    window.input[i] = int(x.size(2 + i)), window.output[i] = int(output[i]);
    window.by_stride[i] = make_divider(stride);
  }
  window.by_input_width = make_divider(window.input[1]),
  window.by_output_width = make_divider(window.output[1]);
  return window;
}

// Gives the chosen inputs, which are yet to be normalised, and for backward their places.
std::tuple<Tensor, Tensor> max_pool(const OperandList& list, int64_t activation, double parameter,
                                    const Tensor& coefficients, at::IntArrayRef settings,
                                    at::IntArrayRef size, bool for_backward) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  const Window window = window_of(x, settings, size);
  const Tensor chosen = at::empty({x.size(0), x.size(1), size[0], size[1]}, x.options(), rows_format(x));
  const Tensor places = call.new_tensor({for_backward ? chosen.numel() : 0}, at::kByte);
  void* const stats = call.saved_stats("coefficients", coefficients);
  const Choosing work = {tiling_of(chosen, false),
                         window,
                         call.x(),
                         stats,
                         chosen.data_ptr(),
                         for_backward ? places.data_ptr<uint8_t>() : nullptr};
  call.launch([&]<class T>(T, void* stream) { MaxPoolKernels<T>::choose(work, stream); });
  return {chosen, places};
}

// Only the chosen inputs have a gradient behind the activation, so the layer's kernel takes its sums from
// those.
std::vector<Tensor> max_pool_backward(const OperandList& list, int64_t activation, double parameter,
                                      const Tensor& coefficients, at::IntArrayRef settings,
                                      const Tensor& chosen, const Tensor& places, const Tensor& grad,
                                      const OptionalTensor& second_grad, at::TensorList sums, bool training,
                                      double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  check_device("chosen", chosen, x);
  TORCH_CHECK(chosen.dim() == 4 && chosen.sizes().slice(0, 2) == x.sizes().slice(0, 2) &&
                  chosen.scalar_type() == x.scalar_type(),
              "chosen does not come from this input");
  BackwardSteps steps(call, operands, call.backward_arguments(operands, {}, coefficients, {}, training, eps),
                      sums, wanted);
  PoolBackward work = {input_gradient_of(call, steps), window_of(x, settings, chosen.sizes().slice(2)),
                       static_cast<uint8_t*>(call.saved_buffer("places", places, at::kByte, chosen.numel()))};
  Call pooled(chosen, rows_format(x));
  const Tensor filtered = steps.resumes ? sums[0] : pooled.new_like_input();
  work.layer.dy = pooled.like_input("sums", filtered);
  if (!steps.resumes) {
    Backward reducing = steps.layer;
    reducing.x = pooled.x();
    reducing.dy = pooled.like_input("grad_out", grad);
    reducing.second_dy = pooled.like_input("grad_out", second_grad);
    reducing.dresidual = filtered.data_ptr();
    pooled.run(reducing, kReduce | kFinish);
  }
  if (steps.stops()) {
    steps.totals.select(0, -1).fill_(work.channels.count.value);  // the kernel has counted only the chosen
  } else {
    call.launch([&]<class T>(T, void* stream) { MaxPoolKernels<T>::backward(work, stream); });
  }
  return steps.results(filtered);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_max_pool" FUSEDBN_NORMALIZED
              ", int[] window, SymInt[] size, bool for_backward) -> (Tensor, Tensor)");
  library.def("_max_pool_backward" FUSEDBN_NORMALIZED
              ", int[] window, Tensor chosen, Tensor places, Tensor grad, Tensor? second_grad" FUSEDBN_STEPS);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_max_pool", max_pool);
  library.impl("_max_pool_backward", max_pool_backward);
}

}  // namespace fusedbn::planes
