import hashlib
import json
import os
from pathlib import Path

import pytest

from configurator.errors import InputError
from configurator.files.manifest import MANIFEST_NAME
from configurator.files.writing import write_folder

TINY = "model=gpt3_tiny gpus=4 out=job"


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_our_own_files_are_replaced(configure):
    assert configure(f"{TINY} seed=11").code == 0
    recipe = Path("job/recipe.yaml")
    recipe.write_bytes(recipe.read_bytes().replace(b"\n", b"\r\n"))  # as git may check it out
    assert configure(f"{TINY} seed=22").code == 0
    assert "seed: 22" in recipe.read_text()
    assert os.access("job/launch.sh", os.X_OK)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe.yaml", "launch.sh", "candidates/02-*"])
def test_an_edited_file_is_lost_only_on_request(configure, name):
    assert configure(TINY).code == 0
    [file] = Path("job").glob(name)
    file.write_text("mine")
    before = everything()
    code, _, err = configure(f"{TINY} seed=22")
    assert code == 2 and file.name in err and "overwrite=true" in err
    assert everything() == before
    assert configure(f"{TINY} overwrite=true").code == 0
    assert file.read_text() != "mine"


def test_stale_candidates_go_unless_they_were_edited(configure):
    assert configure(f"{TINY} top=4").code == 0
    [edited] = Path("job/candidates").glob("03-*")
    edited.write_text("mine")
    Path("job/notes.txt").write_text("mine")
    assert configure(f"{TINY} top=1 overwrite=true").code == 0
    assert list(Path("job/candidates").iterdir()) == [edited]
    assert edited.read_text() == Path("job/notes.txt").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("out", ["file", "file/below", f"new/{'x' * 300}"], ids=len)
def test_an_unwritable_out_leaves_nothing(configure, out):
    Path("file").write_text("mine")
    code, stdout, err = configure(f"model=gpt3_tiny out={out}")
    assert (code, stdout) == (2, "") and err.startswith(f"out={out[:20]}")
    assert everything() == {Path("file"): b"mine"}


def test_a_failure_part_way_changes_nothing(tmp_path):
    write_folder(tmp_path, {"a": "old"}, overwrite=False)
    with pytest.raises(InputError, match="cannot be written"):
        write_folder(tmp_path, {"a": "new", f"b/{'x' * 250}": "new"}, overwrite=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_NAME, "a"]
    assert (tmp_path / "a").read_text() == "old"


def test_nothing_outside_out_is_touched(configure):
    Path("outside").write_text("mine")
    Path("job").mkdir()
    Path("job/recipe.yaml").symlink_to("../outside")
    manifest = {"files": {"../outside": [hashlib.sha256(b"mine").hexdigest()]}}
    Path("job", MANIFEST_NAME).write_text(json.dumps(manifest))
    assert configure(TINY).code == 2
    assert configure(f"{TINY} overwrite=true").code == 0
    assert Path("outside").read_text() == "mine"


@pytest.mark.slow
def test_a_damaged_manifest_vouches_for_nothing(configure):
    assert configure(TINY).code == 0
    Path("job", MANIFEST_NAME).write_text("{")
    assert configure(f"{TINY} seed=22").code == 2
    assert configure(TINY).code == 0  # the same bytes lose nothing
