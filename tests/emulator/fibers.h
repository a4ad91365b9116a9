// Runs a grid on one CPU thread. Each GPU thread is a fiber that runs until it must wait at a barrier.
//
// A fiber runs as far ahead as the barriers allow, and the order of fibers flips with each launch, so a
// missing barrier reads what has not been written. Shared memory starts as NaN and ends at a guard page.
#pragma once

#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <vector>

namespace emulator {

constexpr size_t kPage = 4096, kStackBytes = 64 * 1024;

struct Fiber;

struct Barrier {
  size_t expected = 0;
  std::vector<Fiber*> waiting;
};

// What a lane shows the rest of its warp, in a shuffle or a tensor-core instruction.
union Offer {
  double shuffled;
  float values[12];
  uint16_t elements[8];
};

struct Warp {
  Barrier barrier;
  Offer offers[2][32];  // two sets, so that one barrier per exchange is enough
};

struct Block {
  Barrier barrier;
  Warp warps[32];
  char *mapping = nullptr, *shared = nullptr;
  size_t mapped = 0;

  void map_shared(size_t bytes) {
    mapped = (bytes + kPage - 1) / kPage * kPage + kPage;
    mapping =
        static_cast<char*>(mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(mapping + mapped - kPage, kPage, PROT_NONE);
    shared = mapping + mapped - kPage - bytes;
  }
  ~Block() { munmap(mapping, mapped); }
};

struct Copy {
  void* to;
  char bytes[16];
  int size, group;
};

struct Fiber {
  jmp_buf context;
  int thread, block_index, exchanges, committed;
  Block* block;
  std::vector<Copy> copies;  // in flight, oldest first
};

struct Machine {
  std::mutex mutex;
  std::deque<Fiber> fibers;
  std::vector<Fiber*> ready;
  jmp_buf scheduler;
  Fiber* current = nullptr;
  const std::function<void()>* kernel = nullptr;
  Barrier cluster, grid;
  size_t running = 0;
  bool reversed = false;
  const char* fault = nullptr;
};

inline Machine machine;

// _setjmp switches stacks without the system call of swapcontext.
inline void suspend() {
  if (!_setjmp(machine.current->context)) _longjmp(machine.scheduler, 1);
}

inline void wait_at(Barrier& barrier) {
  if (barrier.expected == 0) machine.fault = "a barrier that this kind of launch does not have";
  barrier.waiting.push_back(machine.current);
  if (barrier.waiting.size() == barrier.expected) {
    machine.ready.insert(machine.ready.end(), barrier.waiting.begin(), barrier.waiting.end());
    barrier.waiting.clear();
  }
  suspend();
}

inline void serve_launches() {
  while (true) {
    suspend();
    (*machine.kernel)();
    if (!machine.current->copies.empty()) machine.fault = "a thread ended with copies in flight";
    --machine.running;
  }
}

inline void add_fiber() {
  machine.current = &machine.fibers.emplace_back();
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0,
                    kStackBytes};
  makecontext(&start, serve_launches, 0);
  if (!_setjmp(machine.scheduler)) setcontext(&start);
}

[[gnu::noinline]] inline void resume_next() {
  machine.current = machine.ready.back();
  machine.ready.pop_back();
  if (!_setjmp(machine.scheduler)) _longjmp(machine.current->context, 1);
}

inline void run_together(std::vector<Block>& blocks, int first_block, int threads, size_t shared_bytes) {
  machine.running = blocks.size() * threads;
  while (machine.fibers.size() < machine.running) add_fiber();
  for (Block& block : blocks) {
    std::memset(block.shared, 0xff, shared_bytes);
    block.barrier.expected = threads;
    for (Warp& warp : block.warps) warp.barrier.expected = 32;
  }
  for (size_t i = 0; i < machine.running; ++i) {
    Fiber& fiber = machine.fibers[i];
    fiber.thread = i % threads;
    fiber.block_index = first_block + i / threads;
    fiber.block = &blocks[i / threads];
    fiber.exchanges = fiber.committed = 0;
    fiber.copies.clear();
    machine.ready.push_back(&fiber);
  }
  if (machine.reversed) std::reverse(machine.ready.begin(), machine.ready.end());
  while (!machine.ready.empty()) resume_next();
  if (machine.running > 0) {
    machine.fibers.clear();  // they are stuck half-way
    if (!machine.fault) machine.fault = "threads wait at a barrier that others never reach";
  }
}

// Only the blocks of one cluster, or of a cooperative grid, run at the same time.
inline void run_grid(int blocks, int threads, size_t shared_bytes, int cluster, bool cooperative,
                     const std::function<void()>& kernel) {
  const std::lock_guard lock(machine.mutex);
  const int together = cooperative ? blocks : cluster;
  machine.kernel = &kernel;
  machine.fault = nullptr;
  machine.reversed = !machine.reversed;
  machine.grid = {cooperative ? size_t(blocks) * threads : 0};
  machine.cluster = {cooperative ? 0 : size_t(cluster) * threads};
  std::vector<Block> resident(together);
  for (Block& block : resident) block.map_shared(shared_bytes);
  for (int first = 0; first < blocks && !machine.fault; first += together) {
    run_together(resident, machine.reversed ? blocks - together - first : first, threads, shared_bytes);
  }
  if (machine.fault) throw std::runtime_error(std::string("emulator: ") + machine.fault);
}

}  // namespace emulator
