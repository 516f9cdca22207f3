"""The package as it is installed, and the shape of its code."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import configurator

ROOT = Path(__file__).parent.parent
PACKAGE = Path(configurator.__file__).parent

USED_BY_ALL = ("errors", "fields", "recipes")
# What each part may import besides those. "a.b" allows only that module of a part.
MAY_IMPORT = {
    "errors": "",
    "fields": "",
    "secrets": "",
    "recipes": "secrets",
    "files": "",
    "chats": "files",
    "blocks": "",
    "sizing": "blocks",
    "layouts": "blocks",
    "cost": "blocks files layouts sizing",
    "megatron": "blocks.ops layouts sizing",
    "huggingface": "files sizing",
    "measurements": "blocks.lora_targets cost files huggingface layouts "
    "megatron.layer_patterns sizing",
    "engines": "blocks.ops chats cost files huggingface layouts megatron",
    "launchers": "engines files layouts megatron.releases secrets",
    "shell": "files",
    "review": "engines files huggingface.reading launchers layouts megatron secrets shell",
    "planning": "chats cost engines files huggingface launchers layouts megatron.releases "
    "review sizing",
    "tune": "cost engines files launchers layouts measurements megatron planning review "
    "shell.launch_line",
    "report": "blocks.lora_targets cost engines files launchers layouts megatron.releases "
    "planning sizing tune",
    # It ends by comparing the run with the plan's prediction.
    "train": "chats cost.calibration files huggingface megatron planning.initial_weights "
    "planning.ranking planning.schedules report.progress",
    "examples": "",
    "cli": "cost engines files huggingface launchers layouts measurements megatron planning "
    "report review secrets shell.launch_line sizing train tune",
    "conf": "cli",
    "api": "cli files planning",
    "__main__": "cli",
}
ONLY_IMPORTED_BY = {
    "hydra": ["cli"],
    "omegaconf": ["cli", "api"],
    "rich": ["report"],
    "torch": ["train", "examples"],
    "deepspeed": ["examples"],
    "lightning": ["examples"],
    "tree_sitter": ["shell"],
    "matplotlib": ["report"],
    "jinja2": ["report"],
    "botocore": [],
    "kubeflow_trainer_api": [],
}


def imports_of(part):
    for file in [*PACKAGE.glob(f"{part}.py"), *(PACKAGE / part).rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_is_listed_and_may_import_only_earlier_ones():
    parts = {path.stem for path in PACKAGE.iterdir() if path.suffix in ("", ".py")}
    assert parts - {"__init__", "__pycache__"} == set(MAY_IMPORT)
    for number, allowed in enumerate(MAY_IMPORT.values()):
        assert {name.split(".")[0] for name in allowed.split()} <= set(list(MAY_IMPORT)[:number])


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_just_what_is_listed(part):
    allowed, used = set(MAY_IMPORT[part].split()), set()
    for package, *inner in imports_of(part):
        assert part in ONLY_IMPORTED_BY.get(package, [part])
        if package == "configurator" and inner[0] not in (part, *USED_BY_ALL):
            used.add(inner[0] if inner[0] in allowed else ".".join(inner[:2]))
    assert used == allowed


def test_the_tests_mirror_the_source():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert folders == {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"conf"}


def test_planning_spells_no_flag_of_megatron():
    files = list((PACKAGE / "planning").glob("*.py"))
    flags = {x.name: re.findall(r"(?<![\w-])--[a-z\"]\S*", x.read_text("utf-8")) for x in files}
    assert files and not any(flags.values()), flags


def test_the_public_names_are_these():
    assert set(configurator.__all__) == {
        *("calculate_model_size", "derive_shape", "estimate_training_time"),
        *("modify_cfg", "why_illegal", "plan", "Candidate", "Plan", "Shape"),
        *("plan_config", "read_recipe", "write_job"),
        *("ConfiguratorError", "InputError", "NoPlanError"),
    }


def run(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip_of_new_environment(folder):
    """Make the empty environment `env`, and return the command that installs into it."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    return (*pip, "--python", folder / "env/bin/python")


@pytest.fixture
def clone(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "generated", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=junk)


@pytest.mark.slow
def test_the_readmes_first_command_plans_and_a_missing_extra_is_named(clone):
    first = re.search(r"```bash\n(.*)\n", (ROOT / "README.md").read_text(encoding="utf-8"))[1]
    assert "Recipe: " in run("bash", "-c", first, cwd=clone)
    command = [clone / ".venv/bin/configure", "model=gpt3_tiny", "report=true"]
    refused = subprocess.run(command, cwd=clone, capture_output=True, text=True)
    assert refused.returncode and ".[report]" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_plans_in_an_unrelated_folder(source, clone, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    pip = pip_of_new_environment(tmp_path)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", clone, cwd=tmp_path)
        run(*pip, "install", "--no-compile", *tmp_path.glob("dist/*.whl"), cwd=tmp_path)
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        for step in (["init"], ["add", "."], [*identity, "commit", "--message", "Copy"]):
            run("git", *step, cwd=clone)
        run(*pip, "install", "--no-compile", f"git+{clone.as_uri()}", cwd=tmp_path)
    shutil.rmtree(clone)

    for own_folder in ("conf", "recipes"):  # as users have them
        (elsewhere / own_folder).mkdir(parents=True)
    command = (tmp_path / "env/bin/configure", "model=gpt3", "size=7", "gpus=64", "format=json")
    document = json.loads(run(*command, cwd=elsewhere))
    assert (elsewhere / document["candidates"][0]["recipe"]).is_file()
    installed = {path.name for path in tmp_path.glob("env/lib/*/site-packages/*")}
    assert "configurator" in installed and not installed & {"conf", "recipes", "tests", "torch"}
