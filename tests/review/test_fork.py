"""A fork's flags, declared once in a file."""

from pathlib import Path

import pytest

from configurator.errors import InputError
from configurator.files.recipe_file import read_recipe
from configurator.review.fork import read_fork
from configurator.shell.allocation import pbs_as_sbatch_words
from tests.review.test_doubts import CASES, MANY_ACTIVATIONS, NO_TOKENIZER, fit
from tests.support.launch_scripts import GPT, imported, write_script

pytestmark = pytest.mark.usefixtures("configure")

FORK = """\
flags:
  --site-launcher:
  --site-logs: {values: 1}
  --site-quiet: {values: 0}
  --chunked-loss: {memory: less}
  --image-name:
  --tp: {means: --tensor-model-parallel-size}
tokenizers:
  HouseTokenizer: 70000
"""


def fork(text=FORK):
    Path("fork.yaml").write_text(text)
    return "fork=fork.yaml"


def test_a_declared_flag_makes_a_forks_job_legal(configure):
    code, _, err = configure("check", CASES / "fork.sh")
    assert (code, "has no flag --site-launcher" in err, "fork=FILE" in err) == (1, True, True)
    code, out, _ = configure("check", CASES / "fork.sh", fork())
    assert (code, "is legal and fits." in out, "32 x h100" in out) == (0, True, True)
    assert "does not cover --site-launcher" in out


def test_a_typo_is_still_a_problem():
    assert "--site-launchr" in imported(write_script(f"{GPT} --site-launchr"), fork()).problems[0]


def test_what_is_declared_is_read():
    flags = (
        f"{NO_TOKENIZER} --tokenizer-type HouseTokenizer --tp 2 --site-logs $LOGS --image-name a"
    )
    job = imported(write_script(flags), fork())
    assert (job.recipe.layout.tp, job.recipe.model.vocab, job.problems) == (2, 70000, [])
    with pytest.raises(InputError, match="flags may be in"):
        imported(write_script(f"{GPT} --site-quiet $MORE"), fork())


def test_a_fork_may_give_one_of_megatrons_flags_more_values():
    flags, declared = f"{GPT} --optimizer ademamix", "flags: {--optimizer: {memory: more}}"
    job = imported(write_script(flags), fork(declared))
    assert (job.problems, job.uncovered) == ([], ("--optimizer",))
    assert fit(flags, fork(declared)).verdict == "may not fit"


def test_a_flag_changes_memory_only_as_declared():
    assert fit(f"{MANY_ACTIVATIONS} --site-launcher mpi", fork()).verdict == "does not fit"
    found = fit(f"{MANY_ACTIVATIONS} --chunked-loss", fork())
    assert (found.verdict, found.needs_unknown_flags) == ("may fit", False)


@pytest.mark.slow
def test_a_plan_from_a_forks_script_keeps_its_flags_and_passes_the_same_check(configure):
    script = write_script(f"{GPT} --site-launcher mpi")
    assert configure(f"recipe={script} out=job top=1", fork()).code == 0
    assert read_recipe(Path("job")).launch.extra_args == ("--site-launcher", "mpi")
    assert configure("check job", script, fork()).code == 0


def test_a_plain_list_of_flags_will_do():
    fork("flags: [--a, --b]")
    assert list(read_fork(Path("fork.yaml")).flags) == ["--a", "--b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flag: [--a]", "neither flags nor tokenizers"),
        ("flags: [a]", "a is no flag"),
        ("flags: --a", "one entry a line"),
        ("flags: {--a: less}", "takes nothing, or memory"),
        ("flags: {--a: {memory: fewer}}", "memory=fewer"),
        ("flags: {--a: {memry: less}}", "Did you mean memory"),
        ("flags: {--a: {means: --num-layer}}", "Did you mean --num-layers"),
        ("tokenizers: {House: many}", "tokenizers.House=many"),
    ],
)
def test_a_wrong_declaration_is_explained(text, message):
    fork(text)
    with pytest.raises(InputError, match=f"fork.yaml: .*{message}"):
        read_fork(Path("fork.yaml"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-l select=4:ncpus=64:ngpus=8", ["--nodes=4", "--gpus-per-node=8"]),
        ("-l walltime=1:00:00,nodes=2:ppn=32:gpus=4", ["--nodes=2", "--gpus-per-node=4"]),
        ("-l select=16", ["--nodes=16"]),
        ("-l select=1:ngpus=8+3:ngpus=4", []),
    ],
)
def test_pbs_asks_for_nodes_and_gpus(line, words):
    assert pbs_as_sbatch_words(f"#!/bin/bash\n#PBS -q main\n#PBS {line}\n") == words
