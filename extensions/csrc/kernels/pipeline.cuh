// A thread's walk through its chunks, over a ring of shared memory that no other thread touches.
//
// Reducing goes forward and leaves the last `slots` chunks in the ring. Applying goes backward: it starts on
// those, and refills each slot with the most recently read chunk that did not stay, which L2 may still hold.
#pragma once

#include "kernels/passes.cuh"

namespace fusedbn {

template <class Walker, class Work>
struct Pipeline {
  const Plan& plan;
  const Walker& walker;
  Work& work;
  int slot = 0;  // of the step at hand

  FUSEDBN_INLINE Slot slot_at(int index) const {
    Chunk* x =
        reinterpret_cast<Chunk*>(shared_memory()) + index * Work::kTensors * plan.threads + thread_index();
    return {x, x + plan.threads};
  }
  FUSEDBN_INLINE SideSlot side_at(int step) const {
    const int index = (step & (plan.depth - 1)) * plan.threads + thread_index();
    char* const residuals = shared_memory() + plan.scratch_offset;
    char* const gradients = residuals + plan.depth * plan.threads * Work::kResidualBytes;
    return {residuals + index * Work::kResidualBytes, reinterpret_cast<Chunk*>(gradients) + index};
  }
  FUSEDBN_INLINE bool has_side(Phases phase) const { return Work::kSidePhase == phase && work.has_side(); }
  FUSEDBN_INLINE int next(int index) const { return index + 1 == plan.slots ? 0 : index + 1; }
  FUSEDBN_INLINE int previous(int index) const { return (index == 0 ? plan.slots : index) - 1; }
  FUSEDBN_INLINE bool stays(int step) const { return step >= walker.steps - plan.slots; }
  FUSEDBN_INLINE uint64_t load_policy(bool last_use) const {
    return cache_policy(last_use && (plan.hints & kEvictLoads));
  }
  FUSEDBN_INLINE void wait_for_oldest() const {
    plan.depth == 4 ? wait_for_copies<3>() : wait_for_copies<7>();
  }

  template <bool Ragged>
  FUSEDBN_INLINE Item item(int step) const {
    return walker.template item<Ragged>(step);
  }

  template <bool Ragged>
  FUSEDBN_INLINE void fetch_for_reducing(int step, int index, bool will_apply) const {
    if (step < walker.steps) {
      const Item at = item<Ragged>(step);
      work.load(slot_at(index), at, kReduce, load_policy(will_apply && stays(step)));
      if (has_side(kReduce)) work.load_side(plan, side_at(step), at, load_policy(true));
    }
    commit_copies();
  }

  template <bool Ragged>
  FUSEDBN_INLINE void start_reducing_as(bool will_apply) const {
    FUSEDBN_NO_UNROLL
    for (int step = 0; step < plan.depth; ++step) fetch_for_reducing<Ragged>(step, step, will_apply);
  }

  template <bool Ragged>
  FUSEDBN_INLINE void reduce_as(const typename Work::Lanes& lanes, bool will_apply) {
    int ahead = plan.depth < plan.slots ? plan.depth : 0;
    FUSEDBN_NO_UNROLL
    for (int step = 0; step < walker.steps; ++step) {
      wait_for_oldest();
      const bool kept = will_apply && stays(step);
      work.reduce(lanes, slot_at(slot), side_at(step), item<Ragged>(step), step, kept);
      fetch_for_reducing<Ragged>(step + plan.depth, ahead, will_apply);
      slot = next(slot);
      ahead = next(ahead);
    }
  }

  // Without a reduction before it, the plan has no more slots than copies in flight, and this fills them.
  template <bool Ragged>
  FUSEDBN_INLINE void start_applying_as(bool reduced) const {
    if (reduced && !has_side(kApply)) return;
    FUSEDBN_NO_UNROLL
    for (int back = 1; back <= plan.depth; ++back) {
      const int step = walker.steps - back;
      if (step >= 0) {
        const Item at = item<Ragged>(step);
        if (!reduced) work.load(slot_at(plan.slots - back), at, kApply, load_policy(true));
        if (has_side(kApply)) work.load_side(plan, side_at(step), at, load_policy(true));
      }
      commit_copies();
    }
  }

  template <bool Ragged>
  FUSEDBN_INLINE void apply_as(const typename Work::Lanes& lanes, bool reduced) {
    const uint64_t loads = load_policy(true);
    FUSEDBN_NO_UNROLL
    for (int step = walker.steps - 1; step >= 0; --step) {
      slot = previous(slot);
      wait_for_oldest();
      work.apply(lanes, slot_at(slot), side_at(step), item<Ragged>(step), reduced && stays(step));
      if (step >= plan.slots) work.load(slot_at(slot), item<Ragged>(step - plan.slots), kApply, loads);
      if (has_side(kApply) && step >= plan.depth) {
        work.load_side(plan, side_at(step), item<Ragged>(step - plan.depth), loads);
      }
      commit_copies();
    }
  }

  // Each loop exists twice: handling cut chunks would cost the usual case a third more instructions.
  FUSEDBN_INLINE void start_reducing(bool will_apply) const {
    plan.ragged ? start_reducing_as<true>(will_apply) : start_reducing_as<false>(will_apply);
  }
  FUSEDBN_INLINE void reduce(const typename Work::Lanes& lanes, bool will_apply) {
    plan.ragged ? reduce_as<true>(lanes, will_apply) : reduce_as<false>(lanes, will_apply);
  }
  FUSEDBN_INLINE void start_applying(bool reduced) const {
    plan.ragged ? start_applying_as<true>(reduced) : start_applying_as<false>(reduced);
  }
  FUSEDBN_INLINE void apply(const typename Work::Lanes& lanes, bool reduced) {
    plan.ragged ? apply_as<true>(lanes, reduced) : apply_as<false>(lanes, reduced);
  }
};

}  // namespace fusedbn
