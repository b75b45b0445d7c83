"""The compiler's steps for a model, one at a time."""

from tilewright.backends import backend_of
from tilewright.driver import compilation_of
from tilewright.options import DEFAULTS, LOG_REPORT, Options
from tilewright.select.algorithms import variants
from tilewright.target import parse_target


def partitioned(model, target="cpu", **options):
    return compilation_of(model, parse_target(target), Options(**options)).partition


def variants_of(group, device):
    return variants(group, backend_of(device).algorithms, device)


def tasks_of(model, device, options=DEFAULTS):
    return compilation_of(model, device, options).tasks


def calls_of(model, device, options=DEFAULTS, report=LOG_REPORT):
    return compilation_of(model, device, options).lower(report=report)
