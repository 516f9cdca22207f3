"""Make Megatron's routers, prediction layers and recomputation treat packs alike in any layout.

Each change applies only while a micro-batch of packs runs.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import gpt_model
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm import mamba_context_parallel
from megatron.core.tensor_parallel.random import CheckpointFunction
from megatron.core.transformer import multi_token_prediction
from megatron.core.transformer.moe.router import TopKRouter

from configurator.train.attention import own_packed_tokens
from configurator.train.megatron_fixes import _wrap

# `Packs.members` of the micro-batch in its forward pass. Megatron's own `padding_mask` does not
# say which pack a token is in, and before 0.21 it is lost or misshapen on the way to many routers.
_members: torch.Tensor | None = None


def begin_forward(members: torch.Tensor | None) -> None:
    """Say whose tokens the coming forward pass has: None if they are not packs."""
    global _members
    _members = members
    if members is not None:
        _install()


@functools.cache
def _install() -> None:
    _wrap(CheckpointFunction, "apply")(_recompute_same_packs)
    _wrap(TopKRouter, "_apply_seq_aux_loss")(_balance_each_pack)
    _wrap(TopKRouter, "_apply_expert_bias")(_count_without_padding)
    for module in (multi_token_prediction, gpt_model):  # 0.16 has the loss in the latter
        _wrap(module, "roll_tensor")(_keep_loss_weights)
    if mamba_context_parallel.tex is None:  # Transformer Engine's kernels
        mamba_context_parallel.tex = SimpleNamespace(thd_get_partitioned_indices=_places_of_rank)
        mamba_context_parallel.is_te_min_version = lambda _: True


def _places_of_rank(offsets: torch.Tensor, _: int, cp: int, rank: int) -> torch.Tensor:
    return own_packed_tokens(offsets.tolist(), rank, cp).to(offsets.device)


def _recompute_same_packs(original: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Recompute with this micro-batch's packs, though a pipeline has begun later ones by then."""
    own = _members
    if own is None:
        return original(function, *args)
    # Prediction layers hand their boundaries to a checkpoint, which can keep only tensors.
    kept = {place: x for place, x in enumerate(args[1:]) if isinstance(x, PackedSeqParams)}

    def with_own_packs(*given: Any) -> Any:
        later = _members
        begin_forward(own)
        try:
            return function(*(kept.get(place, x) for place, x in enumerate(given)))
        finally:
            begin_forward(later)

    return original(with_own_packs, *(None if isinstance(x, PackedSeqParams) else x for x in args))


def _members_at(router: Any, members: torch.Tensor) -> torch.Tensor:
    """Return the columns of the tokens that this rank routes."""
    if not router.config.sequence_parallel:
        return members
    group = parallel_state.get_tensor_model_parallel_group()
    return members.chunk(group.size(), dim=1)[int(group.rank())]


def _balance_each_pack(
    original: Any,
    router: Any,
    weights: torch.Tensor,
    scores: torch.Tensor,  # [tokens, experts], as is `is_chosen`
    is_chosen: torch.Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Attach the balance loss of DeepSeek-V3 (equations 17 to 20), a pack being one sequence.

    Megatron would take the whole row for one, with its padding.
    """
    if _members is None:
        return original(router, weights, scores, is_chosen, *args, **kwargs)
    members = _members_at(router, _members).float()
    counts = members @ is_chosen.float()
    torch.distributed.all_reduce(counts, group=router.tp_cp_group)
    choices = counts.sum(dim=1).clamp(min=1)  # of each pack: top_k times its tokens
    # This rank's part. Megatron sums the gradients of the ranks that share a pack.
    products = (counts * (members @ scores.float())).sum(dim=1)
    loss = (products / choices**2).mean() * counts.shape[1] * router.topk
    factor = router.get_aux_loss_coeff("seq_aux_loss")
    return router.attach_and_log_load_balancing_loss(
        weights, factor, loss * factor, "seq_load_balancing_loss", router.tp_cp_group
    )


def _count_without_padding(original: Any, router: Any, chosen: torch.Tensor, **kwargs: Any) -> Any:
    """Keep padding from moving the selection bias."""
    if _members is not None:
        is_padding = ~_members_at(router, _members).any(dim=0)
        # With a library's dispatcher, 0.21 lists the chosen experts, and -1 is none.
        chosen = chosen.masked_fill(is_padding[:, None], 0 if chosen.dtype == torch.bool else -1)
    return original(router, chosen, **kwargs)


def _keep_loss_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep prediction layers from dividing by a micro-batch's own count, which may be 0.

    The mask that they get holds weights, which already divide by the global batch's.
    """
    rolled, count = original(*args, **kwargs)
    is_loss_mask = count is not None and count.is_floating_point()
    return rolled, torch.ones_like(count) if is_loss_mask and _members is not None else count
