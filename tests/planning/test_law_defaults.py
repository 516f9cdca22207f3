"""`sizing=scaling` and `tokens=20x`, as a user types them."""

import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.files.recipe_file import read_recipe
from configurator.planning.batches import law_batches
from configurator.recipes.schema import Schedule
from configurator.sizing.counts import non_embedding_parameters, parameters
from tests.planning.test_fixes import fixes_in


@pytest.fixture
def planned(configure):
    """Plan a line, and return the best recipe and the notes."""

    def run(line):
        document = configure(f"{line} top=1 format=json overwrite=true").json
        recipe = read_recipe(Path(document["candidates"][0]["recipe"]))
        count = non_embedding_parameters(recipe.model) if "sizing=scaling" in line else None
        assert document["model"].get("non_embedding_parameters") == count
        return recipe, "\n".join(document["notes"])

    return run


def law_lr(recipe):
    size, tokens = non_embedding_parameters(recipe.model), recipe.training.tokens
    return pytest.approx(1.79 * size**-0.713 * tokens**0.307, rel=0.005)


def batch_over_law(recipe):
    training = recipe.training
    return training.gbs * training.seq / (0.58 * training.tokens**0.571)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "extrapolates"),
    [
        ("model=qwen size=0.1 gpus=32", True),
        ("model=qwen size=0.3 gpus=32", False),
        ("model=llama size=0.1 gpus=32", True),  # the law's batch is below one sequence a GPU
        ("model=gpt3 size=1 gpus=24 seq=1024", False),
        ("model=llama size=7 gpus=64", True),
        ("model=llama32_1b size=1 gpus=8", False),
        ("model=llama model.layers=12 model.hidden=2048", False),
        ("model=mixtral size=1 gpus=8", True),
    ],
)
def test_rate_batch_schedule_and_tokens_follow_the_law(planned, line, extrapolates):
    recipe, notes = planned(f"{line} sizing=scaling")
    training, schedule = recipe.training, recipe.training.schedule
    assert training.tokens == 20 * non_embedding_parameters(recipe.model) and "tokens=20x" in notes
    assert training.lr == law_lr(recipe) and 0.7 < batch_over_law(recipe) < 1.42
    assert (schedule.decay, schedule.warmup_steps) == ("cosine", min(2000, training.steps // 10))
    assert training.lr * schedule.min_lr_fraction == pytest.approx(1e-5)
    assert "follow Step Law" in notes and ("That extrapolates" in notes) == extrapolates


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "extrapolates"), [(8, False), (100, True)])
def test_every_expert_counts_and_has_its_own_range(planned, tokens, extrapolates):
    recipe, notes = planned(f"model=qwen_moe sizing=scaling size=2.15 tokens={tokens}")
    assert recipe.training.tokens == tokens * 10**9 and recipe.training.lr == law_lr(recipe)
    assert ("measured on expert models" in notes) == extrapolates


@given(st.floats(1, 5000), st.integers(0, 12), st.sampled_from([1, 3, 5, 7]))
def test_the_first_batch_is_near_the_laws_and_keeps_the_most_replicas(best, doublings, odd):
    gpus = odd << doublings
    batches = law_batches(best, gpus, 1)
    if best >= odd:
        assert max(batches[0] / best, best / batches[0]) <= 2**0.5
    if best >= gpus:
        assert batches[0] % gpus == 0
    assert any(gbs % gpus == 0 for gbs in batches)


def test_a_batch_that_pins_push_far_from_the_law_says_so(planned):
    recipe, notes = planned("model=llama sizing=scaling size=0.1 gpus=64 tp=1 pp=1 cp=1 mbs=4")
    assert recipe.training.gbs == 256 and "expect a higher loss" in notes


@pytest.mark.parametrize(("lr", "final_lr"), [(5e-3, 1e-5), (2e-6, 2e-7)])
def test_a_typed_rate_stays_and_still_decays(planned, lr, final_lr):
    recipe, notes = planned(f"model=llama sizing=scaling size=0.3 lr={lr}")
    assert recipe.training.lr == lr and notes.startswith("gbs and the schedule")
    assert lr * recipe.training.schedule.min_lr_fraction == pytest.approx(final_lr)


def test_a_typed_batch_and_schedule_stay(planned):
    schedule = {"warmup_steps": 900, "decay": "linear", "min_lr_fraction": 0.5}
    typed = " ".join(f"training.schedule.{key}={value}" for key, value in schedule.items())
    recipe, _ = planned(f"model=llama sizing=scaling size=0.3 gbs=1000 seq=1024 {typed}")
    assert (recipe.training.gbs, recipe.training.seq) == (1000, 1024)
    assert recipe.training.schedule == Schedule(**schedule)
    assert recipe.training.lr == law_lr(recipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model=bert_340m", "only on decoders"),
        ("model=t5_220m", "only on decoders"),
        ("model=llama32_1b mode=finetune", "is for pretraining"),
    ],
)
def test_where_the_law_was_not_measured_the_defaults_stay(planned, line, reason):
    recipe, notes = planned(f"{line} sizing=scaling")
    assert recipe == planned(line)[0] and reason in notes


@pytest.mark.slow
def test_a_stored_recipe_keeps_its_settings_and_hears_the_laws(planned):
    stored, _ = planned("model=llama32_1b tokens=20 out=old")
    by_law = planned("model=llama32_1b tokens=20 sizing=scaling")[0].training
    recipe, notes = planned("recipe=old/recipe.yaml sizing=scaling out=new")
    assert recipe == stored and f"gives lr={by_law.lr:g} gbs={by_law.gbs}." in notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "count"),
    [
        ("model=llama size=1", parameters),
        ("model=gpt3_126m seq=4096", parameters),  # with more positions than the preset has
        ("model=mixtral size=2", parameters),
        ("model=llama32_1b mode=finetune", parameters),
        ("model=bert size=0.3 sizing=scaling", non_embedding_parameters),
    ],
)
def test_tokens_for_each_parameter_that_size_counts(planned, line, count):
    recipe, _ = planned(f"{line} tokens=2.5x")
    assert recipe.training.tokens == round(2.5 * count(recipe.model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "far"),
    [
        ("model=llama size=1 tokens=20", {"lr", "gbs"}),
        ("model=llama size=1 tokens=20 mbs=3", {"lr", "gbs"}),
        ("model=llama32_1b tokens=20 gbs=1024", {"lr"}),
        ("model=llama32_1b tokens=20 lr=1e-5", {"gbs"}),
        ("model=llama32_1b tokens=20 lr=1e-5 gbs=1024", set()),
        ("model=llama size=1", set()),  # too many tokens
        ("model=llama size=7 tokens=20", set()),
        ("model=llama32_1b tokens=20 mode=finetune", set()),
        ("model=bert size=0.5 tokens=20", set()),
    ],
)
def test_defaults_far_from_the_law_get_one_line_in_its_range(planned, line, far):
    lines = [note for note in planned(line)[1].splitlines() if "Step Law" in note]
    assert len(lines) == bool(far)
    if far:
        settings = re.search(r"gives (.*) for", lines[0])[1]
        assert set(re.findall(r"(\w+)=", settings)) == far
        recipe, notes = planned(f"{line} {settings}")
        assert "Step Law" not in notes
        assert "lr" not in far or recipe.training.lr == law_lr(recipe)
        assert "gbs" not in far or 0.7 < batch_over_law(recipe) < 1.42


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "model=llama sizing=scaling",
        "model=llama sizing=scaling tokens=30",
        "model=llama sizing=scaling tflops=400",
        "model=mixtral sizing=scaling tokens=50x tflops=400",
        "model=gpt3 tokens=20x",
        "model=gpt3 tokens=20x tflops=400",
    ],
)
def test_a_budget_gives_the_largest_size_with_its_own_tokens(configure, line):
    line += " gpus=16 top=1 format=json"
    document = configure(f"{line} days=2").json
    size = float(re.search(r"size=([\d.]*\d)", document["notes"][0])[1])
    assert "That assumes" not in document["notes"][0]
    assert configure(f"{line} size={size} out=same").json["training"] == document["training"]
    larger = configure(f"{line} size={size * 1.15}").json
    assert document["candidates"][0]["days"] <= 2 < larger["candidates"][0]["days"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "model=qwen sizing=scaling size=0.3 tokens=20x gpus=32",
        "model=llama sizing=scaling days=1 gpus=16",
        "model=llama sizing=scaling size=1 days=0.3",
        "model=gpt3 tokens=20x days=1 gpus=16",
    ],
)
def test_a_candidates_command_makes_the_same_recipe(configure, line):
    second = Path(configure(f"{line} top=2 format=json").json["candidates"][1]["recipe"])
    command = re.search(r"Made by: configure (.*)", second.read_text())[1]
    assert configure("out=again", *shlex.split(command)).code == 0
    assert read_recipe(Path("again/recipe.yaml")) == read_recipe(second)


@pytest.mark.slow
def test_fixes_for_a_late_run_plan_when_typed(configure):
    line = "model=llama sizing=scaling size=1 tokens=20x gpus=8 days=0.3 top=1 overwrite=true"
    fixes = fixes_in(configure(line).err)
    assert [fix.partition("=")[0] for fix in fixes] == ["days", "tokens", "gpus"]
    for fix in fixes:
        settings = dict(word.split("=") for word in f"{line} {fix}".split())
        assert configure("", *map("=".join, settings.items())).code == 0


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("model=llama3_8b size=8", "6.98B parameters without embeddings"),
        ("model=llama_tiny tokens=36T", "Set lr, or lower tokens"),
        ("model=llama days=0.00001 gpus=1", "go below tokens=20x"),
        ("model=llama31_405b tokens=9999999x", "tokens=9999999x"),
    ],
)
def test_refusals_name_the_cause_in_a_line(configure, line, message):
    code, _, err = configure(f"{line} sizing=scaling")
    assert code and message in err and len(err.splitlines()) == 1
