"""`log2` and `log10`, whole at powers of the base, since callers often take the floor.

The float's own exponent is read as an integer, so only the small part that is left is rounded.
"""

import math
from collections.abc import Callable

import torch

from opaque_backend.graph.array import Array, binary, bitcast, float_bits, scalar, unary, where
from opaque_backend.graph.rules.elementwise import in_float32
from opaque_backend.graph.rules.registry import prims, rule

_FRACTION_BITS = {torch.float32: 23, torch.float64: 52}


def _logarithm(x: Array, of_number: Callable[[float], float]) -> Array:
    bits, width = float_bits(x), _FRACTION_BITS[x.dtype]
    normal = (x >= torch.finfo(x.dtype).tiny) & (x < math.inf)
    # The fraction lies around 1, so that nothing cancels near x = 1.
    offset = bits - float_bits(scalar(math.sqrt(0.5), x.dtype))
    twos = where(normal, binary("shift_right", offset, width), 0)
    fraction = bitcast(bits - binary("shift_left", twos, width), x.dtype)
    # The head is so short that its product is exact.
    head, count = round(of_number(2) * 2**16) / 2**16, twos.to(x.dtype)
    rest = count * (of_number(2) - head) + unary("log", fraction) * of_number(math.e)
    return count * head + rest


rule(prims.log2)(in_float32(lambda x: _logarithm(x, math.log2)))
rule(prims.log10)(in_float32(lambda x: _logarithm(x, math.log10)))
