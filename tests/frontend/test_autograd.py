"""PyTorch differentiates through `ft.jit` functions."""

import functools

import jax
import jax.numpy as jnp
import pytest

import fusetrace as ft

torch = pytest.importorskip("torch")
jit = functools.partial(ft.jit, fallback="error")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def random(request):
    torch.manual_seed(0)
    return lambda *shape, **options: torch.randn(*shape, device=request.param, requires_grad=True, **options)


def assert_same_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    cotangent = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, cotangent) for each in (ours, theirs)))


@jit
def rms_norm(x, weight, epsilon=1e-6):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * weight


@jit
def attention(q, k, v):
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(q, k, v, is_causal=True)


@jit
def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def test_a_model_trains_with_eager_pytorchs_gradients(random):
    functional = torch.nn.functional
    table, scale, mixing = params = random(11, 16), random(16), random(16, 48)
    tokens = torch.randint(11, (2, 9), device=table.device)

    def loss(norm, attend, judge):
        q, k, v = (norm(table[tokens], scale) @ mixing / 4).view(2, 9, 3, 2, 8).unbind(2)
        return judge(attend(q, k, v).reshape(18, 16) @ table.T, tokens.view(18))

    def attend(*heads):
        return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in heads), is_causal=True).transpose(
            1, 2
        )

    optimiser, losses = torch.optim.SGD(params, 0.1), []
    for _ in range(4):
        ours = loss(rms_norm, attention, cross_entropy)
        theirs = loss(lambda x, weight: functional.rms_norm(x, (16,), weight, 1e-6), attend, functional.cross_entropy)
        optimiser.zero_grad()
        ours.backward()
        torch.testing.assert_close([each.grad for each in params], list(torch.autograd.grad(theirs, params)))
        optimiser.step()
        losses.append(ours.item())
    assert losses == sorted(losses, reverse=True)


def test_trees_scalars_static_arguments_and_results_without_a_gradient(random):
    @functools.partial(jit, static_argnames="power")
    def f(pair, factor, *, power):
        return {"best": pair[0].argmax(1), "unused": jnp.exp(pair[0]), "value": pair[0] ** power * pair[1] * factor}

    x, fixed = random(5, 3), random(3, 5).detach()
    for factor in (2.0, -3.0):
        results = f((x.T, fixed), factor, power=3)
        assert not results["best"].requires_grad
        assert_same_gradients(results["value"], x.T**3 * fixed * factor, [x])


def test_the_backward_pass_has_the_forward_passes_random_numbers(random):
    x = random(64)
    y = jit(
        lambda x, seed: jax.checkpoint(lambda x, key: x * jax.random.normal(key, x.shape))(x, jax.random.key(seed))
    )(x, 7)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0] * x, y)


def test_complex_gradients_follow_pytorchs_convention(random):
    z = random(6, dtype=torch.complex64)
    assert_same_gradients(jit(lambda z: z * z * 2j)(z), z * z * 2j, [z])


def test_float64_passes_gradcheck(random):
    with jax.enable_x64():
        assert torch.autograd.gradcheck(rms_norm, (random(2, 3, dtype=torch.float64), random(3, dtype=torch.float64)))


def test_an_argument_is_saved_as_it_is_and_may_not_change_before_the_backward_pass(random):
    x = random(8) * 1
    y = jit(jnp.sin)(x)
    assert [each.data_ptr() for each in y.grad_fn.saved_tensors] == [x.data_ptr()]
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_of_a_library_call_may_be_changed_in_place(random):
    x = random(8)
    assert_same_gradients(jit(lambda x: jnp.fft.fft(x).real)(x).relu_(), torch.fft.fft(x).real.relu(), [x])


def test_a_second_derivative_is_refused_and_not_taken_as_zero(random):
    x = random(4)
    with pytest.raises(NotImplementedError, match="twice"):
        torch.autograd.grad(jit(jnp.sin)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_a_parameter_is_just_a_tensor(random, mode):
    x, weight = random(3, 8), torch.nn.Parameter(random(8))
    tracked = rms_norm(x, weight)
    with mode():
        plain = rms_norm(x, weight)
    assert tracked.grad_fn and not plain.requires_grad
    torch.testing.assert_close(plain, tracked.detach())
    assert len(rms_norm.lower(x, weight).kernels) == 1


def test_even_the_first_call_works_inside_torch_compile(random):
    softplus, x = jit(lambda x: jnp.logaddexp(x, 0)), random(4, 8)
    compiled = torch.compile(lambda x: softplus(x * 2).sin(), backend="aot_eager")
    for _ in range(2):
        assert_same_gradients(compiled(x), torch.nn.functional.softplus(x * 2).sin(), [x])


def test_a_result_that_is_not_used_adds_nothing_even_where_its_slope_is_infinite(random):
    x = torch.zeros_like(random(4), requires_grad=True)
    jit(lambda x: (x * 2, jnp.sqrt((x * x).sum())))(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 4


def test_only_what_depends_on_an_argument_is_tied_to_it(random):
    step = jit(lambda x, unused, running: (x * 3, 0.9 * running + jax.lax.stop_gradient(x)))
    x, unused, running = random(4), random(4), random(4).detach()
    for _ in range(2):
        y, running = step(x, unused, running)
        y.sum().backward()
    assert (x.grad.tolist(), unused.grad, running.requires_grad) == ([6] * 4, None, False)


@pytest.mark.parametrize("transformation", [torch.func.grad, torch.func.vmap])
def test_torch_func_is_refused_by_name(random, transformation):
    with pytest.raises(ValueError, match=r"args\[0\] is inside a transformation of `torch.func`"):
        transformation(jit(jnp.sum))(random(4))
