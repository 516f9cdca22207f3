"""`--help` for each verb, and the hints for what a new user types first."""

import re

import pytest

from configurator.cli.arguments import VERBS, parse_arguments
from configurator.cli.keys import VERB_OPTIONS


@pytest.mark.parametrize("verb", VERBS)
def test_a_verbs_help_has_its_keys_and_an_example_that_parses(configure, verb):
    code, out, _ = configure(f"{verb} --help")
    assert code == 0 and "Presets:" not in out
    assert [key for key in VERB_OPTIONS.get(verb, ()) if f"\n  {key}" not in out] == []
    example = re.search(rf"^  configure ({verb}( \S+)+)", out, re.M)[1]
    assert parse_arguments(example.split()).verb == verb
    assert f"\n  {verb} " in configure("--help").out


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("help", "See configure --help."),
        ("tune help", "See configure tune --help."),
        ("plan model=gpt3", "Planning needs no command"),
        ("convert run", "Write checkpoint=run."),
        ("export job", "Write recipe=job."),
        ("model=gpt3 gpu=8", "write gpus=8."),
    ],
)
def test_a_first_mistake_gets_a_hint(configure, line, hint):
    code, _, err = configure(line)
    assert code == 2 and hint in err
