"""SageMaker's real toolkit on loopback hosts, with a folder in place of S3."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.processes import ENV

TOOLKIT = Path(__file__).parents[2] / ".venv/sagemaker-toolkit"


def channels_of(request):
    channels = request.get("InputDataConfig", [])
    return {x["ChannelName"]: x["DataSource"]["S3DataSource"]["S3Uri"] for x in channels}


def in_s3(uri):
    return Path("s3", uri.removeprefix("s3://"))


def download(uri, folder):
    """What SageMaker does with an S3 prefix."""
    parent, _, start = uri.rpartition("/")
    folder.mkdir(parents=True)
    for file in in_s3(parent).rglob("*"):
        if file.is_file() and str(name := file.relative_to(in_s3(parent))).startswith(start):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / name)


def prepare_host(request, base, host, hosts):
    """An instance's /opt/ml. The toolkit takes the bundle from a file as it would from S3."""
    for folder in ("input/config", "model", "output/data", "tmp"):
        (base / folder).mkdir(parents=True)
    for name, uri in channels_of(request).items():
        download(uri, base / "input/data" / name)
    download(request["CheckpointConfig"]["S3Uri"], base / "checkpoints")
    source = {"sagemaker_submit_directory": json.dumps(str(Path("job/sourcedir.tar.gz").resolve()))}
    for name, values in {
        "hyperparameters": request["HyperParameters"] | source,
        "inputdataconfig": {name: {"TrainingInputMode": "File"} for name in channels_of(request)},
        "resourceconfig": {"current_host": host, "hosts": hosts, "network_interface_name": "lo"},
    }.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(values))
    (base / "empty").touch()
    return {
        **request.get("Environment", {}),
        "PATH": ENV["PATH"],
        "PYTHONPATH": str(TOOLKIT),
        "SAGEMAKER_BASE_DIR": str(base),
        **dict.fromkeys(("HOME", "TMPDIR"), str(base / "tmp")),
        **dict.fromkeys(("OMP_NUM_THREADS", "PIP_NO_INDEX", "HF_HUB_OFFLINE"), "1"),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "dummy"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), str(base / "empty")),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
    }


def kill_what_is_left(process):
    """torchrun puts the ranks into sessions of their own."""
    import psutil

    if process.poll() is None:
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                child.kill()
        process.kill()
        process.wait()


def run_job(request, name, **image_env):
    """The real toolkit on each host, with no folder shared. Gives the hosts' folders."""
    hosts = [f"127.0.0.{n + 1}" for n in range(request["ResourceConfig"]["InstanceCount"])]
    bases, processes = [Path(name, host).resolve() for host in hosts], []
    with ExitStack() as cleanup:
        for host, base in zip(hosts, bases, strict=True):
            env = prepare_host(request, base, host, hosts) | image_env
            # Loaders make sockets there, and a socket's path may have only 107 bytes.
            short = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "tmp")
            short.symlink_to(env["TMPDIR"])
            env["TMPDIR"] = str(short)
            log = cleanup.enter_context((base / "log").open("w"))
            command = [sys.executable, TOOLKIT / "bin/train"]
            processes.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            cleanup.callback(kill_what_is_left, processes[-1])
        for process, base in zip(processes, bases, strict=True):
            assert process.wait(timeout=300) == (base / "output/failure").exists()
    return bases


def upload(bases, folder, uri):
    for base in bases:
        assert (base / "output/success").exists(), (base / "log").read_text()[-5000:]
        shutil.copytree(base / folder, in_s3(uri), dirs_exist_ok=True)
