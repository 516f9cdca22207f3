import csv
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

SHAPES = Path(__file__).parents[2] / "data" / "shapes"
LLAMA = {"gpu": "h100", "gpus": 64, "layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8}
LLAMA |= {"ffn": 14336, "gated": 1, "vocab": 128256, "tied": 0, "seq": 8192, "gbs": 512, "mbs": 1}
CLEAN = (
    "id,gpu,gpus,layers,hidden,heads,vocab,seq,gbs,mbs,tp,sequence_parallel,dropout,step_seconds\n"
    "a,h100,64,32,4096,32,50257,2048,1024,2,2,1,0.1,2.625\n"
    "b,a100-80gb,8,24,2048,16,50257,1024,64,4,1,0,0,1.5\n"
)


def write_runs(rows, name="runs.csv"):
    with Path(name).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


@pytest.fixture
def predict(configure):
    def run(*changes, options=""):
        write_runs([LLAMA | change for change in changes])
        return configure(f"predict runs=runs.csv format=json {options}").json["runs"]

    return run


def test_predictions_are_the_planners(configure, predict):
    candidates = configure("model=llama3_8b gpus=64 top=60 format=json").json["candidates"]
    layouts = [candidate["layout"] for candidate in candidates]
    assert any(x["pp"] > 1 for x in layouts) and any(x["cp"] > 1 for x in layouts)
    rows = [
        {key: value for key, value in x.items() if key not in ("dp", "chunk_layers")}
        for x in layouts
    ]
    for candidate, answer in zip(candidates, predict(*rows), strict=True):
        for key in ("step_seconds", "peak_memory_gib", "step_seconds_range"):
            assert answer[key] == pytest.approx(candidate[key], rel=1e-4), candidate["name"]
        assert answer["fits"]


def test_layouts_that_we_would_not_emit_are_answered(predict):
    odd = [
        {"tp": 64},
        {"pp": 64},
        {"pp": 4, "zero": 3},
        {"pp": 8, "vpp": 8, "gbs": 24},
        {"vpp": 2},
        {"gbs": 100, "mbs": 3},
        {"decoder_layers": 32, "pp": 2},
    ]
    assert all(answer["step_seconds"] > 0 < answer["peak_memory_gib"] for answer in predict(*odd))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"gpu": "h1000"}, "h100"),
        ({"layers": ""}, "layers is empty"),
        ({"heads": 0}, "heads"),
        ({"tp": 3}, "does not divide gpus=64"),
        ({"mbs": 1.5}, "whole number"),
        ({"seq": "-1"}, "seq=-1"),
        ({"hidden": "1e99"}, "hidden"),
        ({"precision": "fp4"}, "precision=fp4"),
        ({"ep": 2}, "experts"),
        ({"pp": 2, "stage_layers": "16 15"}, "add up to 32"),
        ({"pp": 2, "pipeline_layout": "Et*16|t*15L"}, "for 32 layers"),
        ({"recompute_modules": "mpl"}, "mlp"),
        ({"mode": "dpo"}, "mode=dpo"),
        ({"step_seconds": "fast"}, "step_seconds=fast"),
    ],
)
def test_a_bad_row_gets_an_error_and_the_others_an_answer(predict, change, words):
    first, bad, last = predict({"id": "x"}, {"id": "y"} | change, {"id": "z", "tp": 2})
    assert set(bad) == {"id", "error"} and bad["id"] == "y" and words in bad["error"]
    assert (first["id"], last["id"]) == ("x", "z") and last["step_seconds"] > 0


def test_memory_is_of_the_rows_kind_and_rank(predict):
    kinds = predict(*({"pp": 4, "memory_kind": x} for x in ("allocated", "reserved", "nvidia-smi")))
    allocated, reserved, whole = (answer["peak_memory_gib"] for answer in kinds)
    assert allocated < reserved < whole
    first, last = predict(
        *({"pp": 4, "framework": "megatron-lm", "memory_rank": x} for x in ("first", "last"))
    )
    assert first["peak_memory_gib"] > last["peak_memory_gib"]


def test_empty_cells_get_the_stated_defaults(predict):
    stated = {"pp": 1, "vpp": 1, "cp": 1, "zero": 1, "sequence_parallel": 1, "recompute": "none"}
    stated |= {"precision": "bf16", "grad_precision": "fp32", "flash_attention": 1, "dropout": 0}
    stated |= {"gpus_per_node": 8, "internode_gbps_per_gpu": 400, "head_dim": 128}
    empty, filled = predict({"id": "a", "tp": 2}, {"id": "a", "tp": 2} | stated)
    assert empty == filled


def test_the_year_changes_no_prediction(predict):
    row = {"id": "a", "framework": "megatron-lm", "ep": 16, "experts": 16, "gpu": "a100-80gb"}
    old, new, apex = predict(row | {"year": 2021}, row | {"year": 2026}, row | {"stack": "apex"})
    assert old == new != apex


def test_a_config_is_found_beside_its_table_and_stands_for_the_shape(configure):
    Path("tables").mkdir()
    shutil.copy(SHAPES / "llama3-8b.json", "tables/model.json")
    job = {key: LLAMA[key] for key in ("gpu", "gpus", "seq", "gbs")} | {"mbs": 1}
    write_runs([job | {"config": "model.json"}, job | {"config": "gone.json"}], "tables/runs.csv")
    write_runs([LLAMA | job])
    found, missing = configure("predict runs=tables/runs.csv format=json").json["runs"]
    (by_columns,) = configure("predict runs=runs.csv format=json").json["runs"]
    assert found == by_columns and "gone.json" in missing["error"]


def test_lora_skips_a_third_of_the_gemms_and_muon_adds_its_iterations(predict):
    sft, lora, muon = predict(
        {"mode": "sft"}, {"mode": "lora"}, {"mode": "sft", "optimizer": "muon"}
    )
    assert 0.67 < lora["step_seconds"] / sft["step_seconds"] < 0.9
    assert 1 < muon["step_seconds"] / sft["step_seconds"] < 1.05
    # Sharded, Muon saves less than the whole embeddings cost the replica that gets them.
    assert lora["peak_memory_gib"] < sft["peak_memory_gib"] < muon["peak_memory_gib"]
    sft, muon = predict({"zero": 0}, {"zero": 0, "optimizer": "muon"})
    assert muon["peak_memory_gib"] < sft["peak_memory_gib"]


def test_routing_is_slowest_in_the_first_steps_and_fastest_when_forced(predict):
    rows = ({"experts": 8, "ep": 8, "balanced_routing": x} for x in (1, "", 0))
    forced, settled, early = (answer["step_seconds"] for answer in predict(*rows))
    assert forced < settled < early


def test_a_pipeline_layout_gives_the_split_and_the_chunks(predict):
    written, counted = predict(
        {"id": "a", "pp": 2, "pipeline_layout": "Et*8|(t*8|)*2t*8L"},
        {"id": "a", "pp": 2, "vpp": 2, "stage_layers": "16 16"},
    )
    assert written == counted


def test_without_mbs_the_fastest_that_fits_is_taken(predict):
    options = predict(*({"tp": 4, "mbs": mbs, "recompute": "none"} for mbs in (1, 2, 4, 8, "")))
    assert not options[3]["fits"]
    assert options[4]["step_seconds"] == min(x["step_seconds"] for x in options[:4] if x["fits"])


def test_names_and_outcomes_change_no_prediction(predict):
    told = {
        "source": "dgxc",
        "model": "llama3.1-8b",
        "sweep": "s",
        "step_seconds": 99,
        "status": "oom",
    }
    blind, informed = predict({"id": "a"}, {"id": "a"} | told)
    assert blind == informed


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "tabs in utf-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "capitals": lambda text: text.upper().replace("A,H", "a,H").replace("B,A", "b,A").encode(),
    "title and empty rows": lambda text: f"Our runs,,\n\n{text}".replace(
        "\nb", "\n,,,\nb"
    ).encode(),
    "excel's separator line": lambda text: f"sep=;\n{text.replace(',', ';')}".encode(),
    "thousands": lambda text: text.replace("50257", '"50,257"').replace("4096", "4096.0").encode(),
    "words for switches": lambda text: text.replace("2,1,0.1", "2,TRUE,0.1").encode(),
    "spaces": lambda text: (
        text.replace(",", " , ").replace("step_seconds", "Step Seconds").encode()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_as_spreadsheets_save_it_reads_like_a_clean_one(configure, form):
    Path("clean.csv").write_text(CLEAN)
    Path("saved.csv").write_bytes(SAVED_AS[form](CLEAN))
    clean = configure("predict runs=clean.csv")
    assert "2.62 (" in clean.out and configure("predict runs=saved.csv") == clean


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no header row"),
        (CLEAN.splitlines()[0], "no runs"),
        (CLEAN.replace("hidden", "width"), "lacks the column hidden"),
        (CLEAN.replace("dropout", "tp"), "tp twice"),
        (CLEAN + "c,h100,8,1,8,1,9,8,8,1,1,0,0,1\n" * 50_000, "limit of 50,000 rows"),
        (CLEAN.replace("h100", "x").replace("a100-80gb", "y"), "gpu=x is not known"),
    ],
    ids=range(6),
)
def test_a_table_without_answers_is_refused(configure, text, words):
    Path("runs.csv").write_text(text)
    result = configure("predict runs=runs.csv")
    assert result.code == 2 and words in result.err


def test_unknown_columns_are_named_and_ids_stay_text(configure):
    write_runs([LLAMA | {"id": "=cmd()", "tensor_parallel": 2}])
    result = configure("predict runs=runs.csv format=csv")
    assert "tensor_parallel" in result.err
    assert next(csv.DictReader(io.StringIO(result.out)))["id"] == "'=cmd()"


LAYOUTS = [{"tp": 2}, {"tp": 4, "mbs": 2}, {"tp": 8, "mbs": 4}, {"pp": 4}, {"tp": 2, "cp": 2}]
LAYOUTS += [{"tp": 2, "pp": 2}]


def write_measured(predict, factors):
    seconds = [
        answer["step_seconds"] * x for answer, x in zip(predict(*LAYOUTS), factors, strict=True)
    ]
    rows = [LLAMA | x | {"step_seconds": t} for x, t in zip(LAYOUTS, seconds, strict=True)]
    write_runs(rows, "measured.csv")


@pytest.mark.slow
def test_calibration_learns_a_slower_cluster_and_plans_use_it(configure, predict):
    write_measured(predict, [1.31, 1.28, 1.3, 1.33, 1.29, 1.3])
    report = configure("calibrate runs=measured.csv out=cal.yaml format=json").json
    assert report["helps"] and report["error_before"] > 0.2 and report["error_after"] < 0.03
    job = "model=llama3_70b gpus=256 tp=8 pp=4 vpp=5 cp=1 mbs=1 top=1 format=json"
    before, after = (
        configure(f"{job} {x}").json["candidates"][0] for x in ("", "calibration=cal.yaml")
    )
    assert after["step_seconds"] / before["step_seconds"] == pytest.approx(1.3, abs=0.06)
    assert "calibrated by cal.yaml" in configure(f"{job} calibration=cal.yaml").err
    checked = configure("check calibration=cal.yaml format=json", after["recipe"]).json
    assert checked["files"][0]["step_seconds"] == after["step_seconds"]


@pytest.mark.slow
def test_calibration_says_when_it_does_not_help(configure, predict):
    write_measured(predict, [1.2, 0.8, 1.2, 0.8, 0.8, 1.2])
    result = configure("calibrate runs=measured.csv out=cal.json")
    assert result.code == 0 and "does not help" in result.out
    assert json.loads(Path("cal.json").read_text())["format"] == 2
    (shipped,), (calibrated,) = predict({}), predict({}, options="calibration=cal.json")
    assert calibrated.pop("step_seconds_range")[1] > shipped.pop("step_seconds_range")[1]
    assert calibrated == shipped


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "words"), [(1000, "100 times"), (0.2, "at their peak")])
def test_calibration_refuses_times_in_another_unit(configure, predict, factor, words):
    write_measured(predict, [1, 1, factor, 1, 1, 1])
    result = configure("calibrate runs=measured.csv out=cal.yaml")
    assert result.code == 2 and words in result.err and not Path("cal.yaml").exists()


def test_calibration_needs_two_different_runs(configure):
    write_runs([LLAMA | {"step_seconds": 9}] * 3)
    result = configure("calibrate runs=runs.csv out=cal.yaml")
    assert result.code == 2 and "at least 2 different runs" in result.err
    assert not Path("cal.yaml").exists()


@pytest.mark.slow
def test_a_calibration_is_replaced_only_if_nobody_edited_it(configure, predict):
    write_measured(predict, [1.3] * 6)
    command = "calibrate runs=measured.csv out=cal.yaml"
    assert [configure(command).code for _ in range(2)] == [0, 0]
    edited = Path("cal.yaml").read_text().replace("tie_share: 0", "tie_share: 0.5 #")
    Path("cal.yaml").write_text(edited)
    assert configure(command).code == 2 and Path("cal.yaml").read_text() == edited
    assert configure(f"{command} overwrite=true").code == 0
    assert configure("calibrate runs=measured.csv out=measured.csv overwrite=true").code == 2


SAMPLE = Path(__file__).parents[1] / "data" / "calibration-format-1.yaml"


def test_a_calibration_of_format_1_opens(predict):
    (shipped,), (calibrated,) = predict({}), predict({}, options=f"calibration={SAMPLE}")
    assert calibrated["step_seconds"] > 1.15 * shipped["step_seconds"]
    stored = yaml.safe_load(SAMPLE.read_text())["step_range"]
    ends = [calibrated["step_seconds"] * stored[end] for end in ("low", "high")]
    assert calibrated["step_seconds_range"] == pytest.approx(ends, rel=1e-4)


def test_a_calibration_of_format_2_opens(predict):
    newer = SAMPLE.with_name("calibration-format-2.yaml")
    (shipped,), (calibrated,) = predict({}), predict({}, options=f"calibration={newer}")
    assert calibrated["step_seconds"] > 1.15 * shipped["step_seconds"]


@pytest.mark.slow
def test_an_unedited_calibration_of_format_1_is_replaced(configure, predict):
    shutil.copy(SAMPLE, "cal.yaml")
    write_measured(predict, [1.3] * 6)
    assert configure("calibrate runs=measured.csv out=cal.yaml").code == 0
    assert Path("cal.yaml").read_text().startswith("format: 2")


@pytest.mark.slow
def test_calibration_narrows_the_range_only_of_what_it_measured(configure, predict):
    write_measured(predict, [1.31, 1.28, 1.3, 1.33, 1.29, 1.3])
    configure("calibrate runs=measured.csv out=cal.yaml")
    rows = ({}, {"precision": "fp8"}, {"experts": 8, "ep": 8}, {"gpu": "l40s"})
    before, after = (
        [x["step_seconds_range"][1] / x["step_seconds_range"][0] for x in predict(*rows, options=y)]
        for y in ("", "calibration=cal.yaml")
    )
    assert after[0] < 0.9 * before[0] and after[1:] == pytest.approx(before[1:], rel=1e-4)
    assert before[0] < before[2] < before[3]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("format: 1", "format: 3", "Upgrade"),
        ("tp_hidden: 0", "tp_hidden: -0", "constants.tp_hidden"),
        ("tp_hidden", "tp_hiden", "Did you mean tp_hidden"),
        ("constants:", "values:", "has no constants"),
    ],
)
def test_a_damaged_calibration_is_refused(configure, old, new, words):
    Path("cal.yaml").write_text(SAMPLE.read_text().replace(old, new))
    result = configure("model=bert_110m calibration=cal.yaml")
    assert result.code == 2 and words in result.err


@pytest.mark.slow
def test_the_table_says_how_sure_it_is(configure):
    known, unknown = (
        configure(f"model=llama3_8b gpus=64 gpu={gpu} format=json").json for gpu in ("h100", "l40s")
    )
    widths = []
    for document in (known, unknown):
        best = document["candidates"][0]
        low, high = best["step_seconds_range"]
        assert low < best["step_seconds"] < high
        widths.append(high / low)
    assert widths[0] < widths[1]
    assert known["cluster"]["measured"] and "no measurements on l40s" in unknown["notes"][0]
    table = configure("model=llama3_8b gpus=64 top=1000").out.splitlines()[4:1004]
    ranks = [line.split()[0] for line in table]
    assert ranks[0] == "1" and ranks[1] == "2~" and ranks[-1] == "1000"
    held = [re.search(r"(!?)([\d.]+)/79.1", line).groups() for line in table]
    tight, safe = ([float(gib) for mark, gib in held if mark == own] for own in ("!", ""))
    assert min(tight) > 0.85 * 79.1 and max(safe) < 79.1 - 2
