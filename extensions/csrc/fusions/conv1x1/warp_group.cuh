// Products of a warp group: four warps, each with 16 rows of the first factor in its registers, and all with
// the same second factor in shared memory. Hopper has instructions for this. Elsewhere each warp works alone.
#pragma once

#include "fusions/conv1x1/tiles.cuh"

namespace fusedbn::conv1x1 {

// A warp's sums for 16 rows and 32 columns. A thread has two neighbouring columns of each of four
// *fragments*, in row `lane.row` and then in the row eight below.
struct Sums16x32 {
  float fragments[4][4];
};

// The second factor of one step, which is 16 deep. It lies in the slices of a tile, 32 of its columns in each
// piece. Along rows, its columns are the tile's rows and its depth is half a slice. Along channels, its
// columns are the tile's channels and its depth is a group.
struct SharedFactor {
  const char* tile;
  int offset, piece_bytes;
  int half = 0;  // along rows
};

// A step for a warp that works alone.
template <class T, int Pieces, bool AlongChannels, bool Adds>
FUSEDBN_INLINE void multiply_pieces(Sums16x32* sums, const uint32_t (&a)[4], const SharedFactor& b) {
  const int lane = thread_index() & 31;
  FUSEDBN_UNROLL
  for (int pair = 0; pair < 2 * Pieces; ++pair) {
    if (!Adds && pair % 2 == 0) sums[pair / 2] = {};
    const int offset =
        AlongChannels ? offset_of(lane & 15, pair % 2 * 2 + (lane >> 4))
                      : offset_of(pair % 2 * 16 + (lane >> 4) * 8 + (lane & 7), 2 * b.half + (lane >> 3 & 1));
    uint32_t words[4];
    load_matrices<AlongChannels>(words, b.tile + b.offset + pair / 2 * b.piece_bytes + offset);
    multiply_add<T>(sums[pair / 2].fragments[pair % 2 * 2], a, words[0], words[1]);
    multiply_add<T>(sums[pair / 2].fragments[pair % 2 * 2 + 1], a, words[2], words[3]);
  }
}

// The builder withholds these instructions from a compiler whose code has not run on a GPU, since ptxas has
// got them wrong: see take_input() in input_gradient.cuh.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(FUSEDBN_WITHOUT_WGMMA)

// The tensor cores read shared memory by another way than ordinary loads do.
FUSEDBN_INLINE void publish_to_warp_groups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// PTX's 64-byte swizzle is offset_of(). Eight rows take 512 bytes. The fields count in 16 bytes.
FUSEDBN_INLINE uint64_t descriptor_of(const SharedFactor& b) {
  const uint32_t start = (uint32_t(__cvta_generic_to_shared(b.tile)) >> 4 & 0x3fff) + (b.piece_bytes << 12);
  return (start + (b.offset >> 4) + 2 * b.half) | uint64_t{512 >> 4} << 32 | uint64_t{2} << 62;
}

#define FUSEDBN_FOUR(f) "+f"(f[0]), "+f"(f[1]), "+f"(f[2]), "+f"(f[3])
#define FUSEDBN_PIECE(s)                                                                    \
  FUSEDBN_FOUR(s.fragments[0]), FUSEDBN_FOUR(s.fragments[1]), FUSEDBN_FOUR(s.fragments[2]), \
      FUSEDBN_FOUR(s.fragments[3])
#define FUSEDBN_SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSEDBN_FACTORS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int{Adds}), "n"(int{AlongChannels})
#define FUSEDBN_WGMMA(type)                                                                            \
  if constexpr (Pieces == 1) {                                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type " {" FUSEDBN_SIXTEEN      \
                 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;"                                       \
                 : FUSEDBN_PIECE(sums[0])                                                              \
                 : FUSEDBN_FACTORS);                                                                   \
  } else {                                                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" FUSEDBN_SIXTEEN      \
                 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " \
                 "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;"                                          \
                 : FUSEDBN_PIECE(sums[0]), FUSEDBN_PIECE(sums[1])                                      \
                 : FUSEDBN_FACTORS);                                                                   \
  }

template <class T, int Pieces, bool AlongChannels, bool Adds>
FUSEDBN_INLINE void start_pieces(Sums16x32* sums, const uint32_t (&a)[4], const SharedFactor& b) {
  const uint64_t descriptor = descriptor_of(b);
  if constexpr (std::is_same_v<T, Half>) {
    FUSEDBN_WGMMA("f16")
  } else {
    FUSEDBN_WGMMA("bf16")
  }
}

// Adds the rows of a to sums. `ones` is kOnesBytes of them in shared memory.
template <class T>
FUSEDBN_INLINE void start_row_sums(float (&sums)[4], const uint32_t (&a)[4], const char* ones) {
#define FUSEDBN_ROW_SUMS(type)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32." type "." type \
               " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, 1, 1, 1, 0;"     \
               : FUSEDBN_FOUR(sums)                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor_of({ones, 0, 512})))
  if constexpr (std::is_same_v<T, Half>) {
    FUSEDBN_ROW_SUMS("f16");
  } else {
    FUSEDBN_ROW_SUMS("bf16");
  }
#undef FUSEDBN_ROW_SUMS
}

// Naming the sums keeps the compiler from moving their other uses across this point.
FUSEDBN_INLINE void pin(float (&sums)[4]) { asm volatile("" : FUSEDBN_FOUR(sums)::"memory"); }
template <int Pieces>
FUSEDBN_INLINE void pin(Sums16x32 (&sums)[Pieces]) {
  FUSEDBN_UNROLL
  for (int piece = 0; piece < Pieces; ++piece) asm volatile("" : FUSEDBN_PIECE(sums[piece])::"memory");
}

// Products are started in batches, and run beside the warp's other work. The fence must follow every write to
// their sums, the zeroing too.
template <class... Sums>
FUSEDBN_INLINE void begin_batch(Sums&... sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
FUSEDBN_INLINE void end_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all batches have ended. Only then may their sums be read, and their factors change.
template <class... Sums>
FUSEDBN_INLINE void wait_for_products(Sums&... sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(sums), ...);
}

#undef FUSEDBN_WGMMA
#undef FUSEDBN_FACTORS
#undef FUSEDBN_SIXTEEN
#undef FUSEDBN_PIECE
#undef FUSEDBN_FOUR

#else

FUSEDBN_INLINE void publish_to_warp_groups() {}

template <class T, int Pieces, bool AlongChannels, bool Adds>
FUSEDBN_INLINE void start_pieces(Sums16x32* sums, const uint32_t (&a)[4], const SharedFactor& b) {
  multiply_pieces<T, Pieces, AlongChannels, Adds>(sums, a, b);
}

template <class T>
FUSEDBN_INLINE void start_row_sums(float (&sums)[4], const uint32_t (&a)[4], const char*) {
  multiply_add<T>(sums, a, round_pair(T{}, 1, 1), round_pair(T{}, 1, 1));
}

template <class... Sums>
FUSEDBN_INLINE void begin_batch(Sums&...) {}
FUSEDBN_INLINE void end_batch() {}
template <class... Sums>
FUSEDBN_INLINE void wait_for_products(Sums&...) {}

#endif

// 16 rows and 32 channels as the first factor of two steps.
struct Factor {
  uint32_t steps[2][4];

  Factor() = default;
  // From a group of a slice.
  FUSEDBN_INLINE Factor(const Lane& lane, const char* group) {
    load_matrices<false>(steps[0], group + offset_of(lane.index & 15, lane.index >> 4));
    load_matrices<false>(steps[1], group + offset_of(lane.index & 15, 2 + (lane.index >> 4)));
  }
  // From this thread's word of each fragment, in its upper and its lower row.
  FUSEDBN_INLINE Factor(const Chunk upper, const Chunk lower)
      : steps{{upper.words[0], lower.words[0], upper.words[1], lower.words[1]},
              {upper.words[2], lower.words[2], upper.words[3], lower.words[3]}} {}
};

// Starts a batch: sums = factors * rows^T, for 32 or 64 rows of a tile whose slices are `bytes_of_slice`
// apart.
template <class T, int Slices, int Pieces>
FUSEDBN_INLINE void start_times_rows(Sums16x32 (&sums)[Pieces], const Factor (&factors)[Slices],
                                     const char* rows, int bytes_of_slice) {
  begin_batch(sums);
  start_pieces<T, Pieces, false, false>(sums, factors[0].steps[0], {rows, 0, slice_bytes(32)});
  FUSEDBN_UNROLL
  for (int step = 1; step < 2 * Slices; ++step) {
    start_pieces<T, Pieces, false, true>(sums, factors[step / 2].steps[step % 2],
                                         {rows, step / 2 * bytes_of_slice, slice_bytes(32), step % 2});
  }
  end_batch();
}

// Within a batch: sums = factor * rows, or if `Adds` sums += factor * rows, for 32 rows of such a tile.
template <class T, bool Adds, int Slices>
FUSEDBN_INLINE void start_over_rows(Sums16x32 (&sums)[Slices], const Factor& factor, const char* rows,
                                    int bytes_of_slice, int first_slice = 0) {
  const auto start_step = [&](int step, auto adds) {
    const auto from = [&](int slice) {
      return SharedFactor{rows, (first_slice + slice) * bytes_of_slice + step * kGroupBytes, bytes_of_slice};
    };
    FUSEDBN_UNROLL
    for (int slice = 0; slice + 1 < Slices; slice += 2)
      start_pieces<T, 2, true, adds.value>(sums + slice, factor.steps[step], from(slice));
    if constexpr (Slices % 2 == 1)
      start_pieces<T, 1, true, adds.value>(sums + Slices - 1, factor.steps[step], from(Slices - 1));
  };
  start_step(0, std::bool_constant<Adds>());
  start_step(1, std::true_type());
}

}  // namespace fusedbn::conv1x1
