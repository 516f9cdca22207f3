import dataclasses
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from configurator.errors import InputError
from configurator.fields import patched
from configurator.files.recipe_file import read_recipe, recipe_text

# Never regenerate this file: it stands for the recipes that users have committed.
SAMPLE = Path(__file__).parents[1] / "data" / "recipe-format-1.yaml"
SITE_SAMPLE = SAMPLE.with_name("recipe-format-1-site.yaml")
PIECES = ["${", "}", "\\", "'", '"', ": ", " #", "\n", " ", "1e3", "010", "null", "~", "no", "="]
TEXT = st.lists(
    st.sampled_from(PIECES) | st.characters(exclude_categories=["Cs"], exclude_characters="\0"),
    min_size=1,
    max_size=6,
).map("".join)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in paths}


def edited_sample(name, old, new):
    text = SAMPLE.read_text()
    assert text.count(old) == 1
    Path(name).write_text(text.replace(old, new))


def test_format_1_is_still_read(configure):
    recipe = read_recipe(SAMPLE)
    assert (recipe.model.name, recipe.layout.tp, recipe.layout.pp) == ("llama_tiny", 2, 2)
    assert [(x.path, x.weight) for x in recipe.training.data] == [("web", 0.7), ("books", 0.3)]
    assert configure("check", SAMPLE).code == 0


@pytest.mark.slow
@given(text=TEXT, lr=st.floats(1e-12, 10), seed=st.integers(1, 2**31 - 1))
def test_a_written_recipe_reads_back_equal(tmp_path_factory, text, lr, seed):
    training = {"lr": lr, "seed": seed, "tokenizer": text, "data": [{"path": text, "weight": 2}]}
    launch = {"env": {"ON": text}, "extra_args": [text]}
    recipe = patched(read_recipe(SAMPLE), {"training": training, "launch": launch}, "")
    file = tmp_path_factory.getbasetemp() / "round-trip.yaml"
    file.write_text(recipe_text(recipe, [text]), encoding="utf-8")
    assert read_recipe(file) == recipe
    plain = OmegaConf.to_container(OmegaConf.load(file), resolve=True)
    assert (plain["training"]["lr"], plain["training"]["tokenizer"]) == (lr, text)
    assert plain["launch"]["env"]["ON"] == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "model=gpt3 size=7 gpus=24",
        "model=mixtral_8x7b gpus=64 tp=1,2 gbs=256 'env.A=a b,c'",
        "model=t5 size=3 gpus=32 recompute=full",
        "model=gpt3 days=7 gpus=8 tokens=300",
        "model=llama days=7 gpus=8 tflops=140 tokens=12.09",  # size=7, but not llama2_7b
    ],
)
def test_each_header_makes_its_file_again(configure, line):
    document = configure("top=4 out=first format=json", *shlex.split(line)).json
    for candidate in document["candidates"]:
        text = Path(candidate["recipe"]).read_text()
        command = text.splitlines()[1].removeprefix("# Made by: configure ")
        code, _, err = configure("out=again", *shlex.split(command))
        assert code == 0, err
        assert Path("again/recipe.yaml").read_text() == text


@pytest.mark.slow
def test_the_same_request_gives_the_same_bytes_anywhere(configure, tmp_path, monkeypatch):
    assert configure("model=t5_tiny gpus=4 out=one").code == 0
    (tmp_path / "else where").mkdir()
    monkeypatch.chdir(tmp_path / "else where")
    assert configure("model=t5_tiny gpus=4 format=json", f"out={tmp_path}/two").code == 0
    assert files_in(tmp_path / "one") == files_in(tmp_path / "two")


@pytest.mark.slow
def test_planning_again_keeps_batch_and_padded_vocabulary(configure):
    assert configure("model=gpt3 size=7 gpus=24 tp=8 top=1 out=old").code == 0
    assert configure("recipe=old/recipe.yaml gpus=128 tp=[1,2] top=1 out=new").code == 0
    old, new = read_recipe(Path("old")), read_recipe(Path("new"))
    assert (new.model, new.training) == (old.model, old.training)
    assert new.model.padded_vocab == 51200
    assert new.cluster == dataclasses.replace(old.cluster, gpus=128)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [SAMPLE, SITE_SAMPLE], ids=lambda x: x.name)
def test_a_recipe_cut_at_any_line_is_refused(sample, tmp_path):
    lines, file = sample.read_text().splitlines(keepends=True), tmp_path / "cut.yaml"
    for count in range(len(lines)):
        file.write_text("".join(lines[:count]))
        with pytest.raises(InputError, match=r"cut\.yaml"):
            read_recipe(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        ("format: 1", "format: 2", 2, "Upgrade"),
        ("format: 1", "format: '1'", 2, "says format: '1'"),
        ("  tp: 2", "  tpp: 2", 2, "layout.tpp is not a key"),
        ("  tp: 2", "  tp: auto", 2, "layout.tp=auto"),
        ("  tp: 2", "  tp: '2'", 2, "without quotes"),
        ("beta1: 0.9", "beta1: 9", 2, "training.optimizer.beta1=9"),
        ("  tp: 2", "  tp: 3", 1, "tp=3"),
        ("  pp: 2", "  pp: 1", 1, "dp=1 must be 2"),
        ("  layers: 4", "  layers: 5", 1, "5"),
        ("memory_gib: 79.647", "memory_gib: 0.1", 1, "does not fit"),
    ],
)
def test_check_and_export_judge_hand_edits(configure, old, new, code, cause):
    edited_sample("edited.yaml", old, new)
    for line in ("check edited.yaml", "export recipe=edited.yaml"):
        result = configure(line)
        assert result.code == code and cause in result.err, result.err
    assert not Path("generated").exists()


def test_stage_sizes_without_a_pipeline_are_refused(configure):
    recipe = patched(read_recipe(SAMPLE), {"layout": {"pp": 1, "dp": 2}}, "")
    Path("edited.yaml").write_text(recipe_text(recipe))
    code, _, err = configure("check edited.yaml")
    assert code == 1 and "chunk_layers" in err, err


def test_check_answers_for_every_file(configure):
    edited_sample("a=b.yaml", "  tp: 2", "  tp: 3")
    assert configure("check a=b.yaml", SAMPLE).code == 1
    code, out, _ = configure("check missing.yaml a=b.yaml format=csv", SAMPLE)
    assert code == 2
    assert [row.split(",")[1] for row in out.splitlines()[1:3]] == ["unreadable", "failed"]
    assert f"{SAMPLE},ok" in out


@pytest.mark.slow
def test_export_follows_an_edited_recipe_and_leaves_it_alone(configure):
    assert configure("model=gpt3_tiny gpus=2 seed=11 engine=megatron-lm out=job").code == 0
    recipe = Path("job/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("seed: 11", "seed: 22"))
    before = files_in("job")
    assert configure("export recipe=job/recipe.yaml out=job env.A=b").code == 0
    changed = {str(name) for name, content in files_in("job").items() if before[name] != content}
    assert changed == {"launch.sh", "request.yaml", ".generated.json"}  # which keeps the edit
    assert all(x in Path("job/launch.sh").read_text() for x in ("--seed 22", "A=b"))


def test_a_stored_recipe_with_the_rare_settings_opens_whole():
    recipe = read_recipe(SITE_SAMPLE)
    assert (recipe.layout.offload, recipe.launch.time_limit_seconds) == ("optimizer", 14400)
    assert SITE_SAMPLE.read_text().endswith(recipe_text(recipe))


@pytest.mark.slow
def test_naming_the_same_card_again_keeps_the_node_and_the_source(configure):
    configure("model=gpt3_tiny gpus=8 gpus_per_node=4 gpu.memory_gib=60 top=1")
    [source] = Path("generated").iterdir()
    before = files_in(source)
    assert configure(f"recipe={source} gpu=H100 seed=3 top=1").code == 0
    assert files_in(source) == before
    assert read_recipe(Path(f"{source}-replanned")).cluster == read_recipe(source).cluster
    configure(f"recipe={source} gpu=h200 out=other top=1")
    assert read_recipe(Path("other")).cluster.gpus_per_node == 8


@pytest.mark.slow
def test_an_exported_candidate_takes_the_winners_place(configure):
    configure("model=gpt3_tiny gpus=2 engine=deepspeed top=2 out=job")
    [candidate] = Path("job/candidates").iterdir()
    assert configure(f"export recipe={candidate} out=job").code == 0
    assert read_recipe(Path("job")) == read_recipe(candidate)
