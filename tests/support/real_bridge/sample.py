"""A seeded sample of jobs for engine=bridge, which between them use every setting."""

import random
from dataclasses import replace

from configurator import modify_cfg
from configurator.engines import engine_for, on_oldest_release
from configurator.fields import patched
from configurator.recipes.catalog import PRESET_FAMILIES
from tests.support.real_megatron.jobs import job, legal_layouts

_BLEND = [{"path": "/data/it's ${a}\\", "weight": 3}, {"path": "web, 2.bin", "weight": 1}]
_LINEAR = {"kind": "linear", "factor": 4, "original_positions": None}

# Name: the preset, and what differs from it. `gpu` and `model` aside, the keys are training's.
MODELS = {
    "llama3": ("llama3_8b", {}),
    "llama3-rope": ("llama31_70b", {"precision": "fp8", "gpu": "b200"}),
    "llama3-rope-by-32": ("llama32_3b", {"data": _BLEND, "tokenizer": "org/name"}),
    "linear-rope": ("llama2_7b", {"model": {"rope_scaling": _LINEAR}, "precision": "fp32"}),
    "yarn": ("llama2_7b", {"model": {"rope_scaling": {"kind": "yarn", "factor": 4}}}),
    "learned-positions": ("gpt3_7b", {"precision": "fp16", "gpu": "v100-32gb"}),
    "relu": ("gpt3_5b", {"model": {"activation": "relu", "attention_scale": 0.1}}),
    "squared-relu": ("nemotron4_15b", {"data": _BLEND[:1], "tokenizer": "sp.model"}),
    "geglu": ("gemma_7b", {"data": _BLEND[1:], "tokenizer": "vocab.txt", "gpu": "l40s"}),
    "window": ("mistral_7b", {"seq": 8192, "gpu": "a100-80gb", "grad_precision": "bf16"}),
    "alternating-windows": (
        "starcoder2_7b",
        {"model": {"sliding_window": 64, "full_attention_every": 2}, "validation": {"share": 0}},
    ),
    "qkv-bias": (
        "qwen25_7b",
        {"data": _BLEND, "tokenizer": "./tokenizer", "data_cache": "cache", "seed": 7},
    ),
    "moe": ("mixtral_8x7b", {"schedule": {"decay": "inverse-square-root"}, "gpu": "h200"}),
    "moe-fp8": ("qwen3_30b_a3b", {"precision": "fp8", "checkpoints": {"folder": "my runs"}}),
    "moe-shared-expert": (
        "mixtral_8x7b",
        {
            "model": {"shared_expert_ffn": 2048, "shared_expert_gate": True},
            "precision": "fp16",
            "checkpoints": {"save": False},
        },
    ),
    "moe-biases": ("gpt3_5b", {"model": {"experts": 8, "top_k": 1}}),
    "tanh-gelu": ("gpt3_5b", {"model": {"activation": "gelu_tanh", "experts": 4, "top_k": 2}}),
}

# What each model's layouts are drawn from. The axes that are left out are free.
PINS = {
    "zero0": {"zero": 0, "recompute": "none", "vpp": 1},
    "zero1": {"zero": 1, "recompute": "selective"},
    "zero2": {"zero": 2, "recompute": "full"},
    "zero3": {"zero": 3},
    "interleaved": {"pp": [2, 4], "vpp": [2, 3], "recompute": "full", "recompute_layers": [1, 3]},
    "cp": {"cp": [2, 4], "pp": [1, 2], "vpp": [1, 2]},
}


def _base(preset, changes):
    training = dict(changes)
    gpu, model = training.pop("gpu", "h100"), training.pop("model", {})
    base = job(preset, gpus=32, gpu=gpu, engine="bridge", seq=training.pop("seq", 2048))
    return replace(
        base,
        model=patched(base.model, model, "model"),
        training=patched(base.training, training, "training"),
    )


def sampled_jobs():
    """Return recipes by name, each with a legal layout drawn at random, fitting or not.

    There is one for each of MODELS under each of PINS, and one for each preset that can launch.
    """
    draws = {
        f"{model}-{name}": (_base(preset, changes), pins)
        for model, (preset, changes) in MODELS.items()
        for name, pins in PINS.items()
    }
    for preset in PRESET_FAMILIES:
        base = job(preset, gpus=32, engine="bridge")
        if not engine_for(base).support(base).obstacles:
            draws[preset] = (base, {})
    jobs = {}
    for name, (base, pins) in draws.items():
        if len(layouts := legal_layouts(base, **pins)):
            drawn = random.Random(name).randrange(len(layouts))  # a new job changes no other
            jobs[name] = on_oldest_release(modify_cfg(base, **layouts.values(drawn)))
    return jobs
