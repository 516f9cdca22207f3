"""Planning for the megatron-core engine, for CPUs and for fine-tuning. Nothing here trains."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from configurator import modify_cfg, why_illegal
from configurator.cli.arguments import parse_arguments
from configurator.engines import engine_for
from configurator.files.recipe_file import read_recipe
from configurator.recipes import machine
from configurator.recipes.schema import RopeScaling
from tests.planning.test_fixes import fixes_in
from tests.support.real_megatron.jobs import job
from tests.train.test_huggingface import write_zeros_for

CORE = {"engine": "megatron-core"}
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


@pytest.fixture
def planned(configure):
    """The winning recipe, and the JSON document."""

    def run(line):
        document = configure(f"{line} out=job format=json").json
        return read_recipe(Path("job")), document

    return run


@pytest.fixture
def launch(tmp_path):
    """Runs job/launch.sh with only the named programs, which print their arguments."""

    def run(programs, *words, folder="job", **env):
        tools = tmp_path / "tools"
        tools.mkdir()
        for name in ("bash", "dirname"):
            (tools / name).symlink_to(shutil.which(name))
        for name in programs:
            (tools / name).write_text(f"#!/bin/sh\nprintf '%s\\n' {name} \"$@\"\n")
            (tools / name).chmod(0o755)
        command = [tmp_path / folder / "launch.sh", *words]
        env = {"PATH": str(tools), **env}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return run


@pytest.fixture
def hub_folder(tmp_path):
    """A small GPT-2, whose weights are zeros."""
    folder = tmp_path / "gpt2"
    folder.mkdir()
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 32, "n_head": 2, "vocab_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    write_zeros_for(folder)


def test_one_node_hands_over_to_the_train_verb(configure, launch, tmp_path):
    printed = configure("model=llama_tiny gpu=cpu gpus=2 out=job").out
    assert printed.splitlines()[-1] == "Next: job/launch.sh"
    moved = (tmp_path / "job").rename(tmp_path / "it's $new")
    words = launch(["configure"], "steps=3", folder=moved.name).stdout.splitlines()
    assert words == ["configure", "train", f"recipe={moved}/recipe.yaml", f"out={moved}", "steps=3"]


def test_the_script_says_what_to_do_without_configure(configure, launch):
    configure("model=llama_tiny gpu=cpu out=job")
    done = launch([])
    assert done.returncode == 127
    assert "not on PATH" in done.stderr and 'pip install ".[train]"' in done.stderr


@pytest.mark.slow
def test_many_nodes_run_the_verb_under_torchrun(configure, launch, tmp_path):
    configure("model=gpt3_126m gpus=12 out=job")
    done = launch(["torchrun"], "steps=3", MASTER_ADDR="first", NODE_RANK="1")
    words, folder = done.stdout.splitlines(), tmp_path / "job"
    assert words[:5] == ["torchrun", "--nnodes", "2", "--nproc-per-node", "4"]
    assert words[words.index("--module") :] == [
        *["--module", "--", "configurator", "train"],
        *[f"recipe={folder}/recipe.yaml", f"out={folder}", "steps=3"],
    ]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
@pytest.mark.parametrize("line", ["gpu=cpu", "gpus=12", "gpu=cpu engine=megatron-lm"])
def test_shellcheck(configure, line):
    configure(f"model=bert_tiny {line} out=job")
    done = subprocess.run(["shellcheck", "job/launch.sh"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("engine", ["megatron-core", "megatron-lm"])
@pytest.mark.parametrize(("gpu", "env"), [("h100", {CONNECTIONS: "1"}), ("cpu", {})])
def test_only_a_gpu_gets_a_cuda_variable(planned, engine, gpu, env):
    _, document = planned(
        f"model=llama_tiny gpu={gpu} gpus=2 tp=2 cuda_graphs=false engine={engine}"
    )
    assert document["candidates"][0]["env"] == env
    assert ("CUDA" in Path("job/launch.sh").read_text()) == bool(env)


@pytest.mark.slow
def test_export_puts_the_exported_recipe_beside_the_script(configure):
    configure("model=llama_tiny gpu=cpu gpus=2 out=job")
    candidate = next(Path("job/candidates").glob("02-*"))
    for folder in ("job", "other"):
        assert configure(f"export recipe={candidate} out={folder}").code == 0
        assert read_recipe(Path(folder)) == read_recipe(candidate)
    assert configure("export recipe=other out=other env.A=b").code == 0
    assert read_recipe(Path("other")).launch.env == {"A": "b"}


@pytest.mark.slow
def test_export_never_loses_an_edited_recipe(configure):
    configure("model=llama_tiny gpu=cpu seed=11 out=job")
    file = Path("job/recipe.yaml")
    edited = file.read_text().replace("seed: 11", "seed: 22  # mine")
    file.write_text(edited)
    assert configure("export recipe=job out=job").code == 0
    refused = configure("export recipe=job out=job env.A=b")
    assert refused.code == 2 and "overwrite=true" in refused.err
    assert file.read_text() == edited


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["zero=2", "zero=[1,3]", "megatron_path=m", "extra_args=--x"])
def test_megatron_lms_own_settings_choose_it(configure, planned, setting):
    recipe, document = planned(f"model=gpt3_126m {setting} top=2")
    assert recipe.launch.engine == "megatron-lm"
    assert any("engine=megatron-lm" in note for note in document["notes"])
    second = Path(document["candidates"][1]["recipe"])
    made_by = shlex.split(second.read_text().splitlines()[1].partition(": configure")[2])
    assert configure("out=again", *made_by).code == 0
    assert read_recipe(Path("again")) == read_recipe(second)


@pytest.mark.slow
def test_a_named_engine_stays_and_says_what_it_leaves_unused(planned):
    recipe, document = planned("model=gpt3_126m engine=megatron-core extra_args=--x")
    assert recipe.launch.engine == "megatron-core"
    assert any(note.startswith("extra_args is not used") for note in document["notes"])


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["precision=fp4", "optimizer_state_precision=bf16"])
def test_number_formats_that_our_trainer_lacks_name_the_engine_that_has_them(configure, setting):
    way = f"{setting} needs engine=megatron-lm"
    line = f"model=gpt3_126m gpu=b200 top=1 out=job {setting}"
    assert f"Plan only: {way}" in configure(f"{line} engine=megatron-core").out
    refused = configure("train recipe=job/recipe.yaml out=run")
    assert refused.code == 1 and way in refused.err


@pytest.mark.slow
def test_a_missing_library_is_named_before_any_rank_starts(configure):
    configure("model=mixtral_tiny gpus=2 ep=2 dispatcher=deepep top=1 out=job")
    refused = configure("train recipe=job/recipe.yaml out=run")
    assert refused.code == 1 and "deep_ep cannot be imported" in refused.err
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_gpus_features_do_not_follow_its_recipe_to_a_cpu(configure, planned):
    features = "dispatcher=deepep ep_overlap=true offload=optimizer activation_offload=qkv_linear"
    assert configure(f"model=mixtral_tiny gpus=2 ep=2 {features} top=1 out=stored").code == 0
    name = planned("recipe=stored gpu=cpu gpus=2 top=1")[0].layout.name
    assert [x for x in ("deepep", "overlap", "offload") if x in name] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "cause", "fix"),
    [
        ("recipe=stored cuda_graphs=true", "captures no graphs", "engine=megatron-lm"),
        ("model=gpt3_126m engine=megatron-core zero=3", "engine=megatron-lm", "engine=megatron-lm"),
        ("recipe=stored zero=2", "engine=megatron-lm", "engine=megatron-lm"),
        ("recipe=stored tp=1 pp=1 cp=1 gpu.memory_gib=35", "short", "zero=3 engine=megatron-lm"),
        ("model=llama_tiny gpu=cpu gpus=8 gpu.memory_gib=2.2", "the machine's 2.2", "gpus=4"),
        ("model=llama_tiny gpu=cpu tp=2", "tp=2", "gpus=2"),
        ("model=llama_tiny gpu=cpu gpus=2 zero=3", "needs GPUs", "zero=auto"),
        ("model=llama_tiny gpu=cpu gpus=2 cp=2 engine=megatron-lm", "cp=2", "engine=megatron-core"),
    ],
)
def test_fixes_work_as_typed(configure, line, cause, fix):
    configure("model=gpt3_7b gpus=16 top=1 out=stored")
    code, _, err = configure(line)
    assert code == 1 and cause in err.splitlines()[0] and fix in fixes_in(err), err
    for change in fixes_in(err):
        settings = dict(word.split("=") for word in f"{line} {change} top=1".split())
        assert configure("", *map("=".join, settings.items())).code == 0, change


@pytest.mark.slow
def test_megatron_args_are_the_same_under_both_engines(planned):
    line = "model=mixtral_8x7b gpus=64 top=1"
    ours, theirs = (planned(f"{line} {x}")[1]["candidates"] for x in ("", "engine=megatron-lm"))
    assert ours == theirs
    assert "seq_aux_loss" in ours[0]["megatron_args"]


@pytest.mark.slow
def test_what_only_our_trainer_runs(planned):
    line = "model=t5_220m model.decoder_layers=6"
    assert planned(line)[1]["candidates"][0]["megatron_args"] is None
    assert Path("job/launch.sh").exists()
    _, document = planned(f"{line} engine=megatron-lm")
    assert any(note.startswith("Plan only") for note in document["notes"])
    assert not Path("job/launch.sh").exists()


def support_of(preset, **model):
    recipe = job(preset, model=model, **CORE)
    return engine_for(recipe).support(recipe)


@pytest.mark.parametrize(
    "preset",
    ["gemma_2b", "llama32_1b", "mistral_7b", "nemotron3_4b", "starcoder2_3b", "google_mt5_base"],
)
def test_exact_models(preset):
    assert support_of(preset) == ((), (), ())


@pytest.mark.parametrize(
    ("scaling", "changes"),
    [
        (("linear", 4, None), ()),
        (("yarn", 4, None), ("plain RoPE for yarn scaling",)),
        (("llama3", 4, 4096), ("RoPE scaling by 4 from 8192 positions, for 4 from 4096",)),
    ],
)
def test_rope_scaling(scaling, changes):
    fields = dict(zip(("kind", "factor", "original_positions"), scaling, strict=True))
    assert support_of("llama3_8b", rope_scaling=RopeScaling(**fields)).substitutions == changes


def test_what_megatron_core_itself_lacks_holds_for_both_engines():
    assert support_of("bert_110m").substitutions == ("norms before each block, not after it",)
    assert "soft-capping" in support_of("gemma2_2b").obstacles[0]


@pytest.mark.slow
@pytest.mark.parametrize("line", ["model=llama3_8b", "model=llama3_8b data=a.jsonl"])
def test_text_and_long_synthetic_runs_need_no_warning(planned, line):
    (note,) = planned(f"{line} top=1")[1]["notes"]
    assert "has not run on a GPU" in note
    assert planned(f"{line} top=1 engine=megatron-lm")[1]["notes"] != []


@pytest.mark.parametrize(
    ("line", "gpus", "nodes"), [("", 1, 1), ("gpus=16", 16, 1), ("gpus=4 gpus_per_node=2", 4, 2)]
)
def test_cpu_ranks_share_one_machine(planned, monkeypatch, line, gpus, nodes):
    monkeypatch.setattr(machine, "memory_gib", lambda: 32.0)
    recipe, document = planned(f"model=llama_tiny gpu=cpu {line}")
    assert (recipe.cluster.gpus, recipe.cluster.nodes) == (gpus, nodes)
    assert recipe.cluster.rank_memory_gib == 32 * nodes / gpus
    assert recipe.training.precision == "fp32"
    assert 0.5 < document["candidates"][0]["peak_memory_gib"] < 0.55


@pytest.mark.slow
def test_a_recipe_moves_to_a_cpu_and_grows_there(configure, planned):
    configure("model=llama_tiny gpus=16 out=stored")
    assert planned("recipe=stored gpu=cpu")[0].cluster.gpus == 1
    assert planned("recipe=job gpus=2")[0].cluster.nodes == 1


@pytest.mark.parametrize("file", ["a/memory.max", "memory/a/b/memory.limit_in_bytes"])
def test_a_cgroup_limit_counts_only_below_physical_memory(tmp_path, monkeypatch, file):
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**21, "SC_PAGE_SIZE": 4096}.get)
    (tmp_path / "own").write_text("4:memory:/a/b\n0::/a/b\n")
    (tmp_path / file).parent.mkdir(parents=True)
    for limit, gib in [("max", 8), (2**62, 8), (2**31, 2)]:
        (tmp_path / file).write_text(f"{limit}\n")
        assert machine.memory_gib() == gib


def test_a_cpu_plan_claims_nothing_of_gpus(configure):
    code, out, _ = configure("model=llama_tiny gpu=cpu gpus=2")
    assert code == 0 and "2 x cpu" in out
    assert [x for x in ("Transformer Engine", "calibrate", "measured", "card") if x in out] == []


@pytest.mark.parametrize(("precision", "code"), [("bf16", 0), ("fp16", 0), ("fp8", 2)])
def test_precisions_of_a_cpu(configure, precision, code):
    assert configure(f"model=llama_tiny gpu=cpu precision={precision}").code == code


def test_a_cpu_splits_windowed_sequences_in_fp32():
    changes = {"model": {"sliding_window": 16}, **CORE}
    assert modify_cfg(job("llama_tiny", 4, "cpu", **changes), cp=4).training.precision == "fp32"
    assert "sliding window" in why_illegal(job("llama_tiny", 4, **changes), cp=4)[0]


def test_megatron_lms_flags_suit_a_cpu(planned):
    _, document = planned("model=mixtral_tiny gpu=cpu gpus=2 recompute=selective")
    flags = " ".join(document["candidates"][0]["megatron_args"])
    assert "--distributed-backend gloo --transformer-impl local" in flags
    assert "--overlap-grad-reduce" in flags  # for the gradient buckets of a GPU
    assert [x for x in ("comm-overlap", "grouped-gemm", "permute", "moe_act") if x in flags] == []


@pytest.mark.parametrize(
    "setting", ["steps=3", "resume=job", "load_optimizer=false", "load_scheduler=false"]
)
def test_the_trainers_options_go_only_with_train(configure, setting):
    assert list(map(str, parse_arguments([setting, "train"]).settings)) == [setting]
    for line in ("model=gpt3_tiny", "-m model=gpt3_tiny", "export recipe=x"):
        code, _, err = configure(line, setting)
        assert code == 2 and "configure train" in err


@pytest.mark.slow
def test_finetuning_defaults(planned):
    recipe, document = planned("model=llama3_8b mode=finetune seq=2048 top=1")
    training = recipe.training
    assert (training.lr, training.gbs, training.steps) == (3e-5, 64, 1000)
    assert training.schedule.warmup_steps == 30
    assert any("start at random" in note for note in document["notes"])


@pytest.mark.slow
def test_finetuning_keeps_what_was_set_and_applies_once(planned):
    planned("model=llama3_8b top=1")
    training = planned("recipe=job mode=finetune init=w gbs=16 tokens=1 top=1")[0].training
    assert (training.lr, training.gbs, training.tokens) == (3e-5, 16, 10**9)
    assert planned("recipe=job mode=finetune top=1")[0].training == training


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "init"),
    [
        ("model=./gpt2 mode=finetune", "gpt2"),
        ("model=gpt2/config.json mode=finetune", "gpt2"),
        ("model=./gpt2 mode=finetune init=other", "other"),
        ("model=./gpt2 mode=finetune init=null", None),
        ("model=./gpt2", None),
    ],
)
def test_finetuning_starts_from_the_models_own_weights(planned, hub_folder, line, init):
    assert planned(f"{line} top=1")[0].training.init == init


def test_a_folder_without_weights_is_no_init(planned, hub_folder):
    Path("gpt2/model.safetensors").unlink()
    assert planned("model=./gpt2 mode=finetune top=1")[0].training.init is None


@pytest.mark.slow
def test_learned_positions_of_initial_weights_do_not_grow(configure, planned):
    code, _, err = configure("model=gpt3_tiny init=w seq=128")
    assert code == 2 and "seq=64 or less" in err
    assert planned("model=llama_tiny init=w seq=128")[0].model.max_positions == 128
