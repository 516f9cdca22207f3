"""Each trainable kind of model, from transformers' weights, has its loss and its gradient."""

import functools
from typing import NamedTuple

import pytest

from configurator.cli.main import main
from configurator.megatron.releases import NEWEST, OLDEST
from tests.support.many_runs import Runs
from tests.train.test_data import write_indexed
from tests.train.test_huggingface import SEQ, TINY_LLAMA

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("huggingface")]

TOKENS = [number * 37 % 301 for number in range(SEQ + 1)]
BASE = TINY_LLAMA | {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 4}
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
DEEPSEEK = EXPERTS | GROUPED | {"first_k_dense_replace": 1, "n_shared_experts": 2}
LATENT = DEEPSEEK | {
    "num_key_value_heads": 8,
    "q_lora_rank": 40,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
}
YARN = {"rope_type": "yarn", "rope_theta": 100, "factor": 4, "original_max_position_embeddings": 16}
MINISTRAL3_ROPE = YARN | {
    "factor": 2,
    "original_max_position_embeddings": SEQ,
    "llama_4_scaling_beta": 0.1,
}
MULTIMODAL_ROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 1, 1]}
QWEN_EXPERTS = EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 40}
GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
MAMBA = {
    "num_hidden_layers": 4,
    "head_dim": 12,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "ssm_state_size": 6,
    "n_groups": 2,
    "chunk_size": 8,
    "layer_norm_epsilon": 1e-6,
}
MAMBA_EXPERTS = MAMBA | EXPERTS | GROUPED
MAMBA_EXPERTS |= {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 40}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16}
AUDIO |= {"output_dim": 64, "downsample_hidden_size": 8}
LLAMA4 = {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4, "use_qk_norm": False}
LLAMA4 |= {"intermediate_size": 32}  # so that the first matrix of an expert is square
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)


class Kind(NamedTuple):
    config: dict
    layout: str | None = None  # on two ranks
    original_format: bool = True  # the makers' names, with a tensor for each expert
    prediction: tuple[dict, dict] | None = None  # how its block's config differs, and its names


def of_type(model_type, *parts, **keys):
    return functools.reduce(dict.__or__, parts, BASE) | keys | {"model_type": model_type}


def with_vision(text):
    name = text["model_type"].removesuffix("_text")
    return {"model_type": name, "text_config": text, "vision_config": VISION}


def thinker(name, *parts, **keys):
    text = of_type(f"{name}_text", *parts, **keys)
    return with_vision(text) | {"model_type": f"{name}_thinker", "audio_config": AUDIO}


AFTER_THE_LAST = (
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    {
        "model.layers.0": "model.layers.2",
        "model.norm": "model.layers.2.shared_head.norm",
        **{x: f"model.layers.2.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    },
)
QWEN_MTP = (
    {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    {
        "model.layers": "mtp.layers",
        "model.norm": "mtp.norm",
        "enorm": "mtp.pre_fc_norm_embedding",
        "hnorm": "mtp.pre_fc_norm_hidden",
        "eh_proj": "mtp.fc",
    },
)
NEMOTRON_MTP = (
    {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
    {
        "backbone.layers": "mtp.layers",
        "backbone.norm_f": "mtp.layers.1.final_layernorm",
        **{x: f"mtp.layers.0.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    },
)
TP, EP, PP = "tp=2", "tp=1 pp=1 ep=2", "pp=2"
KINDS = {
    "deepseek_v2": Kind(
        of_type(
            "deepseek_v2",
            LATENT,
            topk_method="group_limited_greedy",
            rope_parameters=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        ),
        EP,
    ),
    "deepseek_v2_lite": Kind(
        of_type("deepseek_v2", LATENT, q_lora_rank=None, rope_parameters=YARN), TP, False
    ),
    "deepseek_v3": Kind(
        of_type(
            "deepseek_v3", LATENT, rope_parameters=YARN | {"mscale": 2.0, "mscale_all_dim": 1.0}
        ),
        TP,
        prediction=AFTER_THE_LAST,
    ),
    "moonlight": Kind(
        of_type(
            "deepseek_v3",
            LATENT,
            q_lora_rank=None,
            n_group=1,
            topk_group=1,
            rope_interleave=False,
            rms_norm_eps=1e-5,
        ),
        PP,
    ),
    "glm4_moe_lite": Kind(of_type("glm4_moe_lite", LATENT, rope_interleave=False), TP, False),
    "glm4_moe": Kind(
        of_type(
            "glm4_moe",
            DEEPSEEK,
            head_dim=16,
            attention_bias=True,
            use_qk_norm=True,
            rms_norm_eps=1e-6,
            num_experts_per_tok=6,
            norm_topk_prob=False,
        ),
        PP,
        prediction=AFTER_THE_LAST,
    ),
    "ernie4_5": Kind(of_type("ernie4_5", head_dim=12, use_bias=True), TP),
    "ernie4_5_moe": Kind(
        of_type("ernie4_5_moe", moe_intermediate_size=24, moe_num_experts=8, moe_k=3), EP
    ),
    "gpt_oss": Kind(
        of_type(
            "gpt_oss",
            head_dim=16,
            intermediate_size=64,  # square, as published, so that no shape shows a transposition
            num_local_experts=8,
            sliding_window=8,
            swiglu_limit=2.0,
            rope_parameters=YARN | {"truncate": False},
        ),
        "tp=2 ep=2",
    ),
    "qwen3_next": Kind(of_type("qwen3_next", GATED_DELTA, QWEN_EXPERTS), TP, prediction=QWEN_MTP),
    "qwen3_5": Kind(of_type("qwen3_5_text", GATED_DELTA, tie_word_embeddings=True), PP),
    "qwen3_5_moe": Kind(
        with_vision(of_type("qwen3_5_moe_text", GATED_DELTA, QWEN_EXPERTS)), TP, False
    ),
    "nemotron_h": Kind(of_type("nemotron_h", MAMBA, hybrid_override_pattern="M*M-"), TP),
    "nemotron_3_nano": Kind(of_type("nemotron_h", MAMBA_EXPERTS), PP, False),
    "latent_experts": Kind(of_type("nemotron_h", MAMBA_EXPERTS, moe_latent_size=32), TP),
    "nemotron_3_super": Kind(
        of_type("nemotron_h", MAMBA_EXPERTS, moe_latent_size=32, num_nextn_predict_layers=1),
        EP,
        prediction=NEMOTRON_MTP,
    ),
    "smollm3": Kind(of_type("smollm3", no_rope_layer_interval=2), PP),
    "mixtral": Kind(of_type("mixtral", num_local_experts=4), EP),
    "qwen2_moe": Kind(of_type("qwen2_moe", QWEN_EXPERTS, mlp_only_layers=[1]), TP),
    "qwen3_moe": Kind(of_type("qwen3_moe", EXPERTS, num_experts=8, decoder_sparse_step=2), PP),
    "ministral": Kind(of_type("ministral", head_dim=8, sliding_window=8)),
    "ministral3": Kind(of_type("ministral3", head_dim=8, rope_parameters=MINISTRAL3_ROPE)),
    "granite": Kind(of_type("granite", attention_multiplier=0.2)),
    "qwen2_5_vl": Kind(with_vision(of_type("qwen2_5_vl_text", rope_parameters=MULTIMODAL_ROPE))),
    "qwen3_vl": Kind(
        with_vision(of_type("qwen3_vl_text", head_dim=8, rope_parameters=MULTIMODAL_ROPE))
    ),
    "qwen3_vl_moe": Kind(
        with_vision(
            of_type("qwen3_vl_moe_text", EXPERTS, num_experts=4, rope_parameters=MULTIMODAL_ROPE)
        )
    ),
    "qwen2_5_omni": Kind(thinker("qwen2_5_omni", rope_parameters=MULTIMODAL_ROPE)),
    "qwen3_omni_moe": Kind(
        thinker("qwen3_omni_moe", EXPERTS, num_experts=4, rope_parameters=MULTIMODAL_ROPE)
    ),
    "starcoder": Kind(of_type("gpt_bigcode", NO_DROPOUT, n_inner=96)),
    "santacoder": Kind(of_type("gpt_bigcode", NO_DROPOUT, multi_query=False)),
    "starcoder2": Kind(of_type("starcoder2", sliding_window=8)),
    "phi3": Kind(of_type("phi3", partial_rotary_factor=0.5), TP),
    "gemma": Kind(of_type("gemma", head_dim=12)),
    "nemotron": Kind(of_type("nemotron")),
    "granitemoe": Kind(of_type("granitemoe", num_local_experts=4)),
    "granitemoeshared": Kind(of_type("granitemoeshared", shared_intermediate_size=40), None, False),
    "llama4": Kind(
        of_type("llama4_text", LLAMA4, interleave_moe_layer_step=2, no_rope_layer_interval=2), EP
    ),
    "llama4_l2_norm": Kind(of_type("llama4_text", LLAMA4, use_qk_norm=True)),
    "glm4v_moe": Kind(
        with_vision(
            of_type("glm4v_moe_text", DEEPSEEK, head_dim=16, rope_parameters=MULTIMODAL_ROPE)
        )
    ),
}
# The newest release has other checkpoint keys for recurrent and prediction layers.
ON_RELEASE = {
    OLDEST: [x for x in KINDS if x != "nemotron_3_super"],  # a hybrid's prediction needs 0.17
    NEWEST: ["deepseek_v2_lite", "deepseek_v3", "gpt_oss", "qwen3_next", "nemotron_3_super"],
}


def layouts_of(kind):
    return {1: "", 2: kind.layout} if kind.layout else {1: ""}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each kind's folder, and transformers' loss and gradient norm."""
    from tests.support import tiny_transformers as tiny

    found = {}
    for name, kind in KINDS.items():
        folder, model = tmp_path_factory.mktemp(name), tiny.random_model(kind.config)
        model.save_pretrained(folder, save_original_format=kind.original_format)
        if kind.prediction:
            changes, names = kind.prediction
            step = tiny.add_prediction_layer(model, folder, kind.config | changes, names, TOKENS)
        else:
            step = tiny.first_step(model, TOKENS)
        found[name] = folder, step
    return found


@pytest.fixture(scope="module")
def runs_on(folders, tmp_path_factory):
    @functools.cache
    def start(release):
        runs = Runs(tmp_path_factory.mktemp("runs"), release=release)
        job = f"mode=finetune gpu=cpu seq={SEQ} gbs=2 top=1 training.expert_balance_loss=0"
        job += f" training.mtp_loss=1 data={write_indexed(runs.folder / 'data', [TOKENS])}"

        def add(run, name, ranks, keys):
            out = runs.folder / f"job-{run}"
            words = f"model={folders[name][0]} {job} gpus={ranks} {keys} out={out}".split()
            assert main(words) == 0, run
            runs.add_file(run, out / "recipe.yaml", ranks, "steps=1")

        for name in ON_RELEASE[release]:
            depth = 1 if KINDS[name].prediction else 0
            for ranks, layout in layouts_of(KINDS[name]).items():
                add(f"{name}-{ranks}", name, ranks, f"model.mtp_layers={depth} {layout}")
        add("afresh", "deepseek_v3", 1, "model.mtp_layers=2")
        runs.start()
        return runs

    return start


CASES = [
    (release, name, ranks)
    for release, names in ON_RELEASE.items()
    for name in names
    for ranks in layouts_of(KINDS[name])
]


@pytest.mark.parametrize(("release", "name", "ranks"), CASES)
def test_the_first_step_is_that_of_transformers(folders, runs_on, release, name, ranks):
    (loss, norm), ours = folders[name][1], runs_on(release).metrics(f"{name}-{ranks}")[0]
    errors = ours["loss"] - loss, ours["grad_norm"] / norm - 1
    print("{} on {}, {} ranks: loss {:.1e}, norm {:.1e}".format(name, release, ranks, *errors))
    assert errors == pytest.approx((0, 0), abs=1e-4)


@pytest.mark.parametrize("release", ON_RELEASE)
def test_a_prediction_layer_that_the_files_lack_starts_afresh(runs_on, release):
    loaded, with_another = (runs_on(release).metrics(x)[0] for x in ("deepseek_v3-1", "afresh"))
    assert with_another["loss"] == loaded["loss"]
    assert with_another["mtp_loss"] != pytest.approx(loaded["mtp_loss"], abs=1e-2)
