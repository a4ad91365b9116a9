// The operators of fusedbn/_fusions/gate.py.
#include "fusions/gate/arguments.h"
#include "planes/call.h"

namespace fusedbn::planes {
namespace {

PlaneWork plane_work(PlaneCall& call, const Operands& operands, const Tensor& coefficients,
                     const OptionalTensor& gate, bool sums) {
  const Tensor& x = call.dense_input();
  PlaneWork work = {tiling_of(x, sums), call.x(), call.saved_stats("coefficients", coefficients),
                    operands.activation};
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

Tensor plane_mean(const OperandList& list, int64_t activation, double parameter, const Tensor& coefficients) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, coefficients, {}, true);
  const auto [mean, partials] = add_plane_results(work, call, 1);
  call.launch([&]<class T>(T, void* stream) { GateKernels<T>::plane_mean(work, stream); });
  return mean;
}

Tensor gate(const OperandList& list, int64_t activation, double parameter, const Tensor& coefficients,
            const OptionalTensor& gates, const OptionalTensor& offset, const OptionalTensor& added) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, coefficients, gates, false);
  if (present(offset))
    work.offset = call.saved_buffer("offset", *offset, operands.input().scalar_type(),
                                    int64_t(work.tiling.samples) * work.tiling.channels);
  work.other = call.like_input("residual", added);
  const Tensor y = call.new_like_input();
  work.result = y.data_ptr();
  call.launch([&]<class T>(T, void* stream) { GateKernels<T>::gate(work, stream); });
  return y;
}

std::tuple<Tensor, Tensor> gate_sums(const OperandList& list, int64_t activation, double parameter,
                                     const Tensor& coefficients, const OptionalTensor& gates,
                                     const OptionalTensor& grad) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  PlaneWork work = plane_work(call, operands, coefficients, gates, true);
  work.other = call.like_input("grad_out", grad);
  const auto [dgate, partials] = add_plane_results(work, call, kPlaneSums);
  const Tensor sums = call.new_tensor({dgate.size(0), kPlaneSums, dgate.size(1)}, real_type(dgate));
  work.sums = sums.data_ptr();
  call.launch([&]<class T>(T, void* stream) { GateKernels<T>::gate_sums(work, stream); });
  return {dgate, sums};
}

std::vector<Tensor> gate_backward(const OperandList& list, int64_t activation, double parameter,
                                  const Tensor& coefficients, const OptionalTensor& grad,
                                  const Tensor& plane_sums, const OptionalTensor& mean_grad,
                                  at::TensorList sums, bool training, double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  const int64_t planes = x.size(0) * x.size(1);
  BackwardSteps steps(
      call, operands,
      call.backward_arguments(operands, grad.value_or(Tensor()), coefficients, {}, training, eps), sums,
      wanted);
  const GateBackward work = {
      input_gradient_of(call, steps),
      call.saved_buffer("plane_sums", plane_sums, real_type(x), planes * kPlaneSums),
      present(mean_grad) ? call.saved_buffer("mean_grad", *mean_grad, x.scalar_type(), planes) : nullptr};
  call.launch([&]<class T>(T, void* stream) { GateKernels<T>::backward(work, stream); });
  return steps.results();
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_plane_mean" FUSEDBN_NORMALIZED ") -> Tensor");
  library.def("_gate" FUSEDBN_NORMALIZED ", Tensor? gate, Tensor? offset, Tensor? added) -> Tensor");
  library.def("_gate_sums" FUSEDBN_NORMALIZED ", Tensor? gate, Tensor? grad) -> (Tensor, Tensor)");
  library.def("_gate_backward" FUSEDBN_NORMALIZED
              ", Tensor? grad, Tensor plane_sums, Tensor? mean_grad" FUSEDBN_STEPS);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_plane_mean", plane_mean);
  library.impl("_gate", gate);
  library.impl("_gate_sums", gate_sums);
  library.impl("_gate_backward", gate_backward);
}

}  // namespace fusedbn::planes
