"""Torch's dtypes in JAX."""

from typing import Any

import jax.numpy as jnp
import torch

from opaque_backend.graph.ir import CARRIED_DTYPES

JAX_DTYPES: dict[torch.dtype, Any] = {
    dtype: jnp.dtype(str(dtype).removeprefix("torch.")) for dtype in CARRIED_DTYPES
}
