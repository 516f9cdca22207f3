"""launch.sh under real bash, on checkouts of each release of Megatron."""

import shlex
import subprocess
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.recipes.schema import MEGATRON_RELEASES
from tests.launchers.test_launch_script import after, launch  # noqa: F401

JOB = "engine=megatron-lm gpus=8 top=1 out=job"


def checkout(version, name="Megatron-LM"):
    """Make a folder that states its version as Megatron's package_info.py does."""
    core = Path(name, "megatron/core").absolute()
    core.mkdir(parents=True, exist_ok=True)
    major, minor, patch = version.split(".")
    (core / "__init__.py").touch()
    (core / "package_info.py").write_text(f"\nMAJOR = {major}\nMINOR = {minor}\nPATCH = {patch}\n")
    return str(core.parent.parent)


@pytest.fixture
def start(launch):  # noqa: F811
    return lambda version, **env: launch(MEGATRON_PATH=checkout(version), **env)


@pytest.mark.slow
def test_a_default_job_gets_the_spelling_of_each_release(configure, start):
    words = "model=mixtral_tiny gpu=v100 zero=3 data=web tokenizer=org/name"
    assert configure(f"{words} {JOB}").code == 0
    flags = "--tokenizer-hf-use-fast", "--megatron-fsdp-main-grads-dtype", "--no-moe-grouped-gemm"
    seen = {x: [flag in start(x)["argv"] for flag in flags] for x in (*MEGATRON_RELEASES, "1.0.0")}
    assert seen == {
        "0.16.1": [True, False, False],
        **{x: [False, True, False] for x in MEGATRON_RELEASES[1:-1]},
        **{x: [False, True, True] for x in ("0.21.0", "1.0.0")},
    }


@pytest.mark.slow
def test_the_null_tokenizer_has_the_models_vocabulary_on_each_release(configure, start):
    assert configure(f"model=llama_tiny {JOB}").code == 0
    sizes = [after(start(x)["argv"], "--vocab-size") for x in ("0.17.1", "0.18.0")]
    assert sizes == ["1023", "1024"]


@pytest.mark.slow
def test_a_script_that_moved_is_found_and_finds_megatron(configure, start):
    assert configure(f"model=t5_tiny {JOB}").code == 0
    root = checkout("0.17.1")
    assert after(start("0.17.1")["argv"], "--") == f"{root}/pretrain_t5.py"
    seen = start("0.18.2")
    assert after(seen["argv"], "--") == f"{root}/examples/t5/pretrain_t5.py"
    assert root in seen["env"]["PYTHONPATH"].split(":")


@pytest.mark.slow
@pytest.mark.parametrize("release", MEGATRON_RELEASES)
def test_exactly_the_older_checkouts_are_refused(configure, start, release):
    assert configure(f"model=llama_tiny megatron={release} {JOB}").code == 0
    versions = ["0.2.0", "0.9.0", "0.15.3", *MEGATRON_RELEASES, "0.22.0", "0.30.0"]
    started = [x for x in versions if start(x)["code"] == 0]
    assert started == versions[versions.index(release) :]
    assert f"checkout core_v{release}\n" in start("0.15.3")["err"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        [f"model=llama_tiny megatron=0.21 {JOB}"],
        [
            "model=llama_tiny megatron=0.21 gpus=8 top=1 out=job",
            "export recipe=job out=job engine=megatron-lm",
        ],
    ],
    ids=["planned", "exported"],
)
def test_the_command_of_a_refusal_makes_the_job_start(configure, start, commands):
    assert all(configure(command).code == 0 for command in commands)
    refused = start("0.18.2")
    assert refused["code"] == 1 and "argv" not in refused
    assert refused["err"].startswith("Megatron 0.18.2 cannot run this job.")
    program, *words = shlex.split(refused["err"].splitlines()[-1])
    assert program == "configure" and configure("", *words).code == 0
    assert "--num-layers" in start("0.18.2")["argv"]
    assert configure("check job").code == 0


def test_a_printed_path_can_be_pasted(configure, launch):  # noqa: F811
    assert configure(f"model=llama_tiny megatron=0.21 {JOB}").code == 0
    root = checkout("0.18.2", "my (old) fork")
    command = next(x for x in launch(MEGATRON_PATH=root)["err"].splitlines() if "fetch" in x)
    assert shlex.split(command)[:4] == ["git", "-C", root, "fetch"]


def test_a_variable_that_is_no_version_is_refused(configure, start):
    assert configure(f"model=llama_tiny {JOB}").code == 0
    refused = start("0.18.2", MEGATRON_RELEASE="v0.18")
    assert refused["code"] == 1 and "as a number" in refused["err"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["job", "job/recipe.yaml", "job/launch.sh"])
@pytest.mark.parametrize(
    "words",
    [
        "model=llama_tiny megatron=0.19",
        "model=llama_tiny extra_args=--tokenizer-hf-use-fast",
        "model=t5_tiny data=web tokenizer=spiece.model",
    ],
)
def test_check_passes_exactly_the_releases_on_which_the_job_starts(configure, start, words, path):
    assert configure(f"{words} {JOB}").code == 0
    checked = {x: configure(f"check {path} megatron={x}").code for x in MEGATRON_RELEASES}
    assert checked == {x: start(x)["code"] for x in MEGATRON_RELEASES}
    assert set(checked.values()) == {0, 1}


@pytest.mark.slow
def test_a_variable_overrides_the_checkouts_version(configure, start):
    assert configure(f"model=llama_tiny {JOB}").code == 0
    assert after(start("0.15.0", MEGATRON_RELEASE="0.18.2")["argv"], "--vocab-size") == "1024"


@pytest.mark.slow
def test_a_script_of_the_users_goes_by_the_megatron_that_it_imports(configure, launch):  # noqa: F811
    script = Path(checkout("0.19.2", "fork"), "train.py")
    assert configure(f"model=llama_tiny entrypoint={script} {JOB}").code == 0
    assert after(launch()["argv"], "--vocab-size") == "1024"
    checkout("0.17.1", "fork")
    assert after(launch()["argv"], "--vocab-size") == "1023"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "last_that_starts", "first_refused", "reason"),
    [
        ("model=llama_tiny extra_args=--tokenizer-hf-use-fast", "0.17.1", "0.18.2", "no longer"),
        ("model=t5_tiny data=web tokenizer=spiece.model", "0.16.1", "0.17.1", "masking tokens"),
    ],
)
def test_a_newer_checkout_that_cannot_run_the_job_is_told_so(
    configure, start, words, last_that_starts, first_refused, reason
):
    assert configure(f"{words} {JOB}").code == 0
    assert start(last_that_starts)["code"] == 0
    refused = start(first_refused)
    assert refused["code"] == 1 and reason in refused["err"]
    assert refused["err"].endswith("checkout core_v0.16.1\n")
    assert subprocess.run(["shellcheck", "job/launch.sh"]).returncode == 0


@pytest.mark.slow
def test_auto_takes_the_oldest_release_that_has_the_users_flags(configure, start):
    assert configure(f"model=llama_tiny extra_args=--tokenizer-hf-no-use-fast {JOB}").code == 0
    assert read_recipe(Path("job")).launch.megatron == "0.17.1"
    assert [start(x)["code"] for x in ("0.16.1", "0.17.1")] == [1, 0]


@pytest.mark.slow
def test_an_upgrade_never_changes_the_rope_of_a_job(configure, start):
    default = configure(f"model=llama32_1b {JOB}")
    assert "RoPE scaling by 8" in default.out and "With megatron=0.20" in default.out
    assert after(start("0.21.0")["argv"], "--rope-scaling-factor") == "8.0"
    pinned = configure(f"model=llama32_1b megatron=0.20 {JOB}")
    assert pinned.code == 0 and "RoPE" not in pinned.out
    assert after(start("0.21.0")["argv"], "--rope-scaling-factor") == "32.0"


@pytest.mark.slow
def test_a_commit_that_ignores_the_rope_factor_is_refused_only_where_that_matters(configure, start):
    assert configure(f"model=llama32_1b megatron=0.20 {JOB}").code == 0
    assert "written for 0.20.1 and later" in start("0.20.0")["err"]
    assert start("0.20.1")["code"] == start("0.20.0", MEGATRON_RELEASE="0.20")["code"] == 0
    assert configure(f"model=llama31_8b megatron=0.20 {JOB}").code == 0
    assert start("0.20.0")["code"] == 0
