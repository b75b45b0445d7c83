"""Schedule a model or a kernel for a processor that only the user's C compiler will know."""

from dataclasses import replace

from tilewright.assemble.static import StaticProgram, link_kernel, link_statically
from tilewright.deploy.fixed_sizes import fixed_sizes
from tilewright.driver import Options, lower_source
from tilewright.errors import InputError, TargetError
from tilewright.frontend.reading import Source
from tilewright.ir.choose import Chooser
from tilewright.ir.stage import Tensor
from tilewright.schedule import Schedule
from tilewright.spaces import automatic
from tilewright.target import Cpu, parse_target
from tilewright.target.options import read_options

_MODEST = "x86-64"  # sixteen registers of 16 bytes, and small caches


def is_portable(target: object) -> bool:
    return isinstance(target, str) and target.lower().split()[:1] == ["c"]


def static_program(
    what: Source | Schedule | list[Tensor] | tuple[Tensor, ...], target: str, options: Options
) -> StaticProgram:
    if options.records is not None:
        raise InputError(
            "tuning records time our own machine code, which the target 'c' does not use. Leave them out."
        )
    cpu = _model_of_processor(target)
    if isinstance(what, list | tuple):
        automatic(what := Schedule(what), cpu, Chooser())
    if isinstance(what, Schedule):
        reason = "the target 'c' has only static memory"
        return link_kernel(what.plan, fixed_sizes(what.plan.kernel, options.input_shapes, reason))
    parts, steps = lower_source(what, cpu, options)
    return link_statically(parts.graph, steps)


def _model_of_processor(target: str) -> Cpu:
    """It has a real one's registers and caches, for the cost model, but no instruction beyond C's."""
    given = dict(read_options(f"llvm {target.strip()[1:]}").pairs)
    if others := [f"-{key}" for key in given if key != "mcpu"]:
        raise TargetError(f"the target 'c' takes only -mcpu=NAME, which sizes its tiles. Remove {others[0]}.")
    cpu = parse_target({"mcpu": given.get("mcpu", _MODEST)}, threads=1)
    assert isinstance(cpu, Cpu)
    return replace(cpu, features=())
