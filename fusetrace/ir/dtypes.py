"""Element types, and how a kernel holds each one."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

Kind = Literal["bool", "int", "uint", "float", "foreign"]


@functools.cache
def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


@dataclass(frozen=True)
class DType:
    """An element type. Kernels never touch the kind "foreign" (tokens, 2-bit integers)."""

    name: str
    """NumPy's name for it."""
    bits: int
    """Its width in a device buffer."""
    kind: Kind
    short: str
    """Its name in printed IR, and that of its format struct in the prelude."""

    def __str__(self) -> str:
        return self.short

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def register(self) -> str:
        """The C type that holds a value during arithmetic. Narrow types are widened, exactly."""
        wide = self.bits == 64
        return {
            "bool": "bool",
            "int": "long long" if wide else "int",
            "uint": "unsigned long long" if wide else "unsigned",
            "float": "double" if wide else "float",
        }[self.kind]

    @property
    def numpy(self) -> np.dtype[Any]:
        return _numpy_dtype(self.name)

    def to_bits(self, value: Any) -> int:
        """The bit pattern of `value` in this type. Unlike floats, patterns tell -0.0 and NaN apart."""
        return int(np.asarray(value).astype(self.numpy).view(f"u{self.numpy.itemsize}"))

    def from_bits(self, bits: int) -> Any:
        """The NumPy scalar that has this bit pattern."""
        return np.asarray(bits, f"u{self.numpy.itemsize}").view(self.numpy)[()]


BOOL = DType("bool", 8, "bool", "pred")
I4, I8, I16, I32, I64 = (DType(f"int{bits}", bits, "int", f"i{bits}") for bits in (4, 8, 16, 32, 64))
U4, U8, U16, U32, U64 = (DType(f"uint{bits}", bits, "uint", f"u{bits}") for bits in (4, 8, 16, 32, 64))
F16, F32, F64 = (DType(f"float{bits}", bits, "float", f"f{bits}") for bits in (16, 32, 64))
BF16 = DType("bfloat16", 16, "float", "bf16")
F4 = DType("float4_e2m1fn", 4, "float", "f4e2m1fn")
FP8 = tuple(
    DType(f"float8_{layout}", 8, "float", f"f8{layout}")
    for layout in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz", "e4m3", "e3m4", "e8m0fnu")
)
NO_VALUE = DType("void", 0, "foreign", "void")

DTYPES = (BOOL, I4, I8, I16, I32, I64, U4, U8, U16, U32, U64, F4, *FP8, F16, BF16, F32, F64)
_BY_NAME = {dtype.name: dtype for dtype in DTYPES}


@functools.cache
def dtype_of(numpy_dtype: Any) -> DType:
    """Our type for a NumPy dtype; a foreign one if kernels do not support it."""
    dtype = np.dtype(numpy_dtype)
    return _BY_NAME.get(dtype.name) or DType(dtype.name, 8 * dtype.itemsize, "foreign", dtype.name)
