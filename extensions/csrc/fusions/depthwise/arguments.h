// What the operators of a depthwise convolution hand to its kernels. Plain C++.
#pragma once

#include "fusions/depthwise/tiling.h"
#include "fusions/depthwise/work.h"

namespace fusedbn::depthwise {

using ForwardWork = ForwardWorkOf<Tiling>;
using BackwardWork = BackwardWorkOf<Tiling>;

template <class T, int Window>
struct Kernels {
  static void launch(const ForwardWork& work, int stride, void* stream);
  static void launch(const BackwardWork& work, int stride, void* stream);
};

}  // namespace fusedbn::depthwise
