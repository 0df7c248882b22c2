"""Random variants of attention: spellings, shapes, changes to the scores, masks and ways to weigh the values."""

from collections.abc import Callable
from dataclasses import dataclass

from fusetrace.testing.fuzzer.arrays import RandomArray
from fusetrace.testing.fuzzer.draft import ProgramBuilder
from fusetrace.testing.fuzzer.program import Value

_LENGTHS = (130, 16, 17, 33, 64, 65, 100, 128, 144, 197, 256, 257, 300, 400)
_HEADS = (64, 8, 16, 20, 32, 40, 64, 80, 96, 128, 128, 192, 256)
_FILLS = ("-1e30", "-jnp.inf", "-1e9", "jnp.finfo({}.dtype).min", "-1e4", "-20.0")
_MOST_SCORES = 100_000
_PRECISION = "precision='default'"
"""`check` asks for the highest wherever the program does not say, and no chain has that for float32."""


@dataclass(frozen=True)
class _Square:
    """The scores have the axes (batch, key head, query head within its group, query, key)."""

    draft: ProgramBuilder
    shape: tuple[int, int, int, int, int]
    dtype: str

    @property
    def query(self) -> str:
        """Its position among the keys."""
        queries, keys = self.shape[3:]
        return f"jnp.arange({max(keys - queries, 0)}, {max(keys, queries)})[:, None]"

    @property
    def key(self) -> str:
        return f"jnp.arange({self.shape[4]})"

    def floats(self, shape: tuple[int, ...]) -> Value:
        return self.draft.argument(RandomArray(shape, self.dtype, "normal", self.draft.rng.randrange(1000)))

    def integers(self, shape: tuple[int, ...], limit: int) -> str:
        array = RandomArray(shape, "int32", "indices", self.draft.rng.randrange(1000), limit=limit)
        return f"jnp.abs({self.draft.argument(array)})"

    def broadcast_shape(self) -> tuple[int, ...]:
        odds = (2, 2, 2, 4, 8)
        return tuple(1 if self.draft.one_in(each) else extent for extent, each in zip(self.shape, odds, strict=True))


def add_attention(draft: ProgramBuilder) -> Value:
    rng = draft.rng
    keys = rng.choice(_LENGTHS)
    queries = rng.choice((keys, keys, rng.choice(_LENGTHS), rng.choice((1, 1, 2, 5))))
    keys *= rng.choice((1, 4)) if queries < _LENGTHS[1] else 1
    outer = [rng.choice((1, 1, 2, 3)) for _ in range(3)]
    while outer[0] * outer[1] * outer[2] * queries * keys > _MOST_SCORES and max(outer) > 1:
        outer[outer.index(max(outer))] -= 1
    batch, heads, group = outer
    square = _Square(draft, (batch, heads, group, queries, keys), rng.choice(("bfloat16",) * 3 + ("float16",)))
    depth = rng.choice(_HEADS)
    width = rng.choice(_HEADS) if draft.one_in(4) else depth
    if batch * heads * group * max(queries, keys) * max(depth, width) > draft.most_elements:
        depth = width = _HEADS[0]
    extents = dict(zip("bhgqkde", (*square.shape, depth, width), strict=True))
    is_wide, repeats = draft.one_in(8), group > 1 and draft.one_in(3)

    def operand(orders: tuple[str, ...]) -> tuple[Value, str]:
        axes = rng.choice(orders)
        value = square.floats(tuple(extents[letter] for letter in axes))
        if is_wide:
            value = draft.assign(f"{value}.astype(jnp.float32) * 1.1")
        if repeats and "g" not in axes:
            place = axes.index("h") + 1
            return draft.assign(f"jnp.stack([{value}], {place}).repeat({group}, {place})"), axes.replace("h", "hg")
        return value, axes

    (q, q_axes), (k, k_axes) = operand(("bqhgd", "bhgqd", "qbhgd")), operand(("bkhd", "bhkd", "bkhd", "bhdk"))
    v, v_axes = operand(("bkhe", "bhke", "bkhe", "bhek"))
    wider = ", preferred_element_type=jnp.float32" * rng.randrange(2)
    spec, pair = (f"{q_axes},{k_axes}", f"{q}, {k}") if rng.randrange(2) else (f"{k_axes},{q_axes}", f"{k}, {q}")
    scale = depth**-0.5 * rng.choice((1, 1, 1, 4, 16))
    scores = draft.assign(f"jnp.einsum('{spec}->bhgqk', {pair}, {_PRECISION}{wider}) * {scale:.3g}")
    for change in rng.sample(_CHANGES, rng.choice((0, 0, 1, 1, 2))):
        scores = draft.assign(change(square, scores))
    masks = [draft.assign(mask(square)) for mask in rng.sample(_MASKS, rng.choice((1, 0, 1, 1, 2)))]
    weights = _weights(square, scores, masks)
    if draft.one_in(10):
        keep = f"jax.random.bernoulli(jax.random.key({rng.randrange(9)}), 0.75, {square.broadcast_shape()})"
        weights = draft.assign(f"jnp.where({keep}, {weights} / 0.75, 0)")
    result = rng.choice(("bqhge", "bhgqe", "bhgeq"))
    product = f"jnp.einsum('bhgqk,{v_axes}->{result}', {weights}.astype({v}.dtype), {v}, {_PRECISION})"
    return draft.assign(f"{product}.astype(jnp.{square.dtype})")


def _weights(square: _Square, scores: Value, masks: list[Value]) -> Value:
    draft = square.draft
    visible, form = " & ".join(map(str, masks)), draft.rng.randrange(10)
    if form == 9:
        return draft.assign(f"jax.nn.relu({scores}) / 64" + f" * ({visible})" * bool(masks))
    if form == 3 and masks and draft.one_in(2):
        kept = draft.assign(f"jax.nn.softmax({scores}.astype(jnp.float32)) * ({visible})")
        return draft.assign(f"{kept} / ({kept}.sum(-1, keepdims=True) + 1e-6)")
    if form == 8 and masks:
        return draft.assign(f"jax.nn.softmax({scores}, where={visible})")
    for mask in masks if draft.one_in(2) else [visible] * bool(masks):
        fill = draft.rng.choice(_FILLS[1::2] if scores.dtype == "float16" else _FILLS).format(scores)
        spellings = (
            f"jnp.where({mask}, {scores}, {fill})",
            f"jnp.where(~({mask}), {fill}, {scores})",
            f"{scores} + jnp.where({mask}, 0, {draft.rng.choice(('-jnp.inf', '-20.0'))}).astype({scores}.dtype)",
        )
        scores = draft.assign(draft.rng.choice(spellings))
    if form == 7:
        return draft.assign(f"jax.nn.sigmoid({scores} - 3)")
    if form == 6:
        return draft.assign(f"jnp.exp(jax.nn.log_softmax({scores}))")
    if form == 5:
        powers = draft.assign(f"jnp.exp({scores} - {scores}.max(-1, keepdims=True))")
        return draft.assign(f"{powers} / {powers}.sum(-1, keepdims=True)")
    if form == 4:
        sinks = f"jnp.broadcast_to({square.floats((square.shape[1], 1, 1, 1))}, {(*square.shape[:4], 1)})"
        return draft.assign(f"jax.nn.softmax(jnp.concatenate([{scores}, {sinks}], -1))[..., :-1]")
    return draft.assign(f"jax.nn.softmax({scores})")


def _capped(square: _Square, scores: Value) -> str:
    cap = square.draft.rng.choice((50, 30, 4))
    return f"{cap} * jnp.tanh({scores} / {cap})"


def _with_slopes(square: _Square, scores: Value) -> str:
    slopes = f"0.5 ** jnp.arange(2, {2 + square.shape[1]}).reshape(-1, 1, 1, 1)"
    return f"{scores} - ({slopes} * jnp.abs({square.query} - {square.key})).astype({scores}.dtype)"


def _with_bias(square: _Square, scores: Value) -> str:
    return f"{scores} + {square.floats(square.broadcast_shape())}"


def _with_temperatures(square: _Square, scores: Value) -> str:
    return f"{scores} * {square.floats((square.shape[1], 1, 1, 1))}"


def _causal(square: _Square) -> str:
    return f"{square.query} {square.draft.rng.choice(('>=', '>=', '>', '<='))} {square.key}"


def _window(square: _Square) -> str:
    distance, reach = f"{square.query} - {square.key}", square.draft.rng.choice((70, 3, 16, 128))
    return f"jnp.abs({distance}) < {reach}" if square.draft.one_in(2) else f"({distance} >= 0) & ({distance} < {reach})"


def _blocks(square: _Square) -> str:
    size = square.draft.rng.choice((64, 7, 50, 128))
    return f"{square.query} // {size} {square.draft.rng.choice(('==', '>=', '!='))} {square.key} // {size}"


def _lengths(square: _Square) -> str:
    lengths = square.integers((square.shape[0], 1, 1, 1, 1), square.shape[4])
    return f"{square.key} {square.draft.rng.choice(('<', '<', '>='))} {lengths}"


def _documents(square: _Square) -> str:
    ids = square.draft.assign(f"{square.integers((square.shape[0], 1, 1, 1, 1), 90)} + 9")
    return f"{square.query} // {ids} == {square.key} // {ids}"


def _from_data(square: _Square) -> str:
    return f"{square.integers(square.broadcast_shape(), 8)} > {square.draft.rng.choice((1, 4, 7))}"


_CHANGES: tuple[Callable[[_Square, Value], str], ...] = (
    _capped,
    _with_slopes,
    _with_bias,
    _with_bias,
    _with_temperatures,
)
_MASKS: tuple[Callable[[_Square], str], ...] = (_causal, _causal, _window, _blocks, _lengths, _documents, _from_data)
