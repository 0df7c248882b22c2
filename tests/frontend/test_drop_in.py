"""All that `jax.jit` offers: its options, its errors, and the members of the function and of its stages."""

import copy
import dataclasses
import functools
import gc
import logging
import pickle
import re
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Spec
from jax.experimental.layout import Format, Layout

import fusetrace as ft

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)
CPU = jax.devices("cpu")[-1]


def scaled(x, factor=2.0):
    return jnp.tanh(x) * factor


def has_kernels(lowered):
    return "custom_call @fusetrace" in lowered.as_text()


def public(stage):
    return [name for name in dir(stage) if not name.startswith("_")]


# Options.

DEFAULTS = dict.fromkeys(
    ["static_argnums", "static_argnames", "donate_argnums", "donate_argnames", "device", "backend"]
)
OPTIONS = {
    "defaults, as wrappers pass them": {**DEFAULTS, "keep_unused": False, "inline": False, "compiler_options": None},
    "device": {"device": CPU},
    "backend cpu": {"backend": "cpu"},
    "the default backend by name": {"backend": jax.default_backend()},
    "inline": {"inline": True},
    "keep_unused": {"keep_unused": True},
    "compiler_options": {"compiler_options": {"xla_embed_ir_in_executable": True}},
    "shardings": {"in_shardings": (sharding := jax.device_put(0, CPU).sharding), "out_shardings": sharding},
    "layouts": {"out_shardings": Format(Layout((1, 0)), sharding)},
}


@pytest.mark.filterwarnings("ignore:backend and device argument")
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option_does_what_it_does_in_jax(options):
    ours, theirs = (jit(lambda x, unused: scaled(x), **options) for jit in (ft.jit, jax.jit))
    got, wanted = ours(X, X), theirs(X, X)
    np.testing.assert_allclose(got, wanted, rtol=1e-5)
    assert (got.format, got.committed) == (wanted.format, wanted.committed)
    assert has_kernels(ours.lower(X, X))
    assert ours.lower(X, X).compile().input_formats == theirs.lower(X, X).compile().input_formats


def test_an_inlined_function_keeps_its_kernels():
    assert has_kernels(jax.jit(lambda x: ft.jit(scaled, inline=True)(x) + 1).lower(X))


@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnames": "x"}])
def test_donation_through_the_stages(options):
    low = ft.jit(scaled, **options).lower(X)
    assert low.donate_argnums == low.compile().donate_argnums == (0,)
    low.compile()(x := jnp.array(X) + 0)
    assert x.is_deleted()


def test_static_names_from_an_iterator():
    f = ft.jit(lambda x, word: x * len(word), static_argnames=iter(["word"]))
    assert f(1, "two") == f.lower(1, "two", target="sm_80").compile()(1) == 3


def test_lower_leaves_the_function_its_own_target():
    by_name = ft.jit(lambda x, target: x * len(target or "a"), static_argnames="target")
    assert by_name.lower(1, target="two").compile()(1) == 3 and by_name.lower(1, target=None).compile()(1) == 1
    assert by_name.lower(1, "two", target="sm_80").target.arch == "sm_80"
    by_keywords = ft.jit(lambda **arrays: arrays["target"] * 2)
    assert by_keywords.lower(target=2).compile()(target=2) == 4
    with pytest.raises(ValueError, match="unknown target 'h100'"):
        by_keywords.lower(target="h100")


def test_it_can_take_the_place_of_jax_jit(monkeypatch):
    monkeypatch.setattr(jax, "jit", ft.jit)
    assert jax.jit(lambda x: x * 5).lower(X).kernels


# Errors.


class Scaler:
    def __call__(self, x, factor):
        return x * factor if factor else x


MISUSES = {
    "not callable": lambda jit: jit(3),
    "None": lambda jit: jit(None),
    "a generator": lambda jit: jit(lambda x: (yield x))(X),
    "a string argument": lambda jit: jit(scaled)(X, "two"),
    "a string in a pytree": lambda jit: jit(scaled)({"a": [X, "two"]}),
    "an overflow": lambda jit: jit(scaled)(X, 2**70),
    "an array of objects": lambda jit: jit(scaled)(np.array([None])),
    "too many arguments": lambda jit: jit(scaled)(X, X, X),
    "an unknown keyword": lambda jit: jit(scaled)(X, y=X),
    "a string result": lambda jit: jit(lambda x: {"a": "two"})(X),
    "an unhashable static argument": lambda jit: jit(scaled, static_argnums=1)(X, [2]),
    "the same, lowered": lambda jit: jit(scaled, static_argnums=1).lower(X, [2]),
    "static_argnums past the end": lambda jit: jit(scaled, static_argnums=2),
    "an unknown static name": lambda jit: jit(scaled, static_argnames="y"),
    "static and donated": lambda jit: jit(scaled, static_argnums=0, donate_argnums=0),
    "shardings for other arguments": lambda jit: jit(scaled, in_shardings=(None, None))(X),
    "shardings for other results": lambda jit: jit(scaled, out_shardings=(sharding, sharding))(X),
    "a branch on a tracer": lambda jit: jit(Scaler().__call__)(X, 2.0),
    "the same in an object": lambda jit: jit(Scaler())(X, 2.0),
    "the same in a partial": lambda jit: jit(functools.partial(Scaler.__call__, None, X))(2.0),
    "two devices": lambda jit: jit(scaled)(*(jax.device_put(X, device) for device in jax.devices("cpu")[:2])),
    "an unknown compiler option": lambda jit: jit(scaled).lower(X).compile({"no_such_option": 1}),
    "compiled for other shapes": lambda jit: jit(scaled).lower(X).compile()(X[0]),
    "compiled for other pytrees": lambda jit: jit(scaled).lower(X).compile()([X]),
    "compiled and transformed": lambda jit: jax.vmap(jit(scaled).lower(X[0]).compile())(X),
    "an unknown dialect": lambda jit: jit(scaled).lower(X).as_text("llvm"),
}


def error_of(misuse, jit):
    with pytest.raises(Exception) as caught:
        misuse(jit)
    return caught.type, re.sub(r"0x[0-9a-f]+", "", str(caught.value))


@pytest.mark.parametrize("misuse", MISUSES.values(), ids=MISUSES)
def test_a_misuse_gets_the_error_that_jax_gives(misuse):
    assert error_of(misuse, ft.jit) == error_of(misuse, jax.jit)


def log_of_negatives(x):
    return jnp.log(x - 1) + 2


@pytest.mark.parametrize(
    ("use", "flag", "operation"),
    [
        (lambda jit: jit(log_of_negatives)(X), jax.debug_nans, "log"),
        (lambda jit: jit(log_of_negatives)(X.T), jax.debug_nans, "log"),
        (lambda jit: jit(lambda x: jit(log_of_negatives)(x) * 2)(X), jax.debug_nans, "log"),
        (lambda jit: jax.jit(lambda x: jit(log_of_negatives)(x) * 2)(X), jax.debug_nans, "log"),
        (lambda jit: jit(lambda x: jnp.divide(1, x * 0) + 2)(X), jax.debug_infs, "div"),
        (lambda jit: jax.vmap(jit(log_of_negatives))(X), jax.debug_nans, "log"),
        (lambda jit: jax.grad(jit(log_of_negatives))(0.0), jax.debug_nans, "log"),
        (lambda jit: jax.grad(jit(lambda x: jnp.sqrt(x) * x))(0.0), jax.debug_nans, "mul"),
    ],
)
def test_debug_nans_and_infs_name_the_operation(use, flag, operation):
    with flag(True), pytest.raises(FloatingPointError, match=f"encountered in {operation}"):
        use(ft.jit)


def test_a_cache_miss_is_explained_once_at_the_users_line(caplog):
    f = ft.jit(lambda x: jnp.tanh(x) * 2)
    for x, reason in (X, "never seen function"), (X[0], "different input types"):
        caplog.clear()
        with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING):
            f(x), f(x)
        (message,) = [each for each in caplog.messages if "TRACING CACHE MISS" in each]
        assert f"MISS at {__file__}" in message and reason in message and "re-defined" not in message


def test_the_misses_of_nested_functions_are_still_explained(caplog):
    inner = jax.jit(lambda x: x * 2)
    with jax.explain_cache_misses(True):
        ft.jit(lambda x: inner(x) + 1)(X)
    assert sum("TRACING CACHE MISS" in each for each in caplog.messages) == 2


# The function.


def test_it_has_the_members_of_jaxs_and_the_attributes_of_the_function():
    def fn(x):
        return x * 2

    fn.tag, fn.lower, fn._jit = 3, "shadow", "private"
    f = ft.jit(fn)
    assert set(public(jax.jit(scaled))) <= set(public(f)) and isinstance(f, jax.stages.Wrapped)
    assert f.tag == ft.jit(f).tag == jax.jit(f).tag == 3
    assert ft.jit(f).lower(X).kernels and f(1) == 2 and f._cache_size() == 1


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_keeps_options_and_attributes(duplicate):
    f = ft.jit(scaled, static_argnames="factor", target="sm_80")
    f.tag = 3
    twin = duplicate(f)
    assert twin.tag == 3 and twin.lower(X, 3).target.arch == "sm_80"
    np.testing.assert_array_equal(twin(X, 3), f(X, 3))


@pytest.mark.parametrize("make", [lambda: lambda x, y: x * y, lambda: functools.partial(scaled), jnp.vectorize])
def test_programs_are_named_as_in_jax(make):
    fn = make(scaled) if make is jnp.vectorize else make()
    assert ft.jit(fn).trace(X, X).fun_name == jax.jit(fn).trace(X, X).fun_name


def test_any_callable_is_traced_once_however_often_it_is_wrapped():
    traces = []
    fn = functools.partial(lambda x: traces.append(None) or x * 2)
    ft.jit(fn)(X), ft.jit(fn)(X)
    assert len(traces) == 1


def test_nothing_outlives_the_function():
    table = jnp.asarray(X) + 1
    inner = jax.jit(lambda x, table=table: x * table)
    f = ft.jit(lambda x, inner=inner: inner(x) + 1)
    f(X), f.lower(X), jax.vjp(f, X)
    references = [weakref.ref(each) for each in (f, f.__wrapped__, table)]
    del f, inner, table
    jax.clear_caches()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_no_tracer_leaks():
    with jax.checking_leaks():
        assert jax.grad(ft.jit(lambda x: ft.jit(lambda y: x * y)(2.0)))(1.0) == 2


# The stages.


def test_each_stage_is_jaxs_with_all_its_members():
    def stages(jit):
        f = jit(lambda x, unused, *, y: {"a": scaled(x) + y}, donate_argnums=0)
        traced = f.trace(X, 1, y=X)
        return traced, traced.lower(), f.lower(X, 1, y=X), f.lower(X, 1, y=X).compile()

    for ours, theirs in zip(stages(ft.jit), stages(jax.jit), strict=True):
        assert isinstance(ours, type(theirs))
        for name in public(theirs):
            got, wanted = getattr(ours, name), getattr(theirs, name)
            assert callable(wanted) or name in ("jaxpr", "lojax") or got == wanted, name


def test_the_text_of_each_dialect_has_the_launches():
    low = ft.jit(scaled).lower(X)
    texts = low.as_text("hlo"), low.as_text(debug_info=True), low.compiler_ir(), low.compiler_ir("hlo").as_hlo_text()
    assert all(low.kernels[0].name in str(text) for text in texts)


def test_the_types_of_a_lowering_need_no_compiler(monkeypatch):
    monkeypatch.delattr("fusetrace.runtime.bridge._load")
    low = ft.jit(lambda x: x.sum(0) * 7).lower(X, target="sm_100")
    assert low.out_info.shape == (6,) and low.in_avals[0][0].shape == low.args_info[0][0].shape == X.shape


def test_a_lowering_outlives_its_arguments_and_its_context():
    x = jnp.asarray(X) + 0
    low, alive = ft.jit(scaled).lower(x), weakref.ref(x)
    del x
    assert alive() is None
    np.testing.assert_allclose(low.compile()(X), scaled(X), rtol=1e-5)

    with jax.enable_x64(True):
        low = ft.jit(lambda x: x * np.arange(3.0)).lower(np.ones(3))
    assert low.compile().out_info.dtype == np.float64

    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    with jax.set_mesh(mesh):
        low = ft.jit(scaled, in_shardings=jax.P("x")).lower(X)
    assert low.compile()(X).sharding == jax.NamedSharding(mesh, jax.P("x"))


@pytest.mark.parametrize(
    "analysed",
    [
        lambda f, x: f.lower(x),
        lambda f, x: f.lower(x).compile(),
        lambda f, x: f.trace(x).lower().compile(),
    ],
)
def test_cost_analysis_counts_our_kernels(analysed):
    cost = analysed(ft.jit(scaled), Spec((8, 16), np.float32)).cost_analysis()
    assert cost == {"flops": 128, "transcendentals": 128, "bytes accessed": 1024}


def test_cost_analysis_adds_library_calls_and_counts_one_device():
    x = jnp.ones((64, 64))
    low = ft.jit(lambda x: jax.nn.softmax(x @ x)).lower(x)
    cost, product = low.compile().cost_analysis(), jax.jit(lambda x: x @ x).lower(x).compile().cost_analysis()
    assert cost["bytes accessed"] == product["bytes accessed"] + 2 * x.nbytes
    assert cost["flops"] > product["flops"]

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",)), jax.P("x"))
    cost = ft.jit(scaled).lower(jax.device_put(x, rows)).compile().cost_analysis()
    assert (cost["flops"], cost["bytes accessed"]) == (x.size / 4, 2 * x.nbytes / 4)


def test_memory_analysis_counts_the_buffers_between_kernels():
    low = ft.jit(lambda x: (x - x.mean()).sum()).lower(Spec((4096, 1024), np.float32))
    memory = low.compile().memory_analysis()
    assert len(low.kernels) > 1 and memory.temp_size_in_bytes >= low.kernels[0].bytes_written > 0
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (4096 * 1024 * 4, 4)


def test_an_unusable_donation_is_told_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        low = ft.jit(lambda x: x.sum(), donate_argnums=0).lower(X)
        low.out_info, low.compile().cost_analysis()
    assert sum("donated buffers" in str(each.message) for each in caught) == 1


def test_wrapping_one_jitted_function_as_another_changes_only_its_name():
    loss = ft.jit(lambda x: (x * x).sum())
    gradient = functools.update_wrapper(ft.jit(jax.grad(loss)), loss)
    np.testing.assert_array_equal(gradient(jnp.arange(3.0)), [0, 2, 4])


def test_a_result_may_check_its_leaves():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Checked:
        value: jax.Array

        def __post_init__(self):
            assert isinstance(self.value, jax.Array)

    assert ft.jit(lambda x: Checked(x + 1))(1.0).value == 2


def test_a_lowered_function_outlives_its_jit():
    x = np.ones((2, 3), np.float32).T
    low = ft.jit(lambda x: x * 2).lower(x)
    gc.collect()
    np.testing.assert_array_equal(low.compile()(x), 2 * x)


def test_a_static_argument_need_not_be_a_pytree():
    FrozenDict = pytest.importorskip("flax.core").FrozenDict
    assert ft.jit(lambda x, table: x * table[1], static_argnums=1)(3.0, FrozenDict({1: 2, "a": 3})) == 6
