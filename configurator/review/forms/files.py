"""Telling the YAML forms from one another, and from recipes and experiment files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from configurator.errors import InputError, named_in, shown
from configurator.files.manifest import RECIPE_NAME
from configurator.files.reading import (
    check_yaml_size,
    path_exists,
    read_text,
    read_unresolved_yaml,
)

if TYPE_CHECKING:
    from configurator.shell.launch_line import Launched

RUN_CONFIG_NAME = "run_config.yaml"
FLAGS, BRIDGE, NEMO = "flags", "bridge", "nemo"
# A form's file has all of its patterns. The text is searched, so that a broken file is still known.
_MARKS = {
    FLAGS: (r"^MODEL_ARGS *:",),
    BRIDGE: (r"_target_\W+megatron\.(bridge|hub)\.", r"^model *:"),
    NEMO: (
        r"^(trainer|training) *:",
        r"^ *trainer *:",
        r"^ *model *:",
        r"\b(micro_batch_size|tensor_model_parallel_size|encoder_seq_length|restore_from_path) *:",
    ),
}


def saved_config_in(path: Path) -> Path:
    """Return the run_config.yaml of a Bridge checkpoint or of the last in a folder, or `path`."""
    if path_exists(f"{path}/{RECIPE_NAME}") or not path_exists(f"{path}/."):
        return path
    files = [*sorted(path.glob(f"iter_*/{RUN_CONFIG_NAME}")), *path.glob(RUN_CONFIG_NAME)]
    return files[-1] if files else path


def form_of(path: Path) -> str | None:
    """Return the form of a YAML file, or None if it has none of them."""
    try:
        text = read_text(path) if path.suffix.lower() in (".yaml", ".yml") else ""
    except InputError:
        return None
    if re.search(r"^format *:", text, re.MULTILINE):  # a file of ours
        return None
    found = (x for x in _MARKS if all(re.search(mark, text, re.MULTILINE) for mark in _MARKS[x]))
    return next(found, None)


def _with_repeats(path: Path) -> dict[str, Any]:
    """Read a file in which a flag may be given twice. The last wins, as on the command line."""
    try:
        check_yaml_size(text := read_text(path))
        document = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        document = None
    return document if isinstance(document, dict) else read_unresolved_yaml(path)


def read_form(path: Path, form: str, given: Mapping[str, str], release: str | None) -> "Launched":
    # These are slow to import, and each command looks at its files with `form_of`.
    from configurator.review.forms.bridge_config import read_bridge_config
    from configurator.review.forms.flags_yaml import read_flags_yaml
    from configurator.review.forms.nemo_config import read_nemo_config

    document = _with_repeats(path) if form == FLAGS else read_unresolved_yaml(path)
    with named_in(shown(path, 200)):
        if form == FLAGS:
            return read_flags_yaml(path, document, given)
        if form == BRIDGE:
            return read_bridge_config(document, release)
        return read_nemo_config(document, given, release)
