"""Generates text with a small public language model and fine-tunes it: under `jax.jit`, and after `fusetrace.enable()`.

The model is plain JAX, with no word of fusetrace. It needs `pip install ".[examples]"`, and a GPU for a real model.
"""

import argparse
import contextlib
import functools
import json
import time
import types
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import optax
import safetensors.flax
import tokenizers

import fusetrace

PROMPT = "The quickest way to move data on a GPU is"
LESSON = f"{PROMPT} not to move it at all. A fused kernel reads each value once, and keeps it on the chip."


def load(name):
    """A model of Llama's design, from a folder or from Hugging Face. Its layers are stacked for a `scan`."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name if Path(name).is_dir() else huggingface_hub.snapshot_download(name, allow_patterns=files))
    config = types.SimpleNamespace(**json.loads((folder / files[0]).read_text()))
    if config.model_type != "llama" or not config.tie_word_embeddings or getattr(config, "rope_scaling", None):
        raise SystemExit(f"{name} is not a Llama model with tied embeddings and unscaled RoPE, as SmolLM2 is")
    stored = {key.removesuffix(".weight"): x for key, x in safetensors.flax.load_file(folder / files[1]).items()}
    parts = [key.removeprefix("model.layers.0.") for key in stored if key.startswith("model.layers.0.")]
    numbers = range(config.num_hidden_layers)
    layers = {part.split(".")[-1]: jnp.stack([stored[f"model.layers.{n}.{part}"] for n in numbers]) for part in parts}
    params = {"embedding": stored["model.embed_tokens"], "norm": stored["model.norm"], "layers": layers}
    return config, params, tokenizers.Tokenizer.from_file(str(folder / files[2])).compile()


def forward(config, params, tokens, cache=None, start=0):
    """The logits of tokens at the positions from `start` on, and the cache with their keys and values."""
    head_size, positions = config.hidden_size // config.num_attention_heads, start + jnp.arange(tokens.shape[1])
    angles = positions[:, None, None] * config.rope_theta ** -(jnp.arange(0, head_size, 2) / head_size)

    def norm(x, weight):
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + config.rms_norm_eps)).astype(
            x.dtype
        ) * weight

    def rotated(x):
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def layer(carry, numbered):
        (x, cache), (number, w) = carry, numbered
        h = norm(x, w["input_layernorm"])
        q, k, v = ((h @ w[f"{each}_proj"].T).reshape(*tokens.shape, -1, head_size) for each in "qkv")
        q, k = rotated(q), rotated(k)
        if cache is not None:
            cache = jax.lax.dynamic_update_slice(cache, jnp.stack([k, v])[None], (number, 0, 0, start, 0, 0))
            k, v = cache[number]
        mixed = jax.nn.dot_product_attention(q, k, v, mask=jnp.arange(k.shape[1]) <= positions[:, None])
        x += mixed.reshape(x.shape) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        return (x + (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T, cache), None

    layers = jnp.arange(config.num_hidden_layers), params["layers"]
    (x, cache), _ = jax.lax.scan(layer, (params["embedding"][tokens], cache), layers)
    return (norm(x, params["norm"]) @ params["embedding"].T).astype(jnp.float32), cache


def generate(config, count, params, prompt):
    """The likeliest next token, `count` times."""
    (batch, length), params = prompt.shape, in_bfloat16(params)
    heads = config.num_key_value_heads, config.hidden_size // config.num_attention_heads
    cache = jnp.zeros((config.num_hidden_layers, 2, batch, length + count, *heads), jnp.bfloat16)

    def one_more(carry, position):
        token = carry[0][:, -1:].argmax(-1)
        return forward(config, params, token, carry[1], position), token[:, 0]

    logits, cache = forward(config, params, prompt, cache)
    return jax.lax.scan(one_more, (logits[:, -1:], cache), length + jnp.arange(count))[1].T


def train_step(config, optimiser, params, state, tokens):
    def loss(params):
        logits, _ = forward(config, in_bfloat16(params), tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    updates, state = optimiser.update(gradients, state)
    return optax.apply_updates(params, updates), state, value


def in_bfloat16(params):
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)


def timed(fn, *args):
    start = time.perf_counter()
    return jax.block_until_ready(fn(*args)), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, or a folder")
    for name, default in (("tokens", 32), ("steps", 20), ("batch", 8), ("length", 512)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, since the first compiles")
    config, pretrained, tokenizer = load(options.model)
    prompt, lesson = (jnp.array([tokenizer.encode(text).ids]) for text in (PROMPT, LESSON))
    batch = jnp.resize(lesson, (options.batch, options.length + 1))
    optimiser = optax.adam(options.rate)
    write = jax.jit(functools.partial(generate, config, options.tokens))
    step = jax.jit(functools.partial(train_step, config, optimiser), donate_argnums=(0, 1))

    for name, switch in (("jax.jit", contextlib.nullcontext), ("fusetrace", fusetrace.enable)):
        with switch():
            params = jax.tree.map(lambda x: jnp.array(x, jnp.float32), pretrained)
            (_, first), (tokens, seconds) = timed(write, params, prompt), timed(write, params, prompt)
            print(f"{name}: {1000 * seconds / options.tokens:.2f} ms a token, after a first call of {first:.1f} s")
            print(f"  before: {tokenizer.decode(tokens[0].tolist())!r}")
            state, losses, times = optimiser.init(params), [], []
            for _ in range(options.steps):
                (params, state, loss), seconds = timed(step, params, state, batch)
                losses.append(float(loss))
                times.append(seconds)
            print(f"  loss from {losses[0]:.3f} to {losses[-1]:.3f}", end="; ")
            print(f"{1000 * min(times[1:]):.1f} ms a step, after a first one of {times[0]:.1f} s")
            print(f"  after: {tokenizer.decode(write(params, prompt)[0].tolist())!r}")


if __name__ == "__main__":
    main()
