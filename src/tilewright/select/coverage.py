"""Which choices a model's tasks take from the records, and why some find none."""

from collections.abc import Sequence

from tilewright.select.model_tasks import ModelTask
from tilewright.select.records import ByTask, identity

_MOST_NAMED = 3  # tasks, for each reason


def coverage(tasks: Sequence[ModelTask], records: ByTask, kernels: int) -> str:
    """How many of a model's `kernels` found a record, and a line for each reason that others did not."""
    missing: dict[str, list[tuple[int, ModelTask]]] = {}
    for number, task in enumerate(tasks):
        if task.recorded(records) is None:
            missing.setdefault(why_not(task, records), []).append((number, task))
    tunable = sum(task.uses for task in tasks)
    found = tunable - sum(task.uses for listed in missing.values() for _, task in listed)
    lines = [f"{found} of {kernels} kernels found a record."]
    for reason, listed in missing.items():
        named = ", ".join(f"{number} ({task.title})" for number, task in listed[:_MOST_NAMED])
        if len(listed) > _MOST_NAMED:
            named += f" and {len(listed) - _MOST_NAMED} more"
        count = sum(task.uses for _, task in listed)
        lines.append(f"  {count} {reason}: {'tasks' if len(listed) > 1 else 'task'} {named}")
    if kernels > tunable:
        lines.append(f"  {kernels - tunable} with nothing to tune")
    return "\n".join(lines)


def why_none(tasks: Sequence[ModelTask], records: ByTask) -> str | None:
    """What the records lack, if no task has any."""
    if not tasks or any(task.own(records) or task.recorded(records) for task in tasks):
        return None
    here = identity(tasks[0].target.device, tasks[0].target.threads)
    held = sorted({identity(x.device, x.threads) for listed in records.values() for x in listed})
    if here in held or not held:
        return "this model at these shapes"
    return f"{here}, only for {', '.join(held)}"


def why_not(task: ModelTask, records: ByTask) -> str:
    if own := task.own(records):
        if any(record.checked for record in own):
            return "tuned only with algorithms that are now ruled out"
        kinds = sorted({record.failure.partition(":")[0] for record in own if record.failure})
        return f"with no good trial ({', '.join(kinds) or 'none was checked'})"
    if any(record.checked for fixed in task.at_fixed_sizes(records) for record in fixed.own(records)):
        return "tuned only with algorithms that need fixed sizes or are now ruled out"
    here = identity(task.target.device, task.target.threads)
    if places := {identity(record.device, record.threads) for record in records.get(task.key, ())}:
        return (
            "tuned only at other sizes" if here in places else f"tuned only for {', '.join(sorted(places))}"
        )
    return "never tuned at these shapes"
