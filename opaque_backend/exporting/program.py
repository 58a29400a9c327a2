"""`ob.export`, `ob.load` and the Program that they return."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch import fx
from torch.export import ExportedProgram

import opaque_backend
from opaque_backend import private
from opaque_backend.errors import OptionError, UnavailableError
from opaque_backend.exporting import archive
from opaque_backend.exporting.archive import MODULE, Contents
from opaque_backend.exporting.as_jax import as_jax
from opaque_backend.exporting.binding import bound_plan, stored_plan
from opaque_backend.exporting.capture import capture, from_exported
from opaque_backend.exporting.codec import Attachments, Decoder, encode
from opaque_backend.exporting.convert import convert
from opaque_backend.exporting.decompositions import decomposition_table
from opaque_backend.exporting.modules import lower_plan
from opaque_backend.exporting.signature import Signature
from opaque_backend.exporting.to_fx import to_fx
from opaque_backend.graph.normalise import Normaliser
from opaque_backend.graph.partition import Policy, partition
from opaque_backend.lowering.artifacts import as_text
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.options import Options
from opaque_backend.program.compile import compile_plan
from opaque_backend.program.devices import Residents, lacking_dtypes, platform_of
from opaque_backend.program.executable import Executable
from opaque_backend.program.islands import IslandInfo, islands_of
from opaque_backend.program.progress import showing_progress
from opaque_backend.program.sharding import Sharding, check_sharding, sharding_by_name
from opaque_backend.program.specialise import MAX_SPECIALISED
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import lost_to_fork


class Program:
    """A model as StableHLO, with its weights. Call it as you would the model."""

    def __init__(
        self, contents: Contents, options: Options, sharding: Sharding | None = None
    ) -> None:
        self._contents, self._options = contents, options
        self._on_host_route = sharding is not None or not options.shares_memory
        manifest, attachments = contents.manifest, contents.attachments
        self.strategy: str = manifest["strategy"]
        self.lowerer: str = manifest["lowerer"]
        self.versions: dict[str, str] = manifest["versions"]
        self.signature: Signature = Decoder(attachments).decode(manifest["signature"])
        self._weights = {name: attachments.tensors[name] for name in manifest["weights"]}
        self._residents = Residents(dict(enumerate(self._weights.values())))
        self._lock = threading.Lock()
        self._executable = functools.lru_cache(MAX_SPECIALISED)(
            functools.partial(_compile, contents, options, self._residents, sharding)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if lost_to_fork():
            raise UnavailableError(
                "A Program cannot run in a forked child. Use the spawn start method."
            )
        flat = self.signature.flatten(args, kwargs)
        sizes = tuple(self.signature.sizes(flat).items())
        with self._lock:
            executable = self._executable(sizes, BINDINGS.version, torch.get_num_threads())
        with torch.no_grad(), private._DisableAutocast():
            outputs = executable.observed(None, [*self._weights.values(), *flat])
        return self.signature.results.build(iter(outputs))

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The current weights, in the order that the StableHLO takes them."""
        self._residents.fetch_updates()
        return dict(self._weights)

    @property
    def islands(self) -> list[IslandInfo]:
        return islands_of(stored_plan(self._contents, self._on_host_route))

    def as_text(self) -> str:
        """The StableHLO of the whole program, as other tools get it."""
        return as_text(self._contents.attachments.artifacts[MODULE])

    def save(self, path: str | os.PathLike[str]) -> None:
        self._residents.fetch_updates()
        archive.save(self._contents, path)

    def shard(
        self, mesh: Any, specs: Mapping[str, Any], per_shard: Mapping[str, Any] | None = None
    ) -> "Program":
        """The program spread over a `jax.sharding.Mesh`.

        `specs` gives partition specs by the name of an input or weight, with `*` as a wildcard.
        An island sees whole tensors and runs once, unless `per_shard` gives specs for its name.
        """
        self._residents.fetch_updates()
        names = {name: at for at, name in enumerate(_input_names(self._contents))}
        names |= {alias: names[name] for alias, name in self._contents.manifest["aliases"].items()}
        islands = {island.op for island in self.islands}
        sharding = sharding_by_name(mesh, specs, per_shard or {}, names, islands)
        options = dataclasses.replace(self._options, device=mesh.devices.flat[0])
        return Program(self._contents, options, sharding)

    def to_fx(self) -> fx.GraphModule:
        """A runnable graph with one call for each region, and each island's original call."""
        return to_fx(self._contents, self.signature, self.weights, self._options)

    def as_jax(self) -> tuple[dict[str, Any], Callable[..., Any]]:
        """The weights as JAX arrays, and `fn(weights, *args, **kwargs)`, which can be jitted."""
        return as_jax(self._contents, self.signature, self.weights)

    def __repr__(self) -> str:
        plan, aliases = stored_plan(self._contents), self._contents.manifest["aliases"]
        weights = [
            f"{name}: {value.type}" for name, value in zip(self._weights, plan.inputs, strict=False)
        ]
        sections = {
            "Weights": weights + [f"{alias}: tied to {name}" for alias, name in aliases.items()],
            "Inputs": str(self.signature).splitlines(),
            "Results": [
                f"{path}: {getattr(output, 'type', output)}"
                for path, output in zip(
                    self.signature.results.paths("result"), plan.outputs, strict=True
                )
            ],
            "Islands": [f"{island.op}: {island.reason}" for island in islands_of(plan)] or ["none"],
            "Versions": [f"{name} {version}" for name, version in self.versions.items()],
        }
        lines = [f"Program captured by {self.strategy} and lowered through {self.lowerer}"]
        return "\n".join(
            lines + ["\n  ".join([title, *rows]) for title, rows in sections.items() if rows]
        )


def _compile(
    contents: Contents,
    options: Options,
    residents: Residents,
    sharding: Sharding | None,
    sizes: Any,
    *_: Any,
) -> Executable:
    with showing_progress("specialising"):
        plan = bound_plan(contents, dict(sizes), sharding is not None or not options.shares_memory)
        if sharding is not None:
            check_sharding(sharding, plan, _input_names(contents))
        return compile_plan(plan, contents.manifest["lowerer"], options, residents, sharding)


def _input_names(contents: Contents) -> list[str]:
    signature = Decoder(contents.attachments).decode(contents.manifest["signature"])
    return [*contents.manifest["weights"], *signature.paths]


@showing_progress("exporting")
def export(
    model: Any,
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    strategy: str = "fallback",
    decompositions: Any = None,
    **options: Any,
) -> Program:
    """Exports a module or function with example inputs, or an ExportedProgram alone."""
    parsed, table = Options.parse({"rng": "xla"} | options), decomposition_table(decompositions)
    if not isinstance(model, ExportedProgram):
        captured = capture(model, () if args is None else args, kwargs, dynamic_shapes, strategy)
    elif args is None and kwargs is None and dynamic_shapes is None:
        captured = from_exported(model)
    else:
        raise OptionError("An ExportedProgram has its inputs and shapes already. Pass it alone.")
    converted = convert(captured, table, parsed)
    signature = converted.signature
    if signature.symbols and parsed.lowerer == "torch_xla":
        raise OptionError('torch-xla lowers only static shapes. Use lowerer="jax" or "auto".')
    lowerer = choose_lowerer("jax" if signature.symbols else parsed.lowerer)
    policy = Policy(
        parsed,
        user_lowered=set(BINDINGS.lowerings),
        portable=True,
        normaliser=Normaliser(signature.ranges),
        lacking=lacking_dtypes(parsed),
    )
    plan = partition(converted.graph, policy)
    module = lower_plan(plan, signature, lowerer, platform_of(parsed))
    attachments = Attachments(dict(converted.weights))
    manifest = {
        "versions": {m.__name__: str(m.__version__) for m in (opaque_backend, torch, jax)},
        "strategy": captured.strategy,
        "lowerer": lowerer,
        "weights": list(converted.weights),
        "aliases": converted.aliases,
        "signature": encode(signature, attachments),
        "plan": encode(plan, attachments),
    }
    attachments.artifacts[MODULE] = module
    return Program(Contents(manifest, attachments), parsed)


def load(path: str | os.PathLike[str], **options: Any) -> Program:
    """Reads a saved Program. It imports nothing, and its islands are bound when it is called."""
    parsed = Options.parse(options)
    return Program(archive.load(path), parsed)
