"""Every way to install the package, from a clone with symlinks and from one without."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.test_package import ROOT, pip_of_new_environment, run

pytestmark = pytest.mark.slow

SOURCES = ("configurator", "conf", "recipes")
BUILD = "from setuptools import build_meta; build_meta.build_{}('dist')"


def cloned(folder, *, symlinks):
    origin = folder / "origin"
    for name in SOURCES:
        junk = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, origin / name, symlinks=True, ignore=junk)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, origin)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
        run("git", *step, cwd=origin)
    run("git", "clone", "--config", f"core.symlinks={symlinks}", "origin", "clone", cwd=folder)
    return folder / "clone"


def built(kind, source):
    run(sys.executable, "-c", BUILD.format(kind), cwd=source)
    return next(source.glob("dist/*.whl" if kind == "wheel" else "dist/*.tar.gz"))


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_wheel_holds_every_source_file_also_by_way_of_an_sdist(tmp_path, symlinks):
    clone = cloned(tmp_path, symlinks=symlinks)
    tracked = run("git", "ls-files", *SOURCES, cwd=clone).split()
    inside = {x if x.startswith("configurator/") else f"configurator/{x}" for x in tracked}
    with tarfile.open(built("sdist", clone)) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    for source in (clone, *tmp_path.glob("sdist/*")):
        with zipfile.ZipFile(built("wheel", source)) as wheel:
            names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert names == inside - {"configurator/conf", "configurator/recipes"}


@pytest.mark.parametrize("how", [[], ["--editable"]], ids=["copied", "editable"])
def test_a_clone_without_symlinks_installs_and_plans(tmp_path, monkeypatch, how):
    clone = cloned(tmp_path, symlinks=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    pip, python = pip_of_new_environment(tmp_path), tmp_path / "env/bin/python"
    run(*pip, "install", "--no-compile", *how, clone, cwd=tmp_path)
    job = ("model=gpt3_tiny", "cluster=dgx-h100", "format=json")
    for command, folder in (
        ([python.with_name("configure")], tmp_path),
        ([python, "-m", "configurator"], clone if how else tmp_path),
    ):
        plan = json.loads(run(*command, *job, cwd=folder))
        assert Path(folder, plan["candidates"][0]["recipe"]).is_file()
    for name in ("conf", "recipes"):
        assert subprocess.run([python, "-c", f"import {name}"], cwd=python.parent).returncode
