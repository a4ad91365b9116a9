// Everything that the kernels need of the hardware. The tests replace this header to run them on a CPU.
#pragma once

#ifdef FUSEDBN_EMULATOR
#include "emulated_primitives.h"
#else

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>
#include <stdexcept>
#include <string>

#include "math/common.h"
#include "plan.h"

namespace fusedbn {

FUSEDBN_INLINE int thread_index() { return threadIdx.x; }
FUSEDBN_INLINE int block_index() { return blockIdx.x; }

// Hides where a value came from, so that what follows from it is computed again and not held in registers.
FUSEDBN_INLINE int recomputed(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

FUSEDBN_INLINE char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared;
}

FUSEDBN_INLINE void block_barrier() { __syncthreads(); }
FUSEDBN_INLINE void grid_barrier() { cooperative_groups::this_grid().sync(); }
FUSEDBN_INLINE void cluster_barrier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release;\nbarrier.cluster.wait.acquire;" ::: "memory");
#endif
}

// A kernel launched early must call this before it touches global memory.
FUSEDBN_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel, if it is launched early, may be set up from here on. It still waits for this one's end.
FUSEDBN_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FUSEDBN_INLINE double shuffle_xor(double value, int lanes) {
  return __shfl_xor_sync(0xffffffff, value, lanes);
}
FUSEDBN_INLINE void increment(int64_t* counter) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
}
FUSEDBN_INLINE uint32_t multiply_high(uint32_t a, uint32_t b) { return __umulhi(a, b); }
FUSEDBN_INLINE int log2_of(int power_of_two) { return 31 - __clz(power_of_two); }
FUSEDBN_INLINE double inverse_sqrt(double value) { return rsqrt(value); }

FUSEDBN_INLINE uint64_t cache_policy(bool evict_first) {
  uint64_t first = 0, normal = 0;
#if __CUDA_ARCH__ >= 800
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
#endif
  return evict_first ? first : normal;
}

// Starts a copy of 4 or 16 bytes to shared memory.
template <int Size>
FUSEDBN_INLINE void start_copy(void* to, const void* from, uint64_t policy) {
#if __CUDA_ARCH__ >= 800
  // gridDim.y is 1. It keeps ptxas 13.0 from moving a uniform part of the address into the instruction, which
  // together with a cache hint it encodes as an illegal one.
  const auto address = uint32_t(__cvta_generic_to_shared(to)) * gridDim.y;
  if constexpr (Size == 16) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address), "l"(from) : "memory");
  }
#else
  using Word = std::conditional_t<Size == 16, uint4, uint32_t>;
  *static_cast<Word*>(to) = *static_cast<const Word*>(from);
#endif
}

FUSEDBN_INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns when at most `Pending` of this thread's committed groups are still in flight.
template <int Pending>
FUSEDBN_INLINE void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

FUSEDBN_INLINE void store_words(void* to, const uint32_t (&words)[4]) {
  *static_cast<uint4*>(to) = make_uint4(words[0], words[1], words[2], words[3]);
}

FUSEDBN_INLINE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

FUSEDBN_INLINE uint32_t round_pair(Half, float low, float high) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

FUSEDBN_INLINE uint32_t round_pair(BFloat16, float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

inline void check_cuda(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

inline int device_attribute(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// Whether the kernel's code for the current device has clusters and early launches. The device's own
// capability does not tell: it may be running an older architecture's PTX.
template <auto Kernel>
bool has_hopper_launches() {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, Kernel));
  return attributes.ptxVersion >= 90;
}

template <class>
__global__ void empty_kernel() {}

// Of the current device. A template, so that only the file that calls it holds the empty kernel.
template <class Unused = void>
DeviceLimits read_device_limits(int device) {
  const bool clusters =
      device_attribute(cudaDevAttrClusterLaunch, device) && has_hopper_launches<empty_kernel<Unused> >();
  return {device_attribute(cudaDevAttrMultiProcessorCount, device),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device),
          device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device),
          clusters ? 16 : 1,
          device_attribute(cudaDevAttrCooperativeLaunch, device) != 0,
          device_attribute(cudaDevAttrL2CacheSize, device)};
}

// Lifts the kernel's limits once on each device. Returns has_hopper_launches().
template <auto Kernel>
bool prepare_kernel() {
  enum State { kUnprepared, kOlder, kFromHopper };
  static std::atomic<State> states[256];
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  if (states[device] == kUnprepared) {
    const bool from_hopper = has_hopper_launches<Kernel>();
    check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
    if (from_hopper)
      check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    states[device] = from_hopper ? kFromHopper : kOlder;
  }
  return states[device] == kFromHopper;
}

// False if the device cannot hold the cluster or the cooperative grid.
template <auto Kernel, class... Arguments>
bool launch(const LaunchShape& shape, void* stream, const Arguments&... arguments) {
  const bool from_hopper = prepare_kernel<Kernel>(), early = from_hopper && !shape.cooperative;
  if (shape.cluster > 1 && !from_hopper) return false;
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (shape.cooperative) {
    attributes[count].id = cudaLaunchAttributeCooperative;
    attributes[count++].val.cooperative = 1;
  } else if (shape.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {dim3(shape.blocks),   dim3(shape.threads), size_t(shape.shared_bytes),
                                     cudaStream_t(stream), attributes,          count};
  const cudaError_t status = cudaLaunchKernelEx(&config, Kernel, arguments...);
  if (status == cudaErrorCooperativeLaunchTooLarge || status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    return false;
  }
  check_cuda(status);
  return true;
}

}  // namespace fusedbn

#endif
