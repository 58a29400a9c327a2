"""How a program is spread over a mesh of devices."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax

from opaque_backend.errors import OptionError
from opaque_backend.graph.ir import Value, mapped
from opaque_backend.graph.plan import Island, Plan
from opaque_backend.options import op_name


@dataclasses.dataclass(frozen=True)
class Sharding:
    mesh: Any
    # For each input of the Plan, by position. The rest are replicated.
    specs: Mapping[int, Any]
    # For the islands that run on each shard, by name: one spec, or (operand specs, result specs).
    per_shard: Mapping[str, Any]

    def of_input(self, position: int) -> Any:
        return jax.NamedSharding(self.mesh, self.specs.get(position, jax.P()))

    def island_specs(self, island: Island) -> tuple[list[Any], list[Any]]:
        declared = self.per_shard[island.name]
        if isinstance(declared, jax.P):
            return [declared] * len(island.operands), [declared] * len(island.results)
        operands, results = map(list, declared)
        if (len(operands), len(results)) != (len(island.operands), len(island.results)):
            raise OptionError(
                f"{island.name} has {len(island.operands)} tensor operand(s) and "
                f"{len(island.results)} result(s), but per_shard gives {len(operands)} and "
                f"{len(results)}."
            )
        return operands, results

    def shard_shape(self, name: str, shape: tuple[int, ...], spec: Any) -> tuple[int, ...]:
        try:
            sharding = jax.NamedSharding(self.mesh, spec)
            sharding.check_compatible_aval(shape)
            return tuple(sharding.shard_shape(shape))
        except Exception as error:
            raise OptionError(
                f"{name}, of shape {shape}, cannot be split as {spec}: {error}"
            ) from error

    def on_one_shard(self, island: Island) -> Island:
        """The island with the types that it sees on each device."""
        if not island.self_contained or len(island.calls) > 1:
            raise OptionError(
                f"{island.name} mutates, or has results of unknown shape, so it cannot run "
                "per shard."
            )
        operand_specs, result_specs = self.island_specs(island)
        shards = {}
        for value, spec in zip(
            island.operands + island.results, operand_specs + result_specs, strict=True
        ):
            shape = self.shard_shape(f"A tensor of {island.name}", value.tensor.shape, spec)
            shards[value] = Value(dataclasses.replace(value.tensor, shape=shape).contiguous())
        (call,) = island.calls
        args, kwargs, result, operands, results = mapped(
            (call.args, call.kwargs, call.result, island.operands, island.results),
            shards.__getitem__,
            Value,
        )
        calls = [dataclasses.replace(call, args=args, kwargs=kwargs, result=result)]
        return dataclasses.replace(island, calls=calls, operands=operands, results=results)


def sharding_by_name(
    mesh: Any,
    specs: Mapping[str, Any],
    per_shard: Mapping[Any, Any],
    positions: Mapping[str, int],
    islands: Collection[str],
) -> Sharding:
    by_position: dict[int, Any] = {}
    for pattern, spec in specs.items():
        regex = ".*".join(map(re.escape, pattern.split("*")))
        matched = [at for name, at in positions.items() if re.fullmatch(regex, name)]
        if not matched:
            raise OptionError(
                f"No input or weight is called {pattern!r}. They are: {', '.join(positions)}."
            )
        by_position |= dict.fromkeys(matched, spec)
    by_name = {op_name(op): spec for op, spec in per_shard.items()}
    if unknown := set(by_name).difference(islands):
        raise OptionError(f"No island is called {unknown.pop()!r}. They are: {', '.join(islands)}.")
    # XLA's partitioner, not JAX's type system, is to place the values inside.
    automatic = mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.axis_names))
    return Sharding(automatic, by_position, by_name)


def check_sharding(sharding: Sharding, plan: Plan, names: Sequence[str]) -> None:
    for at, spec in sharding.specs.items():
        sharding.shard_shape(names[at], plan.inputs[at].tensor.shape, spec)
    if sharding.mesh.is_multi_process and not plan.self_contained:
        raise OptionError("A program with data-dependent shapes cannot span several processes.")
