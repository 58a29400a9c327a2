"""Torch's meaning of each op, written once in core ops. Importing a family registers it."""

from opaque_backend.graph.rules import (
    contraction,
    convolution,
    creation,
    distrusted,
    elementwise,
    foreach,
    indexing,
    logarithms,
    normalisation,
    padding,
    patches,
    pooling,
    promotion,
    random,
    reduction,
    shape,
)

__all__ = [
    "contraction",
    "convolution",
    "creation",
    "distrusted",
    "elementwise",
    "foreach",
    "indexing",
    "logarithms",
    "normalisation",
    "padding",
    "patches",
    "pooling",
    "promotion",
    "random",
    "reduction",
    "shape",
]
