"""The docs' commands and Python blocks run as printed, links resolve, and every key is listed."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from configurator.cli.arguments import VERBS
from configurator.cli.keys import SELECTORS, config_key, path_fields
from configurator.train.supervisor import free_port
from tests.support.processes import ENV
from tests.train.test_data import VOCABULARY, write_tokenizer

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PAGES = [ROOT / "data/README.md", *sorted((ROOT / "examples").glob("*/README.md"))]
# Commands outside console blocks, by their start, and who runs them or why nobody can.
ELSEWHERE = {
    "python3 -m venv": "test_package.py",
    "scripts/test": ".ci/run",
    "sbatch job/job.sbatch": "test_slurm.py",
    "aws ": "it needs an account; test_sagemaker.py checks the request and runs the bundle",
    "kubectl ": "it needs a cluster; test_kubeflow.py checks the manifest and runs its command",
    "MASTER_ADDR=node0 NODE_RANK=0 job/launch.sh --dry-run": "Bridge installs only with GPUs",
    "python -m configurator.train.repair": "test_checkpoints.py",
    "python3 job/convert_weights.py": "test_init.py",
    "python scripts/": "each takes minutes or a GPU; other tests run the functions that they call",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    """Each with the output that is printed below it."""
    form = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
    return [found for block in blocks(page, "console") for found in form.findall(block)]


def is_printed_as(output, printed):
    """In the docs, a line of three dots stands for one or more lines that are left out."""
    parts = re.split(r"^\.\.\.\n", printed, flags=re.M)
    return re.fullmatch(r"(?:.*\n)+".join(map(re.escape, parts)), output)


def write_printed_files(page):
    """A block is named after its language, or in a comment on its first line."""
    text = page.read_text(encoding="utf-8")
    named = re.findall(r"```\w+ (\S+)\n(.*?)```", text, re.DOTALL)
    commented = re.findall(r"```\w+\n(# (\S+\.\w+)\n.*?)```", text, re.DOTALL)
    for name, content in [*named, *map(reversed, commented)]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def write_what_a_reader_brings():
    """A small GPT-2 with its tokenizer, and some text."""
    from transformers import GPT2Config, GPT2LMHeadModel

    write_tokenizer(Path("gpt2"), eos_token="<pad>")
    config = GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=len(VOCABULARY))
    GPT2LMHeadModel(config).save_pretrained("gpt2")
    Path("stories.jsonl").write_text((json.dumps({"text": " ".join(VOCABULARY)}) + "\n") * 200)


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if commands(x)], ids=lambda x: x.name)
def test_commands_run_as_printed(page, configure):
    Path("data").symlink_to(ROOT / "data")
    write_printed_files(page)
    Path("train.py").write_text("print('2.5 step/s')")  # for the reader's own
    if any("./gpt2" in command for command, _ in commands(page)):
        write_what_a_reader_brings()
    env = ENV | {"MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    for command, printed in commands(page):
        if re.fullmatch(r"configure (?!t)[^&|$\n]*", command):  # quicker in this process
            code, *output = configure("", *shlex.split(command, comments=True)[1:])
        else:
            done = subprocess.run(["bash", "-c", command], env=env, capture_output=True, text=True)
            code, *output = done.returncode, done.stdout, done.stderr
        assert code == ("exits with 1" in command), (command, *output)
        assert not printed or is_printed_as("".join(output), printed), (command, *output)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_no_command_hides_outside_a_console_block(page):
    scripts = [x for x in blocks(page, "(?:text|bash|sh)") if not x.startswith("# ")]
    starts = r"^(?:configure|pip|python|sbatch|aws|kubectl|\S*launch\.sh|scripts/|[A-Z_]+=).*"
    lines = [line for script in scripts for line in re.findall(starts, script, re.M)]
    assert [line for line in lines if not line.startswith(tuple(ELSEWHERE))] == []


@pytest.mark.parametrize("code", [block for page in PAGES for block in blocks(page, "python")])
def test_python_runs_as_printed(code):
    assert "assert" in code
    exec(code, {})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda x: str(x.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    def exists(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\((?!https:)([^)]+)\)", prose(page))
    assert [link for link in links if not exists(link)] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in prose(readme)] == []


def test_pages_that_the_source_names_exist():
    folders = ("configurator", "recipes", "scripts")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    missing = [
        (source.name, page)
        for source in sources
        for page in re.findall(r"(?<![\w/])docs/[\w-]+\.md", source.read_text(encoding="utf-8"))
        if not (ROOT / page).exists()
    ]
    assert missing == []


def names_in_tables(page):
    rows = re.findall(r"^\|.*", prose(ROOT / "docs" / page), re.M)
    return set(re.findall(r"`([\w.]+)[^`]*`", "\n".join(rows)))


def test_the_reference_lists_every_command_and_key():
    def listed_as(path):
        if path.startswith("cluster.gpu."):
            return path.removeprefix("cluster.gpu.")
        spellings = {"launch.env": "env.NAME", "kernels.fp8_recipe": "fp8_recipe"}
        return spellings.get(path) or config_key(path).removeprefix("training.")

    keys = [listed_as(path) for path in path_fields() if not path.startswith("model.")]
    assert {*VERBS, *SELECTORS, *keys} - names_in_tables("keys.md") == set()


def test_the_reference_lists_every_field_of_a_model():
    paths = [path.split(".") for path in path_fields() if path.startswith("model.")]
    assert {name for path in paths for name in path[1:]} - names_in_tables("models.md") == set()
