// Finds features that are large in one operand and small in the other, and powers of two that even them out.
//
// The products stay the same, but the rows' units shrink, and with them the guard's floor. A few rows stand
// for the rest: a wrong guess costs time, never accuracy.
#include "gemm/split.cuh"

namespace fusedbn::gemm {
namespace {

constexpr int kSampleThreads = 128, kChoiceThreads = 1024;
constexpr int kSampleRuns = 4, kSampleRun = 4;  // runs of neighbouring rows, spread over the operand
// From this ratio of the largest values' product to a usual term, about one output in 100 is a suspect.
constexpr double kWorstRatio = 0x1p10;
constexpr float kSmallestHeld = 0x1p-112f;  // a row's unit shrinks no further below this

__device__ inline float sampled_size(const Operand& a, int k) {
  float size = 0;
#pragma unroll
  for (int i = 0; i < kSampleRuns * kSampleRun; ++i) {
    size = fmaxf(size, fabsf(element(a, i / kSampleRun * (a.rows / kSampleRuns) + i % kSampleRun, k)));
  }
  return size;
}

// Leaves each feature's size where its factor will be.
__global__ void __launch_bounds__(kSampleThreads) sample_sizes(Operand a, Operand b, int depth) {
  const int k = blockIdx.x * kSampleThreads + threadIdx.x;
  if (k >= depth) return;
  const float a_size = sampled_size(a, k), b_size = sampled_size(b, k);
  a.factors[k] = a_size, b.factors[k] = b_size;
}

struct Survey {
  float a_largest, b_largest;
  double squares;  // of the terms

  __device__ void add(const Survey& other) {
    a_largest = fmaxf(a_largest, other.a_largest), b_largest = fmaxf(b_largest, other.b_largest);
    squares += other.squares;
  }
  __device__ void add_over_warp() {
    for (int lanes = 16; lanes > 0; lanes /= 2) {
      add({__shfl_xor_sync(kWholeWarp, a_largest, lanes), __shfl_xor_sync(kWholeWarp, b_largest, lanes),
           __shfl_xor_sync(kWholeWarp, squares, lanes)});
    }
  }
};

__global__ void __launch_bounds__(kChoiceThreads) choose_factors(Operand a, Operand b, int depth) {
  static_assert(kChoiceThreads == 32 * 32, "a warp adds up the warps");
  __shared__ Survey of_warps[32];
  Survey survey = {};
#pragma unroll 4
  for (int k = threadIdx.x; k < depth; k += kChoiceThreads) {
    const double term = double(a.factors[k]) * b.factors[k];
    survey.add({a.factors[k], b.factors[k], term * term});
  }
  survey.add_over_warp();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = survey;
  __syncthreads();
  survey = of_warps[threadIdx.x % 32];
  survey.add_over_warp();

  const double usual = sqrt(survey.squares / a.depth);
  const double extreme =
      double(fmaxf(survey.a_largest, kSmallestHeld)) * fmaxf(survey.b_largest, kSmallestHeld);
  const bool needed = usual > 0 && extreme > kWorstRatio * usual;  // false if a size is infinite
  if (threadIdx.x == 0) *a.balanced = needed;
  if (!needed) return;
  const int usual_exponent = ilogb(usual);
  for (int k = threadIdx.x; k < depth; k += kChoiceThreads) {
    const float a_size = a.factors[k], b_size = b.factors[k];
    // A feature that was zero in one sample is taken to give a usual term.
    int shift = 0;
    if (a_size > 0 || b_size > 0) {
      const int a_exponent = a_size > 0 ? ilogbf(a_size) : usual_exponent - ilogbf(b_size);
      const int b_exponent = b_size > 0 ? ilogbf(b_size) : usual_exponent - a_exponent;
      shift = max(-126, min((b_exponent - a_exponent) / 2, 126));
    }
    a.factors[k] = __int_as_float((127 + shift) << 23), b.factors[k] = __int_as_float((127 - shift) << 23);
  }
}

}  // namespace

void balance(const Operand& a, const Operand& b, int padded_depth, void* stream) {
  const auto queue = static_cast<cudaStream_t>(stream);
  sample_sizes<<<tiles_of(padded_depth, kSampleThreads), kSampleThreads, 0, queue>>>(a, b, padded_depth);
  choose_factors<<<1, kChoiceThreads, 0, queue>>>(a, b, padded_depth);
  check_cuda(cudaGetLastError());
}

}  // namespace fusedbn::gemm
