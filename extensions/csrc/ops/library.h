// Operator registration. An exported file is compiled with `fusedbn` defined as another name, so the
// namespace passes through one more macro, which expands it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#ifdef FUSEDBN_EMULATOR
#define FUSEDBN_BACKEND CPU
#else
#define FUSEDBN_BACKEND CUDA
#endif

#define FUSEDBN_FRAGMENT_OF(space, library) TORCH_LIBRARY_FRAGMENT(space, library)
#define FUSEDBN_IMPL_OF(space, key, library) TORCH_LIBRARY_IMPL(space, key, library)
#define FUSEDBN_LIBRARY(library) FUSEDBN_FRAGMENT_OF(fusedbn, library)
#define FUSEDBN_LIBRARY_IMPL(key, library) FUSEDBN_IMPL_OF(fusedbn, key, library)
#define FUSEDBN_OP_NAME(name) C10_STRINGIZE(fusedbn) "::" name

namespace fusedbn {

template <class Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace fusedbn
