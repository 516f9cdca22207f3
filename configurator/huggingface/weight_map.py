"""Maps each of Megatron's tensors to rows of Hugging Face's, invertibly.

The keys are those of Megatron's checkpoints, with each layer's and expert's number written in, and
with the norms as modules of their own.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from configurator.huggingface.weight_headers import Stored
from configurator.huggingface.weight_names import Naming
from configurator.huggingface.weight_rows import (
    Rows,
    evens_then_odds,
    grouped_qkv,
    interleaved_ends,
    sections,
)
from configurator.recipes.layers import (
    DENSE,
    EXPERTS,
    GATED_DELTA,
    MAMBA,
    LayerKind,
    layer_kinds,
    mtp_kinds,
)
from configurator.recipes.model import Model
from configurator.recipes.sections import GatedDelta, LatentAttention, Mamba

Shape = tuple[int, ...]
WORDS_KEY, OUTPUT_KEY = "embedding.word_embeddings.weight", "output_layer.weight"


class Part(NamedTuple):
    """A stored tensor, or one expert's slice of it."""

    name: str  # as `short_name` gives it
    shape: Shape  # as it is stored
    at: int | None = None  # the slice's place on the first axis
    transposed: bool = False

    @property
    def row_count(self) -> int:
        """The rows that it gives to Megatron's tensors."""
        return self.shape[-1] if self.transposed else self.shape[self.at is not None]


class Weight(NamedTuple):
    """One of Megatron's tensors: its `parts` stacked, reordered by `rows`, plus `offset`."""

    parts: tuple[Part, ...]
    rows: Rows | None = None  # None: all of them, in their order
    offset: float = 0.0


Weights = dict[str, Weight]
_Entries = Iterator[tuple[str, Weight]]


def weight_map(model: Model, naming: Naming, stored: Mapping[str, Stored]) -> Weights:
    """Map every tensor outside the prediction layers. `stored` settles variant names."""
    outside = _Scope(model, naming, stored)
    words, size = "embed_tokens.weight", (model.vocab, model.hidden)
    if model.tied and not outside.holds(words) and outside.holds("lm_head.weight"):
        words = "lm_head.weight"  # either of two tied tensors may be the one kept
    weights = {
        WORDS_KEY: outside.whole(words, *size),
        OUTPUT_KEY: outside.whole(words if model.tied else "lm_head.weight", *size),
        **dict(outside.norm("decoder.final_layernorm", "norm", model.hidden)),
    }
    if model.position == "learned":
        positions = outside.whole("embed_positions.weight", model.max_positions, model.hidden)
        weights["embedding.position_embeddings.weight"] = positions
    for number, kind in enumerate(layer_kinds(model)):
        scope = outside._replace(prefix=naming.layer.format(n=number))
        weights |= {f"decoder.layers.{number}.{key}": x for key, x in _layer(scope, kind)}
    return weights


def prediction_map(
    model: Model, naming: Naming, stored: Mapping[str, Stored], depth: int
) -> Weights:
    """Map one prediction layer, counted from 0. It has the model's embedding and output layer."""
    outside, names, kinds = _Scope(model, naming, stored), naming.prediction, mtp_kinds(model)
    first = depth * len(kinds)
    places = [{"k": k, "n": model.layers + k} for k in range(first, first + len(kinds))]
    projection = f"{names.eh_proj.format(**places[0])}.weight"
    entries = [
        *outside.norm("enorm", names.enorm.format(**places[0]), model.hidden),
        *outside.norm("hnorm", names.hnorm.format(**places[0]), model.hidden),
        ("eh_proj.weight", outside.whole(projection, model.hidden, 2 * model.hidden)),
        *outside.norm("final_layernorm", names.final_layernorm.format(**places[-1]), model.hidden),
    ]
    for number, (kind, place) in enumerate(zip(kinds, places, strict=True)):
        scope = outside._replace(prefix=names.layer.format(**place))
        entries += [(f"layers.{number}.{key}", x) for key, x in _layer(scope, kind)]
    return {f"mtp.layers.{depth}.{key}": weight for key, weight in entries}


def prediction_depths(model: Model) -> range:
    """Return the numbers of the prediction layers that have weights of their own."""
    return range(min(model.mtp_layers, 1) if model.mtp_shared else model.mtp_layers)


class _Scope(NamedTuple):
    """The stored tensors of one layer, or those outside the layers, by their usual names."""

    model: Model
    naming: Naming
    stored: Mapping[str, Stored]
    prefix: str = ""
    expert: int | None = None

    def name(self, usual: str) -> str:
        spelled = (_respelled(usual, spelling) for spelling in self.naming.spellings)
        names = [self.prefix + x.format(expert=self.expert) for x in spelled]
        return next((name for name in names if name in self.stored), names[0])

    def holds(self, usual: str) -> bool:
        return usual in self.naming.joined or self.name(usual) in self.stored

    def part(self, usual: str, *shape: int) -> Part:
        transposed = len(shape) == 2 and usual.startswith(self.naming.transposed)
        if usual.startswith(self.naming.maybe_transposed):
            found = self.stored.get(self.name(usual))
            transposed = not found or found.shape[1:] != shape
        shape = shape[::-1] if transposed else shape
        if self.expert is None or "{expert}" in usual:
            return Part(self.name(usual), shape, transposed=transposed)
        return Part(self.name(usual), (self.model.experts, *shape), self.expert, transposed)

    def whole(self, usual: str, *shape: int) -> Weight:
        return Weight((self.part(usual, *shape),))

    def norm(self, module: str, usual: str, width: int) -> _Entries:
        yield f"{module}.weight", self.whole(f"{usual}.weight", width)
        if self.model.norm == "layernorm":
            yield f"{module}.bias", self.whole(f"{usual}.bias", width)

    def linear(
        self,
        module: str,
        outputs: Mapping[str, int],  # by stored module
        inputs: int,
        *,
        biased: bool = False,
        joined: str | None = None,  # a tensor that some files have in place of them all
        rows: Rows | None = None,
    ) -> _Entries:
        widths = {f"{usual}.weight": width for usual, width in outputs.items()}
        if joined and self.holds(joined):
            widths = {joined: sum(outputs.values())}
        parts = tuple(self.part(usual, width, inputs) for usual, width in widths.items())
        yield f"{module}.weight", Weight(parts, rows)
        if biased:
            parts = tuple(self.part(_bias_of(usual), width) for usual, width in widths.items())
            yield f"{module}.bias", Weight(parts, rows)


def _respelled(usual: str, spelling: Mapping[str, str]) -> str:
    for start, other in spelling.items():
        if f"{usual}.".startswith(f"{start}."):
            return other + usual.removeprefix(start)
    return usual


def _bias_of(weight: str) -> str:
    is_module = weight.endswith(".weight")  # experts in one tensor are bare parameters
    return f"{weight.removesuffix('.weight')}.bias" if is_module else f"{weight}_bias"


def _within(module: str, entries: _Entries) -> _Entries:
    return ((f"{module}.{key}", weight) for key, weight in entries)


def _layer(scope: _Scope, kind: LayerKind) -> _Entries:
    model = scope.model
    if kind.mixer:
        yield from scope.norm("input_layernorm", "input_layernorm", model.hidden)
    if kind.mixer == MAMBA and model.mamba:
        yield from _within("mixer", _mamba(scope, model.mamba))
    elif kind.mixer == GATED_DELTA and model.gated_delta:
        yield from _within("self_attention", _gated_delta(scope, model.gated_delta))
    elif model.latent_attention:
        yield from _within("self_attention", _latent_attention(scope, model.latent_attention))
    elif kind.mixer:
        yield from _within("self_attention", _attention(scope))
    if kind.ffn:
        yield from scope.norm("pre_mlp_layernorm", "post_attention_layernorm", model.hidden)
    if kind.ffn == DENSE:
        yield from _within("mlp", _ffn(scope, "mlp", model.ffn))
    elif kind.ffn == EXPERTS:
        yield from _within("mlp", _router(scope))
        yield from _within("mlp", _experts(scope))


def _attention(scope: _Scope) -> _Entries:
    model = scope.model
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    outputs = {
        "self_attn.q_proj": queries * (2 if model.attention_gate else 1),
        "self_attn.k_proj": keys,
        "self_attn.v_proj": keys,
    }
    rows = grouped_qkv(model, interleaved_rope=scope.naming.interleaved_rope)
    yield from scope.linear(
        "linear_qkv",
        outputs,
        model.hidden,
        biased=model.qkv_bias,
        joined="self_attn.qkv_proj.weight",
        rows=None if scope.naming.qkv_in_groups else rows,
    )
    if model.qk_norm and model.qk_norm_kind != "l2":
        yield from scope.norm("q_layernorm", "self_attn.q_norm", model.head_dim)
        yield from scope.norm("k_layernorm", "self_attn.k_norm", model.head_dim)
    if model.attention_sinks:
        yield "core_attention.softmax_offset", scope.whole("self_attn.sinks", model.heads)
    yield from _attention_output(scope, queries)


def _attention_output(scope: _Scope, inputs: int) -> _Entries:
    outputs = {"self_attn.o_proj": scope.model.hidden}
    return scope.linear("linear_proj", outputs, inputs, biased=scope.model.attention_out_bias)


def _latent_attention(scope: _Scope, latent: LatentAttention) -> _Entries:
    model, hidden = scope.model, scope.model.hidden
    queries, down = model.heads * model.head_dim, latent.kv_rank + latent.rope_dim
    query_rows = down_rows = None
    if not scope.naming.interleaved_rope:
        query_rows = interleaved_ends(model.heads, model.head_dim, latent.rope_dim)
        down_rows = interleaved_ends(1, down, latent.rope_dim)
    if rank := latent.q_rank:
        yield from scope.linear("linear_q_down_proj", {"self_attn.q_a_proj": rank}, hidden)
        yield from scope.norm("q_layernorm", "self_attn.q_a_layernorm", rank)
        outputs = {"self_attn.q_b_proj": queries}
        yield from scope.linear("linear_q_up_proj", outputs, rank, rows=query_rows)
    else:
        outputs = {"self_attn.q_proj": queries}
        yield from scope.linear("linear_q_proj", outputs, hidden, rows=query_rows)
    outputs = {"self_attn.kv_a_proj_with_mqa": down}
    yield from scope.linear("linear_kv_down_proj", outputs, hidden, rows=down_rows)
    yield from scope.norm("kv_layernorm", "self_attn.kv_a_layernorm", latent.kv_rank)
    up = model.heads * (model.head_dim - latent.rope_dim + latent.value_dim)
    yield from scope.linear("linear_kv_up_proj", {"self_attn.kv_b_proj": up}, latent.kv_rank)
    yield from _attention_output(scope, model.heads * latent.value_dim)


def _in_sections(key: str, parts: Sequence[Part], rows: Mapping[str, Rows]) -> _Entries:
    """Yield a weight for each section of a recurrent layer's input, as Megatron keys them."""
    return ((f"{key}.{section}", Weight(tuple(parts), own)) for section, own in rows.items())


def _gated_delta(scope: _Scope, delta: GatedDelta) -> _Entries:
    hidden, heads = scope.model.hidden, delta.value_heads
    keys, values = delta.key_heads * delta.key_dim, heads * delta.value_dim
    convolved = {"query": keys, "key": keys, "value": values}
    wide, narrow = convolved | {"z": values}, {"beta": heads, "alpha": heads}
    channels = sum(convolved.values())
    if scope.holds("linear_attn.in_proj_qkvz.weight"):  # these go a key head at a time
        widths = {"qkvz": channels + values, "ba": 2 * heads}
        rows = sections(wide, delta.key_heads) | sections(narrow, delta.key_heads, widths["qkvz"])
    else:
        widths = {"qkv": channels, "z": values, "b": heads, "a": heads}
        rows = sections(wide | narrow)
    parts = [scope.part(f"linear_attn.in_proj_{x}.weight", n, hidden) for x, n in widths.items()]
    yield from _in_sections("in_proj.weight", parts, rows)
    filters = scope.part("linear_attn.conv1d.weight", channels, 1, delta.conv_taps)
    yield from _in_sections("conv1d.weight", [filters], sections(convolved))
    for name in ("A_log", "dt_bias"):
        yield name, scope.whole(f"linear_attn.{name}", heads)
    # Megatron centres every norm's weight on zero; transformers leaves this one centred on one.
    norm = scope.whole("linear_attn.norm.weight", delta.value_dim)
    yield "out_norm.weight", norm._replace(offset=-1.0 if scope.model.zero_centered_norm else 0.0)
    yield from scope.linear("out_proj", {"linear_attn.out_proj": hidden}, values)


def _mamba(scope: _Scope, mamba: Mamba) -> _Entries:
    hidden = scope.model.hidden
    inner, state = mamba.heads * mamba.head_dim, mamba.groups * mamba.state_dim
    convolved = {"x": inner, "B": state, "C": state}
    projected = {"z": inner, **convolved, "dt": mamba.heads}
    for name, widths, rest in (
        ("in_proj.weight", projected, (hidden,)),
        ("conv1d.weight", convolved, (1, mamba.conv_taps)),
        ("conv1d.bias", convolved, ()),
    ):
        part = scope.part(f"mixer.{name}", sum(widths.values()), *rest)
        yield from _in_sections(name, [part], sections(widths))
    for name in ("A_log", "dt_bias", "D"):
        yield name, scope.whole(f"mixer.{name}", mamba.heads)
    yield "norm.weight", scope.whole("mixer.norm.weight", inner)
    yield from scope.linear("out_proj", {"mixer.out_proj": hidden}, inner)


def _ffn(scope: _Scope, module: str, width: int) -> _Entries:
    model = scope.model
    ends, joined_up, joined_down, rows = model.hidden, f"{module}.gate_up_proj.weight", None, None
    if scope.expert is not None:
        ends = model.expert_latent or model.hidden
        joined_up = "mlp.experts.gate_up_proj" if model.gated else "mlp.experts.up_proj"
        joined_down = "mlp.experts.down_proj"
        rows = evens_then_odds(2 * width) if scope.naming.alternating_glu else None
    halves = ("gate_proj", "up_proj") if model.gated else ("up_proj",)
    up, down = {f"{module}.{x}": width for x in halves}, {f"{module}.down_proj": ends}
    biased = model.ffn_bias
    yield from scope.linear("linear_fc1", up, ends, biased=biased, joined=joined_up, rows=rows)
    yield from scope.linear("linear_fc2", down, width, biased=biased, joined=joined_down)


def _router(scope: _Scope) -> _Entries:
    model, experts = scope.model, scope.model.experts
    yield from scope.linear("router", {"mlp.gate": experts}, model.hidden, biased=model.ffn_bias)
    if model.router.selection_bias != "none":
        bias = scope.part("mlp.gate.e_score_correction_bias", experts)
        if scope.naming.selection_bias_in_row:
            bias = bias._replace(shape=(1, experts), at=0)
        yield "router.expert_bias", Weight((bias,))


def _experts(scope: _Scope) -> _Entries:
    model, hidden = scope.model, scope.model.hidden
    for expert in range(model.experts):
        own = _ffn(scope._replace(expert=expert), "mlp.experts.{expert}", model.active_ffn)
        yield from _within(f"experts.{expert}", own)
    if width := model.shared_expert_ffn:
        yield from _within("shared_experts", _ffn(scope, "mlp.shared_experts", width))
        if model.shared_expert_gate:
            gate = scope.whole("mlp.shared_expert_gate.weight", 1, hidden)
            yield "shared_experts.gate_weight", gate
    if latent := model.expert_latent:
        for module, outputs, inputs in (
            ("fc1_latent_proj", latent, hidden),
            ("fc2_latent_proj", hidden, latent),
        ):
            yield from scope.linear(
                module, {f"mlp.{module}": outputs}, inputs, biased=model.ffn_bias
            )
