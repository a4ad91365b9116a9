// Launches the kernels of one element type, which the build names.
#include "planes/average_pool.cuh"
#include "planes/gate.cuh"
#include "planes/max_pool.cuh"

namespace fusedbn::planes {
namespace {

template <auto Kernel, class Work>
void launch_blocks(int64_t blocks, int shared_bytes, const Work& work, void* stream) {
  launch<Kernel>({int(blocks), kThreads, shared_bytes, 1, false}, stream, work);
}

template <class T, auto Kernel, class Sink>
void launch_sums(const PlaneWork& work, void* stream) {
  const Tiling& tiling = work.tiling;
  launch_blocks<Kernel>(tiling.blocks(), kSumsBytes<T, Sink>, work, stream);
  if (tiling.parts() == 1) return;
  const int64_t totals = int64_t(tiling.samples) * Sink::kSums * tiling.channels;
  launch_blocks<sum_over_parts_kernel<T, Sink>>(ceil_div(totals, kThreads), 0, work, stream);
}

}  // namespace

template <class T>
void Launcher<T>::plane_mean(const PlaneWork& work, void* stream) {
  launch_sums<T, plane_mean_kernel<T>, MeanSink<T>>(work, stream);
}

template <class T>
void Launcher<T>::gate(const PlaneWork& work, void* stream) {
  launch_blocks<gate_kernel<T>>(work.tiling.blocks(), kRingBytes, work, stream);
}

template <class T>
void Launcher<T>::gate_sums(const PlaneWork& work, void* stream) {
  launch_sums<T, gate_sums_kernel<T>, GradientSink<T>>(work, stream);
}

template <class T>
void Launcher<T>::gate_backward(const GateBackward& work, void* stream) {
  launch_blocks<finish_gate_kernel<T>>(ceil_div(work.tiling.channels, kThreads / 32), 0, work, stream);
  if (work.layer.dx)
    launch_blocks<gate_backward_kernel<T>>(work.tiling.blocks(), kInputGradientBytes<T>, work, stream);
}

template <class T>
void Launcher<T>::average(const Averaging& work, void* stream) {
  launch_blocks<average_kernel<T>>(work.tiling.blocks(), kRingBytes, work, stream);
}

template <class T>
void Launcher<T>::choose(const Choosing& work, void* stream) {
  launch_blocks<choose_kernel<T>>(work.tiling.blocks(), 0, work, stream);
}

template <class T>
void Launcher<T>::pool_backward(const PoolBackward& work, void* stream) {
  launch_blocks<pool_backward_kernel<T>>(work.tiling.blocks(), kInputGradientBytes<T>, work, stream);
}

template struct Launcher<FUSEDBN_SCALAR>;

}  // namespace fusedbn::planes
