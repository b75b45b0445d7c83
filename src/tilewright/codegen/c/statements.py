"""The statements that every language of C's family has."""

from collections.abc import Iterator

from tilewright.codegen.c.values import Values, bare
from tilewright.ir.expr import TRUE
from tilewright.ir.index import index
from tilewright.ir.loops import (
    Access,
    Block,
    For,
    If,
    Let,
    Statement,
    Store,
    While,
    accesses,
    buffer_of,
    with_values,
)
from tilewright.ir.node import Expr


class Printer:
    """A back end prints its own statements in `_statement`, and passes on the rest."""

    def __init__(self, values: Values) -> None:
        self.values = values

    def block(self, block: Block) -> Iterator[str]:
        for statement in block:
            yield from self._statement(statement, len(block) == 1)

    def _statement(self, statement: Statement, alone: bool) -> Iterator[str]:
        """One that is `alone` in its block needs no braces to keep its names to itself."""
        values = self.values
        match statement:
            case For(var, body) if var.size == 1:
                yield from self._scoped(with_values(body, {var: index(0)}), alone)
            case For(var, body):
                extent = index(var.size)
                name, stop = values.name(var), self._text(extent)
                yield from self._with_definitions(*self._pragmas(statement))
                stop = stop if stop.isalnum() else f"({stop})"
                yield from self._braced(
                    f"for ({values.type(extent)} {name} = 0; {name} < {stop}; ++{name}) ", body
                )
            case If(condition, body, otherwise):
                test = self._text(condition)
                yield from self._with_definitions()
                yield from self._braced(f"if ({test}) ", body)
                yield from self._braced("else ", otherwise) if otherwise else ()
            case While(condition, body):
                test = self._text(condition)
                yield from self._braced(
                    "while (true) ", body, *self._with_definitions(f"if (!({test})) break;")
                )
            case Let(var, value):
                kind, text = values.type(var), self._text(value)
                yield from self._with_definitions(f"const {kind} {values.name(var)} = ({kind})({text});")
            case Store():
                yield from self._store(statement)

    def _pragmas(self, loop: For) -> list[str]:
        return []

    def _scoped(self, body: Block, alone: bool, *first: str) -> Iterator[str]:
        yield from (*first, *self.block(body)) if alone else self._braced("", body, *first)

    def _braced(self, head: str, body: Block, *first: str) -> Iterator[str]:
        yield from (f"{head}{{", *(f"  {line}" for line in (*first, *self.block(body))), "}")

    def _text(self, expr: Expr) -> str:
        self.values.begin([expr])
        return bare(self.values.text(expr))

    def _with_definitions(self, *lines: str) -> list[str]:
        found, self.values.lines = [*self.values.lines, *lines], []
        return found

    def _store(self, store: Store) -> list[str]:
        values = self.values
        targets = [target for target in store.targets if isinstance(target, Access)]
        values.begin([*store.values, *(arg for target in targets for arg in target.args)])
        results = [values.text(value) for value in store.values]
        read = {x.array for x in accesses((Store((), store.values),))}
        if len(targets) > 1 and any(t.array in read or buffer_of(t).scope == "global" for t in targets):
            results = [values.define(values.type(value), text) for value, text in zip(store.values, results)]
        lines = []
        for target, result in zip(targets, results):
            test = "" if target.predicate is TRUE else f"if ({bare(values.text(target.predicate))}) "
            lines.append(f"{test}{bare(values.element(target))} = {bare(result)};")
        return self._with_definitions(*lines)
