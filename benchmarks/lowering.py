"""How the time to lower grows with the number of layers. It needs no GPU: `python -m benchmarks.lowering`."""

import argparse
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Spec

import fusetrace as ft
from benchmarks.kernels.workloads import layer_norm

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
    most = parser.parse_args().equations
    print("| Program | Layers | Equations | Seconds | With ten times the layers | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, family in FAMILIES.items():
        layers = max(1, most // equations(family(10)))
        small, large = seconds_to_lower(family(layers)), seconds_to_lower(family(10 * layers))
        row = f"{layers} | {equations(family(layers)):,} | {small:.1f} | {large:.1f} | {large / small:.1f}"
        print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()
