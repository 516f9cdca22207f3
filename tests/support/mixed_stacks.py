"""Stacks whose kinds of layer differ in time, in saved bytes and in how a layout splits them."""

from dataclasses import replace
from unittest import mock

from configurator.blocks.stack import stack_of

_DENSE = {"experts": 0, "top_k": 0, "expert_ffn": None, "shared_expert_ffn": 0}


def mixed_layers(order):
    """Return a context in which a model with experts is costed with these kinds of layer.

    Kind 0 is its own, 1 a wide dense layer, and 2 a narrow one with a short window.
    """

    def mixed_stack(model, how):
        wide = replace(model, **_DENSE, ffn=12 * model.hidden)
        narrow = replace(model, **_DENSE, ffn=model.hidden, sliding_window=model.head_dim)
        kinds = [stack_of(each, how).kinds[0] for each in (model, wide, narrow)]
        assert len(order) == model.layers
        return stack_of(model, how)._replace(kinds=tuple(kinds[: max(order) + 1]), order=order)

    return mock.patch("configurator.cost.job.stack_of", mixed_stack)
