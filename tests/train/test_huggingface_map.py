"""The map of weights loses nothing, and files that it cannot load are refused at planning."""

import json
import math
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.errors import InputError
from configurator.huggingface.model_types import MODEL_TYPES
from configurator.huggingface.weight_files import check_weights
from configurator.huggingface.weight_map import prediction_map, weight_map
from configurator.huggingface.weight_names import NAMINGS, naming_of
from configurator.huggingface.weight_rows import grouped_qkv, interleaved_ends, sections
from configurator.sizing.counts import mtp_parameters, parameters
from tests.support.jobs import recipe_for
from tests.train.test_huggingface import mapped_shapes, model_in, write_shapes, write_zeros_for
from tests.train.test_huggingface_architectures import KINDS, of_type, with_vision

SHAPES = Path(__file__).parents[2] / "data" / "shapes"
PUBLISHED = ("deepseek-v2-lite", "gpt-oss-120b", "nemotron-3.5-lightning", "nemotron-h-8b")
JOB = "model=weights mode=finetune gpu=cpu seq=16 top=1 out=job"


def folder_of(parent, config):
    folder = parent / "weights"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def elements(weights):
    """Those of the stored tensors that are parameters, as transformers counts them."""
    shapes = {part.name: part.shape for weight in weights.values() for part in weight.parts}
    is_buffer = {x: x.endswith("correction_bias") and "statics" not in x for x in shapes}
    return sum(math.prod(shape) for name, shape in shapes.items() if not is_buffer[name])


def test_every_naming_is_of_a_type_that_is_read():
    assert set(NAMINGS) <= set(MODEL_TYPES)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_map_holds_every_parameter_of_a_published_shape(name):
    path = SHAPES / f"{name}.json"
    model, naming = model_in(path), naming_of(json.loads(path.read_text()))
    assert elements(weight_map(model, naming, {})) == parameters(model)
    if model.mtp_layers:
        assert elements(prediction_map(model, naming, {}, 0)) == mtp_parameters(model)


@pytest.mark.parametrize("name", KINDS)
def test_every_stored_row_goes_to_one_place(tmp_path, name):
    model = model_in(folder_of(tmp_path, KINDS[name].config))
    weights = weight_map(model, naming_of(KINDS[name].config), {})
    if model.tied:
        del weights["output_layer.weight"]
    taken = defaultdict(list)
    for parts, rows, _ in weights.values():
        count = sum(part.row_count for part in parts)
        taken[parts, count] += list(range(count) if rows is None else rows)
    assert all(sorted(rows) == list(range(count)) for (_, count), rows in taken.items())
    used = [part for parts, _ in taken for part in parts]
    assert len(used) == len(set(used))


COUNTS = st.integers(1, 5)


@pytest.mark.slow
@given(COUNTS, COUNTS, COUNTS, st.booleans(), st.booleans())
def test_a_group_of_heads_is_whole_in_its_rows(groups, each, pairs, gated, interleaved):
    shape = {"kv_heads": groups, "heads": groups * each, "head_dim": 2 * pairs}
    model = replace(recipe_for("llama_tiny", 1).model, attention_gate=gated, **shape)
    rows = grouped_qkv(model, interleaved_rope=interleaved).reshape(groups, -1)
    queries = np.repeat(range(groups), each * 2 * pairs * (1 + gated))
    keys = np.repeat(range(groups), 2 * pairs)
    assert sorted(rows.ravel()) == list(range(rows.size))
    group_of_row = np.concatenate([queries, keys, keys])
    assert [set(group_of_row[own]) for own in rows] == [{group} for group in range(groups)]


def test_rows_are_regrouped_and_interleaved():
    found = sections({"a": 2, "b": 4}, groups=2, start=10)
    assert {name: list(x) for name, x in found.items()} == {"a": [10, 13], "b": [11, 12, 14, 15]}
    assert list(interleaved_ends(2, 7, 6)) == [0, 1, 4, 2, 5, 3, 6, 7, 8, 11, 9, 12, 10, 13]


@pytest.mark.parametrize(
    ("config", "prefix"),
    [
        (KINDS["deepseek_v3"].config | {"model_type": "kimi_k2"}, "model."),
        (
            {"model_type": "kimi_k25", "text_config": KINDS["moonlight"].config},
            "language_model.model.",
        ),
        (with_vision(of_type("qwen2_vl_text")), "model.language_model."),
    ],
)
def test_a_language_model_is_found_within_another(tmp_path, config, prefix):
    folder = folder_of(tmp_path, config)
    write_shapes(folder, {prefix + name: x for name, x in mapped_shapes(folder).items()})
    stored = check_weights(folder, model_in(folder)).stored
    assert stored["norm.weight"].name == f"{prefix}norm.weight"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"), [("deepseek_v3", "fp8"), ("gpt_oss", "mxfp4"), ("qwen3_5_moe", "fp8")]
)
def test_quantized_weights_are_refused_by_their_method(configure, tmp_path, name, method):
    config = KINDS[name].config | {"quantization_config": {"quant_method": method}}
    write_zeros_for(folder_of(tmp_path, config))
    code, _, err = configure(JOB)
    assert code == 2 and f"the weights are quantized ({method})" in err, err
    assert configure(f"{JOB} init=null").code == 0


def test_quantized_weights_are_known_by_their_tensors_too(tmp_path):
    folder = folder_of(tmp_path, KINDS["gpt_oss"].config)
    shapes = mapped_shapes(folder)
    write_shapes(folder, shapes, dtype="F8_E4M3")
    with pytest.raises(InputError, match=r"quantized \(.* is F8_E4M3\)"):
        check_weights(folder, model_in(folder))
    write_shapes(folder, {f"{x}_blocks" if x.endswith("_proj") else x: shapes[x] for x in shapes})
    with pytest.raises(InputError, match=r"quantized \(MXFP4\)"):
        check_weights(folder, model_in(folder))


@pytest.mark.slow
def test_prediction_layers_that_the_files_lack_are_planned_with_a_warning(configure, tmp_path):
    write_zeros_for(folder_of(tmp_path, KINDS["glm4_moe"].config | {"num_nextn_predict_layers": 1}))
    warning = "Prediction layer 1 starts from random weights"
    for line in (JOB, "check job"):
        code, out, _ = configure(line)
        assert code == 0 and warning in out, line
    code, out, _ = configure(f"{JOB}2 model.mtp_layers=0")
    assert code == 0 and warning not in out


@pytest.mark.parametrize("key", ["dense_layers=0", "expert_ffn=32", "ffn=32"])
def test_other_experts_than_the_weights_are_refused(configure, tmp_path, key):
    write_zeros_for(folder_of(tmp_path, KINDS["deepseek_v3"].config))
    code, _, err = configure(f"{JOB} model.{key}")
    assert code == 2 and f"model.{key.partition('=')[0]}=" in err and "differs" in err, err
