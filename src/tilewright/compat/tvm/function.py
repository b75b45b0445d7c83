"""What TVM builds from: a function of tensors with its schedule, and a module of such functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from tilewright import InputError, Schedule, UnsupportedError
from tilewright.compat.tvm import native
from tilewright.compat.tvm.draft import Draft, replay, shared_stages
from tilewright.compat.tvm.expression import Var
from tilewright.compat.tvm.gaps import absent, lacking
from tilewright.compat.tvm.native import Chooser, Device, automatic, lower, warn
from tilewright.compat.tvm.target import chosen
from tilewright.compat.tvm.tensor import Tensor

Parameter: TypeAlias = Tensor | Var

# The last two describe every native kernel, so setting them asks for nothing new.
_ATTRIBUTES = ("global_symbol", "target", "tir.noalias", "tir.is_scheduled")


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """Scheduled by a script's `draft`, by a `tuned` native schedule, or else automatically."""

    params: tuple[Parameter, ...]
    draft: Draft | None = None
    tuned: Schedule | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for position, parameter in enumerate(self.params):
            if not isinstance(parameter, Tensor | Var):
                raise InputError(
                    f"argument {position} is a {type(parameter).__name__}, not a tensor or te.var()."
                )

    @property
    def tensors(self) -> list[native.Tensor]:
        """The arguments but for sizes, which the shapes of the others give."""
        found = [p.native if isinstance(p, Tensor) else p.scalar for p in self.params]
        return [tensor for tensor in found if tensor]

    def by_hand(self) -> Schedule | None:
        """None if nothing was asked for, which leaves the schedule to the native build."""
        return replay(self.draft, self.tensors) if self.draft and not self.draft.is_blank else self.tuned

    def schedule(self, target: Device) -> Schedule:
        if not (s := self.by_hand()):
            automatic(s := Schedule(self.tensors), target, Chooser())
        return s

    def with_attr(self, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None) -> PrimFunc:
        attrs = {attr_key_or_dict: attr_value} if isinstance(attr_key_or_dict, str) else attr_key_or_dict
        for key in attrs:
            if key not in _ATTRIBUTES:
                warn(f"the attribute {key!r} has no effect. Those that do are global_symbol and target.")
        return replace(self, attrs={**self.attrs, **attrs})

    with_attrs = with_attr

    def script(self) -> str:
        """The loops that a build would compile, in Tilewright's notation."""
        device = chosen(self.attrs.get("target")).native
        plan = self.schedule(device).plan
        return str(lower(plan, shared_stages(plan), device.kind == "cpu" and device.is_slow_on_subnormals))

    __str__ = script

    def show(self) -> None:
        print(self)


class IRModule:
    """Of kernels, or of the one `Network` that is a model."""

    def __init__(self, functions: Mapping[str, Any] | None = None) -> None:
        self.functions = dict(functions or {})

    @staticmethod
    def from_expr(expr: Any) -> IRModule:
        return IRModule({getattr(expr, "attrs", {}).get("global_symbol", "main"): expr})

    def get_global_vars(self) -> list[str]:
        return list(self.functions)

    def __getitem__(self, name: str) -> Any:
        if name not in self.functions:
            raise InputError(f"the module has no function {name!r}. It has: {', '.join(self.functions)}.")
        return self.functions[name]

    def __setitem__(self, name: str, function: Any) -> None:
        self.functions[name] = function

    def __getattr__(self, name: str) -> Any:
        absent("IRModule", name, "Take a function by its name, or print the module.")

    def script(self, show_meta_data: bool = False) -> str:
        return "\n\n".join(f"# {name}\n{function}" for name, function in self.functions.items())

    __str__ = astext = script

    def show(self) -> None:
        print(self)


def as_module(mod: PrimFunc | IRModule) -> IRModule:
    if not isinstance(mod, PrimFunc | IRModule):
        raise InputError(f"expected a PrimFunc or an IRModule, not a {type(mod).__name__}.")
    if isinstance(mod, IRModule) and not all(isinstance(x, PrimFunc) for x in mod.functions.values()):
        raise UnsupportedError("a model's kernels cannot be scheduled by hand. Build it, or tune its tasks.")
    return mod if isinstance(mod, IRModule) else IRModule({"main": mod})


def create_prim_func(ops: Iterable[Parameter], index_dtype_override: str | None = None) -> PrimFunc:
    """Indices are 64 bits wide in the generated code, whatever the override says."""
    function = PrimFunc(tuple(ops))
    Schedule(function.tensors)  # a missing input is reported here, not at the build
    return function


__getattr__ = lacking(__name__)
