// Launches the kernels of one element type and number of slices, which the build names.
#include "fusions/stored1x1/merge.cuh"

namespace fusedbn::stored1x1 {

template <class T, int Slices>
void Kernels<T, Slices>::launch(const ForwardWork& work, void* stream) {
  if constexpr (Slices <= kMostForwardSlices) {
    fusedbn::launch<forward_kernel<T, Slices>>(work.tiling.launch_shape(), stream, work);
    const int blocks = int(ceil_div(work.shape.outputs, kMergeThreads / 32));
    if (work.partials)
      fusedbn::launch<moments_kernel<T, Slices>>({blocks, kMergeThreads, 0, 1, false}, stream, work);
  }
}

template <class T, int Slices>
void Kernels<T, Slices>::launch(const BackwardWork& work, void* stream) {
  const LaunchShape shape = work.tiling.launch_shape();
  if (work.before() == kNothing) fusedbn::launch<backward_kernel<T, Slices, kNothing>>(shape, stream, work);
  if constexpr (Slices <= kMostNormalizedSlices) {
    if (work.before() == kNorm) fusedbn::launch<backward_kernel<T, Slices, kNorm>>(shape, stream, work);
    if (work.before() == kGate) fusedbn::launch<backward_kernel<T, Slices, kGate>>(shape, stream, work);
  }
  const int blocks = norm_blocks(work) + weight_blocks(work);
  fusedbn::launch<merge_kernel<T, Slices>>(
      {blocks, kMergeThreads, 4 * kMergeThreads * sizeof(double), 1, false}, stream, work);
}

template struct Kernels<FUSEDBN_SCALAR, FUSEDBN_SLICES>;

}  // namespace fusedbn::stored1x1
