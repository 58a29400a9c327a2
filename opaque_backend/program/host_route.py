"""Islands as JAX host callbacks, for devices and callers that the bridge does not serve."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _is_wide(dtype: Any) -> bool:
    return bool(dtype in (np.int64, np.float64, np.complex128))


def _narrow_type(type: Any) -> Any:
    """JAX narrows 64-bit types on a callback's thread, so they travel as pairs of words."""
    if not _is_wide(type.dtype):
        return type
    return jax.ShapeDtypeStruct((*type.shape, type.dtype.itemsize // 4), np.uint32)


def _to_words(x: Any) -> Any:
    if x.dtype == np.complex128:
        return jnp.concatenate([_to_words(x.real), _to_words(x.imag)], axis=-1)
    return lax.bitcast_convert_type(x, np.uint32) if _is_wide(x.dtype) else x


def _from_words(x: Any, dtype: Any) -> Any:
    if dtype == np.complex128:
        return lax.complex(_from_words(x[..., :2], np.float64), _from_words(x[..., 2:], np.float64))
    return lax.bitcast_convert_type(x, dtype) if _is_wide(dtype) else x


def host_callback(
    body: Callable[[list[Any], list[Any]], None],
    types: Sequence[Any],
    operands: Sequence[Any],
    callback: Callable[..., Any] = jax.pure_callback,
) -> list[Any]:
    """`body(operands, results)` gets contiguous NumPy arrays, and fills the results."""
    narrow = list(map(_narrow_type, types))

    def run(*arrays: Any) -> list[Any]:
        results = [np.zeros(type.shape, type.dtype) for type in narrow]
        body([np.asarray(array, order="C") for array in arrays], results)
        return results

    words = callback(run, narrow, *map(_to_words, operands))
    return [_from_words(x, type.dtype) for x, type in zip(words, types, strict=True)]


def addresses(arrays: Sequence[Any]) -> list[int]:
    return [array.__array_interface__["data"][0] for array in arrays]
