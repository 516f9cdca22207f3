"""`extra_args` are judged wherever a job is planned or checked, as in `check launch.sh`."""

import json
import random
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from configurator import NoPlanError, modify_cfg, plan, why_illegal
from configurator.cost.calibration import shipped_calibration
from configurator.files.recipe_file import read_recipe, recipe_text
from configurator.launchers import launch_files
from configurator.layouts.pins import read_pins
from configurator.planning.check import judge
from configurator.planning.launch_estimate import start_warnings
from configurator.planning.search import Search
from configurator.review.features import PLAIN
from configurator.tune.trial_folder import shortened
from tests.support.launch_scripts import GPT, PP, TP, write_script
from tests.support.real_megatron.client import ask_megatron, megatron_tree
from tests.support.real_megatron.jobs import job, legal_layouts, request_for

EP_OVERLAP = "--overlap-moe-expert-parallel-comm"
GROUP_SIZE = "--microbatch-group-size-per-virtual-pipeline-stage"
# Megatron's own validation covers these. Each suits some layouts of the jobs below, and not others.
OF_THE_LAYOUT = [
    "--defer-embedding-wgrad-compute",
    "--distribute-saved-activations",
    "--no-overlap-p2p-communication",
    "--overlap-p2p-communication-warmup-flush",
    "--tp-comm-overlap",
    "--hierarchical-context-parallel-sizes 2 2",
    "--hybrid-context-parallel --calculate-per-token-loss",
    "--num-distributed-optimizer-instances 4",
    "--overlap-param-gather",
    f"{GROUP_SIZE} 3",
]
OTHERS = [
    *(EP_OVERLAP, "--moe-layer-recompute", "--cpu-offloading-num-layers 2"),
    *("--external-cuda-graph", "--cuda-graph-impl local", "--moe-expert-capacity-factor 1"),
    "--rampup-batch-size 16 16 100000",
    *(f"{TP} {n}" for n in (2, 3)),
    f"{PP} 2",
    "--micro-batch-size 4",
    "--global-batch-size 40",
    "--num-layers 10",
    "--num-attention-heads 4",
    "--seq-length 32768 --max-position-embeddings 32768",
    "--num-virtual-stages-per-pipeline-rank 2",
    "--num-layers-per-virtual-pipeline-stage 1",
    "--recompute-activations",
    "--recompute-granularity full",
    "--recompute-method block --recompute-num-layers 1",
    "--sequence-parallel",
    "--attention-backend unfused",
    "--transformer-impl local",
    "--use-precision-aware-optimizer",
    "--optimizer-cpu-offload",
    "--use-megatron-fsdp --ckpt-format fsdp_dtensor",
    "--fp8-format hybrid",
    "--fp16",
    "--train-samples 5000000",
    "--lr-warmup-fraction 0.1",
    "--lr fast",
    "--mtp-num-layers 1",
    "--manual-gc",
    "--manual-gcc",
    "--data-impl mmap",
    "--checkpoint-activations",
    "stray {x}",
]


def with_args(recipe, line):
    return replace(recipe, launch=replace(recipe.launch, extra_args=tuple(shlex.split(line))))


def small_job(preset, gpus=16, **more):
    return job(preset, gpus, model={"layers": 8}, gbs=64, seq=2048, **more)


def statuses(configure, recipe):
    Path("recipe.yaml").write_text(recipe_text(recipe))
    for name, text in launch_files(recipe, ["Made by: configure"]).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    files = json.loads(configure("check recipe.yaml launch.sh format=json").out)["files"]
    return [file["status"] for file in files], files


def fixes_in(message):
    return re.findall(r"^  (\S.*?)  +\(", message, re.MULTILINE)


@pytest.fixture
def no_advice(monkeypatch):
    """Looking for a script's smallest change takes far longer than its verdict."""
    monkeypatch.setattr("configurator.cli.verbs.check_script.smallest_change", lambda *_: None)


def sampled_job(chance):
    preset = chance.choice(["llama3_8b", "mixtral_8x7b", "gpt3_7b", "bert_340m"])
    return small_job(preset, chance.choice([8, 16]), gpu=chance.choice(["h100", "a100", "b200"]))


@pytest.mark.slow
def test_a_recipe_and_its_launch_file_get_the_same_verdict(configure, no_advice):
    chance, verdicts, flags = random.Random(0), [], OF_THE_LAYOUT + OTHERS
    pairs = [" ".join(chance.sample(flags, 2)) for _ in range(5)]
    for line in ("", *flags, *pairs):
        base = sampled_job(chance)
        layouts = legal_layouts(base, mbs=[1, 2], zero=[0, 1, 3])
        recipe = modify_cfg(base, **layouts.values(chance.randrange(len(layouts))))
        (of_recipe, of_script), files = statuses(configure, with_args(recipe, line))
        assert (of_recipe == "ok") == (of_script == "ok"), (line, files)
        verdicts.append(of_recipe)
    assert min(verdicts.count("ok"), verdicts.count("failed")) > len(verdicts) / 4


@pytest.mark.slow
def test_whatever_is_planned_passes_the_check_and_megatrons_validation(configure, no_advice):
    chance, planned = random.Random(1), []
    for line in OF_THE_LAYOUT + OTHERS:
        base = small_job(
            "mixtral_8x7b" if "moe" in line else chance.choice(["llama3_8b", "gpt3_7b"])
        )
        try:
            recipes = [x.recipe for x in plan(with_args(base, line), top=3).candidates]
        except NoPlanError as error:
            assert "extra_args=" in str(error), error
            continue
        verdicts, files = statuses(configure, chance.choice(recipes))
        assert verdicts == ["ok", "ok"], (line, files)
        if not any("has no flag" in note for note in files[0]["notes"]):
            planned += recipes
    assert len(planned) > 75
    if megatron_tree():
        replies = ask_megatron([request_for(recipe) for recipe in planned])
        pairs = zip(planned, replies, strict=True)
        assert [(x.launch.extra_args, y["error"]) for x, y in pairs if not y["ok"]] == []


@pytest.mark.slow
@pytest.mark.skipif(not megatron_tree(), reason="needs Megatron's parser")
def test_the_search_keeps_just_the_layouts_that_megatron_takes_with_a_flag():
    chance, cases = random.Random(2), []
    for line in OF_THE_LAYOUT:
        base = small_job("mixtral_8x7b" if "moe" in line else "llama3_8b")
        pins = {**{axis: (x,) for axis, x in PLAIN.items()}, "mbs": (1, 2), "zero": (0, 1)}
        search = Search(with_args(base, line), pins, shipped_calibration().constants)
        kept, every = search.space.refined(search.space.coarse()), legal_layouts(base, mbs=[1, 2])
        inside = [kept.values(row) for row in range(len(kept))]
        known = {tuple(x.values()) for x in inside}
        outside = [
            x for x in map(every.values, range(len(every))) if tuple(x.values()) not in known
        ]
        for is_legal, layouts in ((True, inside), (False, outside)):
            for layout in chance.sample(layouts, 4):
                recipe = with_args(modify_cfg(base, **layout), line)
                assert (modify_cfg(recipe) is not None) == is_legal, (line, layout)
                cases.append((line, recipe, is_legal))
    replies = ask_megatron([request_for(recipe) for _, recipe, _ in cases])
    pairs = zip(cases, replies, strict=True)
    assert [(x, r.layout.name, y["error"]) for (x, r, ok), y in pairs if ok != y["ok"]] == []


def test_the_python_api_gives_the_flags_reason():
    base = with_args(small_job("mixtral_8x7b"), EP_OVERLAP)
    (reason,) = why_illegal(base, ep=1)
    assert reason.startswith(f"with extra_args, {EP_OVERLAP} needs") and "ep above 1" in reason
    assert modify_cfg(base, ep=1) is None and modify_cfg(base, ep=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause", "fix"),
    [
        (f"--manual-gc {EP_OVERLAP}", "ep above 1", "extra_args=--manual-gc"),
        ("--moe-use-grouped-tensor", "needs --moe-grouped", "tensor --moe-grouped-gemm'"),
        ("--rampup-batch-size 64 64 1000000", "in steps or in samples", "extra_args=null"),
        ("--lr fast --manual-gc", "takes a number", "extra_args=--manual-gc"),
        (f"{TP} 5", "extra_args allow only tp=5", "extra_args=null"),
        ("--optimizer muon", "training.optimizer.name=muon", "extra_args=null"),
        ("--deepspeed", "no cost model", "extra_args=null"),
        ("--seq-length 131072 --max-position-embeddings 131072", "memory", "seq=131072"),
    ],
)
def test_a_refusal_names_the_flag_and_its_fixes_plan(configure, flags, cause, fix):
    line = "model=gpt3_126m gpus=8 top=1"
    code, _, err = configure(line, f"extra_args={flags}")
    assert code == 1 and cause in err and fixes_in(err)[0].endswith(fix), err
    for words in map(shlex.split, fixes_in(err)):
        settings = dict(x.split("=", 1) for x in [*line.split(), f"extra_args={flags}", *words])
        assert configure("", *map("=".join, settings.items())).code == 0, words


@pytest.mark.slow
def test_export_and_tune_refuse_what_check_would(configure):
    configure("model=gpt3_126m engine=megatron-lm top=1 out=job")
    for verb in ("export", "tune"):
        code, _, err = configure(f"{verb} recipe=job out=other extra_args={EP_OVERLAP}")
        assert code == 1 and "ep above 1" in err and not Path("other").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "meant"),
    [
        ("--overlap-grad-redcue", "--overlap-grad-reduce"),
        ("--use-flash", "--use-flash-attn"),
        ("--layernorm-epsilon", "--norm-epsilon"),
    ],
)
def test_an_unknown_flag_is_passed_on_with_the_nearest_name(configure, no_advice, flag, meant):
    warning = f"has no flag {flag}; {meant} may be meant"
    for line in (
        f"model=gpt3_126m top=1 out=job extra_args={flag}",
        "check job/recipe.yaml",
        "check job/launch.sh",
        "model=gpt3_126m top=1 out=later engine=megatron-lm",
        f"export recipe=later out=later extra_args={flag}",
        "check later/launch.sh",
    ):
        code, out, err = configure(line)
        assert (code, out.count(warning)) == (0, "engine=" not in line), (line, out, err)
    assert f"  {flag}\n" in Path("job/launch.sh").read_text()
    assert configure("check", write_script(f"{GPT} {flag}")).code == 1


@pytest.mark.slow
def test_a_script_of_the_users_own_takes_any_name_and_any_words(configure, no_advice):
    line = "model=gpt3_126m top=1 out=job entrypoint=vision_server.py"
    code, out, _ = configure(line, "extra_args=-v --mine 3")
    assert code == 0 and "has no flag" not in out
    assert configure("check job/launch.sh").code == 0


@pytest.mark.slow
def test_the_kernels_that_flags_choose_are_costed():
    base = small_job("gpt3_7b")
    fused, unfused = (
        plan(with_args(base, line), top=1, tp=1, pp=1, cp=1, mbs=1, recompute="none").best
        for line in ("--manual-gc", "--attention-backend unfused")
    )
    assert unfused.peak_memory_gib > fused.peak_memory_gib + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "holds"),
    [
        ("++model.tensor_model_parallel_size=4", lambda x: x.tp == 4),
        ("train.rampup_batch_size=[8,8,100000]", lambda x: 8 % (x.mbs * x.dp) == 0),
        ("train.global_batch_size=12", lambda x: 12 % (x.mbs * x.dp) == 0),
        ("model.defer_embedding_wgrad_compute=true", lambda x: x.pp > 1),
    ],
)
def test_bridges_overrides_bind_the_search_too(override, holds):
    base = small_job("mixtral_8x7b", engine="bridge")
    free, bound = (plan(x, top=20).candidates for x in (base, with_args(base, override)))
    assert all(holds(x.layout) for x in bound) and not all(holds(x.layout) for x in free)


def test_bridges_overrides_are_checked():
    base = small_job("llama3_8b", engine="bridge")
    assert "must divide" in why_illegal(with_args(base, "model.tensor_model_parallel_size=3"))[0]
    assert why_illegal(with_args(base, "model.defer_embedding_wgrad_compute=true"))
    assert why_illegal(with_args(base, "comm_overlap.overlap_moe_expert_parallel_comm=true"))
    assert not why_illegal(with_args(base, "model.defer_embedding_wgrad_compute=false a.b=c"))


def test_a_trial_is_timed_at_the_full_batch():
    base = small_job("llama3_8b", engine="bridge")
    recipe = with_args(base, "train.rampup_batch_size=[8,8,99] a.b=1")
    assert shortened(recipe, 5, Path()).launch.extra_args == ("a.b=1",)


def test_a_ramp_in_a_script_must_suit_the_interleaving(configure, no_advice):
    flags = GPT.replace("--train-iters 5000", "--train-samples 900000")
    flags += f" {PP} 4 --num-virtual-stages-per-pipeline-rank 2 --rampup-batch-size"
    assert configure("check", write_script(f"{flags} 16 16 9000")).code == 0
    assert "mbs=2 x dp=2 x pp=4" in configure("check", write_script(f"{flags} 16 8 9000")).err


@pytest.mark.slow
def test_a_fix_never_asks_to_drop_what_a_script_carries(configure):
    script = write_script(f"{GPT} --manual-gc")
    err = configure(f"recipe={script} top=1", f"extra_args=--log-params-norm {EP_OVERLAP}").err
    assert fixes_in(err) == ["extra_args=--log-params-norm"]
    assert configure(f"recipe={script} top=1 out=job {fixes_in(err)[0]}").code == 0
    assert read_recipe(Path("job")).launch.extra_args == ("--manual-gc", "--log-params-norm")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["megatron-core", "megatron-lm", "bridge"])
@pytest.mark.parametrize("job_keys", ["model=bert_110m", "model=gpt3_126m precision=fp8"])
def test_the_flags_in_json_come_with_their_environment(configure, engine, job_keys):
    best = configure(f"{job_keys} engine={engine} tp=2 cuda_graphs=false top=1 format=json").json[
        "candidates"
    ][0]
    assert TP in best["megatron_args"]
    assert best["env"] == {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


GRAPHS = "--cuda-graph-impl transformer_engine --cuda-graph-scope attn moe_router moe_preprocess"
FEW = {"tp": 1, "pp": 1, "cp": 1, "ep": 4, "etp": 1, "mbs": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "line", "axis", "value"),
    [
        ("megatron-lm", "--cross-entropy-loss-fusion", "loss", "native"),
        ("megatron-lm", "--moe-token-dispatcher-type flex", "dispatcher", "deepep"),
        ("megatron-lm", "--delay-wgrad-compute", "ep_overlap", True),
        ("megatron-lm", GRAPHS, "cuda_graphs", True),
        ("megatron-lm", "--cross-entropy-fusion-impl te", "loss", "plain"),
        ("megatron-lm", "--optimizer-cpu-offload", "offload", "optimizer"),
        ("megatron-lm", "--moe-layer-recompute", "recompute_modules", ("core_attn", "moe")),
        ("bridge", "model.moe_token_dispatcher_type=allgather", "dispatcher", "allgather"),
        ("bridge", "model.cross_entropy_loss_fusion=false", "loss", "plain"),
    ],
)
def test_flags_that_choose_a_feature_pin_its_axis(engine, line, axis, value):
    found = plan(with_args(small_job("mixtral_8x7b", engine=engine), line), top=3, **FEW)
    assert {getattr(x.layout, axis) for x in found.candidates} == {value}
    assert found.best.recipe.launch.extra_args == tuple(line.split())
    assert not any("estimate ignores" in note for note in found.notes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "pin"),
    [
        ("--cuda-graph-impl transformer_engine --cuda-graph-scope attn", {"offload": "optimizer"}),
        ("--cuda-graph-impl transformer_engine --cuda-graph-scope attn", {"recompute": "full"}),
        ("--moe-shared-expert-overlap", {"ep_overlap": True}),
        ("--moe-expert-capacity-factor 1", {"cuda_graphs": True}),
        ("--deterministic-mode", {"loss": "native"}),
        ("--optimizer sgd", {"offload": "optimizer"}),
        ("--fp8-recipe delayed", {"recompute": "selective", "recompute_modules": "moe_act"}),
    ],
)
def test_the_search_has_no_feature_that_clashes_with_the_flags(line, pin):
    base = small_job("mixtral_8x7b", precision="fp8")

    def has_layout(recipe, **pins):
        return Search(recipe, read_pins(FEW | pins), shipped_calibration().constants).any_legal()

    assert has_layout(base, **pin) and has_layout(with_args(base, line))
    assert not has_layout(with_args(base, line), **pin)


def test_a_stored_recipe_is_costed_with_the_features_in_its_extra_args():
    base, calibration = small_job("mixtral_8x7b"), shipped_calibration()
    line = "--use-precision-aware-optimizer --optimizer-cpu-offload --cross-entropy-loss-fusion"
    stored = with_args(modify_cfg(base, ep=4), line)
    as_flags = judge(stored, calibration).candidate
    as_fields = judge(modify_cfg(base, ep=4, offload="optimizer", loss="native"), calibration)[1]
    assert as_flags.recipe == stored
    assert as_flags.step_seconds == as_fields.step_seconds
    assert as_flags.peak_memory_gib == as_fields.peak_memory_gib
    assert start_warnings(stored) == [
        "extra_args sets loss=native, offload=optimizer, in place of what the layout says."
    ]
    warning = start_warnings(with_args(stored, f"{line} --optimizer-offload-fraction 0.5"))[-1]
    assert "--optimizer-cpu-offload" in warning and "the estimate ignores" in warning


@pytest.mark.slow
def test_a_history_goes_on_that_has_a_scripts_features_in_its_extra_args(configure):
    flags = f"{GPT} --cross-entropy-loss-fusion --manual-gc --fp8-format hybrid"
    script = write_script(flags, head="export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True")
    Path("act.sh").write_text("echo step 1/1 step_seconds=1")
    Path("job").mkdir()
    shutil.copy(Path(__file__).parents[1] / "data/history-of-script.csv", "job/history.csv")
    code, _, err = configure(
        f"tune recipe={script} out=job trials=2", "command=sh act.sh {tp} {pp} {mbs}"
    )
    assert code == 0 and "Resuming from trial 1" in err
    assert "--cross-entropy-loss-fusion" in read_recipe(Path("job")).launch.extra_args
