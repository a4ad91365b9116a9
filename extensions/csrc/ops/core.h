// From tensors to kernel launches: what all operators share below autograd.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "kernels/arguments.h"
#include "ops/checks.h"

namespace fusedbn {

// One operator call: makes the input's device current, and lays every full-size tensor out as the input is.
// It keeps the copies that this takes, so their addresses hold until it ends.
class Call {
 public:
  explicit Call(const Tensor& input);

  const void* x() const { return x_.const_data_ptr(); }
  const void* like_input(const char* name, const OptionalTensor& tensor);
  ChannelVector per_channel(const char* name, const OptionalTensor& vector) const;

  Tensor new_like_input() const;
  Tensor new_tensor(at::IntArrayRef sizes, at::ScalarType type) const;
  // For a gradient: of the parameter's type, or without one of the computing type.
  Tensor new_per_channel(const OptionalTensor& parameter) const;
  Tensor new_stats(bool needed) const;
  Tensor new_mask(bool needed) const;

  // Points the arguments at what forward saved. The gate is the mask or the residual, if there was one.
  void restore(Backward& arguments, const Tensor& stats, const OptionalTensor& gate);

  void run(const Forward& arguments, int phases) const;
  // A residual's gradient that the caller gives no place for goes to a temporary.
  void run(Backward arguments, int phases) const;

 private:
  int64_t mask_bytes() const;
  template <class Direction>
  void launch(const Direction& arguments, int phases, int tensors, int side_bytes) const;

  c10::DeviceGuard guard_;
  at::MemoryFormat format_;
  Tensor x_;
  c10::SmallVector<Tensor, 2> copies_;
};

struct RunningStats {
  const OptionalTensor &mean, &spread, &counter;
  std::optional<double> momentum;  // none: the cumulative average
};

// Checks the buffers and points the arguments at them. Call it last: it may advance the counter.
void bind_running_stats(Forward& arguments, const Call& call, const Tensor& input,
                        const RunningStats& running);

Activation make_activation(int64_t kind, double parameter);

// For tests and tuning: what is forced on every plan, and what the last launch did.
struct Inspection {
  Choice forced;
  std::optional<DeviceLimits> limits;
  Plan last_plan;
  int64_t launches;
};
void start_inspecting(Inspection* inspection);

}  // namespace fusedbn
