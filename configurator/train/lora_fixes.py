"""A fix for megatron-core that LoRA jobs carry. See feature_fixes.py."""

from collections.abc import Callable
from typing import Any


def _ask_for_gradient_of_embeddings(module: Any, wrap: Any) -> None:
    """Make the frozen embeddings' output need a gradient, as it does when they are trained.

    Megatron recomputes a part of a layer only if one of its inputs needs one. Otherwise the
    adapters in that part get no gradient, without an error. Bridge sees to this only for
    recompute=full, and before 0.8.0 not in hybrids.
    """

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = original(*args, **kwargs)
        return output if output.requires_grad else output.requires_grad_()

    wrap(module.LanguageModelEmbedding, "forward")(forward)


FIXES = {
    "megatron.core.models.common.embeddings.language_model_embedding": (
        _ask_for_gradient_of_embeddings
    )
}
