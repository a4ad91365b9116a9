// The differentiable operator `normalize`. It reads no data, so it also runs on torch.compile's fake tensors.
#include <torch/csrc/autograd/custom_function.h>

#include "ops/layer.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Layer {
  const OperandList& list;
  Operands operands;
  RunningStats running;
  bool training;
  double eps;
  at::ArrayRef<double> limits;
  bool twice;  // it gives its output under two names, so that their gradients reach the kernel apart
};

struct Kernels {
  c10::TypedOperatorHandle<ForwardOperator> train, evaluate;
  c10::TypedOperatorHandle<BackwardOperator> backward;

  explicit Kernels(const std::string& prefix)
      : train(find_operator<ForwardOperator>((prefix + "_train").c_str())),
        evaluate(find_operator<ForwardOperator>((prefix + "_evaluate").c_str())),
        backward(find_operator<BackwardOperator>((prefix + "_backward").c_str())) {}
};

// The operators that take a projection are in an extension of their own, which the caller has loaded.
const Kernels& kernels_for(bool projects) {
  if (projects) {
    static const Kernels conv1x1(FUSEDBN_OP_NAME("_conv1x1"));
    return conv1x1;
  }
  static const Kernels layer(FUSEDBN_OP_NAME(""));
  return layer;
}

std::tuple<Tensor, Tensor, Tensor> run_forward(const Layer& layer, bool for_backward) {
  const Kernels& kernels = kernels_for(layer.operands.has(kProjection));
  const at::AutoDispatchBelowADInplaceOrView below;
  const auto& [mean, spread, counter, momentum] = layer.running;
  return (layer.training ? kernels.train : kernels.evaluate)
      .call(layer.list, layer.operands.activation.kind, layer.operands.activation.parameter, for_backward,
            mean, spread, counter, momentum, layer.eps, layer.limits);
}

OptionalTensor if_defined(const Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

// The bias and the residual matter to backward only through the activation.
bool backward_needs(const Operands& operands, int operand) {
  if (operand == kResidual) return !operands.derivative_needs_no_residual();
  return operand == kBias ? operands.activation.kind != kIdentity : operand != kResidualCoefficients;
}

// PyTorch's operators keep neither bias, so a program may change one in place before backward. No gradient
// depends on the values that they have by then.
bool kept_without_version(int operand) { return operand == kBias || operand == kPreBias; }

bool requires_grad(const OptionalTensor& tensor) { return present(tensor) && tensor->requires_grad(); }

// Whether PyTorch's own operators would keep this operand for backward. Each keeps only what the gradients of
// its own arguments need, so a frozen convolution keeps nothing.
bool stock_keeps(const Operands& operands, int operand) {
  const auto any_trained = [&](auto... which) { return (requires_grad(operands[which]) || ...); };
  const bool is_linear = operands.input().dim() == 2;
  switch (operand) {
    case kProjection:  // Autocast keeps its 16-bit copy instead.
      return operands[kProjection]->scalar_type() == operands.input().scalar_type() &&
             (is_linear ? any_trained(kInput) : any_trained(kInput, kProjection));
    case kInput:
      if (operands.has(kProjection))
        return is_linear ? any_trained(kProjection) : any_trained(kInput, kProjection);
      [[fallthrough]];
    case kWeight:
      return any_trained(kInput, kProjection, kPreBias, kPreScale, kWeight, kBias);
    case kPreScale:
      return any_trained(kInput, kProjection, kPreBias);
    default:
      return false;
  }
}

// A program may change the others in place too. Where backward needs such a value, the node is given a copy.
bool needs_own_copy(const Layer& layer, int operand) {
  const Operands& operands = layer.operands;
  if (!operands.has(operand) || operand == kBias) return false;
  if (operand == kPreBias)
    return operands.activation.comes_first() || (!layer.training && operands.has(kPreScale));
  return backward_needs(operands, operand) && !stock_keeps(operands, operand);
}

const char* key_of(int operand) { return operand == kBias ? "bias" : "pre_bias"; }

// The kernels give plain first derivatives. Anything more needs ATen operations.
bool needs_more_than_kernels(const Tensor& grad) {
  const c10::DispatchKeySet transforms({c10::DispatchKey::Batched, c10::DispatchKey::FuncTorchBatched,
                                        c10::DispatchKey::FuncTorchGradWrapper});
  return at::GradMode::is_enabled() || grad._fw_grad(0).defined() || grad.key_set().has_any(transforms);
}

struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static constexpr bool is_traceable = true;
  enum Saved { kStats = kOperands, kMask, kSaved };

  // The layer's tensors follow it once more, one by one, for autograd to see.
  template <class... Tensors>
  static variable_list forward(AutogradContext* context, const Layer& layer, const Tensors&...) {
    const Operands& operands = layer.operands;
    auto [y, stats, mask] = run_forward(layer, true);
    variable_list saved(kSaved);
    int64_t given = 0;
    for (int operand = 0; operand < kOperands; ++operand) {
      if (!operands.has(operand)) continue;
      given |= 1 << operand;
      if (!backward_needs(operands, operand)) continue;
      if (kept_without_version(operand)) {
        context->saved_data[key_of(operand)] = *operands[operand];
      } else {
        saved[operand] = *operands[operand];
      }
    }
    saved[kStats] = stats;
    if (operands.saves_mask()) saved[kMask] = mask;
    context->save_for_backward(std::move(saved));
    const Activation activation = operands.activation.in_backward();
    context->saved_data["settings"] =
        std::make_tuple(layer.training, layer.eps, int64_t(activation.kind), activation.parameter, given);
    return layer.twice ? variable_list{y, y.detach()} : variable_list{y};
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    // fusedbn/_norm/recompute.py implements it. In place of the mask it takes ones and zeros.
    static const auto differentiable =
        find_operator<BackwardOperator>(FUSEDBN_OP_NAME("_differentiable_backward"));
    variable_list saved = context->get_saved_variables();
    for (const int operand : {kBias, kPreBias}) {
      const auto found = context->saved_data.find(key_of(operand));
      if (found != context->saved_data.end()) saved[operand] = found->second.toTensor();
    }
    const auto [training, eps, activation, parameter, given] =
        context->saved_data["settings"].to<std::tuple<bool, double, int64_t, double, int64_t>>();
    Tensor grad = grads[0];
    OptionalTensor second = grads.size() > 1 ? OptionalTensor(grads[1]) : std::nullopt;
    const bool by_aten = std::ranges::any_of(grads, needs_more_than_kernels);
    if (second && by_aten) grad = grad.add(*std::exchange(second, std::nullopt));
    variable_list results(1 + kOperands);  // the first is the layer's
    Tensor* const gradients = results.data() + 1;
    std::array<bool, kOperands> wanted;
    OperandList operands;
    operands.reserve(kOperands);
    for (int operand = 0, edge = 0; operand < kOperands; ++operand) {
      wanted[operand] = (given >> operand & 1) && context->needs_input_grad(edge++);
      operands.push_back(if_defined(saved[operand]));
    }
    if (activation == kIdentity && !second && std::exchange(wanted[kResidual], false))
      gradients[kResidual] = grad;
    if (std::ranges::count(wanted, true) == 0) return results;

    const auto run_kernels = [&](const Tensor& of, at::ArrayRef<bool> flags) {
      const at::AutoDispatchBelowADInplaceOrView below;
      return kernels_for(saved[kProjection].defined())
          .backward.call(operands, activation, parameter, of, second, saved[kStats], if_defined(saved[kMask]),
                         training, eps, c10::List<bool>(flags));
    };
    std::vector<Tensor> computed;
    if (by_aten) {
      OptionalTensor open;
      if (saved[kMask].defined()) {
        std::array<bool, kOperands> only_residual = {};
        only_residual[kResidual] = true;
        open = run_kernels(saved[kInput].new_ones(grad.sizes()), only_residual)[0];
      }
      // Straight to the function: a transform has no rule for it, but has one for each operation in it.
      computed = differentiable.redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), operands, activation,
                                           parameter, grad, second, saved[kStats], open, training, eps,
                                           c10::List<bool>(at::ArrayRef<bool>(wanted)));
    } else {
      computed = run_kernels(grad, wanted);
    }
    for (int operand = 0, next = 0; operand < kOperands; ++operand) {
      if (wanted[operand]) gradients[operand] = std::move(computed[next++]);
    }
    return results;
  }
};

variable_list run_with_autograd(Layer& layer) {
  for (int operand = 0; operand < kOperands; ++operand) {
    if (needs_own_copy(layer, operand)) layer.operands.tensors[operand] = layer.operands[operand]->clone();
  }
  return std::apply([&](const auto&... tensors) { return FusedNorm::apply(layer, tensors...); },
                    layer.operands.tensors);
}

// A convolution of channels-last input gives its weight a channels-last gradient. This makes it contiguous,
// in far less host time than the two views of `contiguous_gradient` take.
struct ContiguousWeightGradient : torch::autograd::FunctionPostHook {
  variable_list operator()(const variable_list& gradients, const variable_list&) override {
    variable_list results = gradients;
    if (results[1].defined()) results[1] = results[1].flatten().view_as(results[1]);
    return results;
  }

  // Compiled autograd leaves the hook out, and chooses strides of its own.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}
};

void restore_weight_gradient(const Tensor& convolved) {
  const auto& node = convolved.grad_fn();
  if (node && node->name() == "ConvolutionBackward0")
    node->add_post_hook(std::make_unique<ContiguousWeightGradient>());
}

// With `Restores`, the input is a convolution's result, for `restore_weight_gradient`.
template <bool Twice, bool Restores = false>
auto normalize(const OperandList& list, int64_t activation, double parameter, const OptionalTensor& mean,
               const OptionalTensor& spread, const OptionalTensor& counter, std::optional<double> momentum,
               bool training, double eps, at::ArrayRef<double> limits) {
  Layer layer = {list,
                 {list, activation, parameter, /*takes_first=*/true},
                 {mean, spread, counter, momentum},
                 training,
                 eps,
                 limits,
                 Twice};
  if (Restores) restore_weight_gradient(layer.operands.input());
  if (at::GradMode::is_enabled()) {
    TORCH_CHECK(!requires_grad(mean), "normalisation is not differentiable with respect to running_mean");
    TORCH_CHECK(!requires_grad(spread), "normalisation is not differentiable with respect to ",
                limits.empty() ? "running_var" : "running_std");
  }
  const bool records =
      at::GradMode::is_enabled() && std::ranges::any_of(layer.operands.tensors, requires_grad);
  const variable_list outputs =
      records ? run_with_autograd(layer) : variable_list{std::get<0>(run_forward(layer, false))};
  if constexpr (Twice) {
    return std::tuple(outputs.front(), outputs.back());
  } else {
    return outputs.front();
  }
}

}  // namespace

FUSEDBN_LIBRARY(library) {
#define FUSEDBN_LAYER \
  "(" FUSEDBN_OPERANDS ", " FUSEDBN_MOVED_STATS ", bool training, float eps, float[] limits)"
  library.def("normalize" FUSEDBN_LAYER " -> Tensor", normalize<false>);
  library.def("_normalize_twice" FUSEDBN_LAYER " -> (Tensor, Tensor)", normalize<true>);
  library.def("_normalize_restoring" FUSEDBN_LAYER " -> Tensor", normalize<false, true>);
  library.def("_normalize_twice_restoring" FUSEDBN_LAYER " -> (Tensor, Tensor)", normalize<true, true>);
  library.def("_restore_weight_gradient(Tensor convolved) -> ()", restore_weight_gradient);
  library.def("_differentiable_backward" FUSEDBN_BACKWARD_SCHEMA);
}

}  // namespace fusedbn
