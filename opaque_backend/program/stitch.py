"""Joins a Plan's steps into one function that JAX can trace.

One int32 token runs through the program. It is the call's id until something fails, and from
then on it is negative: -1 for an island, and -2 - n for the Plan's nth check. Passing it through
each island orders them, and keeps XLA from merging, dropping or hoisting any.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from opaque_backend.errors import BadDataError, IslandError, at
from opaque_backend.graph.ir import Value
from opaque_backend.graph.plan import Block, Check, Control, Island, Plan, Region
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.locations import scope
from opaque_backend.lowering.regions import Traceable, held_arrays, logical_arrays
from opaque_backend.lowering.with_jax import sized

TOKEN = jax.ShapeDtypeStruct((), np.int32)
ISLAND_FAILED = -1
FIRST_CHECK_FAILED = -2

# (island, its number, result types, operands, token) -> (results, token)
type CallIsland = Callable[[Island, int, list[Any], list[Any], Any], tuple[list[Any], Any]]


def raise_failed_check(checks: Sequence[Check], token: int) -> None:
    if token == ISLAND_FAILED:
        raise IslandError("An island failed in another process.")
    if token < 0:
        check = checks[FIRST_CHECK_FAILED - token]
        raise BadDataError(f"{check.message}, in {check.op}{at(check.source)}")


@dataclasses.dataclass
class Stitcher:
    plan: Plan
    regions: Mapping[Region, Traceable]
    call_island: CallIsland
    symbols: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    located: bool = False

    def __post_init__(self) -> None:
        self._numbers = {island: number for number, island in enumerate(self.plan.islands)}
        self._first_check, count = {}, 0
        for region in self.plan.regions:
            self._first_check[region], count = count, count + len(region.checks)

    def type(self, value: Value) -> Any:
        shape = sized(self.plan.held_shape(value), self.symbols)
        return jax.ShapeDtypeStruct(shape, JAX_DTYPES[value.tensor.dtype])

    def __call__(self, inputs: Sequence[Any], token: Any) -> tuple[list[Any], Any]:
        """Without a token, nothing is checked."""
        return self._block(self.plan.block, {}, inputs, token)

    def _block(
        self, block: Block, outer: dict[Value, Any], inputs: Sequence[Any], token: Any
    ) -> tuple[list[Any], Any]:
        env = outer | dict(zip(block.inputs, inputs, strict=True))
        for step in block.steps:
            operands = [env[value] for value in step.operands]
            if isinstance(step, Region):
                results, token = self._region(step, operands, token)
            elif isinstance(step, Island):
                results, token = self._island(step, operands, token)
            else:
                results, token = self._control(step, env, token)
            env.update(zip(step.results, results, strict=True))
        return [env[value] for value in block.outputs], token

    def _region(self, region: Region, operands: list[Any], token: Any) -> tuple[list[Any], Any]:
        outputs = self.regions[region](*operands)
        count = len(region.results)
        if token is not None:
            for number, holds in enumerate(outputs[count:], self._first_check[region]):
                unchanged = lax.bitwise_or(holds, lax.lt(token, np.int32(0)))
                token = lax.select(unchanged, token, np.int32(FIRST_CHECK_FAILED - number))
        return outputs[:count], token

    def _island(self, island: Island, operands: list[Any], token: Any) -> tuple[list[Any], Any]:
        types = list(map(self.type, island.results))
        # A foreign handler knows nothing of strides.
        row_major = island.route == "ffi" and not self.plan.portable
        if row_major:
            operands = logical_arrays(self.plan, island.operands, operands)
            types = [
                t.update(shape=v.tensor.shape) for t, v in zip(types, island.results, strict=True)
            ]
        with scope(island.calls[-1].label if self.located else None):
            results, token = self.call_island(island, self._numbers[island], types, operands, token)
        return held_arrays(self.plan, island.results, results) if row_major else results, token

    def _control(self, step: Control, env: dict[Value, Any], token: Any) -> tuple[list[Any], Any]:
        operands = logical_arrays(self.plan, step.operands, [env[value] for value in step.operands])
        varying = step.carried + step.scanned
        constants = {value: env[value] for value in self.plan.block.inputs}

        def run(body: Block, inputs: Sequence[Any], token: Any) -> tuple[list[Any], Any]:
            outputs, token = self._block(
                body, constants, held_arrays(self.plan, body.inputs, inputs), token
            )
            return logical_arrays(self.plan, body.outputs, outputs), token

        def truth(array: Any) -> Any:
            return array.reshape(()).astype(bool)

        if step.kind == "cond":
            on_false, on_true = (lambda *state, b=body: run(b, *state) for body in step.bodies)
            results, token = lax.cond(truth(operands[0]), on_true, on_false, operands[1:], token)
        elif step.kind == "while_loop":
            condition, body = step.bodies

            # The condition is computed in the body, since it too may hold islands.
            def tested(state: list[Any], token: Any) -> Any:
                (again,), token = run(condition, [*state, *operands[varying:]], token)
                return truth(again) if token is None else truth(again) & (token >= 0), state, token

            _, results, token = lax.while_loop(
                lambda loop: loop[0],
                lambda loop: tested(*run(body, [*loop[1], *operands[varying:]], loop[2])),
                tested(operands[:varying], token),
            )
        else:

            def turn(loop: Any, rows: list[Any]) -> Any:
                inputs = [*loop[0], *rows, *operands[varying:]]
                outputs, token = run(step.bodies[0], inputs, loop[1])
                return (outputs[: step.carried], token), outputs[step.carried :]

            start, rows = (operands[: step.carried], token), operands[step.carried : varying]
            (state, token), stacked = lax.scan(turn, start, rows)
            results = [*state, *stacked]
        return held_arrays(self.plan, step.results, results), token
