"""Judging a recipe or a script as it stands."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from configurator.cost.calibration import Calibration
from configurator.engines import rules_for
from configurator.launchers import refusals_of
from configurator.layouts.rules import broken_rules
from configurator.planning.fit import MAY_FIT, Fit, fit_of
from configurator.planning.launch_estimate import (
    data_refusals,
    extra_args_effects,
    extra_args_problems,
    init_refusals,
    launched_recipe,
    memory_problems,
    reasons_against,
    script_estimate,
)
from configurator.planning.ranking import Candidate, candidate_of
from configurator.recipes.schema import Recipe

if TYPE_CHECKING:  # reading scripts is no part of most starts
    from configurator.review.imported import Imported


class Verdict(NamedTuple):
    problems: list[str]  # nothing if the recipe is legal and fits
    candidate: Candidate | None  # None if it is illegal


def recipe_fit(candidate: Candidate) -> Fit:
    return fit_of(candidate, extra_args_effects(candidate.recipe))


def judge(recipe: Recipe, calibration: Calibration) -> Verdict:
    if refusals := refusals_of(recipe):  # its command may not exist, or may show a secret
        return Verdict([*refusals, *broken_rules(recipe, rules_for(recipe))], None)
    if problems := reasons_against(recipe):
        return Verdict(problems, None)
    candidate = replace(candidate_of(launched_recipe(recipe), calibration), recipe=recipe)
    too_large = memory_problems(candidate.peak_memory_gib, recipe.cluster)
    if not (too_large and recipe_fit(candidate).verdict == MAY_FIT):
        problems = too_large or extra_args_problems(recipe, calibration)
    # It keeps its candidate, since a run that resumes has no need of its first weights.
    return Verdict([*init_refusals(recipe), *data_refusals(recipe), *problems], candidate)


def judge_script(script: "Imported", calibration: Calibration) -> Verdict:
    """Judge a script by its estimate, which a legal layout gets even where other flags are wrong.

    The problems hold what is too large by that estimate, even if `fit_of` has doubts.
    """
    if script.layout_problems:
        return Verdict(script.problems, None)
    candidate = Candidate(script.recipe, script_estimate(script, calibration))
    too_large = memory_problems(candidate.peak_memory_gib, script.recipe.cluster)
    return Verdict([*script.problems, *too_large], candidate)
