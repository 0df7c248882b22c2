"""The workloads of workloads.py in idiomatic PyTorch, for timing torch.compile beside them."""

import torch
import torch.nn.functional as F


def backward(fn):
    return lambda dy, *args: torch.func.vjp(fn, *args)[1](dy)


def layer_norm(x, w, b):
    return F.layer_norm(x, x.shape[-1:], w, b)


def rms_norm(x, w):
    h = x.float()
    return (h * torch.rsqrt((h * h).mean(-1, keepdim=True) + 1e-6) * w).to(x.dtype)


def batch_norm_relu(x, w, b):
    y = F.batch_norm(x.permute(0, 3, 1, 2), None, None, w, b, training=True)
    return F.relu(y).permute(0, 2, 3, 1)


def softmax(x):
    return x.softmax(-1)


def bias_gelu(x, b):
    return F.gelu(x.float() + b, approximate="tanh").to(x.dtype)


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


def cross_entropy(logits, labels):
    def loss(z):
        return F.cross_entropy(z.float(), labels.long())

    return torch.func.grad_and_value(loss)(logits)[::-1]


def rope_qkv(qkv, cos, sin):
    q, k, v = qkv.transpose(1, 2).split((32, 8, 8), 1)

    def rotate(x):
        lo, hi = x.chunk(2, -1)
        return (x * cos + torch.cat([-hi, lo], -1) * sin).to(x.dtype).contiguous()

    return rotate(q), rotate(k), v.contiguous()


def stencil_3d(u):
    p = F.pad(u, (1,) * 6)
    around = p[2:, 1:-1, 1:-1] + p[:-2, 1:-1, 1:-1] + p[1:-1, 2:, 1:-1]
    around = around + p[1:-1, :-2, 1:-1] + p[1:-1, 1:-1, 2:] + p[1:-1, 1:-1, :-2]
    return u + 0.1 * (around - 6 * u)


def clipped_adamw(params, grads, ms, vs):
    clip = torch.rsqrt(sum((g * g).sum() for g in grads)).clamp(max=1.0)
    out = []
    for p, g, m, v in zip(params, grads, ms, vs, strict=True):
        m, v = 0.9 * m + 0.1 * g * clip, 0.99 * v.abs() + 0.01 * (g * clip) ** 2
        out.append((p - 1e-3 * (m / (v.sqrt() + 1e-8) + 0.1 * p), m, v))
    return out


def causal_probs(s):
    i = torch.arange(s.shape[-1], device=s.device)
    return torch.where(i[:, None] >= i, s * 0.125, -torch.inf).softmax(-1)


def rms_norm_quantize_fp8(x, w):
    blocks = rms_norm(x.float(), w).reshape(x.shape[0], -1, 128)
    scale = blocks.abs().amax(2) / 448
    return (blocks / scale[..., None]).reshape(x.shape).to(torch.float8_e4m3fn), scale


def group_norm_silu(x, w, b):
    y = F.silu(F.group_norm(x.permute(0, 3, 1, 2).float(), 32, w, b))
    return y.to(x.dtype).permute(0, 2, 3, 1).contiguous()


# No twin: block_quantize_fp4 (torch has no cast to fp4) and
# dropout_add_layer_norm (torch draws with Philox, a cheaper job than JAX's Threefry).
TWINS = {
    "expand_and_squeeze": lambda x, v, m: (x - m.expand(x.shape), m.sum(3).sum(2).sum(0) + v),
    "transposed_broadcast_add": lambda a, b: (a.mT + b.mT).contiguous(),
    "bias_gelu_fwd": bias_gelu,
    "swiglu_bwd": backward(swiglu),
    "rope_qkv": rope_qkv,
    "nchw_to_nhwc_add": lambda x, y: F.relu(x.permute(0, 2, 3, 1) + y).contiguous(),
    "stencil_3d": stencil_3d,
    "clipped_adamw": clipped_adamw,
    "row_sum": lambda x: x.sum(1, dtype=torch.float32),
    "column_sum": lambda x: x.sum(0, dtype=torch.float32),
    "full_mean_var": lambda x: torch.var_mean(x, correction=0)[::-1],
    "vocab_argmax": lambda x: x.argmax(1),
    "bias_gelu_bwd": backward(bias_gelu),
    "row_cumsum": lambda x: x.cumsum(1),
    "softmax_4k": softmax,
    "softmax_128k": softmax,
    "softmax_197": softmax,
    "causal_softmax_bwd": backward(causal_probs),
    "layer_norm_fwd": layer_norm,
    "layer_norm_bwd": backward(layer_norm),
    "add_rms_norm_fwd": lambda x, r, w: (rms_norm(x + r, w), x + r),
    "rms_norm_bwd": backward(rms_norm),
    "rms_norm_quantize_fp8": rms_norm_quantize_fp8,
    "embed_layer_norm": lambda table, ids, pos, w, b: layer_norm(table[ids] + pos, w, b),
    "cross_entropy_50k": cross_entropy,
    "cross_entropy_128k": cross_entropy,
    "batch_norm_fwd": batch_norm_relu,
    "batch_norm_bwd": backward(batch_norm_relu),
    "group_norm_silu": group_norm_silu,
}
