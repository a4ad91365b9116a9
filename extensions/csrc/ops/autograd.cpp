// The layer's autograd node. It reads no data, so it also runs on the fake tensors of torch.compile.
#include <ATen/ops/ones_like.h>
#include <torch/csrc/autograd/custom_function.h>

#include "ops/layer.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// extensions/higher_order.py implements it.
using DifferentiableBackward = std::vector<Tensor>(const Tensor&, const c10::List<OptionalTensor>&,
                                                   const Tensor&, const OptionalTensor&, bool, double,
                                                   int64_t, double, c10::List<bool>);

std::tuple<Tensor, Tensor, Tensor> run_forward(const Layer& layer, bool for_backward) {
  static const auto train = find_operator<ForwardOperator>(FUSEDBN_OP_NAME("_train"));
  static const auto evaluate = find_operator<ForwardOperator>(FUSEDBN_OP_NAME("_evaluate"));
  const at::AutoDispatchBelowADInplaceOrView below;
  return (layer.training ? train : evaluate)
      .call(layer.input, layer.residual, layer.activation, layer.activation_parameter, for_backward,
            layer.weight, layer.bias, layer.pre_scale, layer.pre_bias, layer.running.mean,
            layer.running.spread, layer.running.counter, layer.running.momentum, layer.eps, layer.limits);
}

OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// The kernels give plain first derivatives. Anything more needs ATen operations.
bool needs_more_than_kernels(const Tensor& grad) {
  const c10::DispatchKeySet transforms({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched,
                                        c10::DispatchKey::FuncTorchGradWrapper});
  return at::GradMode::is_enabled() || grad._fw_grad(0).defined() || grad.key_set().has_any(transforms);
}

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static constexpr bool is_traceable = true;
  enum Saved { kStats = kOperands, kMask };

  // The tensors are given twice: on their own for autograd to see, and in the layer with the buffers.
  static Tensor forward(AutogradContext* context, const Tensor&, const OptionalTensor&, const OptionalTensor&,
                        const OptionalTensor&, const OptionalTensor&, const OptionalTensor&,
                        const Layer& layer) {
    auto [y, stats, mask] = run_forward(layer, true);
    const auto kept = [](const OptionalTensor& tensor, bool needed = true) {
      return needed && present(tensor) ? *tensor : Tensor();
    };
    const bool replays = layer.activation != kIdentity;
    const bool masked = layer.activation == kRelu && present(layer.residual);
    context->save_for_backward({layer.input, kept(layer.residual, replays && !masked), kept(layer.weight),
                                kept(layer.bias, replays), kept(layer.pre_scale), kept(layer.pre_bias), stats,
                                kept(mask, masked)});
    int64_t given = 1 << kInput, operand = kResidual;
    for (const auto* tensor :
         {&layer.residual, &layer.weight, &layer.bias, &layer.pre_scale, &layer.pre_bias}) {
      given |= int64_t(present(*tensor)) << operand++;
    }
    context->saved_data["settings"] =
        std::make_tuple(layer.training, layer.eps, layer.activation, layer.activation_parameter, given);
    return y;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    static const auto kernels = find_operator<BackwardOperator>(FUSEDBN_OP_NAME("_backward"));
    static const auto differentiable =
        find_operator<DifferentiableBackward>(FUSEDBN_OP_NAME("_differentiable_backward"));
    const variable_list saved = context->get_saved_variables();
    const auto [training, eps, activation, parameter, given] =
        context->saved_data["settings"].to<std::tuple<bool, double, int64_t, double, int64_t>>();
    const Tensor& grad = grads[0];
    variable_list results(kOperands + 1);
    std::array<bool, kOperands> wanted;
    for (int operand = 0, edge = 0; operand < kOperands; ++operand) {
      wanted[operand] = (given >> operand & 1) && context->needs_input_grad(edge++);
    }
    if (activation == kIdentity && std::exchange(wanted[kResidual], false)) results[kResidual] = grad;
    if (std::ranges::count(wanted, true) == 0) return results;

    const auto run_kernels = [&](const Tensor& of, at::ArrayRef<bool> flags) {
      const at::AutoDispatchBelowADInplaceOrView below;
      const Tensor& gate = saved[kMask].defined() ? saved[kMask] : saved[kResidual];
      return kernels.call(of, saved[kInput], saved[kStats], if_defined(gate), if_defined(saved[kWeight]),
                          if_defined(saved[kPreScale]), if_defined(saved[kPreBias]), training, eps,
                          activation, parameter, c10::List<bool>(flags));
    };
    std::vector<Tensor> computed;
    if (needs_more_than_kernels(grad)) {
      OptionalTensor gate;
      if (saved[kMask].defined()) {
        gate = run_kernels(at::ones_like(saved[kInput]), {false, true, false, false, false, false})[0];
      }
      c10::List<OptionalTensor> operands;
      for (int operand = 0; operand < kOperands; ++operand) operands.push_back(if_defined(saved[operand]));
      // Straight to the function: a transform has no rule for it, but has one for each operation in it.
      computed = differentiable.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), grad, operands,
                                           saved[kStats], gate, training, eps, activation, parameter,
                                           c10::List<bool>(at::ArrayRef<bool>(wanted)));
    } else {
      computed = run_kernels(grad, wanted);
    }
    for (int operand = 0, next = 0; operand < kOperands; ++operand) {
      if (wanted[operand]) results[operand] = std::move(computed[next++]);
    }
    return results;
  }
};

bool requires_grad(const OptionalTensor& tensor) { return present(tensor) && tensor->requires_grad(); }

}  // namespace

Tensor normalize(const Layer& layer) {
  if (at::GradMode::is_enabled()) {
    TORCH_CHECK(!requires_grad(layer.running.mean),
                "normalisation is not differentiable with respect to running_mean");
    TORCH_CHECK(!requires_grad(layer.running.spread), "normalisation is not differentiable with respect to ",
                layer.limits.empty() ? "running_var" : "running_std");
    if (layer.input.requires_grad() || requires_grad(layer.residual) || requires_grad(layer.weight) ||
        requires_grad(layer.bias) || requires_grad(layer.pre_scale) || requires_grad(layer.pre_bias)) {
      return FusedNorm::apply(layer.input, layer.residual, layer.weight, layer.bias, layer.pre_scale,
                              layer.pre_bias, layer);
    }
  }
  return std::get<0>(run_forward(layer, false));
}

FUSEDBN_LIBRARY(library) {
  library.def(
      "_differentiable_backward(Tensor grad, Tensor?[] operands, Tensor stats, Tensor? gate, bool training, "
      "float eps, int activation, float activation_parameter, bool[] wanted) -> Tensor[]");
}

}  // namespace fusedbn
