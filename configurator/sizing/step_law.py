"""Step Law: the best peak learning rate and batch for pretraining a decoder with AdamW.

Li et al., "Predictable Scale: Part I" (arXiv:2503.04715). The ranges and the final rate are those
of the runs in github.com/step-law/steplaw at 32a8f4c. docs/models.md has what we measured on them.
"""

from typing import NamedTuple

from configurator.recipes.schema import Model
from configurator.sizing.counts import non_embedding_parameters
from configurator.sizing.shape import SIZE_TOLERANCE

NAME = "Step Law (arXiv:2503.04715)"
FINAL_LR = 1e-5  # where the cosine decay of every run ends, whatever its peak


class CountRange(NamedTuple):
    low_billions: float
    high_billions: float

    def holds(self, count: int) -> bool:
        """Return whether a count is inside, or no further out than a size may miss by."""
        low, high = self.low_billions * 1e9, self.high_billions * 1e9
        return low * (1 - SIZE_TOLERANCE) <= count <= high * (1 + SIZE_TOLERANCE)

    def __str__(self) -> str:
        return f"{self.low_billions:g}B to {self.high_billions:g}B"


class MeasuredRange(NamedTuple):
    models: str
    parameters: CountRange  # without embeddings
    tokens: CountRange


DENSE_RANGE = MeasuredRange("dense models", CountRange(0.2, 1.1), CountRange(4, 100))
EXPERT_RANGE = MeasuredRange("expert models", CountRange(2.1, 2.2), CountRange(2, 20))


def applies_to(model: Model) -> bool:
    return model.architecture == "decoder"


def measured_range(model: Model) -> MeasuredRange:
    return EXPERT_RANGE if model.experts else DENSE_RANGE


def is_measured(model: Model, tokens: int) -> bool:
    """Return whether the law was measured on models of this kind and size, and runs this long."""
    measured = measured_range(model)
    has_size = measured.parameters.holds(non_embedding_parameters(model))
    return applies_to(model) and has_size and measured.tokens.holds(tokens)


def peak_lr(model: Model, tokens: int) -> float:
    """Return the best peak rate. Every expert counts: the active ones alone give one too high."""
    return _three_digits(1.79 * non_embedding_parameters(model) ** -0.713 * tokens**0.307)


def batch_tokens(tokens: int) -> float:
    """Return the best number of tokens in a step, which does not depend on the model."""
    return _three_digits(0.58 * tokens**0.571)


def _three_digits(number: float) -> float:
    """Round a figure, since the last bits of a power differ between machines."""
    return float(f"{number:.3g}")
