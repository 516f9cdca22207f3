"""A model's architecture and shape. docs/models.md and docs/formats.md describe the fields."""

from dataclasses import dataclass
from typing import Annotated

from configurator.fields import Checked, FieldError, Letters, OneOf, Range, rare_fields, rarely_set
from configurator.recipes.limits import (
    MAX_LAYERS,
    Depth,
    DepthOrZero,
    Heads,
    Length,
    Name,
    Positive,
    Probability,
    Small,
    Vocabulary,
    Width,
    WidthOrZero,
)
from configurator.recipes.sections import (
    GatedDelta,
    Indexer,
    LatentAttention,
    Mamba,
    QueryScaling,
    RopeScaling,
    Router,
)

# A layer of one block for each letter, as in Megatron: Mamba, attention, a dense FFN, or experts.
HybridPattern = Annotated[str, Letters("M*-E", MAX_LAYERS)]


@dataclass(frozen=True, kw_only=True)
class Model(Checked):
    """A transformer, as data. Nothing outside `recipes` looks at `family` or `name`."""

    name: Name
    family: Name
    architecture: Annotated[str, OneOf("decoder", "encoder", "encoder_decoder")] = "decoder"
    layers: Depth  # of the encoder, where there are two stacks
    decoder_layers: DepthOrZero = 0
    hidden: Width
    heads: Heads
    kv_heads: Heads
    head_dim: Width
    ffn: Width
    vocab: Vocabulary
    padded_vocab: Vocabulary | None = None  # set by the first layout, then kept
    max_positions: Length
    tied: bool
    activation: Annotated[str, OneOf("gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "silu")]
    gated: bool = False
    norm: Annotated[str, OneOf("layernorm", "rmsnorm")]
    norm_eps: Small = 1e-5
    # "after" normalises the residual sum, as BERT does, and "output" what is added to it.
    norm_placement: Annotated[str, OneOf("before", "after", "both", "output")] = "before"
    zero_centered_norm: bool = False
    qk_norm: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    ffn_bias: bool = False
    output_bias: bool = False
    position: Annotated[str, OneOf("learned", "rope", "relative", "none")]
    rope_theta: Positive = 10000.0
    rope_theta_in_window: Positive | None = None  # if set, windowed layers have no rope_scaling
    rope_fraction: Annotated[float, Range(0.01, 1)] = 1.0
    rope_scaling: RopeScaling | None = None
    relative_buckets: Width = 32
    relative_max_distance: Length = 128
    sliding_window: Length | None = None
    full_attention_every: Depth | None = None
    attention_scale: Positive | None = None  # None: 1 / sqrt(head_dim)
    attention_softcap: Positive | None = None
    logit_softcap: Positive | None = None
    scaled_embeddings: bool = False
    experts: Annotated[int, Range(0, 4096)] = 0
    top_k: Annotated[int, Range(0, 4096)] = 0
    expert_ffn: Width | None = None  # None: ffn
    shared_expert_ffn: WidthOrZero = 0
    shared_expert_gate: bool = False
    normalize_top_k: bool = True
    token_types: WidthOrZero = 0
    sentence_head: bool = False
    dropout: Probability = 0.0
    attention_dropout: Probability | None = None  # None: dropout
    init_std: Small = 0.02

    # The extensions. First, which layer stands where.
    # A pattern repeats, or is cut, to give a letter for each layer.
    dense_layers: DepthOrZero = rarely_set(0)  # leading layers without experts
    ffn_pattern: Annotated[str, Letters("DE", MAX_LAYERS)] | None = rarely_set(None)
    # F: full attention. L: the window or the gated delta net. For what `full_attention_every`
    # cannot say.
    attention_pattern: Annotated[str, Letters("FL", MAX_LAYERS)] | None = rarely_set(None)
    rope_pattern: Annotated[str, Letters("RN", MAX_LAYERS)] | None = rarely_set(None)  # N: none
    hybrid_pattern: HybridPattern | None = rarely_set(None)
    # Multi-token prediction.
    mtp_layers: Annotated[int, Range(0, 16)] = rarely_set(0)
    mtp_shared: bool = rarely_set(False)  # one layer's weights, applied `mtp_layers` times
    mtp_pattern: HybridPattern | None = rarely_set(None)  # what each is made of, in a hybrid
    # Attention.
    latent_attention: LatentAttention | None = rarely_set(None)
    indexer: Indexer | None = rarely_set(None)
    mamba: Mamba | None = rarely_set(None)
    gated_delta: GatedDelta | None = rarely_set(None)
    attention_sinks: bool = rarely_set(False)
    attention_gate: bool = rarely_set(False)
    chunked_window: bool = rarely_set(False)  # fixed chunks instead of a sliding window
    # "head" and "whole" have weights, over a head or the whole projection. "l2" has none, and
    # comes after RoPE in the layers that have it.
    qk_norm_kind: Annotated[str, OneOf("head", "whole", "l2")] = rarely_set("head")
    qkv_clip: Positive | None = rarely_set(None)
    query_scaling: QueryScaling | None = rarely_set(None)
    # The FFN and the experts.
    glu_clamp: Positive | None = rarely_set(None)
    glu_offset: Annotated[float, Range(0, 100)] = rarely_set(0.0)  # added to the linear half
    router: Router = rarely_set(Router())
    expert_latent: Width | None = rarely_set(None)  # the width of the experts' input and output
    # Factors on the embeddings, on what each block adds to the residual sum, and on the logits.
    embedding_scale: Positive = rarely_set(1.0)
    residual_scale: Positive = rarely_set(1.0)
    logit_scale: Positive = rarely_set(1.0)

    def _check_together(self) -> None:
        if self.heads % self.kv_heads:
            raise FieldError(f"kv_heads={self.kv_heads} must divide the {self.heads} heads.")
        if (self.architecture == "encoder_decoder") != (self.decoder_layers > 0):
            raise FieldError(
                f"decoder_layers={self.decoder_layers} must be above 0 for an encoder-decoder, "
                f"and 0 otherwise; this model's architecture is {self.architecture}."
            )
        if self.experts and not 1 <= self.top_k <= self.experts:
            raise FieldError(f"top_k={self.top_k} must be from 1 to the {self.experts} experts.")
        if self.experts and self.architecture != "decoder":
            raise FieldError(f"experts={self.experts} needs a decoder-only model.")
        for name in ("top_k", "expert_ffn", "shared_expert_ffn"):
            if getattr(self, name) and not self.experts:
                raise FieldError(f"{name}={getattr(self, name)} needs model.experts above 0.")
        if self.padded_vocab is not None and self.padded_vocab < self.vocab:
            raise FieldError(f"padded_vocab={self.padded_vocab} is below vocab={self.vocab}.")
        if self.position == "rope" and not self.latent_attention and self.head_dim % 2:
            raise FieldError(f"head_dim={self.head_dim} must be even for rotary positions.")
        self._check_prerequisites()
        self._check_latent_attention()
        self._check_hybrid()
        self._check_groups()

    def _check_prerequisites(self) -> None:
        has_limited_layers = self.sliding_window or self.gated_delta
        needs = {
            "a decoder-only model": (
                self.architecture == "decoder",
                "mtp_layers latent_attention gated_delta hybrid_pattern attention_pattern "
                "rope_pattern attention_sinks attention_gate",
            ),
            "model.experts above 0": (
                self.experts,
                "dense_layers ffn_pattern router expert_latent",
            ),
            "model.gated=true": (self.gated, "glu_clamp glu_offset"),
            "model.qk_norm=true": (self.qk_norm, "qk_norm_kind"),
            "model.position=rope": (self.position == "rope", "rope_pattern latent_attention"),
            "model.sliding_window": (self.sliding_window, "chunked_window"),
            "model.sliding_window or model.gated_delta": (has_limited_layers, "attention_pattern"),
            "model.full_attention_every=null": (not self.full_attention_every, "attention_pattern"),
            "model.sliding_window=null": (
                not self.sliding_window,
                "gated_delta latent_attention hybrid_pattern",
            ),
            "model.latent_attention.q_rank": (
                self.latent_attention and self.latent_attention.q_rank,
                "indexer",
            ),
            "model.hybrid_pattern": (self.hybrid_pattern, "mamba mtp_pattern"),
            "model.hybrid_pattern=null, which by itself says what each layer is": (
                not self.hybrid_pattern,
                "dense_layers ffn_pattern gated_delta rope_pattern latent_attention",
            ),
            "model.latent_attention=null": (
                not self.latent_attention,
                "attention_gate attention_sinks qk_norm_kind rope_pattern",
            ),
        }
        for what, (holds, names) in needs.items():
            for name in () if holds else names.split():
                if getattr(self, name) != getattr(Model, name):
                    raise FieldError(f"{name} needs {what}.")

    def _check_latent_attention(self) -> None:
        latent = self.latent_attention
        if latent and self.kv_heads != self.heads:
            raise FieldError(
                f"kv_heads={self.kv_heads} must equal the {self.heads} heads in latent attention."
            )
        if latent and (latent.rope_dim % 2 or latent.rope_dim >= self.head_dim):
            raise FieldError(
                f"latent_attention.rope_dim={latent.rope_dim} must be even, and below "
                f"head_dim={self.head_dim}, of which it is a part."
            )

    def _check_hybrid(self) -> None:
        if not self.hybrid_pattern:
            return
        if self.mtp_layers and not self.mtp_pattern:
            raise FieldError(
                f"mtp_layers={self.mtp_layers} in a hybrid needs model.mtp_pattern, such as '*E'."
            )
        letters = self.hybrid_pattern + (self.mtp_pattern or "")
        if "M" in letters and not self.mamba:
            raise FieldError("hybrid_pattern has Mamba layers (M), which need model.mamba.")
        if "E" in letters and not self.experts:
            raise FieldError("hybrid_pattern has expert layers (E), which need model.experts.")

    def _check_groups(self) -> None:
        router = self.router
        if self.experts % router.groups:
            raise FieldError(
                f"router.groups={router.groups} must divide the {self.experts} experts."
            )
        if self.top_k > (within := self.experts // router.groups * router.top_groups):
            raise FieldError(
                f"top_k={self.top_k} exceeds the {within} experts of "
                f"router.top_groups={router.top_groups}."
            )

    @property
    def has_extensions(self) -> bool:
        """Whether it is more than a plain transformer, with or without experts in every layer."""
        return bool(rare_fields(self))

    @property
    def active_ffn(self) -> int:
        """The width of the FFN that is in use: an expert's, where there are experts."""
        return self.expert_ffn or self.ffn

    @property
    def score_dropout(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def score_scale(self) -> float:
        """The factor on attention scores: `attention_scale`, or else 1 / sqrt(head_dim)."""
        return self.attention_scale or float(self.head_dim**-0.5)

    def window_at(self, seq: int) -> int | None:
        """Return the sliding window, or None if sequences of length `seq` fit inside it."""
        return self.sliding_window if self.sliding_window and self.sliding_window < seq else None
