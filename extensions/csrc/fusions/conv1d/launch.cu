// The 1-D kernels of one type.
#include "fusions/conv1d/depthwise.cuh"
#include "fusions/conv1d/packing.cuh"

namespace fusedbn::conv1d {

inline LaunchShape walking_shape(const Tiling& tiling, int scratch_rows) {
  const int bytes = sizeof(Shared) + scratch_rows * kScratchPitch * sizeof(float);
  return {tiling.channels * tiling.parts, kThreads, bytes, 1, false};
}

template <class T, size_t Index = 0>
void launch_backward(const BackwardWork& work, void* stream) {
  if constexpr (Index + 1 < std::size(kWindows)) {
    if (work.tiling.window > kWindows[Index]) return launch_backward<T, Index + 1>(work, stream);
  }
  launch<backward_kernel<T, kWindows[Index]>>(walking_shape(work.tiling, work.tiling.window + 2), stream,
                                              work);
}

template <class T>
void Kernels<T>::launch(const ForwardWork& work, void* stream) {
  fusedbn::launch<forward_kernel<T>>(walking_shape(work.tiling, 0), stream, work);
  if (work.partials) depthwise::merge_moments<Kernels>(work, stream);
}

template <class T>
void Kernels<T>::launch(const BackwardWork& work, void* stream) {
  launch_backward<T>(work, stream);
  depthwise::merge_gradients<Kernels, T>(work, work.tiling.window, stream);
}

template <auto Kernel, class Work>
void launch_packing(const Work& work, void* packed, void* stream) {
  launch<Kernel>({work.tiling.channels * work.tiling.parts, kThreads, 0, 1, false}, stream, work, packed);
}

template <class T>
void Kernels<T>::pack(const PackingWork& work, void* packed, void* stream)
  requires(sizeof(T) == 2)
{
  if (work.layer.x) return launch_packing<pack_gradient_kernel<T>>(work, packed, stream);
  launch_packing<pack_kernel<T>>(work, packed, stream);
}

template <class T>
void Kernels<T>::unpack(const ForwardWork& work, void* packed, void* stream)
  requires(sizeof(T) == 2)
{
  launch_packing<unpack_kernel<T>>(work, packed, stream);
  if (work.partials) depthwise::merge_moments<Kernels>(work, stream);
}

template <class T>
void Kernels<T>::unpack(const BackwardWork& work, void* packed, void* stream)
  requires(sizeof(T) == 2)
{
  launch_packing<unpack_gradient_kernel<T>>(work, packed, stream);
  if (work.before.stats[0].data) depthwise::merge_gradients<Kernels, T>(work, 0, stream);
}

template struct Kernels<FUSEDBN_SCALAR>;

}  // namespace fusedbn::conv1d
