import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from configurator.files.comments import with_comments_of
from configurator.files.recipe_file import recipe_text
from configurator.recipes import gpt3, mixtral

OURS = re.compile("# Made by")
OLD = recipe_text(mixtral.pretrain_recipe(), ["Made by: a"]).splitlines()
NEW = recipe_text(gpt3.pretrain_recipe(), ["Made by: b"])


def test_comments_stay_at_their_keys():
    old = "# Made by: a\n# mine\na:\n  # why\n  x: 'b # c'  # so\nb:\n  x: 1\n  gone: 2 # lost\n"
    new = "# Made by: b\na:\n  new: 0\n  x: d\nb:\n  x: 1\n"
    expected = "# Made by: b\n# mine\na:\n  new: 0\n  # why\n  x: d  # so\nb:\n  x: 1\n# lost\n"
    assert with_comments_of(old, new, OURS) == expected


@pytest.mark.slow
@given(st.dictionaries(st.integers(1, len(OLD) - 1), st.booleans(), max_size=8))
def test_no_comment_is_lost_and_no_value_changes(places):
    lines = list(OLD)
    for number, is_beside in places.items():
        comment = f"# it's <{number}>: [x"
        lines[number] = f"{lines[number]} {comment}" if is_beside else f"{comment}\n{lines[number]}"
    merged = with_comments_of("\n".join(lines), NEW, OURS)
    assert yaml.safe_load(merged) == yaml.safe_load(NEW)
    assert all(merged.count(f"<{number}>") == 1 for number in places)
    assert with_comments_of(merged, NEW, OURS) == merged
