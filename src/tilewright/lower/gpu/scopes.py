"""Decide where each stage of a plan is kept on a GPU, and refuse what threads could not agree on."""

from dataclasses import replace

from tilewright.ir.loops import Scope
from tilewright.schedule import Plan
from tilewright.schedule.nest import Nest
from tilewright.schedule.refusal import refuse


def with_scopes(plan: Plan) -> Plan:
    """Stages at the root are global, and the others either shared or local. A warp's is shared."""
    for name, nest in reversed(list(plan.nests.items())):  # a stage's scope follows from its readers'
        stored = replace(plan.stored(name), scope=_scope(plan, name))
        if stored.scope != "shared" and (stored.copies > 1 or stored.swizzle):
            refuse(f"{name!r} has copies or a swizzle, which only a placed, shared stage can. Use set_scope.")
        plan = replace(plan, storage={**plan.storage, nest.stage.outputs[0]: stored})
    for name in plan.nests:
        _check_bindings(plan, name)
        if plan.stored(name).copies > 1:
            _check_fills_ahead(plan, name)
    return plan


def _scope(plan: Plan, name: str) -> Scope:
    nest, asked = plan.nests[name], plan.stored(name).scope
    if nest.place is None:
        if asked in ("shared", "warp"):
            refuse(f"{name!r} is shared, so it must be computed under a loop of its reader. Use compute_at.")
        return "global"
    spread = nest.matrix_instruction or any(
        x.kind == "thread" and not nest.reduces(x.name) for x in nest.loops
    )
    above = {name, *_hosts(plan, name)}
    helps = [
        team
        for reader in plan.consumers(name)
        for team in (reader, *_hosts(plan, reader))
        if team not in above and plan.stored(team).scope == "shared"
    ]
    if asked == "local" and (spread or helps):
        why = "its loops are spread over threads" if spread else f"the shared stage {helps[0]!r} needs it"
        refuse(f"{name!r} is local to a thread, but {why}. Use set_scope({name!r}, 'shared').")
    return "shared" if spread or helps or asked in ("shared", "warp") else "local"


def _hosts(plan: Plan, name: str) -> list[str]:
    """The stages that one runs under, from the innermost out."""
    return list(dict.fromkeys(host for host, _ in plan.enclosing(name)))


def _axes(nest: Nest, last: str | None = None) -> list[str]:
    """The GPU axes that a stage's loops take, down to the loop `last`."""
    loops = nest.loops[: nest.order.index(last) + 1] if last else nest.loops
    return [loop.tag for loop in loops if loop.kind == "thread"] + ["thread.x"] * bool(
        nest.matrix_instruction
    )


def _check_bindings(plan: Plan, name: str) -> None:
    nest = plan.nests[name]
    if parallel := [loop.name for loop in nest.loops if loop.kind == "parallel"]:
        refuse(f"{parallel[0]} of {name!r} is parallel, which is for a CPU's cores. Use bind.")
    axes, stage = _axes(nest), name
    if nest.place and any(axis.startswith("block.") for axis in axes):
        refuse(f"{name!r} is computed within one block, so its loops cannot be bound to blocks.")
    while plan.stored(stage).scope == "local" and (place := plan.nests[stage].place):
        stage = place[0]
        axes += _axes(plan.nests[stage], place[1])
    if twice := [axis for axis in axes if axes.count(axis) > 1]:
        refuse(f"{name!r} needs {twice[0]}, which a loop around it already has. Bind one to another axis.")


def _check_fills_ahead(plan: Plan, name: str) -> None:
    for other, nest in plan.nests.items():
        if nest.place and name in (*plan.consumers(other), *_hosts(plan, other)):
            refuse(f"{name!r} is filled ahead of its step, so it cannot read {other!r}. Inline {other!r}.")
