"""Makes `x - y` exactly 0 where the two are equal, if it goes into `exp`.

Fused with a product that makes `x`, the subtraction would see that product before its rounding.
For a huge `x`, `exp(x - max(x))` would then overflow. A comparison makes the compiler round first.
"""

import torch

from opaque_backend.graph.builder import Builder, Labelled, rewritten
from opaque_backend.graph.core import permuted

_SCALING = ("mul", "div", "neg", "convert", "reshape", "transpose")


def with_exact_exponents(code: Labelled) -> Labelled:
    body, exponents = code[0].body, set[int]()
    for at, instr in reversed(list(enumerate(body))):
        if instr.op == "exp" or (at in exponents and instr.op in _SCALING):
            exponents.update(instr.operands)

    def exact(builder: Builder, at: int, moved: list[int]) -> int:
        x, y = permuted(moved, body[at].operands)
        plain = body[at]._replace(operands=(x, y))
        equal = builder.add(plain._replace(op="eq", dtype=torch.bool))
        # Equal infinities differ by NaN.
        cases = builder.add(plain._replace(operands=(y, y))), builder.add(plain)
        return builder.add(plain._replace(op="select", operands=(equal, *cases)))

    return rewritten(code, {at for at in exponents if body[at].op == "sub"}, exact)
