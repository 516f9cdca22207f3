"""The rows that packs become, and attention within them, for any lengths and any cp."""

import itertools
import random
from types import SimpleNamespace

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # Megatron's, on import

SEQ = 48


def group(rank=0, size=1):
    return SimpleNamespace(rank=lambda: rank, size=lambda: size)


def random_pack(rng):
    """Return each conversation's tokens, which all differ, and the sample that holds them."""
    import torch

    cuts = sorted(rng.sample(range(1, SEQ + 1), rng.randint(1, 6)))
    ids = torch.tensor(rng.sample(range(1, 10**6), SEQ)) * (torch.arange(SEQ) < cuts[-1])
    lengths = [stop - start for start, stop in itertools.pairwise([0, *cuts, SEQ])]
    positions = torch.cat([torch.arange(length) for length in lengths])
    sample = {"tokens": ids, "labels": ids * 2, "positions": positions, "loss_mask": ids > 0}
    return [x.tolist() for x in ids.split(lengths)[:-1]], sample


@pytest.mark.parametrize("cp", [1, 2, 3, 8])
def test_a_row_holds_each_conversation_once_and_as_transformer_engine_splits_it(cp, monkeypatch):
    import torch

    from configurator.train import packs

    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_, **__: None)
    monkeypatch.setattr(packs.parallel_state, "get_data_parallel_group", group)
    layout = SimpleNamespace(cp=cp, tp=2, dp=1, mbs=2)
    for rng in map(random.Random, range(25)):
        chats, samples = zip(*(random_pack(rng) for _ in range(layout.mbs)), strict=True)
        batch = {name: torch.stack([x[name] for x in samples]) for name in samples[0]}
        ranks = []
        for own in (group(rank, cp) for rank in range(cp)):
            monkeypatch.setattr(packs.parallel_state, "get_context_parallel_group", lambda x=own: x)
            (part,), length, _ = packs.packed_batch([batch], layout)
            ranks.append(part)
            real = [part.tokens[0, x].tolist() for x in part.members]
            assert all(
                set(x) <= set(y["tokens"].tolist()) for x, y in zip(real, samples, strict=True)
            )
            assert torch.equal(part.members.any(dim=0), part.tokens[0] > 0)
            assert torch.equal(part.labels, part.tokens * 2)
        lengths, longest = part.boundaries.cu_seqlens_q.diff(), part.boundaries.max_seqlen_q
        assert lengths.sum() == length and length % (cp * layout.tp) == 0
        assert lengths.min() > 0 and lengths.max() <= longest < length
        assert sum(x.loss_weights.sum() for x in ranks) == pytest.approx(cp)

        found = []
        for parts in zip(
            *(x.tokens[0].split((lengths // cp).tolist()) for x in ranks), strict=True
        ):
            halves = [x.view(min(cp, 2), -1) for x in parts]
            whole = torch.cat([x[0] for x in halves] + [x[1] for x in halves[::-1] if cp > 1])
            found.append(whole[: whole.count_nonzero()].tolist())
        assert [x for x in found if x] == [*chats[0], *chats[1]]


@pytest.mark.parametrize("window", [None, 5, 20])
@pytest.mark.parametrize("sinks", [False, True])
def test_attention_stays_within_each_conversation(window, sinks, monkeypatch):
    import torch
    from megatron.core.transformer.enums import AttnMaskType

    from configurator.train import attention, packs

    monkeypatch.setattr(attention, "QUERY_BLOCK", 8)
    monkeypatch.setattr(attention.parallel_state, "get_context_parallel_group", group)
    config = SimpleNamespace(
        window_size=window and (window, 0),
        window_attn_skip_freq=None,
        softmax_scale=None,
        softmax_type="vanilla",
        attention_dropout=0,
    )
    module, edges = attention.TorchAttention(config, 1, AttnMaskType.causal), [0, 1, 7, 14, 41, 48]
    torch.manual_seed(0)
    query, key, value = torch.randn(3, SEQ, 2, 4)
    module.softmax_offset = torch.randn(2) if sinks else None
    found = module(query, key, value, None, packed_seq_params=packs._boundaries(edges, 1, "cpu"))

    places = torch.arange(SEQ)
    owner, back = torch.bucketize(places, torch.tensor(edges), right=True), places[:, None] - places
    is_visible = (owner[:, None] == owner) & (back >= 0) & (back <= (window or SEQ))
    weights = (torch.einsum("qhd,khd->hqk", query, key) / 2).exp() * is_visible
    totals = weights.sum(2) + (module.softmax_offset.exp()[:, None] if sinks else 0)
    expected = torch.einsum("hqk,khd->qhd", weights / totals[..., None], value)
    torch.testing.assert_close(found, expected.flatten(1))
