"""The request against botocore's model of the API, and the bundle under the real toolkit."""

import functools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from configurator.launchers.sagemaker import bundle
from configurator.megatron.releases import NEWEST, OLDEST
from configurator.recipes.hardware import shipped_names
from configurator.recipes.schema import ENGINES
from configurator.train.supervisor import free_port
from tests.support.loopback_sagemaker import TOOLKIT, channels_of, in_s3, run_job, upload
from tests.support.processes import metrics

ROOT = Path(__file__).parents[2]
IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/train:1"
SITE = {"role": "arn:aws:iam::123456789012:role/Training", "image": IMAGE, "bucket": "runs"}
CPU = "model=llama_tiny cluster=ml.m5.4xlarge"
INSTANCES = [name for name in shipped_names("cluster") if name.startswith("ml.")]

needs_toolkit = pytest.mark.skipif(
    not (TOOLKIT / "bin/train").exists(), reason="scripts/test installs SageMaker's toolkit"
)


@pytest.fixture
def attempt(configure):
    def run(line, **settings):
        words = (f"{key}={value}" for key, value in (SITE | settings).items())
        return configure(f"{line} launcher=sagemaker out=job", *words)

    return run


@pytest.fixture
def request_of(attempt):
    def run(line, **settings):
        result = attempt(f"{line} top=1", **settings)
        assert result.code == 0, result.err
        return json.loads(Path("job/request.json").read_text())

    return run


def bundled():
    with tarfile.open("job/sourcedir.tar.gz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


@functools.cache
def request_shape():
    from botocore.loaders import Loader
    from botocore.model import ServiceModel

    model = ServiceModel(Loader().load_service_model("sagemaker", "service-2"))
    return model.operation_model("CreateTrainingJob").input_shape


def beyond_limits(value, shape):
    """The maximums, patterns and enums, which botocore's validator leaves to the service."""
    if shape.type_name == "structure":
        return [x for key in value for x in beyond_limits(value[key], shape.members[key])]
    limits, parts = shape.metadata, []
    size = value if isinstance(value, int) else len(value)
    broken = size > limits.get("max", size) or value not in limits.get("enum", [value])
    broken |= "pattern" in limits and not re.fullmatch(limits["pattern"], value)
    if shape.type_name == "list":
        parts = [(item, shape.member) for item in value]
    elif shape.type_name == "map":
        parts = [*((x, shape.key) for x in value), *((x, shape.value) for x in value.values())]
    return [shape.name] * broken + [x for part in parts for x in beyond_limits(*part)]


def faults_of(request):
    from botocore.validate import ParamValidator

    report = ParamValidator().validate(request, request_shape()).generate_report()
    return [report] if report else beyond_limits(request, request_shape())


@pytest.mark.slow
def test_every_instance_gives_a_request_that_the_api_takes(request_of):
    for name in INSTANCES:
        request = request_of(f"model=llama_tiny cluster={name} gpus=8 tp=1 pp=1 cp=1 mbs=1")
        node = yaml.safe_load((ROOT / f"conf/cluster/{name}.yaml").read_text())["gpus_per_node"]
        assert faults_of(request) == []
        assert request["ResourceConfig"]["InstanceType"] == name
        assert request["ResourceConfig"]["InstanceCount"] * node == 8
        backend = "gloo" if name.startswith("ml.m5") else "nccl"
        assert json.loads(request["HyperParameters"]["backend"]) == backend


@pytest.mark.slow
def test_a_request_at_every_limit_passes_and_one_beyond_would_not(request_of):
    data = ",".join(f"1,s3://data/{number:01000}" for number in range(2))
    data += "".join(f",1,s3://data/{number}" for number in range(18))
    request = request_of(
        CPU, job_name="j" * 63, image="i" * 255, time_limit="28d", data=f"[{data}]"
    )
    assert faults_of(request) == [] and len(channels_of(request)) == 20
    for change in (
        {"TrainingJobName": "j" * 64},
        {"RoleArn": "this-is-not-the-arn-of-a-role"},
        {"ResourceConfig": {"InstanceType": "ml.p5.49xlarge"}},
        {"InputDataConfig": request["InputDataConfig"] * 2},
        {"InputDataConfig": []},
    ):
        assert faults_of(request | change)


@pytest.mark.slow
def test_any_site_is_refused_or_passes_the_api(attempt):
    rng, codes = random.Random(5), set()
    for _ in range(15):
        key = rng.choice(["job_name", "role", "bucket", "checkpoints"])
        start = {"role": SITE["role"], "bucket": "runs/", "checkpoints": "s3://runs/"}.get(key, "")
        text = start + "".join(rng.choices("aZ09-" * 6 + "_. $é", k=rng.choice([3, 9, 64, 1100])))
        code = attempt(f"{CPU} top=1", **{key: f"'{text}'"}).code
        codes.add(code)
        assert code == 2 or faults_of(json.loads(Path("job/request.json").read_text())) == []
    assert codes == {0, 2}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_every_engine_goes_with_it(request_of, engine):
    request = request_of(f"model=llama3_8b cluster=p5 gpus=16 engine={engine}")
    assert faults_of(request) == []
    assert request["Environment"]["FI_PROVIDER"] == "efa"
    definitions = request["AlgorithmSpecification"]["MetricDefinitions"]
    assert "loss" in [metric["Name"] for metric in definitions]
    assert all(re.compile(metric["Regex"]).groups == 1 for metric in definitions)
    script = bundled()["launch.sh"]
    assert b"--nnodes 2" in script
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "-"], input=script, check=True)


def test_missing_settings_are_asked_for_together(configure):
    code, _, err = configure("model=llama_tiny gpu=b200 launcher=sagemaker out=job")
    assert code == 2 and err.count("\n") == 1 and not Path("job").exists()
    assert all(f"{key}=<" in err for key in ("role", "image", "bucket", "cluster"))


@pytest.mark.parametrize(
    ("line", "settings", "said"),
    [
        (CPU, {"job_name": "j" * 70}, "has 70 characters"),
        (CPU, {"role": "Training", "bucket": "No_Bucket"}, "role=Training .*\nbucket=No_Bucket"),
        (CPU, {"time_limit": "29d", "data": "/data/web"}, "28 days.*\ndata=/data/web must be"),
        (CPU, {"tokenizer": "./words", "checkpoints": "/runs"}, "checkpoints=.*\ntokenizer="),
        (CPU, {"data": f"[{','.join(f'1,s3://data/{n}' for n in range(21))}]"}, "21 channels"),
        (CPU, {"engine": "deepspeed", "entrypoint": "mine.py"}, "mine.py: there is no such file"),
        ("model=llama_tiny cluster=p4d gpu=h100", {}, "has gpu=a100-40gb"),
        ("model=llama_tiny cluster=ml.g5.12xlarge gpus_per_node=8", {}, "12xlarge has 4"),
        ("model=llama_tiny cluster=p4d gpu.memory_gib=80", {}, "has 39.38 GiB a GPU"),
        ("model=llama_tiny cluster.instance_type=ml.c5.xlarge", {}, "has no GPU"),
        ("model=llama_tiny cluster.instance_type=p5", {}, "not the name of a SageMaker instance"),
    ],
)
def test_what_sagemaker_cannot_run_is_refused_by_name(attempt, line, settings, said):
    code, _, err = attempt(line, **settings)
    assert code == 2 and re.search(said, err), err
    assert not Path("job").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cluster", "gib"), [("p5", 79.647), ("p4de", 80), ("p4d", 40), ("g5", 22.488)]
)
def test_a_stored_recipe_with_the_memory_that_nvidia_smi_shows_is_taken(
    configure, attempt, cluster, gib
):
    layout = "tp=1 pp=1 cp=1 mbs=1 top=1"
    configure(f"model=llama_tiny cluster={cluster} gpu.memory_gib={gib} {layout} out=stored")
    assert attempt("export recipe=stored").code == 0
    result = attempt(f"model=llama_tiny cluster={cluster} gpu.memory_gib={gib * 1.03} {layout}")
    assert result.code == 2 and "gpu.memory_gib=" in result.err


@pytest.mark.slow
def test_paths_in_s3_become_channels(request_of):
    request = request_of(
        CPU,
        data="[2,s3://data/web.bin,1,s3://data/code/all.jsonl]",
        tokenizer="s3://models/words",
        init="s3://models/base/",
        checkpoints="s3://saved/run-1",
    )
    assert channels_of(request) == {
        "data1": "s3://data/web",
        "data2": "s3://data/code/all.jsonl",
        "tokenizer": "s3://models/words/",
        "init": "s3://models/base/",
    }
    assert request["CheckpointConfig"]["S3Uri"] == "s3://saved/run-1/"
    inside = yaml.safe_load(bundled()["recipe.yaml"])["training"]
    assert inside["data"][0] == {"path": "../input/data/data1/web", "weight": 2}
    assert inside["init"] == "../input/data/init"
    assert "s3://data/web.bin" in Path("job/recipe.yaml").read_text()


@pytest.mark.slow
def test_a_recipe_from_elsewhere_gets_the_instance_with_its_cards(configure, attempt):
    assert configure("model=llama_tiny cluster=dgx-a100 gpus=16 top=1 out=dgx").code == 0
    result = attempt("export recipe=dgx/recipe.yaml")
    assert "ml.p4de.24xlarge" in Path("job/request.json").read_text()
    assert "assumes 1600 Gb/s a node, and there are 400" in " ".join(result.out.split())


@pytest.mark.slow
def test_the_hint_uploads_the_bundle_to_where_the_request_looks(attempt):
    out = attempt(f"{CPU} top=1", bucket="'s3://runs/my $team/'").out
    words = shlex.split(out.rpartition("Next: ")[2])
    request = json.loads(Path(words[-1].removeprefix("file://")).read_text())
    assert tarfile.is_tarfile(words[3]) and words[4].startswith("s3://runs/my $team/llama")
    assert json.loads(request["HyperParameters"]["sagemaker_submit_directory"]) == words[4]


@pytest.mark.slow
def test_the_bundle_holds_no_time_owner_or_path_of_this_machine(request_of):
    request_of(CPU)
    assert Path("job/sourcedir.tar.gz").read_bytes()[3:8] == bytes(5)  # gzip's name and time
    with tarfile.open("job/sourcedir.tar.gz") as archive:
        assert {(x.mtime, x.uid, x.uname) for x in archive} == {(0, 0, "")}
        assert archive.getnames() == sorted(archive.getnames())
    for place in (Path.cwd(), ROOT):
        assert not any(f"{place}/".encode() in content for content in bundled().values())


def test_the_bundle_asks_for_the_versions_that_are_tested():
    project = (ROOT / "pyproject.toml").read_text()
    wanted = [x.format(release=OLDEST) for lines in bundle.REQUIREMENTS.values() for x in lines]
    wanted.remove(f"megatron-core>={OLDEST},<={NEWEST}")
    wanted += [f"megatron-core=={end}" for end in (OLDEST, NEWEST)]
    assert all(re.search(f'"{re.escape(x)}[";]', project) for x in wanted)
    ours = re.findall('"(.*)"', re.search(r"\ndependencies = \[(.*?)\n\]", project, re.S)[1])
    for_training = {x for x in ours if not x.startswith("tree-sitter")}  # configure import's
    assert for_training < set(bundle.REQUIREMENTS["megatron-core"])


@pytest.mark.slow
def test_before_the_time_limit_the_ranks_are_asked_to_stop_and_not_their_parent(tmp_path):
    rank = "trap 'touch saved; exit' TERM; for _ in {1..300}; do sleep 0.1; done"
    (tmp_path / "launch.sh").write_text(f"bash -c {shlex.quote(rank)}\ntouch parent-lived\n")
    code = (
        "import os; from configurator.launchers.sagemaker.entry_point import launch; "
        "assert launch(os.environ, 1) is None"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert (tmp_path / "saved").exists() and (tmp_path / "parent-lived").exists()


def write_corpus(prefix):
    """Megatron's .bin and .idx, written here since its own writer takes seconds to import."""
    import numpy as np

    count, length = 2000, 50  # Megatron-LM hangs on a test split without a document
    prefix.parent.mkdir(parents=True)
    np.random.default_rng(0).integers(0, 1024, count * length).astype("<u2").tofile(f"{prefix}.bin")
    parts = [(1, "<u8"), (8, "u1"), ([count, count + 1], "<u8"), ([length] * count, "<i4")]
    parts += [(np.arange(count) * length * 2, "<i8"), (np.arange(count + 1), "<i8")]
    index = b"".join(np.array(values, kind).tobytes() for values, kind in parts)
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + index)


def two_host_request(request_of, line):
    write_corpus(in_s3("s3://data/my $corpus/web"))
    return request_of(
        f"{CPU} gpus=2 tp=1 pp=2 vpp=1 cp=1 gbs=8 seq=64 tokens=2.048k {line} "
        f"training.checkpoints.every_steps=2 env.MASTER_PORT={free_port()}",
        data="'s3://data/my $corpus/web'",
    )


def losses(base):
    return {record["step"]: record["loss"] for record in metrics(base / "output/data")}


@pytest.mark.slow
@needs_toolkit
def test_the_toolkit_trains_on_two_hosts_and_a_second_job_goes_on(request_of):
    request = two_host_request(request_of, "")
    saved = request["CheckpointConfig"]["S3Uri"]
    # As in AWS's PyTorch images. The other jobs have the toolkit alone.
    framework = "sagemaker_pytorch_container.training:main"
    first = run_job(request, "first", SAGEMAKER_TRAINING_MODULE=framework)
    upload(first, "checkpoints", saved)
    assert list(losses(first[0])) == [1, 2, 3, 4]
    definitions = request["AlgorithmSpecification"]["MetricDefinitions"]
    pattern = next(metric["Regex"] for metric in definitions if metric["Name"] == "loss")
    found = re.findall(pattern, (first[0] / "log").read_text())
    assert list(map(float, found)) == pytest.approx(list(losses(first[0]).values()), abs=1e-4)

    last = in_s3(saved) / "step-0000004"
    parts = [{x.name for x in (base / "model" / last.name).iterdir()} for base in first]
    assert parts[1] and parts[0] ^ parts[1] == {x.name for x in last.iterdir()}

    (last / min(parts[1])).unlink()  # as if the second host had died before its upload
    second = run_job(request, "second")
    upload(second, "model", "s3://model")
    assert losses(second[0]) == pytest.approx({step: losses(first[0])[step] for step in (3, 4)})
    assert [x.name for x in in_s3("s3://model").iterdir()] == [last.name]


@pytest.mark.slow
@needs_toolkit
def test_a_users_script_is_bundled_and_its_error_is_the_failure_reason(request_of):
    Path("my script.py").write_text(
        "import os, sys, configurator\n"
        "sys.exit(f\"{os.environ['NOTE']} from {os.path.relpath(configurator.__file__)}\")\n"
    )
    settings = {"entrypoint": "'my script.py'", "env.NOTE": "'no $luck'"}
    request = request_of(f"{CPU} engine=deepspeed env.MASTER_PORT={free_port()}", **settings)
    assert "requirements.txt" not in bundled()
    reason = (run_job(request, "only")[0] / "output/failure").read_text()
    assert "no $luck from configurator/__init__.py" in reason and len(reason) <= 1024


@pytest.mark.slow
@needs_toolkit
@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM names no checkout")
def test_megatron_lm_indexes_and_saves_on_hosts_that_share_no_folder(request_of):
    checkout = ROOT / os.environ["MEGATRON_LM"]
    request = two_host_request(request_of, f"engine=megatron-lm megatron_path={checkout}")
    upload(run_job(request, "first"), "model", "s3://model")
    assert {x.name[:4] for x in in_s3("s3://model/iter_0000004").glob("*.distcp")} == {
        "__0_",
        "__1_",
    }
