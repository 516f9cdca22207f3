"""Whether a job's recipe still matches its request."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from configurator.cli.request_replay import (
    InputsMissingError,
    Standing,
    as_when_planned,
    standing_of,
)
from configurator.engines.command import RECIPE_NAME
from configurator.errors import ConfiguratorError, shown
from configurator.files.manifest import REQUEST_NAME
from configurator.files.recipe_file import read_recipe
from configurator.files.request_file import read_request
from configurator.launchers.shell import quoted
from configurator.planning.attempts import attempt, days_if_late
from configurator.planning.check import judge
from configurator.planning.differences import LAYOUT, Differences
from configurator.planning.ranking import Candidate, Plan
from configurator.planning.updating import request_for
from configurator.report.recipe_diff import value_text
from configurator.report.tables import approximate, percent

_MOST_FIELDS_SHOWN = 12
_LEAST_GAIN = 0.001


class Findings(NamedTuple):
    problems: Sequence[str] = ()  # without full stops
    notes: Sequence[str] = ()


def compare_with_request(folder: Path) -> Findings:
    """Compare a folder's recipe with what its request leads to now.

    Only an edit is a problem. What another release or machine would plan differently is a note.
    """
    try:
        recipe = read_recipe(folder / RECIPE_NAME)
    except ConfiguratorError:  # it is reported where it is needed
        return Findings()
    name = shown(folder / REQUEST_NAME, 200)
    try:
        if (stored := read_request(folder)) is None:
            return Findings()
        with as_when_planned(stored, folder):
            return _findings(standing_of(stored, recipe, left_out=("report",)), folder)
    except InputsMissingError as error:
        return Findings(notes=[f"{name} was not compared with the recipe: {error}"])
    except ConfiguratorError as error:
        cause = str(error).removeprefix(f"{name}: ").removesuffix(".")
        return Findings([f"{name} can no longer be planned: {cause}"])


def _findings(standing: Standing, folder: Path) -> Findings:
    update = f"configure update {quoted(str(folder))}"
    notes = [f"Kept: {line}." for line in departure_lines(standing.kept_departures)]
    found = standing.departures
    if found and (standing.request_changed or is_hand_edit(standing)):
        lines = [f"{shown(folder / RECIPE_NAME, 200)} does not match its request:"]
        lines += [f"    {line}" for line in departure_lines(found)]
        return Findings(["\n".join([*lines, f"  {way_out(standing, update)}"])], notes)
    if found:
        notes.append(
            "Nothing was edited, but this release or machine would plan it differently: "
            f"{'; '.join(departure_lines(found))}. Plan it again to get that result."
        )
    request = standing.job.request
    problems, own = judge(standing.recipe, request.calibration)
    if problems or own is None:  # `check` reports them
        return Findings(notes=notes)
    if standing.request_changed and (days := days_if_late(request, Plan((own,), 1))):
        late = f"it takes {approximate(days)} days, and its request now has days={request.days:g}"
        return Findings([f"{shown(folder / RECIPE_NAME, 200)}: {late}"], notes)
    return Findings(notes=[*notes, *_faster_layout(standing, own, update)])


def is_hand_edit(standing: Standing) -> bool:
    """Return whether an edit of the recipe may be behind its departures from the request."""
    breaks_pins = any(path.startswith(f"{LAYOUT}.") for path in standing.departures)
    return standing.fields_edited or (standing.layout_edited and breaks_pins)


def departure_lines(found: Differences) -> list[str]:
    lines = [
        f"it has `{path}: {value_text(x.before)}` where the request leads to "
        f"`{value_text(x.after)}`"
        for path, x in found.items()
    ]
    if len(lines) > _MOST_FIELDS_SHOWN + 1:
        lines[_MOST_FIELDS_SHOWN:] = [
            f"it differs in {len(lines) - _MOST_FIELDS_SHOWN} more fields"
        ]
    return lines


def way_out(standing: Standing, update: str) -> str:
    undo = f"`{update} overwrite=true` undoes"
    if not is_hand_edit(standing):
        return f"The request has changed. `{update}` brings the folder up to date"
    if not standing.request_changed:
        return f"The recipe was edited. `{update} keep=true` keeps the edit, and {undo} it"
    return (
        f"The request has changed, and the recipe was edited. `{update} 'keep=[FIELD,...]'` keeps "
        f"those fields, and {undo} all edits"
    )


def _faster_layout(standing: Standing, own: Candidate, update: str) -> list[str]:
    request, recipe = standing.job.request, standing.recipe
    plan = attempt(replace(request_for(recipe, request), top=1))[1]
    gain = own.step_seconds / plan.best.step_seconds - 1 if plan else 0
    if plan is None or gain < _LEAST_GAIN:
        return []
    advice = f"`{update}{' overwrite=true' if standing.has_same_inputs else ''}` switches to it"
    if LAYOUT in standing.stored.kept or standing.layout_edited:
        advice = "The current layout was chosen by hand or by tuning, so it stays"
    elif gain <= request.calibration.tie_share:
        advice = "That is too close to tell apart, so the current layout stays"
    return [f"{plan.best.name} now ranks first, and is predicted {percent(gain)} faster. {advice}."]
