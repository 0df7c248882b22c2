"""Whole models, as their libraries' users write them, with no fallback allowed."""

import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import fusetrace as ft
from benchmarks.whole_programs.models import MODELS
from fusetrace.testing import check

TOLERANCE = 1e-4
VOCABULARY, WIDTH, LAYERS, DROPOUT = 37, 16, 3, 0.25
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 9))


@pytest.fixture(autouse=True)
def full_precision_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


def with_both_jits(fn, *args):
    # The reference runs once, so optimising its machine code would only cost time.
    reference = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 0})
    return ft.jit(fn, fallback="error")(*args), reference(*args)


def assert_each_leaf_is_close(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    distances = {
        jax.tree_util.keystr(path): np.linalg.norm(np.asarray(ours) - np.asarray(theirs)) / np.linalg.norm(theirs)
        for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True)
    }
    assert distances
    assert {name: distance for name, distance in distances.items() if not distance <= TOLERANCE} == {}


def next_token_loss(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_gradients_of_a_benchmark_model(name, monkeypatch):
    # A trace that decays at once keeps the gradients, before any clipping, in the optimiser's state.
    chain = optax.chain
    monkeypatch.setattr(optax, "chain", lambda *stages: chain(optax.trace(decay=0), *stages))
    step, args = MODELS[name](tiny=True, dtype=jnp.float32)
    results = with_both_jits(step, *args)
    assert_each_leaf_is_close(*((loss, state[0].trace) for _, state, loss in results))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, WIDTH, use_bias=False, decode=False, rngs=rngs)
        self.linear = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(DROPOUT, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.dropout(nnx.gelu(self.linear(x)))


class NnxModel(nnx.Module):
    def __init__(self, key):
        table_key, layers_key = jax.random.split(key)
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=nnx.Rngs(table_key))
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(layers_key, LAYERS))

    def __call__(self, tokens):
        through_blocks = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.embed.attend(through_blocks(self.embed(tokens), self.blocks))


def test_gradients_of_a_flax_nnx_model():
    structure, state = jax.jit(lambda key: nnx.split(NnxModel(key)))(jax.random.key(0))

    def step(state, tokens):
        model = nnx.merge(structure, state)
        loss_and_gradients = nnx.value_and_grad(lambda model: next_token_loss(model(tokens[:, :-1]), tokens))(model)
        return loss_and_gradients, nnx.state(model, nnx.RngCount)

    (ours, counts), (theirs, _) = with_both_jits(step, state, TOKENS)
    assert_each_leaf_is_close(ours, theirs)
    assert [count.tolist() for count in jax.tree.leaves(counts)] == [[1] * LAYERS], "each layer drew one mask"


class EquinoxBlock(eqx.Module):
    norm: eqx.nn.RMSNorm
    mlp: eqx.nn.MLP
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.norm = eqx.nn.RMSNorm(WIDTH)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, 2 * WIDTH, depth=1, activation=jax.nn.silu, key=key)
        self.dropout = eqx.nn.Dropout(DROPOUT)

    def __call__(self, x, key):
        return x + self.dropout(jax.vmap(self.mlp)(jax.vmap(self.norm)(x)), key=key)


class EquinoxModel(eqx.Module):
    embed: eqx.nn.Embedding
    blocks: EquinoxBlock
    head: eqx.nn.Linear

    def __init__(self, key):
        table_key, layers_key, head_key = jax.random.split(key, 3)
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=table_key)
        self.blocks = eqx.filter_vmap(EquinoxBlock)(jax.random.split(layers_key, LAYERS))
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=head_key)

    def __call__(self, tokens, key):
        arrays, rest = eqx.partition(self.blocks, eqx.is_array)

        @jax.checkpoint
        def through_block(x, layer):
            arrays, key = layer
            return eqx.combine(arrays, rest)(x, key), None

        x, _ = lax.scan(through_block, jax.vmap(self.embed)(tokens), (arrays, jax.random.split(key, LAYERS)))
        return jax.vmap(self.head)(x)


def test_gradients_of_an_equinox_model():
    arrays, rest = eqx.partition(eqx.filter_jit(EquinoxModel)(jax.random.key(0)), eqx.is_array)

    @jax.value_and_grad
    def loss_and_gradients(arrays, tokens, key):
        logits = jax.vmap(eqx.combine(arrays, rest))(tokens[:, :-1], jax.random.split(key, len(tokens)))
        return next_token_loss(logits, tokens)

    assert_each_leaf_is_close(*with_both_jits(loss_and_gradients, arrays, TOKENS, jax.random.key(1)))


BATCH, HEADS, LENGTH, HEAD_WIDTH = 2, 2, 256, 8


def decode_one_layer(cache, x, position):
    """Appends a key and a value to the cache, and attends to all that is in it."""
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, new[:, :, None], position, axis=2)
        for old, new in zip(cache, (jnp.tanh(x), 2 * x), strict=True)
    )
    scores = jnp.where(jnp.arange(LENGTH) <= position, jnp.einsum("bhd,bhtd->bht", x, keys), -jnp.inf)
    return (keys, values), jnp.einsum("bht,bhtd->bhd", jax.nn.softmax(scores), values)


def decode_four_tokens(cache, x, position):
    return lax.fori_loop(0, 4, lambda step, state: decode_one_layer(*state, position + step), (cache, x))


@pytest.mark.parametrize("step", [decode_one_layer, decode_four_tokens])
def test_a_donated_cache_is_updated_in_place(step, rng):
    shape = (BATCH, HEADS, LENGTH, HEAD_WIDTH)
    cache = tuple(jnp.array(rng.standard_normal(shape, np.float32)) + 0 for _ in range(2))
    x, position = rng.standard_normal((BATCH, HEADS, HEAD_WIDTH), np.float32), np.int32(100)

    lowered = ft.jit(step, donate_argnums=0, fallback="error").lower(cache, x, position)
    assert sum(kernel.bytes_written for kernel in lowered.kernels) < cache[0].nbytes / 4
    compiled = lowered.compile()
    copied = re.findall(r"f32\[([\d,]+)\]\S* (?:copy|transpose)\(", compiled.as_text())
    assert math.prod(shape) not in [math.prod(map(int, extents.split(","))) for extents in copied]
    assert compiled.memory_analysis().temp_size_in_bytes < cache[0].nbytes

    addresses = [half.unsafe_buffer_pointer() for half in cache]
    updated, _ = check(step, cache, x, position, donate_argnums=0)
    assert [half.unsafe_buffer_pointer() for half in updated] == addresses
