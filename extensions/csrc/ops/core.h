// From tensors to kernel launches: what all operators share below autograd.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "kernels/arguments.h"
#include "ops/operands.h"

namespace fusedbn {

// y, and what backward needs: the coefficients and the mask. One that is not needed is empty.
using ForwardResults = std::tuple<Tensor, Tensor, Tensor>;

// One operator call: makes the input's device current, and lays every full-size tensor out as the input is.
// It keeps the copies that this takes, so their addresses hold until it ends.
class Call {
 public:
  explicit Call(const Tensor& input, std::optional<at::MemoryFormat> format = std::nullopt);

  const Tensor& dense_input() const { return x_; }
  const void* x() const { return x_.const_data_ptr(); }
  const void* like_input(const char* name, const OptionalTensor& tensor);
  // For a tensor that one of our operators made for another. Hooks may have given it any strides or offset.
  void* saved_buffer(const char* name, const Tensor& tensor, at::ScalarType type, int64_t size);
  void* saved_stats(const char* name, const OptionalTensor& stats);
  ChannelVector per_channel(const char* name, const OptionalTensor& vector) const;

  Tensor new_like_input() const;
  Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type) const;
  // For a gradient: of the parameter's type, or without one of the computing type.
  Tensor new_per_channel(const OptionalTensor& parameter) const;
  Tensor new_stats(bool needed) const;
  Tensor new_mask(const Operands& operands, bool for_backward) const;
  ForwardResults new_results(const Operands& operands, bool for_backward) const;

  // These check the operands, and point the kernels' arguments at them.
  Forward forward_arguments(const Operands& operands, const ForwardResults& results, bool training,
                            double eps);
  Backward backward_arguments(const Operands& operands, const Tensor& grad, const Tensor& stats,
                              const OptionalTensor& mask, bool training, double eps);
  // Call it after every other check: it may advance the counter.
  void bind_running_stats(Forward& arguments, const RunningStats& running);
  // Appends the wanted gradients of the per-channel operands to `results`, for the kernels to fill.
  void add_channel_gradients(Backward& arguments, const Operands& operands, const c10::List<bool>& wanted,
                             std::vector<Tensor>& results) const;

  // Only the per-channel step, from given moments or from the running statistics.
  void finish(const Forward& arguments) const;
  void run(const Forward& arguments, int phases) const;
  // A residual's gradient that the caller gives no place for goes to a temporary.
  void run(Backward arguments, int phases) const;

 private:
  template <class Direction>
  void launch(const Direction& arguments, int phases, int tensors, int side_bytes) const;

  c10::DeviceGuard guard_;
  at::MemoryFormat format_;
  Tensor x_;
  c10::SmallVector<Tensor, 4> copies_;
};

// A mask follows the memory format that the input had in forward, which hooks on saved tensors do not keep.
// Its size tells which that was.
std::optional<at::MemoryFormat> format_of_mask(const Tensor& input, const OptionalTensor& mask);

// The memory format in which the channels of a position lie together.
at::MemoryFormat rows_format(const Tensor& input);

bool is_aligned(const Tensor& tensor);
// The tensor itself if it is all that already, and otherwise a copy.
Tensor dense_and_aligned(const Tensor& tensor, at::ScalarType type,
                         at::MemoryFormat format = at::MemoryFormat::Contiguous);

// For a convolution's weight: dense, and with the weight's own strides where that has no other order.
// It is float32 if `wide`, for a weight that autocast has rounded.
Tensor new_weight_gradient(const Tensor& weight, bool wide = false);

// Calls `use` with a value of the kernels' type for these elements.
template <class Use>
auto with_element_type(at::ScalarType type, const Use& use) {
  if (type == at::kHalf) return use(Half{});
  if (type == at::kBFloat16) return use(BFloat16{});
  return type == at::kFloat ? use(float{}) : use(double{});
}

// None for BatchNorm. For Renorm they are rmax, dmax, then the steps of any schedule.
void bind_limits(Forward& arguments, at::ArrayRef<double> limits);

// The cudaStream_t on which PyTorch queues this device's work.
void* current_stream(at::Device device);

// For tests and tuning: what is forced on every plan, and what the last launch did.
struct Inspection {
  Choice forced;
  std::optional<DeviceLimits> limits;
  std::vector<int64_t> forced_tilings;  // of the 1x1 kernels: see fusions/conv1x1/tiling.h
  Plan last_plan;
  int64_t launches;
};
void start_inspecting(Inspection* inspection);
Inspection* current_inspection();  // null outside tests and tuning

// make_plan(), with a ValueError for an input that is too large.
Plan plan_or_raise(const Problem& problem, const DeviceLimits& limits, const Choice& forced);

// The limits that plans for this device are made within.
DeviceLimits planning_limits(at::Device device);

}  // namespace fusedbn
