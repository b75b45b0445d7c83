/* Put ahead of a library's source, this counts the blocks that it holds, and can fail any one allocation. */
#define _GNU_SOURCE
#include <stdlib.h>

long heap_blocks, heap_calls, heap_failing_call = -1;

static int heap_fails(void) { return __atomic_fetch_add(&heap_calls, 1, __ATOMIC_RELAXED) == heap_failing_call; }

static void *heap_count(void *block, long change) {
    if (block) __atomic_fetch_add(&heap_blocks, change, __ATOMIC_RELAXED);
    return block;
}

static void *heap_resize(void *old, size_t bytes) {
    long is_new = !old;
    return heap_fails() ? NULL : heap_count(realloc(old, bytes), is_new);
}

#define malloc(bytes) heap_resize(NULL, bytes)
#define calloc(count, bytes) (heap_fails() ? NULL : heap_count(calloc(count, bytes), 1))
#define realloc heap_resize
#define free(block) free(heap_count(block, -1))
