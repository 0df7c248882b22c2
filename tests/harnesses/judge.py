"""Run cases through fusetrace, and say of each whether it matched and who computed it."""

import warnings
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

import fusetrace as ft
from fusetrace.testing.checker.oracle import Oracle
from fusetrace.testing.checker.xla import WITHOUT_YNNPACK

PASSING = ("identical", "accurate")
FAILING = ("mismatch", "error")


@dataclass(frozen=True)
class Outcome:
    name: str
    group: str
    verdict: str
    """"identical" to `jax.jit` in every bit, "accurate" by the promise, "mismatch", "error", or "refused" by JAX."""
    route: str = ""
    """The first that applies of "fallback", "library" and "compiled"."""
    kernels: int = 0
    fallbacks: tuple[str, ...] = ()
    complaint: str = ""


def judge(cases):
    """An outcome for each case.

    Each goes through `fusetrace.jit` on its own. They share one XLA executable, and so do their references, because
    making an executable costs more than most cases do.
    """
    fns, args = [case.fn for case in cases], [case.make_args() for case in cases]
    jitted = [ft.jit(fn) for fn in fns]
    verdict = "refused"
    try:
        with warnings.catch_warnings(), jax.default_matmul_precision("highest"):
            warnings.simplefilter("ignore")
            # Under fallback="allow", a fault in the compiler is only a warning, and XLA's results would match.
            warnings.filterwarnings("error", module="fusetrace", category=RuntimeWarning, message="(?s).*XLA runs")
            expected = _run_together(fns, args)
            verdict = "error"
            results = _run_together(jitted, args)
            return [_outcome(*parts) for parts in zip(cases, jitted, args, results, expected, strict=True)]
    except Exception as error:
        if len(cases) > 1:
            return [outcome for case in cases for outcome in judge([case])]
        return [Outcome(cases[0].name, cases[0].group, verdict, complaint=f"{type(error).__name__}: {error}"[:1000])]


def _run_together(fns, args):
    def together(args):
        return [fn(*own) for fn, own in zip(fns, args, strict=True)]

    return jax.block_until_ready(jax.jit(together, compiler_options=WITHOUT_YNNPACK)(args))


def _outcome(case, jitted, args, results, expected):
    lowered = jitted.lower(*jax.tree.map(jax.typeof, args))
    verdict, complaint = "identical", ""
    if _fingerprint(results) != _fingerprint(expected):
        complaint = Oracle(case.reference, args).objection(results) or ""
        verdict = "mismatch" if complaint else "accurate"
    route = "fallback" if lowered.fallbacks else "library" if lowered.library_calls else "compiled"
    fallbacks = tuple(sorted(set(lowered.fallbacks)))
    return Outcome(case.name, case.group, verdict, route, len(lowered.kernels), fallbacks, complaint)


def _fingerprint(tree):
    """Equal for results of the same structure, types and bits."""

    def bits(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype, jax.typeof(leaf).weak_type, bits(leaf)) for leaf in leaves]
