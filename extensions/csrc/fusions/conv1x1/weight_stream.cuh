// How packed weights reach shared memory. Hopper's copy engine brings a whole slice for one instruction.
#pragma once

#include "fusions/conv1x1/warp_group.cuh"

namespace fusedbn::conv1x1 {

// By all threads of the block, among their other copies.
FUSEDBN_INLINE void start_bytes(char* to, const char* from, int bytes, const Tiling& tiling) {
  const int step = tiling.threads * kChunkBytes;
  FUSEDBN_NO_UNROLL
  for (int first = recomputed(thread_index()) * kChunkBytes; first < bytes; first += 4 * step) {
    FUSEDBN_UNROLL
    for (int at = first, i = 0; i < 4; ++i, at += step) {
      if (at < bytes) start_copy_or_zeros(to + at, from + at, true);
    }
  }
}

// The slices that come with the stages of a ring, which all threads call for. A block barrier must come
// between wait() and a slice's use.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(FUSEDBN_WITHOUT_WGMMA)

// The first thread does all the work. In place of the slice's last padding lie a barrier, on which the copy
// engine counts its bytes, and that barrier's phase.
template <int Depth>
struct WeightStream {
  static constexpr int kBytes = packed_bytes(Depth) - kConstantBytes;
  static_assert(kCenteredOffset < kPackedConstants - 1);

  static FUSEDBN_INLINE uint32_t address(const char* place) {
    return uint32_t(__cvta_generic_to_shared(place));
  }

  static FUSEDBN_INLINE void open(const Tiling& tiling) {
    if (thread_index() != 0) return;
    FUSEDBN_NO_UNROLL
    for (int at = tiling.side_offset + kBytes; at < tiling.ring_bytes; at += tiling.stage_bytes)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(shared_memory() + at)) : "memory");
    publish_to_warp_groups();  // the copy engine sees shared memory as they do
  }

  static FUSEDBN_INLINE void start(char* to, const char* from, const Tiling&) {
    if (recomputed(thread_index()) != 0) return;
    asm volatile(
        "{.reg .b64 phase;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 phase, [%0 + %2], %2;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%0 + %2];\n"
        "st.shared.b64 [%0 + %2 + 8], phase;}" ::"r"(address(to)),
        "l"(from), "n"(kBytes)
        : "memory");
  }

  static FUSEDBN_INLINE void wait(const char* slice) {
    if (recomputed(thread_index()) != 0) return;
    const uint64_t phase = *reinterpret_cast<const uint64_t*>(slice + kBytes + 8);
    uint32_t done;
    do {
      asm volatile("{.reg .pred p; mbarrier.try_wait.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                   : "=r"(done)
                   : "r"(address(slice + kBytes)), "l"(phase)
                   : "memory");
    } while (!done);
  }
};

#else

template <int Depth>
struct WeightStream {
  static FUSEDBN_INLINE void open(const Tiling&) {}
  static FUSEDBN_INLINE void start(char* to, const char* from, const Tiling& tiling) {
    start_bytes(to, from, packed_bytes(Depth), tiling);
  }
  static FUSEDBN_INLINE void wait(const char*) {}
};

#endif

}  // namespace fusedbn::conv1x1
