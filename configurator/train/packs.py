"""Packs of conversations as Megatron takes them: one row of tokens, and where each part starts.

The data's packs are the same under every layout. Context parallelism splits each conversation
into 2 x cp equal pieces, so its padding is added here.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

from configurator.recipes.schema import Layout
from configurator.train.attention import own_packed_tokens

Batch = dict[str, torch.Tensor]
# A pack that outgrows seq does so by at least this share, so that few shapes occur.
_GROWTH_STEP = 1 / 64


class Packs(NamedTuple):
    """This cp rank's part of a micro-batch. The first four are [1, tokens]."""

    tokens: torch.Tensor
    labels: torch.Tensor
    positions: torch.Tensor
    loss_weights: torch.Tensor  # the loss is the sum of these times the tokens' losses
    members: torch.Tensor  # [packs, tokens]: true for a pack's own tokens, without its padding
    boundaries: Any  # Megatron's PackedSeqParams


class PackedBatch(NamedTuple):
    microbatches: list[Packs]
    row_tokens: int  # of each micro-batch, over all cp ranks
    answer_tokens: int  # of the global batch


def packed_batch(own: Sequence[Batch], layout: Layout) -> PackedBatch:
    """Lay out this replica's micro-batches. All ranks call it together."""
    unit = 2 * layout.cp if layout.cp > 1 else 1
    spans = [
        [_conversations(*pack) for pack in zip(x["positions"], x["loss_mask"], strict=True)]
        for x in own
    ]
    length = own[0]["tokens"].shape[1]
    answers = torch.stack([x["loss_mask"].count_nonzero() for x in own]).sum()
    torch.distributed.all_reduce(answers, group=parallel_state.get_data_parallel_group())
    if layout.cp > 1:
        needs = [sum(_rounded_up(len(x), unit) for x in pack) for mb in spans for pack in mb]
        longest = answers.new_tensor(max(needs))
        # Pipelines and the experts' all-gather expect one shape on every rank.
        torch.distributed.all_reduce(longest, torch.distributed.ReduceOp.MAX)
        step = _rounded_up(max(int(length * _GROWTH_STEP), 1), unit * layout.tp)
        length += _rounded_up(max(int(longest) - length, 0), step)
    # Megatron averages over micro-batches and over the ranks of dp and cp.
    weight = len(own) * layout.dp * layout.cp / max(int(answers), 1)
    microbatches = [_laid_out(*x, length, unit, weight) for x in zip(own, spans, strict=True)]
    return PackedBatch(microbatches, length * layout.mbs, int(answers))


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _conversations(positions: torch.Tensor, loss_mask: torch.Tensor) -> list[range]:
    """Return where each conversation of a pack lies. What has no answer is padding."""
    starts, is_answer = (positions == 0).nonzero().flatten().tolist(), loss_mask.cpu()
    parts = map(range, starts, [*starts[1:], len(positions)])
    return [x for x in parts if is_answer[x.start : x.stop].any()]


def _laid_out(
    batch: Batch, spans: list[list[range]], length: int, unit: int, weight: float
) -> Packs:
    """Pad each conversation to a multiple of `unit` and each pack to `length`, and join them."""
    device, seq = batch["tokens"].device, batch["tokens"].shape[1]
    sources = torch.full((len(spans) * length,), -1)  # the token of `batch` for each place
    edges = [0]
    for pack, conversations in enumerate(spans):
        for span in conversations:
            places = slice(edges[-1], edges[-1] + len(span))
            sources[places] = torch.arange(span.start, span.stop) + pack * seq
            edges.append(edges[-1] + _rounded_up(len(span), unit))
        if edges[-1] < (pack + 1) * length:
            edges.append((pack + 1) * length)
    group = parallel_state.get_context_parallel_group()
    sources = sources[own_packed_tokens(edges, group.rank(), group.size())].to(device)[None]
    # Padding is 0, which is also what prediction layers find after a conversation's end.
    values = {name: x.flatten()[sources] * (sources >= 0) for name, x in batch.items()}
    return Packs(
        tokens=values["tokens"],
        labels=values["labels"],
        positions=values["positions"],
        loss_weights=values["loss_mask"].float() * weight,
        members=sources // seq == torch.arange(len(spans), device=device)[:, None],
        boundaries=_boundaries(edges, unit, device),
    )


def _boundaries(edges: list[int], unit: int, device: torch.device) -> Any:
    """Describe the row in Transformer Engine's THD format.

    Padding counts as part of the conversation before it, which cannot see it. So every attention
    kernel takes the row, while FlashAttention 2 would refuse gaps.
    """
    offsets = torch.tensor(edges, dtype=torch.int32, device=device)
    longest = edges[-1]
    if len(edges) > 2:
        # Megatron keeps a RoPE table for each length, so lengths are rounded to powers of two. A
        # table as long as the row would keep positions from restarting.
        units = int(offsets.diff().max()) // unit
        longest = min(unit << (units - 1).bit_length(), edges[-1] - unit)
    # From 0.17 on, Mamba's layers read an index that is made from the row's length.
    has_total = any(x.name == "total_tokens" for x in dataclasses.fields(PackedSeqParams))
    return PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=offsets,
        cu_seqlens_kv=offsets,
        cu_seqlens_q_padded=offsets,
        cu_seqlens_kv_padded=offsets,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        **({"total_tokens": edges[-1]} if has_total else {}),
    )
