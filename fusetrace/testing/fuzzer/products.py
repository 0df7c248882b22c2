"""Matrix products for random programs: any order of axes, with batch axes, and often thin."""

import string

from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value

_DTYPES = ("float32", "bfloat16", "float16", "float64", "int8", "int32", "complex64", "complex128")
_NEW_EXTENTS = (5, 1, 2, 3, 4, 8, 16, 17, 33, 64, 128)


def product(draft: ProgramBuilder, x: Value) -> str:
    """An `einsum` of `x` with another operand. Each axis of `x` is summed over, is a batch axis, or is its own."""
    rng = draft.rng
    if not x.shape:
        raise Unsuitable
    x = x if x.dtype in _DTYPES else draft.cast(x, rng.choice(("float32", "bfloat16", "int8")))
    own = list(string.ascii_lowercase[: len(x.shape)])
    summed = [own[axis] for axis in draft.axes(x)[:2]]
    batch = [letter for letter in own if letter not in summed and draft.one_in(3)]
    new = list("yz"[: rng.choice((1, 1, 1, 0, 2))])  # With none, the other operand is a vector for each batch.
    extents = dict(zip(own, x.shape, strict=True)) | {letter: rng.choice(_NEW_EXTENTS) for letter in new}
    other, result = batch + summed + new, [letter for letter in own + new if letter not in summed]
    for letters in (other, result):
        if draft.one_in(2):
            rng.shuffle(letters)

    shape = tuple(extents[letter] for letter in other)
    if not x.is_float or not draft.one_in(3):
        operand, scale = draft.like(shape, x.dtype).name, ""
    else:
        # Quantised weights, whose scales apply before the product or after it.
        weights = RandomArray(shape, "int8", "integers" if draft.exact else "normal", rng.randrange(100))
        operand = f"{draft.argument(weights)}.astype({x}.dtype)"
        is_before = draft.one_in(2)
        scales = draft.like([extents[a] if a in new else 1 for a in (other if is_before else result)], x.dtype)
        operand, scale = (f"{operand} * ({scales} / 64)", "") if is_before else (operand, f" * ({scales} / 64)")

    pairs = [("".join(own), x.name), ("".join(other), operand)]
    rng.shuffle(pairs)
    (left_axes, left), (right_axes, right) = pairs
    wider = {"int8": "int32", "bfloat16": "float32", "float16": "float32"}.get(x.dtype)
    option = f", preferred_element_type=jnp.{wider}" if wider and draft.one_in(2) else ""
    return f"jnp.einsum('{left_axes},{right_axes}->{''.join(result)}', {left}, {right}{option}){scale}"


def product_with_itself(draft: ProgramBuilder, x: Value) -> str:
    """Both operands are one buffer, read in different orders."""
    if x.dtype not in _DTYPES or len(x.shape) < 2:
        raise Unsuitable
    return draft.rng.choice((f"{x} @ {x}.mT", f"{x}.mT @ {x}", f"jnp.einsum('...i,...i', {x}, {x})"))
