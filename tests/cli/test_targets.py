"""Any engine with any launcher, when planning and when exporting."""

import shutil
import subprocess
from pathlib import Path

import pytest

from configurator.cli.main import main
from configurator.files.recipe_file import read_recipe
from configurator.recipes.schema import ENGINES, LAUNCHERS
from configurator.secrets import secret_refusals

JOB = "model=llama32_1b cluster=ml.p4d.24xlarge gpus=16 tp=1 pp=1 cp=1 zero=1 recompute=full top=1"
SITES = {
    "torchrun": "",
    "slurm": "account=a image=ours.sqsh mounts=/data",
    "sagemaker": "role=arn:aws:iam::123456789012:role/Train image=example.org/train:1 bucket=ours",
    "kubeflow": "image=example.org/train:1 mounts=shared:/work",
}


def without_comments(folder):
    files = (x for x in Path(folder).iterdir() if x.suffix in (".sh", ".sbatch", ".py", ".json"))
    return {
        x.name: [line for line in x.read_text().splitlines() if not line.startswith("# ")]
        for x in files
        if x.name not in (".generated.json", "request.json")
    }


@pytest.fixture(scope="module")
def plain_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    assert main([*JOB.split(), "mbs=1", "recompute_layers=all", f"out={folder}"]) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("engine", ENGINES)
def test_exporting_later_gives_what_planning_gives(configure, plain_job, engine, launcher):
    target = f"engine={engine} launcher={launcher} {SITES[launcher]}"
    for command in (
        f"{JOB} mbs=1 recompute_layers=all {target} out=planned",
        f"export recipe={plain_job}/recipe.yaml {target} out=exported",
        "check planned/recipe.yaml",
    ):
        result = configure(command)
        assert result.code == 0, result.err
    assert read_recipe(Path("planned")).launch.launcher == launcher
    assert without_comments("planned") == without_comments("exported")
    if scripts := shutil.which("shellcheck") and [*Path().glob("planned/*.s[hb]*")]:
        subprocess.run(["shellcheck", *scripts], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "code", "named"),
    [
        ("engine=deepspeed tp=2", 1, ["tp=2 needs a Megatron engine"]),
        ("engine=lightning gpu=cpu precision=fp16", 2, ["fp16"]),
        ("offload=parameters", 1, ["engine=deepspeed"]),
        ("launcher=sagemaker cluster=p5", 2, ["role=", "image=", "bucket="]),
        (f"launcher=sagemaker cluster=p5 {SITES['sagemaker']} job_name={'n' * 70}", 2, ["63"]),
        ("launcher=slurm env.HF_TOKEN=x", 2, ["secret"]),
    ],
)
def test_refusals_name_their_cause_and_write_nothing(configure, settings, code, named):
    result = configure(f"model=gpt3_tiny {settings}")
    assert result.code == code and all(word in result.err for word in named), result.err
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "loss"), [("megatron-core", "native"), ("deepspeed", "plain")])
def test_an_export_drops_only_the_speed_ups_that_its_engine_lacks(configure, engine, loss):
    configure("model=gpt3_tiny cuda_graphs=true loss=native tp=1 pp=1 cp=1 zero=1 out=job")
    result = configure(f"export recipe=job engine={engine} out=other")
    assert result.code == 0 and "lacks cuda_graphs=true" in result.out
    layout = read_recipe(Path("other")).layout
    assert (layout.cuda_graphs, layout.loss) == (False, loss)
    assert configure("check other").code == 0


def test_settings_that_the_launcher_does_not_read_are_named(configure):
    assert "launcher=torchrun does not use account." in configure("model=gpt3_tiny account=a").out


def test_a_recipe_holds_only_the_rare_settings_that_are_set(configure):
    configure("model=gpt3_tiny launcher=slurm partition=p out=job")
    text = Path("job/recipe.yaml").read_text()
    assert "  partition: p\n" in text and " bucket:" not in text and "offload" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "extra_args=--hf_token hunter2",
        "extra_args=--verbose --token hunter2",
        "extra_args=--wandb-api-key=hunter2",
        "extra_args=logger.password=hunter2",
        f"extra_args=--login hf_hunter2{'x' * 27}",
        *(f"extra_args=--login {start}hunter2{'x' * 27}" for start in ("gho_", "sk-", "xoxb-")),
        "extra_args=--data https://example.org/set?sv=1&sig=hunter2",
        "extra_args=--data https://example.org/set?private_key=hunter2",
        "extra_args=--data https://example.org/set?v=1&key=hunter2",
        "sbatch_args=--export=ALL,HF_TOKEN=hunter2",
        "env.HTTPS_PROXY=http://me:hunter2@proxy:80",
        "env.WANDB_KEY=hunter2",
        "image=docker://me:hunter2@example.org#train:1",
    ],
)
def test_a_secret_is_refused_and_not_repeated(configure, setting):
    result = configure("model=llama_tiny gpus=2 engine=deepspeed launcher=slurm", setting)
    assert result.code == 2 and result.err.startswith(f"{setting.partition('=')[0]} seems to hold")
    assert "hunter2" not in result.out + result.err and not list(Path().iterdir())


def test_words_that_only_sound_like_secrets_pass():
    for words in (
        "--eos-token </s> --pad_token=x --json-key text --moe-token-drop-policy probs",
        "--use_auth_token True --use-auth-token --api-key-file /run/key --calculate-per-token-loss",
        "--export=ALL,HF_TOKEN,A=1 logger.api_key=${oc.env:KEY} --hf-token '$HF_TOKEN'",
        "docker://me@example.org:5000/train@sha256:0a http://proxy:80 --note token budget",
    ):
        assert not secret_refusals({"extra_args": words.split()})


@pytest.mark.slow
def test_a_recipe_that_leaves_sagemaker_is_told_that_nothing_fetches_from_s3(configure):
    paths = "data=s3://ours/web checkpoints=s3://ours/run"
    planned = configure(f"{JOB} {paths} launcher=sagemaker {SITES['sagemaker']} out=job")
    assert planned.code == 0 and "as a path" not in planned.out
    for launcher in ("torchrun", "slurm"):
        result = configure(f"export recipe=job launcher={launcher} out={launcher}")
        assert all(f"{path} is passed on as a path" in result.out for path in paths.split())


def test_settings_that_would_leave_ranks_waiting_for_each_other_are_named(configure):
    result = configure(f"{JOB} launcher=slurm env.NODE_RANK=0")
    assert result.code == 2 and "env.NODE_RANK" in result.err
    result = configure(f"{JOB} launcher=slurm", "sbatch_args=--nodes=4 --nodelist=a --no-kill")
    assert result.out.count("sbatch_args sets") == 1 and "sets --nodes," in result.out
