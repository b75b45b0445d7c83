// NVIDIA's matrix and asynchronous instructions, after the PTX ISA. Asynchronous ones take effect at the
// wait that covers them, which is the latest that the ISA allows.
#include <stdlib.h>

// Operations that were issued and not yet waited for, oldest first.
template <class Operation> struct Pending {
  Operation* operations;
  uint count, room, commits;

  Operation& add() {
    if (count == room) operations = (Operation*)realloc(operations, (room = 2 * room + 8) * sizeof(Operation));
    operations[count].group = commits;
    return operations[count++];
  }
  template <class Finish> void wait(uint groups_left, Finish finish) {
    uint done = 0;
    while (done < count && operations[done].group + groups_left < commits) finish(operations[done++]);
    if (done) memmove(operations, operations + done, (count -= done) * sizeof(Operation));
  }
};

struct Copy {
  uint group, offset, bytes;
  char data[16];
};

struct Operand {
  unsigned long descriptor;
  bool transposed;
};

struct Product {
  uint group;
  int columns, sign;
  bool adds, brain;
  Operand a, b;
  float* sums[WARPGROUP][128];
};

static Pending<Copy> copies[MAX_THREADS];
static Pending<Product> products[MAX_THREADS / WARPGROUP];
static bool registers_fenced[MAX_THREADS / WARPGROUP];
static uint proxy_fenced_at[MAX_THREADS];

static void reset_pending() {
  for (uint t = 0; t < thread_count; ++t) {
    copies[t].count = products[t / WARPGROUP].count = 0;
    registers_fenced[t / WARPGROUP] = false;
  }
}

static float widen(uint bits, bool brain) {
  return brain ? __builtin_bit_cast(float, bits << 16) : (float)__builtin_bit_cast(_Float16, (ushort)bits);
}
static long pool_offset(uint address) { return (long)address - SHARED_BASE; }

uint ptx_shared_address(const void* pointer) { return (const char*)pointer - pool + SHARED_BASE; }

// Lanes 8m to 8m + 7 each point at a row of matrix m. Four lanes receive a row, two elements each.
uint4 ptx_ldmatrix(uint address, int count, bool transposed) {
  const void* place = CALLER;
  struct { long row; uint4 result; } mine = {pool_offset(address)};
  check_shared(place, mine.row, 16, 16);  // sm_75 wants that even of lanes whose address goes unused
  meet_warp(32, "an ldmatrix", place, mine, [&](auto lane) {
    for (int m = 0; m < count; ++m) {
      ushort matrix[8][8];
      for (int row = 0; row < 8; ++row) {
        read_shared(place, lane(8 * m + row).row, 16, SEVERAL);
        memcpy(matrix[row], pool + lane(8 * m + row).row, 16);
      }
      auto at = [&](int row, int column) -> uint { return transposed ? matrix[column][row] : matrix[row][column]; };
      for (int l = 0; l < 32; ++l) lane(l).result[m] = at(l / 4, l % 4 * 2) | at(l / 4, l % 4 * 2 + 1) << 16;
    }
  });
  return mine.result;
}

// A lane holds two neighbours from each 8 x 8 block. The blocks of A and of the sums go down, then across.
float4 ptx_mma(int depth, bool brain, uint4 a, uint4 b, float4 c) {
  struct { uint4 a, b; float4 sums; } mine = {a, b, c};
  meet_warp(32, "an mma", CALLER, mine, [&](auto lane) {
    float left[16][16], right[16][8], product[16][8] = {};
    for (int l = 0; l < 32; ++l)
      for (int half = 0; half < 2; ++half) {
        int across = l / 4, k = l % 4 * 2 + half;
        for (int r = 0; r < depth / 4; ++r) left[across + r % 2 * 8][k + r / 2 * 8] = widen(lane(l).a[r] >> 16 * half, brain);
        for (int r = 0; r < depth / 8; ++r) right[k + r * 8][across] = widen(lane(l).b[r] >> 16 * half, brain);
      }
    for (int m = 0; m < 16; ++m)
      for (int k = 0; k < depth; ++k)
        for (int n = 0; n < 8; ++n) product[m][n] += left[m][k] * right[k][n];
    for (int l = 0; l < 32; ++l)
      for (int r = 0; r < 4; ++r) lane(l).sums[r] += product[l / 4 + r / 2 * 8][l % 4 * 2 + r % 2];
  });
  return mine.sums;
}

// The same with four neighbours from each block of 8 x 16, so a sum takes a word from each of four lanes.
int4 ptx_mma_bytes(int rows, int depth, bool a_signed, bool b_signed, uint4 a, uint4 b, int4 c) {
  struct { uint4 a, b; int4 sums; } mine = {a, b, c};
  meet_warp(32, "an mma", CALLER, mine, [&](auto lane) {
    for (int l = 0; l < 32; ++l)
      for (int r = 0; r < rows / 4; ++r)
        for (int k = 0; k < depth / 4; ++k) {
          uint left = lane(l / 4 * 4 + k % 4).a[r / 2 + k / 4 * rows / 8];
          uint right = lane((l % 4 * 2 + r % 2) * 4 + k % 4).b[k / 4];
          lane(l).sums[r] = shim_dot(a_signed, left, b_signed, right, lane(l).sums[r]);
        }
  });
  return mine.sums;
}

void ptx_copy(uint address, const void* source, uint bytes, uint source_bytes) {
  long offset = pool_offset(address);
  if (source_bytes > bytes) fail(CALLER, "reads %u bytes for a cp.async of %u", source_bytes, bytes);
  if ((long)source % bytes) fail(CALLER, "is misaligned: the source of a cp.async of %u bytes", bytes);
  if (source_bytes) access_global(CALLER, source, source_bytes, bytes, false);
  check_shared(CALLER, offset, bytes, bytes);
  check_unread(CALLER, offset, bytes);
  Copy& copy = copies[me].add();
  copy = {copy.group, (uint)offset, bytes};
  if (source_bytes) memcpy(copy.data, source, source_bytes);
  for (uint i = 0; i < bytes; ++i) ++incoming[offset + i];
}

void ptx_copy_commit() { ++copies[me].commits; }

void ptx_copy_wait(uint groups) {
  const void* place = CALLER;
  copies[me].wait(groups, [&](const Copy& copy) {
    write_shared(place, copy.offset, copy.bytes);
    memcpy(pool + copy.offset, copy.data, copy.bytes);
    for (uint i = 0; i < copy.bytes; ++i) --incoming[copy.offset + i];
  });
}

void ptx_proxy_fence() { proxy_fenced_at[me] = ++proxy_fences; }

// Where element (row, k) of an operand is, by the ISA's canonical layouts. A row is one of M, or of N.
static long locate(Operand operand, uint row, uint k) {
  auto field = [&](int bit) -> uint { return (operand.descriptor >> bit & 0x3fff) << 4; };
  constexpr uint SPANS[] = {16, 128, 64, 32};
  uint leading = field(16), stride = field(32), span = SPANS[operand.descriptor >> 62], address = field(0);
  if (!operand.transposed)
    address += row % 8 * span + row / 8 * stride + k % 8 * 2 + k / 8 * (span == 16 ? leading : 16);
  else if (span == 16)
    address += row % 8 * 2 + row / 8 * stride + k % 8 * span + k / 8 * leading;
  else
    address += row * 2 % span + row * 2 / span * leading + k % 8 * span + k / 8 * stride;
  return pool_offset(address ^ (address >> 3 & (span - 16)));
}

// Calls `visit` with each 16 bytes of both operands.
template <class Visit> static void each_line(const Product& product, Visit visit) {
  auto lines = [&](Operand operand, int rows) {
    for (int row = 0; row < rows; row += operand.transposed ? 8 : 1)
      for (int k = 0; k < 16; k += operand.transposed ? 1 : 8) visit(locate(operand, row, k));
  };
  lines(product.a, 64);
  lines(product.b, product.columns);
}

void ptx_wgmma_fence() {
  meet_warpgroup("a wgmma.fence", CALLER, nullptr, [] { registers_fenced[me / WARPGROUP] = true; });
}

void ptx_wgmma(int columns, bool brain, float* const* sums, unsigned long a, unsigned long b, bool adds, int sign,
               bool a_transposed, bool b_transposed) {
  const void* place = CALLER;
  struct Brought { float* const* sums; unsigned long a, b; } mine = {sums, a, b};
  if ((a | b) & ~0xc0003fff3fff3ffful) fail(place, "sets a descriptor's base offset or reserved bits");
  meet_warpgroup("a wgmma", place, &mine, [&] {
    if (!registers_fenced[me / WARPGROUP]) fail(place, "issues a wgmma with no wgmma.fence before it");
    Product& product = products[me / WARPGROUP].add();
    product.columns = columns, product.sign = sign, product.adds = adds, product.brain = brain;
    product.a = {a, a_transposed}, product.b = {b, b_transposed};
    for (uint t = 0; t < WARPGROUP; ++t) {
      const Brought& theirs = *(Brought*)threads[me - me % WARPGROUP + t].brought;
      if (theirs.a != a || theirs.b != b) fail(place, "diverges: its warpgroup's descriptors differ");
      memcpy(product.sums[t], theirs.sums, columns / 2 * sizeof(float*));
    }
    each_line(product, [&](long offset) {
      check_shared(place, offset, 16, 16);
      read_shared(place, offset, 16, SEVERAL);
      for (long i = offset; i < offset + 16; ++i) {
        ++pinned[i];
        if (author[i] && proxy_fenced_at[author[i] - 1] <= written_at[i] && proxy_fenced_at[me] <= written_at[i])
          fail(place, "gives a wgmma shared byte %ld with no fence.proxy.async since it was written", i);
      }
    });
  });
}

void ptx_wgmma_commit() {
  meet_warpgroup("a wgmma.commit_group", CALLER, nullptr, [] { ++products[me / WARPGROUP].commits; });
}

// Each warp has 16 rows of the sums, held as a row of mma's 16 x 8 tiles.
static void multiply(const Product& product) {
  static float right[16][256], result[64][256];
  auto element = [&](Operand operand, int row, int k) {
    return widen(*(ushort*)(pool + locate(operand, row, k)), product.brain);
  };
  for (int k = 0; k < 16; ++k)
    for (int n = 0; n < product.columns; ++n) right[k][n] = product.sign * element(product.b, n, k);
  for (int m = 0; m < 64; ++m) {
    memset(result[m], 0, product.columns * sizeof(float));
    for (int k = 0; k < 16; ++k) {
      float left = element(product.a, m, k);
      for (int n = 0; n < product.columns; ++n) result[m][n] += left * right[k][n];
    }
  }
  for (uint t = 0; t < WARPGROUP; ++t)
    for (int r = 0; r < product.columns / 2; ++r) {
      float& sum = *product.sums[t][r];
      sum = (product.adds ? sum : 0) + result[t / 32 * 16 + t % 32 / 4 + r / 2 % 2 * 8][r / 4 * 8 + t % 4 * 2 + r % 2];
    }
}

void ptx_wgmma_wait(uint groups) {
  const void* place = CALLER;
  meet_warpgroup("a wgmma.wait_group", place, nullptr, [&] {
    products[me / WARPGROUP].wait(groups, [&](const Product& product) {
      multiply(product);
      each_line(product, [&](long offset) {
        read_shared(place, offset, 16, SEVERAL);
        for (long i = offset; i < offset + 16; ++i) --pinned[i];
      });
    });
  });
}
