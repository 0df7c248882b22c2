"""Equations that JAX runs: which of them are XLA's by design, and how they enter the graph."""

from typing import Any, Literal

from fusetrace.ir.dtypes import NO_VALUE
from fusetrace.ir.nodes import Call, Result
from fusetrace.ir.pairs import complex_positions
from fusetrace.tracer.avals import FLOAT0, HANDLE, physical_dtype, physical_shape
from fusetrace.tracer.equation import Equation
from fusetrace.tracer.rebind import Rebind

BODY_PARAMS = {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
}
"""The parameters of each control-flow primitive that hold jaxprs for us to compile."""

_LIBRARY_NAMES = {
    "matrix products": """dot_general ragged_dot_general scaled_dot scaled_matmul scaled_matmul_wrapper
        symmetric_product""",
    "convolution": "conv_general_dilated",
    "cuDNN": """cudnn_fusion dot_product_attention_fwd dot_product_attention_fwd_wrapper dot_product_attention_bwd
        dot_product_attention_bwd_wrapper dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper""",
    "Fourier transforms": "fft",
    "decompositions and solves": """cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu
        lu_pivots_to_permutation ormqr qr schur svd triangular_solve tridiagonal tridiagonal_solve""",
    "sorting": "sort top_k approx_top_k",
    "collectives": """all_gather all_gather_invariant all_gather_reduced all_to_all axis_index pbroadcast
        pbroadcast_dynamic pmax pmax_scatter pmin pmin_scatter ppermute precv psend psum psum_invariant pxor
        ragged_all_to_all reduce_scatter unreduced_pmax unreduced_pmin unreduced_psum unreduced_reduce_scatter""",
    "callbacks": "buffer_callback debug_callback debug_print inspect_sharding io_callback pure_callback",
    "foreign custom calls": "call_exported call_tf custom_partitioning ffi_call pallas_call triton_kernel_call",
    "control flow": " ".join(BODY_PARAMS),
}
LIBRARY = {name: family for family, names in _LIBRARY_NAMES.items() for name in names.split()}
"""The family of each primitive that XLA runs by design."""

ROUNDING_FAMILIES = ("matrix products", "convolution", "cuDNN", "Fourier transforms", "decompositions and solves")
"""Those whose rounding errors depend on the algorithm that a device's library picks."""

_FREE_NAMES = """after_all create_token dce_sink device_put layout_constraint mesh_cast optimization_barrier
    platform_index preduced reduced_vary_cast reduced_vary_cast_p relayout reshard sharding_constraint
    vary_unreduced_cast vary_unreduced_cast_p with_memory_space_constraint"""
FREE = frozenset(_FREE_NAMES.split())
"""Annotations, which compute nothing."""


def import_opaque(equation: Equation, reason: str) -> list[int]:
    """A call that binds the equation again in JAX. `reason` says why no rule took it."""
    eqn, importer = equation.eqn, equation.importer
    role, reason = _role(equation, reason)
    call = Call(
        shape=(),
        dtype=NO_VALUE,
        operands=equation.operands,
        primitive=equation.name,
        role=role,
        params=importer.describer.params(eqn.params),
        serial=next(importer.serials),
        effectful=any(map(_is_side_effect, eqn.effects)),
        reason=reason,
        complex_operands=complex_positions(atom.aval for atom in eqn.invars),
        bind=Rebind.of(eqn, BODY_PARAMS.get(equation.name, ()) if role == "library" else (), importer.wrap_body),
    )
    operands = (importer.builder.add(call),)
    return [
        importer.builder.add(
            Result(shape=physical_shape(var.aval), dtype=physical_dtype(var.aval), operands=operands, position=position)
        )
        for position, var in enumerate(eqn.outvars)
    ]


def _role(equation: Equation, reason: str) -> tuple[Literal["library", "fallback", "free"], str]:
    eqn = equation.eqn
    if equation.name in BODY_PARAMS and any(physical_dtype(atom.aval) == HANDLE for atom in eqn.invars):
        return "fallback", "its body uses a mutable reference"
    if equation.name in LIBRARY:
        return "library", ""
    if equation.name in FREE or {physical_dtype(var.aval) for var in eqn.outvars} == {FLOAT0}:
        return "free", ""
    return "fallback", reason


def _is_side_effect(effect: Any) -> bool:
    """JAX also records the use of a mesh axis as an effect, though that neither orders a call nor keeps it alive."""
    return type(effect).__name__ != "NamedAxisEffect"
