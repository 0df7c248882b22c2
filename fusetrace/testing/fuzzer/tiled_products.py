"""Matrix products of several tiles for random programs, in every type and layout, with work on their operands."""

import contextlib
import math
from dataclasses import replace

from fusetrace.ir.index import round_up
from fusetrace.testing.fuzzer import operations
from fusetrace.testing.fuzzer.arrays import RandomArray, Values, random_array
from fusetrace.testing.fuzzer.draft import ProgramBuilder, Unsuitable
from fusetrace.testing.fuzzer.program import Value

MOST_ELEMENTS = 600_000
_DTYPES = (*["bfloat16"] * 4, "float16", "float32", "float32", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
_LINES = (144, 9, 16, 24, 40, 63, 64, 65, 72, 128, 129, 136, 192, 200, 255, 256, 257, 272, 320, 400, 528)
_DEPTHS = (64, 9, 16, 24, 33, 48, 63, 65, 96, 128, 129, 144, 200, 256, 272, 384, 1040, 2048)
_MOST_MULTIPLY_ADDS, _MOST_PLANNED = 2**25, MOST_ELEMENTS // 4
_PROLOGUES = (operations.unary, operations.binary, operations.binary, operations.select, operations.normalise)


def add_tiled_product(draft: ProgramBuilder) -> Value:
    """One product, or two that share an operand and are combined."""
    rng, dtype = draft.rng, draft.rng.choice(_DTYPES)
    extents = _extents(draft)
    left_axes, right_axes, result = (_ordered(draft, extents, letters) for letters in ("bcmijk", "bcjkon", "bcmion"))
    left = _operand(draft, tuple(map(extents.__getitem__, left_axes)), dtype)
    wider = "int32" if "int" in dtype else "float32"
    options = f", preferred_element_type=jnp.{wider}" * (dtype[-1] == "8" or "float8" in dtype or draft.one_in(2))
    # The hardware's sums of fp8 products are exact for small integers, and have only about 14 bits otherwise.
    options += ", precision='default'" * (dtype == "float32" or ("float8" in dtype and draft.exact))

    def product() -> Value:
        right = _operand(draft, tuple(map(extents.__getitem__, right_axes)), dtype)
        return draft.assign(f"jnp.einsum('{left_axes},{right_axes}->{result}', {left}, {right}{options})")

    first = product()
    return draft.assign(f"{first} {rng.choice('*+-')} {product()}") if draft.one_in(6) else first


def _extents(draft: ProgramBuilder) -> dict[str, int]:
    """By letter: b and c are batch axes, m and i rows, o and n columns, and j and k are summed over."""
    rng = draft.rng
    extents = {"m": rng.choice(_LINES), "n": rng.choice(_LINES), "k": rng.choice(_DEPTHS)}
    extents |= {"k": rng.choice((2048, 3000, 4104))} if draft.one_in(6) else {}
    extents |= {letter: rng.choice((2, 3, 8)) for letter in "bcijo" if draft.one_in(7)}

    def size(letters: str) -> int:
        return math.prod(extents.get(letter, 1) for letter in letters)

    while size("bcijkmno") > _MOST_MULTIPLY_ADDS or max(map(size, ("bcmijk", "bcjkon", "bcmion"))) > _MOST_PLANNED:
        longest = max(extents, key=lambda letter: extents[letter] / (64 if letter == "k" else 1))
        extents[longest] //= 2
    # The copy engine only takes rows of whole vectors.
    return extents | {letter: round_up(extents[letter], 16) for letter in "mnk"} if draft.one_in(2) else extents


def _ordered(draft: ProgramBuilder, extents: dict[str, int], letters: str) -> str:
    present = [letter for letter in letters if letter in extents]
    if draft.one_in(2):
        draft.rng.shuffle(present)
    return "".join(present)


def _operand(draft: ProgramBuilder, shape: tuple[int, ...], dtype: str) -> Value:
    if dtype in ("bfloat16", "float16", "float32") and draft.one_in(5):
        return _unpacked(draft, shape, dtype)
    kinds: tuple[Values, ...] = (
        ("integers",) if draft.exact else ("normal", "normal", "positive", "integers", "special")
    )
    array = random_array(draft.rng, shape, dtype, kinds)
    value = draft.argument(array if draft.one_in(4) else replace(array, strides=None, offset=0))
    for _ in range(draft.rng.choice((0, 0, 0, 1, 2)) * ("float8" not in dtype)):
        with contextlib.suppress(Unsuitable):
            changed = draft.assign(draft.rng.choice(_PROLOGUES)(draft, value))
            value = draft.cast(changed, dtype) if changed.shape == shape else value
    return value


def _unpacked(draft: ProgramBuilder, shape: tuple[int, ...], dtype: str) -> Value:
    """Quantised weights, in one of the ways that users spell them."""
    rng, axis = draft.rng, draft.rng.randrange(len(shape))

    def packed(fields: int, element: str) -> Value:
        smaller = (*shape[:axis], shape[axis] // fields, *shape[axis + 1 :])
        return draft.argument(RandomArray(smaller, element, "normal", rng.randrange(100)))

    if shape[axis] % 8 == 0 and draft.one_in(2):
        words = f"jnp.expand_dims({packed(8, rng.choice(('int32', 'uint32')))}, {axis + 1})"
        shifts = f"jnp.arange(0, 32, 4, dtype='uint8').reshape(8{', 1' * (len(shape) - 1 - axis)})"
        weights = f"(({words} >> {shifts}) & 15).astype('int32').reshape({shape}) - {rng.choice((8, 0, 7))}"
    elif shape[axis] % 2 == 0 and draft.one_in(2):
        pairs = packed(2, rng.choice(("uint8", "int8")))
        low = f"{pairs} << 4 >> 4" if pairs.dtype == "int8" else f"{pairs} & 15"
        halves = f"[{low}, {pairs} >> 4]"
        weights = (
            f"jnp.stack({halves}, {axis + 1}).reshape({shape})"
            if draft.one_in(2)
            else f"jnp.concatenate({halves}, {axis})"
        )
    else:
        weights = packed(1, rng.choice(("int8", "int8", "uint8", "int4"))).name
    value = draft.assign(f"({weights}).astype(jnp.{dtype})")
    scales = draft.fresh(tuple(extent if draft.one_in(2) else 1 for extent in shape), dtype)
    return draft.assign(f"{value} * ({scales} / 64)")
