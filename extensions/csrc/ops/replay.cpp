// Notes which operators a piece of Python calls, and calls them again without it. It keeps no tensor.
#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <torch/custom_class.h>

#include <mutex>
#include <span>
#include <unordered_map>

#include "ops/checks.h"
#include "ops/library.h"

namespace fusedbn {
namespace {

using Tensors = std::vector<Tensor>;

// The thread's settings that Python may have acted on, or that decide a result's type and strides.
auto current_settings() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return std::tuple(keys.included_, keys.excluded_, at::GradMode::is_enabled(),
                    at::autocast::get_autocast_dtype(at::kCUDA), at::autocast::get_autocast_dtype(at::kCPU),
                    c10::get_default_dtype_as_scalartype(), at::globalContext().userEnabledCuDNN());
}

auto kind_of(const Tensor& tensor) {
  return std::tuple(tensor.key_set(), tensor.scalar_type(), tensor.device(), tensor.requires_grad());
}

// Each tensor of a run has a place, which is numbered. An input has that of its first appearance.
struct Input {
  decltype(kind_of(Tensor())) kind;
  at::DimVector sizes, strides;
  size_t place;

  bool fits(const Tensor& tensor) const {
    return kind_of(tensor) == kind && tensor.sizes() == sizes && tensor.strides() == strides;
  }
};

// Calls `visit` with each defined tensor among these values, where it is, and where in a list if it is in
// one.
template <class Visit>
void each_tensor(std::span<const c10::IValue> values, const Visit& visit) {
  const auto offer = [&](const c10::IValue& value, size_t index, std::optional<size_t> element) {
    if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor(), index, element);
  };
  for (size_t index = 0; index < values.size(); ++index) {
    offer(values[index], index, std::nullopt);
    if (!values[index].isList()) continue;
    const auto list = values[index].toListRef();
    for (size_t element = 0; element < list.size(); ++element) offer(list[element], index, element);
  }
}

struct Step {
  struct Use {
    size_t place, argument;
    std::optional<size_t> element;
  };

  c10::OperatorHandle op;
  torch::jit::Stack arguments;  // with the tensors left out
  std::vector<Use> uses;
  std::vector<size_t> results, freed;

  // The lists that get a tensor are copied first, since all runs share them.
  template <class TensorAt>
  void fill(torch::jit::Stack& stack, const TensorAt& tensor_at) const {
    for (const Use& use : uses) {
      c10::IValue& argument = stack[use.argument];
      if (!use.element) {
        argument = tensor_at(use.place);
        continue;
      }
      if (&use == &uses.front() || (&use - 1)->argument != use.argument) argument = argument.toList().copy();
      argument.toList().set(*use.element, tensor_at(use.place));
    }
  }
};

struct Recording {
  decltype(current_settings()) settings = current_settings();
  std::vector<Input> inputs;
  std::vector<Step> steps;
  std::vector<size_t> outputs;
  size_t places = 0;

  bool fits(const Tensors& given) const {
    if (settings != current_settings() || given.size() != inputs.size()) return false;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!inputs[i].fits(given[i]) || !given[i].is_same(given[inputs[i].place])) return false;
    }
    return true;
  }

  Tensors run(Tensors tensors) const {
    tensors.resize(places);
    torch::jit::Stack stack;
    for (const Step& step : steps) {
      stack = step.arguments;
      step.fill(stack, [&](size_t place) { return tensors[place]; });
      step.op.callBoxed(stack);
      size_t count = 0;
      each_tensor(stack, [&](const Tensor& result, auto...) { tensors[step.results.at(count++)] = result; });
      stack.clear();
      for (const size_t place : step.freed) tensors[place].reset();
    }
    Tensors results;
    for (const size_t place : outputs) results.push_back(tensors[place]);
    return results;
  }

  void free_after_last_uses() {
    std::vector<bool> is_needed(places);
    for (const size_t place : outputs) is_needed[place] = true;
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const auto note = [&](size_t place) {
        if (!is_needed[place]) step->freed.push_back(place), is_needed[place] = true;
      };
      std::ranges::for_each(step->results, note);
      std::ranges::for_each(step->uses, note, &Step::Use::place);
    }
  }
};

// Sees the outermost operators that this thread calls, as a profiler does. It gives no recording if Python
// did more than call them: if it read a value, made a tensor of its own, or changed a setting, as an
// autograd.Function does.
class Recorder {
 public:
  static inline thread_local std::unique_ptr<Recorder> active;

  explicit Recorder(const Tensors& inputs) {
    for (const Tensor& input : inputs) {
      const size_t place = note(input, recording_.places++);
      recording_.inputs.push_back(
          {kind_of(input), at::DimVector(input.sizes()), at::DimVector(input.strides()), place});
    }
    const auto before = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
      const auto name = active && !active->open_ ? call.operator_name() : std::nullopt;
      if (name && name->name != "aten::promote_types") active->open(call);  // that one has no tensor
      return nullptr;
    };
    const auto after = [](const at::RecordFunction& call, at::ObserverContext*) {
      if (active && active->open_ == &call) active->close(call);
    };
    callback_ = at::addThreadLocalCallback(
        at::RecordFunctionCallback(before, after).needsInputs(true).needsOutputs(true));
  }

  ~Recorder() { at::removeCallback(callback_); }

  std::optional<Recording> finish(const Tensors& outputs) {
    for (const Tensor& output : outputs) recording_.outputs.push_back(place_of(output));
    if (!is_whole_ || unfinished_ > 0) return std::nullopt;
    recording_.free_after_last_uses();
    return std::move(recording_);
  }

 private:
  void open(const at::RecordFunction& call) {
    open_ = &call;
    unfinished_ += 2;  // PyTorch swallows an exception from here or from `close`
    const auto given = call.inputs();
    Step step = {c10::Dispatcher::singleton().findSchema(*call.operator_name()).value(),
                 torch::jit::Stack(given.begin(), given.end())};
    is_whole_ &=
        current_settings() == recording_.settings && step.op.operator_name().name != "aten::lift_fresh";
    each_tensor(given, [&](const Tensor& tensor, size_t argument, std::optional<size_t> element) {
      const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      if (!is_number) step.uses.push_back({place_of(tensor), argument, element});
    });
    step.fill(step.arguments, [](size_t) { return Tensor(); });
    recording_.steps.push_back(std::move(step));
    --unfinished_;
  }

  void close(const at::RecordFunction& call) {
    open_ = nullptr;
    if (unfinished_ != 1) return;
    Step& step = recording_.steps.back();
    const auto& results = call.outputs();
    is_whole_ &=
        results.size() == step.op.schema().returns().size() &&
        std::ranges::all_of(results, [](const auto& it) { return it.isTensor() || it.isTensorList(); });
    each_tensor(results, [&](const Tensor& result, auto...) {
      step.results.push_back(note(result, recording_.places++));
    });
    --unfinished_;
  }

  size_t note(const Tensor& tensor, size_t place) {
    Seen& seen = seen_.try_emplace(tensor.unsafeGetTensorImpl(), Seen{Weak(tensor.getIntrusivePtr()), place})
                     .first->second;
    seen.requires_grad = tensor.requires_grad();
    return seen.place;
  }

  size_t place_of(const Tensor& tensor) {
    const auto found = seen_.find(tensor.unsafeGetTensorImpl());
    is_whole_ &= found != seen_.end() && found->second.requires_grad == tensor.requires_grad();
    return is_whole_ ? found->second.place : 0;
  }

  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Seen {
    Weak tensor;  // It holds none of the tensor's memory, but keeps another from getting its address.
    size_t place;
    bool requires_grad;  // No operator is called to set it.
  };

  Recording recording_;
  std::unordered_map<const c10::TensorImpl*, Seen> seen_;
  const at::RecordFunction* open_ = nullptr;
  at::CallbackHandle callback_;
  int unfinished_ = 0;
  bool is_whole_ = true;
};

// The recordings of one function.
class Replay : public torch::CustomClassHolder {
 public:
  // Nothing if no recording was made with such inputs and settings.
  std::optional<Tensors> run(Tensors inputs) {
    const Recording* recording = find(inputs);
    return recording ? std::optional(recording->run(std::move(inputs))) : std::nullopt;
  }

  // False if this thread is recording already. Otherwise `finish` must follow.
  bool start(Tensors inputs) {
    if (Recorder::active) return false;
    Recorder::active = std::make_unique<Recorder>(inputs);
    return true;
  }

  // It is given nothing if the function has raised.
  void finish(std::optional<Tensors> outputs) {
    const auto recorder = std::move(Recorder::active);
    if (auto recording = recorder && outputs ? recorder->finish(*outputs) : std::nullopt) {
      const std::lock_guard lock(mutex_);
      recordings_.push_back(std::make_unique<const Recording>(std::move(*recording)));
    }
  }

 private:
  const Recording* find(const Tensors& inputs) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(recordings_, [&](const auto& it) { return it->fits(inputs); });
    return found == recordings_.end() ? nullptr : found->get();
  }

  std::mutex mutex_;
  std::vector<std::unique_ptr<const Recording>> recordings_;
};

}  // namespace

FUSEDBN_LIBRARY(library) {
  library.class_<Replay>("_Replay")
      .def(torch::init())
      .def("run", &Replay::run)
      .def("start", &Replay::start)
      .def("finish", &Replay::finish);
}

}  // namespace fusedbn
