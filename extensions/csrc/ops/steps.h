// What the backward operators of all consumers share. fusedbn/_norm/consumer.py calls them.
//
// Such an operator works in two steps. The first takes each channel's two sums, and from them the parameters'
// gradients. The second writes the input's gradient. A call that does not want the input's gradient stops
// between them, and ends its results with the `sums`. Given those, a later call takes only the second step.
#pragma once

#include "ops/core.h"

// The start of a consumer's schema, and the end of its backward's.
#define FUSEDBN_NORMALIZED "(" FUSEDBN_OPERANDS ", Tensor coefficients"
#define FUSEDBN_STEPS ", Tensor[] sums, bool training, float eps, bool[] wanted) -> Tensor[]"

namespace fusedbn {

class BackwardSteps {
 public:
  BackwardSteps(Call& call, const Operands& operands, const Backward& arguments, at::TensorList sums,
                const c10::List<bool>& wanted)
      : layer(arguments), resumes(!sums.empty()) {
    TORCH_CHECK(wanted.size() == kOperands && !wanted[kResidual] && (!resumes || wanted[kInput]),
                "invalid gradient flags");
    if (wanted[kInput]) layer.dx = results_.emplace_back(call.new_like_input()).data_ptr();
    const int64_t size = 2 * operands.input().size(1) + 1;
    if (resumes) {
      layer.totals = static_cast<double*>(call.saved_buffer("totals", sums.back(), at::kDouble, size));
    } else {
      call.add_channel_gradients(layer, operands, wanted, results_);
      layer.totals = (totals = call.new_tensor({size}, at::kDouble)).data_ptr<double>();
    }
  }

  bool stops() const { return !layer.dx; }

  // A further gradient, which then stands before any sums.
  void add_result(const Tensor& gradient) { results_.push_back(gradient); }

  // The sums are the totals, after the gradient before the activation if the first step has written that.
  std::vector<Tensor> results(const Tensor& filtered = {}) {
    if (stops() && filtered.defined()) results_.push_back(filtered);
    if (stops()) results_.push_back(totals);
    return std::move(results_);
  }

  Backward layer;
  Tensor totals;
  const bool resumes;

 private:
  std::vector<Tensor> results_;
};

}  // namespace fusedbn
