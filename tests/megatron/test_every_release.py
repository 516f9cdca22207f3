"""Each release's own validation on what launch.sh passes to it, for default and pinned jobs."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.engines import synthetic_corpus
from configurator.files.recipe_file import read_recipe
from configurator.launchers import support_of
from configurator.megatron.releases import OLDEST, at_least
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layout import DISPATCHERS, LOSSES, RECOMPUTABLE_MODULES
from configurator.recipes.schema import FP8_RECIPES, MEGATRON_RELEASES, DataSource
from tests.megatron.test_validation import (
    JOBS,
    drawn_layouts,
    label,
    our_stage_parameters,
    refusals,
)
from tests.support.real_megatron.architectures import check_built_layers, jobs_to_build
from tests.support.real_megatron.client import ask_megatron, releases_at_hand
from tests.support.real_megatron.features import (
    VALIDATED,
    disagreement,
    feature_cases,
    feature_request,
)
from tests.support.real_megatron.jobs import job, legal_layouts
from tests.support.real_megatron.launches import launched_request

pytestmark = pytest.mark.slow

BLEND = (DataSource(path="web/part one", weight=0.7), DataSource(path="code.bin", weight=0.3))
FEATURE_JOBS = 80  # legal ones for each release, beside those that break one rule
FOLDER = "tokenizer"
TOKENIZERS = (FOLDER, "org/name", f"{FOLDER}/vocab.txt", "spm.model")
# Through the command line, with what only some releases can express.
YARN = "model.rope_scaling.kind=yarn model.rope_scaling.factor=4"
LINES = ("model=llama32_1b", f"model=qwen3_4b {YARN}", "model=mixtral_tiny gpu=v100 zero=3")
# Jobs that the oldest release cannot run, or not exactly, with the first that can.
LATER_JOBS = {
    "0.17": [job("nemotron3_super", 128)],
    "0.19": [job("deepseek_v32", 256, "gb200", gbs=3072), job("glm5", 256), job("gpt_oss_20b", 16)],
}


def with_data(recipe, tokenizer, data=BLEND):
    training = replace(recipe.training, data=data, tokenizer=tokenizer, data_cache="cache")
    return replace(recipe, training=training)


def pinned(recipe, release):
    return replace(recipe, launch=replace(recipe.launch, megatron=release))


def runs_on(recipe, release):
    """Return whether we write such a job for the release. launch.sh refuses the others."""
    return not support_of(pinned(recipe, release)).obstacles


def sample(release, turn):
    """Return each job on synthetic or real data. It has FSDP in one of a release's two turns."""
    chance, recipes = random.Random(f"{release} {turn}"), []
    for number, base in enumerate(JOBS):
        has_fsdp = (MEGATRON_RELEASES.index(release) + number + turn) % 2
        (recipe,) = drawn_layouts(number, "fsdp" if has_fsdp else "any", 1, chance)
        # Writing BERT's and T5's synthetic corpus is slow, so only `of_each_tokenizer` does.
        if base.model.architecture != "decoder" or chance.random() < 0.5:
            blend = BLEND[: chance.choice([1, 2])]
            recipe = with_data(recipe, chance.choice(TOKENIZERS[:-1]), blend)
        recipes.append(recipe)
    return recipes


def of_each_tokenizer():
    bases = [job(preset) for preset in ("llama_tiny", "bert_tiny", "t5_tiny")]
    return [*bases, *(with_data(base, name) for base in bases for name in TOKENIZERS)]


def can_be_built(recipe, release):
    """Return whether the tokenizer needs neither the Hugging Face hub nor a SentencePiece file."""
    name = recipe.training.tokenizer if recipe.training.data else FOLDER
    return name == FOLDER or (name.endswith(".txt") and release == OLDEST)


def default_jobs(release):
    return [x for x in (*sample(release, 0), *of_each_tokenizer()) if runs_on(x, release)]


def pinned_jobs(release):
    """Return jobs that are written for this release, and some for the ones before it."""
    chance = random.Random(release)
    earlier = [x for x in MEGATRON_RELEASES if at_least(release, x)]
    recipes = sample(release, 1)
    return [pinned(x, release if n % 3 else chance.choice(earlier)) for n, x in enumerate(recipes)]


def later_jobs(release):
    chance, recipes = random.Random(release), []
    for first, bases in LATER_JOBS.items():
        for base in (pinned(x, release) for x in bases if at_least(release, first)):
            table = legal_layouts(base, mbs=1, tp=chance.choice([1, 2]))
            recipes.append(modify_cfg(base, **table.values(chance.randrange(len(table)))))
    return recipes


def planned_jobs(configure, release):
    for number, line in enumerate(LINES):
        keys = f"megatron={release} engine=megatron-lm gpus=8 top=1 out=planned-{number}"
        assert configure(f"{line} {keys}").code == 0
        yield read_recipe(Path(f"planned-{number}"))


@pytest.mark.parametrize("release", MEGATRON_RELEASES)
@pytest.mark.parametrize("jobs", [default_jobs, pinned_jobs])
def test_each_sample_reaches_every_kind_of_job(jobs, release):
    recipes = jobs(release)
    layouts = [recipe.layout for recipe in recipes]
    assert {r.training.precision for r in recipes} == {"bf16", "fp16", "fp32", "fp8"}
    assert {r.model.architecture for r in recipes} == {"decoder", "encoder", "encoder_decoder"}
    assert any(r.model.experts and r.cluster.gpu.generation == "volta" for r in recipes)
    assert {x.zero for x in layouts} == {0, 1, 2, 3}
    assert {x.recompute for x in layouts} == {"none", "selective", "full"}
    assert all(any(getattr(x, axis) > 1 for x in layouts) for axis in ("tp", "cp", "vpp", "ep"))
    assert any(len({n for rank in x.chunk_layers or () for n in rank}) > 1 for x in layouts)


@pytest.mark.parametrize("release", releases_at_hand())
def test_the_release_accepts_our_jobs_and_builds_our_models(configure, tmp_path, release):
    synthetic_corpus.write_corpus(tmp_path / FOLDER)
    recipes = [*default_jobs(release), *pinned_jobs(release), *planned_jobs(configure, release)]
    recipes += later_jobs(release)
    requests = [
        launched_request(recipe, tmp_path / "job", release, tokenizer=can_be_built(recipe, release))
        for recipe in recipes
    ]
    for recipe in jobs_to_build(release):
        recipes.append(recipe)
        requests.append(launched_request(recipe, tmp_path / "job", release, build=True))
    cases = feature_cases(release, FEATURE_JOBS)
    replies = ask_megatron([*requests, *(feature_request(x, release) for x in cases)], release)
    replies, verdicts = replies[: len(requests)], replies[len(requests) :]
    assert [x for x in map(disagreement, cases, verdicts) if x] == []
    assert refusals(recipes, replies) == []
    for recipe, reply in zip(recipes, replies, strict=True):
        model = recipe.model
        chunks = [[model.decoder_layers]] if model.decoder_layers else recipe.chunk_layers
        assert reply["dp"] == recipe.layout.dp, label(recipe)
        assert reply["chunk_layers"] == [list(rank) for rank in chunks], label(recipe)
        if "vocab" in reply:
            check_tokenizer(recipe, reply)
        if "built_layers" in reply:
            assert reply["stage_parameters"] == our_stage_parameters(recipe), label(recipe)
            check_built_layers(model, reply["built_layers"])


def test_the_sample_of_features_reaches_each_of_them_and_each_validated_rule():
    cases = [x for release in MEGATRON_RELEASES[1:] for x in feature_cases(release, FEATURE_JOBS)]
    recipes = [case.recipe for case in cases if not case.broken]
    layouts = [recipe.layout for recipe in recipes]
    assert {name for case in cases for name in case.broken} == VALIDATED
    assert {x.dispatcher for x in layouts} == set(DISPATCHERS)
    assert {x.loss for x in layouts} == set(LOSSES)
    assert {name for x in layouts for name in x.recompute_modules or ()} == {*RECOMPUTABLE_MODULES}
    assert {type(x.activation_offload) for x in layouts} == {int, tuple, type(None)}
    assert len({(x.ep_overlap, x.cuda_graphs, x.offload) for x in layouts}) == 8
    assert {kernels_of(x).fp8_recipe for x in recipes} == {None, *FP8_RECIPES}
    assert {x.training.precision for x in recipes} == {"bf16", "fp16", "fp32", "fp8", "fp4"}
    assert {x.training.optimizer_state_precision for x in recipes} == {"fp32", "bf16"}


def test_the_built_sample_reaches_every_place_of_prediction_layers():
    recipes = [x for release in releases_at_hand() for x in jobs_to_build(release)]
    with_mtp = [x for x in recipes if x.model.mtp_layers and x.layout.pp > 1]
    assert {x.layout.mtp_before_loss for x in with_mtp} == {True, False}
    assert {x.layout.vpp > 1 for x in with_mtp} == {x.model.tied for x in with_mtp} == {True, False}
    assert any(x.chunk_layers[-1][-1] == 0 for x in with_mtp if not x.layout.mtp_before_loss)
    assert any(x.model.hybrid_pattern and x.layout.vpp > 1 for x in with_mtp)
    assert any(x.model.mtp_shared for x in with_mtp) and any(x.model.indexer for x in with_mtp)


def check_tokenizer(recipe, reply):
    """Assert that the tokenizer fits the model, and has the tokens that its dataset masks with."""
    model, ids = recipe.model, reply["token_ids"]
    if model.architecture == "decoder" and not recipe.training.data:
        assert reply["vocab"] == model.vocab, label(recipe)
    assert reply["vocab"] <= reply["padded_vocab"] >= model.vocab, label(recipe)
    if model.architecture == "encoder":
        assert None not in [ids.get(name) for name in ("mask", "cls", "sep", "pad")], label(recipe)
    if model.architecture == "encoder_decoder":
        assert None not in [ids.get(name) for name in ("bos", "eos", "pad")], label(recipe)
        assert len(ids["additional_special_tokens_ids"]) >= 16, label(recipe)
