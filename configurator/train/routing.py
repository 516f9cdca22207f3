"""The choice of experts, for the routers that megatron-core has no settings for."""

import functools
from typing import Any

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe import router as megatron_router

from configurator.recipes.model import Model

_SMALLEST_SUM = 1e-20  # as in Megatron and transformers


def use_router_of(model: Model) -> None:
    """Make the routers of this process choose and weigh experts as the model's do."""
    stock = moe_utils.topk_routing_with_score_function
    megatron_router.topk_routing_with_score_function = (
        stock if _is_stock(model) else functools.partial(_route, model)
    )


def _is_stock(model: Model) -> bool:
    router = model.router
    has_groups = router.top_groups < router.groups
    if has_groups and router.best_per_group not in (None, model.top_k // router.top_groups):
        return False
    if router.scores == "sigmoid":
        return model.normalize_top_k or model.top_k == 1
    # To normalise, Megatron chooses by the logits, and their sums rank the groups differently.
    return router.selection_bias == "none" and not (has_groups and model.normalize_top_k)


def _route(
    model: Model, logits: torch.Tensor, *_: Any, expert_bias: torch.Tensor | None, **__: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's weight for each expert, and whether it chose that expert."""
    router = model.router
    scores = logits.sigmoid() if router.scores == "sigmoid" else logits.softmax(dim=1)
    merits = scores.detach() if expert_bias is None else scores.detach() + expert_bias
    if router.top_groups < router.groups:
        groups = torch.unflatten(merits, 1, (router.groups, -1))
        best = router.best_per_group or model.top_k // router.top_groups
        is_open = _is_among_best(groups.topk(best).values.sum(dim=2), router.top_groups)
        merits = groups.masked_fill(~is_open[..., None], -torch.inf).flatten(1)
    is_chosen = _is_among_best(merits, model.top_k)
    weights = scores * is_chosen
    if model.normalize_top_k and model.top_k > 1:  # a lone weight of 1 would have no gradient
        weights = weights / (weights.sum(dim=1, keepdim=True) + _SMALLEST_SUM)
    return weights * router.scale, is_chosen


def _is_among_best(values: torch.Tensor, count: int) -> torch.Tensor:
    return torch.zeros_like(values, dtype=torch.bool).scatter_(1, values.topk(count).indices, True)
