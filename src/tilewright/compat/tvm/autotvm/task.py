"""Templates, the tasks made from them, and the contexts that say which point a template takes."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self

from tilewright.backends import backend_of
from tilewright.compat.tvm.autotvm import space
from tilewright.compat.tvm.autotvm.space import ConfigSpace
from tilewright.compat.tvm.function import PrimFunc
from tilewright.compat.tvm.gaps import also_at, lacking
from tilewright.compat.tvm.target import Spelling, Target, chosen
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Tensor, placeholder
from tilewright.errors import InputError, ScheduleError, warn
from tilewright.ir.choose import Choices, Choose, Chooser
from tilewright.kernels.tasks import TemplateTask
from tilewright.schedule import Schedule as NativeSchedule
from tilewright.select.records import identity
from tilewright.tuning.cost_model import flops_of

_templates: dict[str, Callable[..., Any]] = {}  # scripts name a template to make a task of it
_config: ContextVar[ConfigSpace | None] = ContextVar("config", default=None)
_contexts: ContextVar[tuple[DispatchContext, ...]] = ContextVar("contexts", default=())


class Task:
    def __init__(self, name: str, args: Sequence[Any], target: Spelling | None) -> None:
        if name not in _templates:
            known = ", ".join(_templates) or "none"
            raise InputError(f"there is no template {name!r}. Those marked @autotvm.template are: {known}.")
        self.name, self.func, self.target = name, _templates[name], chosen(target)
        self.args = tuple(map(_plain, args))
        self.workload = (name, *self.args)
        self.native = TemplateTask(f"autotvm {name}{self.args}", self._make, self.target.native)

    @functools.cached_property
    def config_space(self) -> ConfigSpace:
        return self.config(self.native.candidates[0].choices)

    @property
    def flop(self) -> float:
        return self.config_space.flop or float(flops_of(self.native))

    def config(self, choices: Choices) -> ConfigSpace:
        config = ConfigSpace(Chooser(choices))
        self.run(config, self._arguments())
        return config

    def instantiate(self, config: ConfigSpace) -> Any:
        return self.run(ConfigSpace(Chooser(config.choices)), self._arguments())

    def run(self, config: ConfigSpace, args: Sequence[Any]) -> Any:
        token = _config.set(config)
        try:
            with self.target:
                return self.func(*args)
        finally:
            _config.reset(token)

    def schedule(self, result: Any) -> NativeSchedule:
        match result:
            case (Schedule() as s, [*args]):
                return PrimFunc(tuple(args), s.draft).schedule(self.target.native)
        raise InputError(f"the template {self.name!r} must return a schedule and a list of its arguments.")

    def _make(self, choose: Choose) -> NativeSchedule:
        return self.schedule(self.run(ConfigSpace(choose), self._arguments()))

    def _arguments(self) -> list[Any]:
        return [
            placeholder(*a[1:]) if isinstance(a, tuple) and a[:1] == ("TENSOR",) else a for a in self.args
        ]

    def __repr__(self) -> str:
        return f"Task(func_name={self.name}, args={self.args})"


class DispatchContext(ABC):
    @abstractmethod
    def choices(self, task: Task) -> Choices | None: ...

    def query(self, target: Spelling | None, workload: Sequence[Any]) -> ConfigSpace:
        task = Task(workload[0], workload[1:], target)
        if (choices := self.choices(task)) is None:
            _warn_untuned(task)
        config = task.config_space if choices is None else task.config(choices)
        config.is_fallback = choices is None
        return config

    def __enter__(self) -> Self:
        _contexts.set((*_contexts.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _contexts.set(_contexts.get()[:-1])


class ApplyConfig(DispatchContext):
    def __init__(self, config: ConfigSpace) -> None:
        self._config = config

    def choices(self, task: Task) -> Choices:
        return self._config.choices


def template(task_name: str, func: Callable[..., Any] | None = None) -> Any:
    """Called by a script, a template takes its best recorded point, or else a default."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            task = Task(task_name, args, None)
            for context in reversed(_contexts.get()):
                if (choices := context.choices(task)) is not None:
                    chooser = Chooser(choices)
                    result = task.run(ConfigSpace(chooser), args)
                    task.native.report_missed(chooser)
                    return result
            _warn_untuned(task)
            return _default(task, args)

        _templates[task_name] = function
        return call

    if not isinstance(task_name, str):
        raise InputError("a template needs a name, as in @autotvm.template('my/matmul').")
    return register(func) if func else register


def create(
    task_name: str, args: Sequence[Any], target: Spelling, target_host: Spelling | None = None
) -> Task:
    return Task(task_name, args, target)


def get_config() -> ConfigSpace:
    if (config := _config.get()) is None:
        raise InputError("get_config() works only inside a function marked @autotvm.template.")
    return config


def _default(task: Task, args: Sequence[Any]) -> Any:
    """Every knob's first option or, if that makes a schedule that is refused, a point that does not."""
    try:
        result = task.run(ConfigSpace(is_fallback=True), args)
        s = task.schedule(result)
        backend_of(task.target.native).lower(s.plan, task.target.native)
    except ScheduleError:
        return task.run(ConfigSpace(Chooser(task.native.candidates[0].choices)), args)
    return result


def _warn_untuned(task: Task) -> None:
    where = identity(task.target.native.device, task.target.native.threads)
    warn(
        f"no record is for {task.name}{task.args} on {where}, so its knobs "
        "take their defaults. Tune it, and call it under autotvm.apply_history_best."
    )


def _plain(value: Any) -> Any:
    """An argument as a task keeps it, with a repr that is the same on every run."""
    if isinstance(value, Tensor):
        return "TENSOR", _plain(value.shape), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, Target):
        return str(value)
    return value.item() if hasattr(value, "item") else value


also_at("autotvm.task.space", space)
__getattr__ = lacking(__name__, "Make a task of a template with create, and tune a whole model with tw.tune.")
