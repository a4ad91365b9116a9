// Recomputes the tiles that the guard gave up on, in float64. Its tensor cores are as fast as float32's
// ordinary arithmetic on the GPUs that split a product, and leave the threads free to load.
#include "gemm/split.cuh"

namespace fusedbn::gemm {
namespace {

constexpr int kRedoThreads = 256;
constexpr int kWarpRows = 64, kWarpColumns = 32;
constexpr int kSlab = 2 * kRun;  // depth that a block loads at a time: a run per thread
// The padding puts the four depths that a warp reads at once into different banks.
using Slab = double[kSlab][kTile + 4];

struct Stage {
  Slab a, b;
};

// A 16x4 by 4x8 product. A lane gives two rows and a column at one depth, and gets two columns of each row.
__device__ inline void multiply_add(double (&sums)[4], double2 rows, double column) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(rows.x), "d"(rows.y), "d"(column));
#elif __CUDA_ARCH__ >= 800
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(sums[2 * half]), "+d"(sums[2 * half + 1])
        : "d"(half ? rows.y : rows.x), "d"(column));
  }
#else
  __trap();  // No route splits a product there.
#endif
}

// One operand's way from global to shared memory.
struct Loader {
  const Operand& operand;
  int first_row;
  float run[kRun];

  static __device__ int row() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }
  static __device__ int depth() { return threadIdx.x / 16 % 2 * kRun; }

  __device__ void fetch(int k) { load_run(operand, first_row + row(), k + depth(), run); }
  __device__ void store(Slab& slab) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) slab[depth() + i][row()] = run[i];
  }
};

__global__ void __launch_bounds__(kRedoThreads, 1)
    redo_tiles(const __grid_constant__ Operand a, const __grid_constant__ Operand b, float* out,
               const bool* unsafe) {
  if (!unsafe[blockIdx.x]) return;
  extern __shared__ __align__(16) Stage stages[];
  const int2 origin = tile_origin(b);
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  const int top = warp % 2 * kWarpRows, left = warp / 2 * kWarpColumns;
  // A lane reads neighbouring pairs: two rows of one product, and a column for each of two products.
  double sums[kWarpRows / 16][kWarpColumns / 8][4] = {};
  const auto multiply = [&](const Stage& stage, int k) {
    const auto pair = [&](const Slab& slab, int first) {
      return *reinterpret_cast<const double2*>(&slab[k + place][first + 2 * group]);
    };
#pragma unroll
    for (int j = 0; j < kWarpColumns / 16; ++j) {
      const double2 columns = pair(stage.b, left + 16 * j);
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        const double2 rows = pair(stage.a, top + 16 * i);
        multiply_add(sums[i][2 * j], rows, columns.x);
        multiply_add(sums[i][2 * j + 1], rows, columns.y);
      }
    }
  };

  Loader from_a = {a, origin.x}, from_b = {b, origin.y};
  from_a.fetch(0), from_b.fetch(0);
  from_a.store(stages[0].a), from_b.store(stages[0].b);
  from_a.fetch(kSlab), from_b.fetch(kSlab);
  for (int k = 0, turn = 0; k < a.depth; k += kSlab, turn ^= 1) {
    __syncthreads();
    multiply(stages[turn], 0);
    from_a.store(stages[turn ^ 1].a);
    from_a.fetch(k + 2 * kSlab);
    multiply(stages[turn], 4);
    from_b.store(stages[turn ^ 1].b);
    from_b.fetch(k + 2 * kSlab);
    multiply(stages[turn], 8);
    multiply(stages[turn], 12);
  }
#pragma unroll
  for (int n = 0; n < kWarpRows * kWarpColumns / 32; ++n) {
    const int i = n / 16, j = n / 4 % 4, value = n % 4;
    const int row = origin.x + top + 16 * i + 2 * group + value / 2;
    const int column = origin.y + left + j / 2 * 16 + 2 * (2 * place + value % 2) + j % 2;
    if (row < a.rows && column < b.rows) out[int64_t{row} * b.rows + column] = float(sums[i][j][value]);
  }
}

}  // namespace

void redo(const Operand& a, const Operand& b, float* out, const bool* unsafe, void* stream) {
  constexpr int kBytes = 2 * sizeof(Stage);
  check_cuda(cudaFuncSetAttribute(redo_tiles, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
  redo_tiles<<<tiles_of(a.rows) * tiles_of(b.rows), kRedoThreads, kBytes,
               static_cast<cudaStream_t>(stream)>>>(a, b, out, unsafe);
  check_cuda(cudaGetLastError());
}

}  // namespace fusedbn::gemm
