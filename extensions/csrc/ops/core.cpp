#include "ops/core.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <stdexcept>
#include <string_view>
#include <unordered_map>

namespace fusedbn {
namespace {

Inspection* inspection = nullptr;
std::atomic<bool> process_group_exists = false;

DeviceLimits limits_of(int device) {
  static std::mutex mutex;
  static std::unordered_map<int, DeviceLimits> known;
  const std::lock_guard lock(mutex);
  if (!known.contains(device)) {
    DeviceLimits limits = query_limits(device);
    const char* cooperative = std::getenv("FUSEDBN_COOPERATIVE");
    limits.cooperative &= !cooperative || std::string_view(cooperative) != "0";
    known[device] = limits;
  }
  return known[device];
}

// A template, since torch 2.9 has no native_handle. There, PyTorch's CUDA library is asked by name.
template <class Stream>
void* handle_of(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    static const auto get_stream = reinterpret_cast<int32_t (*)(int32_t, void**)>(
        dlsym(dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
    void* handle = nullptr;
    TORCH_CHECK(get_stream && get_stream(stream.device_index(), &handle) == 0, "cannot find the CUDA stream");
    return handle;
  }
}

template <class Direction>
auto launcher_for(at::ScalarType type) {
  return with_element_type(type, []<class T>(T) { return &launch_kernels<T, Direction>; });
}

// A bound with no case for odd planes, so that torch.compile needs no guard to follow it.
int64_t mask_bytes(const Tensor& x, at::MemoryFormat format) {
  const bool planar = x.dim() > 2 && format == at::MemoryFormat::Contiguous;
  return x.numel() / (kChunkBytes / x.element_size()) + (planar ? 2 * x.size(0) * x.size(1) : 1);
}

}  // namespace

at::MemoryFormat rows_format(const Tensor& input) {
  if (input.dim() == 2) return at::MemoryFormat::Contiguous;
  return input.dim() == 4 ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::ChannelsLast3d;
}

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kChunkBytes == 0;
}

Tensor dense_and_aligned(const Tensor& tensor, at::ScalarType type, at::MemoryFormat format) {
  if (is_aligned(tensor) && tensor.scalar_type() == type && tensor.is_contiguous(format)) return tensor;
  return at::empty(tensor.sizes(), tensor.options().dtype(type), format).copy_(tensor);
}

Tensor new_weight_gradient(const Tensor& weight, bool wide) {
  const auto options = wide ? weight.options().dtype(at::kFloat) : weight.options();
  return weight.is_contiguous() ? at::empty_like(weight, options) : at::empty(weight.sizes(), options);
}

std::optional<at::MemoryFormat> format_of_mask(const Tensor& input, const OptionalTensor& mask) {
  if (!present(mask) || (input.dim() != 4 && input.dim() != 5)) return std::nullopt;
  if (mask->numel() == mask_bytes(input, at::MemoryFormat::Contiguous)) return at::MemoryFormat::Contiguous;
  return rows_format(input);
}

void bind_limits(Forward& arguments, at::ArrayRef<double> limits) {
  arguments.spread = limits.empty() ? Spread::kVariance : Spread::kStd;
  if (limits.empty()) return;
  TORCH_CHECK_VALUE(limits.size() == 2 || limits.size() == 5, "limits must hold 0, 2 or 5 numbers");
  arguments.limits = {1 / limits[0], limits[0], limits[1]};
  if (limits.size() == 5)
    arguments.limits = {1 / limits[0], limits[0], limits[1], true, limits[2], limits[3], limits[4]};
}

void start_inspecting(Inspection* target) { inspection = target; }

Inspection* current_inspection() { return inspection; }

Plan plan_or_raise(const Problem& problem, const DeviceLimits& limits, const Choice& forced) {
  try {
    return make_plan(problem, limits, forced);
  } catch (const std::length_error& error) {  // from torch 2.16 on, it would become a RuntimeError
    C10_THROW_ERROR(ValueError, error.what());
  }
}

DeviceLimits planning_limits(at::Device device) {
  DeviceLimits limits = inspection && inspection->limits ? *inspection->limits : limits_of(device.index());
  // A cooperative launch starts only when all its blocks can, so it would wait for an overlapped collective.
  if (process_group_exists) limits.cooperative = false;
  return limits;
}

// fusedbn/_ops/dispatch.py calls it. It is no operator, so that no tracer records it.
extern "C" void note_process_group(bool exists) { process_group_exists = exists; }

void* current_stream(at::Device device) {
  return device.is_cpu() ? nullptr : handle_of(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
}

Call::Call(const Tensor& input, std::optional<at::MemoryFormat> format)
    : guard_(input.device()), format_(format.value_or(input.suggest_memory_format())) {
  check_input(input);
  x_ = dense_and_aligned(input, input.scalar_type(), format_);
}

const void* Call::like_input(const char* name, const OptionalTensor& tensor) {
  if (!present(tensor)) return nullptr;
  check_like_input(name, *tensor, x_);
  return copies_.emplace_back(dense_and_aligned(*tensor, x_.scalar_type(), format_)).const_data_ptr();
}

void* Call::saved_buffer(const char* name, const Tensor& tensor, at::ScalarType type, int64_t size) {
  check_buffer(name, tensor, x_, type, size);
  return copies_.emplace_back(dense_and_aligned(tensor, type)).data_ptr();
}

ChannelVector Call::per_channel(const char* name, const OptionalTensor& vector) const {
  if (!present(vector)) return {};
  check_per_channel(name, *vector, x_);
  const int64_t bytes = vector->element_size(), stride = vector->size(0) > 1 ? vector->stride(0) * bytes : 0;
  TORCH_CHECK(stride <= UINT32_MAX, name, " has elements that are 4 GiB or more apart; make it contiguous");
  return {static_cast<char*>(vector->data_ptr()), uint32_t(stride), int(bytes)};
}

Tensor Call::new_like_input() const { return at::empty(x_.sizes(), x_.options(), format_); }

Tensor Call::new_tensor(at::IntArrayRef sizes, at::ScalarType type) const {
  return at::empty(sizes, x_.options().dtype(type));
}

Tensor Call::new_per_channel(const OptionalTensor& parameter) const {
  return new_tensor({x_.size(1)}, present(parameter) ? parameter->scalar_type() : real_type(x_));
}

Tensor Call::new_stats(bool needed) const {
  return new_tensor({needed ? kStatsRows : 0, x_.size(1)}, real_type(x_));
}

Tensor Call::new_mask(const Operands& operands, bool for_backward) const {
  return new_tensor({for_backward && operands.saves_mask() ? mask_bytes(x_, format_) : 0}, at::kByte);
}

ForwardResults Call::new_results(const Operands& operands, bool for_backward) const {
  return {new_like_input(), new_stats(for_backward), new_mask(operands, for_backward)};
}

void* Call::saved_stats(const char* name, const OptionalTensor& stats) {
  return present(stats) ? saved_buffer(name, *stats, real_type(x_), kStatsRows * x_.size(1)) : nullptr;
}

Forward Call::forward_arguments(const Operands& operands, const ForwardResults& results, bool training,
                                double eps) {
  const auto& [y, stats, mask] = results;
  return {.x = x(),
          .residual = like_input("residual", operands[kResidual]),
          .residual_stats = saved_stats("residual_coefficients", operands[kResidualCoefficients]),
          .y = y.data_ptr(),
          .mask = mask.numel() > 0 ? mask.data_ptr<uint8_t>() : nullptr,
          .weight = per_channel("weight", operands[kWeight]),
          .bias = per_channel("bias", operands[kBias]),
          .pre_scale = per_channel("scale", operands[kPreScale]),
          .pre_bias = per_channel("linear_bias", operands[kPreBias]),
          .training = training,
          .eps = eps,
          .activation = operands.activation,
          .stats = stats.numel() > 0 ? stats.data_ptr() : nullptr};
}

Backward Call::backward_arguments(const Operands& operands, const Tensor& grad, const Tensor& stats,
                                  const OptionalTensor& mask, bool training, double eps) {
  Backward arguments = {.dy = like_input("grad_out", grad),
                        .x = x(),
                        .residual = like_input("residual", operands[kResidual]),
                        .weight = per_channel("weight", operands[kWeight]),
                        .pre_scale = per_channel("scale", operands[kPreScale]),
                        .pre_bias = per_channel("linear_bias", operands[kPreBias]),
                        .spread = Spread::kInvstd,
                        .training = training,
                        .eps = eps,
                        .activation = operands.activation};
  char* const rows = static_cast<char*>(saved_stats("coefficients", stats));
  const int bytes = int(stats.element_size());
  for (int row = 0; row < kStatsRows; ++row) {
    arguments.stats[row] = {rows + row * x_.size(1) * bytes, uint32_t(bytes), bytes};
  }
  if (present(mask)) {
    arguments.mask = static_cast<uint8_t*>(saved_buffer("mask", *mask, at::kByte, mask_bytes(x_, format_)));
  }
  return arguments;
}

void Call::add_channel_gradients(Backward& arguments, const Operands& operands, const c10::List<bool>& wanted,
                                 std::vector<Tensor>& results) const {
  const auto gradient_of = [&](Operand operand, Operand typed_as) {
    if (!wanted[operand]) return ChannelVector{};
    return per_channel("gradient", results.emplace_back(new_per_channel(operands[typed_as])));
  };
  arguments.dweight = gradient_of(kWeight, kWeight);
  arguments.dbias = gradient_of(kBias, kWeight);  // the bias is not always kept
  arguments.dpre_scale = gradient_of(kPreScale, kPreScale);
  arguments.dpre_bias = gradient_of(kPreBias, kPreBias);
}

void Call::finish(const Forward& arguments) const {
  if (inspection) ++inspection->launches;
  with_element_type(x_.scalar_type(), [&]<class T>(T) {
    launch_finish<T>(arguments, int(x_.size(1)), current_stream(x_.device()));
  });
}

void Call::run(const Forward& arguments, int phases) const {
  launch(arguments, phases, 1, arguments.residual ? kChunkBytes : 0);
}

void Call::run(Backward arguments, int phases) const {
  const int for_derivative = derivative_bytes(arguments.activation.kind);
  const int side_bytes = arguments.second_dy                    ? for_derivative + kChunkBytes
                         : arguments.mask || arguments.residual ? for_derivative
                                                                : 0;
  Tensor filtered;
  if (side_bytes > 0 && !arguments.dresidual) arguments.dresidual = (filtered = new_like_input()).data_ptr();
  launch(arguments, phases, 2, side_bytes);
}

template <class Direction>
void Call::launch(const Direction& given, int phases, int tensors, int side_bytes) const {
  const int64_t channels = x_.size(1), count = x_.numel() / channels;
  const int64_t batch = format_ == at::MemoryFormat::Contiguous ? x_.size(0) : count, plane = count / batch;
  // Small odd planes are mostly edges. With nothing to add up and no mask, whole samples can serve as rows.
  const bool as_rows = !(phases & kReduce) && !given.mask && plane * x_.element_size() % kChunkBytes != 0 &&
                       plane < 256 && batch >= 32 && channels < (1 << 18);
  const bool planar = plane > 1 && !as_rows;
  const Problem problem = {batch,
                           channels,
                           plane,
                           planar,
                           int(x_.element_size()),
                           tensors,
                           side_bytes,
                           bool(phases & kReduce),
                           bool(phases & kApply)};
  DeviceLimits limits = planning_limits(x_.device());
  while (true) {
    const Plan plan = plan_or_raise(problem, limits, inspection ? inspection->forced : Choice{});
    Direction arguments = given;
    Tensor partials, between;
    if (plan.partial_bytes > 0) partials = new_tensor({plan.partial_bytes}, at::kByte);
    if (plan.schedule == Schedule::kSplit && problem.reduces && problem.applies) {
      // The merging launch hands its results to the applying one.
      if constexpr (std::is_same_v<Direction, Backward>) {
        arguments.totals =
            (between = new_tensor({2 * channels + 1}, at::kDouble)).template data_ptr<double>();
      } else if (!arguments.stats) {
        arguments.stats = (between = new_stats(true)).data_ptr();
      }
    }
    if (inspection) inspection->last_plan = plan, ++inspection->launches;
    void* const sums = partials.defined() ? partials.data_ptr() : nullptr;
    if (launcher_for<Direction>(x_.scalar_type())(arguments, plan, phases, sums, current_stream(x_.device())))
      return;
    // A shared or partitioned GPU has fewer SMs than it reports. The split schedule asks for none.
    TORCH_CHECK(limits.cooperative || limits.max_cluster > 1, "the GPU refused the launch");
    limits.cooperative = false;
    limits.max_cluster = 1;
  }
}

void Call::bind_running_stats(Forward& arguments, const RunningStats& running) {
  const bool renorm = arguments.spread == Spread::kStd;
  const char* spread_name = renorm ? "running_std" : "running_var";
  TORCH_CHECK(arguments.training || present(running.mean), "running_mean must be defined in evaluation mode");
  TORCH_CHECK(arguments.training || present(running.spread), spread_name,
              " must be defined in evaluation mode");
  TORCH_CHECK_VALUE(present(running.mean) == present(running.spread), "running_mean and ", spread_name,
                    " must either both be None or neither be None");
  // In eval mode on a GPU, PyTorch converts buffers of any floating-point type.
  const auto bind = [&](const char* name, const OptionalTensor& buffer) {
    const bool converts = !arguments.training && x_.is_cuda() && buffer->is_floating_point() &&
                          buffer->scalar_type() != x_.scalar_type() && buffer->scalar_type() != real_type(x_);
    return converts ? per_channel(name, copies_.emplace_back(buffer->to(real_type(x_))))
                    : per_channel(name, buffer);
  };
  arguments.running_mean = arguments.moved_mean = bind("running_mean", running.mean);
  arguments.running_spread = arguments.moved_spread = bind(spread_name, running.spread);
  arguments.momentum = running.momentum.value_or(0);
  if (!arguments.training) return;
  TORCH_CHECK(x_.size(1) == 1 || !present(running.mean) ||
                  (arguments.running_mean.stride != 0 && arguments.running_spread.stride != 0),
              "running_mean and ", spread_name, " cannot be updated: their elements share memory");
  if (!present(running.counter)) {
    arguments.limits.scheduled = false;
    return;
  }
  const Tensor& counter = *running.counter;
  const bool read = !running.momentum || arguments.limits.scheduled;
  const int64_t channels = x_.size(1), counters = counter.numel();
  const bool reachable =
      counter.device() == x_.device() && counter.scalar_type() == at::kLong && counter.is_contiguous();
  TORCH_CHECK(!read || (counters > 0 && channels % counters == 0),
              "num_batches_tracked must be one number, but has shape ", counter.sizes());
  if (reachable && !read && counters == 1) {
    arguments.counter_to_advance = counter.data_ptr<int64_t>();
    return;
  }
  counter.add_(1);  // in a launch of its own, since blocks that never meet all read it
  if (read) {
    // `model.type(...)` casts the counter too, and averaging two models can leave it a fraction.
    const Tensor readable = reachable ? counter : new_tensor(counter.sizes(), at::kDouble).copy_(counter);
    arguments.advanced_counter = copies_.emplace_back(readable).const_data_ptr();
    arguments.counter_is_double = !reachable;
    arguments.channels_per_counter = make_divider(uint32_t(channels / counters));
  }
  arguments.cumulative = !running.momentum;
}

}  // namespace fusedbn
