"""launch.sh under real bash. UPDATE_GOLDEN=1 rewrites tests/golden."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator import modify_cfg
from configurator.engines import engine_for
from configurator.files.reading import escape_interpolations
from configurator.launchers.shell import one_flag_a_line, quoted
from tests.support.real_megatron.jobs import arguments_of, job

GOLDEN = Path(__file__).parents[1] / "golden"
RECORDER = """import json, os, sys
json.dump({"argv": sys.argv[1:], "env": dict(os.environ)}, sys.stdout)
"""
TEXTS = [
    "two words",
    "it's",
    'say "so"',
    "$HOME `id` $(id)",
    "a${b}c",
    "a=b,c",
    "~user",
    "[x] {y} (z) *?",
    "données 数据",
    "line\nbreak",
    "back\\slash\\",
    "#!;&|<>",
    "mlx5_0:1,mlx5_3:1",
]


def after(words, flag):
    return words[words.index(flag) + 1]


@pytest.fixture
def configure(configure):
    """The scripts here are Megatron-LM's; test_core_engine.py has the other engine's."""
    return lambda line, *words: configure(line, "engine=megatron-lm", *words)


@pytest.fixture
def launch(tmp_path):
    """Runs job/launch.sh from another folder, with a torchrun that prints what it was given."""
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "recorder.py").write_text(RECORDER)
    for name, script in {"torchrun": quoted(str(tools / "recorder.py")), "python3": ""}.items():
        (tools / name).write_text(f'#!/bin/sh\nexec {quoted(sys.executable)} {script} "$@"\n')
        (tools / name).chmod(0o755)

    def run(*words, folder="job", **env):
        env = {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYTHONUTF8": "1", **env}
        command = [tmp_path / folder / "launch.sh", *words]
        done = subprocess.run(command, env=env, cwd=tools, capture_output=True, text=True)
        seen = json.loads(done.stdout) if done.returncode == 0 else {}
        return {**seen, "code": done.returncode, "err": done.stderr}

    return run


@pytest.mark.slow
def test_one_node_gets_the_planned_flags(configure, launch, tmp_path):
    plan = configure("model=gpt3_126m gpus=4 tp=2 format=json", f"out={tmp_path / 'job'}").json
    seen = launch("--exit-interval", "5", MEGATRON_PATH="my checkout")
    assert seen["argv"] == [
        *["--nnodes", "1", "--nproc-per-node", "4"],
        *["--master-addr", "127.0.0.1", "--master-port", "29500"],
        *["--", "my checkout/pretrain_gpt.py"],
        *plan["candidates"][0]["megatron_args"],
        *["--exit-interval", "5"],
    ]
    assert seen["env"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    assert "git clone" in seen["err"]


@pytest.mark.slow
@pytest.mark.parametrize(("gpus", "each"), [(16, [8, 8]), (20, [8, 8, 4]), (9, [8, 1])])
def test_many_nodes_start_one_process_a_gpu(configure, launch, gpus, each):
    assert configure(f"model=gpt3_126m gpus={gpus} out=job").code == 0
    for rank, processes in enumerate(each):
        words = launch(MASTER_ADDR="first", MASTER_PORT="1234", NODE_RANK=str(rank))["argv"]
        flags = ["--nnodes", "--nproc-per-node", "--node-rank", "--master-addr", "--master-port"]
        expected = [len(each), processes, rank, "first", 1234]
        assert [after(words, flag) for flag in flags] == list(map(str, expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "missing"), [("MASTER_ADDR", "NODE_RANK"), ("NODE_RANK", "MASTER_ADDR")]
)
def test_many_nodes_need_their_place(configure, launch, given, missing):
    configure("model=gpt3_126m gpus=16 out=job")
    seen = launch(**{given: "0"})
    assert seen["code"] != 0
    assert missing in seen["err"]


def plan_with(configure, text):
    keys = ("data", "tokenizer", "checkpoints", "megatron_path")
    extra = f"extra_args=--wandb-project {shlex.quote(text)}"
    words = [f"{key}={escape_interpolations(text)}" for key in keys]
    result = configure("model=gpt3_tiny gpus=2 out=job", *words, f"env.NOTE={text}", extra)
    assert result.code == 0, result.err


@pytest.mark.slow
@pytest.mark.parametrize("text", TEXTS)
def test_text_arrives_whole(configure, launch, text):
    plan_with(configure, f"my/{text}")
    seen = launch()
    for flag in ("--data-path", "--tokenizer-model", "--save", "--load", "--wandb-project"):
        assert after(seen["argv"], flag) == f"my/{text}"
    assert after(seen["argv"], "--") == f"my/{text}/pretrain_gpt.py"
    assert seen["env"]["NOTE"] == f"my/{text}"


@pytest.mark.slow
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1))
def test_any_word_survives_bash(words):
    script = "printf '%s\\0' " + " ".join(map(quoted, words))
    printed = subprocess.run(["bash"], input=script.encode(), capture_output=True, check=True)
    assert printed.stdout.decode().split("\0")[:-1] == words


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arguments", "rendezvous", "gpus", "n"])
def test_the_scripts_own_variables_do_not_swallow_a_users(configure, launch, name):
    configure(f"model=gpt3_126m gpus=12 out=job env.{name}=mine")
    assert launch(MASTER_ADDR="first", NODE_RANK="1")["env"][name] == "mine"


def test_the_job_folder_cannot_be_set(configure):
    result = configure("model=gpt3_tiny env.JOB_DIR=mine")
    assert result.code == 2
    assert "env.JOB_DIR" in result.err


@pytest.mark.slow
def test_a_checkout_given_in_the_environment_is_found(configure, launch, tmp_path):
    (tmp_path / "pretrain_gpt.py").touch()
    configure("model=gpt3_tiny out=job", f"env.MEGATRON_PATH={tmp_path}")
    seen = launch()
    assert (after(seen["argv"], "--"), seen["err"]) == (f"{tmp_path}/pretrain_gpt.py", "")


@pytest.mark.slow
def test_a_job_folder_can_be_moved(configure, launch, tmp_path):
    configure("model=bert_tiny gpus=1 out=job")
    moved = (tmp_path / "job").rename(tmp_path / "it's $new")
    words = launch(folder=moved.name)["argv"]
    assert after(words, "--") == "Megatron-LM/pretrain_bert.py"
    assert after(words, "--data-path") == f"{moved}/synthetic/corpus"
    assert (moved / "synthetic/corpus.idx").is_file()


@pytest.mark.slow
def test_a_blend_keeps_its_weights(configure, launch):
    configure("model=gpt3_tiny out=job data=[0.7,a.bin,0.3,b]")
    words = launch()["argv"]
    assert words[words.index("--data-path") :][1:5] == ["0.7", "a", "0.3", "b"]
    assert "--mock-data" not in words


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck(configure, tmp_path):
    configure("model=t5_220m gpus=20 out=many")
    configure("model=gpt3_126m gpus=8 pp=4 vpp=2 model.layers=14 out=one")
    plan_with(configure, "my/" + " ".join(text for text in TEXTS if text.isprintable()))
    scripts = [tmp_path / folder / "launch.sh" for folder in ("many", "one", "job")]
    done = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("gpus", [8, 20])
def test_real_torchrun_reads_its_flags_and_leaves_megatrons(configure, launch, gpus):
    from torch.distributed.run import get_args_parser

    configure(f"model=gpt3_126m gpus={gpus} out=job extra_args=--log")  # abbreviates --log-dir
    words = launch(MASTER_ADDR="127.0.0.1", NODE_RANK="0")["argv"]
    args = get_args_parser().parse_args(words)
    assert (args.nnodes, args.nproc_per_node) == (str(-(-gpus // 8)), "8")
    assert [args.training_script, *args.training_script_args] == words[words.index("--") + 1 :]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("bert_110m", "norms before each block"),
        ("t5_3b", "quick GeGLU for GeGLU"),
        ("gemma_2b", "not scaled by sqrt(hidden)"),
        ("llama32_1b", "RoPE scaling by 8"),
        ("google_t5_base", "GELU for relu"),
    ],
)
def test_a_substitution_is_printed_and_recorded(configure, tmp_path, model, change):
    assert change in " ".join(configure(f"model={model} out=job").out.split())
    for name in ("recipe.yaml", "launch.sh"):
        assert change in (tmp_path / "job" / name).read_text()


@pytest.mark.parametrize(
    "preset", ["gpt3_7b", "llama3_8b", "llama31_8b", "mixtral_8x7b", "qwen3_8b"]
)
def test_exact_models(preset):
    recipe = job(preset)
    support = engine_for(recipe).support(recipe)
    assert (support.substitutions, support.obstacles) == ((), ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "reason"),
    [("model=gemma2_2b", "soft-capping"), ("model=t5_220m model.kv_heads=4", "cross attention")],
)
def test_a_plan_only_model_gets_a_recipe_and_no_script(configure, tmp_path, line, reason):
    document = configure(f"{line} out=job format=json").json
    assert any(reason in note for note in document["notes"])
    assert document["candidates"][0]["megatron_args"] is None
    assert not (tmp_path / "job/launch.sh").exists()
    refused = configure("export recipe=job/recipe.yaml out=other")
    assert refused.code == 1
    assert reason in refused.err


@pytest.mark.parametrize(
    ("gpu", "layout", "connections"),
    [
        ("h100", {"tp": 2}, "1"),
        ("a100-80gb", {"cp": 2}, "1"),
        ("h100", {"pp": 2}, None),
        ("b200", {"tp": 2}, None),
        ("h100", {"tp": 2, "zero": 3}, "8"),
    ],
)
def test_one_connection_only_where_megatron_needs_it(gpu, layout, connections):
    recipe = modify_cfg(job("gpt3_7b", gpu=gpu), **layout)
    assert engine_for(recipe).command(recipe).env.get("CUDA_DEVICE_MAX_CONNECTIONS") == connections


def test_etp_is_always_written_out():
    words = arguments_of(modify_cfg(job("mixtral_8x7b"), tp=4, ep=4))
    assert after(words, "--expert-tensor-parallel-size") == "1"
    assert "--sequence-parallel" in words


def test_two_interleaved_stages_keep_their_sends_overlapped():
    words = arguments_of(modify_cfg(job("gpt3_7b"), pp=2, vpp=2, chunk_layers=[[8, 8], [8, 8]]))
    assert after(words, "--num-virtual-stages-per-pipeline-rank") == "2"
    assert "--no-overlap-p2p-communication" not in words


PINNED = {
    "gpt3_7b": (job("gpt3_7b", 64), {"tp": 2, "mbs": 4, "recompute": "selective"}),
    "llama3_70b": (
        job("llama3_70b", 256, precision="fp8"),
        {"tp": 4, "cp": 2, "pp": 2, "vpp": 2, "chunk_layers": [[19, 21], [21, 19]]},
    ),
    "mixtral_8x7b": (job("mixtral_8x7b", 64), {"tp": 2, "ep": 8, "recompute_layers": 4}),
    "mistral_7b": (job("mistral_7b", 16, "b200"), {"cp": 2, "zero": 3}),
    "bert_110m": (job("bert_110m", 8, "v100-32gb"), {"mbs": 32, "zero": 0}),
    "t5_3b": (job("t5_3b", 32), {"tp": 2, "mbs": 16}),
}


@pytest.mark.parametrize("name", PINNED)
def test_golden_flags(name):
    base, layout = PINNED[name]
    recipe = modify_cfg(base, **layout)
    env = [f"{key}={value}" for key, value in engine_for(recipe).command(recipe).env.items()]
    text = "\n".join([*env, *one_flag_a_line(arguments_of(recipe))]) + "\n"
    path = GOLDEN / f"{name}.txt"
    if os.environ.get("UPDATE_GOLDEN"):
        path.write_text(text)
    assert text == path.read_text()
