"""engine=bridge, read back with Hydra's own parser as Megatron-Bridge's runner does.

test_bridge_validation.py puts the overrides before Bridge itself.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from configurator import modify_cfg, why_illegal
from configurator.engines import bridge
from configurator.engines.bridge_overrides import overrides
from configurator.engines.bridge_providers import base_of
from configurator.engines.command import Under
from configurator.fields import patched
from configurator.files.reading import escape_interpolations
from configurator.recipes.schema import DataSource, RopeScaling
from tests.support.real_megatron.jobs import job

FOLDERS = {"JOB_DIR": "/it's my ${job}, (1)", "PWD": "/my home"}
UNTOUCHED = "as in the base"
SELECTION_WORDS = 6
TINY = "model=llama_tiny gpus=2 engine=bridge top=1 out=job"


def applied(words, keys, env=FOLDERS):
    """Return the value of each key after the overrides that name it."""
    # Only those are parsed, since Hydra takes a millisecond for each.
    words = [word for word in words if word.partition("=")[0] in keys]
    tree = {}
    for key in keys:
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = None
    config = OmegaConf.create(tree, flags={"struct": True})
    parsed = OverridesParser.create().parse_overrides(words)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    with pytest.MonkeyPatch.context() as patch:
        for name in FOLDERS:
            patch.setenv(name, env[name])
        tree = OmegaConf.to_container(config, resolve=True)
    values = dict.fromkeys(keys, UNTOUCHED)
    for override in parsed:
        section, _, name = override.key_or_group.rpartition(".")
        values[override.key_or_group] = tree.get(section, tree)[name]
    return values


def bridge_job(preset, *args, layout=(), **kwargs):
    return modify_cfg(job(preset, *args, engine="bridge", **kwargs), **dict(layout))


def assert_sets(recipe, expected):
    assert applied(bridge.command(recipe).arguments[SELECTION_WORDS:], expected) == expected


def test_llama_3_has_its_published_shape():
    expected = {
        "model.num_layers": 32,
        "model.hidden_size": 4096,
        "model.ffn_hidden_size": 14336,
        "model.num_query_groups": 8,
        "model.vocab_size": 128256,
        "model.rotary_base": 500000,
        "model.normalization": "RMSNorm",
        "model.activation_func": "silu",
        "model.gated_linear_unit": True,
        "model.add_bias_linear": False,
        "model.share_embeddings_and_output_weights": False,
        "model.num_moe_experts": UNTOUCHED,
        "dataset.seq_length": 8192,
    }
    assert_sets(bridge_job("llama3_8b"), expected)


def test_what_the_base_recipe_has_otherwise_is_overridden():
    expected = {
        "scheduler.start_weight_decay": 0.1,
        "scheduler.end_weight_decay": 0.1,
        "optimizer.use_distributed_optimizer": False,
        "ddp.overlap_grad_reduce": True,
        "model.cross_entropy_loss_fusion": False,
        "model.hidden_dropout": 0.0,
        "mixed_precision": None,
        "logger.tensorboard_dir": None,
        "rng.seed": 7,
        "dataset.random_seed": 7,
    }
    assert_sets(bridge_job("llama3_8b", seed=7, layout={"zero": 0}), expected)


def test_an_uneven_interleaved_pipeline():
    recipe = bridge_job("llama3_8b", layout={"tp": 2, "pp": 2, "vpp": 2, "sequence_parallel": True})
    recipe = replace(recipe, layout=replace(recipe.layout, chunk_layers=((7, 9), (10, 6))))
    expected = {
        "model.pipeline_model_parallel_layout": "Et*7|t*10|t*9|t*6L",
        "model.virtual_pipeline_model_parallel_size": 2,
        "model.overlap_p2p_comm": True,
        "model.batch_p2p_comm": False,
        "model.tp_comm_overlap": True,
    }
    assert_sets(recipe, expected)
    assert bridge.command(recipe).env["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"


def test_fsdp_keeps_fp32_gradients():
    expected = {
        "ddp.use_megatron_fsdp": True,
        "ddp.data_parallel_sharding_strategy": "optim_grads_params",
        "ddp.megatron_fsdp_main_grads_dtype": {"_target_": "torch.float32", "_call_": False},
        "checkpoint.ckpt_format": "fsdp_dtensor",
    }
    assert_sets(bridge_job("llama3_8b", layout={"zero": 3}), expected)


@pytest.mark.parametrize(
    ("training", "values"),
    [
        ({"grad_precision": "bf16"}, ("bfloat16", True, False, UNTOUCHED, UNTOUCHED)),
        ({"precision": "fp8"}, ("bfloat16", True, True, "hybrid", UNTOUCHED)),
        ({"precision": "fp16"}, ("float16", False, True, UNTOUCHED, False)),
        ({"precision": "fp32"}, ("float32", False, True, UNTOUCHED, UNTOUCHED)),
    ],
)
def test_precision(training, values):
    keys = "model.params_dtype optimizer.bf16 ddp.grad_reduce_in_fp32 model.fp8"
    keys += " ddp.check_for_nan_in_grad"
    assert_sets(bridge_job("llama3_8b", **training), dict(zip(keys.split(), values, strict=True)))


@pytest.mark.parametrize(
    ("recipe", "chosen"),
    [
        (job("llama3_8b"), "NVTE_FUSED_ATTN"),
        (job("mistral_7b", seq=8192), "NVTE_FLASH_ATTN"),
        (job("llama3_8b", precision="fp32"), "NVTE_UNFUSED_ATTN"),
    ],
)
def test_only_the_planned_attention_kernel_is_allowed(recipe, chosen):
    env = bridge.command(recipe).env
    assert sorted(env[name] for name in env if name.endswith("_ATTN")) == ["0", "0", "1"]
    assert env[chosen] == "1"


def test_it_is_exact_where_megatron_lm_needs_a_substitution():
    linear = {"rope_scaling": RopeScaling(kind="linear", factor=4)}
    for recipe, expected in (
        (job("llama32_3b"), {"model.rope_scaling": True, "model.rope_scaling_factor": 32}),
        (job("llama_tiny", model=linear), {"model.seq_len_interpolation_factor": 4}),
        (job("gpt3_tiny", model={"activation": "relu"}), {"model.activation_func": "relu"}),
    ):
        assert bridge.support(recipe).substitutions == ()
        assert_sets(recipe, expected)


def test_substitutions_are_named():
    yarn = {"rope_scaling": RopeScaling(kind="yarn", factor=4)}
    assert bridge.support(job("gemma_2b", model=yarn)).substitutions == (
        "plain RoPE for yarn scaling",
        "embeddings that are not scaled by sqrt(hidden)",
    )


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        (job("bert_110m"), "none for an encoder;"),
        (job("t5_220m"), "none for an encoder-decoder;"),
        (job("gpt3_7b", seq=1024), "set model.max_positions=1024"),
        (job("llama3_8b", model={"logit_softcap": 30}), "soft-capping"),
    ],
)
def test_obstacles(recipe, reason):
    (obstacle,) = bridge.support(recipe).obstacles
    assert reason in obstacle


GEMMA3 = {"attention_softcap": None, "logit_softcap": None, "rope_theta_in_window": 1e3}


def changed(preset, model=(), **options):
    recipe = job(preset, 16, engine="bridge", **options)
    return replace(recipe, model=patched(recipe.model, dict(model), "model"))


@pytest.mark.parametrize(
    ("preset", "model", "provider"),
    [
        ("gemma2_9b", {}, "bare_gemma2"),
        ("gemma2_9b", GEMMA3, "bare_gemma3"),
        ("llama3_8b", {"norm_placement": "both", "scaled_embeddings": True}, "bare_gemma3"),
        ("llama3_8b", {"qk_norm": True, "qk_norm_kind": "whole"}, "bare_whole_qk_norm"),
        ("mixtral_8x7b", {"dense_layers": 1}, "bare_mixed"),
        ("glm45", {"dense_layers": 0}, "vanilla_gpt"),
        ("gpt_oss_20b", {}, "vanilla_gpt"),
        ("deepseek_v32", {}, "bare_latent_variant"),
        ("deepseek_v32", {"indexer": None}, "bare_latent"),
        ("qwen35_9b", {}, "bare_variant"),
        ("nemotron_h_8b", {}, "bare_hybrid"),
    ],
)
def test_the_layers_choose_the_base_whatever_the_name(preset, model, provider):
    recipe = changed(preset, model | {"name": "mine", "family": "mine"})
    assert bridge.support(recipe)[:2] == ((), ())
    command = bridge.command(recipe)
    assert command.arguments[1].startswith(f"{provider}_pretrain")
    is_carried = provider != "vanilla_gpt"
    assert (command.module is not None) == is_carried
    assert ("megatron_fixes/bridge_recipes.py" in command.files) == is_carried


@pytest.mark.parametrize(
    ("preset", "model", "options", "reason"),
    [
        ("gemma2_9b", {"full_attention_every": 3}, {}, "model.full_attention_every=2"),
        ("gemma2_9b", {"attention_dropout": 0.1}, {}, "model.attention_dropout=0"),
        ("gemma2_9b", {"head_dim": 96}, {}, "model.head_dim of"),
        ("gemma2_9b", {}, {"precision": "fp32"}, "fused attention"),
        ("gemma2_9b", {"rope_theta_in_window": 1e3}, {}, "without rope_theta_in_window"),
        ("gemma2_9b", {"scaled_embeddings": False}, {}, "model.scaled_embeddings=true"),
        ("gemma2_9b", {"residual_scale": 0.5}, {}, "factors on"),
        ("gemma2_9b", GEMMA3 | {"experts": 8, "top_k": 2}, {}, "without experts"),
        ("gemma2_9b", GEMMA3 | {"rope_fraction": 0.5}, {}, "model.rope_fraction=1"),
        ("gemma2_9b", GEMMA3 | {"rope_scaling": {"kind": "yarn", "factor": 4}}, {}, "linear RoPE"),
        ("olmoe_1b_7b", {"dense_layers": 1}, {}, "experts in every layer"),
        ("olmoe_1b_7b", {"zero_centered_norm": True}, {}, "without zero_centered_norm"),
        ("olmo2_7b", {}, {}, "norms on the output"),
        ("glm52", {"mtp_layers": 1}, {}, "model.mtp_layers=0"),
        ("glm5", {"mtp_layers": 0, "indexer": {"pattern": "FSFF"}}, {}, "even distances"),
        ("glm5", {}, {"gpu": "a100-80gb"}, "Hopper"),
        ("ministral3_8b", {}, {"seq": 32768}, "queries that grow"),
    ],
)
def test_what_a_provider_would_build_otherwise_is_an_obstacle(preset, model, options, reason):
    (obstacle,) = bridge.support(changed(preset, model, **options)).obstacles
    assert reason in obstacle


def test_queries_that_grow_only_after_the_sequence_are_no_obstacle():
    assert bridge.support(changed("ministral3_8b", seq=16384))[:2] == ((), ())


@pytest.mark.parametrize(
    ("preset", "model", "layout", "reason"),
    [
        ("gemma2_9b", {}, {"cp": 2}, "cp=2 must be 1"),
        ("gemma2_9b", {}, {"tp": 16}, "tp=16 must divide the 8 KV heads"),
        ("gemma2_9b", {}, {"cuda_graphs": True}, "a score for every pair"),
        ("gemma2_9b", GEMMA3, {"activation_offload": 4}, "cannot build Gemma 3's layers"),
        ("olmoe_1b_7b", {}, {"tp": 2, "ep": 2, "sequence_parallel": True}, "wrong gradients"),
        ("olmoe_1b_7b", {}, {"zero": 3}, "zero=3 must be at most 2"),
        ("nemotron_h_8b", {}, {"pp": 2, "vpp": 2}, "vpp=2 must be 1"),
        ("glm52", {"mtp_layers": 0}, {"pp": 2}, "pp=2 must be 1"),
    ],
)
def test_a_providers_limits_are_rules_for_its_models_alone(preset, model, layout, reason):
    (broken,) = why_illegal(changed(preset, model), **layout)
    assert reason in broken
    other = changed("qwen3_30b_a3b" if "ep" in layout else "llama3_8b")
    assert modify_cfg(other, **layout) is not None


def test_every_period_of_shared_indexers_is_expressed():
    for first, every in [(1, 2), (3, 4), (2, 78), (77, 2)]:
        numbers = range(1, 79)
        pattern = "".join("S" if n > first and (n - first) % every else "F" for n in numbers)
        recipe = changed("glm5", {"mtp_layers": 0, "indexer": {"pattern": pattern}})
        values = base_of(recipe.model).settings(recipe)
        offset = values["model.dsa_indexer_skip_topk_offset"]
        period = values["model.dsa_indexer_topk_freq"]
        assert bridge.support(recipe).obstacles == ()
        assert "".join("FS"[max(n - offset, 0) % period > 0] for n in numbers) == pattern


def test_a_job_saves_on_sigterm_and_resumes_from_the_same_folder():
    folder = f"{FOLDERS['JOB_DIR']}/checkpoints-synthetic"
    expected = {"checkpoint.save": folder, "checkpoint.load": folder}
    assert_sets(job("llama_tiny"), {**expected, "train.exit_signal_handler": True})


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("org/name", "tokenizer.tokenizer_model", "org/name"),
        ("./folder", "tokenizer.tokenizer_model", "/my home/./folder"),
        ("sp.model", "tokenizer.tokenizer_model", "/my home/sp.model"),
        ("/vocab.txt", "tokenizer.vocab_file", "/vocab.txt"),
    ],
)
def test_relative_paths_start_where_the_job_is_launched(name, key, value):
    data = (DataSource(path="web.bin", weight=3), DataSource(path="s3://bucket/code"))
    recipe = job("llama_tiny", data=data, tokenizer=name)
    blend = [["/my home/web", "s3://bucket/code"], [3, 1]]
    assert_sets(recipe, {key: value, "dataset.blend": blend})
    assert bridge.command(recipe).arguments[4:SELECTION_WORDS] == ["--dataset", "megatron-indexed"]


@pytest.mark.parametrize(
    ("name", "init", "place"),
    [
        ("smol", "smol", "/my home/smol"),
        ("models/smol", "./models/smol/", "/my home/models/smol"),
        ("org/name", "org", "org/name"),
        ("gpt2", "smol", "gpt2"),
    ],
)
def test_the_tokenizer_of_init_is_a_folder_however_its_name_reads(name, init, place):
    recipe = job("llama_tiny", data=(DataSource(path="web"),), tokenizer=name, init=init)
    assert_sets(recipe, {"tokenizer.tokenizer_model": place})


def test_a_folder_that_reads_like_a_hub_name_gets_a_warning_and_no_other_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipe = job("llama_tiny", data=(DataSource(path="web"),), tokenizer="smol")
    command, warnings = bridge.command(recipe), bridge.support(recipe).warnings
    (tmp_path / "smol").mkdir()
    (added,) = set(bridge.support(recipe).warnings) - set(warnings)
    assert "set tokenizer=./smol" in added
    assert bridge.command(recipe) == command


PIECES = [*"\\'\"${}[](),:=~*#? \n\té1a", "${", "\\\\", "${oc.env:PWD}", "null", "True", "1e3"]


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
@example("null")
@example("NaN")
@example("???")
@example("\\'\\${a}\\")
def test_text_arrives_unchanged(text):
    words = overrides({"word": text, "path": Under("PWD", text), "list": [[text]]})
    values = applied(words, ["word", "path", "list"])
    assert values == {"word": text, "path": "/my home" + (text and f"/{text}"), "list": [[text]]}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["gpu=cpu"], "gpu=cpu needs engine=megatron-core"),
        (["extra_args=--lr 0.1"], "extra_args has --lr, 0.1, but engine=bridge takes overrides"),
        (["precision=fp8", "fp8_recipe=mxfp8"], "fp8_recipe=mxfp8 needs Blackwell"),
    ],
)
def test_refusals_come_before_any_file(configure, tmp_path, words, reason):
    result = configure(TINY, *words)
    assert result.code == 2
    assert reason in result.err
    assert not (tmp_path / "job").exists()


def test_overriding_the_plan_is_pointed_out():
    base = job("llama_tiny", env={"NVTE_FUSED_ATTN": "0", "NVTE_FLASH_ATTN": "0"})
    extra_args = ("++model.kv_channels=32", "logger.log_interval=1", "--dry-run")
    recipe = replace(base, launch=replace(base.launch, extra_args=extra_args))
    assert bridge.refusals(recipe) == []
    assert bridge.command(recipe).arguments[-3:] == list(extra_args)
    assert bridge.support(recipe).warnings == (
        "extra_args sets model.kv_channels, which the estimate ignores.",
        "env sets NVTE_FUSED_ATTN, which the estimate ignores.",
    )


def launched(recipe, **launch):
    return replace(recipe, launch=replace(recipe.launch, **launch))


ASYNC = "checkpoint.async_save=true"
FIXED_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


@pytest.mark.parametrize(
    ("layout", "launch", "words"),
    [
        ({"offload": "optimizer"}, {}, "resumes exactly only on Megatron-Bridge 0.8.0"),
        ({"loss": "te"}, {}, "needs Transformer Engine 2.19"),
        ({"loss": "native", "cuda_graphs": True}, {}, None),
        ({}, {"extra_args": (ASYNC,)}, "ptrace_scope=0"),
        ({}, {"extra_args": (ASYNC,), "env": FIXED_SEGMENTS}, None),
        ({}, {"extra_args": (ASYNC, "checkpoint.async_save=false")}, None),
    ],
)
def test_what_bridge_would_get_wrong_in_silence_is_a_warning(layout, launch, words):
    warnings = bridge.support(launched(bridge_job("llama_tiny", layout=layout), **launch)).warnings
    assert [words in warning for warning in warnings] == ([True] if words else [])


def test_the_allocators_other_variable_is_not_undone_by_the_base():
    own = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}
    env = bridge.command(launched(bridge_job("llama3_8b"), env=own)).env
    assert env["PYTORCH_CUDA_ALLOC_CONF"] == env["PYTORCH_ALLOC_CONF"] == "max_split_size_mb:512"


def test_the_newest_megatron_brings_its_layouts_and_names_its_bridge():
    layout = {"ep": 8, "ep_overlap": True, "recompute": "full"}
    recipe = changed("qwen3_30b_a3b")
    (reason,) = why_illegal(recipe, **layout)
    assert "megatron=0.21" in reason
    recipe = modify_cfg(launched(recipe, megatron="0.21.0"), **layout)
    assert "needs Megatron-Bridge 0.8.0" in bridge.support(recipe).warnings[-1]
    assert bridge.command(recipe).folders["BRIDGE_PATH"].if_missing.endswith("release 0.8.0")


@pytest.mark.slow
def test_the_script_hands_torchrun_the_runner_and_its_overrides(configure, tmp_path):
    text = "it's ${a}, $(id) [1]\\"
    assert (
        configure(TINY, "megatron_path=/my bridge", f"data=/{escape_interpolations(text)}").code
        == 0
    )
    (tmp_path / "job").rename(tmp_path / text)
    recorder = "import json, os, sys; json.dump([sys.argv, dict(os.environ)], sys.stdout)"
    (tmp_path / "torchrun").write_text(f"#!{sys.executable} -S\n{recorder}\n")
    (tmp_path / "torchrun").chmod(0o755)
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([tmp_path / text / "launch.sh"], env=path, capture_output=True, text=True)
    argv, env = json.loads(done.stdout)
    script, *words = argv[argv.index("--") + 1 :]
    values = applied(words[SELECTION_WORDS:], ["dataset.blend", "checkpoint.save"], env)
    assert script == "/my bridge/scripts/training/run_recipe.py"
    assert "Set BRIDGE_PATH" in done.stderr
    assert words[:2] == ["--recipe", "vanilla_gpt_pretrain_1gpu_h100_bf16_config"]
    assert values["dataset.blend"] == [[f"/{text}"], None]
    assert values["checkpoint.save"] == str(tmp_path / text / "checkpoints")
    assert env["PWD"] == str(tmp_path)


FAKE_BRIDGE = {
    "megatron/bridge/recipes.py": "from types import SimpleNamespace as "
    "vanilla_gpt_pretrain_1gpu_h100_bf16_config",
    "megatron/bridge/models/hybrid/hybrid_provider.py": "class HybridModelProvider: ...",
    "megatron/__init__.py": "",
    "scripts/training/neighbour.py": "",
    "scripts/training/run_recipe.py": """
import os, sys, neighbour
from megatron.bridge import recipes
if __name__ == "__main__":
    os.chdir("/")
    print(type(getattr(recipes, sys.argv[2])().model).__name__, os.path.exists(__file__))
""",
    "python3": "#!/bin/sh",  # in place of the steps that find the weights and pack the data
    # As torchrun starts a module.
    "torchrun": f'#!/bin/sh\nwhile [ "$1" != --module ]; do shift; done; shift 2\n'
    f'exec {sys.executable} -S -m "$@"',
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["pretrain", "lora"])
def test_the_runner_finds_the_recipe_that_the_job_carries(configure, tmp_path, mode):
    line = TINY.replace("llama", "nemotron_h")
    assert configure(line, "megatron_path=bridge", f"mode={mode}").code == 0
    checkout = tmp_path / "bridge"
    for name, text in FAKE_BRIDGE.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_text(text)
    for program in ("torchrun", "python3"):
        (checkout / program).chmod(0o755)
    env = {"PATH": f"{checkout}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(checkout)}
    done = subprocess.run(["job/launch.sh"], env=env, capture_output=True, text=True)
    assert done.stdout == "HybridModelProvider True\n", done.stderr


def test_the_docs_name_the_commit_that_was_checked():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text(encoding="utf-8")
    assert bridge.COMMIT[:12] in re.findall(r"`(\w+)`", page)
