// Splits a whole operand ahead of the product.
#include "gemm/split.cuh"

namespace fusedbn::gemm {
namespace {

// A block takes kRows rows, with neighbouring threads on neighbouring rows, and reads them twice.
template <int kRows, int kThreads>
__global__ void __launch_bounds__(kThreads) split_rows(Operand a, Halves halves) {
  constexpr int kStride = kThreads / kRows * kRun;
  __shared__ int largest_bits[kRows];
  const int slot = threadIdx.x % kRows, row = blockIdx.x * kRows + slot, start = threadIdx.x / kRows * kRun;
  if (start == 0) largest_bits[slot] = 0;
  __syncthreads();

  float run[kRun], largest = 0;
  const bool balanced = *a.balanced;
  const auto load = [&](int k) {
    load_run(a, row, k, run);
    if (!balanced) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = times_factor(run[i], __ldg(a.factors + k + i));
  };
  int k = start;
  for (; k < halves.depth; k += kStride) {
    load(k);
#pragma unroll
    for (float value : run) largest = fmaxf(largest, fabsf(value));
  }
  for (int lanes = 16; lanes >= kRows; lanes /= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, lanes));
  }
  if (threadIdx.x % 32 < kRows) atomicMax(&largest_bits[slot], __float_as_int(largest));
  __syncthreads();
  if (row >= a.rows) return;
  largest = __int_as_float(largest_bits[slot]);
  if (start == 0) a.units[row] = row_unit(largest);

  const float scale = inverse_of_unit(unit_for(largest));
  __half* line = static_cast<__half*>(halves.data) + int64_t{2} * row * halves.depth;
  // Backwards, because the end of the row is the likeliest to be in the cache still.
  for (k -= kStride; k >= 0; k -= kStride) {
    load(k);
    uint4 high, low;
    split_pair(run[0] * scale, run[1] * scale, high.x, low.x);
    split_pair(run[2] * scale, run[3] * scale, high.y, low.y);
    split_pair(run[4] * scale, run[5] * scale, high.z, low.z);
    split_pair(run[6] * scale, run[7] * scale, high.w, low.w);
    __half* place = line + 2 * k - k % halves.group;
    // A plain assignment compiles to four narrow stores.
    __stwb(reinterpret_cast<uint4*>(place), high);
    __stwb(reinterpret_cast<uint4*>(place + halves.group), low);
  }
}

}  // namespace

Gpu describe_gpu(int device) {
  Gpu gpu;
  check_cuda(cudaDeviceGetAttribute(&gpu.major, cudaDevAttrComputeCapabilityMajor, device));
  check_cuda(cudaDeviceGetAttribute(&gpu.minor, cudaDevAttrComputeCapabilityMinor, device));
  check_cuda(cudaDeviceGetAttribute(&gpu.multiprocessors, cudaDevAttrMultiProcessorCount, device));
  gpu.hopper_kernel = gpu.major == 9 && hopper_kernel_was_built();
  return gpu;
}

void split(const Operand& a, const Halves& halves, void* stream) {
  if (a.row_stride == 1) {
    split_rows<16, 1024><<<tiles_of(a.rows, 16), 1024, 0, static_cast<cudaStream_t>(stream)>>>(a, halves);
  } else {
    split_rows<1, 256><<<a.rows, 256, 0, static_cast<cudaStream_t>(stream)>>>(a, halves);
  }
  check_cuda(cudaGetLastError());
}

}  // namespace fusedbn::gemm
