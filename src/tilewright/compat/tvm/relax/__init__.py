"""`tvm.relax`: import a model, tune it and run it. A model cannot be written or edited in Relax itself."""

from collections.abc import Mapping
from typing import Any

from tilewright import InputError
from tilewright.compat.tvm.executor import Library, VirtualMachine
from tilewright.compat.tvm.function import IRModule
from tilewright.compat.tvm.gaps import MODELS, lacking, module_of, warn_unused
from tilewright.compat.tvm.history import applied_records, snapshot
from tilewright.compat.tvm.meta_schedule.database import JSONDatabase
from tilewright.compat.tvm.meta_schedule.relay_integration import tune_relay
from tilewright.compat.tvm.native import Path
from tilewright.compat.tvm.network import Network, Params, changed, network_of
from tilewright.compat.tvm.relax import frontend
from tilewright.compat.tvm.target import Spelling, chosen
from tilewright.compat.tvm.transform import FIXED, Pass, Sequential, part_of_every_build

__all__ = ["VirtualMachine", "build", "frontend", "get_default_pipeline", "get_pipeline", "transform"]


def build(
    mod: IRModule,
    target: Spelling | None = None,
    params: Params = None,
    relax_pipeline: Pass | str | None = None,
    **options: object,
) -> Library:
    pipeline: Any = options.pop("pipeline", relax_pipeline) or "default"  # its older name
    warn_unused("relax.build", options, FIXED)
    with chosen(target):
        mod = (get_pipeline(pipeline) if isinstance(pipeline, str) else pipeline)(mod)
    return Library.of(network_of(mod, params), target)


def get_pipeline(name: str = "zero", **options: Any) -> Pass:
    if name == "static_shape_tuning":
        return _static_shape_tuning(**options)
    if name not in ("zero", "default", "default_build"):
        raise InputError(f"there is no pipeline {name!r}. Choose from: zero, default, static_shape_tuning.")
    return _apply_database()


def get_default_pipeline(target: Spelling) -> Pass:
    return get_pipeline()


def _static_shape_tuning(
    total_trials: int, target: Spelling, work_dir: Path = "tuning_logs", **options: Any
) -> Pass:
    return Sequential(
        [_tune({}, work_dir, total_trials, target=target, **options), _apply_database(work_dir)]
    )


def _tune(
    params: Params, work_dir: Path, max_trials_global: int, target: Spelling | None = None, **options: Any
) -> Pass:
    def tune(mod: IRModule) -> IRModule:
        tune_relay(mod, params, chosen(target), work_dir, max_trials_global, **options)
        return mod

    return tune


def _tune_tir(work_dir: Path, max_trials_global: int) -> Pass:
    return _tune({}, work_dir, max_trials_global)


def _apply_database(work_dir: Path | None = None, enable_warning: bool = False) -> Pass:
    """The module takes the records with it, from the work directory or the current database."""

    def apply(mod: IRModule) -> IRModule:
        records = snapshot(JSONDatabase(work_dir=work_dir).paths) if work_dir else applied_records()
        return changed(mod, records=records) if records else mod

    return apply


def _bind_params(func_name: str, params: Mapping[str, Any]) -> Pass:
    return lambda mod: changed(mod[func_name], params)


def _to_mixed_precision(out_dtype: str = "float32", fp16_input_names: object = None) -> Pass:
    asked = {"out_dtype": None if out_dtype == "float32" else out_dtype, "fp16_input_names": fp16_input_names}
    warn_unused("ToMixedPrecision", asked, "sums are float32, and inputs keep their types.")
    return lambda mod: changed(mod, precision="float16")


Function, Executable, VMExecutable = Network, Library, Library
transform = module_of(
    "relax.transform",
    FIXED,
    BindParams=_bind_params,
    MetaScheduleApplyDatabase=_apply_database,
    MetaScheduleTuneIRMod=_tune,
    MetaScheduleTuneTIR=_tune_tir,
    ToMixedPrecision=_to_mixed_precision,
    **part_of_every_build(
        *("AnnotateTIROpPattern", "CanonicalizeBindings", "ConvertLayout", "DeadCodeElimination"),
        *("DecomposeOpsForInference", "EliminateCommonSubexpr", "FoldConstant", "FuseOps", "FuseTIR"),
        *("FuseTransposeMatmul", "LegalizeOps", "Normalize"),
    ),
)
__getattr__ = lacking(__name__, MODELS)
