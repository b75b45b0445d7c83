// Every load and store of a kernel is checked: its bounds, its alignment and, in shared memory, whether
// another thread touched the same bytes since the last barrier. So a race is found whatever the timing.

constexpr uint SHARED_BYTES = 256 << 10;
constexpr uint SHARED_BASE = 1024;  // the pool's shared address; not 0, as on recent GPUs
constexpr ushort SEVERAL = 0xffff;

alignas(1024) uint4 tw_shared[SHARED_BYTES / sizeof(uint4)];
static char* const pool = (char*)tw_shared;

// What is known of each byte of shared memory. A thread is its number plus 1, and 0 is nobody.
static ushort reader[SHARED_BYTES], writer[SHARED_BYTES];  // since the last barrier
static ushort incoming[SHARED_BYTES], pinned[SHARED_BYTES];  // unfinished copies to it, and wgmmas from it
static ushort author[SHARED_BYTES];
static uint written_at[SHARED_BYTES], proxy_fences;  // time is counted in proxy fences

// Two threads may store the same value. A store is announced before it happens, so it is judged later.
static struct {
  const void* place;
  uint offset, bytes, other;
  char before[16];
} second_store;

static void judge_second_store() {
  auto& s = second_store;
  if (s.bytes && memcmp(s.before, pool + s.offset, s.bytes))
    fail(s.place, "races: it overwrites shared byte %u, which thread %u wrote with no barrier between",
         s.offset, s.other);
  s.bytes = 0;
}

static void forget_accesses() {
  memset(reader, 0, launch->shared_bytes * sizeof *reader);
  memset(writer, 0, launch->shared_bytes * sizeof *writer);
}

static void reset_shared() {
  forget_accesses();
  memset(pool, 0xff, launch->shared_bytes);
  memset(incoming, 0, launch->shared_bytes * sizeof *incoming);
  memset(pinned, 0, launch->shared_bytes * sizeof *pinned);
  memset(author, 0, launch->shared_bytes * sizeof *author);
  second_store.bytes = 0;
}

#define INLINE static inline __attribute__((always_inline))

// Whether any of the marks is set, other than by `self` alone.
INLINE bool by_another(const ushort* marks, uint bytes, ushort self = 0) {
  ushort found = 0;
  for (uint i = 0; i < bytes; ++i) found |= marks[i] == self ? 0 : marks[i];
  return found;
}

INLINE void check_shared(const void* place, long offset, uint bytes, uint alignment) {
  if (offset < 0 || offset + bytes > launch->shared_bytes)
    fail(place, "is out of bounds: %u bytes at %ld in shared memory of %u", bytes, offset, launch->shared_bytes);
  if (offset % alignment) fail(place, "is misaligned: %u bytes at %ld in shared memory", bytes, offset);
}

INLINE void check_landed(const void* place, long offset, uint bytes) {
  if (by_another(incoming + offset, bytes))
    fail(place, "uses shared byte %ld before the wait for the cp.async that fills it", offset);
}

INLINE void read_shared(const void* place, long offset, uint bytes, ushort who) {
  check_landed(place, offset, bytes);
  if (by_another(writer + offset, bytes, who))
    fail(place, "races: it reads shared byte %ld, which another thread wrote with no barrier between", offset);
  for (ushort *r = reader + offset, *end = r + bytes; r < end; ++r) *r = !*r || *r == who ? who : SEVERAL;
}

INLINE void check_unread(const void* place, long offset, uint bytes) {
  if (by_another(pinned + offset, bytes))
    fail(place, "overwrites shared byte %ld before the wait for the wgmma that reads it", offset);
  if (by_another(reader + offset, bytes, me + 1))
    fail(place, "races: it writes shared byte %ld, which another thread read with no barrier between", offset);
}

INLINE void write_shared(const void* place, long offset, uint bytes) {
  judge_second_store();
  check_unread(place, offset, bytes);
  if (by_another(writer + offset, bytes, me + 1)) {
    uint first = offset;
    while (!by_another(writer + first, 1, me + 1)) ++first;
    second_store = {place, (uint)offset, bytes, writer[first] - 1u};
    memcpy(second_store.before, pool + offset, bytes);
  }
  for (uint i = offset; i < offset + bytes; ++i) writer[i] = author[i] = me + 1, written_at[i] = proxy_fences;
}

static void access_global(const void* place, const void* address, uint bytes, uint alignment, bool writes) {
  uint nearest = 0;
  auto offset_in = [&](uint b) { return (long)address - launch->arguments[b]; };
  auto gap = [&](uint b) { return offset_in(b) < 0 ? -offset_in(b) : offset_in(b) - launch->buffer_bytes[b]; };
  for (uint b = 0; b < launch->buffer_count; ++b) {
    if (offset_in(b) < 0 || offset_in(b) + bytes > launch->buffer_bytes[b]) continue;
    if ((long)address % alignment)
      fail(place, "is misaligned: %u bytes at %ld in buffer %u", bytes, offset_in(b), b);
    if (!writes) launch->loaded_bytes[b] += bytes;
    return;
  }
  for (uint b = 1; b < launch->buffer_count; ++b) nearest = gap(b) < gap(nearest) ? b : nearest;
  fail(place, "is out of bounds: it %s %u bytes at %ld in buffer %u of %ld", writes ? "writes" : "reads", bytes,
       offset_in(nearest), nearest, launch->buffer_bytes[nearest]);
}

INLINE void access(const void* place, const void* address, uint bytes, uint alignment, bool writes) {
  long offset = (const char*)address - pool;
  if (-(long)SHARED_BASE <= offset && offset < SHARED_BYTES) {
    check_shared(place, offset, bytes, alignment);
    if (!writes) return read_shared(place, offset, bytes, me + 1);
    check_landed(place, offset, bytes);
    return write_shared(place, offset, bytes);
  }
  if (on_my_stack(address)) {
    if ((long)address % alignment) fail(place, "is misaligned: %u bytes of a local array", bytes);
  } else if (writes || (unsigned long)((const long*)address - launch->arguments) >= MAX_ARGUMENTS) {
    access_global(place, address, bytes, alignment, writes);
  }
}

// Kernels are compiled for ThreadSanitizer, but call these in place of its library.
#define HOOKS(bytes)                                                                                      \
  extern "C" void __tsan_read##bytes(void* address) { access(CALLER, address, bytes, bytes, false); }     \
  extern "C" void __tsan_write##bytes(void* address) { access(CALLER, address, bytes, bytes, true); }     \
  extern "C" void __tsan_unaligned_read##bytes(void* address) { access(CALLER, address, bytes, 1, false); } \
  extern "C" void __tsan_unaligned_write##bytes(void* address) { access(CALLER, address, bytes, 1, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
extern "C" void __tsan_init() {}
