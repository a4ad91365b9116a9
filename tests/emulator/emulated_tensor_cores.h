// conv1x1/tensor_cores.cuh for the pretend GPU. emulated_primitives.h includes it at its end.
// Inlined into the unrolled kernels, these would take minutes to compile.
#pragma once

namespace fusedbn {

inline int warp_index() { return thread_index() / 32; }

inline void warp_barrier() { exchange({}); }
[[gnu::noinline]] inline uint32_t shuffle_word(uint32_t word, int lanes) {
  return uint32_t(shuffle_xor(word, lanes));
}

template <class T>
uint32_t round_rectified_pair(float low, float high) {
  return round_pair(T{}, low <= 0 ? 0 : low, high <= 0 ? 0 : high);
}

[[gnu::noinline]] inline uint32_t transpose_matrix(uint32_t word) {
  const emulator::Offer* lanes = exchange({.elements = {uint16_t(word), uint16_t(word >> 16)}});
  const int line = thread_index() % 32 / 4, pair = thread_index() % 4 * 2;
  const auto at = [&](int row) { return uint32_t(lanes[4 * row + line / 2].elements[line % 2]); };
  return at(pair) | at(pair + 1) << 16;
}

inline float to_float(Half, uint32_t bits) { return half_to_float(bits); }
inline float to_float(BFloat16, uint32_t bits) { return std::bit_cast<float>(bits << 16); }

// Like the hardware, it multiplies exactly and rounds each sum toward zero.
template <class T>
[[gnu::noinline]] void multiply_add(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::Offer own;
  const uint32_t words[] = {a[0], a[1], a[2], a[3], b0, b1};
  for (int i = 0; i < 12; ++i) own.values[i] = to_float(T{}, uint16_t(words[i / 2] >> i % 2 * 16));
  const emulator::Offer* lanes = exchange(own);
  for (int i = 0; i < 4; ++i) {
    const int row = thread_index() % 32 / 4, column = thread_index() % 4 * 2 + i % 2;
    double sum = sums[i];
    for (int k = 0; k < 16; ++k) {
      const float left = lanes[4 * row + k % 8 / 2].values[k / 8 * 4 + i / 2 * 2 + k % 2];
      sum += double(left) * lanes[4 * column + k % 8 / 2].values[8 + k / 8 * 2 + k % 2];
    }
    sums[i] = fabs(float(sum)) > fabs(sum) ? nextafterf(float(sum), 0) : float(sum);
  }
}

template <bool Transposed>
[[gnu::noinline]] void load_matrices(uint32_t (&words)[4], const void* row) {
  check_alignment(row, 16);
  emulator::Offer own;
  std::memcpy(own.elements, row, 16);
  const emulator::Offer* rows = exchange(own);
  const int line = thread_index() % 32 / 4, pair = thread_index() % 4 * 2;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto at = [&](int i) {
      return uint32_t(Transposed ? rows[i].elements[line] : rows[line].elements[i]);
    };
    words[matrix] = at(pair) | at(pair + 1) << 16;
  }
}

[[gnu::noinline]] inline void start_copy_or_zeros(void* to, const void* from, bool inside) {
  alignas(16) static constexpr char kZeros[16] = {};
  start_copy<16>(to, inside ? from : kZeros, 0);
}

}  // namespace fusedbn
