"""The optional sections of a model. docs/models.md describes the architectures."""

from dataclasses import dataclass
from typing import Annotated

from configurator.fields import Checked, FieldError, Letters, OneOf, Range, rarely_set
from configurator.recipes.limits import MAX_LAYERS, Heads, Length, Positive, Width

Experts = Annotated[int, Range(1, 4096)]
Taps = Annotated[int, Range(1, 64)]


@dataclass(frozen=True, kw_only=True)
class RopeScaling(Checked):
    kind: Annotated[str, OneOf("llama3", "linear", "dynamic", "yarn", "longrope")]
    factor: Positive
    original_positions: Length | None = None
    # Of Llama 3's kind, and below of YaRN, as transformers names them.
    low_freq_factor: Positive = rarely_set(1.0)
    high_freq_factor: Positive = rarely_set(4.0)
    beta_fast: Positive = rarely_set(32.0)
    beta_slow: Positive = rarely_set(1.0)
    truncate: bool = rarely_set(True)
    attention_factor: Positive | None = rarely_set(None)  # None: 0.1 ln(factor) + 1


@dataclass(frozen=True, kw_only=True)
class QueryScaling(Checked):
    """Queries grow by 1 + beta ln(1 + position // positions), in Llama 4 and Ministral 3."""

    beta: Positive
    positions: Length
    # Only in the layers that `rope_pattern` leaves without, and with positions counted from 1.
    only_without_rope: bool = False


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Checked):
    """Keys and values come from one narrow latent. The model's `qk_norm` normalises the latents."""

    q_rank: Width | None = None  # None: queries are projected directly
    kv_rank: Width
    rope_dim: Width  # the part of the model's `head_dim` that is rotated
    value_dim: Width


@dataclass(frozen=True, kw_only=True)
class Indexer(Checked):
    """Scores every key cheaply, so that latent attention sees only the best `top_k`."""

    heads: Heads
    head_dim: Width
    top_k: Length
    # F: the layer has an indexer. S: it shares the choice of the last one that has.
    pattern: Annotated[str, Letters("FS", MAX_LAYERS)] | None = rarely_set(None)

    def _check_together(self) -> None:
        if self.pattern and self.pattern[0] != "F":
            raise FieldError("pattern must start with F: the first layer has no choice to share.")


@dataclass(frozen=True, kw_only=True)
class Mamba(Checked):
    """The Mamba-2 mixer."""

    heads: Heads
    head_dim: Width
    state_dim: Width = 128
    groups: Heads = 8
    conv_taps: Taps = 4
    chunk: Length = 128  # tokens that the scan takes at once

    def _check_together(self) -> None:
        if self.heads % self.groups:
            raise FieldError(f"groups={self.groups} must divide the {self.heads} heads.")


@dataclass(frozen=True, kw_only=True)
class GatedDelta(Checked):
    """The gated delta net, in the layers that do not have full attention."""

    key_heads: Heads
    value_heads: Heads
    key_dim: Width
    value_dim: Width
    conv_taps: Taps = 4

    def _check_together(self) -> None:
        if self.value_heads % self.key_heads:
            raise FieldError(
                f"key_heads={self.key_heads} must divide the {self.value_heads} value heads."
            )


@dataclass(frozen=True, kw_only=True)
class Router(Checked):
    """How experts are chosen and weighed. The defaults are Mixtral's."""

    scores: Annotated[str, OneOf("softmax", "sigmoid")] = "softmax"
    # Added to the scores for the choice alone, to even out the load. No gradient trains it.
    # transformers counts it among the parameters in some models, and is followed in that.
    selection_bias: Annotated[str, OneOf("none", "buffer", "parameter")] = "none"
    groups: Experts = 1
    top_groups: Experts = 1  # the number of groups that a token is routed to
    # A group scores the sum of this many of its best experts. None: top_k // top_groups.
    best_per_group: Experts | None = rarely_set(None)
    scale: Positive = 1.0  # of the weights of the chosen experts
    weighs_input: bool = rarely_set(False)  # of an expert, rather than its output

    def _check_together(self) -> None:
        if self.top_groups > self.groups:
            raise FieldError(f"top_groups={self.top_groups} exceeds groups={self.groups}.")
