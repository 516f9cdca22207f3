"""Each rule on both sides of its line, and the search space against the rules."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator import modify_cfg, why_illegal
from configurator.engines import megatron_core, megatron_lm
from configurator.layouts.columns import Layouts
from configurator.megatron.releases import releases_before
from configurator.planning.modify import rewritten
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.sections import Mamba, Router
from tests.layouts.feature_cases import FEATURE_CASES
from tests.layouts.packing_cases import PACKING_CASES
from tests.layouts.training_cases import TRAINING_CASES
from tests.support.real_megatron.jobs import job, legal_layouts, on

RULES = {rule.name: rule for x in (megatron_core, megatron_lm) for rule in x.ENGINE.rules}
GPT, MIXTRAL, T5 = job("gpt3_7b"), job("mixtral_8x7b"), job("t5_220m")
ODD = job("gpt3_7b", 16, model={"layers": 33})
EXPERTS = {"experts": 4, "top_k": 2}
DENSE = {"experts": 0, "top_k": 0, "expert_ffn": None, "shared_expert_ffn": 0}
DENSE |= {"dense_layers": 0, "router": Router()}
HYBRID = job("nemotron_h_8b", 16, model={"mamba": Mamba(heads=8, head_dim=64, groups=4)}, gbs=64)


# The recipe, a layout that is legal, and one that breaks the rule. Megatron meets several of these
# only in a forward pass, so they cannot be put to its start-up checks.
CASES = {
    "heads": (job("qwen25_7b"), {"tp": 4}, {"tp": 8}),
    "kv_heads": (
        job("gpt3_126m", 12, model={"kv_heads": 4, "head_dim": 48}),
        {"tp": 12},
        {"tp": 3},
    ),
    "qkv_width": (job("gpt3_tiny", model={"kv_heads": 1, "head_dim": 3}), {"tp": 2}, {"tp": 4}),
    "ffn": (job("llama_tiny", model={"ffn": 190}), {"tp": 2}, {"tp": 4}),
    "shared_expert_ffn": (
        job("mixtral_tiny", model={"shared_expert_ffn": 6}),
        {"tp": 2},
        {"tp": 4},
    ),
    "padded_vocab": (job("llama_tiny", model={"padded_vocab": 1026}), {"tp": 2}, {"tp": 4}),
    "pipeline_architecture": (T5, {"tp": 2}, {"pp": 2}),
    "pipeline_depth": (job("gpt3_tiny"), {"pp": 4}, {"pp": 8}),
    "context_architecture": (job("bert_110m"), {"pp": 2}, {"cp": 2}),
    "context_kernel": (job("gpt3_7b", precision="fp32"), {"tp": 2}, {"cp": 2}),
    "context_length": (job("gpt3_7b", seq=2044), {"cp": 2}, {"cp": 4}),
    "context_window": (job("mistral_7b", 16), {"tp": 4, "cp": 2}, {"tp": 4, "cp": 4}),
    "gpus": (GPT, {"tp": 2, "pp": 2, "cp": 2}, {"tp": 4, "pp": 2, "cp": 2}),
    "dense_experts": (GPT, {"ep": 1}, {"ep": 2}),
    "experts": (job("mixtral_8x7b", 24, gbs=960), {"ep": 8}, {"ep": 3}),
    "expert_ffn": (
        job("mixtral_tiny", model={"ffn": 130}),
        {"ep": 2, "etp": 2},
        {"ep": 2, "etp": 4},
    ),
    "expert_bias": (job("gpt3_126m", model=EXPERTS), {"tp": 2, "ep": 2}, {"tp": 2, "etp": 2}),
    "expert_replicas": (MIXTRAL, {"tp": 2, "etp": 2}, {"tp": 2, "etp": 1}),
    "recompute_relative": (job("google_t5_base"), {"recompute": "none"}, {"recompute": "full"}),
    "expert_gpus": (MIXTRAL, {"tp": 4, "ep": 4, "etp": 1}, {"tp": 4, "ep": 4, "etp": 4}),
    "batch": (job("gpt3_7b", gbs=8), {"cp": 2, "mbs": 2}, {"mbs": 2}),
    "sequence_parallel_tp": (
        GPT,
        {"tp": 2, "sequence_parallel": True},
        {"sequence_parallel": True},
    ),
    "sequence_parallel_length": (
        job("gpt3_7b", seq=2044),
        {"tp": 2, "cp": 2, "sequence_parallel": True},
        {"tp": 4, "cp": 2, "sequence_parallel": True},
    ),
    "sequence_parallel_experts": (MIXTRAL, {"tp": 2}, {"tp": 2, "sequence_parallel": False}),
    "fp8_widths": (job("qwen25_72b", 16, precision="fp8"), {"tp": 8}, {"tp": 16}),
    "fp8_tokens": (job("gpt3_7b", seq=2040, precision="fp8"), {"mbs": 2}, {"mbs": 1}),
    "interleaving_pipeline": (GPT, {"pp": 2, "vpp": 2}, {"vpp": 2}),
    "interleaving_depth": (GPT, {"pp": 2, "vpp": 17}, {"pp": 2, "vpp": 18}),
    "interleaving_batch": (job("gpt3_7b", gbs=12), {"pp": 4}, {"pp": 4, "vpp": 2}),
    "fsdp_pipeline": (GPT, {"zero": 3, "tp": 2}, {"zero": 2, "pp": 2}),
    "recompute_layers": (
        GPT,
        {"recompute_layers": 2},
        {"recompute": "none", "recompute_layers": 2},
    ),
    "latent_sequence_parallel": (
        job("deepseek_tiny", model=DENSE),
        {"tp": 2},
        {"tp": 2, "sequence_parallel": False},
    ),
    "indexer_context": (job("deepseek_v32", 2048), {"tp": 2}, {"cp": 2}),
    "yarn_context": (job("deepseek_v2_lite", 6, seq=6144, gbs=12), {"cp": 2}, {"cp": 3}),
    "attention_gate": (job("qwen35_9b"), {"tp": 4}, {"tp": 8}),
    "mamba_groups": (HYBRID, {"tp": 4}, {"tp": 8}),
    "mamba_context": (HYBRID, {"tp": 4, "cp": 2}, {"tp": 4, "cp": 4}),
    "delta_heads": (on("0.19", job("qwen35_9b", 32)), {"tp": 4, "cp": 4}, {"tp": 4, "cp": 8}),
    "delta_context": (job("qwen35_9b"), {"tp": 2}, {"cp": 2}),
    "delta_sequence_parallel": (job("qwen35_9b"), {"tp": 2}, {"tp": 2, "sequence_parallel": False}),
    "hybrid_even_split": (HYBRID, {"pp": 4}, {"pp": 8}),
    "hybrid_interleaving": (HYBRID, {"pp": 2}, {"pp": 2, "vpp": 2}),
    "hybrid_depth": (on("0.17", HYBRID), {"pp": 2, "vpp": 26}, {"pp": 2, "vpp": 27}),
    "hybrid_recompute": (on("0.17", HYBRID), {"recompute": "selective"}, {"recompute": "full"}),
    "hybrid_tied_mtp": (
        on(
            "0.17",
            job("nemotron_h_tiny", model={"mtp_layers": 1, "mtp_pattern": "*E", "tied": True}),
        ),
        {"tp": 2},
        {"pp": 2},
    ),
    "mtp_hidden": (job("llama_tiny", model={"hidden": 66, "mtp_layers": 1}), {"tp": 2}, {"tp": 4}),
    # The larger of two stages has 17 of the 33 layers; the largest of eight has 5.
    "save_host_memory": (
        replace(ODD, cluster=replace(ODD.cluster, host_memory_gib=100)),
        {"pp": 2},
        {"pp": 8},
    ),
    "core_zero": (job("gpt3_7b", engine="megatron-core"), {"zero": 1}, {"zero": 2}),
    "core_cuda_graphs": (job("gpt3_7b", engine="megatron-core"), {}, {"cuda_graphs": True}),
    "cpu_context": (job("llama_tiny", 2, "cpu"), {"tp": 2}, {"cp": 2}),
    "cpu_fsdp": (job("llama_tiny", 2, "cpu"), {"zero": 1}, {"zero": 2}),
    "one_connection": (
        job("gpt3_7b", env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"}),
        {"pp": 2},
        {"cp": 2},
    ),
    "fsdp_connections": (
        job("gpt3_7b", env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        {"zero": 1},
        {"zero": 2},
    ),
    **FEATURE_CASES,
    **PACKING_CASES,
    **TRAINING_CASES,
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_draws_its_line(name):
    base, legal, illegal = CASES[name]
    assert why_illegal(base, **legal) == []
    recipe = rewritten(base, illegal)
    assert why_illegal(base, **illegal) == [
        RULES[name].explain(recipe, Layouts.of([recipe.layout]))
    ]


@pytest.mark.parametrize("name", RULES)
def test_each_rule_reads_only_the_axes_that_it_declares(name):
    base, _, illegal = CASES[name]
    recipe, rule = rewritten(base, illegal), RULES[name]
    columns = Layouts.of([recipe.layout]).columns
    declared = Layouts(**{axis: columns[axis] for axis in rule.axes})
    assert not rule.check(recipe, declared)[0]
    assert rule.explain(recipe, declared) in why_illegal(base, **illegal)


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("attention_gate", "0.17"),
        ("delta_context", "0.19"),
        ("delta_sequence_parallel", "0.21"),
        ("hybrid_even_split", "0.17"),
        ("hybrid_interleaving", "0.17"),
        ("hybrid_recompute", "0.18"),
        ("overlap_delta", "0.17"),
        ("overlap_lone_expert", "0.17"),
        ("overlap_prediction", "0.18"),
        ("overlap_fsdp", "0.18"),
        ("overlap_full_recompute", "0.21"),
        ("graphs_offloaded_modules", "0.18"),
        ("offloaded_modules_architecture", "0.18"),
        ("te_loss_release", "0.20"),
    ],
)
def test_a_rule_ends_with_the_release_that_it_names(name, release):
    base, _, layout = CASES[name]
    assert why_illegal(on(release, base), **layout) == []
    (reason,) = why_illegal(on(releases_before(release)[-1], base), **layout)
    assert release in reason


@pytest.mark.parametrize(
    ("base", "chunks", "mtp_before_loss", "reason"),
    [
        (job("deepseek_tiny"), [[2], [2], [0], [0]], True, None),
        (job("deepseek_tiny"), [[2], [1], [1], [0]], False, None),
        (job("deepseek_tiny"), [[2], [2], [0], [0]], False, "only the first and the last"),
        (job("deepseek_tiny"), [[1], [1], [1], [1]], True, "last chunk of chunk_layers to be 0"),
        (job("deepseek_tiny"), [[4], [0]], True, "pp above 2"),
        (job("llama_tiny"), [[2], [1], [1], [0]], True, "needs model.mtp_layers"),
        (HYBRID, [[25], [27]], False, "megatron=0.17"),
        (on("0.17", HYBRID), [[25], [27]], False, None),
        (on("0.17", HYBRID), [[52], [0]], False, "no chunk"),
    ],
)
def test_where_the_layers_may_stand(base, chunks, mtp_before_loss, reason):
    found = why_illegal(base, pp=len(chunks), chunk_layers=chunks, mtp_before_loss=mtp_before_loss)
    assert [reason in text for text in found] == ([True] if reason else [])


def test_the_prediction_layers_may_be_a_chunk_of_their_own():
    layout = modify_cfg(job("deepseek_v3", 2048, gbs=16384), pp=16, vpp=4, ep=64).layout
    assert layout.mtp_before_loss and [rank[-1] for rank in layout.chunk_layers[-3:]] == [1, 0, 0]
    assert (
        modify_cfg(job("deepseek_v3", 2048, model={"mtp_layers": 0}, gbs=16384), pp=16, vpp=4)
        is None
    )


def test_sequence_parallelism_must_also_split_the_decoders_sequence():
    base = job("t5_220m", decoder_seq=114)
    assert modify_cfg(base, tp=2).layout.sequence_parallel
    assert not modify_cfg(base, tp=4).layout.sequence_parallel
    assert modify_cfg(base, tp=4, sequence_parallel=True) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "pins"),
    [
        (job("gpt3_tiny", 6, gbs=6), {}),
        (job("llama_tiny", 4, gbs=4, precision="fp8"), {}),
        (job("mixtral_tiny", 4, gbs=2), {"ep": [1, 2, 3, 4], "etp": [1, 2, 4]}),
        (job("bert_tiny", 4, gbs=4), {}),
        (job("t5_tiny", 4, gbs=4), {}),
    ],
    ids=["gpt3", "llama", "mixtral", "bert", "t5"],
)
def test_the_space_is_all_that_modify_cfg_accepts(base, pins):
    gpus = base.cluster.gpus
    degrees = range(1, gpus + 1)
    grids = [
        grid for grid in itertools.product(degrees, repeat=3) if grid[0] * grid[1] * grid[2] <= gpus
    ]
    axes = {
        "vpp": range(1, 5),
        "mbs": range(1, base.training.gbs + 1),
        "sequence_parallel": (False, True),
        "ep": pins.get("ep", [1]),
        "etp": pins.get("etp", [1]),
    }
    tried = (
        {"tp": tp, "pp": pp, "cp": cp, **dict(zip(axes, values, strict=True))}
        for tp, pp, cp in grids
        for values in itertools.product(*axes.values())
    )
    accepted = {recipe.layout.name for x in tried if (recipe := modify_cfg(base, **x))}
    table = legal_layouts(base, zero=1, recompute="none")
    found = [modify_cfg(base, **table.values(row)).layout.name for row in range(len(table))]
    assert accepted
    assert sorted(found) == sorted(accepted)


def test_zero_2_and_3_are_searched_only_when_asked_for():
    table = legal_layouts(GPT)
    assert set(table.zero) == {0, 1}
    assert set(table.recompute) == {0, 1, 2}
    assert set(legal_layouts(GPT, zero=[2, 3]).zero) == {2, 3}


@given(
    st.data(),
    st.sampled_from(sorted(PRESET_FAMILIES)),
    st.sampled_from([1, 2, 7, 8, 12, 24, 64, 96, 1028]),
    st.integers(1, 6),
)
def test_legal_layouts_add_up(data, preset, gpus, sequences_each):
    base = job(preset, gpus, gbs=gpus * sequences_each)
    table = legal_layouts(base, zero=1, recompute="none")
    recipe = modify_cfg(base, **table.values(data.draw(st.integers(0, len(table) - 1))))
    x, model, gbs = recipe.layout, recipe.model, recipe.training.gbs
    assert x.tp * x.pp * x.cp * x.dp == gpus
    assert gpus % (x.ep * x.etp * x.pp) == 0
    assert gbs == base.training.gbs
    assert gbs % (x.mbs * x.dp * (x.pp if x.vpp > 1 else 1)) == 0
    assert sum(map(sum, recipe.chunk_layers)) == model.layers + model.decoder_layers
    assert model.padded_vocab % (128 * x.tp) == 0
    assert 0 <= model.padded_vocab - model.vocab < 128 * x.tp
