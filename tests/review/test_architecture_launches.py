"""Our own launch.sh of today's architectures, read back from its flags for two releases."""

import random
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.cli.scripts import read_script
from configurator.engines import on_oldest_release
from configurator.launchers import launch_files, refusals_of, support_of
from configurator.megatron.releases import releases_from
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.layers import attention_fields, layer_kinds, mtp_kinds
from configurator.recipes.sections import GatedDelta, LatentAttention, Mamba, RopeScaling, Router
from configurator.review.passthrough import emitted_flags
from configurator.sizing.counts import mtp_parameters, parameters
from tests.support.real_megatron.jobs import job, legal_layouts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("configure")]

YARN = RopeScaling(kind="yarn", factor=8, original_positions=4096)


def random_job(chance):
    """Return the job of a tiny preset, with a model of another shape."""
    pick, layers = chance.choice, chance.randrange(4, 13)

    def letters(alphabet):
        return "".join(chance.choices(alphabet, k=layers - len(alphabet))) + alphabet

    router = Router(
        scores="sigmoid",
        selection_bias=pick(["none", "buffer"]),
        groups=pick([1, 2]),
        scale=pick([1.0, 2.5]),
    )
    latent = {"q_rank": pick([None, 48]), "rope_dim": pick([4, 8]), "value_dim": pick([16, 32])}
    mtp = {"mtp_layers": pick([0, 1, 2])}
    mixers = {"full_attention_every": None, **attention_fields([x == "F" for x in letters("LF")])}
    shapes = {
        "deepseek_tiny": {
            "latent_attention": LatentAttention(kv_rank=32, **latent),
            "rope_scaling": pick([None, YARN]),
            "attention_scale": None,
            "dense_layers": pick([0, 1, 3]),
            "router": router,
            **mtp,
        },
        "glm_tiny": {"dense_layers": 0, "ffn_pattern": letters("DE"), "router": router, **mtp},
        "gpt_oss_tiny": {**pick([{}, mixers]), "glu_clamp": pick([None, 5.0])},
        "llama_tiny": {"rope_pattern": letters("NR"), "attention_gate": pick([True, False])},
        "qwen3_next_tiny": {
            "gated_delta": GatedDelta(
                key_heads=4, value_heads=pick([4, 8]), key_dim=16, value_dim=32, conv_taps=3
            ),
            **mixers,
            **mtp,
        },
        "nemotron_h_tiny": {
            "hybrid_pattern": letters("M*-E"),
            "mamba": Mamba(heads=pick([4, 8]), head_dim=16, state_dim=32, groups=pick([2, 4])),
            **pick([{}, {"mtp_layers": 2, "mtp_pattern": "*E", "mtp_shared": pick([True, False])}]),
        },
    }
    preset = pick(list(shapes))
    return job(preset, 8, model={"layers": layers, **shapes[preset]}, gbs=32)


def with_some_layout(base, chance):
    """Return the job with a legal layout, or None if Megatron-LM cannot run it."""
    base = on_oldest_release(base)
    if support_of(base).obstacles or refusals_of(base):
        return None
    layouts = legal_layouts(base, zero=[1], mbs=[1], recompute=["none"])
    return modify_cfg(base, **layouts.values(chance.randrange(len(layouts))))


def what_is_built(model):
    padded = replace(model, vocab=model.padded_vocab)
    return layer_kinds(model), mtp_kinds(model), parameters(padded) + mtp_parameters(padded)


def assert_reads_back(recipe, chance):
    Path("launch.sh").write_text(launch_files(recipe, ["Made by: configure"])["launch.sh"])
    sections = {x: {} for x in ("cluster", "model", "training", "pins")}
    oldest, *later = releases_from(recipe.launch.megatron)
    for release in (oldest, *chance.sample(later, min(len(later), 1))):
        back = read_script(Path("launch.sh"), (), {**sections, "launch": {"megatron": release}})
        found, where = back.recipe, (recipe.model, recipe.layout, release)
        assert (back.problems, found.launch.extra_args) == ([], ()), where
        assert (found.layout, found.launch.megatron) == (recipe.layout, release), where
        # Megatron holds a selection bias as a buffer, also where transformers counts it.
        router = replace(recipe.model.router, selection_bias=found.model.router.selection_bias)
        model = replace(recipe.model, padded_vocab=found.model.padded_vocab, router=router)
        if not model.window_at(recipe.training.seq):  # then it has no flag
            model = replace(model, sliding_window=None, chunked_window=False)
        assert what_is_built(found.model) == what_is_built(model), where
        as_written = replace(found, launch=replace(found.launch, megatron=recipe.launch.megatron))
        assert emitted_flags(as_written) == emitted_flags(recipe), where


def test_each_launchable_preset_reads_back():
    count = 0
    for preset in PRESET_FAMILIES:
        base, chance = job(preset, 16, gbs=64), random.Random(preset)
        if base.model.has_extensions and (recipe := with_some_layout(base, chance)):
            assert_reads_back(recipe, chance)
            count += 1
    assert count > 25


def test_random_shapes_read_back():
    for seed in range(24):
        chance = random.Random(seed)
        assert_reads_back(with_some_layout(random_job(chance), chance), chance)
