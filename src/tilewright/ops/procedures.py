"""How to write an operator as loops, where no formula for one element would be quick enough.

    def steps(p: Steps, out: Tensor, row: Term) -> None:
        with p.loop(n - 1) as i:
            p.set(out[row, i + 1], out[row, i] + out[row, i + 1])

    running_sums = updated(x.shape, lambda row, i: x[row, i], x.shape[:1], steps, n, "sums")

A term is read anew wherever it is used. `variable` keeps the value that one has now.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Concatenate

from tilewright import te
from tilewright.ir import loops
from tilewright.ir.expr import Load
from tilewright.ir.index import Size, Var, clamped, size
from tilewright.ir.stage import Procedure, Tensor
from tilewright.ir.term import Operand, Term, unify


class Steps:
    """Collects the statements of one task."""

    def __init__(self, tasks: Sequence[Var]) -> None:
        self._tasks = tasks
        self._open: list[tuple[list[loops.Statement], list[loops.Buffer]]] = [([], [])]
        self.scratch_tensors: list[Tensor] = []

    def scratch(self, shape: Sequence[Size], dtype: str, name: str) -> Callable[..., Term]:
        """An array of the task's own, as a function from indices to an element. Write it before reading."""
        tensor = Tensor(name, (*(task.size for task in self._tasks), *shape), dtype)
        self.scratch_tensors.append(tensor)
        return lambda *at: tensor[(*map(Term, self._tasks), *at)]

    def variable(self, value: Operand, name: str) -> Term:
        """A scalar that can be set, and that lives to the end of the present block."""
        buffer = loops.Buffer(name, (), unify(value)[0].dtype, (), 1, "local")
        self._open[-1][1].append(buffer)
        variable = Term(loops.access(buffer, ()))
        self.set(variable, value)
        return variable

    def set(self, target: Term, value: Operand) -> None:
        """`target` is a variable, or an element of the result or of scratch."""
        if isinstance(target.expr, Load | loops.Access):  # an empty tensor's element is only a number
            self._add(loops.Store((target.expr,), unify(target, value)[1:]))

    @contextmanager
    def loop(self, most: Size, count: Term | None = None) -> Iterator[Term]:
        """Counts from 0 for `most` steps, or for `count` of them if that is fewer."""
        extent = most
        if count is not None:
            extent = Var("count", most + 1)
            self._add(loops.Let(extent, clamped(count.expr, most + 1)))
        var = Var("step", extent)
        self._open.append(([], []))
        yield Term(var)
        self._add(loops.For(var, self.close()))

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        self._open.append(([], []))
        yield
        self._add(loops.If(condition.expr, self.close()))

    @contextmanager
    def as_long_as(self, condition: Term) -> Iterator[None]:
        self._open.append(([], []))
        yield
        self._add(loops.While(condition.expr, self.close()))

    def close(self) -> loops.Block:
        statements, variables = self._open.pop()
        return loops.allocating(reversed(variables), tuple(statements))

    def _add(self, statement: loops.Statement) -> None:
        self._open[-1][0].append(statement)


def updated(
    shape: Sequence[Size],
    start: Callable[..., Operand],
    tasks: Sequence[Size],
    steps: Callable[Concatenate[Steps, Tensor, ...], None],
    effort: Size,
    name: str,
) -> Tensor:
    """The tensor with the formula `start`, after `steps(p, result, *task)` for each point of `tasks`.

    `ir.stage.Procedure` gives the rules, and the meaning of `effort`.
    """
    result = te.compute(shape, start, name)
    assert result.stage
    variables = tuple(Var(f"task{d}", n) for d, n in enumerate(tasks))
    p = Steps(variables)
    steps(p, result, *map(Term, variables))
    procedure = Procedure(variables, tuple(p.scratch_tensors), p.close(), size(effort))
    result.stage = replace(result.stage, procedure=procedure)
    return result
