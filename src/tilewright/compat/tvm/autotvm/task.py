"""Templates, the tasks made from them, and the contexts that say which point a template takes."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from tilewright import InputError, ScheduleError
from tilewright import Schedule as NativeSchedule
from tilewright.compat.tvm.autotvm import space as space
from tilewright.compat.tvm.autotvm.space import ConfigSpace
from tilewright.compat.tvm.function import IRModule, PrimFunc
from tilewright.compat.tvm.gaps import lacking
from tilewright.compat.tvm.history import History, entered
from tilewright.compat.tvm.native import (
    Choices,
    Choose,
    Chooser,
    TemplateTask,
    backend_of,
    flops_of,
    identity,
    warn,
)
from tilewright.compat.tvm.network import Network, Params
from tilewright.compat.tvm.target import Spelling, Target, chosen
from tilewright.compat.tvm.te.schedule import Schedule
from tilewright.compat.tvm.tensor import Tensor, placeholder
from tilewright.compat.tvm.workload import Workload, of_model

_templates: dict[str, Callable[..., Any]] = {}  # scripts name a template to make a task of it
_config: ContextVar[ConfigSpace | None] = ContextVar("config", default=None)
_OPERATORS = {
    "conv": "conv",
    "dense": "matmul",
    "matmul": "matmul",
    "pool": "pool",
}  # in Relay's names, and ours


class Task(Workload):
    def __init__(self, name: str, args: Sequence[Any], target: Spelling | None) -> None:
        if name not in _templates:
            known = ", ".join(_templates) or "none"
            raise InputError(f"there is no template {name!r}. Those marked @autotvm.template are: {known}.")
        self.name, self.func, where = name, _templates[name], chosen(target)
        self.args = tuple(map(_plain, args))
        self.workload = (name, *self.args)
        super().__init__(TemplateTask(f"autotvm {name}{self.args}", self._make, where.native), where)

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


class ExtractedTask(Workload):
    """A model's task. Its space has one point for each of its candidates."""

    def __init__(self, task: Workload) -> None:
        super().__init__(task.native, task.target, task.model)
        self.name, self.args, self.workload = task.task_name, (), (task.workload_key,)
        self.flop = float(flops_of(task.native))

    @functools.cached_property
    def config_space(self) -> ConfigSpace:
        config = ConfigSpace()
        config.define_knob("candidate", range(len(self.native.candidates)))
        return config

    def config(self, choices: Choices) -> ConfigSpace:
        config = ConfigSpace()
        for name, value in choices.items():
            config.define_knob(name, [value])
        return config


def extract_from_program(
    mod: IRModule | Network,
    params: Params,
    target: Spelling,
    target_host: Spelling | None = None,
    ops: Sequence[str] | None = None,
) -> list[ExtractedTask]:
    words = [ours for theirs, ours in _OPERATORS.items() if any(theirs in name for name in ops or ())]
    tasks = of_model(mod, target, params)
    return [ExtractedTask(x) for x in tasks if not ops or any(word in x.task_name for word in words)]


class DispatchContext(History, ABC):
    @abstractmethod
    def choices(self, task: Task) -> Choices | None: ...

    def query(self, target: Spelling | None, workload: Sequence[Any]) -> ConfigSpace:
        task = Task(workload[0], workload[1:], target)
        if (choices := self.choices(task)) is None:
            _warn_untuned(task)
        config = task.config_space if choices is None else task.config(choices)
        config.is_fallback = choices is None
        return config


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
            for context in reversed(entered.get()):
                if isinstance(context, DispatchContext) and (choices := context.choices(task)) is not None:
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


__getattr__ = lacking(__name__, "Make tasks with create or extract_from_program.")
