"""Whole programs of the kind that JAX users run every day.

``fn, args = PROGRAMS[name](tiny=False)``. Full size is for one H100, and ``tiny=True`` is for a CPU.

Every ``fn`` is pure and returns only arrays. To keep two compilers comparable by relative L2:
optimiser states are warm (a first Adam step is sign(g)) with zero momentum, so the new momentum shows the gradient;
decoding is fed given tokens; routers read an input directly; and no trajectory is long enough to be chaotic.
Arguments are made with NumPy, so building a program compiles next to nothing.
"""

from collections.abc import Callable
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

bf16, f32 = jnp.bfloat16, jnp.float32
PROGRAMS: dict[str, Callable] = {}


def program(make):
    PROGRAMS[make.__name__] = make
    return make


# ---------------------------------------------------------------- arguments


@cache
def _pool():
    return np.random.default_rng(0).standard_normal(2_000_003, dtype=np.float32)


class Rand:
    """Cheap random arrays: large ones repeat a pool whose length is prime."""

    def __init__(self, seed=1):
        self.np = np.random.default_rng(seed)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=f32):
        size = int(np.prod(shape))
        pool = np.roll(_pool(), self.np.integers(2_000_003))[:size]
        return jax.device_put(np.resize((pool * scale + mean).astype(dtype), shape))

    def weight(self, *shape, dtype=f32):
        return self.normal(*shape, scale=shape[-2] ** -0.5, dtype=dtype)

    def gain(self, *shape, dtype=f32):
        return self.normal(*shape, scale=0.1, mean=1.0, dtype=dtype)

    def uniform(self, *shape, lo=0.0, hi=1.0):
        return jax.device_put(self.np.uniform(lo, hi, shape).astype(np.float32))

    def ints(self, *shape, lo=0, hi, dtype=np.int32):
        pool = self.np.integers(lo, hi, min(int(np.prod(shape)), 2_000_003)).astype(dtype)
        return jax.device_put(np.resize(pool, shape))

    def full(self, shape, value, dtype):
        return jax.device_put(np.full(shape, value, dtype))

    def flax_params(self, model, *inputs):
        def leaf(path, spec):
            name = path[-1].key
            if name == "kernel":
                heads = spec.ndim == 3 and path[-2].key != "out"
                fan_in = spec.shape[0] if heads else np.prod(spec.shape[:-1])
                return self.normal(*spec.shape, scale=float(fan_in) ** -0.5)
            return self.gain(*spec.shape) if name == "scale" else self.normal(*spec.shape, scale=0.1)

        return jax.tree_util.tree_map_with_path(leaf, jax.eval_shape(model.init, jax.random.key(0), *inputs))

    def warm_state(self, tx, params):
        def leaf(path, spec):
            fields = {getattr(k, "name", None) for k in path}
            return self.full(spec.shape, 1000 if "count" in fields else 1e-4 if "nu" in fields else 0, spec.dtype)

        return jax.tree_util.tree_map_with_path(leaf, jax.eval_shape(tx.init, params))


def train_step(loss_fn, tx):
    def step(params, opt_state, *batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


# ---------------------------------------------------------------- language models


def rms_norm(x, gain):
    h = x.astype(f32)
    return (h * lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6) * gain).astype(x.dtype)


def layer_norm(x, gain, bias):
    h = x.astype(f32)
    h = (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    return (h * gain + bias).astype(x.dtype)


def rope(x, positions):
    """x is [batch, time, heads, dim], and positions is [batch or 1, time]."""
    half = x.shape[-1] // 2
    angle = positions[..., None, None] * 10000.0 ** (-jnp.arange(half) / half)
    a, b = jnp.split(x.astype(f32), 2, axis=-1)
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def grouped_attention(q, k, v, mask, cap=None):
    batch, time, heads, dim = q.shape
    q = q.reshape(batch, time, k.shape[2], -1, dim)
    scores = jnp.einsum("btkgd,bskd->bkgts", q, k, preferred_element_type=f32) * dim**-0.5
    if cap:
        scores = cap * jnp.tanh(scores / cap)
    probs = jax.nn.softmax(jnp.where(mask, scores, -1e30), axis=-1).astype(v.dtype)
    return jnp.einsum("bkgts,bskd->btkgd", probs, v).reshape(batch, time, heads * dim)


def llama_weights(r, lead, width, heads, kv_heads, dim, hidden, dtype):
    shapes = dict(q=(width, heads * dim), k=(width, kv_heads * dim), v=(width, kv_heads * dim), o=(heads * dim, width))
    shapes |= dict(gate=(width, hidden), up=(width, hidden), down=(hidden, width))
    weights = {name: r.weight(*lead, *shape, dtype=dtype) for name, shape in shapes.items()}
    return weights | dict(norm1=r.gain(*lead, width), norm2=r.gain(*lead, width))


def llama_block(x, w, dim, linear):
    batch, time, _ = x.shape
    positions = jnp.arange(time)[None]
    h = rms_norm(x, w["norm1"])
    q, k, v = (linear(h, name).reshape(batch, time, -1, dim) for name in "qkv")
    causal = jnp.tril(jnp.ones((time, time), bool))
    x = x + linear(grouped_attention(rope(q, positions), rope(k, positions), v, causal), "o")
    h = rms_norm(x, w["norm2"])
    return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down")


@program
def llama_train(tiny=False):
    """Llama train step: RMSNorm, RoPE, GQA, SwiGLU, a scan over rematerialised layers, bf16 compute, clipped AdamW."""
    L, B, T, D, H, K, E, F, V = (2, 2, 8, 32, 4, 2, 8, 48, 64) if tiny else (3, 2, 2048, 2048, 32, 4, 64, 5632, 32000)
    r = Rand()
    params = dict(embed=r.normal(V, D), layers=llama_weights(r, (L,), D, H, K, E, F, f32), norm=r.gain(D))
    params["head"] = r.weight(D, V)

    def loss_fn(params, tokens):
        @jax.checkpoint
        def layer(x, w):
            return llama_block(x, w, E, lambda h, name: h @ w[name].astype(bf16)), None

        x, _ = lax.scan(layer, params["embed"][tokens[:, :-1]].astype(bf16), params["layers"])
        logits = (rms_norm(x, params["norm"]) @ params["head"].astype(bf16)).astype(f32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    schedule = optax.warmup_cosine_decay_schedule(0.0, 3e-4, 100, 10_000)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    return train_step(loss_fn, tx), (params, r.warm_state(tx, params), r.ints(B, T + 1, hi=V))


def _decoder(batch, tiny):
    L, S, D, H, K, E, F, V, steps = (
        (2, 16, 32, 4, 2, 8, 48, 64, 3) if tiny else (4, 2048, 2048, 32, 8, 64, 8192, 32000, 8)
    )
    r = Rand()
    layers = [llama_weights(r, (), D, H, K, E, F, bf16) for _ in range(L)]
    params = dict(embed=r.normal(V, D, dtype=bf16), layers=layers, norm=r.gain(D), head=r.weight(D, V, dtype=bf16))
    caches = [tuple(r.normal(batch, S, K, E, dtype=bf16) for _ in "kv") for _ in range(L)]

    def step(params, caches, token, position, write):
        x = params["embed"][token][:, None]
        visible = (jnp.arange(S) <= position[:, None])[:, None, None, None]
        new_caches = []
        for w, (keys, values) in zip(params["layers"], caches):
            h = rms_norm(x, w["norm1"])
            q, k, v = ((h @ w[name]).reshape(batch, 1, -1, E) for name in "qkv")
            keys, values = write(keys, rope(k, position[:, None])), write(values, v)
            x = x + grouped_attention(rope(q, position[:, None]), keys, values, visible) @ w["o"]
            h = rms_norm(x, w["norm2"])
            x = x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
            new_caches.append((keys, values))
        return new_caches, jax.nn.log_softmax((rms_norm(x[:, 0], params["norm"]) @ params["head"]).astype(f32))

    return step, (params, caches, r.ints(steps, batch, hi=V), r.ints(batch, lo=S // 2, hi=S - steps))


@program
def decode_batch32(tiny=False):
    """Eight decode steps at batch 32 in a scan, each sequence at its own position, with a scattered KV cache."""
    batch = 3 if tiny else 32
    step, args = _decoder(batch, tiny)

    def fn(params, caches, tokens, start):
        def body(state, token):
            caches, position = state
            write = lambda cache, new: cache.at[jnp.arange(batch), position].set(new[:, 0])
            caches, logp = step(params, caches, token, position, write)
            return (caches, position + 1), jnp.exp(logp)

        (caches, _), probs = lax.scan(body, (caches, start), tokens)
        return probs, caches

    return fn, args


def _quantised_mlps(r, tiny, batch, make, matmul):
    L, D, F = (1, 32, 64) if tiny else (4, 4096, 14336)
    layers = [dict(norm=r.gain(D), gate=make(D, F), up=make(D, F), down=make(F, D)) for _ in range(L)]

    def fn(layers, x):
        for w in layers:
            h = rms_norm(x, w["norm"])
            x = x + matmul(jax.nn.silu(matmul(h, *w["gate"])) * matmul(h, *w["up"]), *w["down"])
        return x

    return fn, (layers, r.normal(batch, D, dtype=bf16))


@program
def int4_decode(tiny=False):
    """Llama-8B MLPs for one token, with two 4-bit weights in each byte and a scale for each group of 128."""
    r, group = Rand(), 16 if tiny else 128

    def make(n, m):
        scale = n**-0.5 / 4.6
        return r.ints(n // 2, m, hi=256, dtype=np.uint8), r.normal(
            n // group, m, mean=scale, scale=scale / 10, dtype=bf16
        )

    def matmul(x, packed, scale):
        nibbles = jnp.stack([packed & 15, packed >> 4], axis=1).reshape(-1, group, packed.shape[1])
        return x @ ((nibbles.astype(bf16) - 7.5) * scale[:, None]).reshape(x.shape[-1], -1)

    return _quantised_mlps(r, tiny, 1, make, matmul)


@program
def sample_top_k_top_p(tiny=False):
    """Sampling over a 128K vocabulary: a repetition penalty and a temperature, then top-k, and top-p by a full sort."""
    B, V, seen, k = (3, 200, 6, 5) if tiny else (64, 128256, 512, 50)
    r = Rand()

    def fn(key, logits, history, temperature):
        rows = jnp.arange(B)[:, None]
        old = logits[rows, history]
        logits = logits.at[rows, history].set(jnp.where(old > 0, old / 1.2, old * 1.2)) / temperature[:, None]
        key_k, key_p = jax.random.split(key)
        best, where = lax.top_k(logits, k)
        by_k = jnp.take_along_axis(where, jax.random.categorical(key_k, best)[:, None], 1)[:, 0]
        ordered = jnp.sort(logits, axis=-1)[:, ::-1]
        probs = jax.nn.softmax(ordered)
        kept = jnp.cumsum(probs, -1) - probs < 0.9
        cutoff = jnp.min(jnp.where(kept, ordered, jnp.inf), -1, keepdims=True)
        by_p = jax.random.categorical(key_p, jnp.where(logits >= cutoff, logits, -jnp.inf))
        return by_k, by_p, jnp.take_along_axis(jax.nn.log_softmax(logits), by_p[:, None], 1)

    return fn, (jax.random.key(0), r.normal(B, V, scale=4.0), r.ints(B, seen, hi=V), r.uniform(B, lo=0.6, hi=1.0))


@program
def moe_layer(tiny=False):
    """Mixture-of-experts layer, forward and backward: top-k routing, dispatch by argsort with a capacity, and combine."""
    N, D, F, E, k = (16, 16, 24, 4, 2) if tiny else (8192, 2048, 1024, 32, 4)
    capacity = N * k * 5 // (4 * E)
    r = Rand()
    w = dict(router=r.weight(D, E), up=r.weight(E, D, 2 * F, dtype=bf16), down=r.weight(E, F, D, dtype=bf16))

    def loss_fn(w, x, target):
        probs = jax.nn.softmax(jnp.dot(x.astype(f32), w["router"], precision="highest"))
        gates, experts = lax.top_k(probs, k)
        gates = gates / gates.sum(-1, keepdims=True)
        flat = experts.reshape(-1)
        order = jnp.argsort(flat)
        counts = jnp.bincount(flat, length=E)
        expert, token = flat[order], order // k
        slot = jnp.arange(N * k) - (jnp.cumsum(counts) - counts)[expert]
        buffers = jnp.zeros((E, capacity, D), bf16).at[expert, slot].set(x[token], mode="drop")
        gate, up = jnp.split(jnp.einsum("ecd,edf->ecf", buffers, w["up"]), 2, -1)
        out = jnp.einsum("ecf,efd->ecd", jax.nn.silu(gate) * up, w["down"])
        out = out.at[expert, slot].get(mode="fill", fill_value=0)[jnp.argsort(order)].reshape(N, k, D)
        y = x + (out * gates[..., None]).sum(1).astype(bf16)
        balance = E * jnp.sum(probs.mean(0) * counts / (N * k))
        return jnp.mean(jnp.square(y.astype(f32) - target)) + 0.01 * balance

    return jax.value_and_grad(loss_fn, (0, 1)), (w, r.normal(N, D, dtype=bf16), r.normal(N, D, dtype=bf16))


# ---------------------------------------------------------------- other deep learning


@program
def vit_train(tiny=False):
    """Flax ViT-B/16 train step: uint8 images, 197 tokens, bf16 compute, label smoothing, AdamW."""
    import flax.linen as nn

    L, B, S, P, D, H, C = (1, 2, 8, 4, 16, 2, 10) if tiny else (3, 128, 224, 16, 768, 12, 1000)

    class ViT(nn.Module):
        @nn.compact
        def __call__(self, images):
            x = nn.Conv(D, (P, P), strides=P, dtype=bf16)(images / 127.5 - 1).reshape(B, -1, D)
            cls = self.param("cls", nn.initializers.zeros, (1, 1, D))
            x = jnp.concatenate([jnp.tile(cls, (B, 1, 1)).astype(bf16), x], 1)
            x = x + self.param("position", nn.initializers.zeros, x.shape[1:]).astype(bf16)
            for _ in range(L):
                x = x + nn.MultiHeadDotProductAttention(H, dtype=bf16, use_bias=False)(nn.LayerNorm(dtype=bf16)(x))
                h = nn.gelu(nn.Dense(4 * D, dtype=bf16)(nn.LayerNorm(dtype=bf16)(x)))
                x = x + nn.Dense(D, dtype=bf16)(h)
            return nn.Dense(C)(nn.LayerNorm()(x[:, 0]))

    def loss_fn(params, images, labels):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, C), 0.1)
        return optax.softmax_cross_entropy(ViT().apply(params, images), targets).mean()

    r, tx = Rand(), optax.adamw(1e-3)
    images = r.ints(B, S, S, 3, hi=256, dtype=np.uint8)
    params = r.flax_params(ViT(), images)
    return train_step(loss_fn, tx), (params, r.warm_state(tx, params), images, r.ints(B, hi=C))


@program
def unet_diffusion(tiny=False):
    """Loss and gradient of a small Flax diffusion U-Net: group norm, SiLU, FiLM, convolutions, attention, upsampling."""
    import flax.linen as nn

    B, S, C, G, H = (2, 4, 8, 2, 2) if tiny else (16, 64, 320, 32, 10)
    conv = partial(nn.Conv, kernel_size=(3, 3), dtype=bf16)
    norm = partial(nn.GroupNorm, G, dtype=bf16)

    class Residual(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x, time):
            h = conv(self.width)(nn.silu(norm()(x)))
            scale, shift = jnp.split(nn.Dense(2 * self.width, dtype=bf16)(time)[:, None, None], 2, -1)
            h = conv(self.width)(nn.silu(norm()(h) * (1 + scale) + shift))
            return h + (x if x.shape == h.shape else nn.Dense(self.width, dtype=bf16)(x))

    class UNet(nn.Module):
        @nn.compact
        def __call__(self, x, t):
            angle = 10 * t[:, None] * jnp.exp(-np.log(1e4) * jnp.arange(C // 2) / (C // 2))
            time = nn.silu(nn.Dense(4 * C, dtype=bf16)(jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], -1)))
            skip = Residual(C)(conv(C)(x), time)
            h = Residual(2 * C)(nn.avg_pool(skip, (2, 2), (2, 2)), time)
            tokens = norm()(h).reshape(B, -1, 2 * C)
            h = h + nn.MultiHeadDotProductAttention(H, dtype=bf16, use_bias=False)(tokens).reshape(h.shape)
            h = jax.image.resize(h, (B, S, S, 2 * C), "nearest")
            return conv(4)(nn.silu(norm()(Residual(C)(jnp.concatenate([h, skip], -1), time))))

    def loss_fn(params, latents, t, key):
        noise = jax.random.normal(key, latents.shape)
        angle = (t * np.pi / 2)[:, None, None, None]
        return jnp.mean((UNet().apply(params, jnp.cos(angle) * latents + jnp.sin(angle) * noise, t) - noise) ** 2)

    r = Rand()
    latents, t = r.normal(B, S, S, 4), r.uniform(B)
    return jax.value_and_grad(loss_fn), (r.flax_params(UNet(), latents, t), latents, t, jax.random.key(0))


@program
def convnext_stage(tiny=False):
    """Two ConvNeXt-V2 blocks, forward and backward: 7x7 depthwise convolution, layer norm, GELU, GRN, drop path."""
    B, S, C = (2, 6, 8) if tiny else (64, 56, 128)
    r = Rand()

    def block():
        w = dict(depthwise=r.normal(7, 7, 1, C, scale=1 / 7), gain=r.gain(C), bias=r.normal(C, scale=0.1))
        return w | dict(up=r.weight(C, 4 * C), grn=r.normal(2, 4 * C, scale=0.1), down=r.weight(4 * C, C))

    def loss_fn(blocks, x, key):
        for w, key in zip(blocks, jax.random.split(key, len(blocks))):
            h = lax.conv_general_dilated(
                x, w["depthwise"].astype(bf16), (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), C
            )
            h = jax.nn.gelu(layer_norm(h, w["gain"], w["bias"]) @ w["up"].astype(bf16), approximate=False)
            energy = jnp.sqrt(jnp.sum(jnp.square(h.astype(f32)), (1, 2), keepdims=True) + 1e-6)
            h = (w["grn"][0] * h * energy / energy.mean(-1, keepdims=True) + w["grn"][1] + h).astype(bf16)
            x = x + (h @ w["down"].astype(bf16)) * jax.random.bernoulli(key, 0.9, (B, 1, 1, 1)) / 0.9
        return jnp.mean(jnp.square(x.astype(f32)))

    return jax.value_and_grad(loss_fn, (0, 1)), (
        [block(), block()],
        r.normal(B, S, S, C, dtype=bf16),
        jax.random.key(0),
    )


@program
def lstm_gru_train(tiny=False):
    """Character model with an LSTM and then a GRU, each a lax.scan over 128 padded steps, trained by Adam."""
    T, B, D, V = (4, 2, 8, 12) if tiny else (128, 64, 512, 256)
    r = Rand()
    params = dict(embed=r.normal(V, D), lstm=r.weight(2 * D, 4 * D), lstm_b=r.normal(4 * D, scale=0.1))
    params |= dict(gru_x=r.weight(D, 3 * D), gru_h=r.weight(D, 3 * D), head=r.weight(D, V))

    def loss_fn(p, tokens, lengths):
        def lstm(state, x):
            h, c = state
            i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ p["lstm"] + p["lstm_b"], 4, -1)
            c = jax.nn.sigmoid(f + 1) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        def gru(h, x):
            (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h @ p["gru_h"], 3, -1)
            z = jax.nn.sigmoid(xz + hz)
            h = (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h
            return h, h

        zeros = jnp.zeros((B, D))
        _, hs = lax.scan(lstm, (zeros, zeros), p["embed"][tokens[:-1]])
        _, hs = lax.scan(gru, zeros, hs @ p["gru_x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(hs @ p["head"], tokens[1:])
        return jnp.mean(losses, where=jnp.arange(T)[:, None] < lengths)

    tx = optax.adam(1e-3)
    batch = r.ints(T + 1, B, hi=V), r.ints(B, lo=T // 2, hi=T + 1)
    return train_step(loss_fn, tx), (params, r.warm_state(tx, params), *batch)


def _linear_recurrence(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


@program
def mamba_block(tiny=False):
    """Mamba block, forward and backward: a causal convolution, and the selective scan by lax.associative_scan."""
    B, T, D, N, R = (1, 8, 8, 4, 2) if tiny else (2, 1024, 768, 16, 48)
    I, r = 2 * D, Rand()
    w = dict(inp=r.weight(D, 2 * I), conv=r.normal(4, I, scale=0.5), select=r.weight(I, R + 2 * N), dt=r.weight(R, I))
    w |= dict(dt_bias=r.normal(I, mean=-3.0), log_a=r.uniform(I, N, hi=2.5), skip=r.gain(I), out=r.weight(I, D))

    def loss_fn(w, x):
        u, z = jnp.split(x @ w["inp"], 2, -1)
        padded = jnp.pad(u, ((0, 0), (3, 0), (0, 0)))
        u = jax.nn.silu(sum(padded[:, i : i + T] * w["conv"][i] for i in range(4)))
        dt, b, c = jnp.split(u @ w["select"], [R, R + N], -1)
        dt = jax.nn.softplus(dt @ w["dt"] + w["dt_bias"])
        decay = jnp.exp(-dt[..., None] * jnp.exp(w["log_a"]))
        _, states = lax.associative_scan(_linear_recurrence, (decay, (dt * u)[..., None] * b[:, :, None]), axis=1)
        y = jnp.einsum("btin,btn->bti", states, c) + u * w["skip"]
        return jnp.mean(jnp.square(x + (y * jax.nn.silu(z)) @ w["out"]))

    return jax.value_and_grad(loss_fn), (w, r.normal(B, T, D))


@program
def s5_layer(tiny=False):
    """S5 layer, forward and backward: a complex diagonal state space by a vmapped lax.associative_scan, then a GLU."""
    B, T, D, P = (2, 8, 8, 4) if tiny else (16, 2048, 256, 128)
    r = Rand()
    w = dict(re=r.uniform(P, lo=-1.0, hi=-0.3), im=r.normal(P, scale=3.0), log_dt=r.uniform(P, lo=-4.0, hi=-2.0))
    w |= dict(b=r.weight(2, D, P), c=r.weight(2, P, D), d=r.normal(D), glu=r.weight(D, D))
    w |= dict(gain=r.gain(D), bias=r.normal(D, scale=0.1))

    def layer(w, x):
        u = layer_norm(x, w["gain"], w["bias"])
        pole = w["re"] + 1j * w["im"]
        decay = jnp.exp(pole * jnp.exp(w["log_dt"]))
        drive = u @ ((w["b"][0] + 1j * w["b"][1]) * (decay - 1) / pole)
        _, states = lax.associative_scan(_linear_recurrence, (jnp.broadcast_to(decay, drive.shape), drive))
        y = jax.nn.gelu(2 * (states @ (w["c"][0] + 1j * w["c"][1])).real + w["d"] * u)
        return x + y * jax.nn.sigmoid(y @ w["glu"])

    return jax.value_and_grad(lambda w, x: jnp.mean(jax.vmap(layer, (None, 0))(w, x) ** 2)), (w, r.normal(B, T, D))


@program
def gnn_attention(tiny=False):
    """Graph attention network at ogbn-arxiv size, loss and gradient: edge gathers, a segment softmax, segment_sum."""
    N, E, D, H, C = (12, 40, 8, 2, 3) if tiny else (169_343, 1_166_243, 128, 4, 40)
    r = Rand()
    layer = lambda: dict(
        w=r.weight(D, D), a=r.normal(2, H, D // H, scale=0.2), gain=r.gain(D), bias=r.normal(D, scale=0.1)
    )

    def loss_fn(params, x, senders, receivers, labels):
        for w in params["layers"]:
            h = (x @ w["w"]).reshape(N, H, -1)
            score = jax.nn.leaky_relu((h * w["a"][0]).sum(-1)[senders] + (h * w["a"][1]).sum(-1)[receivers], 0.2)
            score = jnp.exp(score - lax.stop_gradient(jax.ops.segment_max(score, receivers, N))[receivers])
            weight = score / jax.ops.segment_sum(score, receivers, N)[receivers]
            messages = jax.ops.segment_sum(h[senders] * weight[..., None], receivers, N)
            x = layer_norm(x + jax.nn.elu(messages.reshape(N, D)), w["gain"], w["bias"])
        return optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], labels).mean()

    params = dict(layers=[layer(), layer()], head=r.weight(D, C))
    return jax.value_and_grad(loss_fn), (params, r.normal(N, D), r.ints(E, hi=N), r.ints(E, hi=N), r.ints(N, hi=C))


@program
def dlrm_train(tiny=False):
    """DLRM step: padded embedding bags with skewed ids in 8 tables, pairwise interactions, two MLPs, Adagrad."""
    tables, rows, B, bag, D, W = (3, 20, 4, 3, 8, 16) if tiny else (8, 200_000, 8192, 20, 64, 512)
    r = Rand()
    upper = np.triu_indices(tables + 1, 1)
    mlp = lambda *sizes: [(r.weight(n, m), r.normal(m, scale=0.1)) for n, m in zip(sizes, sizes[1:])]
    params = dict(tables=[r.normal(rows, D, scale=0.3) for _ in range(tables)], bottom=mlp(13, W, D))
    params["top"] = mlp(D + len(upper[0]), W, W // 2, 1)

    def apply(layers, x):
        for w, b in layers[:-1]:
            x = jax.nn.relu(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    def loss_fn(params, dense, ids, lengths, clicks):
        features = [apply(params["bottom"], jnp.log1p(dense))]
        for table, index, length in zip(params["tables"], ids, lengths):
            valid = jnp.arange(bag) < length[:, None]
            features.append((jnp.take(table, index, axis=0) * valid[..., None]).sum(1) / length[:, None])
        stacked = jnp.stack(features, 1)
        pairs = jnp.einsum("bid,bjd->bij", stacked, stacked)[:, upper[0], upper[1]]
        logits = apply(params["top"], jnp.concatenate([features[0], pairs], -1))[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, clicks).sum()

    tx = optax.adagrad(0.01)
    state = jax.tree.map(lambda s: r.full(s.shape, 0.1, s.dtype), jax.eval_shape(tx.init, params))
    ids = jax.device_put((rows * r.np.random((tables, B, bag)) ** 4).astype(np.int32))
    batch = r.uniform(B, 13, hi=10.0), ids, r.ints(tables, B, lo=1, hi=bag + 1), r.ints(B, hi=2, dtype=np.float32)
    return train_step(loss_fn, tx), (params, state, *batch)


@program
def muon_update(tiny=False):
    """Muon optimiser step on 4 transformer layers: Nesterov momentum and five bf16 Newton-Schulz iterations."""
    L, D = (1, 8) if tiny else (4, 1024)
    r = Rand()
    shapes = dict(qkv=(D, 3 * D), out=(D, 2 * D), up=(D, 4 * D), down=(4 * D, D))
    tree = lambda scale: [{n: r.normal(*s, scale=scale) for n, s in shapes.items()} for _ in range(L)]

    def orthogonalise(g):
        tall = g.shape[0] > g.shape[1]
        x = g.T if tall else g
        x = (x / (jnp.linalg.norm(x) + 1e-7)).astype(bf16)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
        return (x.T if tall else x).astype(f32) * max(1, g.shape[0] / g.shape[1]) ** 0.5

    def fn(params, momentum, grads):
        momentum = jax.tree.map(lambda m, g: 0.95 * m + g, momentum, grads)
        update = lambda p, m, g: p * (1 - 0.02 * 0.01) - 0.02 * orthogonalise(g + 0.95 * m)
        return jax.tree.map(update, params, momentum, grads), momentum

    return fn, (tree(0.02), tree(0.01), tree(0.01))


# ---------------------------------------------------------------- science


@program
def diffrax_ensemble(tiny=False):
    """An ensemble of Lotka-Volterra systems under vmap: diffrax's adaptive Tsit5, saved at 16 times."""
    import diffrax

    N, end = (3, 0.5) if tiny else (65536, 8.0)
    r = Rand()

    def field(t, y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def solve(y0, p):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, end, 0.05, y0, args=p, max_steps=256, throw=False,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, end, 16)), stepsize_controller=diffrax.PIDController(1e-5, 1e-6),
        ).ys  # fmt: skip

    return jax.vmap(solve), (r.uniform(N, 2, lo=0.5, hi=2.0), r.uniform(N, 4, lo=0.7, hi=1.3))


def _regression(r, N, D, G):
    import numpyro
    import numpyro.distributions as dist

    def model(x, group, y):
        spread = numpyro.sample("spread", dist.HalfNormal(1.0))
        offset = numpyro.sample("offset", dist.Normal(0.0, 1.0).expand([G]).to_event(1))
        beta = numpyro.sample("beta", dist.StudentT(4.0, 0.0, 1.0).expand([D]).to_event(1))
        with numpyro.plate("rows", N):
            numpyro.sample("y", dist.Bernoulli(logits=x @ beta + spread * offset[group]), obs=y)

    return model, (r.normal(N, D, scale=D**-0.5), r.ints(N, hi=G), r.ints(N, hi=2))


@program
def numpyro_svi(tiny=False):
    """Twenty NumPyro SVI steps in a scan: hierarchical logistic regression, a mean-field guide, 8 particles."""
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import Trace_ELBO

    N, D, G, steps, particles = (16, 3, 4, 2, 2) if tiny else (200_000, 64, 1000, 20, 8)
    r, tx = Rand(), optax.adam(1e-2)
    model, data = _regression(r, N, D, G)
    shapes = dict(spread=(), offset=(G,), beta=(D,))
    params = {n: (r.normal(*s, scale=0.3), r.normal(*s, mean=-2.0, scale=0.1)) for n, s in shapes.items()}

    def loss_fn(params, key, *data):
        def guide(*data):
            for name, (loc, log_scale) in params.items():
                family = dist.LogNormal if name == "spread" else dist.Normal
                numpyro.sample(name, family(loc, jnp.exp(log_scale)).to_event(loc.ndim))

        return Trace_ELBO(particles).loss(key, {}, model, guide, *data) / N

    def fn(params, opt_state, key, *data):
        def step(state, key):
            *state, loss = train_step(loss_fn, tx)(*state, key, *data)
            return tuple(state), loss

        (params, _), losses = lax.scan(step, (params, opt_state), jax.random.split(key, steps))
        return params, losses

    return fn, (params, r.warm_state(tx, params), jax.random.key(0), *data)


@program
def navier_stokes_grid(tiny=False):
    """Five steps of a lid-driven cavity: finite differences by slices, .at[] boundaries, 30 Jacobi sweeps in each."""
    N, steps, sweeps = (10, 2, 2) if tiny else (2048, 5, 30)
    r, dt, viscosity = Rand(), 0.1, 0.2
    ddx = lambda a: (a[1:-1, 2:] - a[1:-1, :-2]) / 2
    ddy = lambda a: (a[2:, 1:-1] - a[:-2, 1:-1]) / 2
    around = lambda a: a[1:-1, 2:] + a[1:-1, :-2] + a[2:, 1:-1] + a[:-2, 1:-1]

    def step(_, state):
        u, v, p = state

        def advect(a):
            change = viscosity * (around(a) - 4 * a[1:-1, 1:-1]) - u[1:-1, 1:-1] * ddx(a) - v[1:-1, 1:-1] * ddy(a)
            return a.at[1:-1, 1:-1].add(dt * change)

        def jacobi(_, p):
            p = p.at[1:-1, 1:-1].set((around(p) - source) / 4)
            return p.at[:, 0].set(p[:, 1]).at[:, -1].set(p[:, -2]).at[0].set(p[1]).at[-1].set(0.0)

        u, v = advect(u), advect(v)
        source = (ddx(u) + ddy(v)) / dt
        p = lax.fori_loop(0, sweeps, jacobi, p)
        u, v = jnp.pad(u[1:-1, 1:-1] - dt * ddx(p), 1), jnp.pad(v[1:-1, 1:-1] - dt * ddy(p), 1)
        return u.at[-1].set(1.0), v, p

    return lambda *state: lax.fori_loop(0, steps, step, state), tuple(r.normal(N, N, scale=0.1) for _ in "uvp")


@program
def sinkhorn(tiny=False):
    """Twenty log-domain Sinkhorn iterations between two clouds of 8,192 points in 3-D, and the cost's gradient."""
    N, M, steps = (12, 10, 3) if tiny else (8192, 8192, 20)
    r, eps = Rand(), 0.1

    def transport(x, y):
        cost = jnp.sum((x[:, None] - y[None]) ** 2, -1)
        fixed = lax.stop_gradient(cost)

        def step(_, potentials):
            f = -eps * jax.nn.logsumexp((potentials[1][None] - fixed) / eps - np.log(M), axis=1)
            return f, -eps * jax.nn.logsumexp((f[:, None] - fixed) / eps - np.log(N), axis=0)

        f, g = lax.fori_loop(0, steps, step, (jnp.zeros(N), jnp.zeros(M)))
        return jnp.sum(jnp.exp((f[:, None] + g[None] - fixed) / eps) * cost) / (N * M), (f, g)

    return jax.value_and_grad(transport, has_aux=True), (r.normal(N, 3), r.normal(M, 3, mean=0.5))


@program
def kmeans_knn(tiny=False):
    """Five Lloyd iterations on 262,144 separated points, then the distances from 1,024 queries to their 10 neighbours."""
    N, D, K, Q, steps = (40, 8, 4, 3, 2) if tiny else (262_144, 64, 512, 1024, 5)
    r = Rand()
    centres = r.np.normal(0, 2, (K, D)).astype(np.float32)
    points = centres[r.np.integers(0, K, N)] + 0.5 * np.resize(_pool(), (N, D))

    def distances(a, b):
        return jnp.sum(a * a, 1)[:, None] - 2 * a @ b.T + jnp.sum(b * b, 1)

    def fn(points, centres, queries):
        def lloyd(centres, _):
            d = distances(points, centres)
            nearest = d.argmin(1)
            counts = jnp.bincount(nearest, length=K)[:, None]
            return jax.ops.segment_sum(points, nearest, K) / jnp.maximum(counts, 1), d.min(1).mean()

        return lax.scan(lloyd, centres, length=steps), jnp.sqrt(-lax.top_k(-distances(queries, points), 10)[0])

    return fn, (jax.device_put(points), jax.device_put(centres + 0.1), r.normal(Q, D, scale=2.0))


@program
def monte_carlo_greeks(tiny=False):
    """Price and Greeks of an Asian call under stochastic volatility: 262,144 paths of 64 steps, by grad through a scan."""
    paths, steps = (32, 3) if tiny else (262_144, 64)
    dt = 1 / steps

    def price(market, key):
        def step(state, key):
            log_spot, log_vol, total = state
            z, other = jax.random.normal(key, (2, paths))
            vol = jnp.exp(log_vol)
            log_spot += (market["rate"] - vol**2 / 2) * dt + vol * dt**0.5 * z
            log_vol += 2 * (np.log(0.2) - log_vol) * dt + market["vol_of_vol"] * dt**0.5 * (0.8 * other - 0.6 * z)
            return (log_spot, log_vol, total + jnp.exp(log_spot)), None

        start = jnp.full(paths, jnp.log(market["spot"])), jnp.full(paths, jnp.log(market["vol"])), jnp.zeros(paths)
        (_, _, total), _ = lax.scan(step, start, jax.random.split(key, steps))
        return jnp.exp(-market["rate"]) * jnp.maximum(total / steps - 100.0, 0).mean()

    market = {n: jax.device_put(np.float32(x)) for n, x in dict(spot=100, vol=0.25, rate=0.03, vol_of_vol=0.8).items()}
    return jax.value_and_grad(price), (market, jax.random.key(0))
