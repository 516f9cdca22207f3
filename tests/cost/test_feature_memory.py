"""The memory of each feature, against bytes that are counted here from the model's shape."""

import random
from dataclasses import replace

import numpy as np
import pytest

from configurator.cost.host_memory import host_bytes
from configurator.cost.job import job_of
from configurator.cost.layer_bytes import PINNED_ROUNDING, offloaded_bytes
from configurator.cost.memory import memory, memory_lower_bound_bytes
from configurator.cost.shard import Shard
from configurator.cost.stages import stages_in
from configurator.layouts.columns import Layouts
from configurator.recipes.layout import (
    DISPATCHERS,
    LOSSES,
    OFFLOADABLE_MODULES,
    RECOMPUTABLE_MODULES,
    Layout,
)
from configurator.sizing.counts import parameters
from tests.support.jobs import recipe_for

GIB = 2**30
# Llama 3 8B and Mixtral share these widths.
LAYERS, HIDDEN, FFN, KEYS = 32, 4096, 14336, 1024
LLAMA_IN_GEMMS = LAYERS * HIDDEN * (2 * HIDDEN + 2 * KEYS + 3 * FFN)


def job_for(preset, gpus=8, gpu="h100", lora_rank=0, fp8_recipe=None, **training):
    recipe = recipe_for(preset, gpus, gpu, **{"seq": 4096, "gbs": 512, "tokens": 10**12} | training)
    job = job_of(recipe, lora_rank=lora_rank)
    return replace(job, software=job.software._replace(fp8_recipe=fp8_recipe or "tensorwise"))


def shard_of(job, **layout):
    return Shard(job, Layouts.of([Layout(**layout)]))


def memory_of(job, **layout):
    return memory(shard_of(job, **layout), stages_in(job.stack, Layout(**layout)))


def items_of(job, **layout):
    """Return the bytes on the first stage."""
    return {name: x[0, 0] for name, x in memory_of(job, **layout).items.items()}


def more(item, job, layout, **change):
    return items_of(job, **layout | change)[item] - items_of(job, **layout)[item]


@pytest.fixture(scope="module")
def llama():
    return job_for("llama3_8b")


@pytest.fixture(scope="module")
def llama_parameters():
    return parameters(recipe_for("llama3_8b", 8).model)


@pytest.fixture(scope="module")
def mixtral():
    return job_for("mixtral_8x7b", 64)


@pytest.mark.parametrize(("loss", "bytes_each"), [("plain", 6), ("native", 10), ("te", 2)])
def test_bytes_a_logit(llama, loss, bytes_each):
    grown = more("logits", llama, {"loss": loss, "mbs": 2}, mbs=3)
    assert grown == pytest.approx(4096 * 128256 * bytes_each)


@pytest.mark.parametrize(
    ("training", "layout", "bytes_each"),
    [
        ({"optimizer_state_precision": "bf16"}, {}, 6),
        ({"optimizer_state_precision": "bf16"}, {"zero": 3}, 8),
        ({"optimizer_state_precision": "bf16", "precision": "fp8"}, {}, 8),
        ({}, {"offload": "optimizer"}, 0),
    ],
)
def test_bytes_of_the_optimizer(llama_parameters, training, layout, bytes_each):
    found = items_of(job_for("llama3_8b", **training), **layout)["optimizer"]
    assert found == pytest.approx(bytes_each * llama_parameters / 8)


def test_saving_16_bit_moments_can_be_the_peak(llama_parameters):
    found = items_of(job_for("llama3_8b", optimizer_state_precision="bf16"), recompute="full")
    assert found["activations"] == 0
    assert found["buffers"] == pytest.approx(8 * llama_parameters / 8, rel=0.1)


def test_muon_keeps_no_second_moment_for_the_layers(llama):
    adamw, muon = (items_of(x, zero=0)["optimizer"] for x in (llama, replace(llama, muon=True)))
    assert adamw - muon == 4 * LLAMA_IN_GEMMS


def test_sharded_muon_leaves_one_replica_the_embeddings(llama):
    job, embeddings_bytes = replace(llama, muon=True), 12 * 128256 * HIDDEN
    beyond_mean = items_of(job, zero=1)["optimizer"] - items_of(job, zero=0)["optimizer"] / 8
    assert beyond_mean == pytest.approx(embeddings_bytes * 7 / 8)


@pytest.mark.parametrize(
    ("gpu", "precision", "fp8_recipe", "layout", "bytes_each"),
    [
        ("h100", "fp8", "tensorwise", {}, 2),
        ("h100", "fp8", "tensorwise", {"zero": 0}, 4),
        ("h100", "fp8", "blockwise", {"offload": "optimizer"}, 4),
        ("h100", "fp8", "delayed", {"offload": "optimizer"}, 2),
        ("b200", "fp8", "tensorwise", {}, 1),
        ("b200", "fp8", "mxfp8", {"zero": 0}, 2 + 2 * 33 / 32),
        ("b200", "fp4", None, {}, 2 + 2 * 9 / 16),
    ],
)
def test_bytes_of_a_quantized_weight(
    llama_parameters, gpu, precision, fp8_recipe, layout, bytes_each
):
    job = job_for("llama3_8b", gpu=gpu, precision=precision, fp8_recipe=fp8_recipe)
    expected = bytes_each * LLAMA_IN_GEMMS + 2 * (llama_parameters - LLAMA_IN_GEMMS)
    assert items_of(job, **layout)["weights"] == pytest.approx(expected)


@pytest.mark.parametrize(("gathers", "bytes_each"), [(True, 0), (False, 2)])
def test_mxfp8_weights_keep_16_bits_unless_the_release_gathers_them(gathers, bytes_each):
    job = job_for("llama3_8b", gpu="b200", precision="fp8", fp8_recipe="mxfp8")
    job = replace(job, software=job.software._replace(gathers_mxfp8=gathers))
    assert more("weights", job, {"zero": 0}, zero=1) == pytest.approx(
        (bytes_each - 2) * LLAMA_IN_GEMMS
    )


def test_lora_trains_only_its_adapters(llama_parameters):
    found = items_of(job_for("llama3_8b", lora_rank=16))
    sides = (2 * HIDDEN + 2 * KEYS) + 2 * HIDDEN + (HIDDEN + 2 * FFN) + (FFN + HIDDEN)
    adapters = LAYERS * 16 * sides
    assert found["weights"] == pytest.approx(2 * (llama_parameters + adapters))
    assert (found["gradients"], found["optimizer"]) == pytest.approx(
        (4 * adapters, 12 * adapters / 8)
    )


def test_a_frozen_gemm_without_an_adapter_saves_no_input():
    def saved(lora_rank):
        stack = job_for("nemotron_h_tiny", seq=64, lora_rank=lora_rank).stack
        mamba = next(block for block in stack.layer_blocks if block.role == "mamba")
        return [op.saved for op in mamba.ops if getattr(op, "name", "") == "norm"]

    assert (saved(0), saved(8)) == ([2, 2], [0, 0])


def test_nested_modules_are_recomputed_once(mixtral):
    def kept(*modules):
        return items_of(mixtral, ep=8, recompute="selective", recompute_modules=modules or None)

    assert kept("moe", "moe_act") == kept("moe")
    assert kept() == kept("core_attn", "layernorm", "moe_act")
    freed = items_of(mixtral, ep=8)["activations"] - kept("moe_act")["activations"]
    assert freed == pytest.approx(LAYERS * 4096 * 2 * 2 * FFN)


@pytest.mark.parametrize(
    ("modules", "values_a_token"),
    [
        (("qkv_linear",), 2 * HIDDEN),  # both sides of the fused norm
        (("core_attn", "attn_proj"), 2 * HIDDEN + 2 * KEYS + 2 * 32),
        (("attn_norm",), 0),  # it is no module of its own here
        (("mlp_norm",), HIDDEN),
        (("expert_fc1",), 2 * HIDDEN),
        (("moe_act",), 2 * 2 * FFN),
    ],
)
def test_a_module_sends_its_inputs_to_the_host(mixtral, modules, values_a_token):
    (sent,) = offloaded_bytes(shard_of(mixtral, ep=8, activation_offload=modules))
    assert sent == pytest.approx(2 * 4096 * values_a_token)
    freed = -more("activations", mixtral, {"ep": 8}, activation_offload=modules)
    assert freed == pytest.approx((LAYERS - 1) * sent[0])  # the last layer's stay


def test_what_is_recomputed_is_not_offloaded(mixtral):
    layout = {"recompute": "selective", "recompute_modules": ("moe",)}
    assert offloaded_bytes(shard_of(mixtral, activation_offload=("moe_act",), **layout)) == [0]


def test_the_host_holds_what_is_offloaded(llama, llama_parameters):
    assert host_bytes(shard_of(llama)) == 0
    freed = -more("activations", llama, {}, activation_offload=8)
    assert freed == pytest.approx(items_of(llama)["activations"] / 4, rel=0.01)
    # Of 136 KiB a token, three tensors grow to a power of two: by 4, 8 and 4 KiB.
    pinned = host_bytes(shard_of(llama, activation_offload=8))
    assert pinned == pytest.approx(freed * (136 + 16) / 136, rel=1e-3)
    each = host_bytes(shard_of(llama, offload="optimizer")) / (llama_parameters / 8)
    assert each == pytest.approx(12 + 6 * PINNED_ROUNDING)


def test_buffers_of_the_dispatchers():
    job, layout = job_for("deepseek_v3", 64), {"ep": 64}
    # HybridEP's documentation gives 3.75 to 4 GiB for this very case.
    assert 3.75 < more("cuda", job, layout, dispatcher="hybridep") / GIB < 4
    # By DeepEP's size hints for 64 ranks: 0.352 GiB for NVLink, and 0.313 for RDMA.
    assert more("cuda", job, layout, dispatcher="deepep") / GIB == pytest.approx(0.665, rel=0.01)
    assert more("buffers", job, layout, dispatcher="allgather") >= 64 * 4096 * 7168 * 2


def test_expert_overlap_costs_a_layer_and_not_a_chunk(mixtral):
    layout = {"ep": 8, "pp": 2, "vpp": 2, "chunk_layers": ((8, 8), (8, 8))}
    layer = items_of(mixtral, **layout)["activations"] / (5 * 8)  # five chunks are in flight
    assert more("activations", mixtral, layout, ep_overlap=True) == 0
    assert more("buffers", mixtral, layout, ep_overlap=True) == pytest.approx(layer)


def test_graphs_keep_an_output_and_a_mask_for_each_layer_in_flight(llama):
    layout = {"pp": 2, "chunk_layers": ((16,), (16,))}
    static = 2 * 16 * 4096 * (2 * HIDDEN + 4096)
    assert more("allocator", llama, layout, cuda_graphs=True) == pytest.approx(static)


def test_the_optimizers_step_cannot_borrow_from_the_pool_of_graphs(llama_parameters):
    job = job_for("llama3_8b", 2, grad_precision="bf16")
    assert more("allocator", job, {}, cuda_graphs=True) > 0.8 * 4 * llama_parameters / 2


def test_only_learned_routing_over_several_gpus_needs_room(mixtral):
    def spare(job, ep):
        found = memory_of(job, ep=ep)
        return (found.with_headroom - found.allocated - found.cuda).max()

    balanced = replace(mixtral, balanced_routing=True)
    assert spare(mixtral, 1) == spare(balanced, 1)
    assert spare(balanced, 2) + 5 * GIB < spare(mixtral, 2) < spare(mixtral, 4)


def test_expandable_segments_need_less_headroom(llama):
    expanding = replace(llama, software=llama.software._replace(expandable_segments=True))
    usual, less = memory_of(llama), memory_of(expanding)
    assert less.allocated == pytest.approx(usual.allocated)
    assert less.total < less.with_headroom < usual.with_headroom


def random_layout(job, rng):
    def some(modules):
        return tuple(x for x in modules if rng.random() < 0.4) or None

    pp, recompute = rng.choice([1, 2, 4]), rng.choice(["none", "selective", "full"])
    depth = job.stack.depth
    sizes = np.diff(np.linspace(0, depth, pp + 1).astype(int)).tolist()
    return Layout(
        **{"tp": rng.choice([1, 2]), "sequence_parallel": True, "mbs": rng.choice([1, 2])},
        pp=pp,
        chunk_layers=tuple((size,) for size in sizes),
        ep=rng.choice([1, 4]) if job.stack.has_experts else 1,
        zero=rng.choice([0, 1, 2, 3] if pp == 1 else [0, 1]),
        recompute=recompute,
        recompute_modules=some(RECOMPUTABLE_MODULES),
        activation_offload=rng.choice([None, some(OFFLOADABLE_MODULES), (pp == 1) * (depth - 1)]),
        offload=rng.choice(["none", "optimizer"]),
        dispatcher=rng.choice(DISPATCHERS),
        loss=rng.choice(LOSSES),
        **{axis: rng.random() < 0.5 for axis in ("ep_overlap", "cuda_graphs")},
    )


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["llama3_8b", "deepseek_v3", "nemotron_h_tiny"])
@pytest.mark.parametrize("training", [{}, {"precision": "fp8"}, {"lora_rank": 8}])
def test_any_mix_of_features_lies_between_its_floor_and_its_headroom(preset, training):
    job, rng = job_for(preset, 64, **training), random.Random(0)
    for layout in (random_layout(job, rng) for _ in range(30)):
        shard = Shard(job, Layouts.of([layout]))
        found = memory(shard, stages_in(job.stack, layout))
        assert min(item.min() for item in found.items.values()) >= 0, layout
        assert memory_lower_bound_bytes(shard) <= found.total.max() < found.with_headroom.max(), (
            layout
        )
