"""Presets against figures that were counted elsewhere: the last columns of the table say where."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from configurator import InputError, modify_cfg, recipes, why_illegal
from configurator.huggingface.reading import read_huggingface
from configurator.recipes.catalog import FAMILIES, PRESET_FAMILIES, find_model
from configurator.recipes.hardware import cluster_of, shipped_names
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.shape import band_lr

TABLE = Path(__file__).parents[1] / "data" / "models.csv"
ROWS = list(csv.DictReader(TABLE.read_text(encoding="utf-8").splitlines()))
COUNTS = list(csv.DictReader(TABLE.with_name("preset_counts.csv").read_text().splitlines()))
TINY = ["gpt3_tiny", "llama_tiny", "mixtral_tiny", "bert_tiny", "t5_tiny"]
TINY_WITH_EXPERTS = [
    f"{x}_tiny" for x in ("deepseek", "glm", "gpt_oss", "qwen3_next", "nemotron_h")
]
each_row = pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])


def test_every_preset_is_checked():
    assert set(PRESET_FAMILIES) == {*(x["name"] for x in ROWS + COUNTS), *TINY, *TINY_WITH_EXPERTS}


@pytest.mark.parametrize("row", COUNTS, ids=lambda row: row["name"])
def test_count(row):
    model = find_model(row["name"]).model
    assert parameters(model) == int(row["parameters_by_transformers"])
    assert model.hybrid_pattern is None or len(model.hybrid_pattern) == model.layers


@pytest.mark.parametrize(
    "name",
    [
        *("deepseek-v2-lite", "deepseek-v3", "glm-5.2", "gpt-oss-120b", "llama4-maverick"),
        *("nemotron-3-nano-4b", "nemotron-h-8b", "nemotron-h-56b", "qwen3-next-80b-a3b"),
    ],
)
def test_a_preset_is_the_model_of_its_shape(name):
    read = read_huggingface(str(Path(__file__).parents[2] / "data" / "shapes" / f"{name}.json"))[
        0
    ].model
    preset = find_model(name).model
    # The files hold shapes, and leave these to transformers' defaults.
    unstated = (
        "name",
        "max_positions",
        "rope_theta",
        "rope_scaling",
        "attention_scale",
        "init_std",
    )
    assert replace(read, **{key: getattr(preset, key) for key in unstated}) == preset


def test_no_two_names_are_spelled_alike():
    for name, family in PRESET_FAMILIES.items():
        assert find_model(name.upper().replace("_", "-")) == family.preset(name)
    assert all(find_model(name) is family for name, family in FAMILIES.items())


def test_a_name_on_the_hub_leads_to_its_preset(configure):
    result = configure("model=deepseek-ai/DeepSeek-V3.2")
    assert result.code == 2 and "model=deepseek_v32?" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_WITH_EXPERTS)
@pytest.mark.parametrize("keys", ["tp=4", "ep=4", "pp=4", "tp=2 pp=2"])
def test_a_tiny_preset_can_rehearse_each_axis(configure, name, keys):
    result = configure(f"model={name} gpu=cpu gpus=4 gpu.memory_gib=16 {keys} top=1")
    assert result.code == 0, result.err


@each_row
def test_count_and_shape(row):
    model = find_model(row["name"]).model
    names = ["layers", "decoder_layers", "hidden", "heads", "kv_heads", "head_dim", "ffn", "gated"]
    names += ["vocab", "tied", "norm", "position", "qkv_bias", "experts", "top_k"]
    ours = {name: getattr(model, name) for name in (*names, "shared_expert_ffn")} | {
        "parameters": parameters(model),
        "linear_bias": model.ffn_bias,
        "expert_ffn": model.active_ffn if model.experts else 0,
    }
    assert {name: str(value).lower() for name, value in ours.items()} == {n: row[n] for n in ours}
    assert model.max_positions == int(row["seq"] or 512)  # relative positions set no limit


@each_row
def test_other_features(row):
    model = find_model(row["name"]).model
    stated = dict(item.partition("=")[::2] for item in row["other_features"].split(";"))
    spellings = {"gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh", "geglu": "gelu"}
    scaling = model.rope_scaling
    assert model.activation == spellings.get(stated["act"], stated["act"])
    assert model.rope_theta == float(stated.get("rope_theta", 10000))
    assert model.rope_fraction == float(stated.get("rotary_percent", 1))
    assert (scaling and f"{scaling.kind}x{scaling.factor:g}") == stated.get("rope_scaling")
    assert (model.sliding_window or 0) == int(stated.get("sliding_window", "0").split()[0])
    assert model.qk_norm == ("qk_norm" in stated)
    assert model.zero_centered_norm == ("zero_centered_gamma" in stated)
    assert model.scaled_embeddings == ("scaled_embeddings" in stated)
    assert bool(model.logit_softcap) == ("softcap" in stated)


@pytest.mark.parametrize(
    "name",
    [row["name"] for row in ROWS if PRESET_FAMILIES[row["name"]].name in ("gpt3", "bert", "t5")],
)
def test_learning_rate_is_the_bands(name):
    model, training = find_model(name)
    assert training.lr == band_lr(PRESET_FAMILIES[name], model)


@pytest.mark.parametrize("name", PRESET_FAMILIES)
def test_every_preset_is_a_legal_recipe(name):
    assert why_illegal(PRESET_FAMILIES[name].pretrain_recipe(name)) == []


@pytest.mark.parametrize("module", [name for name in recipes.__all__ if name.islower()])
def test_pretrain_recipe(module):
    recipe = getattr(recipes, module).pretrain_recipe(num_nodes=3, num_gpus_per_node=4)
    assert module.startswith(recipe.model.family)
    assert (recipe.cluster.gpus, recipe.cluster.nodes, recipe.layout.dp) == (12, 3, 12)
    assert why_illegal(recipe) == []
    assert recipe.training.tokenizer
    assert 0 < recipe.training.schedule.warmup_steps < recipe.training.steps


@pytest.mark.parametrize(
    "arguments",
    [{"num_nodes": 0}, {"num_nodes": 1.5}, {"num_gpus_per_node": -1}, {"gpu": "h1000"}],
)
def test_pretrain_recipe_refuses_bad_arguments(arguments):
    with pytest.raises(InputError):
        recipes.gpt3.pretrain_recipe(**arguments)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_omegaconf_takes_a_recipe_as_a_structured_config(family):
    recipe = FAMILIES[family].pretrain_recipe()
    config = OmegaConf.structured(recipe)
    assert (config.model.hidden, config.layout.dp) == (recipe.model.hidden, 8)
    assert OmegaConf.to_object(config) == recipe


def test_omegaconf_takes_a_recipe_with_a_pipeline():
    recipe = modify_cfg(recipes.gpt3.pretrain_recipe(), pp=2)
    assert sum(map(sum, OmegaConf.structured(recipe).layout.chunk_layers)) == 32


def test_omegaconf_takes_a_recipe_with_a_batch_schedule():
    training = recipes.gpt3.pretrain_recipe().training
    growing = replace(training, batch_schedule=((0, 8), (10**9, training.gbs)))
    assert OmegaConf.to_object(OmegaConf.structured(growing)) == growing


def test_customary_sequence_lengths():
    assert find_model("llama3_8b").training.seq == 8192
    assert find_model("gpt3_175b").training.seq == 2048


def test_active_parameters_of_mixtral():
    assert round(active_parameters(find_model("mixtral_8x7b").model) / 1e9, 1) == 12.9


@pytest.mark.parametrize("name", TINY)
def test_tiny_presets(name):
    model = find_model(name).model
    assert (model.layers, model.vocab) == (4, 1024)
    assert model.heads >= 4


@pytest.mark.parametrize("gpu", shipped_names("gpu"))
def test_every_card_has_its_usual_precision(gpu):
    card = cluster_of(gpu).gpu
    assert card.tflops(card.usual_precision) > 0
    assert card.usual_precision == {"volta": "fp16", "cpu": "fp32"}.get(card.generation, "bf16")
