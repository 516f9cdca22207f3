"""Which layer stands where, and that counts, costs and rules all follow from a block's ops."""

from dataclasses import replace

import pytest

from configurator import modify_cfg, plan, why_illegal
from configurator.blocks import stack as stack_module
from configurator.blocks.ops import SP, TP, Linear, Scores, Tensor
from configurator.blocks.stack import stack_of
from configurator.blocks.sublayer import column_parallel, hidden_states, row_parallel, sublayer
from configurator.cost.calibration import shipped_calibration
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import planned_run
from configurator.sizing.counts import flops_per_sequence, parameters
from tests.support.jobs import estimate_of, recipe_for

GIB = 2**30


@pytest.mark.parametrize(
    ("every", "windows"),
    [(None, [8] * 5), (1, [0] * 5), (2, [8, 0, 8, 0, 8]), (3, [8, 8, 0, 8, 8]), (9, [8] * 5)],
)
def test_every_nth_layer_has_no_window(every, windows):
    model = {"layers": 5, "sliding_window": 8, "full_attention_every": every}
    stack = stack_of(recipe_for("llama_tiny", 1, model=model).model)
    assert [stack.kinds[kind].blocks[0].scores[0].window for kind in stack.order] == windows
    assert len(stack.kinds) == len(set(windows))


def test_alternating_windows_count_layer_by_layer():
    def flops(**model):
        recipe = recipe_for("gemma2_9b", 8, model={"layers": 3, **model})
        return flops_per_sequence(recipe.model, recipe.training)

    windowed, full = flops(full_attention_every=None), flops(sliding_window=None)
    assert flops() == pytest.approx((2 * windowed + full) / 3, rel=1e-12)


def test_a_pipeline_waits_for_the_stage_with_the_full_layers():
    def attention_seconds(**model):
        base = recipe_for("gemma2_9b", 2, model={"layers": 4, **model}, seq=65536)
        layout = {"pp": 2, "vpp": 2, "chunk_layers": [[1, 1], [1, 1]]}
        return estimate_of(base, **layout).seconds["attention"]

    assert attention_seconds() == pytest.approx(attention_seconds(sliding_window=None))


def test_an_encoder_decoder_recomputes_one_layer_at_a_time():
    def peak_gib(decoder_layers):
        base = recipe_for("t5_3b", 8, model={"decoder_layers": decoder_layers})
        return estimate_of(base, mbs=64, recompute="full").stage_gib[0]["buffers"]

    assert peak_gib(48) == pytest.approx(peak_gib(12))


def test_jobs_of_every_form_cost_the_same_together_as_alone():
    layout = {"tp": 2, "recompute": "selective"}
    recipes = [
        modify_cfg(recipe_for("gpt3_7b", 8, "v100-32gb"), pp=2, **layout),
        modify_cfg(recipe_for("gemma2_2b", 8), pp=2, vpp=3, **layout),
        modify_cfg(recipe_for("t5_3b", 8, model={"decoder_layers": 7}), **layout),
        modify_cfg(recipe_for("mixtral_8x7b", 16), ep=8, **layout),
        modify_cfg(recipe_for("llama3_8b", 8, engine="deepspeed"), zero=3),
        modify_cfg(recipe_for("qwen3_4b", 8, precision="fp8"), cp=2, **layout),
        modify_cfg(recipe_for("gemma2_9b", 8, model={"full_attention_every": 3}), pp=4, **layout),
        modify_cfg(recipe_for("bert_110m", 8), **layout),
        modify_cfg(recipe_for("qwen3_30b_a3b", 16, "a100"), ep=4, etp=2, **layout),
        modify_cfg(recipe_for("mt5_390m", 8), **layout),
        modify_cfg(recipe_for("gpt3_7b", 8, engine="deepspeed"), zero=2),
    ]
    predictor = Predictor([planned_run("", recipe) for recipe in recipes])
    values, alone = shipped_calibration().constants, list(map(estimate_of, recipes))
    assert predictor.step_seconds(values) == pytest.approx([x.step_seconds for x in alone])
    peaks = pytest.approx([x.peak_memory_gib for x in alone])
    assert predictor.layouts_and_peak_gib(values)[1] == peaks
    assert predictor.memory_gib_and_fits(values)[0] == peaks


RANK, HEADS, KEY_DIM, VALUE_DIM = 520, 12, 192, 128


def low_rank_attention(model, how, rows, *, causal, rope, window=0):
    """Return a block that the package does not have, whose shapes are not the model's."""
    hidden, latent = hidden_states(model, rows), Tensor(rows, RANK, SP)
    key, value = (Tensor(rows, HEADS * size, TP, HEADS) for size in (KEY_DIM, VALUE_DIM))
    qkv = Tensor(rows, 2 * key.width + value.width, TP)
    ops = [
        Linear("down", hidden, latent, fp8=how.fp8, saved=how.value_bytes),
        *column_parallel(Linear("up", latent, qkv, fp8=how.fp8)),
        Scores(key, key, value, value, causal, window, dropout=False),
        *row_parallel(Linear("linear_proj", value, hidden, fp8=how.fp8)),
    ]
    return sublayer("attention", model, how, hidden, ops)


@pytest.fixture
def use_low_rank_attention(monkeypatch):
    def use():
        monkeypatch.setattr(stack_module, "self_attention", low_rank_attention)
        stack_of.cache_clear()

    yield use
    stack_of.cache_clear()


@pytest.mark.slow
def test_a_new_kind_of_attention_needs_only_its_block(use_low_rank_attention):
    base = recipe_for("llama2_7b", 8)
    model, training, seq, hidden = base.model, base.training, base.training.seq, base.model.hidden
    in_fp8 = replace(base, training=replace(training, precision="fp8"))
    assert why_illegal(base, tp=8) == why_illegal(in_fp8, tp=2) == []
    count, flops, usual = parameters(model), flops_per_sequence(model, training), estimate_of(base)
    use_low_rank_attention()

    widths = HEADS * (KEY_DIM + VALUE_DIM)
    weights = RANK * (hidden + widths + HEADS * KEY_DIM) + HEADS * VALUE_DIM * hidden
    more_weights = model.layers * (weights - 4 * hidden**2)
    assert parameters(model) - count == more_weights
    more_scores = model.layers * seq / 2 * (widths - 2 * hidden)
    assert flops_per_sequence(model, training) - flops == 6 * seq * (more_weights + more_scores)

    new = estimate_of(base)
    more_gib = {item: gib - usual.stage_gib[0][item] for item, gib in new.stage_gib[0].items()}
    assert more_gib["weights"] * GIB == pytest.approx(2 * more_weights)
    more_saved = 2 * (RANK + 2 * widths - 4 * hidden) + 4 * (HEADS - model.heads)
    assert more_gib["activations"] * GIB == pytest.approx(model.layers * seq * more_saved)
    attention = new.seconds["attention"] / usual.seconds["attention"]
    assert HEADS / model.heads < attention < widths / (2 * hidden)  # the softmax, and the GEMMs
    assert new.seconds["matmul"] < usual.seconds["matmul"]

    assert "attention heads" in why_illegal(base, tp=8)[0]
    assert "multiple of 16" in why_illegal(in_fp8, tp=2)[0]  # the rank is not
    assert {x.layout.tp for x in plan(base, top=10**4, pp=1, cp=1).candidates} == {1, 2, 4}
