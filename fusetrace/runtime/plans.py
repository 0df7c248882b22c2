"""Finished plans in the disk cache, so that a later process need not run the passes."""

import hashlib
import pickle
import sys
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

from fusetrace.ir.dot_general import DotGeneral
from fusetrace.ir.nodes import Call, Graph, all_nodes, with_calls
from fusetrace.ir.plan import Plan
from fusetrace.ir.target import Target
from fusetrace.runtime import cache

_FORMAT = 2
_COMPILER_FOLDERS = ("ir", "passes", "codegen")


def fetch(graph: Graph, target: Target, compile_plan: Callable[[], Plan]) -> Plan:
    """What `compile_plan` returns, which must be the default pipeline's plan for this graph and target.

    A call holds JAX objects that cannot be stored. No pass looks at them, so they are taken from `graph` again.
    """

    def build() -> bytes:
        # Every kernel's source repeats the prelude, so even the quickest compression saves most of the space.
        return zlib.compress(pickle.dumps(_with_binds(compile_plan(), lambda call: None)), level=1)

    # Unlike equality, a graph's repr takes in the user's lines, which the kernels' sources quote.
    stored = cache.fetch(("plan", _FORMAT, _COMPILER, target, target.costs, graph), build, in_memory=False)
    binds = {node.serial: node.bind for node in all_nodes(graph) if isinstance(node, Call)}
    return _with_binds(pickle.loads(zlib.decompress(stored)), lambda call: binds[call.serial])


def _with_binds(plan: Plan, bind_of: Callable[[Call], Any]) -> Plan:
    def rebound(call: Call) -> Call:
        # Our own kernels are plain data, as are the calls of matrix products that the passes make.
        is_plain = call.role == "kernel" or isinstance(call.bind, DotGeneral)
        return call if is_plain else replace(call, bind=bind_of(call))

    bodies = {node: tuple(_with_binds(each, bind_of) for each in plans) for node, plans in plan.bodies.items()}
    return replace(plan, graph=with_calls(plan.graph, rebound), bodies=bodies)


def _identify_compiler(package: Path) -> tuple[object, ...]:
    """All that decides a plan besides its graph and target."""
    code = hashlib.sha256((package / "pipeline.py").read_bytes())
    for folder in _COMPILER_FOLDERS:
        for path in sorted(path for path in (package / folder).rglob("*.*") if path.parent.name != "__pycache__"):
            if path.is_file():
                code.update(path.name.encode() + path.read_bytes())
    return code.hexdigest(), sys.version_info[:2], jax.__version__, np.__version__, ml_dtypes.__version__


# Read now, so that it describes the code that is running even if an upgrade replaces the files later.
_COMPILER = _identify_compiler(Path(__file__).parents[1])
