"""A Plan as a chain of boxes, with what repeats drawn once."""

import collections
from collections.abc import Sequence

from opaque_backend.graph.ir import Call, Value
from opaque_backend.graph.plan import Block, Control, Island, Plan, Region
from opaque_backend.report.document import Box

_MAX_PERIOD = 24
_MAX_LISTED = 4


def picture(plan: Plan) -> Box:
    # Weights are operands too, but an edge is clearer with only what flows along the chain.
    given = {*plan.inputs, *plan.constants}
    results = [output for output in plan.outputs if isinstance(output, Value)]
    end = Box("edge", "", edge=_shapes(results))
    return Box("flow", "", inside=(*_boxes(plan.block, given), end))


def _boxes(block: Block, given: set[Value]) -> tuple[Box, ...]:
    boxes = []
    for step in block.steps:
        read = step.operands
        if isinstance(step, Island):
            made = {value for call in step.calls if not call.glue for value in call.results}
            read = [v for call in step.reported_calls for v in call.operands if v not in made]
        edge = _shapes([value for value in read if value not in given] or read)
        if isinstance(step, Region):
            title = (
                f"StableHLO, {len(step.calls)} op{'s' * (len(step.calls) != 1)}"
                if step.calls
                else "StableHLO"
            )
            boxes.append(Box("region", title, _names(step.calls), edge))
        elif isinstance(step, Control):
            bodies = tuple(
                Box("group", f"body {at}", inside=_boxes(b, given))
                for at, b in enumerate(step.bodies, 1)
            )
            boxes.append(Box("group", step.kind, edge=edge, inside=bodies))
        else:
            calls = step.reported_calls
            detail = step.reason + f": {_names(calls)}" * (len(calls) > 1)
            boxes.append(Box("island", step.name, detail, edge))
    return _grouped(boxes)


def _counted(items: Sequence[str]) -> str:
    counts = collections.Counter(items).most_common()
    listed = [item + f" x{count}" * (count > 1) for item, count in counts[:_MAX_LISTED]]
    rest = sum(count for _, count in counts[_MAX_LISTED:])
    return ", ".join(listed + [f"and {rest} more"] * bool(rest))


def _shapes(values: Sequence[Value]) -> str:
    return (
        _counted([str(value.type) for value in dict.fromkeys(values) if value.type]) or "no tensors"
    )


def _names(calls: Sequence[Call]) -> str:
    computing = [call for call in calls if not call.is_view] or calls
    return _counted([call.name.removeprefix("aten::") for call in computing])


def _grouped(boxes: list[Box]) -> tuple[Box, ...]:
    grouped, at = [], 0
    while at < len(boxes):
        period, times = max(
            ((period, _repeats(boxes, at, period)) for period in range(1, _MAX_PERIOD + 1)),
            key=lambda run: run[0] * (run[1] - 1),
        )
        if times > 1:
            grouped.append(Box("group", f"{times} times", inside=_grouped(boxes[at : at + period])))
        else:
            grouped.append(boxes[at])
        at += period * times
    return tuple(grouped)


def _repeats(boxes: list[Box], start: int, period: int) -> int:
    pattern, times = boxes[start : start + period], 1
    while boxes[start + times * period : start + (times + 1) * period] == pattern:
        times += 1
    return times
