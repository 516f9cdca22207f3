"""What a config.json may ask for that we do not model."""

import math
from collections.abc import Mapping

from configurator.errors import InputError, shown
from configurator.huggingface.keys import Config
from configurator.huggingface.model_types import MODEL_TYPES

# Signs, in the name or the keys of a type that we do not know, of what is new in it.
_SIGNS = {
    "linear attention of its own": ("linear_attn", "lightning"),
    "Mamba (state-space) layers of its own": ("mamba", "ssm_"),
    "compressed attention": ("compress_ra",),
    "latent attention (MLA) of its own": ("kv_lora_rank",),
}
_FP32_MAX = 3.4e38  # some files have a larger number in place of infinity


def refuse_unknown_type(type_name: str, config: Config) -> None:
    if type_name in MODEL_TYPES:
        return
    words = " ".join([type_name, *config]).lower()
    features = (name for name, signs in _SIGNS.items() if any(sign in words for sign in signs))
    feature = next(features, None)
    known = ", ".join(sorted(name.removesuffix("_text") for name in MODEL_TYPES))
    raise InputError(
        f"model_type {shown(type_name)}{f', with {feature},' if feature else ''} is not modelled. "
        f"These are: {known}."
    )


def refuse_variants(type_name: str, config: Config, keys: Config, fields: Config) -> None:
    """Raise InputError if a known model type uses an option that `Model` cannot express."""
    is_latent = "latent_attention" in fields
    features = {
        "cross attention in a single stack": config.get("add_cross_attention"),
        "attention scaled by layer number": config.get("scale_attn_by_inverse_layer_idx"),
        "bidirectional attention in a decoder": config.get("use_bidirectional_attention"),
        "BERT as a decoder": type_name == "bert" and config.get("is_decoder"),
        "BERT with relative positions": type_name == "bert"
        and config.get("position_embedding_type", "absolute") != "absolute",
        "settings of single layers (per_layer_config)": config.get("per_layer_config"),
        "biases in latent attention (attention_bias)": is_latent and keys["attention_bias"],
        "plain attention (use_mla is false)": is_latent and config.get("use_mla") is False,
        "biases in the FFNs but not in the routed experts (mlp_bias)": fields.get("experts")
        and keys.get("mlp_bias"),
        "biases everywhere but in the routed experts (use_bias)": "num_local_experts" in keys
        and keys.get("use_bias"),
        f"the topk_method {shown(keys.get('topk_method'))}": keys.get("topk_method", "greedy")
        not in ("greedy", "group_limited_greedy"),
        "a swiglu_alpha other than 1.702": keys.get("swiglu_alpha", 1.702) != 1.702,
        "a gated delta net whose hidden_act is not silu": "gated_delta" in fields
        and fields["activation"] != "silu",
        "prediction layers with embeddings of their own": fields.get("mtp_layers")
        and config.get("mtp_use_dedicated_embeddings"),
        "query norms that are not as wide as the queries": type_name == "olmoe"
        and fields["heads"] * fields["head_dim"] != fields["hidden"],
        **(_mamba_variants(keys) if "mamba" in fields else {}),
    }
    for feature, present in features.items():
        if present:
            raise InputError(f"{shown(type_name)} here uses {feature}, which is not modelled.")


def _mamba_variants(keys: Config) -> dict[str, bool]:
    # transformers 5 writes infinity, which JSON lacks, as {"__float__": "Infinity"}.
    limits = keys["time_step_limit"] or (0, math.inf)
    least, most = (float(x["__float__"] if isinstance(x, Mapping) else x) for x in limits)
    return {
        "biases in Mamba's projections (use_bias)": keys["mamba_bias"],
        "Mamba without a bias in its convolution (use_conv_bias)": not keys["use_conv_bias"],
        "a mamba_hidden_act other than silu": keys["mamba_hidden_act"] not in ("silu", "swish"),
        "a limit on Mamba's time step (time_step_limit)": least > 0 or most < _FP32_MAX,
    }
