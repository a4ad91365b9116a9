// The per-channel step as a launch of its own, for moments that another kernel or another rank has taken.
#pragma once

#include "kernels/channel.cuh"

namespace fusedbn {

constexpr int kFinishThreads = 64;

template <class T>
__global__ void __launch_bounds__(kFinishThreads, 1)
    finish_kernel(const __grid_constant__ Forward f, const __grid_constant__ Plan plan) {
  const int channel = block_index() * kFinishThreads + thread_index();
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (channel >= plan.channels) return;
  const auto loading = Channel<T, Forward>::Loading::start(f, plan, channel);
  loading.get(f, plan).from_given(f, plan, channel, true);
}

}  // namespace fusedbn
