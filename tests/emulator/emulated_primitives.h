// kernels/primitives.cuh for a small pretend GPU.
#pragma once

#include "fibers.h"
#include "math/common.h"
#include "plan.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace fusedbn {

using emulator::machine;

constexpr DeviceLimits kPretendDevice = {6, 99 * 1024, 100 * 1024, 1536, 4, true, 256 * 1024};

inline int thread_index() { return machine.current->thread; }
inline int block_index() { return machine.current->block_index; }
inline int recomputed(int value) { return value; }
inline char* shared_memory() { return machine.current->block->shared; }
inline void block_barrier() { emulator::wait_at(machine.current->block->barrier); }
inline void cluster_barrier() { emulator::wait_at(machine.cluster); }
inline void grid_barrier() { emulator::wait_at(machine.grid); }
inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

// Every lane's offer, once all of the warp have made theirs.
inline const emulator::Offer* exchange(const emulator::Offer& own) {
  emulator::Warp& warp = machine.current->block->warps[thread_index() / 32];
  emulator::Offer* offers = warp.offers[machine.current->exchanges++ % 2];
  offers[thread_index() % 32] = own;
  emulator::wait_at(warp.barrier);
  return offers;
}

inline double shuffle_xor(double value, int lanes) {
  return exchange({.shuffled = value})[(thread_index() % 32) ^ lanes].shuffled;
}

inline void increment(int64_t* counter) { ++*counter; }
inline uint32_t multiply_high(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline int log2_of(int power_of_two) { return 31 - __builtin_clz(power_of_two); }
inline double inverse_sqrt(double value) { return 1 / sqrt(value); }
inline uint64_t cache_policy(bool) { return 0; }

inline void check_alignment(const void* address, int size) {
  if (reinterpret_cast<uintptr_t>(address) % size != 0) machine.fault = "a misaligned access";
}

// The worst that the hardware may do: the old contents go at once, and the new come only when waited for.
template <int Size>
void start_copy(void* to, const void* from, uint64_t) {
  check_alignment(to, Size);
  check_alignment(from, Size);
  emulator::Copy copy = {to, {}, Size, machine.current->committed};
  std::memcpy(copy.bytes, from, Size);
  std::memset(to, 0xff, Size);
  machine.current->copies.push_back(copy);
}

inline void commit_copies() { ++machine.current->committed; }

template <int Pending>
void wait_for_copies() {
  auto& copies = machine.current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < machine.current->committed - Pending; ++copy) {
    std::memcpy(copy->to, copy->bytes, copy->size);
  }
  copies.erase(copies.begin(), copy);
}

inline void store_words(void* to, const uint32_t (&words)[4]) {
  check_alignment(to, 16);
  std::memcpy(to, words, 16);
}

inline float half_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31
                         ? (fraction ? NAN : INFINITY)
                         : ldexpf(exponent ? 1024 + fraction : fraction, std::max(exponent, 1) - 25);
  return bits >> 15 ? -size : size;
}

inline uint32_t round_bits(Half, float value) {
  const uint32_t sign = signbit(value) ? 0x8000 : 0;
  if (isnan(value) || fabsf(value) >= 65520) return sign | (isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = std::max(ilogbf(value), -14);
  return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(value), 10 - exponent)));
}

inline uint32_t round_bits(BFloat16, float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, 4);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
uint32_t round_pair(T type, float low, float high) {
  return round_bits(type, low) | round_bits(type, high) << 16;
}

inline DeviceLimits read_device_limits(int) { return kPretendDevice; }

template <auto Kernel, class... Arguments>
bool launch(const LaunchShape& shape, void*, const Arguments&... arguments) {
  const DeviceLimits& device = kPretendDevice;
  if (shape.shared_bytes > device.shared_per_block || shape.threads > 1024 || shape.blocks % shape.cluster) {
    throw std::runtime_error("emulator: an invalid launch");
  }
  const int per_sm =
      std::min(device.threads_per_sm / shape.threads, device.shared_per_sm / (shape.shared_bytes + 1024));
  if (shape.cluster > device.max_cluster || (shape.cooperative && shape.blocks > device.sms * per_sm))
    return false;
  emulator::run_grid(shape.blocks, shape.threads, shape.shared_bytes, shape.cluster, shape.cooperative,
                     [&] { Kernel(arguments...); });
  return true;
}

}  // namespace fusedbn

#include "emulated_tensor_cores.h"
