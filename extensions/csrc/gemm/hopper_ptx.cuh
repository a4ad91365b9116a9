// The sm_90a instructions that the Hopper product needs. Addresses are 32-bit shared-memory addresses.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace fusedbn::gemm {

__device__ inline void barrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(barrier), "r"(parity)
                 : "memory");
  } while (!done);
}

__device__ inline void barrier_expect(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives at the same barrier of block `rank` of the cluster.
__device__ inline void barrier_arrive(uint32_t barrier, int rank) {
  asm volatile(
      "{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(
          barrier),
      "r"(rank)
      : "memory");
}

// Turns between warpgroups 0 and 1, through the named barriers 1 and 2.
__device__ inline void wait_for_turn(int warpgroup) {
  asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory");
}
__device__ inline void end_turn(int warpgroup) {
  asm volatile("bar.arrive %0, 256;" ::"r"(2 - warpgroup) : "memory");
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void copy_box(uint32_t to, const CUtensorMap& map, int x, int y, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier)
      : "memory");
}

// The same, to each block of the cluster whose bit is set in `ranks`.
__device__ inline void broadcast_box(uint32_t to, const CUtensorMap& map, int x, int y, uint32_t barrier,
                                     uint16_t ranks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(ranks)
      : "memory");
}

// Where the copy engine's 128-byte swizzle puts a byte of a box.
__device__ inline uint32_t swizzled(uint32_t offset) { return offset ^ (offset >> 3 & 0x70); }

__device__ inline float2 load_pair(uint32_t address) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(address) : "memory");
  return pair;
}

// Swizzled lines of 128 bytes, in groups of 8 that lie 1024 bytes apart. Adding 1 moves it 16 bytes on.
__device__ inline uint64_t matrix_descriptor(uint32_t address) {
  return (address & 0x3ffff) >> 4 | uint64_t{1} << 16 | uint64_t{1024 >> 4} << 32 | uint64_t{1} << 62;
}

#define FUSEDBN_4(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define FUSEDBN_16(d, i) FUSEDBN_4(d, i), FUSEDBN_4(d, i + 4), FUSEDBN_4(d, i + 8), FUSEDBN_4(d, i + 12)
#define FUSEDBN_64(d) FUSEDBN_16(d, 0), FUSEDBN_16(d, 16), FUSEDBN_16(d, 32), FUSEDBN_16(d, 48)

// Naming d keeps the compiler from writing it any later.
__device__ inline void mma_begin(float (&d)[64]) {
  asm volatile("wgmma.fence.sync.aligned;" : FUSEDBN_64(d)::"memory");
}

// Starts d = a * b^T, or d += a * b^T, for a warpgroup: a is 64 x 16 and b is 128 x 16.
template <bool kAdd>
__device__ inline void mma(float (&d)[64], const uint32_t (&a)[4], uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
      "{%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
      : FUSEDBN_64(d)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}));
}

__device__ inline void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Naming d keeps the compiler from reading it any earlier.
__device__ inline void mma_wait(float (&d)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : FUSEDBN_64(d)::"memory");
}

#undef FUSEDBN_64
#undef FUSEDBN_16
#undef FUSEDBN_4

}  // namespace fusedbn::gemm
