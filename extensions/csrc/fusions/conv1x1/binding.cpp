// The layer's operators for operands with a projection: a 1x1 convolution whose output is never stored.
// The layer's autograd calls those that take a direction at once, and fusedbn/_norm/projection.py the steps.
//
// Let a be the input as M rows of K channels, mu its mean row, W the N x K weight, z = a W^T,
// i = rsqrt(var z + eps), and g the gradient before the activation. Each direction makes two passes:
//
//   moments.cuh          computes z for its sums alone
//   output.cuh           computes z again, normalises, adds and activates. Eval runs only this
//   gradient_sums.cuh    sums g, g^T a and a^T a, and stores g if there is a residual
//   input_gradient.cuh   computes z again, dz as BatchNorm's backward forms it, and da = dz W
//
// The weight's gradient needs no pass of its own. With P = g^T (a - mu), and * elementwise:
//
//   dbeta = sum(g)    dgamma = i * rowsum(P * W)    dW = gamma i * (P - (i dgamma / M) * W (a-mu)^T (a-mu))
//
// On one rank of several, sum(dz) is not zero, so dW has the further term sum(dz) mu^T.
//
// The variance could come from the input's covariance, and da from a K x K matrix, which would spare two
// products. But both lose their digits when channels move together and the weights cancel them.
#include <ATen/ops/empty.h>

#include "fusions/conv1x1/arguments.h"
#include "ops/core.h"
#include "ops/layer.h"
#include "ops/library.h"
#include "ops/steps.h"

namespace fusedbn::conv1x1 {
namespace {

constexpr int64_t kMaxRows = INT32_MAX - (1 << 20);  // the kernels count rows in int, a tile past the last

// Whether each position's channels are whole chunks in memory.
bool has_chunked_rows(const Tensor& input) {
  for (int dimension = 0; dimension < input.dim(); ++dimension) {
    const int64_t stride = input.stride(dimension);
    if (dimension == 1 ? stride != 1 : input.size(dimension) > 1 && stride % 8 != 0) return false;
  }
  return is_aligned(input);
}

Input describe_rows(const Tensor& input) {
  Input rows = {.data = static_cast<const char*>(input.const_data_ptr())};
  int64_t pitch = 0, count = 1;
  bool evenly_spaced = true;
  for (int place = 0; place < Input::kDimensions; ++place) {
    const int64_t spatial = input.dim() - 1 - place;
    const bool is_batch = place == Input::kDimensions - 1, exists = is_batch || spatial >= 2;
    const int64_t size = exists ? input.size(is_batch ? 0 : spatial) : 1;
    rows.strides[place] = size > 1 ? input.stride(is_batch ? 0 : spatial) * 2 : 0;
    if (!is_batch) rows.by_size[place] = make_divider(size);
    if (count == 1) pitch = rows.strides[place];
    evenly_spaced &= size == 1 || rows.strides[place] == pitch * count;
    count *= size;
  }
  rows.pitch = evenly_spaced && pitch <= UINT32_MAX ? uint32_t(pitch) : 0;
  return rows;
}

// With coefficients, the input is that of the norm before the convolution.
#define FUSEDBN_INPUT_NORM ", Tensor? input_coefficients, int input_activation, float input_parameter"
struct NormBefore {
  OptionalTensor coefficients;
  int64_t activation = kIdentity;
  double parameter = 0;
};

// The input and the weight, in memory that the kernels can read.
class Factors {
 public:
  explicit Factors(const Operands& operands, const NormBefore& before = {}) : input_(operands.input()) {
    TORCH_CHECK(operands.has(kProjection), "the projection's weight must be a tensor");
    weight_ = *operands[kProjection];
    const auto type = input_.scalar_type();
    check_input(input_);
    check_device("conv_weight", weight_, input_);
    TORCH_CHECK((type == at::kHalf || type == at::kBFloat16) &&
                    (weight_.scalar_type() == type || weight_.scalar_type() == at::kFloat),
                "the kernels take no ", type, " input with a ", weight_.scalar_type(), " weight");
    const int64_t inputs = input_.size(1), outputs = weight_.dim() >= 2 ? weight_.size(0) : 0;
    const int64_t rows = input_.numel() / inputs;
    TORCH_CHECK(input_.dim() != 3 && input_.dim() <= 5 && outputs > 0 && weight_.size(1) == inputs &&
                    weight_.numel() == inputs * outputs && inputs % 8 == 0 && outputs % 8 == 0 &&
                    inputs <= std::ranges::max(kDepths) && outputs < (1 << 22) && rows <= kMaxRows,
                "the kernels take no input of shape ", input_.sizes(), " with a weight of shape ",
                weight_.sizes());
    shape = {.rows = int(rows),
             .inputs = int(inputs),
             .outputs = int(outputs),
             .normalizes = present(before.coefficients),
             .bfloat16 = type == at::kBFloat16};
    if (!shape.normalizes) return;
    TORCH_CHECK_VALUE(before.activation >= 0 && before.activation < kActivationKinds, "unknown activation ",
                      before.activation);
    check_buffer("input_coefficients", *before.coefficients, input_, at::kFloat, kStatsRows * inputs);
    input_stats_ = dense_and_aligned(*before.coefficients, at::kFloat);
    input_activation_ = {int(before.activation), before.parameter};
  }

  Shape shape;

  Tensor new_rows(int64_t channels) const {
    at::DimVector sizes(input_.sizes());
    sizes[1] = channels;
    return at::empty(sizes, input_.options(), rows_format(input_));
  }
  Tiling tiling(Kernel kernel) const {
    const Inspection* const inspection = current_inspection();
    const auto forced =
        inspection ? std::span<const int64_t>(inspection->forced_tilings) : std::span<const int64_t>();
    TORCH_CHECK(forced.empty() || forced.size() == kKernels * kTilingFields, "one value for each field");
    return make_tiling(kernel, shape, planning_limits(input_.device()), forced);
  }

  // Copies whichever of them has to be.
  Product product() {
    if (!has_chunked_rows(input_)) input_ = new_rows(shape.inputs).copy_(input_);
    weight_ = dense_and_aligned(weight_, weight_.scalar_type());
    return {shape,
            describe_rows(input_),
            weight_.const_data_ptr(),
            weight_.scalar_type() == at::kFloat,
            {.channels = shape.outputs, .count = count_of(shape.rows)},
            shape.normalizes ? input_stats_.const_data_ptr<float>() : nullptr,
            input_activation_};
  }

  template <size_t Index = 0, class Work>
  void launch(const Work& work) const {
    if constexpr (Index + 1 < std::size(kDepths)) {
      if (shape.depth() != kDepths[Index]) return launch<Index + 1>(work);
    }
    if (Inspection* const inspection = current_inspection()) ++inspection->launches;
    void* const stream = current_stream(input_.device());
    if (input_.scalar_type() == at::kHalf) return launch_kernels<Half, kDepths[Index]>(work, stream);
    launch_kernels<BFloat16, kDepths[Index]>(work, stream);
  }

 private:
  Tensor input_, weight_, input_stats_;
  Activation input_activation_;
};

// Asks for the first pass. The caller keeps the result until the launch.
Tensor add_moments(ForwardWork& work, const Factors& factors, const Tensor& input) {
  work.moments = factors.tiling(kMoments);
  const Tensor partials =
      at::empty({factors.shape.outputs, work.moments.stripes, 2}, input.options().dtype(at::kDouble));
  work.partials = static_cast<Sums<double>*>(partials.data_ptr());
  return partials;
}

void run(ForwardWork& work, Factors& factors) {
  work.product = factors.product();
  work.layer.x = work.product.input.data;  // the per-channel step reads one value, and y has none yet
  factors.launch(work);
}

// What both operators with an output start with.
struct Output {
  Tensor y, mask;
  Call call;

  Output(Factors& factors, const Operands& operands, bool for_backward)
      : y(factors.new_rows(factors.shape.outputs)), call(y, rows_format(y)) {
    factors.shape.side = operands.has(kResidual) ? Side::kResidual : Side::kNone;
    mask =
        call.new_tensor({for_backward && operands.saves_mask() ? factors.shape.mask_bytes() : 0}, at::kByte);
  }
};

template <bool Training>
ForwardResults forward(const OperandList& list, int64_t activation, double parameter, bool for_backward,
                       const OptionalTensor& running_mean, const OptionalTensor& running_var,
                       const OptionalTensor& counter, std::optional<double> momentum, double eps,
                       at::ArrayRef<double> limits) {
  const Operands operands(list, activation, parameter);
  Factors factors(operands);
  auto [y, mask, call] = Output(factors, operands, for_backward);
  if (Training) check_batch_size(y);
  const Tensor stats = call.new_stats(Training || for_backward);
  ForwardWork work = {.layer = call.forward_arguments(operands, {y, stats, mask}, Training, eps),
                      .output = factors.tiling(kOutput)};
  const Tensor partials = Training ? add_moments(work, factors, y) : Tensor();
  bind_limits(work.layer, limits);
  call.bind_running_stats(work.layer, {running_mean, running_var, counter, momentum});
  run(work, factors);
  return {y, Training && !for_backward ? call.new_stats(false) : stats, mask};
}

Tensor moments(const OperandList& list, int64_t activation, double parameter,
               const OptionalTensor& input_coefficients, int64_t input_activation, double input_parameter) {
  const Operands operands(list, activation, parameter);
  Factors factors(operands, {input_coefficients, input_activation, input_parameter});
  const c10::DeviceGuard guard(operands.input().device());
  const Tensor result =
      at::empty({3 * factors.shape.outputs + 1}, operands.input().options().dtype(at::kDouble));
  ForwardWork work = {.layer = {.training = true, .own_moments = result.data_ptr<double>()}};
  const Tensor partials = add_moments(work, factors, result);
  run(work, factors);
  return result;
}

// Gives y, and for backward any mask.
std::tuple<Tensor, Tensor> store(const OperandList& list, int64_t activation, double parameter,
                                 const Tensor& coefficients, const OptionalTensor& input_coefficients,
                                 int64_t input_activation, double input_parameter, bool for_backward) {
  const Operands operands(list, activation, parameter);
  Factors factors(operands, {input_coefficients, input_activation, input_parameter});
  auto [y, mask, call] = Output(factors, operands, for_backward);
  ForwardWork work = {.layer = call.forward_arguments(operands, {y, call.new_stats(false), mask}, true, 0),
                      .output = factors.tiling(kOutput)};
  work.layer.stats = call.saved_stats("coefficients", coefficients);
  run(work, factors);
  return {y, mask};
}

// With `own_moments` the norm is synchronised. A first call then stops before the gradients of the input and
// the weight, and ends its results with the `sums`: this rank's products, and the totals that the ranks add
// up. Given those, a second call goes on. After a norm, the input's gradient is that of the norm's result.
std::vector<Tensor> store_backward(const OperandList& list, int64_t activation, double parameter,
                                   const Tensor& stats, const OptionalTensor& input_coefficients,
                                   int64_t input_activation, double input_parameter, const Tensor& grad,
                                   const OptionalTensor& second_grad, const OptionalTensor& mask,
                                   const OptionalTensor& own_moments, at::TensorList sums, bool training,
                                   double eps, c10::List<bool> wanted) {
  const Operands operands(list, activation, parameter);
  Factors factors(operands, {input_coefficients, input_activation, input_parameter});
  Shape& shape = factors.shape;
  shape.side = present(mask) ? Side::kMask : operands.has(kResidual) ? Side::kResidual : Side::kNone;
  shape.recomputes = activation != kIdentity && !present(mask);
  shape.covariance = training;
  shape.two_gradients = present(second_grad) && !shape.recomputes;  // recomputing leaves no registers for it
  const bool has_side = shape.side != Side::kNone || shape.two_gradients;
  TORCH_CHECK(wanted.size() == kOperands && (!wanted[kResidual] || has_side), "invalid gradient flags");
  const bool resumes = !sums.empty(), stops = present(own_moments) && !resumes;
  const int64_t last_gradients = wanted.get(kInput) + wanted.get(kProjection);
  TORCH_CHECK(!stops || (training && last_gradients == 0), "invalid gradient flags");
  TORCH_CHECK(!resumes || (training && present(own_moments) && sums.size() == 2 && !has_side &&
                           std::count(wanted.begin(), wanted.end(), true) == last_gradients),
              "invalid gradient flags");
  TORCH_CHECK(grad.dim() == operands.input().dim() && grad.size(1) == shape.outputs &&
                  grad.numel() == int64_t(shape.rows) * shape.outputs,
              "grad_out does not have the output's shape: ", grad.sizes());
  const Tensor dy = present(second_grad) && !shape.two_gradients ? grad.add(*second_grad) : grad;
  Call call(dy.to(operands.input().scalar_type()), rows_format(grad));
  BackwardWork work = {
      .product = factors.product(),
      .layer = call.backward_arguments(operands, call.dense_input(), stats, {}, training, eps),
      .sums = factors.tiling(kGradientSums),
      .input_gradient = factors.tiling(kInputGradient)};
  if (shape.two_gradients) work.layer.second_dy = call.like_input("grad_out", second_grad);
  if (present(mask))
    work.layer.mask = static_cast<uint8_t*>(call.saved_buffer("mask", *mask, at::kByte, shape.mask_bytes()));

  Tensor filtered, packed, partials, totals;
  std::vector<Tensor> results;
  if (wanted[kInput]) {
    work.layer.dx = results.emplace_back(factors.new_rows(shape.inputs)).data_ptr();
    packed = call.new_tensor({shape.slices(), packed_bytes(shape.depth())}, at::kByte);
    work.packed = static_cast<char*>(packed.data_ptr());
  }
  call.add_channel_gradients(work.layer, operands, wanted, results);
  if (has_side && (wanted[kInput] || wanted[kResidual]))
    work.layer.dresidual = (filtered = call.new_like_input()).data_ptr();
  work.gradient = has_side ? work.layer.dresidual : work.layer.dy;
  work.filters_again = shape.recomputes && !has_side;
  if (wanted[kResidual]) results.push_back(filtered);
  if (wanted[kProjection])
    work.dweight = results.emplace_back(new_weight_gradient(*operands[kProjection])).data_ptr();
  const int64_t sums_size = int64_t(work.sums_rows()) * sums_pitch(shape.inputs);
  const int64_t with_pivots = sums_size + shape.inputs / 2, totals_size = 2 * shape.outputs + 1;
  if (resumes) {
    work.totals = static_cast<float*>(call.saved_buffer("products", sums[0], at::kFloat, with_pivots));
    work.layer.totals = static_cast<double*>(call.saved_buffer("totals", sums[1], at::kDouble, totals_size));
  } else if (training || has_side || results.size() > size_t(wanted.get(kInput))) {
    work.partials =
        (partials = call.new_tensor({work.sums.stripes, sums_size}, at::kFloat)).data_ptr<float>();
    work.totals = (totals = call.new_tensor({with_pivots}, at::kFloat)).data_ptr<float>();
  }
  if (stops) {
    results.push_back(totals);
    work.layer.totals = results.emplace_back(call.new_tensor({totals_size}, at::kDouble)).data_ptr<double>();
  }
  if (present(own_moments)) {
    work.own_moments =
        static_cast<double*>(call.saved_buffer("moments", *own_moments, at::kDouble, 3 * shape.outputs + 1));
    work.pivots = work.totals + sums_size;
  }
  factors.launch(work);
  return results;
}

std::vector<Tensor> backward(const OperandList& list, int64_t activation, double parameter,
                             const Tensor& grad, const OptionalTensor& second_grad, const Tensor& stats,
                             const OptionalTensor& mask, bool training, double eps, c10::List<bool> wanted) {
  return store_backward(list, activation, parameter, stats, {}, kIdentity, 0, grad, second_grad, mask, {}, {},
                        training, eps, wanted);
}

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.def("_conv1x1_train" FUSEDBN_FORWARD_SCHEMA(FUSEDBN_MOVED_STATS));
  library.def("_conv1x1_evaluate" FUSEDBN_FORWARD_SCHEMA(FUSEDBN_FROZEN_STATS));
  library.def("_conv1x1_backward" FUSEDBN_BACKWARD_SCHEMA);
  library.def("_conv1x1_moments(" FUSEDBN_OPERANDS FUSEDBN_INPUT_NORM ") -> Tensor");
  library.def("_conv1x1_store" FUSEDBN_NORMALIZED FUSEDBN_INPUT_NORM
              ", bool for_backward) -> (Tensor, Tensor)");
  library.def("_conv1x1_store_backward" FUSEDBN_NORMALIZED FUSEDBN_INPUT_NORM
              ", Tensor grad, Tensor? second_grad, Tensor? mask, Tensor? own_moments" FUSEDBN_STEPS);
}

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) {
  library.impl("_conv1x1_train", forward<true>);
  library.impl("_conv1x1_evaluate", forward<false>);
  library.impl("_conv1x1_backward", backward);
  library.impl("_conv1x1_moments", moments);
  library.impl("_conv1x1_store", store);
  library.impl("_conv1x1_store_backward", store_backward);
}

}  // namespace fusedbn::conv1x1
