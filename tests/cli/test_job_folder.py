"""`check` on a job's folder: the launch files must match the recipe."""

import hashlib
import json
import re
import shlex
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from tests.cli.test_targets import JOB, SITES
from tests.support.team import edit

HEADED = {
    "torchrun": "launch.sh",
    "slurm": "job.sbatch",
    "kubeflow": "trainjob.yaml",
    "sagemaker": "sourcedir.tar.gz",
}
PLAN = "model=gpt3_tiny engine=megatron-lm top=2 out=job"


@pytest.fixture(autouse=True)
def no_advice(monkeypatch):
    monkeypatch.setattr("configurator.cli.verbs.check_script.smallest_change", lambda *_: None)


def raise_the_rate():
    edit("job/recipe.yaml", "^  lr: .*", "  lr: 0.0123")


def follow_the_cure(configure, message):
    words = shlex.split(re.search("`configure (export .*?)`", message)[1])
    assert configure("", *words).code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "launcher"),
    [  # each engine, and each launcher with our trainer and with another
        *(("megatron-core", launcher) for launcher in HEADED),
        ("megatron-lm", "torchrun"),
        ("bridge", "slurm"),
        ("deepspeed", "sagemaker"),
        ("lightning", "kubeflow"),
    ],
)
def test_an_edited_recipe_fails_until_it_is_exported(configure, engine, launcher):
    assert (
        configure(f"{JOB} engine={engine} launcher={launcher} {SITES[launcher]} out=job").code == 0
    )
    names = ("job", "job/recipe.yaml", f"job/{HEADED[launcher]}")
    assert configure("check", *names).code == 0
    raise_the_rate()
    if engine == "megatron-core" and launcher in ("torchrun", "slurm"):  # it reads the recipe
        assert configure("check", names[2]).code == 0
        code, _, err = configure("check job")
        assert code == 1 and "its request" in err and "does not match recipe.yaml" not in err
        edit("job/recipe.yaml", r"^  env: \{\}", "  env: {RATE: '0.0123'}")
    for name in names:
        code, out, err = configure("check", name)
        assert (code, out) == (1, "") and "does not match recipe.yaml" in err, name
        assert "0.0123" in err
    follow_the_cure(configure, err)
    assert configure("check", *names).code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "file", "old", "new"),
    [
        ("", "launch.sh", "--seed 1234", "--seed 7"),
        ("launcher=slurm", "job.sbatch", "--nodes=1", "--nodes=7"),
        (
            "engine=deepspeed",
            "ds_config.json",
            '"gradient_clipping": 1.0',
            '"gradient_clipping": 7',
        ),
        ("engine=lightning", "trainer.yaml", "seed_everything: 1234", "seed_everything: 7"),
    ],
)
def test_an_edited_launch_file_is_named_with_its_difference(configure, keys, file, old, new):
    configure(f"model=gpt3_tiny top=1 out=job {keys or 'engine=megatron-lm'}")
    edit(f"job/{file}", old, new)
    for name in ("job", f"job/{file}"):
        (result,) = json.loads(configure("check format=json", name).out)["files"]
        (problem,) = result["problems"]
        assert result["status"] == "failed" and problem.startswith(f"job/{file} does not match")
        assert "7` where the recipe leads to" in problem and f"edits to {file}" in problem
        assert f"Changed since configure wrote the folder: {file}." in problem
    follow_the_cure(configure, problem)
    assert configure("check job").code == 0


@pytest.mark.slow
def test_a_file_that_the_job_needs_may_not_be_missing(configure):
    configure("model=gpt3_tiny engine=deepspeed top=1 out=job")
    Path("job/ds_config.json").unlink()
    assert (
        "ds_config.json does not match recipe.yaml:\n    it is missing"
        in configure("check job").err
    )
    Path("job/launch.sh").unlink()  # a recipe may be kept by itself
    assert configure("check job").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["launcher=slurm engine=megatron-lm", "engine=deepspeed"])
def test_comments_spacing_and_line_ends_are_no_difference(configure, keys):
    configure(f"model=gpt3_tiny top=1 out=job {keys} gpu=a100")
    Path("job/.generated.json").unlink()
    edit("job/launch.sh", "^set -euo pipefail", "#ours\n\n  # really\nset -euo pipefail  # it's so")
    edit("job/recipe.yaml", "^model:", "# mine\nmodel:")
    for file in Path("job").iterdir():
        if file.suffix == ".json":
            file.write_text(json.dumps(json.loads(file.read_text()), indent=7, sort_keys=True))
        if file.is_file():
            file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    result = configure("check job job/launch.sh")
    assert result.code == 0, result.err
    raise_the_rate()
    assert configure("check job").code == 1


def test_a_launch_file_without_its_header_is_still_compared(configure):
    configure(PLAN)
    edit("job/launch.sh", "^# Made by.*\n", "")
    assert configure("check job job/launch.sh").code == 0
    raise_the_rate()
    assert configure("check job/launch.sh").code == 1


def test_candidates_and_other_scripts_are_not_held_to_the_launch_files(configure):
    configure(PLAN)
    Path("job/mine.sh").write_text(Path("job/launch.sh").read_text())
    raise_the_rate()
    assert configure("check job/mine.sh", *Path("job/candidates").iterdir()).code == 0


@pytest.mark.slow
def test_the_keys_of_an_export_count_beside_a_recipe_that_stayed(configure):
    configure(PLAN)
    before = Path("job/recipe.yaml").read_text()
    for keys in (["launcher=slurm", "account=a"], ["engine=deepspeed", "env.A=it's\ta #b"]):
        assert configure("export recipe=job out=job", *keys).code == 0
        result = configure("check job job/launch.sh job/job.sbatch")
        assert result.code == 0 and Path("job/recipe.yaml").read_text() == before, result.err
    raise_the_rate()
    assert "out=job engine=deepspeed" in configure("check job").err


def test_the_keys_of_an_export_hide_no_edit_of_the_recipe_that_it_wrote(configure):
    configure(PLAN)
    configure("export recipe=job out=other env.A=1")
    edit("other/recipe.yaml", "A: '1'", "A: '2'")
    assert configure("check other").code == 1


@pytest.mark.slow
def test_an_export_from_elsewhere_leaves_no_recipe_of_another_launch(configure):
    configure(PLAN)
    configure("export recipe=job out=other env.A=1")
    assert configure("export recipe=job out=other").code == 0
    assert configure("check other").code == 0


@pytest.mark.slow
def test_a_file_left_by_another_launcher_fails_only_once_it_starts_another_job(configure):
    configure(f"{PLAN} launcher=kubeflow image=x")
    edit("job/recipe.yaml", "launcher: kubeflow", "launcher: torchrun")
    configure("export recipe=job out=job")
    assert configure("check job").code == 0
    raise_the_rate()
    assert "so delete trainjob.yaml" in configure("check job/trainjob.yaml").err
    configure("export recipe=job out=job")
    assert configure("check job").code == 0


def as_an_older_release_wrote_it(file, pattern, new):
    """Change a file and its digest alike. With `new=None`, that release had no such file."""
    manifest = json.loads(Path("job/.generated.json").read_text())
    if new is None:
        Path("job", file).unlink()
        del manifest["files"][file]
    else:
        edit(f"job/{file}", pattern, new)
        manifest["files"][file] = [hashlib.sha256(Path("job", file).read_bytes()).hexdigest()]
    Path("job/.generated.json").write_text(json.dumps(manifest))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "export", "file", "pattern", "new"),
    [
        ("engine=megatron-lm", "", "launch.sh", "--exit-signal-handler", "--manual-gc"),
        ("engine=megatron-lm", "env.A=1", "launch.sh", "--exit-signal-handler", "--manual-gc"),
        ("engine=deepspeed", "", "ds_config.json", "", None),
        ("engine=bridge launcher=slurm", "", "job.sbatch", "^#SBATCH --requeue\n", ""),
    ],
)
def test_files_of_an_older_release_pass_with_a_note_until_the_recipe_changes(
    configure, keys, export, file, pattern, new
):
    configure(f"model=gpt3_126m top=1 out=job {keys}")
    if export:
        configure(f"export recipe=job out=job {export}")
    as_an_older_release_wrote_it(file, pattern, new)
    for name in ("job/job.sbatch" if "slurm" in keys else "job/launch.sh", "job"):
        code, out, err = configure("check", name)
        assert code == 0 and out.count("from this recipe by an older") == 1, err
    raise_the_rate()
    code, _, err = configure("check job")
    assert code == 1 and "0.0123" in err and "wrote the folder: recipe.yaml." in err
    follow_the_cure(configure, out)
    code, out, _ = configure("check job")
    assert code == 0 and "release" not in out


@pytest.mark.slow
def test_a_script_of_an_older_release_is_still_judged_and_still_stands_for_its_recipe(configure):
    configure(f"{PLAN} tp=1 launcher=slurm account=ours")
    as_an_older_release_wrote_it("launch.sh", "--exit-signal-handler", "--manual-gc")
    assert configure("recipe=job/launch.sh top=1 out=again").code == 0
    assert read_recipe(Path("again")).launch == read_recipe(Path("job")).launch
    as_an_older_release_wrote_it("launch.sh", "--manual-gc", "--tp-comm-overlap")
    code, _, err = configure("check job")
    assert code == 1 and "--tp-comm-overlap needs" in err and "configure export" in err


@pytest.mark.slow
def test_an_edit_that_was_exported_and_then_undone_is_not_taken_for_another_release(configure):
    configure(PLAN)
    planned = Path("job/recipe.yaml").read_text()
    raise_the_rate()
    configure("export recipe=job out=job")
    Path("job/recipe.yaml").write_text(planned)
    code, _, err = configure("check job")
    assert code == 1 and "0.0123" in err


def test_without_a_manifest_no_edit_is_blamed(configure):
    configure(PLAN)
    edit("job/launch.sh", "--exit-signal-handler", "--manual-gc")
    Path("job/.generated.json").unlink()
    code, _, err = configure("check job")
    assert code == 1 and "was edited, or an older (or newer) release" in err
    assert "it also has `--manual-gc`\n    it lacks `--exit-signal-handler`" in err


@pytest.mark.slow
@pytest.mark.parametrize("launcher", HEADED)
def test_a_moved_folder_passes_from_any_working_folder(configure, monkeypatch, launcher):
    assert configure(f"{JOB} launcher={launcher} {SITES[launcher]} out=job").code == 0
    Path("far").mkdir()
    moved = Path("job").rename("far/an other").absolute()
    for working, name in ((Path("far").absolute(), moved.name), (moved, "."), (moved, moved)):
        monkeypatch.chdir(working)
        code, out, err = configure("check", str(name), f"{name}/{HEADED[launcher]}")
        assert code == 0 and "release" not in out, err


def test_a_secret_that_was_added_by_hand_is_not_repeated(configure):
    configure(PLAN)
    edit("job/launch.sh", "^export JOB_DIR", "export JOB_DIR\nexport HF_TOKEN=hunter2")
    code, out, err = configure("check job")
    assert code == 1 and "hunter2" not in out + err


@pytest.mark.slow
def test_a_damaged_bundle_fails(configure):
    configure(f"{JOB} launcher=sagemaker {SITES['sagemaker']} out=job")
    bundle = Path("job/sourcedir.tar.gz")
    bundle.write_bytes(bundle.read_bytes()[:5000])
    assert "holds no launch.sh that can be read" in configure("check job").err


def test_a_script_that_is_not_at_hand_is_no_mismatch(configure):
    Path("mine.py").write_text("print(1)\n")
    configure(f"{PLAN} launcher=kubeflow image=x entrypoint=mine.py")
    Path("mine.py").unlink()
    code, out, _ = configure("check job")
    assert code == 0 and "trainjob.yaml was not compared" in out
