// Launches the kernels of one element type, which the build names.
#include "fusions/stem/convolution.cuh"
#include "fusions/stem/patches.cuh"

namespace fusedbn::stem {

template <class T>
void Kernels<T>::patches(const Patches& work, void* stream) {
  const LaunchShape shape = {work.samples * int(ceil_div(work.rows, work.rows_in_block)), kThreads, 0, 1,
                             false};
  work.is_float32 ? launch<patches_kernel<T, float>>(shape, stream, work)
                  : launch<patches_kernel<T, T>>(shape, stream, work);
}

template <class T>
void Kernels<T>::forward(const Convolution& work, double* moments, void* stream) {
  launch<forward_kernel<T>>(work.launch_shape(kForwardStageBytes), stream, work);
  if (!work.moment_parts) return;
  const Plan channels = {.channels = work.outputs,
                         .count = count_of(double(work.samples) * work.rows * work.columns)};
  const int blocks = int(ceil_div(work.outputs, conv1x1::kFinishThreads / 32));
  launch<conv1x1::finish_moments_kernel<T, 0>>(
      {blocks, conv1x1::kFinishThreads, 0, 1, false}, stream,
      Forward{.x = work.result, .training = true, .own_moments = moments}, channels, work.moment_parts,
      work.stripes * kForwardRows);
}

template <class T>
void Kernels<T>::weight_gradient(const Convolution& work, void* stream) {
  launch<weight_gradient_kernel<T>>(work.launch_shape(kBackwardStageBytes), stream, work);
}

template struct Kernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::stem
