"""The TrainJob: against Kubeflow's typed models, and its command in pods on loopback."""

import json
import re
import shlex
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from configurator import InputError
from configurator.fields import patched
from configurator.files.checkpoint_folders import find_checkpoint
from configurator.files.recipe_file import read_recipe
from configurator.launchers import launch_files, refusals_of, support_of
from configurator.launchers.kubeflow_pod import MAX_FILE_BYTES, literal
from configurator.train.supervisor import free_port
from tests.support.jobs import recipe_for
from tests.support.processes import ENV, metrics

SITE = "launcher=kubeflow image=registry.example/trainer:1 out=job top=1"
ONE_LAYOUT = "model=llama_tiny tp=1 pp=1 cp=1 mbs=1"
TINY = f"{ONE_LAYOUT} {SITE}"
TWO_CPU_NODES = "gpu=cpu gpus=2 gpus_per_node=1"
AWKWARD = ["a b", 'it\'s "so"', "$HOME $$ $(PET_NNODES) $$(PET_NNODES) $é `id`", "a\n\n b \n", "*"]


def manifest():
    return yaml.safe_load(Path("job/trainjob.yaml").read_text(encoding="utf-8"))


def recipe_with(gpus=8, gpu="h100", training=(), **launch):
    base = recipe_for("llama_tiny", gpus, gpu)
    launch = {"launcher": "kubeflow", "image": "trainer", **launch}
    training = patched(base.training, dict(training), "training")
    return replace(base, training=training, launch=replace(base.launch, **launch))


def trainer_of(recipe):
    return yaml.safe_load(launch_files(recipe, ())["trainjob.yaml"])["spec"]["trainer"]


def pod_spec():
    runtime = manifest()["spec"]["runtimePatches"][0]["trainingRuntimeSpec"]
    (job,) = runtime["template"]["spec"]["replicatedJobs"]
    return job["template"]["spec"]["template"]["spec"]


def expanded(text, variables):
    """What the kubelet does to command, args and env."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text
    )


def carried_files():
    _, *words = (expanded(word, {}) for word in manifest()["spec"]["trainer"]["args"])
    return dict(zip(words[::2], words[1::2], strict=True))


@pytest.fixture
def planned(configure):
    def run(line, *words):
        result = configure(line, *words)
        assert result.code == 0, result.err
        return " ".join((result.out + result.err).split())

    return run


@pytest.fixture
def start_pods(tmp_path):
    """With the variables of the operator's torch plugin, and none of the job's own folder."""
    started = []
    (tmp_path / "image").mkdir()

    def run():
        trainer = manifest()["spec"]["trainer"]
        env = {
            "PATH": ENV["PATH"],
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PET_NNODES": str(trainer["numNodes"]),
            "PET_NPROC_PER_NODE": str(trainer["numProcPerNode"]),
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": str(free_port()),
        }
        env |= {entry["name"]: expanded(entry["value"], env) for entry in trainer["env"]}
        shutil.rmtree("job")
        for rank in range(trainer["numNodes"]):
            own = env | {"PET_NODE_RANK": str(rank)}
            words = [expanded(word, own) for word in (*trainer["command"], *trainer["args"])]
            started.append(psutil.Popen(words, env=own, cwd=tmp_path / "image"))
        return started[-trainer["numNodes"] :]

    yield run
    for pod in started:
        if pod.poll() is None:
            for process in (*pod.children(recursive=True), pod):
                process.kill()
        pod.wait()


@pytest.mark.slow
def test_the_manifest_holds_the_plan_and_the_site(planned):
    site = "namespace=ml runtime=infiniband job_name=n time_limit=1h30m"
    out = planned(f"{TINY} gpus=16 gbs=16 {site} mounts=y:/data/:ro,runs:/runs,runs:/again")
    assert out.endswith("Next: kubectl create -f job/trainjob.yaml")
    spec = manifest()["spec"]
    assert manifest()["metadata"] == {"name": "n", "namespace": "ml"}
    assert (spec["runtimeRef"], spec["activeDeadlineSeconds"]) == ({"name": "infiniband"}, 5400)
    assert (spec["trainer"]["numNodes"], spec["trainer"]["numProcPerNode"]) == (2, 8)
    assert spec["trainer"]["args"][0] == "/runs/n"
    volumes = {volume.pop("name"): volume for volume in pod_spec()["volumes"]}
    mounts = pod_spec()["containers"][0]["volumeMounts"]
    assert len(volumes) == 3
    assert {x["mountPath"]: (volumes[x["name"]], x.get("readOnly")) for x in mounts} == {
        "/data": ({"persistentVolumeClaim": {"claimName": "y"}}, True),
        "/runs": ({"persistentVolumeClaim": {"claimName": "runs"}}, None),
        "/again": ({"persistentVolumeClaim": {"claimName": "runs"}}, None),
        "/dev/shm": ({"emptyDir": {"medium": "Memory"}}, None),
    }
    text = Path("job/trainjob.yaml").read_text()
    assert 'name: "n"' in text and 'claimName: "y"' in text  # bare, kubectl reads booleans
    Path("carried.yaml").write_text(carried_files()["recipe.yaml"])
    assert read_recipe(Path("carried.yaml")) == read_recipe(Path("job"))


@pytest.mark.parametrize(
    ("gpu", "limits"),
    [("h100", {"nvidia.com/gpu": "2"}), ("mi300x", {"amd.com/gpu": "2"}), ("cpu", None)],
)
def test_a_pod_asks_for_its_makers_cards(gpu, limits):
    assert trainer_of(recipe_with(2, gpu))["resourcesPerNode"].get("limits") == limits


@pytest.mark.slow
def test_export_writes_the_same_manifest(planned):
    planned(f"{TINY} {TWO_CPU_NODES} mounts=runs:/runs")
    direct = manifest()
    shutil.rmtree("job")
    planned(f"{ONE_LAYOUT} {TWO_CPU_NODES} top=1 out=plain")
    planned(f"export recipe=plain mounts=runs:/runs {SITE.removesuffix(' top=1')}")
    assert manifest() == direct


def saving_to(folder):
    return {"training": {"checkpoints": {"folder": folder}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"job_name": "Run_1"}, "job_name=Run_1 must be lower-case"),
        ({"job_name": "1st"}, "start with a letter"),
        ({"job_name": "a" * 49}, "has 49 characters, and the names of its pods leave room for 48"),
        ({"job_name": "a" * 48, "gpus": 88, "mounts": ["a:/a"]}, "room for 47"),
        ({"namespace": "a.b"}, "namespace=a.b must be"),
        ({"runtime": "Torch"}, "runtime=Torch must name"),
        ({"image": "docker://x"}, "image=docker://x must be"),
        ({"mounts": ["/host:/runs"]}, "takes claim:/path"),
        ({"mounts": ["runs:runs"]}, "takes claim:/path"),
        ({"mounts": ["a:/runs", "b:/runs/"]}, "/runs, which is taken"),
        ({"mounts": ["a:/dev/shm"]}, "/dev/shm, which is taken"),
        ({"mounts": ["a:/data:ro"], "gpus": 16}, "all read-only"),
        ({"mounts": ["a:/a", "b:/a/b:ro"], **saving_to("/a/b/c")}, "on b, which is mounted read"),
        (saving_to("run"), "checkpoints=run would be lost"),
        ({"env": {"PET_NNODES": "3"}}, "Kubeflow sets env.PET_NNODES"),
    ],
)
def test_what_a_cluster_would_refuse_is_refused(settings, words):
    (refusal,) = refusals_of(recipe_with(**settings))
    assert words in refusal


def test_missing_settings_are_asked_for_together_before_writing(configure):
    result = configure("model=llama_tiny gpus=16 launcher=kubeflow out=job")
    (line,) = result.err.splitlines()
    assert "image=" in line and "mounts=" in line
    assert result.code == 2 and not Path("job").exists()


def test_a_volume_of_the_runtimes_can_hold_the_job():
    recipe = recipe_with(16, job_name="a" * 48, **saving_to("/shared"))
    assert not refusals_of(recipe)
    assert trainer_of(recipe)["args"][0] == f"/shared/{'a' * 48}"


@pytest.mark.parametrize(
    ("name", "words"),
    [("big.py", "131,072 bytes"), ("launch.sh", "Rename it"), ("absent.py", "no such file")],
)
def test_a_script_that_cannot_be_carried(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    Path("big.py").write_text("#" * (MAX_FILE_BYTES + 1))
    Path("launch.sh").touch()
    with pytest.raises(InputError, match=words):
        trainer_of(recipe_with(entrypoint=name))


def test_a_script_with_an_absolute_path_is_the_images():
    _, *files = trainer_of(recipe_with(entrypoint="/opt/train.py"))["args"]
    assert files[::2] == ["megatron_fixes/sitecustomize.py", "launch.sh"]
    assert "/opt/train.py" in files[-1]


@pytest.mark.parametrize(
    ("settings", "warning", "remedy"),
    [
        ({}, "Checkpoints will be lost", {"mounts": ["a:/a"]}),
        ({"mounts": ["a:/a"], **saving_to("/a/../b")}, "is on none of", {"mounts": ["b:/b"]}),
        ({"training": {"data_cache": "/c/d"}}, "it: data_cache=/c/d", {"mounts": ["c:/c"]}),
        ({}, "must hold the engine's checkout", {"megatron_path": "/opt/m"}),
        ({"gpus": 16}, "no RDMA device", {"runtime": "fast"}),
        ({"gpus": 14}, "2 of the last one's GPUs", {"gpus": 16}),
    ],
)
def test_what_a_pod_may_lack_is_warned_of(settings, warning, remedy):
    assert warning in " ".join(support_of(recipe_with(**settings)).warnings)
    assert warning not in " ".join(support_of(recipe_with(**settings | remedy)).warnings)


@given(st.text("$()Aé\n", max_size=12))
def test_the_kubelets_expansion_gives_the_text_back(text):
    assert expanded(literal(text), {"A": "value", "": "value"}) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", ["megatron-core", "megatron-lm", "deepspeed", "lightning", "bridge"]
)
def test_kubeflows_models_and_shellcheck_take_every_engine(planned, engine):
    from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

    site = "namespace=ml time_limit=2d mounts=runs:/runs,data:/data:ro"
    planned(f"model=llama32_1b gpus=16 {SITE} engine={engine} {site}")
    job = manifest()
    assert TrainerV1alpha1TrainJob.from_dict(job).to_dict() == job  # it drops unknown keys
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    for script in expanded(job["spec"]["trainer"]["command"][2], {}), carried_files()["launch.sh"]:
        done = subprocess.run(
            ["shellcheck", "--shell=bash", "-"], input=script, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_awkward_values_and_the_users_script_arrive_unchanged(planned, start_pods, tmp_path):
    script = (
        "import json, os, sys\n"
        f"# {' '.join(AWKWARD[:3])}\t\u2028\x85 \n"
        "seen = [sys.argv, os.environ['NOTE'], os.environ['JOB_DIR']]\n"
        "json.dump(seen, open('seen.json', 'w'))\n"
        "sys.exit(3)\n"
    )
    script += "#" * (MAX_FILE_BYTES - len(script.encode()))
    Path("my $(own).py").write_text(script, encoding="utf-8")
    volume, note = tmp_path / "a $(PET_NNODES) 'b'\nc", "|".join(AWKWARD)
    words = AWKWARD
    planned(
        f"{TINY} gpus=1 engine=megatron-lm job_name=run",
        *("entrypoint=my $(own).py", f"mounts=runs:{volume}", f"env.NOTE={note}"),
        f"extra_args={shlex.join(words)}",
    )
    assert pod_spec()["containers"][0]["volumeMounts"][0]["mountPath"] == str(volume)
    (pod,) = start_pods()
    assert pod.wait(120) == 1  # torchrun's code for a rank that failed
    arguments, seen_note, folder = json.loads(Path("image/seen.json").read_text())
    assert (arguments[-len(words) :], seen_note, folder) == (words, note, str(volume / "run"))
    assert Path(arguments[0]).read_bytes() == script.encode()


@pytest.mark.slow
def test_two_pods_train_fail_together_when_one_is_evicted_and_go_on(planned, start_pods, tmp_path):
    line, folder = f"{TINY} {TWO_CPU_NODES} job_name=run", tmp_path / "volume/run"

    planned(f"{line} tokens=1B", f"mounts=runs:{folder.parent}")
    pods, deadline = start_pods(), time.monotonic() + 180
    while len(metrics(folder)) < 10:
        assert time.monotonic() < deadline and all(pod.poll() is None for pod in pods)
        time.sleep(0.05)
    pods[1].terminate()
    assert [pod.wait(120) for pod in pods] == [143, 143]
    stopped_at = find_checkpoint(folder).progress.step
    assert stopped_at == len(metrics(folder))

    last_step = stopped_at + 15
    planned(f"{line} tokens={last_step * 8 * 64 / 1000}k", f"mounts=runs:{folder.parent}")
    assert [pod.wait(180) for pod in start_pods()] == [0, 0]
    lines = metrics(folder)
    assert [line["step"] for line in lines] == list(range(1, last_step + 1))
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
