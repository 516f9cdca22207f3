"""Sizes, shapes and budgets. The figures are those of NVIDIA NeMo's Auto Configurator."""

import math
from dataclasses import replace

import numpy as np
import pytest

from configurator import InputError, calculate_model_size, derive_shape, estimate_training_time
from configurator.recipes.catalog import FAMILIES, find_model
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.overrides import with_overrides
from configurator.sizing.shape import size_error, sized_model

SIZED = [name for name, family in FAMILIES.items() if not family.why_no_size]
# The limit in billions, hidden, heads, and lr x 1e4 or the FFN.
DECODER = [
    (0.25, 768, 12, 6), (0.5, 1024, 16, 3), (1, 1536, 16, 2.5), (2, 2048, 16, 2),
    (3, 2560, 32, 1.6), (4.5, 3072, 32, 1.4), (8, 4096, 32, 1.2), (15, 5120, 40, 1),
    (25, 6144, 48, 1), (52, 8192, 64, 0.8), (105, 10240, 80, 0.7), (205, 12288, 96, 0.6),
    (405, 20480, 128, 0.5), (805, 20480, 128, 0.4), (1105, 25600, 160, 0.3),
]  # fmt: skip
BERT = [
    (0.25, 768, 12, 2), (0.5, 1024, 16, 2), (1, 1536, 16, 1), (2, 2048, 16, 1), (4.5, 2560, 32, 1),
    (8, 4096, 32, 1), (15, 5120, 40, 1), (25, 6144, 48, 1), (46.5, 7680, 48, 1),
    (165.5, 9216, 96, 1), (250.5, 12288, 96, 1),
]  # fmt: skip
T5 = [
    (0.1, 512, 6, 1024), (0.4, 768, 12, 2048), (1, 1024, 16, 2816), (5, 2048, 32, 5120),
    (15, 4096, 64, 10240), (25.9, 5120, 80, 10880), (43, 6144, 96, 10880), (85.5, 6144, 96, 16384),
    (165.5, 7680, 96, 20480), (250, 12288, 96, 32768),
]  # fmt: skip
MT5 = [(0.25, 512, 6, 1024), (0.5, 768, 12, 2048), (1.2, 1024, 16, 2816), *T5[3:]]


def edges(bands, inclusive_from=math.inf):
    """The smallest and the largest size of each band, with the band's figures."""
    start = None
    for limit, *figures in bands:
        inclusive = limit >= inclusive_from
        if start:
            yield start, *figures
        yield limit if inclusive else limit - 1e-6, *figures
        start = limit + 1e-6 if inclusive else limit


@pytest.mark.parametrize(("size", "hidden", "heads", "lr"), list(edges(DECODER)))
def test_decoder_bands(size, hidden, heads, lr):
    shape = derive_shape("gpt3", size)
    assert (shape.hidden, shape.heads, shape.ffn) == (hidden, heads, 4 * hidden)
    assert shape.lr == pytest.approx(lr * 1e-4)


@pytest.mark.parametrize(("size", "hidden", "heads", "lr"), list(edges(BERT, 25)))
def test_bert_bands(size, hidden, heads, lr):
    shape = derive_shape("bert", size)
    assert (shape.hidden, shape.heads, shape.ffn) == (hidden, heads, 4 * hidden)
    assert shape.lr == pytest.approx(lr * 1e-4)


@pytest.mark.parametrize(
    ("family", "size", "hidden", "heads", "ffn"),
    [*(("t5", *edge) for edge in edges(T5, 85.5)), *(("mt5", *edge) for edge in edges(MT5, 85.5))],
)
def test_t5_bands(family, size, hidden, heads, ffn):
    shape = derive_shape(family, size)
    assert (shape.hidden, shape.heads, shape.ffn) == (hidden, heads, ffn)
    assert (shape.head_dim, shape.lr) == (64, 1e-4)


@pytest.mark.parametrize(
    ("family", "size", "limit"),
    [
        ("gpt3", 1105, "1105"),
        ("llama", math.inf, "1105"),
        ("mixtral", 1e5, "1105"),
        ("qwen_moe", 1e6, "1105"),
        ("bert", 250.51, "250.5"),
        ("t5", 250.01, "250"),
        ("mt5", 251, "250"),
    ],
)
def test_beyond_the_last_band(family, size, limit):
    with pytest.raises(ValueError, match=f"limit.* {limit} billion"):
        derive_shape(family, size)


@pytest.mark.parametrize("size", [0, -1, math.nan, "7", None, True, 1e-9])
def test_bad_sizes(size):
    with pytest.raises(InputError, match="size="):
        derive_shape("gpt3", size)


@pytest.mark.slow
@pytest.mark.parametrize("name", SIZED)
def test_sizes_land_within_five_percent_in_the_familys_own_block(name):
    family = FAMILIES[name]
    template = family.preset(family.template).model
    smallest = 0.2 if name == "minimax" else 0.1  # below that it has one head, which none can share
    for size in np.geomspace(smallest, family.bands[-1].limit_billions * 0.999, 30).tolist():
        model = sized_model(family, size, {}).preset.model
        others = (with_overrides(model, {"layers": model.layers + n}) for n in (-1, 1))
        error = size_error(model, size)
        # Where no depth is that close, which happens only to small models, the nearest is taken.
        assert error <= 0.05 or (size < 3 and all(size_error(x, size) > error for x in others)), (
            size
        )
        for field in ("gated", "tied", "experts", "top_k", "norm", "position", "vocab"):
            assert getattr(model, field) == getattr(template, field)
        assert (model.kv_heads < model.heads) == (template.kv_heads < template.heads), size


def test_a_depth_with_many_divisors_is_preferred():
    # 1.3B is nearest to 24 layers and 13B to 40; 2.7B would be 33, and 6.9B too.
    assert [derive_shape("gpt3", size).layers for size in (1.3, 13, 2.7, 6.9)] == [24, 40, 32, 32]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "qwen_moe"])
@pytest.mark.parametrize("size", [10, 30, 100, 400, 2000])
def test_experts_take_the_band_of_their_active_parameters(family, size):
    model, training = sized_model(FAMILIES[family], size, {}).preset
    _, hidden, _, lr = next(band for band in DECODER if active_parameters(model) / 1e9 < band[0])
    assert (model.hidden, training.lr) == (hidden, pytest.approx(lr * 1e-4))
    assert parameters(model) == pytest.approx(size * 1e9, rel=0.05)


def test_a_narrowed_model_is_not_hundreds_of_layers_deep():
    assert derive_shape("nemotron", 0.13).layers < 100


def test_a_stump_is_made_narrower_and_says_so(configure):
    document = configure("model=nemotron size=0.3 top=1 format=json").json
    assert document["model"]["hidden"] < 1024
    assert document["model"]["layers"] >= 6
    assert any("1024" in note and "embeddings" in note for note in document["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "size", "preset"),
    [
        *(("gpt3", size, f"gpt3_{size}b") for size in (7, 20, 40, 175)),
        ("llama", 7, "llama2_7b"),
        ("llama", 8, "llama3_8b"),
        ("llama", 13, "llama2_13b"),
        ("llama", 70, "llama3_70b"),
        ("llama", 405, "llama31_405b"),
        ("mistral", 7, "mistral_7b"),
        ("mixtral", 47, "mixtral_8x7b"),
        ("mixtral", 141, "mixtral_8x22b"),
        ("deepseek", 16, "deepseek_v2_lite"),
        ("glm", 106, "glm45_air"),
        ("gpt_oss", 120, "gpt_oss_120b"),
        ("bert", 0.11, "bert_110m"),
        ("bert", "340m", "bert_340m"),
    ],
)
def test_published_sizes(configure, family, size, preset):
    line = f"model={family} size={size} gpus=256 gpu=b300 tp=4 cp=1 mbs=1 top=1 format=json"
    model = configure(line).json["model"]
    assert (model["name"], model["parameters"]) == (preset, parameters(find_model(preset).model))


def test_no_other_size_is_published():
    assert sum(len(family.published_sizes) for family in FAMILIES.values()) == 29


@pytest.mark.parametrize("name", SIZED)
def test_a_published_size_is_near_its_models(name):
    for size, preset in FAMILIES[name].published_sizes.items():
        assert size_error(find_model(preset).model, size) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size"), [("gpt3", 5), ("t5", 3), ("gemma", 7), ("qwen", 8.0)])
def test_a_derived_shape_never_takes_the_name_of_another_model(configure, family, size):
    model = configure(f"model={family} size={size} gpus=16 top=1 format=json").json["model"]
    assert model["parameters"] == derive_shape(family, size).parameters
    assert model["name"] not in FAMILIES[family].rows


@pytest.mark.parametrize("family", ["gpt3", "llama", "mixtral", "bert", "t5"])
@pytest.mark.parametrize(
    "fixed",
    [
        {"layers": 20},
        {"hidden": 2304},
        {"heads": 8},
        {"ffn": 9000},
        {"vocab": 70001},
        {"head_dim": 96},
    ],
    ids=str,
)
def test_overrides_stay_and_size_settles_the_rest(family, fixed):
    model = sized_model(FAMILIES[family], 6, fixed).preset.model
    assert {name: getattr(model, name) for name in fixed} == fixed
    assert parameters(model) == pytest.approx(6e9, rel=0.05)


@pytest.mark.parametrize("kv_heads", [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 64])
def test_kv_heads_stay_and_the_heads_follow(kv_heads):
    model = sized_model(FAMILIES["llama"], 6, {"kv_heads": kv_heads}).preset.model
    assert model.kv_heads == kv_heads
    assert parameters(model) == pytest.approx(6e9, rel=0.05)


def test_an_override_of_a_published_size_is_made_up_for(configure):
    model = configure("model=gpt3 size=7 model.layers=16 gpus=16 top=1 format=json").json["model"]
    assert model["layers"] == 16
    assert model["parameters"] == pytest.approx(7e9, rel=0.05)


@pytest.mark.parametrize(
    "line", ["model=gpt3 size=7 model.layers=12 model.hidden=768", "model=llama3_8b size=13"]
)
def test_a_size_with_nothing_left_to_settle_is_a_contradiction(configure, line):
    result = configure(line)
    assert result.code == 2
    assert "contradicts" in result.err


def test_the_learning_rate_reaches_the_job(configure):
    document = configure("model=gpt3 size=1.3 top=1 format=json").json
    words = document["candidates"][0]["megatron_args"]
    assert document["training"]["lr"] == float(words[words.index("--lr") + 1]) == 2e-4


@pytest.mark.parametrize(
    ("gpus", "days", "tflops", "tokens", "size"),
    [
        (8, 7, 140, 300, 0.28),
        (128, 30, 100, 3000, 1.38),
        (256, 20, 140, 600, 12.9),
        (1028, 30, 240, 100, 799.37),
        (1024, 14, 1400, 340, 637.53),
    ],
)
def test_budget_to_size(gpus, days, tflops, tokens, size):
    for family in ("gpt3", "bert", "t5", "llama"):
        assert calculate_model_size(gpus, days, None, tflops, tokens, family) == size
    mt5 = calculate_model_size(gpus, days, None, tflops, tokens, "mt5")
    assert mt5 == pytest.approx(0.87 * size, abs=0.01)


@pytest.mark.parametrize(
    ("size", "gpus", "tflops", "tokens", "days"),
    [
        (175, 1024, 140, 300, 33.91),
        (35, 512, 60, 3000, 316.48),
        (0.8, 128, 140, 1000, 4.13),
        (0.123, 8, 100, 1000, 14.24),
        (0.01, 1, 32, 346, 10.01),
    ],
)
def test_size_to_days(size, gpus, tflops, tokens, days):
    assert estimate_training_time(size, gpus, tflops, tokens, "gpt3") == days
    mt5 = estimate_training_time(size, gpus, tflops, tokens, "mt5")
    assert mt5 == pytest.approx(1.15 * days, abs=0.011)


def test_a_given_size_stands():
    assert calculate_model_size(8, 7, 5, 140, 300, "gpt3") == 5


@pytest.mark.parametrize("bad", [0, -1, math.nan, math.inf, "8", True])
def test_bad_budgets(bad):
    with pytest.raises(InputError, match="gpu_count"):
        calculate_model_size(bad, 7)
    with pytest.raises(InputError, match="tflops_per_gpu"):
        estimate_training_time(7, 8, bad, 300)


@pytest.mark.slow
def test_the_command_follows_the_rule_of_thumb_at_a_stated_rate(configure):
    line = "model=gpt3 gpus=256 days=20 tflops=140 tokens=600 top=1 format=json"
    assert configure(line).json["model"]["parameters"] == derive_shape("gpt3", 12.9).parameters
    line = "model=gpt3 size=175 gpus=1024 tflops=140 tokens=300 tp=8 top=1 format=json"
    assert configure(line).json["candidates"][0]["days"] == 33.91


@pytest.mark.parametrize(
    ("preset", "vocab", "seq", "hidden", "layers", "ffn", "heads", "head_dim", "billions"),
    [
        ("gpt3_7b", 32000, 4096, 1024, 24, 4096, 32, 32, 0.34),
        ("gpt3_7b", 32000, 8192, 4608, 32, 18432, 36, 128, 8.34),
        ("bert_110m", 128000, 512, 768, 16, 2048, 12, 64, 0.19),
        ("t5_3b", 50000, 512, 4096, 24, 10240, 64, 32, 8.67),
    ],
)
def test_counts_round_to_nemos(preset, vocab, seq, hidden, layers, ffn, heads, head_dim, billions):
    block = find_model(preset).model
    model = replace(
        block,
        vocab=vocab,
        max_positions=seq,
        hidden=hidden,
        layers=layers,
        decoder_layers=layers if block.decoder_layers else 0,
        ffn=ffn,
        heads=heads,
        kv_heads=heads,
        head_dim=head_dim,
    )
    assert round(parameters(model) / 1e9, 2) == billions
