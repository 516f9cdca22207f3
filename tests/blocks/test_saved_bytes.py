"""What each block says that it saves, against the tensors that Megatron's module keeps."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.cost.job import job_of
from configurator.cost.layer_bytes import bytes_by_kind, kept_bytes
from configurator.cost.shard import Shard
from configurator.files.recipe_file import recipe_text
from configurator.layouts.columns import Layouts
from configurator.layouts.software import planned_software
from configurator.megatron.releases import NEWEST
from configurator.recipes.sections import GatedDelta, LatentAttention, Mamba
from configurator.train import supervisor
from tests.support.jobs import cpu_recipe
from tests.support.megatron_wheels import python_path
from tests.support.warm_python import warm_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("saved_bytes")]

SCRIPT = Path(__file__).parents[1] / "support/real_saved_bytes.py"
# Wide enough that the few values for each token or head, which the blocks leave out, are small.
WIDE = {"hidden": 512, "ffn": 768, "expert_ffn": 256, "layers": 2}
LATENT = LatentAttention(q_rank=192, kv_rank=128, rope_dim=32, value_dim=48)
MODELS = {
    "latent attention, dense and with experts, and prediction": (
        "deepseek_tiny",
        {"head_dim": 96, "latent_attention": LATENT},
    ),
    "latent attention with direct queries": (
        "deepseek_tiny",
        {"head_dim": 96, "latent_attention": replace(LATENT, q_rank=None), "mtp_layers": 0},
    ),
    "sinks and clamped experts": ("gpt_oss_tiny", {"head_dim": 64}),
    "delta net and gated attention": (
        "qwen3_next_tiny",
        {
            "head_dim": 64,
            "gated_delta": GatedDelta(key_heads=4, value_heads=8, key_dim=64, value_dim=96),
        },
    ),
    "mamba and latent experts": (
        "nemotron_h_tiny",
        {
            "layers": 4,
            "hybrid_pattern": "M*-E",
            "head_dim": 64,
            "mamba": Mamba(heads=16, head_dim=64, state_dim=32, groups=4),
            "expert_latent": 192,
        },
    ),
}
# Transformer Engine fuses the norms of the latents and of a dense FFN with the next GEMM, and a CPU
# does not. So this model has none of the first, and recomputes the second along with its FFN.
RECOMPUTING = ("deepseek_tiny", {"head_dim": 96, "latent_attention": LATENT, "qk_norm": False})
RECOMPUTED = [
    "mla_up_proj",
    "layernorm,mlp",
    "moe",
    "shared_experts",
    "mla_up_proj,layernorm,mlp,moe",
]
CASES = [*MODELS, *RECOMPUTED]


def recipe_of(case):
    preset, model = MODELS.get(case, RECOMPUTING)
    recipe = modify_cfg(cpu_recipe(preset, 1, WIDE | model, {"precision": "bf16"}), mbs=4)
    return (
        recipe
        if case in MODELS
        else modify_cfg(recipe, recompute="selective", recompute_modules=case)
    )


@pytest.fixture(scope="module")
def real_bytes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    files = [folder / f"{number}.yaml" for number in range(len(CASES))]
    for file, name in zip(files, CASES, strict=True):
        file.write_text(recipe_text(recipe_of(name)))
    command = [warm_python(), str(SCRIPT), str(folder / "out.json"), *map(str, files)]
    assert supervisor.run_ranks(["env", f"PYTHONPATH={python_path(NEWEST)}", *command], 1) == 0
    return dict(zip(CASES, json.loads((folder / "out.json").read_text()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_each_layer_saves_what_the_real_module_keeps(name, real_bytes):
    recipe = recipe_of(name)
    job = job_of(recipe, planned_software(recipe)._replace(fused_activation=recipe.model.gated))
    shard = Shard(job, Layouts.of([recipe.layout]))
    kept = kept_bytes(shard, bytes_by_kind(shard))
    order = [*job.stack.order, *[-1] * recipe.model.mtp_layers]
    ours = [kept[kind].item() for kind in order]
    assert ours == pytest.approx(real_bytes[name], rel=0.03)
