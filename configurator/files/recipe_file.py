"""The recipe file: plain YAML, complete, and the same bytes on any machine."""

import functools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml

from configurator.errors import InputError
from configurator.fields import MissingFieldError, from_mapping, stored_fields
from configurator.files.reading import (
    EXPONENT_FLOAT,
    escape_interpolations,
    map_text,
    path_exists,
    read_yaml,
    take_format,
)
from configurator.recipes.kernels import kernels_of, with_only_own_kernels
from configurator.recipes.schema import MEGATRON_RELEASES, Recipe, release_named

FORMAT = 1
_AXES_AMONG_KERNELS = ("loss", "dispatcher")  # where files have them that predate their search


class _Dumper(yaml.SafeDumper):
    def represent_list(self, data: Iterable[Any]) -> yaml.SequenceNode:
        on_one_line = all(isinstance(item, int) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=on_one_line)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every line break and control character as it is.
        style = None if data.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FLOAT, list("-+0123456789"))


def yaml_text(values: dict[str, Any]) -> str:
    return unresolved_yaml_text(map_text(values, escape_interpolations))


def unresolved_yaml_text(values: Any) -> str:
    """Return YAML in which `${...}` is an interpolation."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def comment_lines(lines: Sequence[str]) -> str:
    """Return lines as YAML or shell comments, with unprintable characters replaced."""
    printable = (re.sub(r"[^ -~]", lambda m: m[0] if m[0].isprintable() else "?", x) for x in lines)
    return "".join(f"# {line}".rstrip() + "\n" for line in printable)


@functools.lru_cache(maxsize=32)
def _section_text(name: str, values_json: str) -> str:
    """Return a section as YAML. It is cached, since candidates differ mostly in layout."""
    return yaml_text({name: json.loads(values_json)})


def recipe_text(recipe: Recipe, comments: Sequence[str] = ()) -> str:
    sections = {**vars(recipe), "kernels": stored_fields(kernels_of(recipe))}
    sections["launch"] = launch = stored_fields(recipe.launch)
    head = comment_lines(comments) + f"format: {FORMAT}\nmegatron: {launch.pop('megatron')}\n"
    texts = (
        _section_text(name, json.dumps(x, default=stored_fields))
        for name, x in sections.items()
        if x
    )
    return "\n".join([head, *texts])


def read_recipe(path: Path) -> Recipe:
    """Read a recipe file, or the recipe.yaml in a folder."""
    if path.suffix == ".sh":
        raise InputError(
            f"{path}: is a launch script. Name a recipe.yaml; configure export recipe=SCRIPT "
            "makes one."
        )
    values = read_yaml(path := path / "recipe.yaml" if path_exists(f"{path}/recipe.yaml") else path)
    take_format(values, path, "recipe", FORMAT)
    try:
        release = release_named(values.pop("megatron", MEGATRON_RELEASES[0]))
        if isinstance(values.get("launch"), dict):
            values["launch"] = {"megatron": release, **values["launch"]}
        values["kernels"] = kernels = values.get("kernels") or {}
        if isinstance(kernels, dict) and isinstance(layout := values.get("layout"), dict):
            layout |= {axis: kernels.pop(axis) for axis in _AXES_AMONG_KERNELS if axis in kernels}
        return with_only_own_kernels(from_mapping(Recipe, values))
    except InputError as error:
        cut_short = " Is the file complete?" if isinstance(error, MissingFieldError) else ""
        raise InputError(f"{path}: {error}{cut_short}") from None
