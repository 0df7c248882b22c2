"""`check`: run a function through fusetrace, and hold its results to the accuracy promise."""

import inspect
import types
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import jax

from fusetrace.errors import FusetraceError
from fusetrace.frontend.jit import Jitted, jit
from fusetrace.frontend.options import Options, as_target
from fusetrace.frontend.stages.lowered import Lowered
from fusetrace.testing.checker.blame import blame
from fusetrace.testing.checker.oracle import Oracle


class MismatchError(FusetraceError, AssertionError):
    """fusetrace and JAX disagree by more than the accuracy promise allows."""


def check(fn: Callable[..., Any], *args: Any, exact: bool = False, **jit_options: Any) -> Any:
    """Returns `fusetrace.jit(fn, **jit_options)(*args)`, having compared it with JAX on the CPU.

    Args:
        fn: The function. It is called several times. One from `fusetrace.jit` brings its options, but for `fallback`.
        *args: Its arguments. A NumPy array's layout is part of the test.
        exact: Require every bit to equal `jax.jit`'s, except that all NaNs count as one.
        **jit_options: The options of `fusetrace.jit`. Here `fallback` is "error" unless given.

    Raises:
        MismatchError: Says which result is wrong, by how much, and which pass or kernel first gets it wrong.
    """
    if any(isinstance(leaf, jax.ref.Ref) for leaf in jax.tree.leaves(args)):
        raise TypeError("check calls the function several times, so it takes no Ref: make the Ref inside the function")
    if isinstance(fn, types.MethodType) and isinstance(fn.__func__, Jitted):
        return check(fn.__func__, fn.__self__, *args, exact=exact, **jit_options)
    if isinstance(fn, Jitted):
        return check(fn._fn, *args, exact=exact, **_options_of(fn) | jit_options)
    return _run_and_judge(jit(fn, **{"fallback": "error", **jit_options}), fn, args, exact, jit_options)


def check_and_lower(fn: Callable[..., Any], args: Sequence[Any], **jit_options: Any) -> Lowered:
    """`check`, and the stages of what was checked, without running the passes again."""
    jitted = jit(fn, fallback="error", **jit_options)
    _run_and_judge(jitted, fn, args, False, jit_options)
    with _full_precision_matmuls():
        return jitted.lower(*args)


def _options_of(jitted: Jitted) -> dict[str, Any]:
    own = jitted._options
    return {
        "backend": own.backend,
        "target": own.target,
        "pipeline": own.pipeline,
        "matmul": own.matmul,
        "autotune": own.tuning_file or False,
        **jitted._jax_options,
    }


def _full_precision_matmuls() -> Any:
    """By default a GPU multiplies float32 matrices with 10 bits of mantissa, which is no fault of ours."""
    return jax.default_matmul_precision("highest")


def _run_and_judge(
    jitted: Jitted, fn: Callable[..., Any], args: Sequence[Any], exact: bool, jit_options: dict[str, Any]
) -> Any:
    dynamic_fn, dynamic_args = _fix_static_arguments(fn, args, jit_options)
    oracle = Oracle(dynamic_fn, dynamic_args, exact=exact)
    donating = any(name.startswith("donate") for name in jit_options)
    undonated = jax.tree.map(lambda x: x.copy() if donating and isinstance(x, jax.Array) else x, dynamic_args)
    with _full_precision_matmuls():
        results = jitted(*args)
        if problem := oracle.objection(results):
            backend, target = jit_options.get("backend", "auto"), as_target(jit_options.get("target"))
            options = Options(
                backend, "allow", target, jit_options.get("pipeline"), matmul=jit_options.get("matmul", "auto")
            )
            raise MismatchError(f"{problem}.\n{blame(dynamic_fn, undonated, options, oracle)}")
    if problem := oracle.objection_to_arguments(dynamic_args):
        raise MismatchError(f"{problem}.")
    return results


def _fix_static_arguments(
    fn: Callable[..., Any], args: Sequence[Any], jit_options: dict[str, Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """`fn` as a function of its other arguments, and those arguments."""
    numbers, names = (jit_options.get(option) for option in ("static_argnums", "static_argnames"))
    static = {number % len(args) for number in _as_tuple(numbers)}
    if names:
        static |= {at for at, name in enumerate(inspect.signature(fn).parameters) if name in _as_tuple(names)}
    if not static:
        return fn, list(args)

    def dynamic_fn(*dynamic_args: Any) -> Any:
        supply = iter(dynamic_args)
        return fn(*(arg if position in static else next(supply) for position, arg in enumerate(args)))

    return dynamic_fn, [arg for position, arg in enumerate(args) if position not in static]


def _as_tuple(option: Any) -> tuple[Any, ...]:
    return (option,) if isinstance(option, Integral | str) else tuple(option or ())
