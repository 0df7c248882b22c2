"""The time to lower: how it grows with the number of layers, and what it is for given programs. It needs no GPU."""

import argparse
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

import fusetrace as ft
from benchmarks.kernels.workloads import layer_norm
from benchmarks.whole_programs.comparison import build
from benchmarks.whole_programs.measure_programs import NAMES

Program = tuple[Callable, tuple]

ROWS = Spec((512, 256), jnp.float32)
VECTOR = Spec((256,), jnp.float32)


def mlp_gradient(layers: int) -> Program:
    def loss(params, x):
        for matrix, weight, bias in params:
            x += jax.nn.gelu(layer_norm(x, weight, bias) @ matrix)
        return x.sum()

    return jax.grad(loss), ([(Spec((256, 256), jnp.float32), VECTOR, VECTOR)] * layers, ROWS)


def norms(layers: int) -> Program:
    """With no matmul, nothing but the segmenter ends a kernel."""

    def fn(params, x):
        for weight, bias in params:
            x += jax.nn.gelu(layer_norm(x, weight, bias))
        return x

    return fn, ([(VECTOR, VECTOR)] * layers, ROWS)


def norms_gradient(layers: int) -> Program:
    fn, args = norms(layers)
    return jax.grad(lambda *args: fn(*args).sum()), args


def row_updates(layers: int) -> Program:
    def fn(x, y):
        for row in range(layers):
            x = x.at[row].set(x[row - 1] * 2 + y)
        return x

    return fn, (Spec((4096, 256), jnp.float32), VECTOR)


FAMILIES = {family.__name__: family for family in (mlp_gradient, norms, norms_gradient, row_updates)}


def alternating_softmaxes() -> Program:
    def fn(x):
        for layer in range(40):
            x = jax.nn.log_softmax(x, layer % 2)
        return x

    return fn, (Spec((512, 512), jnp.float32),)


def gradient_of_a_group_norm() -> Program:
    import flax.linen as nn

    norm, x = nn.GroupNorm(32, dtype=jnp.bfloat16), Spec((16, 64, 64, 320), jnp.bfloat16)

    def backward(params, x, dy):
        return jax.vjp(lambda params, x: nn.silu(norm.apply(params, x)), params, x)[1](dy)

    return backward, (jax.eval_shape(norm.init, jax.random.key(0), x), x, x)


SMALL_PROGRAMS = {make.__name__: make for make in (alternating_softmaxes, gradient_of_a_group_norm)}
"""These are also timed under XLA for the CPU. Ours should take at most 6 times as long."""


def whole_program(name: str) -> Program:
    """With the types of its arguments."""
    functions = []

    def arguments():
        fn, args = build(name, tiny=False)
        functions.append(fn)
        return args

    args = jax.eval_shape(arguments)
    return functions[0], args


def seconds_under_xla(program: Program) -> float:
    fn, args = program
    start = time.process_time()
    jax.jit(functools.partial(fn)).lower(*args).compile()
    return time.process_time() - start


def time_programs(names: list[str]) -> None:
    seconds_to_lower((jax.nn.softmax, (ROWS,)))  # The first includes importing the compiler.
    print("| Program | Seconds to lower | Seconds for XLA to compile |\n| --- | ---: | ---: |")
    for name in names:
        program = SMALL_PROGRAMS[name]() if name in SMALL_PROGRAMS else whole_program(name)
        xla = f"{seconds_under_xla(program):.2f}" if name in SMALL_PROGRAMS else ""
        print(f"| {name} | {seconds_to_lower(program):.2f} | {xla} |", flush=True)


def equations(program: Program) -> int:
    fn, args = program
    return len(jax.make_jaxpr(fn)(*args).eqns)


def seconds_to_lower(program: Program) -> float:
    fn, args = program
    start = time.process_time()
    ft.jit(fn, fallback="error").lower(*args, target="sm_90")
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lowering", description=__doc__)
    parser.add_argument("--equations", type=int, default=20_000, help="about how many the larger program has")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a whole program, {' or '.join(SMALL_PROGRAMS)}")
    options = parser.parse_args()
    if unknown := set(options.names) - {*SMALL_PROGRAMS, *NAMES}:
        parser.error(f"there is no program named {', '.join(sorted(unknown))}")
    jax.config.update("jax_platforms", "cpu")
    if options.names:
        time_programs(options.names)
    else:
        time_families(options.equations)


def time_families(most: int) -> None:
    print("| Program | Layers | Equations | Seconds | With ten times the layers | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, family in FAMILIES.items():
        layers = max(1, most // equations(family(10)))
        small, large = seconds_to_lower(family(layers)), seconds_to_lower(family(10 * layers))
        row = f"{layers} | {equations(family(layers)):,} | {small:.1f} | {large:.1f} | {large / small:.1f}"
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
