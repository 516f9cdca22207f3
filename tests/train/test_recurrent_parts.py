"""The stand-ins for the kernels of Mamba and the gated delta net, and their first weights."""

import importlib.util
import random

import pytest

from configurator.errors import ConfiguratorError
from configurator.train.recurrent_packages import require_kernels
from tests.support.jobs import recipe_for

pytestmark = pytest.mark.slow


def drawn(seed, *shapes):
    import torch

    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(x, generator=generator).requires_grad_() for x in shapes]


def assert_same_with_gradients(kernel, definition, inputs):
    import torch

    found, expected = kernel(*inputs), definition(*(x.double() for x in inputs))
    (weights,) = drawn(0, found.shape)
    results = [[x, *torch.autograd.grad((x * weights).sum(), inputs)] for x in (found, expected)]
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).abs().max() <= 2e-5 * exact.abs().max()


@pytest.mark.parametrize("seed", range(5))
def test_mamba_follows_its_recurrence(seed):
    import torch
    from torch.nn import functional

    from configurator.train import recurrent_kernels

    pick = random.Random(seed).randint
    seq, groups, width, states, taps = pick(1, 50), pick(1, 3), pick(1, 5), pick(1, 6), pick(1, 5)
    heads, chunk = groups * pick(1, 3), pick(1, 20)
    inner, channels = heads * width, heads * width + 2 * groups * states

    def kernel(projected, weight, bias, dt_bias, A_log, D):
        return recurrent_kernels.mamba_split_conv1d_scan_combined(
            projected, weight, bias, dt_bias, -A_log.exp(), D, chunk, width, groups
        )

    def definition(projected, weight, bias, dt_bias, A_log, D):
        z, mixed, dt = projected.split([inner, channels, heads], -1)
        mixed = functional.conv1d(mixed.mT, weight[:, None], bias, 1, taps - 1, groups=channels)
        x, B, C = functional.silu(mixed.mT).split([inner, groups * states, groups * states], -1)
        step, outputs = functional.softplus(dt + dt_bias), []
        for head in range(heads):
            first = head * groups // heads * states
            group, state, ys = slice(first, first + states), 0, []
            for t in range(seq):
                own, h = x[:, t, head * width :][:, :width], step[:, t, head, None, None]
                written = h * own[:, :, None] * B[:, t, None, group]
                state = (-h * A_log[head].exp()).exp() * state + written
                ys.append((state * C[:, t, None, group]).sum(-1) + D[head] * own)
            outputs.append(torch.stack(ys, 1))
        return torch.cat(outputs, -1) * functional.silu(z)

    shapes = (2, seq, inner + channels + heads), (channels, taps), (channels,), *[(heads,)] * 3
    assert_same_with_gradients(kernel, definition, drawn(seed, *shapes))


@pytest.mark.parametrize(("seq", "decay_rate"), [(2, 1), (64, 16), (65, 0.01), (150, 0.1)])
def test_the_delta_rule_follows_its_recurrence(seq, decay_rate):
    import torch
    from torch.nn import functional

    from configurator.train import recurrent_kernels

    def gates(alpha, beta):
        return -decay_rate * functional.softplus(alpha), beta.sigmoid()

    def kernel(q, k, v, alpha, beta):
        q, k = map(recurrent_kernels.l2norm, (q, k))
        return recurrent_kernels.chunk_gated_delta_rule(q, k, v, *gates(alpha, beta))[0]

    def definition(q, k, v, alpha, beta):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        g, beta = (x[..., None, None] for x in gates(alpha, beta))
        state, outputs = torch.zeros(2, 3, 4, 5, dtype=q.dtype), []
        for t in range(seq):
            key = k[:, t, :, :, None]
            forget = torch.eye(4) - beta[:, t] * key @ key.mT
            state = g[:, t].exp() * forget @ state + beta[:, t] * key @ v[:, t, :, None]
            outputs.append((q[:, t, :, None] @ state)[:, :, 0] / 4**0.5)
        return torch.stack(outputs, 1)

    shapes = [(2, seq, 3, *width) for width in ((4,), (4,), (5,), (), ())]
    assert_same_with_gradients(kernel, definition, drawn(seq, *shapes))


@pytest.mark.parametrize(
    ("preset", "key", "meaning", "low", "high"),
    [
        ("nemotron_h_tiny", "mixer.A_log", "exp", 1, 16),
        ("nemotron_h_tiny", "mixer.dt_bias", "softplus", 0.001, 0.1),
        ("nemotron_h_tiny", "mixer.D", "itself", 1, 1),
        ("nemotron_h_tiny", "mixer.norm.weight", "itself", 1, 1),
        ("nemotron_h_tiny", "mixer.conv1d.bias.B", "itself", -0.5, 0.5),
        ("qwen3_next_tiny", "self_attention.A_log", "exp", 1, 16),
        ("qwen3_next_tiny", "self_attention.dt_bias", "itself", 1, 1),
        ("qwen3_next_tiny", "self_attention.conv1d.weight.key", "itself", -0.5, 0.5),
    ],
)
def test_first_weights_span_the_ranges_of_megatron(preset, key, meaning, low, high):
    import torch

    from configurator.train import recurrent_weights

    meanings = {"exp": torch.exp, "softplus": torch.nn.functional.softplus, "itself": torch.clone}
    model, generator = recipe_for(preset, 1, "cpu").model, torch.Generator().manual_seed(0)
    weights = recurrent_weights.draw(model, f"decoder.layers.0.{key}", (9999,), generator)
    values = meanings[meaning](weights)
    assert [values.min().item(), values.max().item()] == pytest.approx([low, high], rel=0.01)


@pytest.mark.parametrize(
    ("preset", "gpu", "message"),
    [
        ("nemotron_h_tiny", "h100", "need mamba-ssm, causal-conv1d, einops, which"),
        ("nemotron_h_tiny", "cpu", "need einops, .* pip install .*einops$"),
        ("qwen3_next_tiny", "h100", "qwen3_next_tiny need flash-linear-attention"),
    ],
)
def test_a_missing_package_is_named(monkeypatch, preset, gpu, message):
    recipe, plain = recipe_for(preset, 1, gpu), recipe_for("llama_tiny", 1, gpu)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    require_kernels(plain)
    with pytest.raises(ConfiguratorError, match=message):
        require_kernels(recipe)
