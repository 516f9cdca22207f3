"""Core attention on torch's fused kernel, used when Transformer Engine is absent."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import (
    is_layer_window_attention,
    make_sharded_tensors_for_checkpoint,
)
from torch import nn
from torch.nn import functional

QUERY_BLOCK = 1024  # queries that share a mask, where attention is not plainly causal


class TorchAttention(nn.Module):
    """Megatron's core attention on torch's SDPA. Under cp it gathers all keys and values."""

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: Any,
        softmax_scale: float | None = None,  # latent attention has its own
        **_: Any,
    ) -> None:
        super().__init__()
        self.config, self.causal = config, attn_mask_type == AttnMaskType.causal
        windowed = is_layer_window_attention(
            config.window_size, config.window_attn_skip_freq, layer_number
        )
        self.keys_before: int | None = config.window_size[0] if windowed else None
        self.scale = softmax_scale or config.softmax_scale
        self.softmax_offset = _sinks(config) if config.softmax_type == "learnable" else None

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> Any:
        return make_sharded_tensors_for_checkpoint(
            self.state_dict(keep_vars=True),
            prefix,
            {"softmax_offset": 0},
            sharded_offsets,
            tp_group=parallel_state.get_tensor_model_parallel_group(),
            dp_cp_group=parallel_state.get_data_parallel_group(with_context_parallel=True),
        )

    def forward(
        self,
        query: torch.Tensor,  # [seq, batch, heads, head size], as are the key and the value
        key: torch.Tensor,
        value: torch.Tensor,
        # True where a key is padding. Cross attention gets the queries' mask before it.
        attention_mask: torch.Tensor | tuple[torch.Tensor, torch.Tensor] | None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> torch.Tensor:
        group = parallel_state.get_context_parallel_group()
        if packed_seq_params is not None:
            return self._within_conversations(query, key, value, packed_seq_params, group)
        if isinstance(attention_mask, tuple):
            attention_mask = attention_mask[1]
        if group.size() > 1:
            key, value = _whole_sequence(key, group), _whole_sequence(value, group)
        is_plain = group.size() == 1 and self.keys_before is None and self.softmax_offset is None
        if self.causal and attention_bias is None and not is_plain:
            return self._in_blocks(query, key, value, group)
        mask = None if attention_mask is None else ~attention_mask
        if attention_bias is not None:
            if self.causal:
                mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril()
            mask = attention_bias if mask is None else attention_bias.masked_fill(~mask, -torch.inf)
        return self._attend(query, key, value, mask)

    def _within_conversations(
        self,
        query: torch.Tensor,  # [tokens, heads, head size], as are the key and the value
        key: torch.Tensor,
        value: torch.Tensor,
        boundaries: Any,
        group: Any,
    ) -> torch.Tensor:
        """Attend within each conversation of a packed row, which takes no mask between them."""
        edges, cp = boundaries.cu_seqlens_q.tolist(), group.size()
        if cp > 1:
            order = torch.cat([own_packed_tokens(edges, rank, cp) for rank in range(cp)])
            places = order.argsort().to(key.device)
            gather = tensor_parallel.gather_from_sequence_parallel_region
            key, value = (gather(x, group=group)[places] for x in (key, value))
        lengths = [stop - start for start, stop in itertools.pairwise(edges)]
        queries = torch.split(query[:, None], [length // cp for length in lengths])
        keys, values = (torch.split(x[:, None], lengths) for x in (key, value))
        outputs = []
        for q, k, v in zip(queries, keys, values, strict=True):
            sees_all = self.keys_before is None or len(k) <= self.keys_before + 1
            if cp == 1 and sees_all and self.softmax_offset is None:
                outputs.append(self._attend(q, k, v, None))
            else:
                outputs.append(self._in_blocks(q, k, v, group, boundaries.max_seqlen_q))
        return torch.cat(outputs)[:, 0]

    def _in_blocks(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        group: Any,
        longest: int | None = None,
    ) -> torch.Tensor:
        """Attend a block of queries at a time, so that no mask grows with the square of seq.

        All sequences of up to `longest` tokens take their masks from one tensor.
        """
        longest = longest or len(key)
        reach = longest if self.keys_before is None else min(self.keys_before, longest)
        pieces = _pieces_of(group.rank(), group.size()) if group.size() > 1 else (0,)
        length = len(query) // len(pieces)
        block = min(QUERY_BLOCK, longest // (group.size() * len(pieces)))
        band = _band(block, reach, query.dtype, query.device)
        before = band.shape[1] - block
        key, value = (_for_each_head(x, query) for x in (key, value))
        outputs = []
        for piece, queries in zip(pieces, torch.split(query, length), strict=True):
            for number, part in enumerate(torch.split(queries, block)):
                start = piece * length + number * block
                first, stop = max(start - before, 0), start + len(part)
                mask = band[: len(part), before - (start - first) : before + len(part)]
                outputs.append(self._attend(part, key[first:stop], value[first:stop], mask))
        return torch.cat(outputs)

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        scale, value_width = self.scale or query.shape[-1] ** -0.5, value.shape[-1]
        if self.softmax_offset is not None and mask is not None:
            query, key, value, mask = _with_sinks(
                self.softmax_offset / scale, query, key, value, mask
            )
        # On a CPU the fused kernel takes only one width; the other keeps every score.
        width = max(query.shape[-1], value.shape[-1])
        query, key, value = (_widened(x, width) for x in (query, key, value))
        # Each tp rank has other heads, so it needs a dropout mask of its own.
        dropout = self.config.attention_dropout * self.training
        with tensor_parallel.get_cuda_rng_tracker().fork() if dropout else contextlib.nullcontext():
            output = functional.scaled_dot_product_attention(
                query.permute(1, 2, 0, 3),
                key.permute(1, 2, 0, 3),
                value.permute(1, 2, 0, 3),
                attn_mask=mask,
                dropout_p=dropout,
                is_causal=self.causal and mask is None,
                scale=scale,
                enable_gqa=query.shape[2] != key.shape[2],
            )
        return output[..., :value_width].permute(2, 0, 1, 3).flatten(2)


def _sinks(config: Any) -> nn.Parameter:
    heads = config.num_attention_heads // config.tensor_model_parallel_size
    sinks = nn.Parameter(torch.zeros(heads, dtype=config.params_dtype))
    tensor_parallel.set_tensor_model_parallel_attributes(sinks, is_parallel=True, dim=0, stride=1)
    return sinks


def _with_sinks(
    sink_logits: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Implement attention sinks as one more key, with a zero value and each head's sink logit.

    It lies along a new axis, on which the queries are 1 and the other keys 0. The fused kernel
    would not give a gradient for a sink in the mask.
    """
    width = query.shape[-1]
    sink = functional.pad(sink_logits[:, None], (width, 0)).expand(1, query.shape[1], -1, -1)
    key = torch.cat([_widened(key, width + 1), sink])
    value = torch.cat([value, torch.zeros_like(value[:1])])
    return functional.pad(query, (0, 1), value=1), key, value, functional.pad(mask, (0, 1))


def _widened(heads: torch.Tensor, width: int) -> torch.Tensor:
    missing = width - heads.shape[-1]
    return functional.pad(heads, (0, missing)) if missing else heads


def _pieces_of(rank: int, cp: int) -> tuple[int, int]:
    """Return which two of a sequence's 2 x cp pieces a rank has: mirrored about the middle."""
    return rank, 2 * cp - 1 - rank


def own_tokens(sequences: torch.Tensor) -> torch.Tensor:
    """Return this cp rank's part of [batch, seq], as Megatron's RoPE and attention expect it."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return sequences
    pieces = sequences.chunk(2 * group.size(), dim=1)
    return torch.cat([pieces[n] for n in _pieces_of(group.rank(), group.size())], dim=1)


def own_packed_tokens(edges: Sequence[int], rank: int, cp: int) -> torch.Tensor:
    """Return a cp rank's places in a packed row: two pieces of each part between `edges`."""
    if cp == 1:
        return torch.arange(edges[-1])
    parts = (torch.arange(*ends).view(2 * cp, -1) for ends in itertools.pairwise(edges))
    return torch.cat([part[piece] for part in parts for piece in _pieces_of(rank, cp)])


def _whole_sequence(own: torch.Tensor, group: Any) -> torch.Tensor:
    gathered = tensor_parallel.gather_from_sequence_parallel_region(own, group=group)
    order = [piece for rank in range(group.size()) for piece in _pieces_of(rank, group.size())]
    pieces = gathered.chunk(len(order))
    return torch.cat([pieces[order.index(piece)] for piece in range(len(order))])


def _for_each_head(grouped: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """Repeat grouped heads: on a GPU, torch's only fused kernel with a mask takes no groups."""
    return grouped.repeat_interleave(query.shape[2] // grouped.shape[2], dim=2)


@functools.lru_cache(maxsize=2)  # for layers with a window, and those without
def _band(block: int, reach: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return the additive mask of a block of queries over the keys that end with its last."""
    before = -(-reach // 16) * 16  # the kernel wants its rows aligned
    is_visible = torch.ones(block, before + block, dtype=torch.bool, device=device)
    is_visible.tril_(before).triu_(before - reach)
    return torch.zeros_like(is_visible, dtype=dtype).masked_fill_(~is_visible, -torch.inf)
