// The operators that apply statistics from `_measure` on the way to pooling, the plane's mean or a gate.
// fusedbn/_ops/max_pool.py, averages.py and deferred.py give them their gradients.
#include <ATen/ops/empty.h>

#include "ops/core.h"
#include "ops/library.h"
#include "planes/arguments.h"

namespace fusedbn::planes {
namespace {

constexpr int64_t kMaxSampleChunks = 1 << 30;  // the kernels count within a sample in int
constexpr int kMaxWidth = 32;                  // so that a block has a thread for each of its channels

int64_t lanes_of(const Tensor& x) { return kChunkBytes / x.element_size(); }

const Tensor& checked_input(const Operands& operands) {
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
    with_element_type(dense_input().scalar_type(), [&]<class T>(T) { use(Launcher<T>(), stream); });
  }
};

// Short blocks balance the SMs best. Blocks that sum are longer, since they end with more work.
// `reads` are those of a thread for each position.
Tiling tiling_of(const Tensor& x, bool sums, int reads = 1) {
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

PlaneWork plane_work(PlaneCall& call, const Operands& operands, const Tensor& stats,
                     const OptionalTensor& gate, bool sums) {
  const Tensor& x = call.dense_input();
  PlaneWork work = {tiling_of(x, sums), call.x(), call.saved_stats("stats", stats), operands.activation};
  if (!present(gate)) return work;
  work.one_gate = gate->numel() == x.size(0);
  work.gate = call.saved_buffer("gate", *gate, x.scalar_type(), x.size(0) * (work.one_gate ? 1 : x.size(1)));
  return work;
}

// Gives the tensor with a value for each plane, and what has to live until the launch.
std::pair<Tensor, Tensor> add_plane_results(PlaneWork& work, const Call& call, int sums) {
  const Tiling& tiling = work.tiling;
  const Tensor result = call.new_tensor({tiling.samples, tiling.channels}, call.dense_input().scalar_type());
  work.result = result.data_ptr();
  if (tiling.parts() == 1) return {result, {}};
  const Tensor partials =
      call.new_tensor({tiling.samples, sums, tiling.parts(), tiling.channels}, real_type(result));
  work.partials = partials.data_ptr();
  return {result, partials};
}

Tensor plane_mean(const OperandList& list, int64_t activation, double parameter, const Tensor& stats) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, stats, {}, true);
  const auto [mean, partials] = add_plane_results(work, call, 1);
  call.launch([&](auto kernels, void* stream) { kernels.plane_mean(work, stream); });
  return mean;
}

// Here the residual is added last, after the activation and the gate.
Tensor gate(const OperandList& list, int64_t activation, double parameter, const Tensor& stats,
            const OptionalTensor& gates, const OptionalTensor& offset) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, stats, gates, false);
  if (present(offset))
    work.offset = call.saved_buffer("offset", *offset, operands.input().scalar_type(),
                                    int64_t(work.tiling.samples) * work.tiling.channels);
  work.other = call.like_input("residual", operands[kResidual]);
  const Tensor y = call.new_like_input();
  work.result = y.data_ptr();
  call.launch([&](auto kernels, void* stream) { kernels.gate(work, stream); });
  return y;
}

std::tuple<Tensor, Tensor> gate_sums(const OperandList& list, int64_t activation, double parameter,
                                     const Tensor& stats, const OptionalTensor& gates,
                                     const OptionalTensor& grad) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, stats, gates, true);
  work.other = call.like_input("grad_out", grad);
  const auto [dgate, partials] = add_plane_results(work, call, kPlaneSums);
  const Tensor sums = call.new_tensor({dgate.size(0), kPlaneSums, dgate.size(1)}, real_type(dgate));
  work.sums = sums.data_ptr();
  call.launch([&](auto kernels, void* stream) { kernels.gate_sums(work, stream); });
  return {dgate, sums};
}

// The wanted gradients, and the totals that one launch hands to the next.
struct Gradients {
  std::vector<Tensor> results;
  Tensor totals;
  InputGradient work;

  Gradients(PlaneCall& call, const Operands& operands, const OptionalTensor& grad, const Tensor& stats,
            double eps, const c10::List<bool>& wanted) {
    TORCH_CHECK(wanted.size() == kOperands && !wanted[kResidual] && !operands.has(kResidual),
                "invalid gradient flags");
    const Tensor& x = call.dense_input();
    work = {tiling_of(x, false),
            call.backward_arguments(operands, grad.value_or(Tensor()), stats, {}, true, eps),
            {.channels = int(x.size(1)), .count = count_of(double(x.numel() / x.size(1)))}};
    if (wanted[kInput]) work.layer.dx = results.emplace_back(call.new_like_input()).data_ptr();
    call.add_channel_gradients(work.layer, operands, wanted, results);
    work.layer.totals = (totals = call.new_tensor({2 * x.size(1) + 1}, at::kDouble)).data_ptr<double>();
  }
};

std::vector<Tensor> gate_backward(const OperandList& list, int64_t activation, double parameter,
                                  const Tensor& stats, const OptionalTensor& grad, const Tensor& sums,
                                  const OptionalTensor& mean_grad, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  const int64_t planes = x.size(0) * x.size(1);
  const Gradients gradients(call, operands, grad, stats, eps, wanted);
  const GateBackward work = {
      gradients.work, call.saved_buffer("sums", sums, real_type(x), planes * kPlaneSums),
      present(mean_grad) ? call.saved_buffer("mean_grad", *mean_grad, x.scalar_type(), planes) : nullptr};
  call.launch([&](auto kernels, void* stream) { kernels.gate_backward(work, stream); });
  return gradients.results;
}

Tensor average_pool(const OperandList& list, int64_t activation, double parameter, const Tensor& stats,
                    at::IntArrayRef window) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  TORCH_CHECK(int64_t(window.size()) == x.dim() - 2,
              "the window must have a size for each dimension of a plane");
  Averaging work = {
      .x = call.x(), .stats = call.saved_stats("stats", stats), .activation = operands.activation};
  at::DimVector sizes(x.sizes());
  int count = 1;
  work.input_positions = 1;
  for (int i = Averaging::kDimensions - 1, own = int(window.size()) - 1; i >= 0; --i, --own) {
    const int64_t length = own < 0 ? 1 : x.size(2 + own), size = own < 0 ? 1 : window[own];
    TORCH_CHECK(size > 0 && size <= length, "the window ", window, " does not fit in an input of shape ",
                x.sizes());
    if (own >= 0) sizes[2 + own] = length / size;
    work.by_size[i] = make_divider(size), work.by_output[i] = make_divider(length / size);
    work.strides[i] = int(work.input_positions * x.size(1) / lanes_of(x));
    work.input_positions *= int(length), count *= int(size);
  }
  const Tensor y = at::empty(sizes, x.options(), rows_format(x));
  work.tiling = tiling_of(y, false, count), work.result = y.data_ptr();
  work.by_count = make_divider(count), work.share = 1.0 / count;
  call.launch([&](auto kernels, void* stream) { kernels.average(work, stream); });
  return y;
}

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

// Gives y, and for backward the chosen inputs and their places.
std::tuple<Tensor, Tensor, Tensor> max_pool(const OperandList& list, int64_t activation, double parameter,
                                            const Tensor& stats, at::IntArrayRef settings,
                                            at::IntArrayRef size, bool for_backward) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  const Window window = window_of(x, settings, size);
  const Tensor chosen = at::empty({x.size(0), x.size(1), size[0], size[1]}, x.options(), rows_format(x));
  const Tensor places = call.new_tensor({for_backward ? chosen.numel() : 0}, at::kByte);
  void* const statistics = call.saved_stats("stats", stats);
  const Choosing work = {tiling_of(chosen, false),
                         window,
                         call.x(),
                         statistics,
                         chosen.data_ptr(),
                         for_backward ? places.data_ptr<uint8_t>() : nullptr};
  call.launch([&](auto kernels, void* stream) { kernels.choose(work, stream); });
  const Call pooled(chosen, rows_format(x));
  const Tensor y = pooled.new_like_input();
  pooled.run(Forward{.x = pooled.x(),
                     .y = y.data_ptr(),
                     .training = true,
                     .activation = operands.activation,
                     .stats = statistics},
             kApply);
  return {y, chosen, places};
}

// Only the chosen inputs have a gradient behind the activation, so the layer's kernel takes its sums from
// those.
std::vector<Tensor> max_pool_backward(const OperandList& list, int64_t activation, double parameter,
                                      const Tensor& stats, at::IntArrayRef settings, const Tensor& chosen,
                                      const Tensor& places, const Tensor& grad,
                                      const OptionalTensor& second_grad, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  check_device("chosen", chosen, x);
  TORCH_CHECK(chosen.dim() == 4 && chosen.sizes().slice(0, 2) == x.sizes().slice(0, 2) &&
                  chosen.scalar_type() == x.scalar_type(),
              "chosen does not come from this input");
  const Gradients gradients(call, operands, {}, stats, eps, wanted);
  PoolBackward work = {gradients.work, window_of(x, settings, chosen.sizes().slice(2)),
                       static_cast<uint8_t*>(call.saved_buffer("places", places, at::kByte, chosen.numel()))};
  Call pooled(chosen, rows_format(x));
  const Tensor gated = pooled.new_like_input();
  Backward sums = work.layer;
  sums.x = pooled.x();
  sums.dy = pooled.like_input("grad_out", grad);
  sums.second_dy = pooled.like_input("grad_out", second_grad);
  work.layer.dy = sums.dresidual = gated.data_ptr();
  pooled.run(sums, kReduce | kFinish);
  if (wanted[kInput]) call.launch([&](auto kernels, void* stream) { kernels.pool_backward(work, stream); });
  return gradients.results;
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_MEASURED "(" FUSEDBN_OPERANDS ", Tensor stats"
  library.def("_plane_mean" FUSEDBN_MEASURED ") -> Tensor");
  library.def("_gate" FUSEDBN_MEASURED ", Tensor? gate, Tensor? offset) -> Tensor");
  library.def("_average_pool" FUSEDBN_MEASURED ", int[] window) -> Tensor");
  library.def("_gate_sums" FUSEDBN_MEASURED ", Tensor? gate, Tensor? grad) -> (Tensor, Tensor)");
  library.def("_gate_backward" FUSEDBN_MEASURED
              ", Tensor? grad, Tensor sums, Tensor? mean_grad, float eps, bool[] wanted) -> Tensor[]");
  library.def("_max_pool" FUSEDBN_MEASURED
              ", int[] window, SymInt[] size, bool for_backward) -> (Tensor, Tensor, Tensor)");
  library.def("_max_pool_backward" FUSEDBN_MEASURED
              ", int[] window, Tensor chosen, Tensor places, Tensor grad, Tensor? second_grad, float eps, "
              "bool[] wanted) -> Tensor[]");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_plane_mean", plane_mean);
  library.impl("_gate", gate);
  library.impl("_average_pool", average_pool);
  library.impl("_gate_sums", gate_sums);
  library.impl("_gate_backward", gate_backward);
  library.impl("_max_pool", max_pool);
  library.impl("_max_pool_backward", max_pool_backward);
}

}  // namespace fusedbn::planes
