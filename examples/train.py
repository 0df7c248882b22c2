"""Train a small classifier to tell five spirals apart.

    python examples/train.py [--steps 200] [--explain]

It is plain JAX but for one word: `ft.jit` stands where `jax.jit` would. Without a GPU, the same CUDA kernels run on an
emulator, which shows that they are right and says nothing about their speed.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import fusetrace as ft

CLASSES, WIDTH, BATCH = 5, 64, 128
LEARNING_RATE, MOMENTUM, DROPOUT = 0.05, 0.9, 0.1


def spirals(rng, count):
    labels, radius = rng.integers(CLASSES, size=count), rng.uniform(0.3, 2, count)
    angle = 2 * np.pi * labels / CLASSES + 2 * radius + rng.normal(0, 0.15, count)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1, dtype=np.float32), labels


def init(rng):
    def layer(fan_in, fan_out):
        weight = rng.normal(0, fan_in**-0.5, (fan_in, fan_out))
        return {"weight": jnp.float32(weight), "bias": jnp.float32(rng.normal(0, 1, fan_out))}

    return [layer(2, WIDTH), layer(WIDTH, WIDTH), layer(WIDTH, CLASSES)]


def predict(params, x, dropout_key=None):
    *hidden, last = params
    for layer in hidden:
        x = jax.nn.gelu(jax.nn.standardize(x @ layer["weight"] + layer["bias"]))
    if dropout_key is not None:
        x = jnp.where(jax.random.bernoulli(dropout_key, DROPOUT, x.shape), 0, x / (1 - DROPOUT))
    return x @ last["weight"] + last["bias"]


def cross_entropy(params, points, labels, key):
    log_probabilities = jax.nn.log_softmax(predict(params, points, key))
    return -jnp.take_along_axis(log_probabilities, labels[:, None], 1).mean()


@ft.jit(donate_argnames=("params", "velocity"))
def train_step(params, velocity, points, labels, step):
    key = jax.random.fold_in(jax.random.key(0), step)
    loss, gradients = jax.value_and_grad(cross_entropy)(params, points, labels, key)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradients)
    params = jax.tree.map(lambda p, v: p - LEARNING_RATE * v, params, velocity)
    return params, velocity, loss


@ft.jit
def accuracy(params, points, labels):
    return (predict(params, points).argmax(1) == labels).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--explain", action="store_true", help="describe each kernel of the training step")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    params = init(rng)
    velocity = jax.tree.map(jnp.zeros_like, params)
    test_set = spirals(rng, 1000)

    lowered = train_step.lower(params, velocity, *spirals(rng, BATCH), 0)
    print(f"One step is {len(lowered.kernels)} kernels and {len(lowered.library_calls)} library calls.")
    if options.explain:
        print(lowered.explain())

    for step in range(options.steps):
        params, velocity, loss = train_step(params, velocity, *spirals(rng, BATCH), step)
        if step % 25 == 0:
            print(f"step {step:4}  loss {loss:.3f}")
    print(f"Accuracy on new points: {accuracy(params, *test_set):.1%}")


if __name__ == "__main__":
    main()
