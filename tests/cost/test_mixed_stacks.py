"""Pipelines of layers that differ, against a simulation of the schedule pass by pass."""

import random

import numpy as np
import pytest

from configurator import modify_cfg
from configurator.blocks.stack import stack_of
from configurator.cost.calibration import shipped_calibration
from configurator.cost.constants import constants_for
from configurator.cost.job import job_of
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.memory import memory
from configurator.cost.shard import Shard
from configurator.cost.stages import chunk_contents, heaviest, heaviest_sum, stages_of, summed
from configurator.cost.step_time import step_time
from configurator.layouts.columns import Layouts
from configurator.layouts.splits import splits
from configurator.planning.ranking import candidate_of
from configurator.report.pages.schedule import Seconds, chunk_seconds, simulate
from tests.support.jobs import estimate_of, recipe_for
from tests.support.mixed_stacks import mixed_layers

GIB = 2**30


def pipeline(order, chunks, microbatches, **layout):
    """Return a recipe with that split, its shard and the constants. Call within `mixed_layers`."""
    pp, vpp = len(chunks), len(chunks[0])
    base = recipe_for("mixtral_8x7b", 2 * pp, model={"layers": len(order)}, gbs=2 * microbatches)
    recipe = modify_cfg(base, pp=pp, vpp=vpp, chunk_layers=chunks, **layout)
    job = job_of(recipe)
    constants = constants_for(shipped_calibration().constants, job)
    return recipe, Shard(job, Layouts.of([recipe.layout])), constants


def random_split(seed):
    draw = random.Random(seed)
    pp, vpp, kinds = draw.randint(2, 6), draw.randint(1, 4), draw.randint(2, 3)
    chunks = tuple(tuple(draw.randint(2, 4) for _ in range(vpp)) for _ in range(pp))
    order = [*range(kinds), *draw.choices(range(kinds), k=sum(map(sum, chunks)) - kinds)]
    draw.shuffle(order)
    return tuple(order), chunks


def chunk_costs(order, chunks, costs):
    """Return [rank][chunk], dealing the layers out as Megatron does."""
    layers, found = iter(order), [[] for _ in chunks]
    for sizes in zip(*chunks, strict=True):
        for rank, size in enumerate(sizes):
            found[rank].append(sum(costs[next(layers)] for _ in range(size)))
    return found


def simulated_peaks(order, chunks, microbatches, saved):
    chunk_bytes = chunk_costs(order, chunks, saved)
    stages = simulate([[Seconds(n, 2 * n) for n in sizes] for sizes in chunks], microbatches)
    return [
        np.cumsum([own[x.task.chunk] * (1 if x.task.is_forward else -1) for x in passes]).max()
        for own, passes in zip(chunk_bytes, stages, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("groups", [1, 4])
def test_activations_peak_as_in_the_simulation(seed, groups):
    order, chunks = random_split(seed)
    microbatches = groups * len(chunks)
    with mixed_layers(order):
        recipe, shard, _ = pipeline(order, chunks, microbatches, ep=2)
        stages = estimate_of(recipe).stage_gib[:-1]  # the last also holds the head's
    saved = [kind.saved.item() for kind in bytes_by_kind(shard)]
    assert max(saved) > 1.3 * min(saved)
    real = np.array(simulated_peaks(order, chunks, microbatches, saved)[:-1])
    predicted = np.array([stage["activations"] * GIB for stage in stages])
    if groups == 1 and len(chunks[0]) > 1:  # the step ends before the schedule is steady
        assert (predicted >= real * (1 - 1e-9)).all()
    else:
        assert predicted == pytest.approx(real)


def test_the_peak_is_less_than_the_sum_of_each_kinds_peak():
    order, chunks = (1,) * 8 + (0,) * 8, ((2, 2),) * 4
    with mixed_layers(order):
        stack = pipeline(order, chunks, 16)[1].job.stack
    in_flight = stages_of(stack, chunks).in_flight
    peaks = {
        saved: heaviest_sum(in_flight, saved)[:, 0].tolist()
        for saved in [(1, 0), (0, 1), (1, 1), (3, 1), (1, 3)]
    }
    assert peaks == {saved: simulated_peaks(order, chunks, 16, saved) for saved in peaks}
    assert peaks[1, 1][0] < peaks[1, 0][0] + peaks[0, 1][0]


@pytest.mark.parametrize("seed", range(30))
def test_each_round_takes_as_long_as_its_slowest_chunk(seed):
    order, chunks = random_split(seed)
    with mixed_layers(order):
        stages = stages_of(pipeline(order, chunks, len(chunks))[1].job.stack, chunks)
    for seconds in np.random.default_rng(seed).random((10, max(order) + 1)):
        rounds = heaviest(stages.early_rounds, seconds) + heaviest(stages.last_round, seconds)
        by_chunk = np.array(chunk_costs(order, chunks, seconds))
        assert summed(rounds, seconds).item() == pytest.approx(by_chunk.max(axis=0).sum())


@pytest.mark.parametrize("seed", range(30))
def test_leaving_out_the_lighter_stages_changes_nothing(seed):
    order, chunks = random_split(seed)
    recompute = ["none", "selective", "full"][seed % 3]
    with mixed_layers(order):
        _, shard, constants = pipeline(order, chunks, 4 * len(chunks), ep=2, recompute=recompute)
    every, some = (stages_of(shard.job.stack, chunks, heaviest_only=x) for x in (False, True))
    assert memory(shard, some).total.max() == memory(shard, every).total.max()
    assert step_time(shard, some, constants).total == step_time(shard, every, constants).total


@pytest.mark.parametrize(
    "order",
    [(1,) * 3 + (0,) * 29, (0, 2) * 16, (2, 2, 2, 1) * 6 + (0,) * 8],
    ids=["dense first", "alternating", "three kinds"],
)
@pytest.mark.parametrize(("pp", "vpp"), [(4, 1), (4, 2), (2, 4), (8, 1), (4, 8)])
def test_the_step_takes_as_long_as_in_the_simulation(order, pp, vpp):
    with mixed_layers(order):
        recipe = pipeline(order, ((32 // (pp * vpp),) * vpp,) * pp, 4 * pp)[0]
        candidate = candidate_of(recipe, shipped_calibration())
        simulated = simulate(chunk_seconds(candidate), 4 * pp)[0][-1].end
    seconds = candidate._estimate.seconds
    left_out = sum(seconds[item] for item in ("pp", "dp", "optimizer", "stragglers"))
    # The formula errs on the slow side where the slowest chunks come early in the pipeline.
    assert 0.96 < (candidate.step_seconds - left_out) / simulated < 1.1


@pytest.mark.parametrize(("pp", "vpp"), [(2, 500), (16, 50), (64, 16), (256, 3)])
def test_a_deep_stack_of_two_kinds_has_few_mixes_to_weigh(pp, vpp):
    model = {"layers": 1024, "full_attention_every": 7}
    stack = stack_of(recipe_for("gemma2_2b", 8, model=model).model)
    stages = stages_of(stack, splits(1024, pp, vpp, 0)[0], heaviest_only=True)
    assert max(x.shape[1] for x in (stages.in_flight, stages.early_rounds, stages.last_round)) < 8


def test_a_decoders_layers_go_along_with_the_split_of_the_encoders():
    order = (0,) * 4 + (1,) * 8
    assert chunk_contents(order, ((4,),)).ravel().tolist() == [4, 8]
    assert chunk_contents(order, ((1,), (3,)))[:, :, 0].tolist() == [[1, 3], [2, 6]]
