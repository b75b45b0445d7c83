"""`tvm.autotvm`: a template is a native search space, and a log is a records file."""

from tilewright.compat.tvm.autotvm import callback, measure, record, task, tuner
from tilewright.compat.tvm.autotvm.measure import LocalBuilder, LocalRunner, RPCRunner, measure_option
from tilewright.compat.tvm.autotvm.record import ApplyHistoryBest
from tilewright.compat.tvm.autotvm.task import ApplyConfig, get_config, template
from tilewright.compat.tvm.gaps import lacking, module_of

__all__ = [
    "ApplyConfig",
    "LocalBuilder",
    "LocalRunner",
    "RPCRunner",
    "apply_graph_best",
    "apply_history_best",
    "callback",
    "get_config",
    "measure",
    "measure_option",
    "record",
    "task",
    "template",
    "tuner",
]

apply_history_best = apply_graph_best = ApplyHistoryBest
graph_tuner = module_of("autotvm.graph_tuner", DPTuner=tuner.GraphTuner, PBQPTuner=tuner.GraphTuner)
__getattr__ = lacking(__name__, "Tune with LocalRunner, or see tw.tune.")
