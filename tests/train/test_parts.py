"""Properties of the trainer's parts that need no ranks, at sizes that tiny models do not reach."""

import math
import random
from types import SimpleNamespace

import numpy as np
import pytest

from configurator.train import masking

pytestmark = pytest.mark.slow


def test_any_flat_range_is_cut_into_boxes_that_cover_just_it():
    import torch

    from configurator.train.stored_tensors import Box

    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randint(1, 5) for _ in range(rng.randint(1, 4))]
        offset = tuple(rng.randint(0, 3) for _ in shape)
        start = rng.randrange(math.prod(shape))
        values = torch.arange(start, rng.randint(start + 1, math.prod(shape))) + 1
        whole = torch.zeros([8] * len(shape), dtype=torch.int64)
        boxes = list(Box("", tuple(whole.shape), offset, torch.empty(shape)).cut("", values, start))
        for box in boxes:
            whole[tuple(map(slice, box.offset, np.add(box.offset, box.data.shape)))] += box.data
        own = whole[tuple(map(slice, offset, np.add(offset, shape)))].flatten()
        assert own[start : start + len(values)].equal(values) and whole.sum() == values.sum()
        assert len(boxes) < 2 * len(shape)


@pytest.mark.parametrize(("keys_before", "cp"), [(5, 1), (700, 1), (None, 2), (1500, 2), (40, 4)])
def test_attention_in_blocks_equals_attention_with_a_whole_mask(keys_before, cp):
    import torch
    from megatron.core.transformer.enums import AttnMaskType

    from configurator.train.attention import TorchAttention

    seq, generator = 4800, torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(seq, 1, n, 8, generator=generator) for n in (4, 2, 2))
    config = SimpleNamespace(
        window_size=keys_before and (keys_before, 0),
        window_attn_skip_freq=None,
        attention_dropout=0,
        softmax_scale=None,
        softmax_type="vanilla",
    )
    attention = TorchAttention(config, 1, AttnMaskType.causal)
    distance = torch.arange(seq)[:, None] - torch.arange(seq)
    whole = attention._attend(
        query, key, value, (distance >= 0) & (distance <= (keys_before or seq))
    )
    for rank in range(cp):
        pieces = torch.arange(seq).view(2 * cp, -1)
        own = torch.cat([pieces[rank], pieces[-1 - rank]])
        group, saved = SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: cp), {}

        def note(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = attention._in_blocks(query[own].requires_grad_(), key, value, group)
        assert torch.allclose(output, whole[own], atol=1e-5)
        # One mask for all blocks: less than a whole one in fp32, even at this short length.
        kept_bytes = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        assert kept_bytes < 0.35 * 4 * seq**2


@pytest.mark.parametrize(("keys_before", "value_width"), [(None, 8), (100, 5), (1100, 12)])
def test_sinks_and_other_value_widths_equal_the_plain_formula(keys_before, value_width):
    import torch
    from megatron.core.transformer.enums import AttnMaskType

    from configurator.train.attention import TorchAttention

    seq, heads, scale = 1200, 4, 0.7  # two blocks of queries
    torch.manual_seed(0)
    shapes = (heads, 8), (2, 8), (2, value_width)
    query, key, value = (torch.randn(seq, 1, *x, requires_grad=True) for x in shapes)
    config = SimpleNamespace(
        window_size=keys_before and (keys_before, 0),
        window_attn_skip_freq=None,
        attention_dropout=0,
        softmax_type="learnable",
        num_attention_heads=heads,
        tensor_model_parallel_size=1,
        params_dtype=torch.float32,
    )
    attention = TorchAttention(config, 1, AttnMaskType.causal, softmax_scale=scale)
    sinks = torch.nn.init.normal_(attention.softmax_offset, mean=3)
    found = attention._in_blocks(query, key, value, SimpleNamespace(size=lambda: 1))

    distance = torch.arange(seq)[:, None] - torch.arange(seq)
    scores = torch.einsum("qbhd,kbhd->hqk", query, key.repeat_interleave(2, 2)) * scale
    odds = scores.exp() * ((distance >= 0) & (distance <= (keys_before or seq)))
    shares = odds / (odds.sum(2, keepdim=True) + sinks.exp()[:, None, None])
    expected = torch.einsum("hqk,kbhd->qbhd", shares, value.repeat_interleave(2, 2)).flatten(2)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gradients = (
        torch.autograd.grad(x.square().sum(), (query, key, value, sinks)) for x in (found, expected)
    )
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("span_lengths", "odds"),
    [
        (masking.bert_span_lengths, [6 / 11, 3 / 11, 2 / 11]),
        (masking.t5_span_lengths, [*(0.2 * 0.8**n for n in range(9)), 0.8**9]),
    ],
)
def test_masked_spans_have_megatrons_lengths_and_fill_their_budget(span_lengths, odds):
    rng = np.random.RandomState(0)
    assert np.bincount(span_lengths(10**5, rng))[1:] / 10**5 == pytest.approx(odds, abs=0.005)
    for length in (1, 2, 7, 64, 512):
        candidates, budget = np.arange(1, length + 1), max(round(0.15 * length), 1)
        spans = masking.choose_spans(candidates, span_lengths(length, rng), budget, rng)
        chosen = [position for span in spans for position in span]
        assert len(set(chosen) & set(candidates)) == len(chosen) == budget
        assert all(span == list(range(span[0], span[-1] + 1)) for span in spans)


def test_bert_sees_the_mask_in_eight_of_ten_places_and_the_token_in_one():
    seen = masking.hidden_for_bert(np.full(10**5, 7), 3, 30_000, np.random.RandomState(0))
    assert [np.mean(seen == 3), np.mean(seen == 7)] == pytest.approx([0.8, 0.1], abs=0.005)
