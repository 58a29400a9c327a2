"""A Plan as text. It holds all that XLA's half depends on, so it also serves as a cache key."""

import hashlib
from collections.abc import Iterator, Sequence

from opaque_backend.graph.ir import Value
from opaque_backend.graph.plan import Block, Island, Plan, Region
from opaque_backend.program.custom_calls import attributes


def describe(plan: Plan) -> str:
    numbers: dict[Value, int] = {}

    def listed(values: Sequence[Value]) -> str:
        return ", ".join(
            f"%{numbers.setdefault(v, len(numbers))}: {v.tensor}{list(v.tensor.strides)}"
            for v in values
        )

    def lines(block: Block, indent: str) -> Iterator[str]:
        yield f"{indent}block({listed(block.inputs)})"
        for step in block.steps:
            flow = f"({listed(step.operands)}) -> ({listed(step.results)})"
            if isinstance(step, Island):
                yield f"{indent}  island {step.name!r} {step.route} {attributes(step)} {flow}"
            elif isinstance(step, Region):
                yield f"{indent}  region {flow}"
                if step.artifact is not None:
                    yield f"{indent}    artifact {hashlib.sha256(step.artifact).hexdigest()}"
                for at, instr in enumerate(step.function.body if step.function else ()):
                    yield f"{indent}    {at} = {' '.join(map(str, instr))}"
                yield f"{indent}    return {step.function and step.function.outputs}"
            else:
                yield f"{indent}  {step.kind} {step.carried} {step.scanned} {flow}"
                for body in step.bodies:
                    yield from lines(body, indent + "    ")
        yield f"{indent}  return {listed(block.outputs)}"

    return "\n".join([f"portable: {plan.portable}", *lines(plan.block, "")])


def describe_calls(plan: Plan) -> str:
    """Each of torch's calls, under the step that it went to."""
    lines = []
    for step in [*plan.block.walk(), plan.epilogue]:
        if isinstance(step, Region | Island):
            lines.append(
                f"island {step.name}  # {step.reason}" if isinstance(step, Island) else "region"
            )
            for call in step.calls:
                taken, made = (
                    ", ".join(str(v.type) for v in vs) for vs in (call.operands, call.results)
                )
                lines.append(f"  {call.name}({taken}) -> {made}  # {' '.join(call.label).strip()}")
    return "\n".join(lines)
