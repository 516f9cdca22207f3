"""Paddle's tuner JSON. Expected counts and spellings are those of PaddlePaddle 3.3.1."""

import functools
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from configurator.cost.calibration import shipped_calibration
from configurator.cost.estimate import estimate
from configurator.errors import InputError, NoPlanError
from configurator.measurements.prediction import Predictor
from configurator.measurements.runs import planned_run
from configurator.tune.paddle import read_paddle_job
from configurator.tune.paddle.script_files import ScriptFile
from configurator.tune.records import Metric, Option
from tests.support.jobs import recipe_for

SEARCHED = (
    *("dp_degree", "mp_degree", "pp_degree", "micro_batch_size", "sharding_degree"),
    *("sharding_stage", "use_recompute", "recompute_granularity"),
)
MODEL_CFG = {
    "hidden_size": 2048,
    "num_layers": 24,
    "num_attention_heads": 16,
    "vocab_size": 50304,
    "global_batch_size": 64,
}
RUN_CMD = {key: ["-o", key] for key in (*SEARCHED, "vpp_degree")}
ALL_AUTO = {**dict.fromkeys(SEARCHED, "auto"), "model_cfg": MODEL_CFG, "run_cmd": RUN_CMD}
SHARDED = "dp2-mp2-pp1-sharding2-stage3-mbs4-core_attn"


@functools.cache
def base(gpus, gpu="h100", gbs=64, layers=24):
    model = {"layers": layers, "hidden": 2048, "heads": 16, "kv_heads": 16, "ffn": 8192}
    return recipe_for("gpt3_5b", gpus, gpu, model=model, gbs=gbs, tokens=10**14)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(**changes):
        Path("tuner.json").write_text(json.dumps({**ALL_AUTO, **changes}))
        return read_paddle_job(Path("tuner.json"))

    return read


def options(job, recipe):
    return job.options(recipe, shipped_calibration())


def start(job, *command, name=SHARDED, full=False):
    return job.starter(command)(Option(name, base(8)), Path("out/trial"), full)


@pytest.mark.parametrize(("gpus", "count"), [(2, 148), (8, 604), (64, 880)])
def test_the_candidates_are_as_many_as_paddles(job, gpus, count):
    space = job().space
    choices = space.choices(base(gpus))
    assert len({choice.name for choice in choices}) == len(choices) == count
    assert [space.named(choice.name) for choice in choices] == choices


@pytest.mark.parametrize(
    ("value", "degrees"),
    [
        ("AUTO", {1, 2, 4, 8}),
        ([8, 3, 2, 2], {2, 8}),
        (4, {4}),
        ({"min": 2, "max": 4}, {2, 4}),
        ({"min": 4, "max": 10**15}, {4, 8}),
        (None, {1}),
    ],
)
def test_a_degree_in_each_form(job, value, degrees):
    assert {x.mp_degree for x in job(mp_degree=value).space.choices(base(8))} == degrees


def test_the_rules_for_several_nodes_can_be_turned_off(job):
    def most(**keys):
        choices = job(micro_batch_size=1, **keys).space.choices(base(16))
        return max(x.mp_degree for x in choices), max(x.pp_degree for x in choices)

    assert most() == (8, 2)
    assert most(enable_mp_prune=False, enable_pp_prune=False) == (16, 8)


def test_every_invalid_strategy_counts(job):
    everything = job().space.choices(base(8))
    left = job(invalid_strategy=["stage3_mp*", "mbs16", "granularity1"]).space.choices(base(8))
    assert left == [
        x
        for x in everything
        if not (x.sharding_stage == 3 and x.mp_degree > 1)
        and x.micro_batch_size != 16
        and x.recompute_granularity != "full_attn"
    ]


def test_options_are_consistent_fit_and_come_fastest_first(job):
    read = job(vpp_degree="auto", micro_batch_size=[4, 16], recompute_granularity="core_attn")
    found = options(read, base(4))
    for option in found:
        told, layout = read.settings(option), option.recipe.layout
        assert layout.dp == told["dp_degree"] * told["sharding_degree"]
        assert layout.dp * layout.tp * layout.pp == 4
        assert layout.zero == told["sharding_stage"] * (told["sharding_degree"] > 1)
        assert layout.recompute == ("selective" if told["use_recompute"] else "none")
        assert sum(map(sum, option.recipe.chunk_layers)) == 24
    assert {x.recipe.layout.vpp for x in found} == {1, 2, 3, 6}
    predictor = Predictor([planned_run(x.name, x.recipe) for x in found])
    seconds = predictor.step_seconds(shipped_calibration().constants).round(9).tolist()
    assert seconds == sorted(seconds)
    assert predictor.memory_gib_and_fits(shipped_calibration().constants)[1].all()


def test_narrow_sharding_is_not_taken_to_fit_like_wide_sharding(job):
    read = job(mp_degree=1, pp_degree=1, micro_batch_size=1, sharding_stage=1, use_recompute=True)
    found = options(read, base(8, layers=144))
    assert {read.settings(x)["sharding_degree"] for x in found} == {4, 8}
    assert read.settings(found[0])["sharding_degree"] == 8


def test_where_nothing_seems_to_fit_the_lightest_come_first(job):
    found = options(job(micro_batch_size=[32], use_recompute=False), base(2, layers=480))
    peaks = [x.peak_memory_gib for x in estimate([x.recipe for x in found], shipped_calibration())]
    assert len(peaks) > 1 and peaks == sorted(peaks) and peaks[0] > 80


@pytest.mark.slow
def test_a_long_list_is_cut_but_keeps_the_lightest(job, monkeypatch):
    def count_and_least_gib():
        recipes = [x.recipe for x in options(job(), base(64))]
        return len(recipes), min(
            x.peak_memory_gib for x in estimate(recipes, shipped_calibration())
        )

    count, least_gib = count_and_least_gib()
    monkeypatch.setattr("configurator.tune.paddle.shortlist.MAX_OPTIONS", 10**6)
    assert count == 600 and count_and_least_gib() == (880, least_gib)


@pytest.mark.slow
def test_an_absurd_space_is_refused(job):
    read = job(vpp_degree="auto", model_cfg={"global_batch_size": 720720})
    with pytest.raises(InputError, match="limit of 50,000 candidates"):
        options(read, base(5040, gbs=720720, layers=720))


def test_what_the_script_never_hears_of_is_not_searched(job):
    untold = ("dp_degree", "recompute_granularity")
    read = job(run_cmd={key: x for key, x in RUN_CMD.items() if key not in untold})
    assert read.warnings == (
        "recompute_granularity is not searched, since run_cmd does not pass it to the script.",
    )
    commands = [tuple(start(read, name=x.name).words) for x in options(read, base(2))]
    assert len(set(commands)) == len(commands) > 30


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"mp_degree": 3}, "mp_degree must divide gpus=8, hidden_size=2048"),
        ({"pp_degree": 16}, "pp_degree must divide"),
        ({"dp_degree": 3}, "must be gpus=8"),
        ({"pp_degree": 8, "micro_batch_size": 16}, "at least pp_degree"),
        ({"pp_degree": 2, "vpp_degree": 2}, "pp_degree above 2"),
        ({"pp_degree": 2, "sharding_degree": 2, "sharding_stage": 2}, "1 in a pipeline"),
        ({"invalid_strategy": ["mbs*"]}, "invalid_strategy"),
    ],
)
def test_no_candidate_names_the_rule(job, keys, rule):
    with pytest.raises(NoPlanError, match=rule):
        options(job(**keys), base(8))


def test_limits_and_their_defaults(job):
    plain = job()
    assert (plain.trials, plain.trial_seconds, plain.run_best) == (100, 1800, False)
    assert plain.warnings == () and plain.metric == Metric()
    full = job(
        task_limit=3,
        max_time_per_task=9.5,
        warmup_time=20,
        max_search_time=60,
        run_best=True,
        mp_degree=[1],
        metric_cfg={"name": "step/s", "OptimizationDirection": "Maximize"},
    )
    assert (full.trials, full.trial_seconds, full.run_best) == (3, 10, True)
    assert (full.first_trial_seconds, full.total_seconds) == (20, 60)
    assert full.metric == Metric("step/s", maximize=True)
    assert full.identity == plain.identity
    other = job(model_cfg={**MODEL_CFG, "seq_length": 512, "intermediate_size": 99})
    assert other.identity != plain.identity and other.training == {"gbs": 64, "seq": 512}
    assert other.model == {"layers": 24, "hidden": 2048, "heads": 16, "vocab": 50304, "ffn": 99}


def test_each_key_that_is_not_honoured_is_named(job):
    warnings = job(
        schedule_prior=["mp4"],
        mode="LoRA",
        mp_degree={"min": 1, "max": 2, "step": 2},
        search_algo={"name": "dp_estimation", "conversion": {}},
        model_cfg={**MODEL_CFG, "experts": 8, "global_batch_size": "auto"},
        run_cmd={**RUN_CMD, "refined_recompute": ["a.json", "b"]},
        invalid_strategy=["tp2"],
    ).warnings
    assert sorted(text.split()[0] for text in warnings) == [
        *("invalid_strategy", "mode", "model_cfg.experts", "model_cfg.global_batch_size"),
        *("mp_degree.step", "run_cmd.refined_recompute", "schedule_prior"),
        *("search_algo.conversion", "search_algo.name=dp_estimation"),
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("mp_degree", x) for x in ("2", 0, True, 1.5, [], [[1]], {"min": 1})),
        ("pp_degree", {"min": 4, "max": 2}),
        ("sharding_stage", 4),
        ("use_recompute", "yes"),
        ("recompute_granularity", ["some"]),
        ("task_limit", 0),
        ("max_time_per_task", float("nan")),
        ("run_best", "false"),
        ("invalid_strategy", "mp2"),
        *(("model_cfg", x) for x in (None, [], {"num_layers": -1}, {"global_batch_size": "8"})),
        ("model_cfg", {"seq_length": 8, "max_seq_length": 9}),
        ("metric_cfg", {"name": "step/s"}),
        ("metric_cfg", {"name": "step/s", "OptimizationDirection": "up"}),
        *(("run_cmd", {"mp_degree": x}) for x in ("-o", [], ["-o"], ["a.toml", "b"], ["--a", []])),
        *(("run_cmd", {"search_stage": x}) for x in (["a"], {"a": ["a.json", "b"]})),
    ],
)
def test_a_bad_value_is_refused_by_its_key(job, key, value):
    with pytest.raises(InputError, match=rf"^tuner\.json: {key}"):
        job(**{key: value})


def test_arguments_are_spelled_and_ordered_as_paddle_does(job):
    read = job(
        run_cmd={
            "sequence_parallel": ["--sp", ""],
            "global_batch_size": ["--gbs", ""],
            "gradient_accumulation_steps": ["--steps", ""],
            "local_batch_size": ["-o", "batch.local"],
            "recompute_granularity": ["-o", "net.granularity"],
            "use_recompute": ["-o", "net.recompute"],
            "sharding_stage": ["--sharding", "stage"],
            "search_stage": {"a": ["--max_steps", 30], "b": ["-o", "save=0"]},
            "run_best_stage": {"a": ["--note", "a $b"]},
        }
    )
    assert " ".join(start(read, "train").words) == (
        "train --sharding stage3 -o net.recompute=True -o net.granularity=core_attn "
        "-o batch.local=16 --steps 4 --gbs 64 --sp 1 --max_steps 30 -o save=0"
    )
    assert start(read, "train", name="dp8-mp1-pp1-sharding1-mbs1", full=True).words == [
        *("train", "--sharding", "stage1", "-o", "net.recompute=False"),
        *("-o", "net.granularity=full", "-o", "batch.local=8", "--steps", "8", "--gbs", "64"),
        *("--sp", "0", "--note", "a $b"),
    ]


def test_a_json_file_is_edited_in_a_copy(job):
    original = '{"lr": 3e-05, "dist": {}, "name": "caf\\u00e9 ${x}"}'
    Path("my-options.json").write_text(original)
    read = job(
        run_cmd={
            "mp_degree": ["./my-options.json", "dist.mp"],
            "sharding_stage": ["my-options.json", "sharding", "stage"],
            "use_recompute": ["my-options.json", "recompute"],
            "search_stage": {"a": ["my-options.json", "benchmark", 1]},
            "run_best_stage": {"a": ["my-options.json", "resume", [True]]},
        }
    )
    trial = start(read, "train", "my-options.json", "--again=./my-options.json", "x" * 5000)
    [(name, text)] = trial.files.items()
    assert trial.words == ["train", f"out/trial/{name}", f"--again=out/trial/{name}", "x" * 5000]
    edited = {**json.loads(original), "dist": {"mp": 2}, "sharding": "stage3", "recompute": True}
    assert json.loads(text) == {**edited, "benchmark": 1}
    full = start(read, "train", "my-options.json", full=True)
    assert json.loads(full.files[name]) == {**edited, "resume": [True]}
    assert Path("my-options.json").read_text() == original


def test_a_yaml_file_keeps_its_comments_and_its_base(job):
    Path("conf").mkdir()
    Path("conf/a.yaml").write_text(
        "# Mine\n_base_: ./base.yaml\ndist:\n  mp: 1  # tensor\n  dp:\nlog: ${dir}/x\nlr: 1e-4\n"
    )
    keys = {"dp_degree": "dist.dp", "mp_degree": "dist.mp", "use_recompute": "dist.again"}
    read = job(run_cmd={key: ["conf/a.yaml", path] for key, path in keys.items()})
    assert list(start(read, "-c", "conf/a.yaml").files.values()) == [
        "# Mine\n_base_: ../../conf/base.yaml\ndist:\n  again: true\n  mp: 2  # tensor\n  dp: 2\n"
        "log: ${dir}/x\nlr: 1e-4\n"
    ]


@settings(max_examples=30)
@given(
    text=st.sampled_from(
        [
            "a: {b: 1, c: 2}",
            "a: {}",
            "x: &n 1\na:\n  b: *n",
            "x: &s {b: 1}\na:\n  <<: *s",
            "x: &s {b: 1}\na: *s",
            "a:\n  b: |\n    text\n  c:\n  - 1\n",
        ]
    ),
    key=st.sampled_from("bcd"),
    value=st.text(max_size=5) | st.sampled_from(["no", "1", 1e-5, None, [1], {"k": "a: b"}]),
)
def test_an_edit_of_yaml_changes_that_value_alone(tmp_path_factory, text, key, value):
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(text)
    before = yaml.safe_load(text)
    after = yaml.safe_load(ScriptFile(path).edited({f"a.{key}": value}, path.parent))
    assert after == {**before, "a": {**before["a"], key: value}}


@pytest.mark.parametrize(
    ("text", "word", "message"),
    [
        (None, "a.yaml", "cannot be read"),
        ("dist: [", "a.yaml", "not valid YAML"),
        ("- dist", "a.yaml", "holds no keys"),
        ("dist: &a {x: *a}", "a.yaml", "contains itself"),
        ("other: {}", "a.yaml", "no section dist"),
        ("dist: {}", "run.sh", "command does not name a.yaml"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_before_any_trial(job, text, word, message):
    if text:
        Path("a.yaml").write_text(text)
    read = job(run_cmd={"mp_degree": ["a.yaml", "dist.mp"]})
    with pytest.raises(InputError, match=rf"^run_cmd\.mp_degree: .*{message}"):
        read.starter(["train", word])
