// One block's threads as fibers. Each runs until it must meet others, at a barrier or a warp operation.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "shim.h"

#define CALLER __builtin_return_address(0)

struct Launch {  // `kernels.py` has its twin
  void (*entry)();
  uint grid[3], threads[3], warp, shared_bytes, buffer_count;
  long *arguments, *buffer_bytes, *loaded_bytes;
  const void* failed_at;
  char failure[256];
};

constexpr uint MAX_THREADS = 1024, MAX_ARGUMENTS = 1024, WARPGROUP = 128;
constexpr long STACK_BYTES = 1 << 20, GUARD_BYTES = 1 << 16;

struct Thread {
  void* stack_pointer;
  const void* waits_at;  // null if it can run
  void* brought;         // its operands at the meeting
  const char* meeting;
  bool done;
};

struct Meeting {
  const void* place;
  uint arrived;
};

static Launch* launch;
static Thread threads[MAX_THREADS];
static Meeting block_meeting, warpgroup_meetings[MAX_THREADS / WARPGROUP], warp_meetings[MAX_THREADS];
static uint thread_count, me;
static uint3 block;
static char* stacks;
static void* scheduler;

// Saves the registers that a call preserves, and resumes the fiber whose stack is `next`.
__attribute__((naked, noinline)) static void switch_stack(void** saved, void* next) {
#if defined(__x86_64__)
  asm("push %rbp\n push %rbx\n push %r12\n push %r13\n push %r14\n push %r15\n"
      "mov %rsp, (%rdi)\n mov %rsi, %rsp\n"
      "pop %r15\n pop %r14\n pop %r13\n pop %r12\n pop %rbx\n pop %rbp\n ret");
  #define FRAME_WORDS 8
  #define RETURN_WORD 6
#elif defined(__aarch64__)
  asm("stp x29, x30, [sp, #-16]!\n stp x27, x28, [sp, #-16]!\n stp x25, x26, [sp, #-16]!\n"
      "stp x23, x24, [sp, #-16]!\n stp x21, x22, [sp, #-16]!\n stp x19, x20, [sp, #-16]!\n"
      "stp d14, d15, [sp, #-16]!\n stp d12, d13, [sp, #-16]!\n stp d10, d11, [sp, #-16]!\n"
      "stp d8, d9, [sp, #-16]!\n mov x2, sp\n str x2, [x0]\n mov sp, x1\n ldp d8, d9, [sp], #16\n"
      "ldp d10, d11, [sp], #16\n ldp d12, d13, [sp], #16\n ldp d14, d15, [sp], #16\n"
      "ldp x19, x20, [sp], #16\n ldp x21, x22, [sp], #16\n ldp x23, x24, [sp], #16\n"
      "ldp x25, x26, [sp], #16\n ldp x27, x28, [sp], #16\n ldp x29, x30, [sp], #16\n ret");
  #define FRAME_WORDS 20
  #define RETURN_WORD 19
#else
  #error "the shim runs on x86-64 and AArch64"
#endif
}

static void judge_second_store();

static void yield() {
  judge_second_store();
  switch_stack(&threads[me].stack_pointer, scheduler);
}

// Abandons the launch. Fibers hold nothing that needs unwinding.
[[noreturn]] __attribute__((format(printf, 2, 3))) static void fail(const void* place, const char* format, ...) {
  int used = sprintf(launch->failure, "thread %u of block (%u, %u, %u) ", me, block.x, block.y, block.z);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(launch->failure + used, sizeof launch->failure - used, format, arguments);
  va_end(arguments);
  launch->failed_at = place;
  switch_stack(&threads[me].stack_pointer, scheduler);
  __builtin_unreachable();
}

// Waits for the threads [first, first + count). The last to arrive calls `act` for them all.
template <class Act>
static void meet(Meeting& meeting, uint first, uint count, const char* what, const void* place, void* operands,
                 Act act) {
  if (first + count > thread_count) fail(place, "needs %u threads for %s, and some are missing", count, what);
  if (meeting.arrived && meeting.place != place)
    fail(place, "diverges: it reached %s while others wait at another", what);
  meeting.place = threads[me].waits_at = place;
  threads[me].brought = operands;
  threads[me].meeting = what;
  if (++meeting.arrived == count) {
    act();
    meeting.arrived = 0;
    for (uint t = first; t < first + count; ++t) threads[t].waits_at = nullptr;
  }
  yield();
}

template <class Operands, class Act>
static void meet_warp(uint count, const char* what, const void* place, Operands& operands, Act act) {
  uint first = me - shim_lane();
  meet(warp_meetings[me / launch->warp], first, count, what, place, &operands, [&] {
    act([first](uint lane) -> Operands& { return *(Operands*)threads[first + lane].brought; });
  });
}

template <class Act> static void meet_warpgroup(const char* what, const void* place, void* operands, Act act) {
  meet(warpgroup_meetings[me / WARPGROUP], me - me % WARPGROUP, WARPGROUP, what, place, operands, act);
}

static bool on_my_stack(const void* address) {
  return (unsigned long)((const char*)address - stacks) / STACK_BYTES == me;
}

static bool make_stacks() {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (memory == MAP_FAILED) return false;
  stacks = (char*)memory;
  for (uint t = 0; t < MAX_THREADS; ++t) mprotect(stacks + t * STACK_BYTES, GUARD_BYTES, PROT_NONE);
  return true;
}

// Runs `body` in each thread of the block, until all end or the launch fails.
static void run_block(void (*body)()) {
  for (uint t = 0; t < thread_count; ++t) {
    // Staggered, so that the tops of the stacks do not share cache sets.
    void** frame = (void**)(stacks + (t + 1) * STACK_BYTES - t % 64 * 320) - FRAME_WORDS;
    frame[RETURN_WORD] = (void*)body;
    threads[t] = {frame};
    warp_meetings[t] = warpgroup_meetings[t / WARPGROUP] = block_meeting = {};
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (me = 0; me < thread_count; ++me) {
      if (threads[me].done || threads[me].waits_at) continue;
      switch_stack(&scheduler, threads[me].stack_pointer);
      if (launch->failure[0]) return;
      moved = true;
    }
  }
  for (uint t = 0; t < thread_count; ++t) {
    if (threads[t].done) continue;
    launch->failed_at = threads[t].waits_at;
    sprintf(launch->failure, "thread %u of block (%u, %u, %u) waits at %s that other threads never reach", t,
            block.x, block.y, block.z, threads[t].meeting);
    return;
  }
}
