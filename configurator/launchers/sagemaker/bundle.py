"""The source bundle: launch.sh and its files, the entry point, and this package."""

import gzip
import io
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from configurator import recipes
from configurator.engines.command import RECIPE_NAME, Command
from configurator.errors import named_in, shown
from configurator.files.reading import path_exists, read_text, user_path
from configurator.files.recipe_file import recipe_text
from configurator.launchers import torchrun
from configurator.launchers.sagemaker.entry_point import OWN_DISKS
from configurator.megatron.releases import NEWEST
from configurator.recipes.hardware import CONF_FOLDER
from configurator.recipes.schema import Recipe

ENTRY_POINT = "entry_point.py"
_HERE = Path(__file__).parent
_PACKAGE_SUFFIXES = (".py", ".yaml", ".json", ".txt")
# The toolkit installs what the image lacks of these. Torch, and all that is built against it or
# comes as a checkout, is the image's.
_OURS = ("hydra-core>=1.3.2,<1.4", "numpy>=1.24", "omegaconf>=2.3,<2.4", "pyyaml>=6", "rich>=13")
_FOR_EXAMPLES = ("numpy>=1.24", "transformers>=5,<6")
REQUIREMENTS = {
    "megatron-core": (
        *_OURS,
        "chardet>=7.8,<8",
        f"megatron-core>={{release}},<={NEWEST}",
        "psutil",
        "safetensors",
        "transformers>=4.57",
    ),
    "deepspeed": (*_FOR_EXAMPLES, "deepspeed==0.20.3"),
    "lightning": (*_FOR_EXAMPLES, "lightning>=2.6,<3", "jsonargparse[signatures]"),
}


def _own_script(recipe: Recipe) -> str | None:
    return None if recipe.launch.engine == "megatron-core" else recipe.launch.entrypoint


def requirements(recipe: Recipe) -> Sequence[str]:
    """Return what the toolkit installs. A user's script runs with the versions of its image."""
    lines = () if _own_script(recipe) else REQUIREMENTS.get(recipe.launch.engine, ())
    return [line.format(release=recipe.launch.megatron) for line in lines]


def _local_script(recipe: Recipe) -> str | None:
    """Return the user's script if it is to be bundled. An absolute path is in the image."""
    script = _own_script(recipe)
    return script if script and not script.startswith("/") else None


def script_refusals(recipe: Recipe) -> list[str]:
    script = _local_script(recipe)
    if script is None or (path_exists(script) and user_path(script).is_file()):
        return []
    return [
        f"entrypoint={shown(script, 200)}: there is no such file to put into the bundle. "
        "Name one here, or by its absolute path one in the image"
    ]


def with_bundled_script(recipe: Recipe) -> tuple[Recipe, dict[str, str]]:
    """Return the recipe with its script moved to script/ in the bundle, and that file."""
    if (script := _local_script(recipe)) is None:
        return recipe, {}
    name = f"script/{Path(script).name}"
    with named_in("entrypoint"):
        text = read_text(user_path(script))
    return replace(recipe, launch=replace(recipe.launch, entrypoint=name)), {name: text}


def bundle(
    recipe: Recipe, command: Command, script: Mapping[str, str], comments: Sequence[str]
) -> bytes:
    if "PYTHONPATH" in command.env:  # it replaces the one that the entry point sets
        ours = (".", OWN_DISKS) if recipe.cluster.nodes > 1 else (".",)
        command = replace(command, python_path=(*command.python_path, *ours))
    # Without `on_one_node`, since this package is on the path but its command is not installed.
    texts = torchrun.node_files(replace(command, on_one_node=None), recipe.cluster, comments)
    texts |= {**script, RECIPE_NAME: recipe_text(recipe, comments)}
    if lines := requirements(recipe):
        texts["requirements.txt"] = "".join(f"{line}\n" for line in lines)
    sources = {
        ENTRY_POINT: _HERE / "entry_point.py",
        f"{OWN_DISKS}/sitecustomize.py": _HERE / "own_disks.py",
        **_package_files(),
    }
    files = {name: text.encode() for name, text in texts.items()}
    return _archive(files | {name: path.read_bytes() for name, path in sources.items()})


def _package_files() -> dict[str, Path]:
    # In a clone the last two are links, which rglob does not follow.
    folders = {
        "configurator": _HERE.parent.parent,
        "configurator/conf": CONF_FOLDER,
        "configurator/recipes": Path(recipes.__file__).parent,
    }
    return {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in folder.rglob("*")
        if path.suffix in _PACKAGE_SUFFIXES
    }


def _archive(files: Mapping[str, bytes]) -> bytes:
    """Return a reproducible tar.gz, without timestamps or owners."""
    buffer = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=buffer, mode="wb", compresslevel=1, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for name, content in sorted(files.items()):
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755 if content[:2] == b"#!" else 0o644
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
