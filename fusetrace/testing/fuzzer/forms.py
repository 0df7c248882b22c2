"""The elementwise expressions and normalisations that random programs choose from."""

FLOAT_UNARY = (
    "-{x}", "jnp.abs({x})", "{x} * {x}", "{x} * 0.3", "{x} + 1.5", "{x} / 3", "jnp.tanh({x})", "jax.nn.relu({x})",
    "jax.nn.gelu({x})", "jax.nn.silu({x})", "jnp.exp(jnp.clip({x}, -8, 8))", "jnp.sqrt(jnp.abs({x}))",
    "lax.rsqrt({x} * {x} + 1)", "jnp.log({x})", "jnp.sqrt({x})", "jnp.floor({x})", "jnp.round({x} * 4)", "1 / {x}",
)  # fmt: skip
EXACT_UNARY = ("-{x}", "jnp.abs({x})", "{x} * {x}", "{x} * 3", "{x} + 1", "jax.nn.relu({x})", "jnp.clip({x}, -2, 2)")
RARE_FLOAT_UNARY = (
    "jnp.ceil({x})", "lax.round({x})", "jnp.sign({x})", "jnp.sin({x})", "jnp.cos({x})", "jnp.tan({x})",
    "jnp.log1p({x})", "jnp.expm1({x})", "jnp.exp2(jnp.clip({x}, -8, 8))", "jnp.cbrt({x})", "jnp.arctan({x})",
    "jnp.arcsin({x})", "jnp.arcsinh({x})", "jnp.cosh({x})", "lax.erf({x})", "lax.erf_inv({x})", "{x} ** 3",
    "jax.nn.softplus({x})", "jnp.isnan({x})", "jnp.isfinite({x})", "jnp.nan_to_num({x}, posinf=9, neginf=-9)",
    "lax.reduce_precision({x}, 5, 3)", "lax.lgamma(jnp.abs({x}) + 3)", "lax.stop_gradient({x})",
    "jnp.arccos({x})", "jnp.sinh({x})", "jnp.arccosh({x})", "jnp.arctanh({x})", "lax.erfc({x})", "jnp.log2({x})",
    "jnp.square({x})", "jax.nn.sigmoid({x})", "jnp.signbit({x})", "jax.nn.gelu({x}, approximate=False)",
)  # fmt: skip
# Their arguments stay away from the poles, where JAX's versions differ from one another.
SPECIAL_FUNCTIONS = (
    "lax.digamma({a})", "lax.polygamma(jnp.ones_like({a}), {a})", "lax.zeta({a} + 1, {b})", "lax.igamma({a}, {b})",
    "lax.igammac({a}, {b})", "lax.igamma_grad_a({a}, {b})", "lax.betainc({a}, {b}, {b} / 4)", "lax.bessel_i0e({a})",
    "lax.bessel_i1e({a})",
)  # fmt: skip
INTEGER_UNARY = (
    "-{x}", "~{x}", "jnp.abs({x})", "jnp.sign({x})", "{x} * 3", "{x} + 1", "{x} // 3", "{x} % 5", "{x} >> 1", "{x} & 7",
    "{x} ** 2", "lax.population_count({x})", "lax.clz({x})",
)  # fmt: skip
ORDERING = ("jnp.maximum({x}, {y})", "jnp.minimum({x}, {y})", "{x} < {y}", "{x} >= {y}", "{x} == {y}", "{x} != {y}")
_ARITHMETIC = ("{x} + {y}", "{x} - {y}", "{x} * {y}") * 5 + ORDERING
EXACT_BINARY = (*_ARITHMETIC, "{x} * {y} + {x}", "{x} - {x} * {y}")
FLOAT_BINARY = (
    *_ARITHMETIC, "{x} / {y}", "{x} / (jnp.abs({y}) + 1)", "{x} * {y} + {x}", "jnp.fmod({x}, {y})",
    "jnp.logaddexp({x}, {y})", "(jnp.abs({x}) + 1) ** jnp.tanh({y})", "jnp.arctan2({x}, {y})", "{x} <= {y}",
    "{x} > {y}", "jnp.nextafter({x}, {y})",
)  # fmt: skip
BITWISE = ("{x} & {y}", "{x} | {y}", "{x} ^ {y}")
INTEGER_BINARY = (*_ARITHMETIC, *BITWISE, "{x} // {y}", "{x} % {y}", "{x} << {y}", "{x} >> {y}", "{x} << ({y} & 7)")
OF_ONE_SHAPE = ("lax.clamp({x}, {y}, {z})", "lax.select_n(({x} > {y}).astype(int) + ({x} > {z}), {x}, {y}, {z})")
OF_ONE_SHAPE_FLOAT = ("lax.lt_to_p.bind({x}, {y})", "lax.le_to_p.bind({x}, {y})", "lax.eq_to_p.bind({x}, {y})")
OF_ONE_SHAPE_INTEGER = (
    "lax.mulhi({x}, {y})", "lax.div({x}, {y})", "lax.rem({x}, {y})", "lax.shift_right_logical({x}, {y})",
    "lax.shift_right_arithmetic({x}, {y})",
)  # fmt: skip
EXACT_COMPLEX_UNARY = (
    "-{x}",
    "{x}.conj()",
    "{x}.real",
    "{x}.imag",
    "{x} * {x}",
    "{x} * (2 - 1j)",
    "{x} + 1j",
    "{x} ** 3",
)
# Adding 0.3 + 0.3j moves whole numbers off the branch cuts and poles, where the sign of a zero would decide.
COMPLEX_UNARY = (
    *EXACT_COMPLEX_UNARY, "jnp.abs({x})", "jnp.sign({x})", "{x} / 3", "({x} * {x}.conj()).real",
    "jnp.exp(1j * {x}.real)",
    *(f"{name}({{x}} + (0.3 + 0.3j))" for name in (
        "jnp.angle", "jnp.sqrt", "lax.rsqrt", "jnp.log", "jnp.log1p", "jnp.reciprocal", "jnp.arcsin", "jnp.arctanh",
    )),
    *(f"jnp.{name}({{x}} / (1 + abs({{x}}) / 4))" for name in ("exp", "expm1", "sin", "cos", "tan", "cosh", "tanh")),
)  # fmt: skip
EXACT_COMPLEX_BINARY = ("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} * {y}.conj()", "{x} * {y}.real", "{x} == {y}")
COMPLEX_BINARY = (*EXACT_COMPLEX_BINARY, "{x} / ({y} + 0.3j)", "({x} + 0.3j) ** jnp.tanh({y}.real)")
NORMALISATIONS = (
    "jax.nn.softmax({x}, {axes})",
    "jax.nn.log_softmax({x}, {axes})",
    "jax.nn.logsumexp({x}, {axes})",
    "({x} - {x}.mean({axes}, keepdims=True)) * lax.rsqrt({x}.var({axes}, keepdims=True) + 1e-3)",
    "{x} * lax.rsqrt(({x} * {x}).mean({axes}, keepdims=True) + 1e-3)",
    "{x} / jnp.abs({x}).max({axes}, keepdims=True)",
)
ANY_NORMALISATIONS = ("{x} - {x}.max({axes}, keepdims=True)", "{x} * {x}.sum({axes}, {x}.dtype, keepdims=True)")
