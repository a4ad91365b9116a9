// The operators of fusedbn/_fusions/average_pool.py.
#include "fusions/average_pool/arguments.h"
#include "planes/call.h"

namespace fusedbn::planes {
namespace {

Tensor average_pool(const OperandList& list, int64_t activation, double parameter, const Tensor& coefficients,
                    at::IntArrayRef window) {
  const Operands operands(list, activation, parameter);
  PlaneCall call(operands);
  const Tensor& x = call.dense_input();
  TORCH_CHECK(int64_t(window.size()) == x.dim() - 2,
              "the window must have a size for each dimension of a plane");
  Averaging work = {.x = call.x(),
                    .stats = call.saved_stats("coefficients", coefficients),
                    .activation = operands.activation};
  at::DimVector sizes(x.sizes());
  int count = 1;
  work.input_positions = 1;
  for (int i = Averaging::kDimensions - 1, own = int(window.size()) - 1; i >= 0; --i, --own) {
    const int64_t length = own < 0 ? 1 : x.size(2 + own), size = own < 0 ? 1 : window[own];
    TORCH_CHECK(size > 0 && size <= length, "the window ", window, " does not fit in an input of shape ",
                x.sizes());
    if (own >= 0) sizes[2 + own] = length / size;
    work.by_size[i] = make_divider(size), work.by_output[i] = make_divider(length / size);
    work.strides[i] = int(work.input_positions * x.size(1) / lanes_of(x));
    work.input_positions *= int(length), count *= int(size);
  }
  const Tensor y = at::empty(sizes, x.options(), rows_format(x));
  work.tiling = tiling_of(y, false, count), work.result = y.data_ptr();
  work.by_count = make_divider(count), work.share = 1.0 / count;
  call.launch([&]<class T>(T, void* stream) { AveragePoolKernels<T>::average(work, stream); });
  return y;
}

}  // namespace

FUSEDBN_LIBRARY(library) { library.def("_average_pool" FUSEDBN_NORMALIZED ", int[] window) -> Tensor"); }

FUSEDBN_LIBRARY_IMPL(FUSEDBN_BACKEND, library) { library.impl("_average_pool", average_pool); }

}  // namespace fusedbn::planes
