"""Whether the launch files in a job's folder still match its recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from configurator.cli.arguments import Setting
from configurator.cli.launch_header import as_exported, export_settings, read_header
from configurator.cli.request_digests import file_digest
from configurator.engines import rules_for
from configurator.engines.command import JOB_FOLDER, RECIPE_NAME, SCRIPT_NAME
from configurator.engines.shipped_fixes import FIXES_FOLDER
from configurator.errors import InputError, shown
from configurator.files.manifest import REQUEST_NAME, Content, generated_names, is_in_manifest
from configurator.files.reading import path_exists
from configurator.files.recipe_file import read_recipe
from configurator.files.request_file import read_request
from configurator.files.writing import is_edited, is_launch_file
from configurator.launchers import launch_files, refusals_of, support_of
from configurator.launchers.kubeflow import MANIFEST_NAME as TRAINJOB_NAME
from configurator.launchers.sagemaker.paths import BUNDLE_NAME
from configurator.launchers.shell import quoted
from configurator.launchers.slurm import SBATCH_NAME
from configurator.layouts.rules import broken_rules
from configurator.recipes.schema import Recipe
from configurator.review.launch_text import (
    bundled_texts,
    differences,
    has_megatron_flags,
    statements,
    text_or_empty,
)

# The files that have a header, each with the launchers that write it. All others come with one.
_LAUNCHERS = {
    SCRIPT_NAME: ("torchrun", "slurm"),
    SBATCH_NAME: ("slurm",),
    TRAINJOB_NAME: ("kubeflow",),
    BUNDLE_NAME: ("sagemaker",),
}
_MISSING = "it is missing"
_ANOTHER_RELEASE = "an older (or newer) release of configure"


class Comparison(NamedTuple):
    problems: Sequence[str] = ()  # without full stops
    notes: Sequence[str] = ()
    stands_for_recipe: bool = False  # a launch file was named that does not list Megatron's flags
    older_script: Path | None = None  # lists the flags that another release chose for this recipe
    kept_script: Path | None = None  # lists flags that were edited on purpose


class _Group(NamedTuple):
    """A file with a header and those that came with it, compared with the recipe."""

    name: str
    files: Sequence[str]
    differences: Mapping[str, Sequence[str]]  # by file
    keys: Sequence[Setting] = ()  # by which an export made them differ from the recipe
    is_left_over: bool = False  # from another launcher than the recipe's
    can_be_written: bool = True


def compare_with_recipe(path: Path) -> Comparison:
    """Compare a job's launch files with those that its recipe leads to now.

    `path` is the folder, its recipe or one launch file. Any other path has no findings.
    """
    is_folder = path_exists(f"{path}/{RECIPE_NAME}")
    folder = path if is_folder else path.parent
    names = [name for name in _LAUNCHERS if _is_from_recipe(folder, name)]
    if not names:
        return Comparison()
    try:
        recipe = read_recipe(folder / RECIPE_NAME)
    except InputError:  # it is reported where it is needed
        return Comparison()

    kept, kept_script = kept_launch_files(folder), None
    names_launch_file = not is_folder and path.name != RECIPE_NAME
    started = {path.name, SCRIPT_NAME} if path.name == SBATCH_NAME else {path.name}
    problems, notes, older_script, is_compared = [], [], None, False
    for name in names:
        try:
            group, skipped = _compared(folder, name, recipe), None
        except InputError as error:  # it holds a script of the user's that is not at hand
            group, skipped = _Group(name, [name], {}), error
        if names_launch_file and started.isdisjoint(group.files):
            continue
        is_compared = True
        if edited := [x for x in kept if x in group.differences]:
            notes.append(
                f"Kept: your {', '.join(edited)}, which differs from what the recipe gives."
            )
            others = {x: lines for x, lines in group.differences.items() if x not in kept}
            group = group._replace(differences=others)
            if name in kept and _lists_flags(folder / name):
                kept_script = folder / name
        if skipped:
            notes.append(f"{shown(folder / name, 200)} was not compared with the recipe: {skipped}")
        elif group.differences and _is_of_another_release(folder, group):
            notes.append(_release_note(folder, group, recipe))
            older_script = folder / name if _lists_flags(folder / name) else older_script
        elif group.differences:
            problems.append(_mismatch(folder, group))
    stands_for_recipe = names_launch_file and is_compared and not _lists_flags(path)
    return Comparison(problems, notes, stands_for_recipe, older_script, kept_script)


def absent_files(folder: Path) -> list[str]:
    """Return the launch files and the request that the manifest lists, and the folder lacks."""
    names = (name for name in generated_names(folder) if name in (*_LAUNCHERS, REQUEST_NAME))
    return [name for name in names if not path_exists(str(folder / name))]


def edited_launch_files(folder: Path) -> list[str]:
    names = dict.fromkeys([*_LAUNCHERS, *filter(is_launch_file, generated_names(folder))])
    return [name for name in names if is_edited(folder, name)]


def kept_launch_files(folder: Path) -> list[str]:
    """Return the edited launch files that were kept, unless they or the recipe have changed."""
    try:
        stored, recipe = read_request(folder), read_recipe(folder / RECIPE_NAME)
    except InputError:
        return []
    kept = stored.kept_files.items() if stored else ()
    return [name for name, digest in kept if digest == file_digest(folder / name, recipe)]


def exported_keys(folder: Path) -> list[Setting]:
    """Return the keys by which an export made the folder's launch files differ from its recipe."""
    found = (export_settings(folder / name) for name in _LAUNCHERS)
    return next(filter(None, found), [])


def is_tuned_for_own_command(folder: Path) -> bool:
    """Return whether the tuner timed the user's own program, so that no file of ours starts it."""
    is_tuned = read_header(folder / RECIPE_NAME).measured is not None
    return is_tuned and not any(_is_from_recipe(folder, name) for name in _LAUNCHERS)


def _lists_flags(path: Path) -> bool:
    return path.name == SCRIPT_NAME and has_megatron_flags(text_or_empty(path))


def _is_from_recipe(folder: Path, name: str) -> bool:
    """Return whether we wrote the file from a recipe, and not for a tuner's `command=`."""
    if not path_exists(str(folder / name)):
        return False
    if name in (SCRIPT_NAME, SBATCH_NAME):
        lines = statements(text_or_empty(folder / SCRIPT_NAME))
        only_starts = all(line.startswith(("export ", "exec ")) for line in lines)
        if lines and only_starts and f"export {JOB_FOLDER}" not in lines:
            return False
    return bool(read_header(folder / name).command) or is_in_manifest(folder, name)


def _compared(folder: Path, name: str, recipe: Recipe) -> _Group:
    """Compare with the recipe, or else with the recipe and the keys that the header records."""
    group = _compared_with(folder, name, recipe)
    if group.differences:
        exported, keys = as_exported(folder / name, recipe)
        if keys:
            return _compared_with(folder, name, exported)._replace(keys=keys)
    return group


def _compared_with(folder: Path, name: str, recipe: Recipe) -> _Group:
    is_left_over = recipe.launch.launcher not in _LAUNCHERS[name]
    if is_left_over:  # it may still start the same job
        recipe = replace(recipe, launch=replace(recipe.launch, launcher=_LAUNCHERS[name][0]))
    reasons = refusals_of(recipe) or broken_rules(recipe, rules_for(recipe))
    if reasons := reasons or list(support_of(recipe).obstacles):
        found = {name: [f"it cannot be written from the recipe as it is: {reasons[0]}"]}
        return _Group(name, [name], found, is_left_over=is_left_over, can_be_written=False)
    expected = launch_files(recipe, ())
    files = [name] if name == SBATCH_NAME else [name, *(x for x in expected if x not in _LAUNCHERS)]
    found = {x: lines for x in files if (lines := _file_differences(folder / x, expected[x]))}
    if name == SBATCH_NAME and not path_exists(str(folder / SCRIPT_NAME)):
        found[SCRIPT_NAME] = [_MISSING]
    return _Group(name, files, found, is_left_over=is_left_over)


def _file_differences(path: Path, expected: Content) -> list[str]:
    if not path_exists(str(path)):
        return [_MISSING]
    if path.suffix == ".py":  # code holds no settings, and an example's is there to be changed
        return []
    if isinstance(expected, str):
        return [f"it {line}" for line in differences(text_or_empty(path), expected)]
    found, lines = bundled_texts(path), []
    for name, text in bundled_texts(expected).items():
        if name in found:
            lines += [f"its {name} {line}" for line in differences(found[name], text)]
        else:
            lines.append(f"it holds no {name} that can be read")
    return lines


def _is_as_written(folder: Path, name: str) -> bool:
    """Return whether nobody edited or deleted the file. An older release may not write it."""
    if path_exists(str(folder / name)):
        return not is_edited(folder, name, since_written=True)
    return not is_in_manifest(folder, name)


def _is_of_another_release(folder: Path, group: _Group) -> bool:
    """Return whether only a change of release explains the differences: nothing was edited."""
    header, of_recipe = read_header(folder / group.name), read_header(folder / RECIPE_NAME)
    # A plan removes earlier launch files, so an export beside its recipe came after it.
    follows_plan = header.is_of_export and of_recipe.is_of_plan
    return (
        group.can_be_written
        and not group.is_left_over
        and not header.is_from_edited_recipe
        and (header.command == of_recipe.command or follows_plan)
        and all(_is_as_written(folder, x) for x in (RECIPE_NAME, group.name, *group.differences))
    )


def _way_out(folder: Path, group: _Group) -> str:
    if group.is_left_over:
        return f"The recipe has another launcher now, so delete {group.name}"
    if not group.can_be_written:
        return f"Correct the recipe, or delete {group.name}"
    words = [f"recipe={folder / RECIPE_NAME}", f"out={folder}", *map(str, group.keys)]
    command = " ".join(["configure export", *map(quoted, words)])
    together = (SCRIPT_NAME, SBATCH_NAME) if group.name in (SCRIPT_NAME, SBATCH_NAME) else ()
    if edited := [x for x in dict.fromkeys([*group.files, *together]) if is_edited(folder, x)]:
        undone = f"undoes any edits to {', '.join(edited)}"
        return f"`{command} overwrite=true` writes it again, and {undone}"
    return f"`{command}` writes it again"


def _release_note(folder: Path, group: _Group, recipe: Recipe) -> str:
    script = recipe.launch.entrypoint
    holds_script = group.name == TRAINJOB_NAME and script and not script.startswith("/")
    other_cause = f", or holds another {shown(script)}" if holds_script else ""
    return (
        f"{shown(folder / group.name, 200)} was written from this recipe by {_ANOTHER_RELEASE}"
        f"{other_cause}. {_way_out(folder, group)}.{_without_fixes(folder / group.name, recipe)}"
    )


def _without_fixes(path: Path, recipe: Recipe) -> str:
    """Return a warning if a Megatron job was written without our fixes, or else nothing."""
    texts = bundled_texts(path).values() if path.name == BUNDLE_NAME else [text_or_empty(path)]
    needs_them = recipe.launch.engine in ("megatron-lm", "bridge") and path.name != SBATCH_NAME
    if not needs_them or any(FIXES_FOLDER in text for text in texts):
        return ""
    return " Do so before it runs again: it can lose optimizer state (docs/checkpoints.md)."


def _cause(folder: Path, group: _Group) -> str:
    if not all(is_in_manifest(folder, name) for name in (RECIPE_NAME, group.name)):
        return f"One of them was edited, or {_ANOTHER_RELEASE} wrote {group.name}."
    names = (RECIPE_NAME, *group.differences)
    if changed := [name for name in names if not _is_as_written(folder, name)]:
        return f"Changed since configure wrote the folder: {', '.join(changed)}."
    return f"It was written from another recipe, or by {_ANOTHER_RELEASE}."


def _mismatch(folder: Path, group: _Group) -> str:
    lines = []
    for name, found in group.differences.items():
        lines.append(f"{shown(folder / name, 200)} does not match {RECIPE_NAME}:")
        lines += [f"    {line}" for line in found]
    return "\n".join([*lines, f"  {_cause(folder, group)} {_way_out(folder, group)}"])
