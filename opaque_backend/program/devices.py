"""What differs between devices, and the weights that stay on one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import torch

from opaque_backend.errors import UnavailableError
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.options import Options

# Tensors of these dtypes stay on the host, since the device would narrow or refuse them.
LACKING_DTYPES: dict[str, frozenset[torch.dtype]] = {
    "tpu": frozenset({torch.float64, torch.complex128})
}
_INSTALL = {
    "tpu": '"jax[tpu]", which the extra opaque_backend[tpu] also does',
    "rocm": '"jax[rocm]"',
}


def platform_of(options: Options) -> str:
    """Needs no device, so that a model can be exported for one that is elsewhere."""
    return str(getattr(options.device, "platform", options.device))


def lacking_dtypes(options: Options) -> frozenset[torch.dtype]:
    return LACKING_DTYPES.get(platform_of(options), frozenset())


def find_device(options: Options) -> Any:
    if not isinstance(options.device, str):
        return options.device
    try:
        return jax.local_devices(backend=options.device)[0]
    except RuntimeError as error:
        command = _INSTALL.get(options.device, '"jax[cuda12]" for an NVIDIA GPU')
        raise UnavailableError(
            f"JAX has no {options.device!r} device here ({error}). On a machine that has one, "
            f"run: pip install {command}."
        ) from error


def as_numpy(tensor: torch.Tensor) -> Any:
    """A view of a contiguous tensor. `.numpy()` lacks bfloat16, and forbids resizing for good."""
    if not tensor.numel():
        return np.empty(tensor.shape, JAX_DTYPES[tensor.dtype])
    raw = np.from_dlpack(tensor.detach().resolve_conj().resolve_neg().reshape(-1).view(torch.uint8))
    return raw.view(JAX_DTYPES[tensor.dtype]).reshape(tensor.shape)


@dataclasses.dataclass
class Residents:
    """The inputs that stay on the device between calls, by position. Programs for different
    sizes share them."""

    tensors: Mapping[int, torch.Tensor]
    arrays: dict[int, Any] = dataclasses.field(default_factory=dict)
    # Those that a call has updated on the device, and whose tensor is therefore out of date.
    updated: set[int] = dataclasses.field(default_factory=set)

    def fetch_updates(self) -> None:
        for position in self.updated:
            as_numpy(self.tensors[position])[...] = whole(self.arrays[position])
        self.updated.clear()


def whole(array: Any) -> Any:
    """On the host, also where other processes hold parts of it."""
    if not array.is_fully_addressable:
        everywhere = jax.NamedSharding(array.sharding.mesh, jax.P())
        with jax.enable_x64(True):
            array = jax.jit(lambda same: same, out_shardings=everywhere)(array)
    return np.asarray(array)
