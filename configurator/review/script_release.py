"""The release of Megatron that a script or a log is read as."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

from configurator.errors import shown
from configurator.megatron.architecture_settings import INDEXER_VARIANT
from configurator.megatron.known_flags import (
    flags_of_any_release,
    gone_flags,
    known_flags,
    oldest_release,
)
from configurator.megatron.releases import (
    ENTRY_SCRIPTS,
    NEWEST,
    OLDEST,
    at_least,
    entry_script,
    releases_before,
    releases_from,
    series,
)
from configurator.recipes.schema import MEGATRON_RELEASES
from configurator.review import hybrids
from configurator.review.attention import INDEXER_BUILT_SINCE, VARIANT
from configurator.shell.launch_line import Launched, Word, text_of


def _release_of_names(arguments: Iterable[str]) -> str:
    """Return the oldest release among those that have the most of these arguments."""
    names = set(arguments) & {known.dest for known in flags_of_any_release().values()}
    return max(
        MEGATRON_RELEASES,
        key=lambda release: len(names & {known.dest for known in known_flags(release).values()}),
    )


def moved_script(entry: str) -> str | None:
    """Return the end of an entry script's path, if it is where only later releases have it."""
    paths = {entry_script(x, NEWEST) for x in ENTRY_SCRIPTS} - set(ENTRY_SCRIPTS.values())
    return next((path for path in paths if f"/{entry}".endswith(f"/{path}")), None)


def _later_parts(entry: str, words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the first release of what a script has beside its flags' names, the latest first."""
    values = [word.rpartition("=")[2] for word in (PurePosixPath(entry).name, *words)]
    parts = [(since, x) for x in values if (since := hybrids.first_release_of(x)) != OLDEST]
    if values[0] in hybrids.STOCK_SCRIPTS and not any(x.startswith("--spec") for x in words):
        parts.append((hybrids.DEFAULT_SPEC_SINCE, "a default for --spec"))
    if (VARIANT, INDEXER_VARIANT) in itertools.pairwise(words):
        parts.append((INDEXER_BUILT_SINCE, "sparse attention"))
    if moved := moved_script(entry):
        releases = (
            x for x in MEGATRON_RELEASES for y in ENTRY_SCRIPTS if entry_script(y, x) == moved
        )
        parts.append((next(releases), moved))
    return sorted(parts, key=lambda part: len(releases_from(part[0])))


def _release_of_script(launched: Launched) -> tuple[str, str]:
    """Return the oldest release that suits a script, and what the one before it lacks."""
    words = list(map(text_of, launched.words))
    release = oldest_release(words)
    for since, what in _later_parts(text_of(launched.entry_point or "").strip("\"'"), words):
        first = releases_from(since)[0]
        if not at_least(release, first) and not gone_flags(words, first):
            return first, what
    if release == OLDEST:
        return release, ""
    still_gone, previous = gone_flags(words, release), releases_before(release)[-1]
    return release, next(x for x in gone_flags(words, previous) if x not in still_gone)


def release_of_settings(names: Iterable[str], words: tuple[Word, ...]) -> str:
    """Return the oldest release that knows a config's names and takes the flags made from it."""
    lower_bounds = (_release_of_names(names), _release_of_script(Launched("flags", words=words))[0])
    releases = min(map(releases_from, lower_bounds), key=len)
    return min(releases, key=lambda release: len(gone_flags(map(text_of, words), release)))


def assumed_release(launched: Launched) -> tuple[str, str]:
    """Return the release that the flags or the logged arguments suit, and a note that says so."""
    if launched.kind == "log":
        release = _release_of_names(launched.logged)
        reason = "going by the names of its arguments"
    else:
        release, lacking = _release_of_script(launched)
        reason = "the oldest that has its flags"
        if lacking:
            reason = f"since {series(releases_before(release)[-1])} lacks {shown(lacking)}"
    return release, f"Megatron-LM is taken to be {series(release)}, {reason}; megatron= sets it."
