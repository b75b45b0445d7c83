"""The base of every expression. Nodes are interned (hash-consed), so equal expressions are one object."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Self, cast
from weakref import WeakValueDictionary

from tilewright.fork import new_lock

_NOTHING: frozenset[Expr] = frozenset()
_lock = new_lock()
_interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


class Expr:
    """An immutable scalar expression. `free` holds the variables and holes that it depends on."""

    dtype: str
    args: tuple[Expr, ...] = ()
    height: int = 0  # of the expression as a tree
    free: frozenset[Expr] = _NOTHING

    @classmethod
    def intern(cls, dtype: str, args: tuple[Expr, ...], **fields: Hashable) -> Self:
        key = (id(cls), dtype, args, *fields.values())
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            free = args[0].free if len(args) == 1 else _NOTHING.union(*(a.free for a in args))
            height = 1 + max([a.height for a in args], default=0)
            node.__dict__.update(fields, dtype=dtype, args=args, free=free, height=height)
            with _lock:  # another thread may be making the same node
                node = _interned.setdefault(key, node)
        return cast(Self, node)

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        """The same operation on other arguments, simplified. A node with fields must override this."""
        return self.intern(self.dtype, args) if args else self

    def __repr__(self) -> str:
        from tilewright.ir.printer import format_expr

        return format_expr(self)


def substitute(expr: Expr, values: Mapping[Expr, Expr], memo: dict[Expr, Expr] | None = None) -> Expr:
    """Replace variables and holes. One `memo` can serve several calls with the same values."""
    if expr.free.isdisjoint(values):
        return expr
    if expr in values:
        return values[expr]
    if memo is None:
        memo = {}
    if expr not in memo:
        memo[expr] = expr.rebuild(tuple(substitute(a, values, memo) for a in expr.args))
    return memo[expr]


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node, arguments first, and to a shared node once."""
    memo: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in memo:
            args = tuple(visit(a) for a in expr.args)
            memo[expr] = rule(expr if args == expr.args else expr.rebuild(args))
        return memo[expr]

    return visit


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every distinct node, each before its arguments are first seen, from left to right."""
    seen: set[Expr] = set()
    stack = list(roots)[::-1]
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            stack.extend(expr.args[::-1])
