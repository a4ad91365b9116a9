// The operator of fusedbn/_fusions/cat.py.
#include "fusions/cat/arguments.h"
#include "fusions/cat/pitch.h"
#include "ops/library.h"

namespace fusedbn::cat {
namespace {

Tensor second_steps(const Tensor& input, at::TensorList grads, at::TensorList coefficients,
                    const OperandList& sums, const OptionalTensor& plain) {
  Call call(input, rows_format(input));
  const Tensor& x = call.dense_input();
  const int64_t channels = x.size(1), rows = x.numel() / channels;
  TORCH_CHECK(x.element_size() == 2 && channels % 8 == 0 && rows <= INT32_MAX && !grads.empty() &&
                  grads.size() <= kMaxReaders && coefficients.size() == grads.size() &&
                  sums.size() == grads.size(),
              "the kernel takes no ", x.scalar_type(), " input of shape ", x.sizes(), " with ", grads.size(),
              " gradients");
  const Tensor dx = call.new_like_input();
  SecondSteps work = {.x = call.x(),
                      .dx = dx.data_ptr(),
                      .rows = int(rows),
                      .chunks = int(channels / 8),
                      .readers = int(grads.size()),
                      .share = 1.0 / rows};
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
  const auto take = [&]<class T>(const Tensor& given, int64_t count, const T*& data, int& pitch) {
    check_device("a step", given, x);
    TORCH_CHECK(given.scalar_type() == c10::CppTypeToScalarType<T>() &&
                    given.sizes() == at::IntArrayRef({count, channels}),
                "a step needs float32 coefficients and two float64 sums for each channel");
    const bool in_place = given.stride(1) == 1 && given.stride(0) <= INT32_MAX / count;
    const Tensor& matrix = kept.emplace_back(in_place ? given : given.contiguous());
    data = matrix.const_data_ptr<T>(), pitch = int(matrix.stride(0));
  };
  for (size_t index = 0; index < grads.size(); ++index) {
    Reader& reader = work.of[index];
    reader.g = call.like_input("grads", grads[index]);
    take(coefficients[index], kStatsRows, reader.stats, reader.stats_pitch);
    if (const OptionalTensor own = sums[index]; present(own)) {
      take(*own, 2, reader.sums, reader.sums_pitch);
      work.center = reader.stats + kMean * reader.stats_pitch;
    }
  }
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  (x.scalar_type() == at::kHalf ? launch_second_steps<Half>
                                : launch_second_steps<BFloat16>)(work, current_stream(x.device()));
  return dx;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def(
      "_second_steps(Tensor input, Tensor[] grads, Tensor[] coefficients, Tensor?[] sums, Tensor? plain) -> "
      "Tensor");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) { library.impl("_second_steps", second_steps); }

}  // namespace fusedbn::cat
