// The operators of fusedbn/_fusions/narrowing.py.
#include <ATen/ops/empty.h>

#include "fusions/narrowing/arguments.h"
#include "ops/library.h"
#include "ops/steps.h"

namespace fusedbn::narrowing {
namespace {

constexpr int64_t kMaxSamples = 1 << 20, kMaxPositions = 1 << 26;  // The kernels count these in int.
constexpr int kMostTurnsInASum = 256;                              // that a thread adds up in float32
constexpr int kTurnsToStart = 6;  // What a warp does before and after its rows takes about as long as these.

Product product_of(Call& call, const Operands& operands, const Tensor& coefficients,
                   const OptionalTensor& gate, const Tensor& weight) {
  const Tensor& x = call.dense_input();
  const int64_t inputs = x.size(1), outputs = weight.dim() == 4 ? weight.size(0) : 0;
  const int64_t positions = x.numel() / x.size(0) / inputs;
  TORCH_CHECK(x.element_size() == 2 && inputs % 8 == 0 && inputs <= kMaxInputs && outputs % 8 == 0 &&
                  outputs > 0 && outputs <= kMaxOutputs && weight.size(1) == inputs &&
                  x.size(0) <= kMaxSamples && positions <= kMaxPositions,
              "the kernels take no ", x.scalar_type(), " input of shape ", x.sizes(),
              " with a weight of shape ", weight.sizes());
  return {
      .samples = int(x.size(0)),
      .positions = int(positions),
      .inputs = int(inputs),
      .outputs = int(outputs),
      .x = call.x(),
      .stats = call.saved_stats("coefficients", coefficients),
      .activation = operands.activation,
      .gate = present(gate) ? call.saved_buffer("gate", *gate, x.scalar_type(), x.size(0) * inputs) : nullptr,
      .weight = call.saved_buffer("conv_weight", weight, x.scalar_type(), outputs * inputs)};
}

// Chooses the parts with which the last wave of blocks ends soonest. A part takes `rows` positions at a turn.
template <class Work>
void divide_planes(Work& work, int rows, const Tensor& x) {
  const DeviceLimits limits = planning_limits(x.device());
  TORCH_CHECK(work.shared_bytes() <= limits.shared_per_block, "the weight does not fit in shared memory");
  const int wave =
      limits.sms * std::clamp(limits.shared_per_sm / (work.shared_bytes() + 1024), 1, work.resident_blocks());
  const int turns = ceil_div(work.positions, rows), fewest = ceil_div(turns, kMostTurnsInASum);
  const int turn = std::is_same_v<Work, ForwardWork> ? work.slabs() : 1;
  int64_t soonest = INT64_MAX;
  Work trial = work;
  for (int parts = fewest; parts <= std::min<int>(turns, fewest + ceil_div(4 * wave, work.samples));
       parts += 1 + parts / 16) {
    trial.span = ceil_div(turns, parts) * rows;
    trial.parts = ceil_div(work.positions, trial.span);
    const int64_t end = ceil_div(trial.blocks(), wave) * (trial.span / rows * turn + kTurnsToStart);
    if (end < soonest) soonest = end, work = trial;
  }
}

template <class Work>
void launch(const Work& work, const Tensor& x) {
  if (Inspection* const inspection = current_inspection()) ++inspection->launches;
  void* const stream = current_stream(x.device());
  x.scalar_type() == at::kHalf ? Kernels<Half>::launch(work, stream)
                               : Kernels<BFloat16>::launch(work, stream);
}

Call call_on(const Tensor& input) {
  TORCH_CHECK(input.dim() == 4, "the kernels take no input of shape ", input.sizes());
  return Call(input, at::MemoryFormat::ChannelsLast);
}

Tensor forward(const OperandList& list, int64_t activation, double parameter, const Tensor& coefficients,
               const OptionalTensor& gate, const Tensor& weight) {
  const Operands operands(list, activation, parameter);
  Call call = call_on(operands.input());
  const Tensor& x = call.dense_input();
  ForwardWork work = {product_of(call, operands, coefficients, gate, weight)};
  divide_planes(work, kWarps * kForwardRows, x);
  const Tensor z = at::empty({x.size(0), work.outputs, x.size(2), x.size(3)}, x.options(), rows_format(x));
  work.z = z.data_ptr();
  launch(work, x);
  return z;
}

// Gives the gradient of the convolution's input, what `_gate_sums` gives for that, and the weight's gradient.
std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const OperandList& list, int64_t activation,
                                                    double parameter, const Tensor& coefficients,
                                                    const OptionalTensor& gate, const Tensor& weight,
                                                    const Tensor& grad) {
  const Operands operands(list, activation, parameter);
  Call call = call_on(operands.input());
  const Tensor& x = call.dense_input();
  BackwardWork work = {product_of(call, operands, coefficients, gate, weight)};
  check_device("grad_out", grad, x);
  TORCH_CHECK(grad.sizes() == at::IntArrayRef({x.size(0), work.outputs, x.size(2), x.size(3)}),
              "grad_out does not have the output's shape: ", grad.sizes());
  divide_planes(work, kBackwardRows, x);
  const Tensor dz = dense_and_aligned(grad, x.scalar_type(), rows_format(x)), dy = call.new_like_input();
  const Tensor dgate = call.new_tensor({work.samples, work.inputs}, x.scalar_type());
  const Tensor dweight = new_weight_gradient(weight);
  const Tensor sums = call.new_tensor({work.samples, planes::kPlaneSums, work.inputs}, at::kFloat);
  const Tensor partial_sums = call.new_tensor({work.parts, sums.numel()}, at::kFloat);
  const Tensor partial_weights = call.new_tensor({work.teams(), weight.numel()}, at::kFloat);
  work.dz = dz.const_data_ptr();
  work.dy = dy.data_ptr(), work.dgate = dgate.data_ptr(), work.dweight = dweight.data_ptr();
  work.sums = sums.data_ptr<float>();
  work.partial_sums = partial_sums.data_ptr<float>();
  work.partial_weights = partial_weights.data_ptr<float>();
  launch(work, x);
  return {dy, dgate, sums, dweight};
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_narrowing" FUSEDBN_NORMALIZED ", Tensor? gate, Tensor weight) -> Tensor");
  library.def("_narrowing_backward" FUSEDBN_NORMALIZED
              ", Tensor? gate, Tensor weight, Tensor grad) -> (Tensor, Tensor, Tensor, Tensor)");
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_narrowing", forward);
  library.impl("_narrowing_backward", backward);
}

}  // namespace fusedbn::narrowing
