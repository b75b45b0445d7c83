"""Random kernels at prime sizes, and random legal schedules for them."""

import contextlib
import copy
import math

from tilewright import te
from tilewright.errors import ScheduleError
from tilewright.ir.layout import Layout
from tilewright.ir.stage import Kernel
from tilewright.lower import lower_for_gpu
from tilewright.schedule import Schedule
from tilewright.target import parse_target
from tilewright.target.instructions import INSTRUCTIONS, usable_instructions

SIZES = (1, 2, 3, 5, 7, 11, 13, 17)
TAILS = ("guard", "mask", "peel", "shift", "pad")
HOST_INSTRUCTIONS = [name for name, x in usable_instructions(parse_target()).items() if not x.widened_by]


class KernelMaker:
    """Chains a few stages of different kinds. `kinds` says which were used."""

    def __init__(self, random):
        self.random, self.inputs, self.sizes, self.kinds = random, [], {}, set()
        self.dtype = random.choice(["float32", "float32", "int32", "float64"])

    def make(self):
        random = self.random
        tensors = [self.input([self.extent() for _ in range(random.randint(1, 3))])]
        makers = [self.pointwise, self.halo, self.window, self.contract, self.centre, self.argmax]
        makers += [self.shuffle, self.gather, self.join, self.dot]
        for number in range(random.randint(1, 4)):
            maker = random.choice(makers)
            self.kinds.add(maker.__name__)
            tensors.append(maker(tensors[-1], f"t{number}"))
        outputs = [t for t in tensors[1:-1] if random.random() < 0.15] + [tensors[-1]]
        constants = frozenset(t for t in self.inputs if random.random() < 0.4)
        laid_out = [t for t in (*self.inputs, *outputs) if random.random() < 0.4]
        layouts = {t: random_layout(random, t.rank, border=True) for t in laid_out}
        return Kernel(tuple(self.inputs), tuple(outputs), layouts, constants)

    def extent(self):
        if self.random.random() < 0.15:
            self.kinds.add("symbolic")
            symbol = te.symbol(f"n{len(self.sizes)}")
            self.sizes[symbol] = self.random.choice(SIZES)
            return symbol
        return self.random.choice(SIZES)

    def input(self, shape, dtype=None):
        self.inputs.append(te.placeholder(shape, dtype or self.dtype, f"in{len(self.inputs)}"))
        return self.inputs[-1]

    def pointwise(self, x, name):
        y = self.input(x.shape[self.random.randrange(x.rank) :])

        def element(*at):
            a, b = x[at], y[at[x.rank - y.rank :]]
            return self.random.choice([a + b, a * b - 1, te.maximum(a, b), te.select(a < 1, abs(b), b - a)])

        return te.compute(x.shape, element, name)

    def halo(self, x, name):
        axis, fill = self.random.randrange(x.rank), self.random.choice([0, 2])
        return te.compute(
            x.shape,
            lambda *at: (
                x.padded(moved(at, axis, at[axis] - 1), fill) - x.padded(moved(at, axis, at[axis] + 2), 0)
            ),
            name,
        )

    def window(self, x, name):
        axis, stride = self.random.randrange(x.rank), self.random.randint(1, 2)
        tap, reducer = te.reduce_axis(3, "tap"), self.random.choice([te.sum, te.max])
        shape = moved(x.shape, axis, (x.shape[axis] + stride - 1) // stride)
        return te.compute(
            shape,
            lambda *at: reducer(x.padded(moved(at, axis, at[axis] * stride + tap - 1), 0), over=tap),
            name,
        )

    def contract(self, x, name):
        w = self.input([x.shape[-1], 2, self.extent()])
        k, r = te.reduce_axis(x.shape[-1], "k"), te.reduce_axis(2, "r")
        return te.compute(
            (*x.shape[:-1], w.shape[-1]),
            lambda *at: te.sum(x[(*at[:-1], k)] * w[k, r, at[-1]], over=[k, r]) + 1,
            name,
        )

    def dot(self, x, name):
        """Narrow integers summed in 32 bits, as one of this CPU's instructions does."""
        a_type, b_type, _ = INSTRUCTIONS[self.random.choice(HOST_INSTRUCTIONS)].types
        k = te.reduce_axis(depth := self.extent(), "k")
        a, b = self.input([x.shape[0], depth], a_type), self.input([depth, x.shape[-1]], b_type)
        sums = te.compute(
            (x.shape[0], x.shape[-1]),
            lambda i, j: te.sum(a[i, k].astype("int32") * b[k, j].astype("int32"), over=k),
            f"{name}_dot",
        )
        return te.compute(x.shape, lambda *at: x[at] + (sums[at[0], at[-1]] % 17).astype(x.dtype), name)

    def centre(self, x, name):
        k = te.reduce_axis(x.shape[-1], "k")
        least = te.compute(x.shape[:-1], lambda *at: te.min(x[(*at, k)], over=k), f"{name}_min")
        return te.compute(x.shape, lambda *at: x[at] - least[at[:-1]], name)

    def argmax(self, x, name):
        """A tuple reducer, on an input of its own so that rounding cannot change the winner."""
        keys = self.input([x.shape[0], self.extent()], "int32")
        k = te.reduce_axis(keys.shape[1], "k")

        def merge(a, b):
            first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
            return te.select(first, a[0], b[0]), te.select(first, a[1], b[1])

        best, where = te.compute_many(
            x.shape[:1], lambda i: te.reduce(merge, [-(2**31), 2**40], [keys[i, k], k], over=k), f"{name}_arg"
        )
        return te.compute(
            x.shape, lambda *at: x[at] + where[at[0]].astype(x.dtype) - best[at[0]].astype(x.dtype), name
        )

    def shuffle(self, x, name):
        """Reverse the order of the axes, flip one, and merge two where there are two."""
        if x.rank == 1:
            return te.compute(x.shape, lambda i: x[x.shape[0] - 1 - i], name)
        rows, columns, *rest = x.shape
        return te.compute(
            (*rest, rows * columns), lambda *at: x[(rows - 1 - at[-1] % rows, at[-1] // rows, *at[:-1])], name
        )

    def gather(self, x, name):
        picks = self.input([self.extent()], "int64")
        return te.compute((*picks.shape, *x.shape[1:]), lambda i, *at: x[(picks[i], *at)], name)

    def join(self, x, name):
        y, n = self.input((*x.shape[:-1], self.extent())), x.shape[-1]
        return te.compute(
            (*x.shape[:-1], n + y.shape[-1]),
            lambda *at: te.select(at[-1] < n, x.padded(at, 0), y.padded((*at[:-1], at[-1] - n), 0)),
            name,
        )


def moved(point, axis, value):
    return (*point[:axis], value, *point[axis + 1 :])


def random_layout(random, rank, border):
    blocked = [axis for axis in range(rank) if random.random() < 0.3]
    digits = [(axis, 1) for axis in range(rank)] + [(axis, random.choice([2, 4, 8])) for axis in blocked]
    random.shuffle(digits)
    widths = tuple(
        (0, 0) if a in blocked else (random.randint(0, 2), random.randint(0, 2)) for a in range(rank)
    )
    return Layout(
        tuple(digits),
        border=widths if border and random.random() < 0.5 else (),
        fill=random.choice([0.0, 2.0]),
        skew=(random.randrange(len(digits)), 3) if digits and random.random() < 0.3 else None,
    )


def _tensorize(s, stage, random):
    nest = s.plan.nests[stage]
    names = [name for name in HOST_INSTRUCTIONS if INSTRUCTIONS[name].operands(nest.stage)]
    name = random.choice(names or HOST_INSTRUCTIONS)
    reduced = [loop for loop in nest.order if nest.reduces(loop)]
    spatial = [loop for loop in nest.order if loop not in reduced]
    step = s.split(stage, random.choice(reduced), INSTRUCTIONS[name].k, random.choice(TAILS[:3]))[1]
    lane = s.split(stage, random.choice(spatial), INSTRUCTIONS[name].n, random.choice(TAILS))[1]
    s.reorder(stage, *(loop for loop in s.loops(stage) if loop not in (step, lane)), step, lane)
    s.vectorize(stage, lane)
    s.tensorize(stage, step, name)


def _bound(s, random, gpu):
    """Bindings and storage, each kept if the device can still run the schedule."""

    def attempt(chance, primitive, *args):
        nonlocal s
        if random.random() < chance:
            with contextlib.suppress(ScheduleError):
                getattr(twin := copy.copy(s), primitive)(*args)
                lower_for_gpu(twin.plan, gpu)
                s = twin

    for stage in reversed([name for name in s.plan.nests if s.loops(name)]):
        placed = s.plan.nests[stage].place is not None
        attempt(0.7 * placed, "set_scope", stage, "shared")
        axes = ["thread.x", random.choice(["thread.y", "thread.z"]), "vthread"]
        axes += [] if placed else ["block.x", random.choice(["block.y", "block.z"])]
        for axis, loop in zip(random.sample(axes, len(axes)), s.loops(stage)):
            attempt(0.7, "bind", stage, loop, axis)
        if s.plan.nests[stage].reduces(last := s.loops(stage)[-1]):
            attempt(0.5, "split", stage, last, random.choice([4, 32]))
        attempt(0.6, "bind", stage, s.loops(stage)[-1], random.choice(["thread.x", "thread.y"]))
        attempt(0.6 * placed, "double_buffer", stage, random.randint(2, 4))
        attempt(0.1 * placed, "swizzle", stage, random.choice([32, 64, 128]))
        attempt(0.1, "auto_unroll", stage, 16)
    return s


def random_schedule(kernel, random, gpu=None):
    """Tries primitives in the order that people use them, and keeps those that are accepted."""
    s = Schedule(kernel)

    def attempt(chance, primitive, *args, **keywords):
        if random.random() < chance:
            with contextlib.suppress(ScheduleError):
                primitive(*args, **keywords)

    def loops(stage):
        return s.loops(stage)

    def reads(stage):
        return [s.plan.names[tensor] for tensor in s.plan.nests[stage].stage.reads] or [stage]

    for stage in list(s.plan.nests):
        attempt(0.3, s.compute_inline, stage)
    for stage in list(s.plan.nests):
        chance = 0.6 if gpu else 0.15
        attempt(chance, s.cache_read, stage, random.choice(reads(stage)), random.choice(["global", "local"]))
    for name, tensor in s.plan.tensors.items():
        attempt(0.25, s.set_layout, name, random_layout(random, tensor.rank, tensor in kernel.constants))
    for stage in list(s.plan.nests):
        if not loops(stage):
            continue
        for _ in range(random.randint(0, 3)):
            attempt(
                0.9, s.split, stage, random.choice(loops(stage)), random.randint(2, 8), random.choice(TAILS)
            )
            attempt(0.4, s.reorder, stage, *random.sample(loops(stage), random.randint(1, len(loops(stage)))))
            start = random.randrange(len(loops(stage)))
            attempt(0.25, s.fuse, stage, *loops(stage)[start : start + random.randint(2, 3)])
        attempt(0.15, s.tile, stage, *random.choices(loops(stage), k=2), 2, 3, random.choice(TAILS))
        if stage.endswith("_dot") and not gpu:
            attempt(0.9, _tensorize, s, stage, random)
        attempt(0.3, s.rfactor, stage, random.choice(loops(stage)), random.randint(0, 1))
        attempt(0.15, s.cache_write, stage, random.choice(["global", "local"]))
        for consumer in s.plan.consumers(stage) if loops(stage) else []:
            attempt(0.4, s.reverse_compute_at, consumer, stage, random.choice(loops(stage)))
    for stage in [name for name in s.plan.nests if loops(name)]:
        extents = s.plan.nests[stage].extents()
        attempt(0.6 * (extents[loops(stage)[-1]].range[1] <= 256), s.vectorize, stage, loops(stage)[-1])
        small = [loop for loop in loops(stage)[-3:] if extents[loop].range[1] <= 5]
        for loop in small if math.prod(extents[x].range[1] for x in small) <= 30 else []:
            attempt(0.5, s.unroll, stage, loop)
    for stage in reversed(list(s.plan.nests)):
        places = [(host, loop) for host in s.plan.nests for loop in loops(host)]
        for place in random.sample(places, min(len(places), 6)):
            attempt(0.8 * (s.plan.nests[stage].place is None), s.compute_at, stage, *place)
    if gpu:
        try:
            lower_for_gpu(s.plan, gpu)
        except ScheduleError:  # most often, a thread's own buffer has a symbolic size
            return random_schedule(kernel, random, gpu)
        return _bound(s, random, gpu)
    for stage in [name for name in s.plan.nests if loops(name)]:
        attempt(0.05, s.compute_root, stage)
        attempt(0.4, s.parallel, stage, random.choice(loops(stage)))
        attempt(
            0.3, s.prefetch, stage, random.choice(reads(stage)), random.choice(loops(stage)), loops(stage)[0]
        )
    return s
