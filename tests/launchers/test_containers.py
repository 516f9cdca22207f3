"""A job in a container has what it names, and is told what its image must hold."""

import json
import os
import re
from pathlib import Path

import pytest

from configurator.errors import InputError
from configurator.files.checkpoint_folders import find_checkpoint
from configurator.train import machine, supervisor
from tests.cli.test_targets import SITES
from tests.launchers.test_slurm import what_srun_gets
from tests.support.loopback_pyxis import with_pyxis
from tests.support.processes import metrics
from tests.train.test_data import VOCABULARY, write_tokenizer

pytestmark = pytest.mark.xdist_group("slurm")

ONE_LAYOUT = "tp=1 pp=1 cp=1 mbs=1 recompute=none top=1"
MEGATRON = f"model=gpt3_126m gpus=1 {ONE_LAYOUT} engine=megatron-lm"
# In place of pretrain_gpt.py: it reads its data, saves, and says whose it is.
SCRIPT = """\
import pathlib, sys
words = sys.argv[sys.argv.index("--data-path") + 1 :]
for prefix in words[1:4:2]:
    print("read", *(pathlib.Path(prefix + end).read_text() for end in (".bin", ".idx")))
for flag in ("--save", "--data-cache-path"):
    folder = pathlib.Path(sys.argv[sys.argv.index(flag) + 1])
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "written").touch()
print("script of", {owner!r})
"""


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.fixture
def run_job(configure, slurm, tmp_path, monkeypatch):
    """Plans and submits from work/, beside which the test lays out the host's folders."""
    pyxis, image = with_pyxis(tmp_path), tmp_path / "image"
    write(image / "environment.json", json.dumps({"HOME": "/root", "MEGATRON_PATH": ""}))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(settings, *words, env=()):
        result = configure(f"{settings} launcher=slurm image={image} out={tmp_path}/job", *words)
        assert result.code == 0, result.err
        submit = ["sbatch", "--parsable", tmp_path / "job/job.sbatch"]
        state, log = slurm.outcome(slurm.run(*pyxis, "env", *env, *submit).stdout.strip())
        assert state == "COMPLETED", log
        return log

    return run


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_our_trainer_finds_its_inputs_and_its_checkpoints_outlive_the_container(
    run_job, tmp_path, nodes
):
    home = tmp_path / "home"
    write(home / "web.jsonl", (json.dumps({"text": " ".join(VOCABULARY)}) + "\n") * 200)
    (snapshot := tmp_path / "hub/snapshots/main").mkdir(parents=True)
    write_tokenizer(tmp_path / "hub/blobs", eos_token="<pad>")
    for file in (tmp_path / "hub/blobs").iterdir():  # as Hugging Face's cache has them
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    job = f"model=llama_tiny gpu=cpu gpus=2 gpus_per_node={2 // nodes} seq=16 gbs=2 tokens=0.096k"
    paths = f"data=~/web.jsonl tokenizer={snapshot} data_cache=../cache checkpoints=~/runs/new"
    run_job(f"{job} {ONE_LAYOUT} {paths}", env=[f"HOME={home}"])
    assert len(metrics(tmp_path / "job")) == 3
    assert find_checkpoint(home / "runs/new").progress.step == 3
    assert list((tmp_path / "cache").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("given_by", ["megatron_path", "variable", "entrypoint", "image"])
def test_megatron_lm_finds_its_script_and_its_blend(run_job, tmp_path, given_by):
    checkout = tmp_path / "software/Megatron-LM"
    checkout.mkdir(parents=True)
    write(tmp_path / "image/software/Megatron-LM/pretrain_gpt.py", SCRIPT.format(owner="image"))
    if given_by != "image":
        write(checkout / "pretrain_gpt.py", SCRIPT.format(owner="host"))
    for name in ("software/web.bin", "far/web.idx", "real/code.bin", "real/code.idx"):
        write(tmp_path / name, name)
    (tmp_path / "software/web.idx").symlink_to(tmp_path / "far/web.idx")
    (tmp_path / "scratch").mkdir()
    Path("corpus").symlink_to(tmp_path / "real")
    setting = {"variable": "", "entrypoint": f"entrypoint={checkout}/pretrain_gpt.py"}
    log = run_job(
        f"{MEGATRON} {setting.get(given_by, f'megatron_path={checkout}')}",
        f"data=[1,{tmp_path}/software/web.bin,2,corpus/code]",
        f"checkpoints={tmp_path}/runs/a,b:c $(d)",
        f"data_cache={tmp_path}/inside/cache",
        f"mounts={tmp_path}/scratch:{tmp_path}/inside",
        env=[f"MEGATRON_PATH={checkout}"] if given_by == "variable" else [],
    )
    assert "read software/web.bin far/web.idx\nread real/code.bin real/code.idx" in log
    assert f"script of {'image' if given_by == 'image' else 'host'}" in log
    assert (tmp_path / "runs/a,b:c $(d)/written").exists()
    assert (tmp_path / "scratch/cache/written").exists() and not (tmp_path / "inside").exists()


@pytest.mark.slow
def test_weights_and_linked_checkpoints_are_mounted_but_none_of_the_images_folders(configure):
    for folder in ("weights", "scratch", "job"):
        Path(folder).mkdir()
    Path("job/checkpoints").symlink_to("../scratch")
    configure("model=llama_tiny top=1 out=weights")
    job = f"model=llama_tiny {ONE_LAYOUT} launcher=slurm image=a out=job"
    assert configure(f"{job} init=weights data=/etc/passwd tokenizer=/opt").code == 0
    [mounts] = [x.partition("=")[2] for x in what_srun_gets() if "container-mounts" in x]
    places = {os.path.relpath(x.partition(":")[0]) for x in mounts.split(",")}
    ours = {".", "job", "job/checkpoints", "scratch", "weights"}
    assert places == ours | {os.path.relpath("/etc/passwd")}


TASK = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "RANK": "0"}


@pytest.mark.parametrize(
    ("gpus", "env", "is_rank"),
    [
        (8, {"WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1"}, False),
        (1, {"WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "1"}, False),
        (1, {"WORLD_SIZE": "1", supervisor.ERROR_FOLDER: "errors"}, True),
        (1, {"WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}, True),
        (8, {"WORLD_SIZE": "8", "SLURM_STEP_NUM_TASKS": "2", "TORCHELASTIC_RUN_ID": "none"}, True),
        (8, {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NODELIST": "a"}, True),  # without the hook
    ],
)
def test_a_task_under_pyxis_knows_whether_it_is_a_rank(monkeypatch, gpus, env, is_rank):
    monkeypatch.setattr(os, "environ", TASK | env)
    assert machine.started_as_rank(gpus) == is_rank


def test_too_few_ranks_of_torchrun_are_still_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", TASK | {"WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"})
    with pytest.raises(InputError, match="for gpus=8"):
        machine.started_as_rank(8)


def plan_text(configure, launcher, settings):
    job = f"model=llama_tiny cluster=p4d gpus=8 {ONE_LAYOUT} launcher={launcher}"
    site = [x for x in SITES[launcher].split() if f"{x.partition('=')[0]}=" not in settings]
    result = configure(f"{job} {settings}", *site)
    assert result.code == 0, result.err
    return result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "settings", "named", "not_named"),
    [
        ("slurm", "", ["llm-configurator with its train", "Transformer Engine", "pkill"], "Apex"),
        ("kubeflow", "", ["llm-configurator with its train", "Transformer Engine"], "pkill"),
        ("sagemaker", "", ["sagemaker-training", "Transformer Engine"], "llm-configurator"),
        ("slurm", "megatron_path=/home/m", ["torch, Transformer Engine and"], "/home/m"),
        ("slurm", "megatron_path=/opt/m", ["checkout at /opt/m"], "Apex"),
        ("kubeflow", "engine=bridge megatron_path=/m", ["checkout at /m"], "Apex"),
        ("kubeflow", "engine=bridge megatron_path=/work/m", ["Transformer Engine"], "/work/m"),
        ("sagemaker", "engine=deepspeed entrypoint=/a.py", ["deepspeed,", "/a.py"], "Engine"),
        ("slurm", "engine=lightning zero=0", ["jsonargparse", "transformers"], "deepspeed"),
    ],
)
def test_the_plan_says_what_the_image_must_hold(configure, launcher, settings, named, not_named):
    [line] = re.findall("the image must hold (.*)", plan_text(configure, launcher, settings))
    assert all(words in line for words in named) and not_named not in line


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "settings", "warning", "remedy"),
    [
        ("slurm", "engine=bridge data=/d/web mounts=/d:/d:ro", "its indexes", "data_cache=/c"),
        ("kubeflow", "engine=bridge data=/d/web mounts=d:/d:ro", "its indexes", "data_cache=/c"),
        ("slurm", "env.HF_HOME=/hf", ": env.HF_HOME=/hf", "mounts=/hf"),
        ("kubeflow", "extra_args=--load=/old", ": extra_args=/old", "mounts=old:/old"),
        ("kubeflow", "tokenizer=./mine", ": tokenizer=./mine", None),
        ("sagemaker", "extra_args=--load=/old", ": extra_args=/old", None),
        ("slurm", "checkpoints=/d/run mounts=/d:/d:ro", "/d/run lies on /d, which is", None),
    ],
)
def test_a_path_that_will_not_serve_is_named(configure, launcher, settings, warning, remedy):
    assert warning in plan_text(configure, launcher, settings)
    if remedy:
        assert warning not in plan_text(configure, launcher, f"{settings} {remedy}")
