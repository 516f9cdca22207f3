"""Scripts of today's architectures: what is read, refused, warned of and proposed."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.cost.calibration import shipped_calibration
from configurator.errors import ConfiguratorError
from configurator.planning.check import judge_script
from configurator.planning.smallest_change import smallest_change
from configurator.recipes.sections import LatentAttention, RopeScaling, Router
from configurator.review.flags import Unmodelled
from configurator.review.imported import import_job
from configurator.review.proposals import edits_for
from tests.review.architecture_scripts import (
    CP,
    DEEPSEEK,
    DELTA_NET,
    DENSE,
    EXPERTS,
    GPT_OSS,
    HYBRID,
    INDEXER,
    LATENT,
    LAYOUT,
    MAMBA,
    PATTERN,
    PP,
    SPEC,
    TP,
    VARIANT,
    problems_of,
    read,
)
from tests.support.launch_scripts import imported, write_script
from tests.support.real_megatron.jobs import job

pytestmark = pytest.mark.usefixtures("configure")

MTP = "--mtp-num-layers 1"
WITHOUT_SP = "--tensor-model-parallel-size 2"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
SAVE = "--save out --save-interval 10"
TIED = DENSE.replace("--untie-embeddings-and-output-weights", "")


def test_latent_attention_has_the_defaults_of_the_flags_not_of_the_config_class():
    model = read(f"{DENSE} --multi-latent-attention").recipe.model
    assert model.latent_attention == LatentAttention(kv_rank=32, rope_dim=64, value_dim=128)
    assert (model.head_dim, model.rope_scaling, model.attention_scale) == (192, None, None)


@pytest.mark.parametrize(("release", "positions"), [("0.16.1", 4096), ("0.20.1", 128)])
def test_latent_attention_takes_yarn_unless_told_otherwise(release, positions):
    line = f"{DEEPSEEK} --rotary-scaling-factor 40 --mscale 1 --mscale-all-dim 1"
    line += " --original-max-position-embeddings 128"
    model = read(line, release).recipe.model
    assert model.rope_scaling == RopeScaling(
        kind="yarn", factor=40, original_positions=positions, attention_factor=1
    )
    assert model.attention_scale == pytest.approx(0.13523, rel=1e-4)  # DeepSeek-V3's
    assert read(f"{line} --rope-type rope", release).recipe.model.rope_scaling is None


def test_the_router_and_the_prediction_loss_become_fields():
    line = f"{DEEPSEEK} {MTP} --mtp-loss-scaling-factor 0.3 --moe-router-bias-update-rate 0.01"
    line += " --moe-router-num-groups 2 --moe-router-group-topk 1"
    recipe = read(f"{line} --moe-router-topk-scaling-factor 2.5").recipe
    assert recipe.model.router == Router(
        scores="sigmoid", selection_bias="buffer", groups=2, scale=2.5
    )
    assert (recipe.training.mtp_loss, recipe.training.selection_bias_rate) == (0.3, 0.01)
    assert not [x for x in recipe.launch.extra_args if "mtp" in x or "bias" in x or "group" in x]


@pytest.mark.parametrize(
    "expression",
    [
        "[1]*10**9",
        "[1]*99999999999999999999",
        "[]*99999999999999999999",
        "[[1]*999]*999",
        "+".join(["[1]*8000"] * 100),
        "[" * 3000 + "]" * 3000,
        "[open('written','w')]",
        "[1]()",
        "-1",
    ],
    ids=lambda text: text[:24],
)
def test_a_list_expression_is_never_run_and_is_bounded(expression):
    with pytest.raises(ConfiguratorError, match=r"--moe-layer-freq|limit of 1024 layers"):
        read(f"{DEEPSEEK} --moe-layer-freq={shlex.quote(expression)}")
    assert not Path("written").exists()


# Megatron's validation and its builders pass these, or do so only with the fixes of our own jobs.
@pytest.mark.parametrize(
    ("line", "release", "reason"),
    [
        (f"{DEEPSEEK} --moe-apply-probs-on-input", None, "needs --moe-router-topk 1"),
        (f"{DEEPSEEK} --moe-latent-size 64 --moe-shared-expert-overlap", None, "cannot go with"),
        (f"{DEEPSEEK} {MTP} {FULL} 2", None, "needs --recompute-num-layers 1"),
        (f"{GPT_OSS} --moe-layer-freq 2", None, "needs --no-bias-gelu-fusion"),
        (f"{GPT_OSS} {CP} 2", None, "needs --cp-comm-type a2a"),
        (f"{DELTA_NET} {MTP}", "0.19.2", "0.19 cannot build prediction layers"),
        (f"{TIED} {MTP} {PP} 2 {SAVE}", None, "cannot save tied embeddings"),
        (f"{HYBRID} {PP} 2 {LAYOUT} 'Et|tttL'", "0.16.1", "a hybrid cannot go with"),
        (f"{HYBRID} {EXPERTS} --overlap-moe-expert-parallel-comm", None, "is not a hybrid"),
        (MAMBA, "0.17.1", "a hybrid needs --hybrid-layer-pattern"),
        (f"{DENSE} {PATTERN} 'M*M-'", None, "pretrain_gpt.py builds no hybrid"),
    ],
    ids=lambda x: x if x and len(x) < 50 else "",
)
def test_what_fails_after_the_start_is_named(line, release, reason):
    assert reason in "\n".join(problems_of(line, release))


@pytest.mark.parametrize(
    ("line", "what"),
    [
        (f"{HYBRID} {PATTERN} GEGE", "the gated delta net as a letter"),
        (f"{HYBRID} {PATTERN} M+M-", "latent attention as a letter"),
        (f"{HYBRID} --spec my.specs gdp_stack_spec", "other layers than Megatron's usual"),
        (f"{HYBRID} --window-size 63,0", "a hybrid with a sliding window"),
        (f"{HYBRID} {PP} 2 {PATTERN} 'M*M-|'", "a stage without layers in a hybrid"),
        (f"{DEEPSEEK} --position-embedding-type learned_absolute", "positions other than rotary"),
        (f"{DEEPSEEK} --softmax-type learnable", "latent attention with sinks"),
        (f"{DEEPSEEK} --rope-type rope --rotary-percent 0.5", "a part of its rotary width"),
        (f"{DEEPSEEK} {VARIANT} dsv4_hybrid", "compressed attention"),
        (f"{DEEPSEEK} {INDEXER} --dsa-indexer-kpool 4", "pools its keys"),
        (f"{DEEPSEEK} {INDEXER} {CP} 2 --cp-comm-type allgather", "with context parallelism"),
        (f"{DEEPSEEK} --mtp-num-layers 2 --mtp-hsm", "mix hidden states"),
        (f"{DEEPSEEK} {MTP} {PP} 2 {LAYOUT} 'Et*4m|L'", "prediction layers on the first rank"),
        (f"{DEEPSEEK} {MTP} {PP} 4 {LAYOUT} 'Et*4|m||L'", "empty stages between"),
        (f"{DELTA_NET} --window-size 63,0", "delta net with a sliding window"),
        (f"{DELTA_NET} {VARIANT} gdn2", "the second gated delta net"),
    ],
    ids=lambda x: x if len(x) < 50 else "",
)
def test_what_is_not_modelled_is_refused_by_name(line, what):
    with pytest.raises(Unmodelled, match=what):
        read(line)


@pytest.mark.parametrize(
    ("line", "release", "warnings"),
    [
        (f"{DENSE} {LATENT} {TP} 2", "0.16.1", []),
        (f"{DENSE} {LATENT} --transformer-impl local", "0.16.1", []),
        (f"{DENSE} {LATENT} {WITHOUT_SP}", "0.21.0", ["over tp. Add --sequence-parallel."]),
        (
            f"{DENSE} {LATENT} {TP} 2 --transformer-impl local --normalization LayerNorm",
            "0.21.0",
            ["over tp. Add --transformer-impl transformer_engine."],
        ),
        (f"{DELTA_NET} {WITHOUT_SP}", "0.20.1", ["the gated delta net has wrong gradients"]),
        (f"{DELTA_NET} {WITHOUT_SP}", "0.21.0", []),
        (GPT_OSS, "0.16.1", []),
        (f"{GPT_OSS} {TP} 2", "0.16.1", ["the experts' biases", "the attention sinks"]),
        (f"{GPT_OSS} {TP} 2", "0.21.0", ["the experts' biases"]),
        (f"{DENSE} --multi-latent-attention --qk-layernorm", "0.18.2", []),
        (f"{DENSE} --multi-latent-attention --qk-layernorm", "0.19.2", ["also adds a norm"]),
        (f"{DEEPSEEK} {INDEXER} {MTP}", "0.18.2", ["get plain attention"]),
        (f"{DEEPSEEK} {INDEXER} {MTP}", "0.21.0", []),
        (f"{DEEPSEEK} {MTP} --moe-layer-freq 2 {PP} 2 {LAYOUT} 'Et*4|mL'", None, ["get experts"]),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 10 else "",
)
def test_what_starts_and_trains_wrongly_is_a_warning(line, release, warnings):
    found = read(line, release)
    assert (found.problems, len(found.bug_warnings)) == ([], len(warnings))
    assert all(x in text for x, text in zip(warnings, found.bug_warnings, strict=True))


@pytest.mark.parametrize(("release", "mode"), [("0.17.1", "none"), ("0.18.2", "full")])
def test_a_hybrid_recomputes_only_where_megatron_does(release, mode):
    found = read(f"{HYBRID} {FULL} 1", release)
    assert (found.problems, found.recipe.layout.recompute) == ([], mode)
    assert bool(found.warnings) == (mode == "none")


@pytest.mark.parametrize(
    ("line", "entry", "release"),
    [
        (HYBRID, "mamba", "0.16.1"),
        (f"{HYBRID} {PATTERN} 'M*M-/*'", "mamba", "0.17.1"),
        (HYBRID, "hybrid", "0.18.2"),
        (HYBRID.replace(SPEC, ""), "hybrid", "0.19.2"),
        (f"{DEEPSEEK} {INDEXER}", "gpt", "0.18.2"),
    ],
    ids=["letters", "marks", "script", "no spec", "indexer"],
)
def test_the_release_is_the_oldest_that_builds_the_model(line, entry, release):
    found = read(line, entry=entry)
    assert (found.problems, found.recipe.launch.megatron) == ([], release)


@pytest.mark.parametrize(
    ("layout", "pattern"),
    [({"pp": 1}, "M*M-/*"), ({"pp": 4}, "M*M-/*"), ({"vpp": 2}, "M|*|M|-/*"), ({}, "M|*M-/*")],
)
def test_keys_move_the_stages_of_a_pattern(layout, pattern):
    found = read(f"{HYBRID} {PP} 2 {PATTERN} 'M|*M-/*'", layout=layout)
    assert (found.problems, found.flags[PATTERN]) == ([], (pattern,))


def test_edits_keep_the_prediction_layers_in_a_layout_string():
    script = read(f"{DEEPSEEK} --mtp-num-layers 2 {PP} 4 {LAYOUT} 'Et|t|t|tmmL'")
    split = {"chunk_layers": ((2,), (2,), (0,), (0,)), "mtp_before_loss": True}
    edits = edits_for(script, {**vars(script.recipe.layout), **split}, ())
    assert edits[LAYOUT] == ("Et*2|t*2|mm|L",)
    assert import_job(script.script, edits).recipe.layout == replace(script.recipe.layout, **split)


# Neither fits on the GPUs without a pipeline, and neither can split its layers as it asks.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "flag", "mark"),
    [
        (f"{DEEPSEEK} {MTP} --num-layers 31 --moe-layer-freq 1", LAYOUT, "m"),
        (f"{HYBRID} {PATTERN} '{'M*M-' * 15}M/*'", PATTERN, "|"),
    ],
    ids=["layout string", "pattern"],
)
def test_a_proposal_splits_the_model_that_the_script_has(line, flag, mark):
    wide = "--hidden-size 8192 --ffn-hidden-size 32768 --moe-ffn-hidden-size 4096 --num-experts 4"
    broken = read(f"{line} {wide} {PP} 8 --use-distributed-optimizer", "0.21.0")
    change = smallest_change(broken, shipped_calibration())
    assert broken.problems and not change.job.problems
    assert change.job.recipe.model == broken.recipe.model
    assert mark in change.edits[flag][0]


def test_a_script_may_have_splits_that_a_recipe_may_not():
    for line in (f"{MTP} {LAYOUT} 'E|(t|)*4|m|L'", f"{LAYOUT} 'Ett||tt|L'"):
        verdict = judge_script(read(f"{DEEPSEEK} {PP} 4 {line}"), shipped_calibration())
        assert verdict.problems == [] and verdict.candidate.step_seconds > 0


@pytest.mark.slow
def test_an_exported_script_keeps_its_model_and_its_split(configure):
    write_script(f"{DEEPSEEK} {MTP} {PP} 4 {LAYOUT} 'Ett|tt|m|L' --moe-router-fusion")
    assert configure("export recipe=pretrain.sh out=job").code == 0
    script, exported = imported("pretrain.sh").recipe, imported("job/launch.sh").recipe
    assert (exported.model, exported.layout) == (script.model, script.layout)
    assert exported.layout.mtp_before_loss and "--moe-router-fusion" in exported.launch.extra_args


@pytest.mark.slow
def test_a_pattern_in_extra_args_decides_the_stages(configure):
    keys = "model=nemotron_h_tiny engine=megatron-lm megatron=0.18 gpus=4 top=1 format=json"
    plan = configure(keys, "extra_args=--hybrid-layer-pattern MEM|*-M*E").json
    layout = plan["candidates"][0]["layout"]
    assert (layout["pp"], layout["vpp"]) == (2, 1)


def test_a_hybrid_of_an_unknown_script_needs_megatrons_spec():
    assert read(HYBRID, entry="qwen3_next").problems == []
    with pytest.raises(Unmodelled, match="whose script chooses its layers"):
        read(HYBRID.replace(SPEC, ""), entry="qwen3_next")


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("Qwen/Qwen3.5-9B", "qwen35_9b"),
        ("Qwen/Qwen3-Next-80B-A3B-Instruct", "qwen3_next_80b_a3b"),
        ("deepseek-ai/DeepSeek-V3", "deepseek_v3"),
        ("deepseek-ai/DeepSeek-V2-Lite", "deepseek_v2_lite"),
        ("moonshotai/Kimi-K2-Base", "kimi_k2"),
        ("zai-org/GLM-4.5-Air", "glm45_air"),
        ("openai/gpt-oss-20b", "gpt_oss_20b"),
        ("meta-llama/Llama-4-Scout-17B-16E", "llama4_scout"),
        ("nvidia/Nemotron-H-8B-Base-8K", "nemotron_h_8b"),
    ],
)
def test_a_tokenizers_name_gives_the_vocabulary_of_its_preset(name, preset):
    line = DENSE.replace("--vocab-size 1000 --padded-vocab-size 1024", "")
    found = read(f"{line} --tokenizer-type HuggingFaceTokenizer --tokenizer-model {name}")
    assert found.recipe.model.vocab == job(preset).model.vocab
