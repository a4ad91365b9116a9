// split_linear(x, weight, bias) = x * weight^T + bias in float32, on tensor cores where that pays. See
// docs/gemm.md.
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/version.h>

#include <algorithm>

#include "gemm/gemm.h"
#include "ops/core.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

using gemm::tiles_of;

enum class GemmRoute { kPlain, kCublas, kHopper };

// cuBLAS accumulates on the tensor cores alone, which truncate, so it gets this much depth at a time.
constexpr int kCublasChunk = 128;

GemmRoute fastest_route(int64_t m, int64_t n, int64_t depth, const gemm::Gpu& gpu) {
  const double work = double(m) * n * depth;
  if (gpu.hopper_kernel && depth >= 256) {
    // Microseconds, from an H100: fixed cost, whole waves of tiles, and the pass over the smaller operand.
    const double waves = tiles_of(tiles_of(m) * tiles_of(n), gpu.multiprocessors);
    const double split = 25 + waves * (6 + depth / 50.) + std::min(m, n) * depth / 2e5;
    const double plain = work / 1.9e5 / gpu.multiprocessors;
    if (1.25 * split < plain) return GemmRoute::kHopper;
  }
  // Only data-centre chips multiply float16 enough faster than float32 to pay for three products, and have
  // the float64 speed that the guard needs. At less depth, float32 is more accurate than the chunks; with a
  // smaller output, the chunks cannot fill the chip.
  const bool data_centre =
      gpu.minor == 0 && (gpu.major == 8 || (gpu.major == 9 && !gpu.hopper_kernel) || gpu.major == 10);
  const bool large = depth >= 4096 && std::min(m, n) >= 1024 && m * n >= 1 << 23;
  return data_centre && large ? GemmRoute::kCublas : GemmRoute::kPlain;
}

bool wants_full_precision() {
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 10  // exported files also run on 2.9
  const std::string precision = at::globalContext().float32Precision("cuda", "matmul");
  return precision == "none" || precision == "ieee";
#else
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL);
  return precision == at::Float32Precision::NONE || precision == at::Float32Precision::IEEE;
#endif
}

int64_t whole_steps(int64_t size) { return tiles_of(size, 2 * gemm::kStep) * 2 * gemm::kStep; }

// A matrix, with room for its features' factors and its rows' units.
struct GemmInput {
  Tensor values, scales, balanced;

  GemmInput(const Tensor& matrix, const Tensor& flag)
      : values(matrix),
        scales(matrix.new_empty({whole_steps(matrix.size(1)) + matrix.size(0)})),
        balanced(flag) {}

  gemm::Operand operand() const {
    return {values.const_data_ptr<float>(),
            int(values.size(0)),
            int(values.size(1)),
            values.stride(0),
            values.stride(1),
            scales.mutable_data_ptr<float>() + whole_steps(values.size(1)),
            scales.mutable_data_ptr<float>(),
            balanced.mutable_data_ptr<int>()};
  }

  // Into float16 rows of twice the padded depth.
  gemm::Halves split(const Tensor& storage, int group, void* stream) const {
    const gemm::Halves halves{storage.mutable_data_ptr(), int(whole_steps(values.size(1))), group};
    gemm::split(operand(), halves, stream);
    return halves;
  }
};

// A copy with padded lines. It keeps the layout, because a copy that transposes is slow.
Tensor with_aligned_lines(const Tensor& matrix) {
  const bool transposed = matrix.stride(0) == 1;
  const Tensor lines = transposed ? matrix.t() : matrix;
  const Tensor copy =
      lines.new_empty({lines.size(0), whole_steps(lines.size(1))}).narrow(1, 0, lines.size(1)).copy_(lines);
  return transposed ? copy.t() : copy;
}

void hopper_product(const GemmInput& x, const GemmInput& weight, Tensor& out, int multiprocessors,
                    void* stream) {
  // The larger operand is split inside the kernel, and so costs neither a pass nor memory.
  const bool swap = out.size(1) > out.size(0);
  GemmInput larger = swap ? weight : x;
  const GemmInput& smaller = swap ? x : weight;
  if (!gemm::has_aligned_lines(larger.operand())) larger.values = with_aligned_lines(larger.values);
  const Tensor storage = out.new_empty({smaller.values.size(0), 2, whole_steps(x.values.size(1))}, at::kHalf);
  gemm::multiply_on_hopper(larger.operand(), smaller.operand(), smaller.split(storage, gemm::kStep, stream),
                           {out.mutable_data_ptr<float>(), out.stride(swap), out.stride(!swap)},
                           multiprocessors, stream);
}

// Leaves `out` in the operands' units.
void cublas_product(const GemmInput& x, const GemmInput& weight, Tensor& out, void* stream) {
  // cuBLAS is several times slower on an unaligned output. The added columns are computed and dropped.
  const int64_t m = out.size(0), n = out.size(1), wide = tiles_of(n, 8) * 8,
                depth = whole_steps(x.values.size(1));
  const Tensor left = out.new_empty({m, 2, depth}, at::kHalf),
               right = out.new_empty({wide, 2, depth}, at::kHalf);
  x.split(left, depth, stream);
  weight.split(right, depth, stream);
  const Tensor x_high = left.select(1, 0), weight_high = right.select(1, 0).t();
  Tensor sums = wide == n ? out : out.new_empty({m, wide});
  at::mm_out(sums, left.select(1, 1), weight_high, at::kFloat);
  at::addmm_out(sums, sums, x_high, right.select(1, 1).t(), at::kFloat);
  for (int64_t k = 0; k < depth; k += kCublasChunk) {
    at::addmm_out(sums, sums, x_high.slice(1, k, k + kCublasChunk), weight_high.slice(0, k, k + kCublasChunk),
                  at::kFloat);
  }
  if (wide != n) out.copy_(sums.narrow(1, 0, n));
}

GemmRoute named_route(std::string_view name, const gemm::Gpu& gpu) {
  TORCH_CHECK_VALUE(name == "cublas" || name == "hopper", "route must be 'cublas', 'hopper' or None, got '",
                    name, "'");
  TORCH_CHECK_VALUE(gpu.major >= 8, "a split product needs compute capability 8.0 or later");
  TORCH_CHECK_VALUE(name == "cublas" || gpu.hopper_kernel,
                    "route 'hopper' needs compute capability 9.0, and a build for it by CUDA 12.5 or later");
  return name == "cublas" ? GemmRoute::kCublas : GemmRoute::kHopper;
}

// `forced` overrides the choice by speed, for tests.
Tensor split_linear(const Tensor& x, const Tensor& weight, std::optional<std::string_view> forced,
                    const OptionalTensor& bias) {
  TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && x.size(1) == weight.size(1),
              "x and weight must be matrices with as many columns each, got ", x.sizes(), " and ",
              weight.sizes());
  TORCH_CHECK(x.scalar_type() == at::kFloat && weight.scalar_type() == at::kFloat,
              "x and weight must be float32, got ", x.scalar_type(), " and ", weight.scalar_type());
  TORCH_CHECK(x.device() == weight.device(), "x is on ", x.device(), " but weight is on ", weight.device());
  const int64_t m = x.size(0), n = weight.size(0), depth = x.size(1);
  Tensor out = x.new_empty({m, n});
  const auto plain = [&] {
    return present(bias) ? at::addmm_out(out, *bias, x, weight.t()) : at::mm_out(out, x, weight.t());
  };
  // The kernels count rows and depth in int.
  const bool in_range = std::min({m, n, depth}) > 0 && std::max({m, n, depth}) < 1 << 29;
  if (!x.is_cuda() || !in_range || !wants_full_precision()) return plain();

  const c10::DeviceGuard on_device(x.device());
  const gemm::Gpu gpu = gemm::describe_gpu(x.get_device());
  const GemmRoute route = forced ? named_route(*forced, gpu) : fastest_route(m, n, depth, gpu);
  // With float16 accumulation allowed, PyTorch refuses a float32 product of float16 operands.
  const bool refused = route == GemmRoute::kCublas && at::globalContext().allowFP16AccumulationCuBLAS();
  if (route == GemmRoute::kPlain || refused) return plain();

  void* stream = current_stream(x.device());
  const Tensor balanced = x.new_empty({1}, at::kInt);
  const GemmInput left(x, balanced), right(weight, balanced);
  gemm::balance(left.operand(), right.operand(), int(whole_steps(depth)), stream);
  if (route == GemmRoute::kHopper) {
    hopper_product(left, right, out, gpu.multiprocessors, stream);
  } else {
    cublas_product(left, right, out, stream);
  }
  const Tensor unsafe = x.new_empty({tiles_of(m), tiles_of(n)}, at::kBool);
  gemm::guard(left.operand(), right.operand(), out.mutable_data_ptr<float>(), route == GemmRoute::kCublas,
              unsafe.mutable_data_ptr<bool>(), stream);
  return present(bias) ? out.add_(*bias) : out;
}

Tensor dispatch_split_linear(const Tensor& x, const Tensor& weight, std::optional<std::string_view> route,
                             const OptionalTensor& bias = {}) {
  static const auto op = find_operator<decltype(split_linear)>(FUSEDBN_OP_NAME("split_linear"));
  return op.call(x, weight, route, bias);
}

// Both gradients are products of the same kind, so it is differentiable to any order.
struct SplitLinear : torch::autograd::Function<SplitLinear> {
  using Context = torch::autograd::AutogradContext;
  using Tensors = torch::autograd::variable_list;

  static Tensor forward(Context* ctx, const Tensor& x, const Tensor& weight,
                        std::optional<std::string_view> route, const OptionalTensor& bias) {
    ctx->save_for_backward({weight.requires_grad() ? x : Tensor(), x.requires_grad() ? weight : Tensor()});
    ctx->saved_data["route"] = std::optional<std::string>(route);
    ctx->saved_data["biased"] = present(bias);
    const at::AutoDispatchBelowADInplaceOrView below;
    return dispatch_split_linear(x, weight, route, bias);
  }

  static Tensors backward(Context* ctx, const Tensors& grads) {
    const Tensors saved = ctx->get_saved_variables();
    const auto route = ctx->saved_data["route"].toOptional<std::string>();
    Tensors result(4);
    if (ctx->needs_input_grad(0)) result[0] = dispatch_split_linear(grads[0], saved[1].t(), route);
    if (ctx->needs_input_grad(1)) result[1] = dispatch_split_linear(grads[0].t(), saved[0].t(), route);
    if (ctx->saved_data["biased"].toBool() && ctx->needs_input_grad(2)) result[3] = grads[0].sum(0);
    return result;
  }
};

Tensor split_linear_autograd(const Tensor& x, const Tensor& weight, std::optional<std::string_view> route,
                             const OptionalTensor& bias) {
  return SplitLinear::apply(x, weight, route, bias);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("split_linear(Tensor x, Tensor weight, str? route=None, Tensor? bias=None) -> Tensor");
  library.impl("split_linear", c10::DispatchKey::CPU, TORCH_FN(split_linear));
  library.impl("split_linear", c10::DispatchKey::CUDA, TORCH_FN(split_linear));
  library.impl("split_linear", c10::DispatchKey::Autograd, TORCH_FN(split_linear_autograd));
}

}  // namespace fusedbn
