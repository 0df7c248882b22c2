"""Programs that are mostly one loop of short trips: simulation, inference, reinforcement learning and solvers.

``fn, args = PROGRAMS[name](tiny=False)``, as in programs.py. No trajectory is long enough to be chaotic.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.whole_programs.programs import Rand

PROGRAMS: dict[str, Callable] = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


@program
def moving_average(tiny=False):
    """One scalar recurrence."""
    return lambda xs: lax.scan(lambda h, x: (0.99 * h + 0.01 * x,) * 2, 0.0, xs), (Rand().normal(9 if tiny else 2000),)


@program
def escape_times(tiny=False):
    """The Mandelbrot set: a `while` under `vmap`, with very uneven trips."""
    n = 4 if tiny else 512

    def escape(re, im):
        def step(state):
            x, y, count = state
            return x * x - y * y + re, 2 * x * y + im, count + 1

        return lax.while_loop(lambda s: (s[0] ** 2 + s[1] ** 2 < 4) & (s[2] < 64), step, (0.0, 0.0, 0))[2]

    return jax.vmap(jax.vmap(escape, (0, None)), (None, 0)), (jnp.linspace(-2, 1, n), jnp.linspace(-1, 1, n))


@program
def cartpole_rollouts(tiny=False):
    """4,096 environments under a small policy for 100 steps, and then their discounted returns."""
    envs, steps, hidden = (3, 4, 4) if tiny else (4096, 100, 32)
    r = Rand()

    def rollout(w1, w2, state, key):
        def step(state, key):
            _, speed, angle, spin = state
            force = jnp.tanh(jnp.tanh(state @ w1) @ w2) + 0.1 * jax.random.normal(key)
            turning = 9.8 * jnp.sin(angle) - force * jnp.cos(angle)
            return state + 0.002 * jnp.stack([speed, force - 0.05 * turning, spin, turning]), jnp.cos(angle)

        _, rewards = lax.scan(step, state, jax.random.split(key, steps))
        return lax.scan(lambda total, reward: (reward + 0.99 * total,) * 2, 0.0, rewards, reverse=True)[1]

    keys = jax.random.split(jax.random.key(0), envs)
    return jax.vmap(rollout, (None, None, 0, 0)), (r.weight(4, hidden), r.normal(hidden), r.normal(envs, 4), keys)


@program
def kalman_filters(tiny=False):
    """The likelihood of 2,048 series under a model with four states, and its gradient."""
    series, steps = (3, 4) if tiny else (2048, 200)
    r = Rand()

    def likelihood(a, h, ys):
        def step(state, y):
            mean, covariance = a @ state[0], a @ state[1] @ a.T + 0.1 * jnp.eye(4)
            variance, error = h @ covariance @ h + 1, y - h @ mean
            gain = covariance @ h / variance
            state = mean + gain * error, covariance - jnp.outer(gain, gain) * variance
            return state, jnp.log(variance) + error**2 / variance

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)[1].sum()

    def loss(a, h, ys):
        return jax.vmap(likelihood, (None, None, 0))(a, h, ys).mean()

    return jax.value_and_grad(loss, (0, 1)), (r.normal(4, 4, scale=0.3), r.normal(4), r.normal(series, steps))


@program
def hidden_markov(tiny=False):
    """The forward algorithm in log space, for 128 sequences and 64 states."""
    batch, steps, states = (2, 3, 4) if tiny else (128, 256, 64)
    r = Rand()

    def forward(transitions, emissions):
        def step(alpha, emission):
            return jax.nn.logsumexp(alpha[:, None] + transitions, 0) + emission, None

        return jax.nn.logsumexp(lax.scan(step, jnp.zeros(states), emissions)[0])

    return jax.vmap(forward, (None, 0)), (r.normal(states, states), r.normal(batch, steps, states))


@program
def small_gru(tiny=False):
    """A GRU of 64 units over 256 steps, forward and backward."""
    steps, batch, width = (3, 2, 4) if tiny else (256, 32, 64)
    r = Rand()

    def loss(w, xs):
        def step(h, x):
            (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h @ w[1], 3, -1)
            z = jax.nn.sigmoid(xz + hz)
            return ((1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h,) * 2

        return jnp.square(lax.scan(step, jnp.zeros((batch, width)), xs @ w[0])[1]).mean()

    return jax.value_and_grad(loss), (r.weight(2, width, 3 * width), r.normal(steps, batch, width))


@program
def metropolis_chains(tiny=False):
    """256 random walks of 500 steps in 40 dimensions."""
    chains, steps, dimensions = (2, 3, 4) if tiny else (256, 500, 40)

    def chain(x, key):
        def step(x, key):
            key_move, key_accept = jax.random.split(key)
            new = x + 0.2 * jax.random.normal(key_move, x.shape)
            gain = (jnp.sum(x * x) - jnp.sum(new * new)) / 2
            return jnp.where(jnp.log(jax.random.uniform(key_accept)) < gain, new, x), x[0]

        return lax.scan(step, x, jax.random.split(key, steps))[1].mean()

    return jax.vmap(chain), (Rand().normal(chains, dimensions), jax.random.split(jax.random.key(0), chains))


@program
def heat_equation(tiny=False):
    """500 steps of a five-point stencil on 512 x 512 points."""
    n, steps = (6, 3) if tiny else (512, 500)

    def step(_, u):
        return u + 0.1 * (sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u)

    return lambda u: lax.fori_loop(0, steps, step, u), (Rand().normal(n, n),)


@program
def poisson_cg(tiny=False):
    """A screened Poisson equation on 256 x 256 points, by JAX's conjugate gradients."""
    n = 6 if tiny else 256

    def operator(u):
        padded = jnp.pad(u, 1)
        return 4.01 * u - padded[2:, 1:-1] - padded[:-2, 1:-1] - padded[1:-1, 2:] - padded[1:-1, :-2]

    return lambda b: jax.scipy.sparse.linalg.cg(operator, b, tol=1e-4)[0], (Rand().normal(n, n),)


@program
def logistic_descent(tiny=False):
    """300 steps of gradient descent with momentum on a logistic regression of 10,000 rows."""
    rows, columns, steps = (8, 3, 3) if tiny else (10_000, 32, 300)
    r = Rand()

    def fit(x, y):
        def step(state, _):
            loss, gradient = jax.value_and_grad(lambda w: jax.nn.softplus(-y * (x @ w)).mean())(state[0])
            velocity = 0.9 * state[1] + gradient
            return (state[0] - 0.05 * velocity, velocity), loss

        (w, _), losses = lax.scan(step, (jnp.zeros(columns),) * 2, length=steps)
        return w, losses

    return fit, (r.normal(rows, columns), jnp.sign(r.normal(rows)))
