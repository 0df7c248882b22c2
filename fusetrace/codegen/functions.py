"""The C for graphs of scalars: reducers, and the combiners of scatters."""

import zlib
from collections.abc import Iterator, Sequence

from fusetrace.codegen.scalar import expression, literal
from fusetrace.ir.nodes import Constant, Graph, Map, Reducer


def _fingerprint(body: Graph, constants: Sequence[Constant] = ()) -> str:
    """Tells apart the bodies that share a name. It depends on nothing but their content."""
    content = [
        (node.dtype.short, node.operands, (node.op, node.attrs) if isinstance(node, Map) else getattr(node, "bits", 0))
        for node in (*body.nodes, *constants)
    ]
    return f"{zlib.crc32(repr((content, body.outputs)).encode()):08x}"


def reducer_name(reducer: Reducer) -> str:
    stem = "".join(filter(str.isalnum, reducer.name.title()))
    return f"{stem}_{reducer.identities[0].dtype}_{_fingerprint(reducer.body, reducer.identities)}"


def combiner_name(combiner: Graph) -> str:
    return f"combine_{_fingerprint(combiner)}"


def _evaluate(body: Graph, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The statements, and the atoms of the outputs."""
    atoms, lines = list(arguments), []
    for node_id, node in enumerate(body.nodes[len(atoms) :], start=len(atoms)):
        if isinstance(node, Constant):
            atoms.append(literal(node.bits, node.dtype))
            continue
        assert isinstance(node, Map)
        dtypes = [body[operand].dtype for operand in node.operands]
        text = expression(node.op, [atoms[operand] for operand in node.operands], dtypes, node.dtype, node.attrs)
        lines.append(f"const {node.dtype.register} t{node_id} = {text};")
        atoms.append(f"t{node_id}")
    return lines, [atoms[output] for output in body.outputs]


def define_combiner(combiner: Graph) -> Iterator[str]:
    register = combiner[0].dtype.register
    lines, (result,) = _evaluate(combiner, ["old", "update"])
    yield f"DEVICE {register} {combiner_name(combiner)}({register} old, {register} update) {{"
    yield from (f"  {line}" for line in lines)
    yield f"  return {result};"
    yield "}"


def define_reducer(reducer: Reducer) -> Iterator[str]:
    dtypes = [identity.dtype for identity in reducer.identities]
    fields = [f"v{number}" for number in range(len(dtypes))]
    # One commutative op gives the same bits in either order.
    is_symmetric = len(dtypes) == 1 and len(reducer.body.nodes) == 3
    identities = ", ".join(literal(identity.bits, identity.dtype) for identity in reducer.identities)
    yield f"struct {reducer_name(reducer)} {{"
    members = " ".join(f"{dtype.register} {field};" for dtype, field in zip(dtypes, fields, strict=True))
    yield f"  struct State {{ {members} }};"
    yield f"  static constexpr int words = {reducer.words};"
    yield f"  static constexpr bool symmetric = {str(is_symmetric).lower()};"
    yield f"  static DEVICE State identity() {{ return {{{identities}}}; }}"
    for name, body in (("combine", reducer.body), ("combine_ascending", reducer.ascending)):
        if body is not None:
            lines, results = _evaluate(body, [f"{side}.{field}" for side in ("left", "right") for field in fields])
            yield f"  static DEVICE State {name}(State left, State right) {{"
            yield from (f"    {line}" for line in lines)
            yield f"    return {{{', '.join(results)}}};"
            yield "  }"
    visits = " ".join(f"visit(state.{field});" for field in fields)
    yield f"  template <class Visit> static DEVICE void fields(State& state, Visit visit) {{ {visits} }}"
    yield "};"
