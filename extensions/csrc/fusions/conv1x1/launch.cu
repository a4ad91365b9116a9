// Launches the kernels of one element type and depth, which the build names.
#include "fusions/conv1x1/gradient_sums.cuh"
#include "fusions/conv1x1/input_gradient.cuh"
#include "fusions/conv1x1/moments.cuh"
#include "fusions/conv1x1/output.cuh"
#include "fusions/conv1x1/weight_gradient.cuh"

namespace fusedbn::conv1x1 {

template <class T, int Depth>
void launch_kernels(const ForwardWork& work, void* stream) {
  const Product& product = work.product;
  if (work.partials) {
    launch<moments_kernel<T, Depth>>(work.moments.launch_shape(), stream, product, work.moments,
                                     work.partials);
    const int blocks = int(ceil_div(product.shape.outputs, kFinishThreads / 32));
    launch<finish_moments_kernel<T, Depth>>({blocks, kFinishThreads, 0, 1, false}, stream, work.layer,
                                            product.channels, work.partials, work.moments.stripes);
  }
  if (!work.layer.y) return;
  launch<output_kernel<T, Depth>>(work.output.launch_shape(), stream, product, work.output, work.layer,
                                  work.partials != nullptr);
}

template <class T, int Depth>
void launch_kernels(const BackwardWork& work, void* stream) {
  const Shape& shape = work.product.shape;
  if (work.partials) {
    launch<gradient_sums_kernel<T, Depth>>(work.sums.launch_shape(), stream, work);
    const int count = work.sums_rows() * sums_pitch(shape.inputs) / 4, stripes = work.sums.stripes;
    const int members = int(std::bit_floor(unsigned(stripes > 256 ? 32 : (stripes + 7) / 8)));
    const int blocks = int(ceil_div(count, kSmallThreads / members));
    launch<add_stripes_kernel<T, Depth>>({blocks, kSmallThreads, kAddStripesBytes, 1, false}, stream,
                                         reinterpret_cast<const FourSums*>(work.partials),
                                         reinterpret_cast<FourSums*>(work.totals), count, stripes, members);
  }
  const int blocks = shape.slices() * kSliceChannels / kBlockChannels;
  launch<weight_gradient_kernel<T, Depth>>({blocks, kSmallThreads, sizeof(FinishedChannels<Depth>), 1, false},
                                           stream, work);
  if (work.layer.dx)
    launch<input_gradient_kernel<T, Depth>>(work.input_gradient.launch_shape(), stream, work);
}

template void launch_kernels<FUSEDBN_SCALAR, FUSEDBN_DEPTH>(const ForwardWork&, void*);
template void launch_kernels<FUSEDBN_SCALAR, FUSEDBN_DEPTH>(const BackwardWork&, void*);

}  // namespace fusedbn::conv1x1
