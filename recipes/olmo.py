"""Ai2's OLMo 2, OLMo 3 and OLMoE. Other sizes take OLMo 2's block.

Settings are those of the first stage in github.com/allenai/OLMo and OLMo-core. The makers added a
z-loss, which we lack.
"""

from typing import Any

from configurator.recipes.family import BILLION, Family, Size
from configurator.recipes.llama import BLOCK
from configurator.recipes.sections import RopeScaling

_V3 = {
    "vocab": 100278,
    "max_positions": 65536,
    "rope_theta_in_window": 5e5,
    "rope_scaling": RopeScaling(kind="yarn", factor=8, original_positions=8192),
    "sliding_window": 4096,
    "full_attention_every": 4,
}
_EXPERTS = {
    "vocab": 50304,
    "norm_eps": 1e-5,
    "norm_placement": "before",
    "rope_theta": 1e4,
    "experts": 64,
    "top_k": 8,
    "normalize_top_k": False,
}


def _run(gbs: int, billions: int, **others: Any) -> dict[str, Any]:
    return {"gbs": gbs, "tokens": billions * BILLION, **others}


_13B_RUN = _run(2048, 5000, schedule={"warmup_steps": 1000})
_V3_RUN = {"seq": 8192, "tokenizer": "allenai/Olmo-3-1025-7B"}
_EXPERT_RUN = _run(1024, 5133, tokenizer="allenai/OLMoE-1B-7B-0924")

FAMILY = Family(
    name="olmo",
    block={
        **BLOCK,
        "vocab": 100352,
        "max_positions": 4096,
        "norm_eps": 1e-6,
        "norm_placement": "output",
        "qk_norm": True,
        "qk_norm_kind": "whole",
        "rope_theta": 5e5,
    },
    training=_run(1024, 3900, seq=4096, tokenizer="allenai/OLMo-2-1124-7B"),
    rows={
        "olmo2_7b": Size(32, 4096, 32, 32, 11008, 3e-4),
        "olmo2_13b": Size(40, 5120, 40, 40, 13824, 3e-4, {}, _13B_RUN),
        "olmo2_32b": Size(64, 5120, 40, 8, 27648, 6e-4, {}, _run(2048, 6060)),
        "olmo3_7b": Size(32, 4096, 32, 32, 11008, 3e-4, _V3, _run(512, 5930, **_V3_RUN)),
        "olmo3_32b": Size(64, 5120, 40, 8, 27648, 6e-4, _V3, _run(1024, 5500, **_V3_RUN)),
        "olmoe_1b_7b": Size(16, 2048, 16, 16, 1024, 4e-4, _EXPERTS, _EXPERT_RUN),
    },
    template="olmo2_7b",
)
pretrain_recipe = FAMILY.pretrain_recipe
