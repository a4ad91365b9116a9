// The operator of fusedbn/_fusions/cat.py.
#include "fusions/cat/arguments.h"
#include "fusions/cat/pitch.h"
#include "ops/library.h"

namespace fusedbn::cat {
namespace {

Tensor second_steps(const Tensor& input, at::TensorList grads, at::TensorList steps,
                    const OptionalTensor& plain) {
  Call call(input, rows_format(input));
  const Tensor& x = call.dense_input();
  const int64_t channels = x.size(1), rows = x.numel() / channels;
  TORCH_CHECK(x.element_size() == 2 && channels % 8 == 0 && rows <= INT32_MAX && !grads.empty() &&
                  grads.size() <= kMaxReaders && steps.size() == grads.size(),
              "the kernel takes no ", x.scalar_type(), " input of shape ", x.sizes(), " with ", grads.size(),
              " gradients");
  const Tensor dx = call.new_like_input();
  SecondSteps work = {.x = call.x(),
                      .dx = dx.data_ptr(),
                      .rows = int(rows),
                      .chunks = int(channels / 8),
                      .readers = int(grads.size())};
  if (present(plain)) {
    check_like_input("plain", *plain, x);
    const auto pitch = plain->scalar_type() == x.scalar_type() ? pitch_of(*plain) : std::nullopt;
    work.plain = pitch ? plain->const_data_ptr() : call.like_input("plain", plain);
    work.plain_pitch = pitch.value_or(2 * channels);
  }
  work.stripes = int(ceil_div(work.chunks, kBlockChunks));
  work.width = int(ceil_div(work.chunks, work.stripes));
  const int64_t resident = ceil_div(kBlocksOnAnSm * planning_limits(x.device()).sms, work.stripes);
  work.blocks = int(std::min(ceil_div(rows, kThreads / work.width), resident));
  std::vector<Tensor> kept;
  for (size_t reader = 0; reader < grads.size(); ++reader) {
    const Tensor& step =
        kept.emplace_back(steps[reader].stride(-1) == 1 ? steps[reader] : steps[reader].contiguous());
    check_device("steps", step, x);
    TORCH_CHECK(step.scalar_type() == at::kFloat && step.sizes() == at::IntArrayRef({kStepRows, channels}),
                "a step must hold four float32 values for each channel");
    work.of[reader] = {call.like_input("grads", grads[reader]), step.const_data_ptr<float>(), step.stride(0)};
  }
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  (x.scalar_type() == at::kHalf ? launch_second_steps<Half>
                                : launch_second_steps<BFloat16>)(work, current_stream(x.device()));
  return dx;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_second_steps(Tensor input, Tensor[] grads, Tensor[] steps, Tensor? plain) -> Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) { library.impl("_second_steps", second_steps); }

}  // namespace fusedbn::cat
