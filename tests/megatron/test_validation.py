"""Our rules, flags and counts against Megatron's own code."""

import functools
import random
from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.cost.job import job_of
from configurator.cost.shard import Shard
from configurator.cost.stages import stage_parameters, stages_in
from configurator.engines import rules_for
from configurator.files.recipe_file import read_recipe
from configurator.layouts.columns import Layouts
from configurator.planning.modify import rewritten
from configurator.recipes.catalog import FAMILIES
from configurator.sizing.counts import parameters
from tests.support.real_megatron.client import ask_megatron
from tests.support.real_megatron.jobs import ENTRIES, job, legal_layouts, request_for

pytestmark = pytest.mark.slow

NOT_FOR_FLAGS = {"granite", "minimax", "olmo"}  # plan only, or for Bridge
SHARED_EXPERT = {"shared_expert_ffn": 2048, "shared_expert_gate": True, "normalize_top_k": False}
JOBS = [
    job("gpt3_7b", 64),
    job("gpt3_175b", 96, "a100-80gb", grad_precision="bf16"),
    job("gpt3_20b", 1028, "a100-40gb", gbs=2056),
    job("gpt3_126m", 24, "v100-32gb", gbs=288),
    job("gpt3_5b", 8, precision="fp32"),
    job("llama3_70b", 96, "b200", gbs=576, precision="fp8"),
    job("llama31_405b", 128, "gb200"),
    job("llama3_8b", 32, "h200", seq=131072, gbs=32),
    job("llama32_3b", 24, "l40s", gbs=480, precision="fp16"),
    job("llama2_13b", 40, "mi300x", gbs=960),
    job("mistral_7b", 32),
    job("mistral_7b", 24, "rtx4090", gbs=480, precision="fp8"),
    job("mixtral_8x7b", 64),
    job("mixtral_8x22b", 96, "b300", gbs=960, precision="fp8", grad_precision="bf16"),
    job("mixtral_8x7b", 24, "v100-32gb", gbs=960, model={"top_k": 1}),
    job("mixtral_tiny", 8, precision="fp32"),
    job("gemma_2b", 16, "a10g"),
    job("gemma_7b", 28, gbs=448, precision="fp8"),
    job("nemotron4_15b", 48),
    job("nemotron4_340b", 96, precision="fp8"),
    job("starcoder_15b", 24, gbs=480),
    job("starcoder2_3b", 12, seq=16384, gbs=240, model={"full_attention_every": 2}),
    job("starcoder2_3b", 16, model={"experts": 4, "top_k": 2}),
    job("qwen25_7b", 56, "h100-pcie", gbs=896),
    job("qwen3_4b", 7, gbs=448),
    job("qwen3_30b_a3b", 32, "gb300", model=SHARED_EXPERT),
    job("qwen3_235b_a22b", 96, gbs=1920, precision="fp16"),
    job("deepseek_v3", 256, gbs=3072),
    job("deepseek_v2_lite", 32, "a100-80gb"),
    job("kimi_k2", 192, "gb200", gbs=3072, precision="fp8"),
    job("glm45_air", 64, "b200"),
    job("ernie45_21b_a3b", 32),
    job("gpt_oss_120b", 64, precision="fp8"),
    job("qwen3_next_80b_a3b", 64),
    job("nemotron_h_8b", 32),
    job("nemotron3_nano", 32, "b300"),
    job("smollm3_3b", 16),
    job("llama4_maverick", 128),
    job("bert_110m", 24, gbs=288),
    job("bert_340m", 16, "v100-32gb", model={"sentence_head": False}),
    job("t5_3b", 32, precision="fp8"),
    job("google_t5_base", 24, "a100-80gb", gbs=1920),
    job("mt5_390m", 1028, "b200", gbs=2056),
    job("google_mt5_small", 6, gbs=1920, precision="fp32"),
]


# FSDP is drawn apart, as it has no pipelines.
LAYOUT_KINDS = {
    "any": {"recompute": ["none", "selective", "full"], "recompute_layers": ["all", 1, 3]},
    "not interleaved": {"vpp": 1},
    "fsdp": {"zero": [2, 3]},
}


@functools.cache
def _layouts_of(number, kind):
    return legal_layouts(JOBS[number], **LAYOUT_KINDS[kind])


def drawn_layouts(number, kind, count, chance):
    """Return one of JOBS in layouts that are drawn from all legal ones, fitting or not."""
    table = _layouts_of(number, kind)
    rows = chance.sample(range(len(table)), count)
    return [modify_cfg(JOBS[number], **table.values(row)) for row in rows]


@functools.cache
def sample():
    chance, counts = random.Random(0), {"any": 5, "not interleaved": 1, "fsdp": 1}
    return [
        recipe
        for number in range(len(JOBS))
        for kind, count in counts.items()
        for recipe in drawn_layouts(number, kind, count, chance)
    ]


def label(recipe):
    cluster = recipe.cluster
    return f"{recipe.model.name} on {cluster.gpus} x {cluster.gpu.name}, {recipe.layout.name}"


def refusals(recipes, replies):
    pairs = zip(recipes, replies, strict=True)
    return [f"{label(recipe)}: {reply['error']}" for recipe, reply in pairs if not reply["ok"]]


def test_the_sample_reaches_every_kind_of_layout():
    recipes = sample()
    layouts = [recipe.layout for recipe in recipes]
    uneven = [x for x in layouts if len({n for rank in x.chunk_layers or () for n in rank}) > 1]
    assert len(recipes) >= 300
    assert {r.model.family for r in recipes} == {x.name for x in FAMILIES.values()} - NOT_FOR_FLAGS
    assert {r.training.precision for r in recipes} == {"bf16", "fp16", "fp32", "fp8"}
    assert {x.zero for x in layouts} == {0, 1, 2, 3}
    assert {x.recompute for x in layouts} == {"none", "selective", "full"}
    assert {x.vpp > 1 for x in uneven} == {True, False}
    assert any(x.recompute_layers for x in layouts)
    assert any(x.ep > 1 and x.etp > 1 for x in layouts)
    assert any(r.layout.cp > 1 and r.model.window_at(r.training.seq) for r in recipes)


def test_megatron_accepts_a_sample_of_legal_layouts():
    recipes = sample()
    replies = ask_megatron([request_for(recipe) for recipe in recipes])
    assert refusals(recipes, replies) == []
    for recipe, reply in zip(recipes, replies, strict=True):
        chunks = [list(rank) for rank in recipe.chunk_layers]
        if recipe.model.decoder_layers:
            chunks = [[recipe.model.decoder_layers]]
        assert (reply["dp"], reply["chunk_layers"]) == (recipe.layout.dp, chunks), label(recipe)


# Our rule, a layout that breaks it, and a part of what Megatron says.
ILLEGAL = [
    ("heads", job("qwen25_7b"), {"tp": 8}, "num_attention_heads"),
    ("kv_heads", job("nemotron4_15b", 24, gbs=1152), {"tp": 3}, "num_query_groups"),
    ("ffn", job("llama_tiny", model={"ffn": 190}), {"tp": 4}, "not divisible"),
    ("padded_vocab", job("llama_tiny", model={"padded_vocab": 1026}), {"tp": 4}, "not divisible"),
    ("pipeline_architecture", job("t5_220m"), {"pp": 2}, "T5"),
    ("context_length", job("gpt3_126m", seq=2044), {"cp": 4}, "seq-length"),
    ("gpus", job("gpt3_7b", 12), {"tp": 8}, "world size"),
    ("gpus", job("gpt3_7b", 24), {"tp": 2, "pp": 4, "cp": 2}, "world size"),
    ("experts", job("mixtral_8x7b", 24, gbs=960), {"ep": 3}, "experts"),
    ("expert_ffn", job("mixtral_tiny", model={"ffn": 130}), {"etp": 4}, "not divisible"),
    ("expert_bias", job("gpt3_126m", model={"experts": 4, "top_k": 2}), {"etp": 2}, "Bias"),
    ("expert_gpus", job("mixtral_8x7b"), {"ep": 8, "etp": 2}, "not divisible"),
    ("expert_gpus", job("mixtral_8x7b"), {"ep": 8, "pp": 2}, "not divisible"),
    ("batch", job("gpt3_7b", 24), {}, "global batch size"),
    ("batch", job("llama3_8b"), {"mbs": 3}, "global batch size"),
    ("interleaving_batch", job("gpt3_7b", gbs=12), {"pp": 4, "vpp": 2}, "micro-batches"),
    ("one_connection", job("gpt3_7b", env={"CUDA_DEVICE_MAX_CONNECTIONS": "8"}), {"tp": 2}, "CUDA"),
    (
        "fsdp_connections",
        job("gpt3_7b", env={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
        {"zero": 3},
        "CUDA",
    ),
    ("interleaving_pipeline", job("gpt3_7b"), {"vpp": 2}, "pipeline"),
]


def test_megatron_refuses_what_we_refuse_in_its_name():
    recipes = [rewritten(base, layout) for _, base, layout, _ in ILLEGAL]
    requests = [request_for(r, build=r.model.name.endswith("tiny")) for r in recipes]
    unexpected = []
    for (name, _, _, words), recipe, reply in zip(
        ILLEGAL, recipes, ask_megatron(requests), strict=True
    ):
        rule = next(rule for rule in rules_for(recipe) if rule.name == name)
        assert not rule.check(recipe, Layouts.of([recipe.layout]))[0], name
        if reply["ok"] or words not in reply["error"]:
            unexpected.append((name, reply["error"]))
    assert unexpected == []


def added_by_transformer_engine(recipe):
    """The closing norms of Megatron's T5, which its published counts leave out."""
    return 4 * recipe.model.hidden if recipe.model.decoder_layers else 0


def our_stage_parameters(recipe):
    shard = Shard(job_of(recipe), Layouts.of([recipe.layout]))
    dense, experts = stage_parameters(shard, stages_in(shard.job.stack, recipe.layout))
    return [round(count) + added_by_transformer_engine(recipe) for count in (dense + experts)[:, 0]]


def shallow(preset, layers=5, **model):
    """Every layer is alike, so a few are enough, and build faster."""
    base = job(preset, 8)
    depth = {"layers": layers, "decoder_layers": layers if base.model.decoder_layers else 0}
    return replace(base, model=replace(base.model, **depth, **model))


def test_totals_equal_those_of_real_modules():
    presets = ["gpt3_7b", "llama3_8b", "llama32_1b", "mistral_7b", "mixtral_8x7b", "gemma_2b"]
    presets += ["nemotron4_15b", "starcoder_15b", "starcoder2_3b", "qwen25_7b", "qwen3_4b"]
    bases = [shallow(preset) for preset in (*presets, "bert_110m", "t5_220m", "mt5_170m")]
    bases += [shallow("qwen3_30b_a3b", experts=16, **SHARED_EXPERT)]
    recipes = [replace(r, model=replace(r.model, padded_vocab=r.model.vocab)) for r in bases]
    replies = ask_megatron([request_for(recipe, build=True) for recipe in recipes])
    assert refusals(recipes, replies) == []
    real = {r.model.name: x["stage_parameters"] for r, x in zip(recipes, replies, strict=True)}
    assert real == {
        r.model.name: [parameters(r.model) + added_by_transformer_engine(r)] for r in recipes
    }


def test_stages_hold_as_many_parameters_as_real_modules():
    recipes = [
        modify_cfg(shallow("gpt3_7b"), tp=8),
        modify_cfg(shallow("gpt3_7b", 30), tp=2, pp=4),
        modify_cfg(shallow("llama3_8b", 6), tp=2, pp=4, vpp=2),
        modify_cfg(shallow("llama32_1b", 8), pp=2, vpp=2, cp=2),
        modify_cfg(shallow("starcoder2_3b"), tp=4, pp=2),  # more ranks than KV heads
        modify_cfg(shallow("gemma_2b"), tp=2, pp=2),
        modify_cfg(shallow("qwen25_7b"), tp=4, pp=2),
        modify_cfg(shallow("nemotron4_15b"), tp=2, pp=2),
        modify_cfg(shallow("mixtral_8x7b"), tp=4, ep=4),
        modify_cfg(shallow("mixtral_8x7b"), pp=2, ep=2, etp=2),
        modify_cfg(shallow("qwen3_30b_a3b", experts=16, **SHARED_EXPERT), tp=2, pp=2, ep=4),
        modify_cfg(shallow("starcoder2_3b", experts=4, top_k=2), tp=2, ep=2),
        modify_cfg(shallow("bert_110m"), tp=2, pp=4),
        modify_cfg(shallow("bert_340m", 8), tp=2, pp=2, vpp=2),
        modify_cfg(shallow("t5_3b"), tp=4),
        modify_cfg(shallow("mt5_170m"), tp=2),
    ]
    replies = ask_megatron([request_for(recipe, build=True) for recipe in recipes])
    assert refusals(recipes, replies) == []
    real = {label(r): x["stage_parameters"] for r, x in zip(recipes, replies, strict=True)}
    assert real == {label(recipe): our_stage_parameters(recipe) for recipe in recipes}


def test_megatron_accepts_every_candidate_of_the_main_jobs(configure, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen3", "num_key_value_heads": 8}')
    recipes, requests = [], []
    for line in (
        "model=gpt3 size=7 gpus=64",
        "model=llama3_70b gpus=256",
        "model=mixtral_8x7b gpus=64",
        "model=t5 size=3 gpus=32",
        "model=bert_110m gpus=8",
        "model=config.json gpus=16",
    ):
        for candidate in configure(f"{line} format=json").json["candidates"]:
            recipe = read_recipe(tmp_path / candidate["recipe"])
            recipes.append(recipe)
            requests.append(
                {
                    "world_size": recipe.cluster.gpus,
                    "entry": ENTRIES[recipe.model.architecture],
                    "argv": candidate["megatron_args"],
                    "env": candidate["env"],
                }
            )
    assert len(recipes) == 60
    assert refusals(recipes, ask_megatron(requests)) == []


@pytest.mark.filterwarnings("ignore")  # about the optional packages that Megatron misses
def test_megatron_reads_the_synthetic_corpus(tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    from configurator.engines import synthetic_corpus as corpus

    corpus.write_corpus(tmp_path)
    dataset = IndexedDataset(str(tmp_path / "corpus"))
    assert len(dataset) == corpus.SENTENCES
    assert len(dataset.document_indices) == corpus.DOCUMENTS + 1
    assert len((tmp_path / "vocab.txt").read_text().splitlines()) == corpus.TOKENS
    for sentence in (dataset[0], dataset[len(dataset) - 1]):
        assert len(sentence) == corpus.SENTENCE_TOKENS
        assert corpus.WORD_STARTS.start <= sentence.min() <= sentence.max() < corpus.TOKENS
