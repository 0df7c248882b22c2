"""Kernels written by hand, for testing the runtime apart from the compiler."""

from importlib import resources

import jax
import numpy as np

from fusetrace.ir.plan import Kernel
from fusetrace.runtime import bridge

PRELUDE = (resources.files("fusetrace.codegen") / "prelude" / "device.cuh").read_text()


def handwritten(name, body, *, buffers=2, grid=1, block=32, cluster=1, shared_bytes=0, element="float", **rest):
    """In `body`, `in` and `out` are the first and last buffers, `t` is the thread and `i` its place in the grid."""
    clusters = f"__cluster_dims__({cluster}, 1, 1) " if cluster > 1 else ""
    words = buffers + len(rest.get("sizes", ()))
    source = f"""{PRELUDE}
extern "C" __global__ void {clusters}__launch_bounds__({block})
{name}(const __grid_constant__ Buffers<{words}, 0> buffers) {{
  using T = {element};
  const T* in = (const T*)buffers.at[0];
  T* out = (T*)buffers.at[{buffers - 1}];
  T* shared = (T*)smem;
  const int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
  {body}
}}
"""
    return Kernel(name, source, (grid, 1, 1), (block, 1, 1), buffers, cluster, shared_bytes, **rest)


def apply(kernel, x, *, like=None, in_place=False, backend="auto"):
    """Launch a kernel with one operand and one result, which has the type of `like` or else of `x`."""
    like = x if like is None else like
    result = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return bridge.launch(kernel, [x], [result], [(0, 0)] if in_place else [], backend)[0]


def aligned(values):
    """A copy on a 64-byte boundary, as XLA's buffers on the CPU are."""
    values = np.asarray(values)
    raw = np.empty(values.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def emulate(emulated, inputs, outputs):
    """Run an `EmulatedKernel` on NumPy arrays, with no XLA in between."""
    emulated.run(*([(array.ctypes.data, array.nbytes) for array in arrays] for arrays in (inputs, outputs)))
