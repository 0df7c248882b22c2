"""Writes docs/coverage.md from the tables that the importer itself uses.

Run `python -m fusetrace.tracer.coverage > docs/coverage.md`.
"""

from collections.abc import Iterable

from fusetrace.ir.dtypes import BOOL, F32, I32, U32
from fusetrace.ir.ops import OPS
from fusetrace.tracer.complex import COMPLEX_RULES
from fusetrace.tracer.opaque import FREE, LIBRARY
from fusetrace.tracer.rules import FAMILIES, TRANSPARENT_RULES

_KINDS = {"floats": F32, "signed integers": I32, "unsigned integers": U32, "booleans": BOOL}

_PAGE = """\
# Coverage

What happens to each JAX primitive. This page is made from the compiler's own tables, by
`python -m fusetrace.tracer.coverage > docs/coverage.md`. Some primitives exist only in some versions of JAX.

## Compiled into our kernels

{ours}

Data movement and indexing take PRNG keys too. `psum`, `pmax` and `pmin` are ours over the axis of a `vmap`, and
library calls across devices. The gamma and Poisson samplers keep JAX's rejection loops, whose bodies are ours.

### The op table

Each row is one expression in CUDA C. A row that is not a JAX primitive is one that the compiler itself introduces.

{ops}

### Complex numbers

These take `complex64` and `complex128`. [numerics.md](numerics.md#complex-numbers) describes their results.

{complex}

### Other libraries' primitives

A primitive whose lowering is `mlir.lower_fun(function)`, or only hands back its operands, is replaced by that
definition. This covers those of Equinox, Lineax and Diffrax. One with a lowering of its own for the CPU or for CUDA, or
whose lowering writes StableHLO or a custom call, is a fallback.

## No work on the device

{free}

## Library calls

XLA runs these by design, on any dtype, and they are listed in `library_calls`. The bodies of control flow are ours,
and so are [thin products](architecture.md#contractions) and [those that we fuse](matmul.md).
[Loops](loops.md) that become one kernel are not listed, nor are small solves and stencils in any loop, and
`sort` and `top_k` only for [very long rows](sorting.md) or complex numbers.

{library}

## Fallbacks

XLA runs everything else. It is listed in `fallbacks`, and `fallback="error"` refuses it.

| What | For example |
| --- | --- |
| A primitive that is not on this page | `rng_bit_generator`, `rng_uniform`, `select_and_scatter` |
| Dtypes of under 4 or of 6 bits, and complex numbers with 16-bit parts | `convert_element_type` to `int2` |
| Keys of a generator other than `threefry2x32` | `random_bits` of an `rbg` key |
| Mutable references that JAX has not already turned into values | `new_ref`, `get`, `swap` |
| A combining function that is more than scalar arithmetic | `reduce` by a function that builds an array |
"""


def coverage_page() -> str:
    ours = {family: [name for name in rules if name not in OPS] for family, rules in FAMILIES.items()}
    ours["elementwise, beyond the op table"] = ours.pop("elementwise")
    free = {"inlined or dropped": TRANSPARENT_RULES, "handed to XLA as annotations": FREE}
    dtypes = {name: ", ".join(kind for kind, dtype in _KINDS.items() if op.supports(dtype)) for name, op in OPS.items()}
    return _PAGE.format(
        ours=_table("Family", "Primitives", ours.items()),
        ops=_table("Operands", "Ops", _grouped(dtypes.items())),
        complex=_names(COMPLEX_RULES),
        free=_table("Treatment", "Primitives", free.items()),
        library=_table("Family", "Primitives", _grouped(LIBRARY.items())),
    )


def _grouped(pairs: Iterable[tuple[str, str]]) -> Iterable[tuple[str, list[str]]]:
    groups: dict[str, list[str]] = {}
    for name, group in pairs:
        groups.setdefault(group, []).append(name)
    return groups.items()


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _table(left: str, right: str, rows: Iterable[tuple[str, Iterable[str]]]) -> str:
    cells = [(title, _names(names)) for title, names in rows]
    return "\n".join(f"| {first} | {second} |" for first, second in [(left, right), ("---", "---"), *cells])


if __name__ == "__main__":
    print(coverage_page(), end="")
