import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.blocks.stack import stack_of
from configurator.cost.stages import stages_of
from configurator.sizing.counts import parameters
from tests.support.jobs import estimate_of, recipe_for

GIB = 2**30


def state_bytes(stage):
    return [stage[item] * GIB for item in ("weights", "gradients", "optimizer")]


@pytest.mark.parametrize(
    ("training", "zero", "bytes_each"),
    [
        ({}, 0, [2, 4, 12]),
        ({}, 1, [2, 4, 12 / 8]),
        ({"grad_precision": "bf16"}, 1, [2, 2, 12 / 8]),
        ({"precision": "fp32"}, 0, [4, 4, 8]),
    ],
)
def test_bytes_a_parameter_are_megatrons(training, zero, bytes_each):
    base = recipe_for("llama3_8b", 8, **training)
    (stage,) = estimate_of(base, zero=zero).stage_gib
    assert state_bytes(stage) == pytest.approx(np.multiply(bytes_each, parameters(base.model)))


def test_each_zero_stage_shards_one_more_thing():
    base = recipe_for("llama3_70b", 64)
    one, two, three = (state_bytes(estimate_of(base, zero=n).stage_gib[0]) for n in (1, 2, 3))
    assert two[0] == one[0] and two[1] < one[1] / 8
    assert three[0] < two[0] / 8 and three[1:] == two[1:]


@pytest.mark.parametrize(
    ("precision", "layout", "per_sbh"),
    [
        ("bf16", {}, 34),
        ("bf16", {"tp": 4, "sequence_parallel": False}, 10 + 24 / 4),
        ("bf16", {"tp": 4, "sequence_parallel": True}, 34 / 4),
        ("bf16", {"recompute": "full"}, 2),
        ("fp16", {}, 34 + 5 * 32 * 2048 / 4096),  # on a V100, which stores the scores
        ("fp16", {"recompute": "selective"}, 34),
    ],
)
def test_activations_are_those_of_korthikanti_et_al(precision, layout, per_sbh):
    base = recipe_for("gpt3_7b", 8, "h100" if precision == "bf16" else "v100-32gb")
    first = estimate_of(base, pp=2, chunk_layers=[[16], [16]], **layout).stage_gib[0]
    layers_in_flight = 2 * 16
    assert first["activations"] * GIB == pytest.approx(
        per_sbh * 2048 * 4096 * layers_in_flight, rel=0.002
    )


def test_the_first_of_ten_stages_holds_ten_microbatches_and_the_last_the_logits():
    base = recipe_for("llama2_13b", 10, gbs=40)
    found = estimate_of(base, pp=10, chunk_layers=[[4]] * 10)
    activations = [stage["activations"] for stage in found.stage_gib]
    assert activations[:9] == pytest.approx([activations[0] * n / 10 for n in range(10, 1, -1)])
    assert [stage["logits"] > 0 for stage in found.stage_gib] == [False] * 9 + [True]
    assert found.peak_memory_gib == sum(found.stage_gib[0].values())


def test_no_more_microbatches_are_in_flight_than_the_step_has():
    few, many = (recipe_for("llama2_13b", 10, gbs=gbs) for gbs in (2, 40))
    first = [estimate_of(x, pp=10).stage_gib[0]["activations"] for x in (few, many)]
    assert first[0] == pytest.approx(first[1] / 5)


def test_memory_uses_the_padded_vocabulary():
    base = recipe_for("gpt3_7b", 8)
    (stage,) = estimate_of(base, tp=8, mbs=8).stage_gib
    assert stage["logits"] * GIB == pytest.approx(8 * 2048 * 51200 / 8 * 6)


def test_experts_shard_over_ep_and_their_optimizer_over_their_replicas():
    base = recipe_for("mixtral_8x7b", 64)
    experts = 32 * 8 * 3 * 4096 * 14336
    dense = parameters(base.model) - experts
    weights, _, optimizer = state_bytes(estimate_of(base, ep=4, etp=2).stage_gib[0])
    assert weights == pytest.approx(2 * (dense + experts / 8))
    assert optimizer == pytest.approx(12 * (dense / 64 + experts / 8 / 8))


def test_expert_activations_grow_with_top_k():
    saved = [
        estimate_of(recipe_for("mixtral_8x7b", 64, model={"top_k": k}), ep=8).stage_gib[0]
        for k in (1, 2)
    ]
    one_more_expert = 32 * 4096 * 2 * (4096 + 3 * 14336)
    assert (saved[1]["activations"] - saved[0]["activations"]) * GIB == pytest.approx(
        one_more_expert
    )


splits = st.tuples(st.integers(2, 6), st.integers(1, 4)).flatmap(
    lambda shape: st.tuples(*[st.tuples(*[st.integers(1, 5)] * shape[1])] * shape[0])
)


@given(splits)
def test_layers_in_flight_match_a_walk_through_the_schedule(chunks):
    pp, vpp = len(chunks), len(chunks[0])
    model = recipe_for("gpt3_tiny", 1, model={"layers": sum(map(sum, chunks))}).model
    in_flight = stages_of(stack_of(model), chunks).in_flight.ravel()
    order = [chunk for _ in range(6) for chunk in range(vpp) for _ in range(pp)]
    for rank, own in enumerate(chunks):
        warmup = (pp - rank - 1) * 2 + (vpp - 1) * pp if vpp > 1 else pp - rank - 1
        held = peak = 0
        for step, chunk in enumerate(order):
            held += own[chunk]
            peak = max(peak, held)
            if step >= warmup:
                held -= own[vpp - 1 - order[step - warmup]]
        assert in_flight[rank] == peak
