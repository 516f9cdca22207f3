"""The table of weight names, backwards: transformers is the judge of what comes out."""

import json
from dataclasses import replace

import pytest

from configurator.errors import InputError
from configurator.huggingface.export import plan_export
from configurator.huggingface.model_types import text_model_in
from configurator.huggingface.weight_names import NAMINGS
from configurator.recipes.sections import RopeScaling
from tests.support.jobs import cpu_recipe
from tests.train.test_huggingface import model_in
from tests.train.test_huggingface_architectures import (
    KINDS,
    MULTIMODAL_ROPE,
    NO_DROPOUT,
    TOKENS,
    YARN,
    Kind,
    of_type,
    with_vision,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("huggingface_export")]

LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 3.0}
SIGLIP = {
    "model_type": "siglip_vision_model",
    **{"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 16},
    **{"num_attention_heads": 2, "image_size": 32},
}
ALL_KINDS = KINDS | {
    "gpt2": Kind(of_type("gpt2", NO_DROPOUT)),
    "llama": Kind(of_type("llama", rope_parameters=LLAMA3, attention_bias=True, mlp_bias=True)),
    "mistral": Kind(of_type("mistral", head_dim=12, sliding_window=8)),
    "qwen2": Kind(of_type("qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=1)),
    "qwen3": Kind(of_type("qwen3", head_dim=16, tie_word_embeddings=True, rope_parameters=YARN)),
    "qwen2_vl": Kind(
        with_vision(of_type("qwen2_vl_text", rope_parameters=MULTIMODAL_ROPE))
        | {"vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 64}}
    ),
    "llava": Kind(
        {"model_type": "llava", "text_config": of_type("llama"), "vision_config": SIGLIP}
    ),
    "granite4_vision": Kind(
        with_vision(of_type("granite4_vision_text"))
        | {"vision_config": SIGLIP, "downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]}
    ),
    "stacked_mixtral": KINDS["mixtral"]._replace(original_format=False),
    "stacked_granite": KINDS["granitemoeshared"]._replace(original_format=True),
    "stacked_qwen3_vl": KINDS["qwen3_vl_moe"]._replace(original_format=False),
}


class Source:
    """A folder that transformers saved, read as our trainer reads it."""

    def __init__(self, folder, kind):
        from safetensors.torch import load_file

        from tests.support import tiny_transformers as tiny

        built = tiny.random_model(kind.config)
        built.save_pretrained(folder, save_original_format=kind.original_format)
        if kind.prediction:
            changes, names = kind.prediction
            tiny.add_prediction_layer(built, folder, kind.config | changes, names, TOKENS)
        self.folder, self.logits = folder, logits_of(built)
        self.model = replace(model_in(folder), mtp_layers=int(bool(kind.prediction)))
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = load_file(folder / "model.safetensors")
        self.shapes = {name: tuple(x.shape) for name, x in self.tensors.items()}

    def exported(self, export, *, with_original=True):
        from configurator.train.huggingface_weights import open_weights

        source = open_weights(self.folder, self.model, None)
        original = self.tensors.get if with_original else None
        tensors = written(export, lambda key: source(key, (), ()), original)
        return tensors | {name: self.tensors[name] for name in export.carried}


def written(export, read, original=None):
    import torch

    from configurator.train.huggingface_export import stored_parts

    tensors = {name: torch.full(shape, torch.nan) for name, shape in export.shapes.items()}
    for part, values in stored_parts(export, read, original):
        (tensors[part.name] if part.at is None else tensors[part.name][part.at]).copy_(values)
    return tensors


def logits_of(model):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([TOKENS]), use_cache=False).logits


def loaded(folder, config, tensors):
    """Return transformers' model of a folder, which must have its tensors and no others."""
    from safetensors.torch import save_file

    from tests.support.tiny_transformers import auto_class

    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    model, report = auto_class(config).from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    layers = model.config.get_text_config().num_hidden_layers
    unexpected = [x for x in report["unexpected_keys"] if f".layers.{layers}." not in x]
    assert not report["missing_keys"] and not unexpected and not report["mismatched_keys"]
    return model


def assert_close(logits, expected):
    assert (logits - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    made = {}

    def make(name):
        if name not in made:
            made[name] = Source(tmp_path_factory.mktemp(name), ALL_KINDS[name])
        return made[name]

    return make


def test_every_type_with_names_is_tried_here():
    tried = {text_model_in(kind.config).type_name for kind in ALL_KINDS.values()}
    assert set(NAMINGS) - tried == {"kimi_k2"}  # transformers has no such class of its own


@pytest.mark.parametrize("name", ALL_KINDS)
def test_what_goes_in_comes_out_bit_for_bit(source, name):
    first = source(name)
    export = plan_export(first.model, first.config, first.shapes)
    tensors = first.exported(export)
    assert set(tensors) == set(first.tensors)
    assert [x for x in tensors if not tensors[x].equal(first.tensors[x])] == []
    assert bool(export.carried) == ("vision_config" in first.config)
    changed = {x: y for x, y in export.config.items() if first.config.get(x) != y}
    assert changed in ({}, {"num_nextn_predict_layers": first.model.mtp_layers})


@pytest.mark.parametrize("name", ALL_KINDS)
def test_without_the_source_transformers_still_computes_the_same(source, tmp_path, name):
    first = source(name)
    export = plan_export(first.model, None, {})
    tensors = first.exported(export, with_original=False)
    assert_close(logits_of(loaded(tmp_path, export.config, tensors)), first.logits)


YARN_BY_4 = RopeScaling(kind="yarn", factor=4, original_positions=16, beta_fast=4, truncate=False)
AS_YARN = YARN | {"beta_fast": 4, "truncate": False}
LONGER = {"rope_theta": 100, "rope_scaling": YARN_BY_4, "max_positions": 128}
# What the recipe changes, and how a user would have told transformers the same.
CHANGES = {
    "llama": (LONGER, {"rope_parameters": AS_YARN}),
    "qwen3": (
        {"rope_theta": 50, "rope_scaling": None, "norm_eps": 0.1},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 50}, "rms_norm_eps": 0.1},
    ),
    "gpt_oss": (
        {"rope_scaling": None, "top_k": 2},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 100}, "num_experts_per_tok": 2},
    ),
    "moonlight": (LONGER, {"rope_parameters": AS_YARN}),
    "mistral": ({"sliding_window": None}, {"sliding_window": None}),
    "ministral": ({"sliding_window": None}, {"layer_types": ["full_attention"] * 2}),
    "mixtral": (LONGER, {"rope_parameters": AS_YARN, "head_dim": 8}),
    "qwen3_vl": (LONGER, {"rope_parameters": MULTIMODAL_ROPE | AS_YARN}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_the_recipe_changes_reaches_transformers(source, tmp_path, name):
    from tests.support.tiny_transformers import random_model

    first, (fields, keys), config = source(name), CHANGES[name], ALL_KINDS[name].config
    export = plan_export(replace(first.model, **fields), first.config, first.shapes)
    assert export.config["model_type"] == first.config["model_type"]
    ours = logits_of(loaded(tmp_path, export.config, first.exported(export)))
    is_nested = "text_config" in config
    changed = config | ({"text_config": config["text_config"] | keys} if is_nested else keys)
    assert_close(ours, logits_of(random_model(changed)))
    assert (ours - first.logits).abs().max() > 1e-2


def test_padding_rows_are_left_out(source):
    import torch

    first = source("qwen3")
    export = plan_export(first.model, None, {})
    export = export._replace(weights=dict([next(iter(export.weights.items()))]))
    padded = torch.randn(384, 64)
    assert written(export, lambda _: padded)["model.embed_tokens.weight"].equal(padded[:301])
    with pytest.raises(InputError, match=r"has the shape \(300, 64\), not \(301, 64\)"):
        written(export, lambda _: padded[:300])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_norm_with_an_offset_is_the_original_only_until_it_is_trained(source, precision):
    import torch

    first, key = source("qwen3_5"), "decoder.layers.0.self_attention.out_norm.weight"
    export = plan_export(first.model, first.config, first.shapes)
    export = export._replace(weights={key: export.weights[key]})
    [name], original = export.shapes, torch.linspace(0.001, 0.4, 12)
    held = (original - 1).to(getattr(torch, precision))
    assert not (held.float() + 1).equal(original)
    assert written(export, lambda _: held, lambda _: original)[name].equal(original)
    trained = held / 2
    assert written(export, lambda _: trained, lambda _: original)[name].equal(trained.float() + 1)


def test_the_model_is_written_as_it_was_trained():
    from configurator.train.huggingface_export import trained_model

    def trained(preset, fields):
        return trained_model(cpu_recipe(preset, 1, fields, {}))

    dynamic = RopeScaling(kind="dynamic", factor=2)
    model, notes = trained("llama_tiny", {"rope_scaling": dynamic})
    assert model.rope_scaling is None and "plain RoPE for dynamic scaling" in notes[0]
    llama3 = RopeScaling(kind="llama3", factor=4, original_positions=32)
    model, _ = trained("llama_tiny", {"rope_scaling": llama3})
    assert model.rope_scaling.original_positions == 8192
    model, _ = trained("mixtral_tiny", {"top_k": 1})
    assert not model.normalize_top_k
    assert trained("deepseek_tiny", {"attention_scale": 0.5})[0].attention_scale is None
    assert trained("ministral3_3b", {})[0].rope_scaling.kind == "yarn"
    model, notes = trained("llama4_maverick", {})
    assert model.query_scaling.only_without_rope and "last query" in notes[0]
    scout = {"qk_norm": True, "qk_norm_kind": "l2", "rope_pattern": "RN"}
    with pytest.raises(InputError, match="an L2 norm also in layers without RoPE"):
        trained("llama_tiny", scout)
