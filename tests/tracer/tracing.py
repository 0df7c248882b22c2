"""Shared by the tracer's tests: import a function, and compare the interpreted graph with JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from fusetrace.compat import open_jaxpr
from fusetrace.ir.interpreter import interpret
from fusetrace.ir.nodes import Call, ControlFlow
from fusetrace.ir.verifier import verify
from fusetrace.testing.checker.oracle import Oracle
from fusetrace.tracer import import_jaxpr


def normal(*shape, dtype=np.float32, seed=0):
    return (4 * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def physical(value):
    value = jnp.asarray(value)
    return jax.random.key_data(value) if jnp.issubdtype(value.dtype, jax.dtypes.prng_key) else value


def trace(fn, *args, wrap_body=None):
    """The verified graph, and the arrays that it closes over, which are its leading inputs."""
    jaxpr, consts = open_jaxpr(jax.make_jaxpr(fn)(*args))
    graph = import_jaxpr(jaxpr, wrap_body=wrap_body)
    verify(graph)
    return graph, consts


def graph_of(fn, *args):
    return trace(fn, *args)[0]


def nodes(graph, kind):
    return [node for node in graph.nodes if isinstance(node, kind)]


def calls(graph, role):
    """The primitives of the calls in that role, those in the bodies of loops and branches included."""
    found = []
    for call in nodes(graph, Call):
        found += [call.primitive] * (call.role == role)
        for body in call.bodies if isinstance(call, ControlFlow) else map(import_jaxpr, call.bind.bodies):
            found += calls(body, role)
    return found


def agrees(fn, *args, exact=True, fallbacks=(), eager=False, wrap_body=None):
    """Asserts that the graph gives JAX's values and has just these fallbacks, and returns it."""
    graph, consts = trace(fn, *args, wrap_body=wrap_body)
    assert calls(graph, "fallback") == list(fallbacks)
    inputs = [physical(value) for value in (*consts, *jax.tree.leaves(args))]
    results = interpret(graph, inputs) if eager else jax.jit(lambda values: interpret(graph, values))(inputs)
    assert [(r.shape, r.dtype) for r in results] == [(graph[o].shape, graph[o].dtype.numpy) for o in graph.outputs]
    objection = Oracle(fn, args, exact=exact).objection_to_values(results)
    assert objection is None, objection
    return graph
