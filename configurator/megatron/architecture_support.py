"""What Megatron lacks or changes in recent architectures, and which release each needs.

"Stock" is Megatron's own code, which Megatron-LM and Bridge run. Our trainer fixes some of it.
"""

from collections.abc import Mapping
from dataclasses import replace

from configurator.megatron.architecture_settings import (
    HYBRID_PATTERN_SINCE,
    INDEXER_SINCE,
    SHARED_MTP_SINCE,
)
from configurator.recipes import layers
from configurator.recipes.kernels import kernels_of, sparse_attention_kernel, sparse_attention_needs
from configurator.recipes.schema import Model, Recipe

_MAMBA_CONV_TAPS, _MAMBA_NORM_EPS = 4, 1e-5  # the mixer takes neither from the config
# By the name under which each is imported.
_GPU_PACKAGES = {
    layers.MAMBA: {"mamba_ssm": "mamba-ssm", "causal_conv1d": "causal-conv1d", "einops": "einops"},
    layers.GATED_DELTA: {"fla": "flash-linear-attention"},
    "tilelang": {"tilelang": "tilelang"},
    "cudnn": {"flash_mla": "FlashMLA", "cudnn": "nvidia-cudnn-frontend[cutedsl]"},
}


def present(conditions: Mapping[str, object]) -> list[str]:
    """Return the keys whose values are true."""
    return [what for what, is_present in conditions.items() if is_present]


def model_at_length(recipe: Recipe) -> Model:
    """Return the model without chunked attention or query scaling that `seq` never reaches."""
    model, seq = recipe.model, recipe.training.seq
    if model.chunked_window and not model.window_at(seq):
        model = replace(model, chunked_window=False)
    if model.query_scaling and seq <= model.query_scaling.positions:
        model = replace(model, query_scaling=None)
    return model


def lacking_everywhere(model: Model) -> list[str]:
    """Return the model's features that no Megatron engine can build."""
    kinds, router = layers.layer_kinds(model), model.router
    mixers, is_swiglu = {kind.mixer for kind in kinds}, model.activation == "silu"
    lacking = {
        "norms on the output of each sublayer": model.norm_placement == "output",
        "QK norms over all heads at once": model.qk_norm_kind == "whole",
        "QK norms in a hybrid": model.hybrid_pattern and model.qk_norm,
        "biases in latent attention": model.latent_attention and model.qkv_bias,
        "biases in a shared expert": model.shared_expert_ffn and model.ffn_bias,
        "biases in latent experts": model.expert_latent and model.ffn_bias,
        "a gated delta net with another activation than SiLU": model.gated_delta and not is_swiglu,
        "a clamped SwiGLU with an offset, or in a model without experts": is_swiglu
        and model.glu_clamp
        and (model.glu_offset or not model.experts),
        "weights on the input of more than one expert": router.weighs_input and model.top_k > 1,
        "more groups than experts for a token": router.top_groups > max(model.top_k, 1),
    }
    of_prediction = {
        "prediction layers with learned positions": model.position == "learned",
        "prediction layers after a gated delta net": kinds[-1].mixer == layers.GATED_DELTA,
        # Megatron would go by the prediction layer's number, which differs among its releases.
        "prediction layers where only some layers have a window or RoPE": model.rope_pattern
        or (model.sliding_window and (len(mixers) > 1 or layers.WINDOW not in mixers)),
    }
    return present(lacking | (of_prediction if model.mtp_layers else {}))


def stock_obstacles(recipe: Recipe) -> list[str]:
    """Return why Megatron's own specs cannot build or run the model on the recipe's GPU."""
    model, gpu = recipe.model, recipe.cluster.gpu
    mamba = model.mamba
    obstacles = {
        f"Megatron's Mamba layers convolve over {_MAMBA_CONV_TAPS} tokens": mamba
        and mamba.conv_taps != _MAMBA_CONV_TAPS,
        f"Megatron's hybrids run experts as grouped GEMMs, which {gpu.name} lacks": not gpu.is_cpu
        and model.hybrid_pattern
        and kernels_of(recipe).grouped_gemm is False,
    }
    unmet = sparse_attention_needs(recipe)
    return [*present(obstacles), *(f"Megatron's sparse attention needs {need}" for need in unmet)]


def lacking_in_flags(model: Model) -> list[str]:
    """Return the further features that Megatron-LM's model builder lacks."""
    kinds = layers.layer_kinds(model)
    lacking = {
        # In a chunk without other layers, it would give them experts.
        "prediction layers without experts in a model with experts": model.mtp_layers
        and model.experts
        and not model.hybrid_pattern
        and kinds[-1].ffn == layers.DENSE,
        # It can share one, but only within a chunk, and our splits do not see to that.
        "an indexer that layers share; engine=bridge has it, with model.mtp_layers=0": model.indexer
        and not all(kind.has_indexer for kind in kinds),
    }
    return present(lacking)


def changed_everywhere(recipe: Recipe) -> list[str]:
    """Return the substitutions that every engine makes."""
    model, scaling = recipe.model, recipe.model.query_scaling
    changes = {
        "an L2 norm also in layers without RoPE": model.qk_norm_kind == "l2"
        and not all(kind.rope for kind in layers.layer_kinds(model)),
        # Llama 4 counts positions from 1.
        "no scaling of each sequence's last query": scaling
        and scaling.only_without_rope
        and scaling.positions == recipe.training.seq,
    }
    return present(changes)


def stock_substitutions(model: Model) -> list[str]:
    router, is_softmax = model.router, model.router.scores == "softmax"
    has_groups, best = router.top_groups < router.groups, model.top_k // router.top_groups
    changes = {
        f"groups that are scored by their best {best} experts, for {router.best_per_group}": (
            has_groups and router.best_per_group not in (None, best)
        ),
        "groups that are scored by logits, not by probabilities": has_groups
        and is_softmax
        and model.normalize_top_k
        and best > 1,
        "a softmax router without its selection bias": is_softmax
        and router.selection_bias != "none",
        "sigmoid routing weights that are normalised": not (is_softmax or model.normalize_top_k)
        and model.top_k > 1,
        f"an epsilon of {_MAMBA_NORM_EPS:g} in Mamba's gated norm": model.mamba
        and model.norm_eps != _MAMBA_NORM_EPS,
    }
    return present(changes)


def first_releases(model: Model) -> dict[str, str]:
    """Return each feature that the oldest release cannot build, with the first one that can."""
    needs = {
        "Prediction layers in a hybrid": model.hybrid_pattern
        and model.mtp_layers
        and HYBRID_PATTERN_SINCE,
        "Prediction layers with shared weights": model.mtp_shared and SHARED_MTP_SINCE,
        "The kernels of sparse attention": model.indexer and INDEXER_SINCE,
    }
    return {what: str(needs[what]) for what in present(needs)}


def gpu_packages(recipe: Recipe) -> dict[str, str]:
    """Return the packages that the layers need on GPUs, by the names under which they import."""
    kinds = (*layers.layer_kinds(recipe.model), *layers.mtp_kinds(recipe.model))
    users = {sparse_attention_kernel(recipe), *(kind.mixer for kind in kinds)}
    return {x: y for user, own in _GPU_PACKAGES.items() if user in users for x, y in own.items()}
