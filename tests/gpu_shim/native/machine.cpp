// An emulated GPU that runs one block at a time. Python calls `shim_launch`, and kernels call the rest.
#include "threads.h"

#include "memory.h"
#include "ptx.h"

uint3 shim_block() { return block; }

uint3 shim_thread() {
  const uint* shape = launch->threads;
  return {me % shape[0], me / shape[0] % shape[1], me / shape[0] / shape[1]};
}

uint shim_lane() { return me % launch->warp; }

const long* shim_argument(int position) { return &launch->arguments[position]; }

void shim_barrier() {
  meet(block_meeting, 0, thread_count, "a barrier", CALLER, nullptr, forget_accesses);
}

uint shim_shuffle(uint value, uint from_lane, bool whole_warp) {
  uint left = thread_count - (me - shim_lane()), lanes = left < launch->warp ? left : launch->warp;
  if (!whole_warp) fail(CALLER, "shuffles among part of a warp, which the shim cannot do");
  if (from_lane >= lanes) fail(CALLER, "shuffles from lane %u, which is missing", from_lane);
  struct { uint value, from_lane, result; } mine = {value, from_lane};
  meet_warp(lanes, "a shuffle", CALLER, mine, [&](auto lane) {
    for (uint l = 0; l < lanes; ++l) lane(l).result = lane(lane(l).from_lane).value;
  });
  return mine.result;
}

extern "C" void shim_undefined() {
  fail(CALLER, "does something undefined: it overflows a signed integer, divides by 0, shifts too far, or is "
               "out of bounds in a local array");
}

static void thread_body() {
  launch->entry();
  if (products[me / WARPGROUP].count) fail(nullptr, "ends with no wait for a wgmma");
  threads[me].done = true;
  yield();
}

extern "C" void shim_launch(Launch* wanted) {
  launch = wanted;
  thread_count = launch->threads[0] * launch->threads[1] * launch->threads[2];
  if (!stacks && !make_stacks()) strcpy(launch->failure, "there is no memory for the threads' stacks");
  for (uint z = 0; z < launch->grid[2]; ++z)
    for (uint y = 0; y < launch->grid[1]; ++y)
      for (uint x = 0; x < launch->grid[0] && !launch->failure[0]; ++x) {
        block = {x, y, z};
        reset_shared();
        reset_pending();
        run_block(thread_body);
      }
}
