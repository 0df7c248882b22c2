"""Loops and branches of many kinds. Each case names the worker that should run it on a large GPU."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Case(NamedTuple):
    fn: Any
    shapes: tuple
    worker: str

    def arguments(self):
        rng = np.random.default_rng(0)
        return [rng.normal(size=shape).astype(np.float32) for shape in self.shapes]


CASES = {}


def case(worker, *shapes):
    def register(fn):
        CASES[fn.__name__] = Case(fn, shapes, worker)
        return fn

    return register


def with_gradient(fn):
    def loss(*args):
        return sum(jnp.sum(jnp.sin(each)) for each in jax.tree.leaves(fn(*args)))

    return lambda *args: jax.value_and_grad(loss, range(len(args)))(*args)


# Independent members


@case("thread", (), (300,))
def scalar_recurrence(h, xs):
    return lax.scan(lambda h, x: (0.9 * h + x,) * 2, h, xs)


@case("thread", (5, 37), (21, 5, 37))
def elementwise_in_reverse(h, xs):
    last, all_of_them = lax.scan(lambda h, x: (jnp.tanh(h * 0.5 + x),) * 2, jnp.exp(h), xs, reverse=True)
    return last * 2 + h, all_of_them


@case("thread", (70,))
def uneven_trips(x):
    def halvings(x):
        return lax.while_loop(lambda s: s[0] > 1, lambda s: (s[0] / 2, s[1] + 1), (x, 0))

    return jax.vmap(halvings)(jnp.exp(4 * x))


@case("thread", (6, 7))
def whiles_under_two_vmaps(x):
    def count(x):
        inner = lambda y: lax.while_loop(lambda z: z < 3, lambda z: z + 0.75, y)  # noqa: E731
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 0.5, s[1] + inner(s[0])), (x, x))

    return jax.vmap(jax.vmap(count))(x)


@case("thread", (), (3,))
def greeks(spot, market):
    def price(spot, market):
        def step(s, key):
            return s * jnp.exp(0.01 * market[0] + 0.1 * market[1] * jax.random.normal(key, (200,))), None

        return lax.scan(step, jnp.full(200, spot), jax.random.split(jax.random.key(0), 20))[0].mean() * market[2]

    return jax.value_and_grad(price, (0, 1))(spot, market)


@case("thread", (50, 12, 3), (3, 3))
def kalman_like(observations, a):
    def step(state, y):
        mean, covariance = state
        covariance = 0.1 * a @ covariance @ a.T + jnp.eye(3)
        mean = mean + covariance @ (y - mean) / jnp.trace(covariance)
        return (mean, covariance), mean

    return jax.vmap(lambda ys: lax.scan(step, (jnp.zeros(3), jnp.eye(3)), ys))(observations)


@case("thread", (40, 30), (40, 25))
def walks_in_tables(tables, moves):
    def walk(table, moves):
        def step(state, move):
            table, place = state
            place = (place + (move * 5).astype(int)) % 30
            return (table.at[place].add(move), place), table[place]

        return lax.scan(step, (table, 0), moves)

    return jax.vmap(walk)(tables, moves)


@case("thread", (45,), (45,))
def switches_and_swaps(a, b):
    def body(i, state):
        a, b = state
        arms = [lambda: (b, a), lambda: (lax.fori_loop(0, 5, lambda _, x: jnp.sin(x), a), b), lambda: (a + b, a)]
        return lax.switch(i % 3, arms)

    return lax.fori_loop(0, 8, body, (a, b))


@case("thread", (33,), ())
def no_trips(x, limit):
    return lax.while_loop(lambda s: s[0] < -jnp.abs(limit), lambda s: (s[0] + 1, s[1] * 2), (0.0, x))


@case("thread", (40, 5), (9, 40, 5))
def prefixes_and_extremes(h, xs):
    def step(h, x):
        h = jnp.cumsum(h, 1) * 0.25 + x
        return h, (h.argmax(1), h.max(1))

    return lax.scan(step, h, xs)


# Members that a block shares


def rnn(h, xs, w):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w / 8 + x),) * 2, h, xs)


case("block", (3, 72), (7, 3, 72), (72, 72))(rnn)
CASES["rnn_gradient"] = Case(with_gradient(rnn), ((3, 40), (6, 3, 40), (40, 40)), "block")


@case("block", (4, 200))
def diffusions(u):
    return lax.fori_loop(0, 9, lambda _, u: u + 0.2 * (jnp.roll(u, 1, 1) - 2 * u + jnp.roll(u, -1, 1)), u)


@case("block", (50, 50), (11, 50))
def viterbi(transitions, emissions):
    def step(best, emission):
        scores = best[:, None] + transitions
        return jax.nn.log_softmax(scores.max(0) + emission), scores.argmax(0)

    return lax.scan(step, jnp.zeros(50), emissions)


@case("block", (2, 20, 20))
def elimination(a):
    def step(k, a):
        return a.at[:, k].set(0).at[k].set(a[k]) - 0.01 * jnp.outer(a[:, k], a[k])

    return jax.vmap(lambda a: lax.fori_loop(0, 20, step, a))(a)


@case("block", (12, 90))
def table_of_shifted_rows(costs):
    def fill(i, table):
        return table.at[i].set(costs[i] + jnp.minimum(table[i - 1], jnp.roll(table[i - 1], 1)))

    return lax.fori_loop(1, 12, fill, jnp.zeros((12, 90)))


@case("block", (300,), (8, 300))
def histograms(x, noise):
    def step(counts, row):
        bins = jnp.clip((x + row) * 4 + 10, 0, 19).astype(int)
        return counts.at[bins].add(1), jnp.cumsum(counts)

    return lax.scan(step, jnp.zeros(20, int), noise)


# Trips that need the whole grid


@case("grid", (150, 140))
def jacobi_until_converged(p):
    def sweep(state):
        p, _, count = state
        new = p.at[1:-1, 1:-1].set((p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4)
        return new, jnp.abs(new - p).max(), count + 1

    return lax.while_loop(lambda s: s[1] > 0.3, sweep, (p, jnp.inf, 0))


@case("grid", (400, 400), (400,))
def conjugate_gradients(a, b):
    a = (a + a.T) / 100 + 2 * jnp.eye(400)
    return jax.scipy.sparse.linalg.cg(lambda v: a @ v, b, maxiter=4, tol=0)[0]


@case("block", (90, 12), (90,))
def gradient_descent(x, y):
    def step(w, _):
        loss, gradient = jax.value_and_grad(lambda w: jnp.mean(jnp.square(jnp.tanh(x @ w) - y)))(w)
        return w - 0.1 * gradient, loss

    return lax.scan(step, jnp.zeros(12), length=5)


@case("grid", (60000, 2))
def branch_on_any(y):
    def step(state):
        y, count = state
        y = lax.cond(jnp.any(y > 3), lambda: lax.fori_loop(0, 3, lambda _, y: y * 0.9, y), lambda: y[:, ::-1] - 0.1)
        return y, count + 1

    return lax.while_loop(lambda s: jnp.any(s[0] > 2.5), step, (y, 0))
