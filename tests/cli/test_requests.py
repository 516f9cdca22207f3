"""A folder's request: `check` compares it with the recipe, and `update` follows it."""

import json
import re
import shlex
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.files.request_file import read_request
from configurator.planning import ranking
from configurator.recipes import hardware
from tests.support.team import contents, edit, experiment, write

DATA = Path(__file__).parents[1] / "data"
PLAN = "--config-dir conf +experiment=e out=job top=3"
EXPERIMENT, CLUSTER = "conf/experiment/e.yaml", "conf/cluster/lab.yaml"
RECIPE = "job/recipe.yaml"


@pytest.fixture
def planned(configure, monkeypatch):
    monkeypatch.setattr("configurator.cli.verbs.check_script.smallest_change", lambda *_: None)
    write("cluster/lab", "base: dgx-h100\ninternode_gbps_per_gpu: 200\n")
    experiment("model: gpt3_126m\ncluster: lab\ngpus: 8\nlr: 0.001\nengine: megatron-lm\n")
    assert configure(PLAN).code == 0
    return recipe()


def recipe():
    return read_recipe(Path("job"))


def passes(configure, line):
    code, out, err = configure(line)
    assert code == 0, err
    return out


def follow(configure, message, ending=""):
    command = re.search(f"`configure (update [^`]*?{ending})`", message)[1]
    assert configure("", *shlex.split(command)).code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "line"),
    [
        (EXPERIMENT, "gpus: 8", "gpus: 16", "`cluster.gpus: 8` where the request leads to `16`"),
        (CLUSTER, "200", "100", "`cluster.internode_gbps_per_gpu: 200.0` where"),
        (EXPERIMENT, "lr: 0.001\n", "", "`training.lr: 0.001` where"),
        (
            EXPERIMENT,
            "gpus: 8",
            "gpus: 8\ntp: [2, 4]",
            "`layout.tp: 1` where the request leads to `[2, 4]`",
        ),
        (EXPERIMENT, "gpt3_126m", "llama_tiny", "`model.name: gpt3_126m` where"),
        ("job/request.yaml", "- top=3", "- seed=5", "`training.seed: 1234` where"),
    ],
)
def test_an_edited_request_fails_until_the_folder_is_updated(
    configure, planned, file, old, new, line
):
    edit(file, old, new)
    for name in ("job", RECIPE, "job/request.yaml", "."):
        code, out, err = configure("check", name)
        assert (code, out) == (1, "") and line in err
    follow(configure, err)
    passes(configure, "check job")
    before = contents("job")
    assert passes(configure, "update job") == "job: up to date.\n" and contents("job") == before


def test_an_edit_that_changes_nothing_passes(configure, planned):
    edit(EXPERIMENT, "gpus: 8", "# one node\ncluster.gpus: 8\nout: elsewhere\nseed: 1234")
    passes(configure, "check job")


@pytest.mark.slow
def test_a_changed_config_json_or_source_recipe_counts(configure):
    shape = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "n_positions": 64}
    Path("hf").mkdir()
    Path("hf/config.json").write_text(json.dumps(shape | {"vocab_size": 512}))
    passes(configure, "model=hf top=1 out=jobs/a")
    passes(configure, "recipe=jobs/a gpus=4 top=1 out=jobs/b")
    edit("hf/config.json", '"n_layer": 2', '"n_layer": 4')
    assert configure("check jobs/a").code == 1
    passes(configure, "update jobs/a")
    assert configure("check jobs/b").code == 1
    passes(configure, "update jobs")
    assert read_recipe(Path("jobs/b")).model.layers == 4


@pytest.mark.slow
def test_a_request_that_is_broken_fails_and_one_that_is_not_here_is_noted(configure, planned):
    edit(EXPERIMENT, "gpus", "gups")
    code, _, err = configure("check job")
    assert code == 1 and "can no longer be planned" in err and "Did you mean gpus" in err
    Path(EXPERIMENT).unlink()
    assert configure("check job").code == 1
    shutil.rmtree("conf")
    assert "was not compared with the recipe: conf is not there" in passes(configure, "check job")
    assert configure("update job").code == 2


@pytest.mark.slow
def test_the_request_is_found_from_anywhere_and_after_a_move(configure, planned, monkeypatch):
    edit(EXPERIMENT, "gpus: 8", "gpus: 16")
    with monkeypatch.context() as patch:
        patch.chdir("job")
        follow(configure, configure("check .").err)
    assert recipe().cluster.gpus == 16
    Path("far/away").mkdir(parents=True)
    Path("job").rename("far/away/job")
    edit(EXPERIMENT, "gpus: 16", "gpus: 8")
    follow(configure, configure("check far").err)
    assert read_request(Path("far/away/job")).directory == "../../.."


@pytest.mark.slow
def test_variables_are_as_they_were_when_planned(configure, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/mine")
    passes(configure, "model=gpt3_tiny top=1 out=job checkpoints=${oc.env:SCRATCH}/c")
    monkeypatch.delenv("SCRATCH")
    assert "differently" not in passes(configure, "check job")
    edit("job/request.yaml", "/mine", "/ours")
    follow(configure, configure("check job").err)
    assert recipe().training.checkpoints.folder == "/ours/c"


@pytest.mark.slow
def test_what_a_sweep_or_the_clock_gave_stays(configure):
    line = "checkpoints=/c/${hydra:job.num}/${now:%f} tokenizer=${oc.env:UNSET_HERE,${now:%f}}"
    passes(configure, f"-m model=gpt3_tiny gpus=1,2 top=1 out=all {line}")
    before = read_recipe(Path("all/gpus-2")).training
    assert before.checkpoints.folder.startswith("/c/1/")
    assert "differently" not in passes(configure, "check all")
    edit("all/gpus-2/request.yaml", "- top=1", "- seed=5")
    passes(configure, "update all")
    assert read_recipe(Path("all/gpus-2")).training == replace(before, seed=5)


@pytest.mark.slow
def test_a_variable_that_chose_a_file_is_remembered(configure, monkeypatch):
    for name in "ab":
        write(f"site/{name}", f"# @package _global_\ntokenizer: {name}\n")
    experiment("defaults:\n  - /site: ${oc.env:SITE,a}\nmodel: gpt3_tiny\n")
    monkeypatch.setenv("SITE", "b")
    passes(configure, "hydra.searchpath=[file://conf] +experiment=e out=job top=1")
    monkeypatch.delenv("SITE")
    monkeypatch.chdir("job")
    assert "request" not in passes(configure, "check .")


@pytest.mark.slow
def test_a_deadline_that_was_moved_too_near_fails(configure, planned):
    edit(EXPERIMENT, "gpus: 8", "gpus: 8\ndays: 0.01")
    code, _, err = configure("check job")
    assert code == 1 and "now has days=0.01" in err and configure("update job").code == 1


@pytest.mark.slow
def test_files_that_are_gone_are_named(configure, planned):
    for name in ("launch.sh", "request.yaml"):
        Path("job", name).unlink()
    assert "not compared: launch.sh, request.yaml." in passes(configure, "check job")
    assert "no job's folder" in configure("check conf").err


@pytest.mark.slow
def test_keeping_one_edit_drops_no_other(configure, planned):
    edit(RECIPE, "seed: 1234", "seed: 7")
    edit(RECIPE, "lr: 0.001", "lr: 0.002")
    assert "training.seed" in configure("update job keep=[lr]").err
    passes(configure, "update job keep=[lr] overwrite=true")
    assert (recipe().training.seed, recipe().training.lr) == (1234, 0.002)


@pytest.mark.slow
def test_another_winner_after_an_upgrade_is_a_note_with_the_gain(configure, monkeypatch):
    with monkeypatch.context() as patch:  # an older release, which ranked a slow layout first
        patch.setattr(ranking, "winner", lambda table: len(table) - 1)
        slow = configure("model=gpt3_126m top=30 out=job format=json").json["candidates"]
    out = passes(configure, "check job")
    gain = int(re.search(r"now ranks first, and is predicted (\d+)% faster", out)[1])
    assert gain == pytest.approx(
        100 * (slow[0]["step_seconds"] / slow[1]["step_seconds"] - 1), abs=3
    )
    passes(configure, "update job")
    assert recipe().layout.name == slow[0]["name"]
    follow(configure, out)
    assert "ranks first" not in passes(configure, "check job")


@pytest.mark.slow
def test_other_figures_after_an_upgrade_are_a_note_and_are_not_taken(
    configure, planned, monkeypatch
):
    newer = hardware._gpu_file("h100") | {"memory_gib": 79.0}
    monkeypatch.setattr(hardware, "_gpu_file", lambda _: newer)
    assert "`cluster.gpu.memory_gib: 79.1`" in passes(configure, "check job")
    passes(configure, "export recipe=job out=job")
    passes(configure, "update job")
    assert recipe() == planned and not read_request(Path("job")).kept


@pytest.mark.slow
def test_update_keeps_a_layout_that_ties_and_leaves_one_that_does_not_fit(configure, monkeypatch):
    experiment("model: llama3_8b\ngpus: 64\ngpu: h200\n")
    with monkeypatch.context() as patch:
        patch.setattr(ranking, "winner", lambda table: min(1, len(table) - 1))
        passes(configure, PLAN)
    tied = recipe().layout
    edit(EXPERIMENT, "gpus: 64", "gpus: 128")
    passes(configure, "update job")
    passes(configure, "--config-dir conf +experiment=e out=fresh top=1")
    assert recipe().layout == replace(tied, dp=2 * tied.dp) != read_recipe(Path("fresh")).layout
    edit(EXPERIMENT, "h200", "a100-40gb")
    passes(configure, "update job")
    passes(configure, "check job")
    assert recipe().layout != replace(tied, dp=2 * tied.dp)


@pytest.mark.slow
def test_a_hand_edit_fails_until_it_is_kept_and_then_outlives_updates(configure, planned):
    edit(RECIPE, "  seed: 1234", "  # as in the paper\n  seed: 7  # lucky")
    before = contents("job")
    code, _, err = configure("check job")
    assert code == 1 and "`training.seed: 7` where the request leads to `1234`" in err
    assert configure("update job").code == 2 and contents("job") == before
    follow(configure, err, "keep=true")
    assert "Kept: it has `training.seed: 7`" in passes(configure, "check job")
    edit(EXPERIMENT, "gpus: 8", "gpus: 16")
    passes(configure, "update job")
    assert "  # as in the paper\n  seed: 7  # lucky\n" in Path(RECIPE).read_text()
    assert "--seed 7" in Path("job/launch.sh").read_text() and recipe().cluster.gpus == 16
    assert configure(PLAN).code == 2 and recipe().training.seed == 7
    edit("job/request.yaml", "kept:\n- training.seed\n", "")
    follow(configure, configure("check job").err, "overwrite=true")
    assert recipe().training.seed == 1234


@pytest.mark.slow
def test_with_both_edited_the_fields_to_keep_must_be_named(configure, planned):
    edit(RECIPE, "seed: 1234", "seed: 7")
    edit(EXPERIMENT, "lr: 0.001", "lr: 0.002")
    assert "keep=[FIELD" in configure("update job keep=true").err and recipe().training.lr == 0.001
    passes(configure, "update job keep=[seed]")
    assert (recipe().training.seed, recipe().training.lr) == (7, 0.002)


@pytest.mark.slow
def test_a_layout_that_was_chosen_stays_while_it_works(configure, planned):
    edit(RECIPE, r"mbs: \d+", "mbs: 1")
    edit(RECIPE, "fused_bias_dropout: true", "fused_bias_dropout: false")
    passes(configure, "update job")
    edit(EXPERIMENT, "gpus: 8", "gpus: 16")
    passes(configure, "update job")
    assert (recipe().layout.mbs, recipe().kernels.fused_bias_dropout) == (1, False)
    assert "layout was chosen by hand" in passes(configure, "check job")
    edit(EXPERIMENT, "gpus: 16", "gpus: 16\ngbs: 8")
    code, _, err = configure("update job")
    assert code == 1 and "no longer legal" in err
    follow(configure, err, "overwrite=true")
    assert not read_request(Path("job")).kept


@pytest.mark.slow
def test_an_edited_launch_file_is_kept_until_the_recipe_changes(configure, planned):
    edit("job/launch.sh", "^export JOB_DIR", "export JOB_DIR\nexport NCCL_DEBUG=INFO")
    assert configure("check job").code == 1 and configure("update job").code == 2
    passes(configure, "update job keep=true")
    passes(configure, "update job")
    assert "Kept: your launch.sh" in passes(configure, "check job")
    edit(EXPERIMENT, "lr: 0.001", "lr: 0.002")
    for line in ("update job", "update job keep=true"):
        assert "launch.sh was edited" in configure(line).err
    assert "NCCL_DEBUG" in Path("job/launch.sh").read_text() and recipe() == planned
    passes(configure, "update job overwrite=true")
    assert "Kept" not in passes(configure, "check job")


@pytest.mark.slow
def test_planning_again_from_its_own_recipe_keeps_the_request(configure, planned):
    passes(configure, "recipe=job gpus=16 tp=2 out=job")
    assert (
        "Made by: configure --config-dir conf +experiment=e gpus=16 tp=2\n"
        in Path(RECIPE).read_text()
    )
    assert "Kept" not in passes(configure, "check job")
    edit(EXPERIMENT, "lr: 0.001", "lr: 0.002")
    passes(configure, f"recipe={RECIPE} tp=2 out=job")
    follow(configure, configure("check job").err)
    assert (recipe().training.lr, recipe().cluster.gpus, recipe().layout.tp) == (0.002, 16, 2)


@pytest.mark.slow
def test_what_an_export_in_place_chose_outlives_an_update(configure, planned):
    candidate = max(Path("job/candidates").iterdir())
    layout = read_recipe(candidate).layout
    passes(configure, f"export recipe={candidate} out=job")
    passes(configure, "export recipe=job out=job launcher=slurm account=ours")
    edit(EXPERIMENT, "lr: 0.001", "lr: 0.002")
    passes(configure, "update job")
    passes(configure, "check job")
    assert recipe().layout == layout and "ours" in Path("job/job.sbatch").read_text()
    assert "--lr 0.002" in Path("job/launch.sh").read_text()


@pytest.mark.slow
def test_another_job_in_the_folder_takes_the_request_away(configure, planned):
    passes(configure, "model=llama_tiny top=1 out=other")
    passes(configure, "export recipe=other out=job")
    assert read_request(Path("job")) is None
    passes(configure, "check job")
    assert "is taken as it is" in passes(configure, "update job")
    assert recipe() == read_recipe(Path("other"))


def test_a_gitignore_of_the_users_stays(configure):
    Path(".gitignore").write_text("mine\n")
    passes(configure, "model=gpt3_tiny top=1 out=. overwrite=true")
    assert Path(".gitignore").read_text() == "mine\n"


@pytest.mark.slow
def test_one_folder_that_fails_stops_no_other(configure, planned):
    edit(EXPERIMENT, "gpus: 8", "gpus: 16")
    code, out, _ = configure("update nothing job format=json")
    assert code == 2 and [x["status"] for x in json.loads(out)["folders"]] == ["failed", "updated"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("format: 1", "format: 2", "Upgrade"),
        ("^arguments:", "argument:", "no arguments"),
        ("- top=3", "- train", "only keys"),
        ("- top=3", "- gpus: 4", "list of words"),
        ("^digests:", "digest:", "Did you mean digests"),
    ],
)
def test_a_mistake_in_the_request_is_named(configure, planned, old, new, cause):
    edit("job/request.yaml", old, new)
    code, _, err = configure("check job")
    assert code == 1 and "request.yaml" in err and cause in err


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        "model=mixtral_8x7b gpus=64 ep=[4,8] etp=1",
        "model=llama3_8b gpus=24 recompute=[none,full] recompute_layers=[2,all]",
        "model=llama days=2 tokens=20x gpus=64 sizing=scaling",
        "model=gpt3 days=20 tokens=600 gpus=256 tflops=140",
        "model=llama3_8b days=30 tokens=1T report=true price=2",
        "model=llama3_8b zero=3 extra_args=--manual-gc launcher=kubeflow image=x",
        "model=gpt3_tiny gpu=cpu gpus=2 engine=deepspeed",
        "model=t5_tiny mode=finetune launcher=sagemaker cluster=p5 image=x bucket=abc "
        "role=arn:aws:iam::123456789012:role/r",
        "model=gemma2_9b gpus=16",
        "model=llama3_8b tp=3 gpus=24 model.heads=24 model.kv_heads=24 "
        "model.head_dim=128 model.ffn=12288",
    ],
)
def test_a_fresh_plan_passes_and_is_up_to_date(configure, keys):
    passes(configure, f"{keys} top=2 out=job")
    before = contents("job")
    assert not re.search("Kept|differently|ranks first", passes(configure, "check job"))
    assert passes(configure, "update job") == "job: up to date.\n"
    assert contents("job").keys() == before.keys()


def unpack(name):
    with tarfile.open(DATA / name) as archive:
        archive.extractall(filter="data")
        return [member.name for member in archive if member.isdir()]


@pytest.mark.slow
def test_released_folders_are_updated_without_a_change_of_recipe(configure):
    for folder in unpack("job-folders-0.1.0.tar.xz"):
        stored = read_recipe(Path(folder))
        passes(configure, f"update {folder}")
        assert "by an older" not in passes(configure, f"check {folder}")
        assert read_recipe(Path(folder)) == stored and read_request(Path(folder))


@pytest.mark.slow
def test_a_request_of_format_1_still_holds(configure):
    """Users have such folders, so never refresh the sample."""
    unpack("request-format-1.tar.xz")
    out = passes(configure, "check jobs")
    assert "Kept: it has `training.seed: 7`" in out
    edit("conf/model/qwen3_8b_half.yaml", "18", "12")
    assert "The request has changed. " in configure("check jobs").err
