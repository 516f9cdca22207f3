"""`init` on Megatron-LM and Bridge: what launch.sh gives them, under real bash. No torch."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from configurator.engines.convert_weights import INIT_VARIABLE, TRACKER
from configurator.files.reading import escape_interpolations
from configurator.files.recipe_file import read_recipe
from tests.launchers.test_containers import run_job  # noqa: F401
from tests.launchers.test_kubeflow import carried_files
from tests.launchers.test_launch_script import TEXTS, after, launch  # noqa: F401
from tests.launchers.test_sagemaker import SITE
from tests.support.processes import wait_until

JOB = "model=llama_tiny gpus=1 tp=1 mbs=1 recompute=none top=1 data=/data/web overwrite=true"
LM, BRIDGE = f"{JOB} engine=megatron-lm", f"{JOB} engine=bridge"
LORA = "model=llama_tiny gpus=1 mode=lora top=1"
# In place of the converter. It logs each call, and waits while a file `hold` exists.
CONVERTER = """
import pathlib, time
class ConfiguratorError(Exception): pass
def convert(source, model, folder, say):
    print("noise")
    folder.mkdir()
    with open(source.parent / "calls", "a") as calls:
        calls.write("x")
    while (source.parent / "hold").exists():
        time.sleep(0.01)
    if (source.parent / "refuse").exists():
        raise ConfiguratorError("It lacks a tensor.")
    (folder / ".metadata").write_text("whole")
"""


def write(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def save(parent, iteration, *marks):
    """Lay out what Megatron saves, and return that iteration's folder."""
    folder = Path(parent, f"iter_{iteration:07}").absolute()
    for name in (".metadata", "metadata.json", *marks):
        write(folder / name)
    write(Path(parent, TRACKER), f"{iteration}\n")
    return folder


def loaded_from(folder):
    """Return the folder whose tensors Megatron-LM reads."""
    text = Path(folder, TRACKER).read_text().strip()
    return Path(folder, text if text == "release" else f"iter_{int(text):07}").resolve()


@pytest.fixture
def plan(configure, tmp_path):
    """Plans a job for weights that come later, as on another machine."""

    def run(line, init="weights", out="job"):
        named = [f"init={escape_interpolations(str(tmp_path / init))}"] if init else []
        result = configure(line, f"out={out}", *named)
        assert result.code == 0, result.err
        return result

    return run


@pytest.fixture
def weights_of(launch):  # noqa: F811
    """Starts the job, and returns its weights' folder, or else what it said as it stopped."""

    def run(**env):
        seen = launch(**env)
        if seen["code"]:
            assert "Traceback" not in seen["err"]
            return seen["err"]
        if "--pretrained-checkpoint" in seen["argv"]:
            assert "--finetune" not in seen["argv"]  # a requeue would begin again
            return Path(after(seen["argv"], "--pretrained-checkpoint"))
        assert "checkpoint.pretrained_checkpoint='${oc.env:JOB_WEIGHTS}'" in seen["argv"]
        return Path(seen["env"]["JOB_WEIGHTS"])

    return run


@pytest.fixture
def converter(configure, tmp_path):
    """Returns the variables under which the job finds the stand-in."""
    write("package/configurator/__init__.py")
    write("package/configurator/train/init_conversion.py", CONVERTER)
    return {"PYTHONPATH": str(tmp_path / "package")}


def write_model(folder="weights", **config):
    write(f"{folder}/config.json", json.dumps({"model_type": "llama", **config}))
    write(f"{folder}/model.safetensors", "first")


@pytest.mark.slow
@pytest.mark.parametrize("job", [LM, BRIDGE])
def test_the_files_do_not_depend_on_what_this_machine_has(plan, job):
    def files():
        return {x: x.read_bytes() for x in Path("job").rglob("*.*") if x.name[0] != "."}

    plan(job)
    before = files()
    assert Path("job/convert_weights.py") in before
    save("weights", 7)
    plan(job)
    assert files() == before


@pytest.mark.slow
@pytest.mark.parametrize("job", [LM, BRIDGE])
def test_the_first_start_takes_the_weights_and_later_ones_need_them_no_more(plan, weights_of, job):
    plan(job)
    assert "there is no such folder" in weights_of()
    Path("weights").mkdir()
    assert "holds neither a checkpoint" in weights_of()
    latest = save("weights", 7)
    assert weights_of() == (latest if job == BRIDGE else latest.parent)
    own = save("job/checkpoints", 1)
    shutil.rmtree("weights")
    assert weights_of() == own.parent


@pytest.mark.slow
def test_one_iteration_or_a_step_of_our_trainer_gets_a_tracker(plan, weights_of):
    plan(LM, "weights/iter_0000003")
    plan(LM, "run", out="second")
    earlier, _ = save("weights", 3), save("weights", 7)
    assert loaded_from(weights_of()) == earlier
    for name in (".metadata", "metadata.json", "checkpoint.json"):
        write(f"run/checkpoints/step-0000009/{name}")
        write(f"run/checkpoints/step-0000010/{name}")
    assert loaded_from(weights_of(folder="second")).name == "step-0000010"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "saves_in"),
    [
        ("data=/data/web", "first/checkpoints"),
        ("", "first/checkpoints-synthetic"),
        ("checkpoints={}/elsewhere", "elsewhere"),
    ],
)
def test_two_stages_are_planned_together(plan, weights_of, tmp_path, keys, saves_in):
    plan(f"{LM.replace('data=/data/web', '')} {keys.format(tmp_path)}", None, out="first")
    plan(LM, "first")
    if keys.startswith("data"):  # a trial of that job is not the job
        save("first/checkpoints-synthetic", 2)
    assert "run that job first" in weights_of()
    assert save(saves_in, 5) == loaded_from(weights_of())


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tracker_that_was_edited_by_hand_is_read(plan, weights_of, encoding):
    plan(BRIDGE)
    earlier, _ = save("weights", 3), save("weights", 7)
    Path("weights", TRACKER).write_bytes("3\r\n\r\n".encode(encoding))
    assert weights_of() == earlier
    plan(LM)  # Megatron-LM reads the file itself, as plain text
    assert loaded_from(weights_of()) == earlier


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "spoil", "said"),
    [
        ("", lambda x: write(x.parent / TRACKER, "soon"), "holds no iteration"),
        ("", lambda x: write(x.parent / TRACKER, "8"), "iter_0000008 is missing"),
        ("", lambda x: (x / ".metadata").unlink(), "is not whole"),
        ("", lambda x: (x / "metadata.json").rename(x / "mp_rank_00"), "old format"),
        ("", lambda x: (x / "metadata.json").unlink(), "Plan with zero=2 or 3"),
        ("gpus=2 zero=3", lambda x: None, "Plan with zero=0 or 1"),
        ("model.scaled_embeddings=true", lambda x: write(x / "run_config.yaml"), None),
        ("model.scaled_embeddings=true", lambda x: write(x / "checkpoint.json"), "something else"),
        ("model.scaled_embeddings=true", lambda x: write_model(), "something else"),
    ],
)
def test_planning_refuses_what_the_launch_refuses(plan, configure, weights_of, keys, spoil, said):
    job = f"{LM.replace('gpus=1', '' if 'gpus' in keys else 'gpus=1')} {keys}"
    plan(job)
    spoil(save("weights", 7))
    result = configure(job, "init=weights", "out=again")
    if said:
        assert said in weights_of()
        assert (result.code, said in " ".join(result.err.split())) == (2, True)
    else:  # Bridge makes the same substitution
        assert (result.code, weights_of().name) == (0, "weights")


@pytest.mark.slow
def test_many_nodes_convert_once_and_again_only_for_other_weights(plan, weights_of, converter):
    plan(LM)
    write_model()
    write("hold")
    with ThreadPoolExecutor() as nodes:
        started = [nodes.submit(weights_of, **converter) for _ in range(4)]
        wait_until(Path("calls").exists, 60)
        assert not list(Path("job/checkpoints").glob("initial-weights-*"))
        Path("hold").unlink()
    (folder,) = {x.result() for x in started}
    assert (loaded_from(folder) / ".metadata").read_text() == "whole"
    assert (weights_of(**converter), Path("calls").read_text()) == (folder, "x")
    times = Path("weights/model.safetensors").stat()
    write("weights/model.safetensors", "other")
    os.utime("weights/model.safetensors", (times.st_atime, times.st_mtime))
    assert weights_of(**converter) not in (folder, "")
    assert Path("calls").read_text() == "xx"


@pytest.mark.slow
def test_without_locks_each_node_converts_and_one_result_stays(plan, weights_of, converter):
    plan(LM)
    write_model()
    write("hold")
    without = "import fcntl, os\nfcntl.flock = lambda *_: os.close(-1)\n"
    write("package/sitecustomize.py", without)  # which the job's own runs after itself
    with ThreadPoolExecutor() as nodes:
        started = [nodes.submit(weights_of, **converter) for _ in range(2)]
        wait_until(lambda: Path("calls").exists() and Path("calls").read_text() == "xx", 60)
        Path("hold").unlink()
    (folder,) = {x.result() for x in started}
    assert (loaded_from(folder) / ".metadata").read_text() == "whole"
    assert [x for x in folder.parent.iterdir() if x.is_dir()] == [folder]


@pytest.mark.slow
def test_a_kill_or_a_refusal_leaves_nothing_that_a_job_would_load(plan, weights_of, converter):
    def kept():
        return [x.name for x in Path("job/checkpoints").iterdir() if x.is_dir()]

    plan(LM)
    write_model()
    write("hold")
    with subprocess.Popen([sys.executable, "job/convert_weights.py"], env=converter) as by_hand:
        wait_until(Path("calls").exists, 60)
        by_hand.kill()
    assert ".draft-" in kept()[0]
    Path("hold").rename("refuse")
    assert "It lacks a tensor." in weights_of(**converter)
    assert kept() == []
    Path("refuse").unlink()
    assert [weights_of(**converter).name] == kept()


@pytest.mark.slow
def test_an_image_without_this_package_is_told_what_to_run(plan, weights_of, converter):
    plan(LM)
    write_model()
    write("bare/configurator/__init__.py", "import no_such_package")
    bare = {"PYTHONPATH": str(Path("bare").absolute())}
    command = weights_of(**bare).partition("start the job again: ")[2]
    env = {"PATH": f"{Path('tools').absolute()}:{os.environ['PATH']}", **converter}
    subprocess.run(["bash", "-c", command], env=env, check=True)
    assert loaded_from(weights_of(**bare)).name == "release"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "is_converted"),
    [
        ({}, False),
        ({"model_type": "smollm3"}, True),
        ({"num_hidden_layers": 99}, True),
        ({"vocab_size": 499}, True),
        ({"mlp_bias": True}, True),
    ],
)
def test_bridge_reads_the_models_that_it_knows(plan, weights_of, converter, config, is_converted):
    plan(f"{BRIDGE} model.layers=2 model.vocab=500")
    write_model(**{"num_hidden_layers": 2, "vocab_size": 500} | config)
    assert (weights_of(**converter).name != "weights") == is_converted == Path("calls").exists()


@pytest.mark.slow
def test_adapters_go_on_over_the_weights_that_they_began_with(plan, weights_of):
    plan(LORA)
    base = save("weights", 3)
    assert weights_of() == base
    adapters = save("job/checkpoints-synthetic", 1) / "run_config.yaml"
    write(adapters, yaml.safe_dump({"checkpoint": {"pretrained_checkpoint": f"{base}/"}}))
    save("weights", 7)
    assert weights_of() == base
    shutil.rmtree(base)
    assert "which is gone" in weights_of()


@pytest.mark.slow
def test_a_job_that_was_planned_without_weights_asks_for_them(plan, weights_of):
    plan(LORA, None)
    assert f"Set {INIT_VARIABLE}" in weights_of()
    base = save("weights", 3)
    assert weights_of(**{INIT_VARIABLE: str(base.parent)}) == base


def test_megatron_lm_has_no_adapters(configure):
    code, _, err = configure(f"{LORA} engine=megatron-lm")
    assert (code, "mode=lora needs engine=bridge" in err) == (2, True)


@pytest.mark.slow
def test_paths_stay_text(plan, weights_of):
    text = " ".join(TEXTS)[:200]
    plan(LM, text, out="it's $a job")
    assert save(text, 7) == loaded_from(weights_of(folder="it's $a job"))
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "it's $a job/launch.sh"], check=True)


@pytest.mark.slow
@pytest.mark.xdist_group("slurm")
def test_in_a_container_the_weights_are_mounted_and_the_result_outlives_it(run_job, tmp_path):  # noqa: F811
    earlier, _ = save(tmp_path / "weights", 3), save(tmp_path / "weights", 7)
    write(earlier / ".metadata", "the third")
    write(
        tmp_path / "mine/train.py",
        "import os\nprint(open(os.environ['JOB_WEIGHTS'] + '/iter_0000003/.metadata').read())\n",
    )
    paths = f"init={earlier} entrypoint={tmp_path}/mine/train.py checkpoints={tmp_path}/runs"
    assert "the third" in run_job(f"{LM} {paths}")
    assert loaded_from(next((tmp_path / "runs").glob("initial-weights-*"))) == earlier


@pytest.mark.slow
def test_every_launcher_carries_the_step(plan, configure):
    needed = {"convert_weights.py", "convert_weights.json", "megatron_fixes/vocab_size.txt"}
    plan(f"{LM} launcher=kubeflow image=trainer mounts=runs:/runs")
    assert needed <= carried_files().keys()
    site = [f"{key}={value}" for key, value in SITE.items()]
    job = "model=llama_tiny cluster=p5 engine=megatron-lm launcher=sagemaker out=job top=1"
    assert configure(f"{job} overwrite=true init=s3://models/llama", *site).code == 0
    with tarfile.open("job/sourcedir.tar.gz") as bundle:
        assert needed | {"configurator/train/init_conversion.py"} <= set(bundle.getnames())
        settings = json.load(bundle.extractfile("convert_weights.json"))
    assert (settings["init"], settings["cache"]) == ("../input/data/init", "data-cache")
    plan(f"{LORA} launcher=slurm image=trainer overwrite=true", None)
    assert f'reads "${INIT_VARIABLE}"' in Path("job/job.sbatch").read_text()
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "job/job.sbatch", "job/launch.sh"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("job", [LM, BRIDGE])
def test_an_export_from_the_launch_script_keeps_the_weights(plan, configure, job):
    plan(job)
    assert configure("check job").code == 0
    assert configure("export recipe=job/launch.sh out=copy").code == 0
    for name in ("convert_weights.json", "megatron_fixes/sitecustomize.py"):
        assert Path("copy", name).read_text() == Path("job", name).read_text()


@pytest.mark.slow
def test_a_branch_reads_its_trunk_and_not_the_first_weights(plan, configure, launch):  # noqa: F811
    branch = f"{LM} training.schedule.decay=wsd branch=/runs/trunk/iter_0000050"
    plan(f"{branch} launcher=slurm image=trainer")
    assert "reads /runs/trunk\n" in Path("job/job.sbatch").read_text()
    assert "--pretrained-checkpoint" not in launch()["argv"]
    assert Path("job/megatron_fixes/vocab_size.txt").exists()  # its loss goes on as the trunk's
    site = [f"{key}={value}" for key, value in SITE.items()]
    refused = configure(f"{branch} cluster=p5 launcher=sagemaker", *site)
    assert "launcher=sagemaker has no branch=" in refused.err


@pytest.mark.slow
def test_a_newer_model_with_init_stays_with_our_trainer_and_can_be_exported(configure):
    plan = configure("model=deepseek_tiny gpus=2 top=1 init=/elsewhere out=job format=json").json
    assert read_recipe(Path("job")).launch.engine == "megatron-core"
    assert after(plan["candidates"][0]["megatron_args"], "--pretrained-checkpoint") == "/elsewhere"
    assert configure("export recipe=job engine=megatron-lm out=copy").code == 0
    assert Path("copy/convert_weights.py").exists()
