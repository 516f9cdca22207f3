"""Tiny models that between them have every feature of attention, routing and prediction."""

from configurator import modify_cfg, why_illegal
from configurator.files.checkpoint_folders import find_checkpoint
from configurator.recipes.sections import LatentAttention, RopeScaling, Router
from configurator.recipes.yarn import yarn_softmax_factor
from tests.support.jobs import cpu_recipe

BIAS_RATE = 0.02  # enough to change the choices of the next step
_YARN = RopeScaling(kind="yarn", factor=4, original_positions=16, attention_factor=1.0)
# Each is a preset and what differs from it. Large weights make attention and the clamp matter.
ARCHITECTURES = {
    "deepseek": (
        "deepseek_tiny",
        {
            "rope_scaling": _YARN,
            "attention_scale": yarn_softmax_factor(_YARN.factor, 1) * 24**-0.5,
            "experts": 8,
            "init_std": 0.08,
        },
    ),
    "gpt_oss": (
        "gpt_oss_tiny",
        {"glu_clamp": 1.0, "experts": 4, "sliding_window": 12, "init_std": 0.08},
    ),
    # As DeepSeek-V2 and its lite form: direct queries, and groups that score their best expert.
    "direct_queries": (
        "deepseek_tiny",
        {
            "latent_attention": LatentAttention(kv_rank=32, rope_dim=8, value_dim=16),
            "router": Router(groups=4, top_groups=2, best_per_group=1),
            "normalize_top_k": False,
            "experts": 8,
            "mtp_layers": 0,
        },
    ),
    # ERNIE's router. The last layer is dense, and so are its two copies that predict.
    "tied_predictions": (
        "glm_tiny",
        {
            "layers": 6,
            "router": Router(selection_bias="parameter"),
            "experts": 4,
            "top_k": 2,
            "dense_layers": 0,
            "ffn_pattern": "ED",
            "mtp_layers": 2,
            "tied": True,
            "scaled_embeddings": True,
            "vocab": 500,
        },
    ),
    # Without experts, tp may do without sequence parallelism.
    "dense_predictions": ("llama_tiny", {"layers": 2, "mtp_layers": 1, "attention_sinks": True}),
    # What Llama 4 adds, and a gate on attention.
    "without_rope": (
        "mixtral_tiny",
        {
            "rope_pattern": "RN",
            "qk_norm": True,
            "qk_norm_kind": "l2",
            "attention_gate": True,
            "router": Router(scores="sigmoid", weighs_input=True),
            "top_k": 1,
            "normalize_top_k": False,
        },
    ),
}


def tiny_job(name, ranks, *, precision="fp32", model=(), **layout):
    """Few tokens, since rounding may flip a near tie between experts, and runs then drift apart."""
    preset, changes = ARCHITECTURES[name]
    training = {
        "schedule": {"warmup_steps": 0},
        "validation": {"every_steps": 3, "batches": 1},
        "precision": precision,
        "gbs": 4,
        "seq": 32,
        "selection_bias_rate": BIAS_RATE,
    }
    base = cpu_recipe(preset, ranks, {"dropout": 0, **changes, **dict(model)}, training)
    layout = {"mbs": 1, "zero": 1, **layout}
    recipe = modify_cfg(base, **layout)
    assert recipe is not None, why_illegal(base, **layout)
    return recipe


def selection_biases(run):
    """Return each router's in the last checkpoint of a run."""
    import torch

    from configurator.train.stored_tensors import Box, StoredTensors

    stored, biases = StoredTensors(find_checkpoint(run).folder), {}
    for key in (x for x in stored.tensors if x.endswith("expert_bias")):
        shape = tuple(stored.tensors[key].size)
        stored.read_into(box := Box(key, shape, (0,) * len(shape), torch.empty(shape)))
        biases[key] = box.data.tolist()
    return biases
