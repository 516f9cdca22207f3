"""Small configs of every type, and what transformers builds from them."""

import copy
import dataclasses
import importlib
import json

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from configurator.recipes.layers import layer_kinds as our_kinds

YARN = {"factor": 8.0, "original_max_position_embeddings": 4}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "yarn", **YARN, "beta_fast": 4.0, "truncate": False},
    {"type": "yarn", **YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
    {"rope_type": "llama3", **YARN, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "llama3", **YARN, "low_freq_factor": 1.0, "high_freq_factor": 1.0},
]
# Values by key, of which the first make a small model that runs.
SIZES = {
    "num_hidden_layers": [4, 1, 5, 7],
    "hidden_size": [32, 64],
    "num_attention_heads": [4, 8],
    "num_key_value_heads": [4, 2, 1],
    "head_dim": [8, 16],
    "vocab_size": [64, 99],
    "max_position_embeddings": [32, 64],
    **dict.fromkeys(("intermediate_size", "shared_intermediate_size"), (24, 40)),
    **dict.fromkeys(("intermediate_size_mlp", "moe_intermediate_size"), (16, 48)),
    "shared_expert_intermediate_size": [8, 56],
    "moe_shared_expert_intermediate_size": [8, 56, 0],
    **dict.fromkeys(("num_local_experts", "num_experts"), (16, 32)),
    **dict.fromkeys(("n_routed_experts", "moe_num_experts"), (16, 32)),
    **dict.fromkeys(("num_experts_per_tok", "moe_k"), (2, 4, 1)),
    **{"n_group": [4, 2], "topk_group": [2, 1], "first_k_dense_replace": [1, 0, 2, 9]},
    **{"q_lora_rank": [12, 20], "kv_lora_rank": [8, 24], "v_head_dim": [6, 16]},
    **{"qk_nope_head_dim": [6, 12], "qk_rope_head_dim": [8, 4]},
    **{"index_n_heads": [2, 3], "index_head_dim": [16, 24], "index_topk": [4, 6]},
    **{"linear_num_key_heads": [2, 1], "linear_num_value_heads": [4, 2]},
    **{"linear_key_head_dim": [4, 8], "linear_value_head_dim": [6, 8]},
    **{"mamba_num_heads": [4, 8], "mamba_head_dim": [4, 6], "ssm_state_size": [4, 8]},
    **{"n_groups": [2, 1], "chunk_size": [4, 8]},
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), (3, 5, None)),
    "floor_scale": [3, 5],
    **dict.fromkeys(
        ("rms_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"), (1e-6, 0.1)
    ),
}
OPTIONS = {
    **dict.fromkeys(("hidden_act", "mlp_hidden_act"), ("silu", "silu", "silu", "relu2", "gelu")),
    **dict.fromkeys(("n_shared_experts", "moe_num_shared_experts"), (0, 1, 3)),
    **dict.fromkeys(("conv_kernel", "linear_conv_kernel_dim", "mamba_d_conv"), (2, 3)),
    **dict.fromkeys(("decoder_sparse_step", "interleave_moe_layer_step"), (1, 2, 3)),
    **dict.fromkeys(("moe_layer_interval", "no_rope_layer_interval"), (1, 2, 3)),
    **dict.fromkeys(("full_attention_interval", "index_topk_freq", "moe_layer_freq"), (1, 2, 3)),
    **dict.fromkeys(("moe_layer_start_index", "max_window_layers"), (0, 2)),
    **dict.fromkeys(("routed_scaling_factor", "logits_scaling", "attn_scale"), (0.5, 3.0)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), (0.5, 3.0)),
    **dict.fromkeys(("attention_multiplier", "swiglu_limit", "clip_qkv"), (0.25, 0.5)),
    **dict.fromkeys(("tie_word_embeddings", "attention_bias", "use_qk_norm"), (True, False)),
    **dict.fromkeys(("norm_topk_prob", "use_sliding_window"), (True, False)),
    **dict.fromkeys(("mlp_bias", "use_bias"), (False, False, False, True)),
    **dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), (16, 24)),
    "attn_temperature_tuning": [True, False],
    "moe_layer_end_index": [-1, 2],
    "index_skip_topk_offset": [1, 3],
    "topk_method": ["greedy", "group_limited_greedy"],
    "moe_latent_size": [None, 12],
    "mlp_only_layers": [[], [0], [1, 2]],
    "moe_layers": [[], [0], [1, 2]],
    "hybrid_override_pattern": ["M-M*-", "ME*EME", "*E", "M"],
    "num_nextn_predict_layers": [0, 1],
    "rope_theta": [100.0, 3e4],
    "rope_scaling": SCALINGS,
    "rope_parameters": [{**scaling, "rope_theta": 50.0} for scaling in SCALINGS],
}


def declared_keys(type_name):
    return {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[type_name])}


def small_config(type_name, choose=lambda values: values[0]):
    declared = declared_keys(type_name)
    sizes = {key: choose(values) for key, values in SIZES.items() if key in declared}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return {"model_type": type_name, **sizes, **ids}


def random_config(type_name, rng):
    """Return a config with keys of its own type and of others, and with lists of layers."""
    config, declared = small_config(type_name, rng.choice), declared_keys(type_name)
    for key, values in OPTIONS.items():
        if rng.random() < (0.6 if key in declared else 0.25):
            config[key] = rng.choice(values)
    bound = ("heads", "group", "num_hidden_layers", "per_tok", "moe_k")
    free = [key for key in config if key in SIZES and not any(word in key for word in bound)]
    for key in rng.sample(free, 2):  # these fall back on their defaults
        del config[key]
    if "q_lora_rank" in declared and "index_topk" not in declared and rng.random() < 0.3:
        config["q_lora_rank"] = None
    if "index_topk" in declared and "num_local_experts" in config:
        config.pop("num_experts", None)  # transformers would not read its own file back alike
    usual = real_config({"model_type": type_name, "use_sliding_window": True})
    kinds = {*(getattr(usual, "layer_types", None) or ())}
    lists = {
        "layer_types": sorted(kinds if "index_topk" in declared else {*kinds, "full_attention"}),
        "layers_block_type": ["mamba", "linear_attention", "attention", "mlp", "moe"],
        "mlp_layer_types": ["dense", "sparse"],
        "no_rope_layers": [0, 1],
        "indexer_types": ["shared", "full"],
    }
    layers = config.get("num_hidden_layers", usual.num_hidden_layers)
    for key, entries in lists.items():
        if key in declared and rng.random() < 0.4:
            config[key] = [entries[-1], *rng.choices(entries, k=layers - 1)]
    return config


def real_config(config):
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))


def as_saved(config):
    return json.loads(config.to_json_string())


def _modeling(config):
    return importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))


def real_model(config, device="meta"):
    """Return the language model, without its output layer if it is only ever a part."""
    with torch.device(device):
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForCausalLM.from_config(config)
        name = type(config).__name__.replace("OmniText", "OmniThinkerText")
        name = name.replace("OmniMoeText", "OmniMoeThinkerText").replace("Config", "Model")
        return getattr(_modeling(config), name)._from_config(config)


def text_parameters(config):
    """Count the language model and the output layer of a multimodal model."""
    classes = (x for name, x in vars(_modeling(config)).items() if isinstance(x, type))
    with_head = (x for x in classes if issubclass(x, transformers.GenerationMixin))
    builder = next(x for x in with_head if getattr(x, "config_class", None) is type(config))
    with torch.device("meta"):
        model = builder._from_config(config)
    parts = [x for name, x in model.named_modules() if name.endswith(("language_model", "lm_head"))]
    return sum(x.numel() for x in {weight for part in parts for weight in part.parameters()})


def _layers(built):
    return getattr(built, "model", built).layers


def layer_kinds(built):
    """Return each layer's mixer and FFN, from the names of its modules and its kind of mask."""
    config, kinds = built.config, []
    for index, layer in enumerate(_layers(built)):
        names = " ".join(type(module).__name__ for module in layer.modules())
        mixers = {"Mamba": "mamba", "GatedDelta": "gated_delta", "Attention": "attention"}
        mixer = next((mixers[word] for word in mixers if word in names), None)
        if mixer == "attention" and _has_window(built, config, index):
            mixer = "window"
        kinds.append(
            (mixer, "experts" if "Experts" in names else "dense" if "MLP" in names else None)
        )
    return kinds


def _has_window(built, config, index):
    declared = declared_keys(config.model_type)
    if "layer_types" in declared:
        width = getattr(config, "attention_chunk_size", None) or getattr(
            config, "sliding_window", 0
        )
        return width and config.layer_types[index] in ("sliding_attention", "chunked_attention")
    windowed = "create_sliding_window_causal_mask" in vars(_modeling(config))
    return windowed and "Omni" not in type(config).__name__ and getattr(config, "sliding_window", 0)


def assert_same_attention(model, built):
    """Compare the scale of the scores, the layers with RoPE or an indexer, and RoPE itself."""
    for kind, layer in zip(our_kinds(model), _layers(built), strict=True):
        if attention := getattr(layer, "self_attn", None):
            assert attention.scaling == pytest.approx(model.attention_scale or model.head_dim**-0.5)
            assert bool(getattr(attention, "use_rope", True)) == kind.rope
            assert (getattr(attention, "indexer", None) is not None) == kind.has_indexer
    if model.position != "rope":
        return
    theirs = type(getattr(built, "model", built).rotary_emb)(built.config)
    in_window = model.rope_theta_in_window
    expected = {
        "": (model.rope_theta, model.rope_scaling),
        "full_attention_": (model.rope_theta, model.rope_scaling),
        "sliding_attention_": (in_window, None) if in_window else (model.rope_theta, None),
    }
    prefixes = [prefix for prefix in expected if hasattr(theirs, f"{prefix}inv_freq")]
    assert prefixes
    for prefix in prefixes:
        ours = _rope_of(model, *expected[prefix])
        assert getattr(theirs, f"{prefix}inv_freq").sort().values.tolist() == pytest.approx(
            ours.inv_freq.sort().values.tolist()
        )
        assert getattr(theirs, f"{prefix}attention_scaling") == pytest.approx(
            ours.attention_scaling
        )


def _rope_of(model, theta, scaling):
    """Return RoPE as the fields of our model describe it."""
    rope = {"rope_type": "default", "rope_theta": theta}
    if scaling:
        own = {"llama3": "freq_factor", "yarn": ("beta", "truncate", "attention_factor")}
        words = own.get(scaling.kind, ())
        rope |= {k: x for k, x in vars(scaling).items() if k.startswith(words) or k.endswith(words)}
        rope |= {"rope_type": scaling.kind, "factor": scaling.factor}
        if scaling.original_positions:
            rope["original_max_position_embeddings"] = scaling.original_positions
    latent = model.latent_attention
    width = latent.rope_dim if latent else int(model.head_dim * model.rope_fraction)
    config = transformers.LlamaConfig(max_position_embeddings=model.max_positions)
    config.head_dim, config.rope_parameters = width, rope
    return LlamaRotaryEmbedding(config)


def lively_config(type_name):
    """Return a small config in which as many keys as possible bear on the outputs."""
    keys = small_config(type_name)
    lively = {"use_sliding_window": True, "max_window_layers": 2, "moe_latent_size": 12}
    keys |= {key: x for key, x in lively.items() if key in declared_keys(type_name)}
    usual = real_config(keys)
    if "mrope_section" in (usual.ignore_keys_at_rope_validation or ()):
        rope = usual.rope_parameters
        pairs = int(4 * rope.get("partial_rotary_factor", 1))
        keys["rope_parameters"] = {**rope, "mrope_section": [pairs, 0, 0]}
    return keys


def single_changes(keys):
    """Yield other values for each key that the type declares, and for the keys of other types."""
    config = real_config(keys)
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for key in sorted(declared_keys(keys["model_type"]) - general):
        value = getattr(config, key)
        if isinstance(value, bool):
            yield key, not value
        elif isinstance(value, int | float) and key != "initializer_range":
            yield key, value * 2 if value else type(value)(1)
    for key, values in {**SIZES, **OPTIONS}.items():
        if key in declared_keys(keys["model_type"]) or key in config.attribute_map:
            yield key, values[-1]


def outputs(keys):
    """Return what seeded weights make of fixed tokens, or None if transformers cannot run that."""
    try:
        model = real_model(real_config({**keys, "experts_implementation": "eager"}), "cpu").eval()
        generator = torch.Generator().manual_seed(0)
        with torch.no_grad():
            for weight in model.parameters():
                weight.normal_(std=0.5, generator=generator)
            found = model(input_ids=torch.arange(3, 15)[None], use_cache=False)
        return found.get("logits", found.get("last_hidden_state"))
    except Exception:
        return None
