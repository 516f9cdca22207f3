"""NVIDIA's Mamba hybrids: Nemotron-H, and Nemotron 3 Nano, Super and Ultra.

Settings are those of the Nemotron-H report (arXiv:2504.03624) and of Nemotron 3's, as
github.com/NVIDIA-NeMo/Nemotron gives them; Nemotron 3's `init_std` is that of NVIDIA's training
scripts. Nemotron 3 held its rate until the last fifth or quarter of the run, where ours is a
cosine. The 4B and 47B models were pruned from larger ones, and take the settings of 8B and 56B.
Super and Ultra apply their one prediction layer twice, as in training; their config.json counts it
once.
"""

from dataclasses import replace
from typing import Any

from configurator.recipes.deepseek import BIASED_SIGMOID
from configurator.recipes.family import TINY_MODEL, TINY_TRAINING, TRILLION, Family, Size
from configurator.recipes.sections import Mamba

_MAMBA = Mamba(heads=128, head_dim=64)
_LARGE_MAMBA = replace(_MAMBA, heads=256, state_dim=256)

_8B = {"hybrid_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-" * 5}
_4B = {**_8B, "mamba": replace(_MAMBA, heads=112)}
_47B = {
    "hybrid_pattern": "M-M-M-M-M-M-M-M-M*-M-M-M-M-M-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-"
    "M-M-M-M-M-M-M---MM---M-M*-M-M-M-M-M-",
    "mamba": _LARGE_MAMBA,
}
_56B = {"hybrid_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, "mamba": _LARGE_MAMBA}


def _experts(count: int, top_k: int, ffn: int, scale: float) -> dict[str, Any]:
    return {
        "experts": count,
        "top_k": top_k,
        "expert_ffn": ffn,
        "shared_expert_ffn": 2 * ffn,
        "router": replace(BIASED_SIGMOID, scale=scale),
    }


_THIRD = {"max_positions": 262144}
_PREDICTING = {
    **_THIRD,
    "mtp_layers": 2,
    "mtp_shared": True,
    "mtp_pattern": "*E",
    "init_std": 0.014,
}
_NANO_4B = {
    **_THIRD,
    "hybrid_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
    "mamba": Mamba(heads=96, head_dim=80, chunk=256),
}
_NANO = {
    **_THIRD,
    **_experts(128, 6, 1856, 2.5),
    "hybrid_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba": replace(_MAMBA, heads=64),
    "init_std": 0.0173,
}
_SUPER = {
    **_PREDICTING,
    **_experts(512, 22, 2688, 5.0),
    "hybrid_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4,
    "expert_latent": 1024,
}
_ULTRA = {
    **_PREDICTING,
    **_experts(512, 22, 5120, 5.0),
    "hybrid_pattern": "MEMEMEM*EMEMEM*EMEMEMEM*E" * 4 + "ME" * 4,
    "mamba": replace(_MAMBA, heads=256),
    "expert_latent": 2048,
}
_TINY = {
    **TINY_MODEL,
    **_experts(8, 2, 64, 2.5),
    "hybrid_pattern": "MEM*-M*E",
    "head_dim": 16,
    "mamba": Mamba(heads=8, head_dim=16, state_dim=16, groups=4, chunk=16),
    "shared_expert_ffn": 96,
    "expert_latent": 32,
}


def _run(gbs: int, trillions: int, warmup_billions: float) -> dict[str, Any]:
    warmup_steps = round(warmup_billions * 1e9 / (gbs * 8192))
    schedule = {"warmup_steps": warmup_steps, "min_lr_fraction": 0.01}
    return {"gbs": gbs, "tokens": trillions * TRILLION, "schedule": schedule}


_THIRD_RUN = {
    "expert_balance_loss": 1e-4,
    "tokenizer": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
}
_8B_RUN = _run(768, 15, 8.3)
_56B_RUN = _run(768, 20, 25)
_NANO_4B_RUN = {**_8B_RUN, **_THIRD_RUN}
_NANO_RUN = {**_THIRD_RUN, **_run(3072, 25, 8.4)}
_SUPER_RUN = {**_THIRD_RUN, **_run(3072, 25, 200), "mtp_loss": 0.3}
_ULTRA_RUN = {**_THIRD_RUN, **_run(3072, 20, 200)}

FAMILY = Family(
    name="nemotron_h",
    block={
        "head_dim": 128,
        "vocab": 131072,
        "max_positions": 8192,
        "tied": False,
        "activation": "relu2",
        "norm": "rmsnorm",
        "position": "none",
        "mamba": _MAMBA,
    },
    training={
        "seq": 8192,
        "gbs": 768,
        "tokens": 15 * TRILLION,
        "tokenizer": "nvidia/Nemotron-H-8B-Base-8K",
    },
    rows={
        "nemotron_h_tiny": Size(8, 64, 8, 4, 128, 1e-3, _TINY, TINY_TRAINING),
        "nemotron_h_4b": Size(52, 3072, 32, 8, 12288, 8e-4, _4B, _8B_RUN),
        "nemotron_h_8b": Size(52, 4096, 32, 8, 21504, 8e-4, _8B, _8B_RUN),
        "nemotron_h_47b": Size(98, 8192, 64, 8, 30720, 4e-4, _47B, _56B_RUN),
        "nemotron_h_56b": Size(118, 8192, 64, 8, 32768, 4e-4, _56B, _56B_RUN),
        "nemotron3_nano_4b": Size(42, 3136, 40, 8, 12544, 8e-4, _NANO_4B, _NANO_4B_RUN),
        "nemotron3_nano": Size(52, 2688, 32, 2, 1856, 1e-3, _NANO, _NANO_RUN),
        "nemotron3_super": Size(88, 4096, 32, 2, 2688, 4.5e-4, _SUPER, _SUPER_RUN),
        "nemotron3_ultra": Size(108, 8192, 64, 2, 5120, 2.5e-4, _ULTRA, _ULTRA_RUN),
    },
    template="nemotron_h_8b",
    why_no_size="no rule says which of a hybrid's layers stands where",
)
pretrain_recipe = FAMILY.pretrain_recipe
