"""The base of every expression. Nodes are interned (hash-consed), so equal expressions are one object."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self, cast

from tilewright.fork import new_lock


class _Entry(weakref.ref[Any]):
    """As in a WeakValueDictionary, whose methods took a tenth of a compile's time."""

    __slots__ = ("key",)
    key: Hashable


_NOTHING: frozenset[Expr] = frozenset()
_lock = new_lock()
_interned: dict[Hashable, _Entry] = {}
_dead: list[_Entry] = []


class Expr:
    """An immutable scalar expression. `free` holds the variables and holes that it depends on."""

    dtype: str
    args: tuple[Expr, ...] = ()
    height: int = 0  # of the expression as a tree
    free: frozenset[Expr] = _NOTHING

    @classmethod
    def intern(cls, dtype: str, args: tuple[Expr, ...], **fields: Hashable) -> Self:
        key = (id(cls), dtype, args, *fields.values())
        known = _interned.get(key)
        node: Self | None = known() if known else None
        if node is None:
            node, free, height = object.__new__(cls), _NOTHING, 0
            for arg in args:
                if not arg.free <= free:
                    free = free | arg.free if free else arg.free
                height = max(arg.height, height)
            vars(node).update(fields, dtype=dtype, args=args, free=free, height=height + 1)
            entry = _Entry(node, _dead.append)
            entry.key = key
            with _lock:
                while _dead:
                    if _interned.get((gone := _dead.pop()).key) is gone:
                        del _interned[gone.key]
                known = _interned.get(key)
                if known and (twin := known()) is not None:  # another thread has made the same node
                    return cast(Self, twin)
                _interned[key] = entry
        return node

    def rebuild(self, args: tuple[Expr, ...]) -> Expr:
        """The same operation on other arguments, simplified. A node with fields must override this."""
        return self.intern(self.dtype, args) if args else self

    def __reduce__(self) -> tuple[Any, ...]:
        """`intern` stored the fields first. A node that is not interned must override this."""
        fields = dict(itertools.takewhile(lambda item: item[0] != "dtype", vars(self).items()))
        return partial(self.intern, **fields), (self.dtype, self.args)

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
        memo[expr] = expr.rebuild(tuple([substitute(a, values, memo) for a in expr.args]))
    return memo[expr]


def rewriter(rule: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to every node, arguments first, and to a shared node once."""
    memo: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        if expr not in memo:
            args = tuple(map(visit, expr.args))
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
