"""Small models of today's architectures in random shapes, and what Megatron should build."""

import functools
import math
import random

import pytest

from configurator import modify_cfg
from configurator.engines.megatron_models import model_refusals, on_release
from configurator.recipes import layers
from configurator.recipes.sections import (
    GatedDelta,
    Indexer,
    LatentAttention,
    Mamba,
    RopeScaling,
    Router,
)
from configurator.recipes.yarn import yarn_softmax_factor
from tests.support.real_megatron.jobs import job, legal_layouts


def experts(draw):
    top_k, groups = draw((2, 1), (4, 4), (1, 1))
    router = Router(
        scores="sigmoid",
        selection_bias=draw("none", "buffer"),
        groups=groups,
        top_groups=min(groups, 2),
        scale=draw(1.0, 2.5),
        weighs_input=top_k == 1,
    )
    return {
        "experts": 8,
        "top_k": top_k,
        "normalize_top_k": top_k > 1,
        "expert_ffn": draw(64, 128),
        "shared_expert_ffn": draw(0, 192),
        "router": router,
    }


def predictions(draw):
    count = draw(0, 1, 1, 2)
    return {"mtp_layers": count, "mtp_shared": count > 1 and draw(True, False)}


def dense_among_experts(draw):
    return {**experts(draw), "dense_layers": draw(1, 3), "qk_norm": True, **predictions(draw)}


def latent(draw):
    section = LatentAttention(
        q_rank=draw(None, 96), kv_rank=64, rope_dim=16, value_dim=draw(32, 48)
    )
    fields = {**dense_among_experts(draw), "latent_attention": section, "kv_heads": 8}
    if all_dim := draw(0, 0.707, 1):
        fields["rope_scaling"] = RopeScaling(
            kind="yarn", factor=40, original_positions=4096, attention_factor=draw(1.0, 1.25)
        )
        fields["attention_scale"] = yarn_softmax_factor(40, all_dim) * 48**-0.5
    return {**fields, "head_dim": 48}


def sparse(draw):
    section = LatentAttention(q_rank=96, kv_rank=512, rope_dim=64, value_dim=128)
    indexer = Indexer(heads=32, head_dim=128, top_k=64)
    attention = {"latent_attention": section, "indexer": indexer, "kv_heads": 8, "head_dim": 192}
    return {**dense_among_experts(draw), **attention}


def sinks(draw):
    windows = draw({"full_attention_every": 2}, {"attention_pattern": "FLL"})
    return {
        **{"experts": 8, "top_k": 2, "expert_ffn": 64, "activation": "quick_gelu"},
        **{"glu_clamp": 7.0, "glu_offset": 1.0, "attention_sinks": True, "sliding_window": 32},
        **dict.fromkeys(("qkv_bias", "attention_out_bias", "ffn_bias"), True),
        **windows,
    }


def gated_delta(draw):
    section = GatedDelta(key_heads=8, value_heads=draw(8, 16), key_dim=16, value_dim=draw(16, 32))
    mixers = draw({"full_attention_every": 4, **predictions(draw)}, {"attention_pattern": "LFL"})
    attention = dict.fromkeys(("attention_gate", "zero_centered_norm", "qk_norm"), True)
    ffn = draw({}, experts(draw))
    return {"gated_delta": section, "rope_fraction": 0.25, **mixers, **attention, **ffn}


def hybrid(draw):
    fields = {"hybrid_pattern": "M-M*M-MM-M*-"}
    if draw(True, True, False):
        fields = {"hybrid_pattern": "MEM*-EMEM*ME", "expert_latent": draw(None, 64)}
        fields |= experts(draw) | predictions(draw)
        if fields["mtp_layers"]:
            fields |= {"mtp_pattern": "*E", "tied": False}  # tied, it would have no pipeline
    mamba = Mamba(heads=draw(8, 16), head_dim=16, state_dim=16, groups=draw(4, 8))
    plain = {"position": "none", "activation": "relu2", "gated": False, "rope_theta": 10000.0}
    return {**fields, **plain, "mamba": mamba}


def patterned(draw):
    fields = {"rope_pattern": draw("RRRN", "NR"), "ffn_pattern": draw("DE", "EED"), **experts(draw)}
    return draw(fields, {"qk_norm": True, "qk_norm_kind": "l2"})


KINDS = (dense_among_experts, latent, sparse, sinks, gated_delta, hybrid, patterned)
LAYOUTS = ({"pp": 1}, {"pp": 2, "tp": 2}, {"pp": 4}, {"pp": [2, 4], "tp": [1, 4], "cp": [1, 2]})


def random_job(kind, seed, release, pins=None):
    """Return a legal job of that kind on 16 GPUs, or None if the release cannot build it."""
    chance = random.Random(f"{kind.__name__} {seed}")

    def draw(*options):
        return chance.choice(options)

    shape = {"layers": 12, "hidden": 128, "heads": 8, "kv_heads": draw(2, 8), "head_dim": 32}
    shape |= {"ffn": 256, "tied": draw(True, False), "padded_vocab": 1024, "attention_dropout": 0.0}
    base = on_release(job("llama_tiny", 16, model=shape | kind(draw), seq=128, gbs=64), release)
    if model_refusals(base):
        return None
    table = legal_layouts(base, **(pins or draw(*LAYOUTS)))
    recipe = modify_cfg(base, **table.values(chance.randrange(len(table))))
    return with_random_split(recipe, chance) or recipe


def with_random_split(recipe, chance):
    """Return the recipe with any legal split, also one that the search would never choose."""
    layout, depth = recipe.layout, recipe.model.layers
    before_loss = chance.random() < 0.5 and recipe.model.mtp_layers > 0 and layout.pp > 2
    for _ in range(20 * (layout.pp > 1)):
        cuts = sorted(chance.choices(range(depth + 1), k=layout.pp * layout.vpp - 1))
        if before_loss or (recipe.model.mtp_layers and chance.random() < 0.3):
            cuts[-1] = depth
        sizes = [end - start for start, end in zip([0, *cuts], [*cuts, depth], strict=True)]
        chunks = tuple(tuple(sizes[rank :: layout.pp]) for rank in range(layout.pp))
        if found := modify_cfg(recipe, chunk_layers=chunks, mtp_before_loss=before_loss):
            return found
    return None


@functools.cache
def jobs_to_build(release):
    options = (
        (kind, f"{release} {n}", release, x) for kind in KINDS for n, x in enumerate(LAYOUTS)
    )
    return [recipe for option in options if (recipe := random_job(*option))]


def _parts(model, kind):
    attention = "SelfAttention"
    if model.latent_attention:
        attention = "AbsorbedMLASelfAttention" if model.indexer else "MLASelfAttention"
    names = {layers.MAMBA: "MambaMixer", layers.GATED_DELTA: "GatedDeltaNet"}
    names |= {layers.DENSE: "MLP", layers.EXPERTS: "MoELayer"}
    return [names.get(part, attention) for part in (kind.mixer, kind.ffn) if part]


def check_built_layers(model, built):
    """Assert that each real layer has the model's parts, softmax scale, window and RoPE."""
    for kind, layer in zip(layers.layer_kinds(model), built, strict=True):
        assert layer["parts"] == _parts(model, kind)
        if kind.mixer not in (layers.ATTENTION, layers.WINDOW):
            continue
        assert layer["softmax_scale"] == pytest.approx(
            model.attention_scale or model.head_dim**-0.5
        )
        assert layer["window"] == (model.sliding_window if kind.mixer == layers.WINDOW else None)
        assert (layer["rope"] is not None) == kind.rope
        if kind.rope:
            _check_yarn(model, layer["rope"])


def _check_yarn(model, rope):
    scaling = model.rope_scaling
    assert rope.get("scaling_factor") == (scaling and scaling.factor)
    if scaling:
        growth = 0.1 * math.log(scaling.factor)
        factor = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
        assert factor == pytest.approx(scaling.attention_factor or 1 + growth)
        assert rope["original_max_position_embeddings"] == scaling.original_positions
        assert rope["rotary_base"] == model.rope_theta
