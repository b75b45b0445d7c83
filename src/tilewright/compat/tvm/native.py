"""The adapter: all that this package takes from Tilewright beyond its public interface.

No other file here imports an internal module, which import-linter checks.
"""

from tilewright import cli
from tilewright.backends import automatic, backend_of
from tilewright.cli.arrays import add_random_inputs, write_outputs
from tilewright.cli.flags import SHAPES
from tilewright.cli.tune import task_numbers
from tilewright.compiler import Compilation
from tilewright.deploy.kernel import kernel_program
from tilewright.driver import compilation_of, compile_program
from tilewright.errors import install_command, warn
from tilewright.frontend import Frontend, open_model
from tilewright.frontend.onnx.reading import read_model, self_contained
from tilewright.ir import index as indices
from tilewright.ir.choose import Choices, Choose, Chooser
from tilewright.ir.expr import FLOATS, itemsize, value_of
from tilewright.ir.index import Index, Size, Var, index, known, minimum
from tilewright.ir.loops import Allocate, statements
from tilewright.ir.printer import format_stages
from tilewright.ir.stage import Stage, Tensor, stages_behind
from tilewright.ir.term import Term, checked_dtype
from tilewright.kernels import kernel_task
from tilewright.kernels.function import code_of
from tilewright.kernels.tasks import KernelTask, TemplateTask
from tilewright.lower import lower
from tilewright.ops.arguments import per_axis, pointwise
from tilewright.options import Options, RecordsSnapshot
from tilewright.runtime import AnyProgram, write_atomically
from tilewright.runtime.feeds import unknown_name
from tilewright.runtime.files import check_not_a_source, sources_at
from tilewright.runtime.gpu import Limits, find_devices
from tilewright.runtime.gpu.executable import GpuExecutable
from tilewright.runtime.model import fed_inputs
from tilewright.runtime.twfile import is_tw_file, read_program, write_program
from tilewright.schedule import Plan
from tilewright.schedule.legality import MOST_COPIES, MOST_LANES
from tilewright.schedule.nest import Nest
from tilewright.select.records import Path, Record, by_task, identity, read_by_task, read_records
from tilewright.select.task import Task
from tilewright.target import Device, parse_target
from tilewright.target.options import GPU_KINDS, read_options
from tilewright.tuning.cost_model import flops_of
from tilewright.tuning.record_files import append_records, merge_files, prune_file
from tilewright.tuning.table import list_tasks
from tilewright.tuning.tuner import Budget, run_tuning
