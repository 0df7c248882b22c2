"""Random bits. JAX's own Threefry functions are traced down to the hash, so the bits are JAX's in either layout."""

from collections.abc import Sequence

from fusetrace import compat
from fusetrace.compat import key_implementation
from fusetrace.ir.builder import Builder
from fusetrace.ir.dtypes import U32, U64
from fusetrace.ir.index import flatten
from fusetrace.ir.nodes import coordinates
from fusetrace.tracer.elementwise import stretch
from fusetrace.tracer.equation import Equation, Inexpressible, Rule


def key_operation(b: Builder, eq: Equation) -> Sequence[int]:
    generator = eq.params["impl"] if eq.name == "random_seed" else key_implementation(eq.operand_aval(0))
    if generator.name != "threefry2x32":
        raise Inexpressible(f"kernels have no {generator.name} generator, only threefry2x32")
    return eq.decompose(compat.on_key_words(eq.eqn, generator), eq.operands)


def threefry(b: Builder, eq: Equation) -> list[int]:
    return _halves(b, b.map("threefry", *(stretch(b, operand, eq.shape) for operand in eq.operands), dtype=U64))


def counters(b: Builder, eq: Equation) -> list[int]:
    """The high and low words of each element's row-major position."""
    position = flatten(coordinates(eq.shape), eq.shape)
    if position.high < 2**32:
        return [b.constant(0, eq.shape, U32), b.iota(eq.shape, position, U32)]
    return _halves(b, b.iota(eq.shape, position, U64))


def _halves(b: Builder, wide: int) -> list[int]:
    return [b.convert(b.map("shift_right_logical", wide, b.full_like(wide, 32)), U32), b.convert(wide, U32)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("random_gamma", "random_poisson"), key_operation),
    **dict.fromkeys(("random_bits", "random_fold_in", "random_seed", "random_split", "raw_bits"), key_operation),
    "iota_2x32_shape": counters,
    "threefry2x32": threefry,
}
