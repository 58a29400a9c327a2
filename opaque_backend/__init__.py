"""`torch.compile(model, backend="opaque_stablehlo")`: one StableHLO program, black boxes and all.

Names load on first use, because `TORCH_LOGS` imports this package while torch is importing.
"""

import importlib
from typing import Any

from opaque_backend import errors as errors

__version__ = "0.1.0"

_HOMES = {
    "opaque": "graph.opaque",
    "register_callback": "runtime.callbacks",
    "register_ffi_target": "runtime.callbacks",
    "register_lowering": "runtime.callbacks",
    "infer_fake": "graph.fakes",
    "explain": "report.explain",
    "verify": "report.verify",
    "profile": "report.profile",
    "export": "exporting.program",
    "load": "exporting.program",
    "Program": "exporting.program",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
