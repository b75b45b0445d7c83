"""`tvm.meta_schedule`: tuning with no template, which is what the native tuner does."""

from tilewright.compat.tvm.gaps import lacking, module_of, settings
from tilewright.compat.tvm.meta_schedule import database, relay_integration, tir_integration, tune
from tilewright.compat.tvm.meta_schedule.database import Database
from tilewright.compat.tvm.meta_schedule.relay_integration import tune_relay
from tilewright.compat.tvm.meta_schedule.tir_integration import TuneConfig, compile_tir, tune_tir
from tilewright.compat.tvm.meta_schedule.tune import Profiler, TuneContext, tune_tasks
from tilewright.compat.tvm.workload import ONE_SEARCH

__all__ = [
    "Database",
    "Profiler",
    "TuneConfig",
    "TuneContext",
    "compile_tir",
    "database",
    "relay_integration",
    "tir_integration",
    "tune",
    "tune_relay",
    "tune_tasks",
    "tune_tir",
]

_SETTINGS = {
    "builder": ("LocalBuilder",),
    "cost_model": ("RandomModel", "XGBModel"),
    "runner": ("EvaluatorConfig", "LocalRunner"),
    "search_strategy": ("EvolutionarySearch", "ReplayFunc", "ReplayTrace"),
    "space_generator": ("PostOrderApply",),
    "task_scheduler": ("GradientBased", "RoundRobin"),
}

relax_integration = relay_integration
globals().update(
    {
        name: module_of(f"meta_schedule.{name}", ONE_SEARCH, **settings(*own))
        for name, own in _SETTINGS.items()
    }
)
__getattr__ = lacking(__name__, "tw.tune takes a whole model, or a kernel with a space of your own.")
