"""Dispatchers, overlap, graphs, losses, offload and number formats in scripts and logs."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from agreement import parts, request

from configurator.cost.calibration import shipped_calibration
from configurator.files.recipe_file import read_recipe
from configurator.launchers import launch_files, support_of
from configurator.planning.check import judge, judge_script
from configurator.planning.smallest_change import smallest_change
from configurator.recipes.kernels import kernels_of
from configurator.recipes.schema import MEGATRON_RELEASES
from configurator.review.features import PLAIN
from configurator.review.imported import Script, import_job
from configurator.review.passthrough import emitted_flags
from configurator.shell.launch_line import Launched
from tests.megatron.test_script_verdicts import (
    DENSE,
    EP_OVERLAP,
    FULL,
    MOE,
    SHARDED,
    VPP,
)
from tests.review.feature_scripts import (
    ALLTOALL,
    AWARE,
    BY_MODULE,
    EXPANDABLE,
    FLEX,
    FUSED,
    GRAPHS,
    GROUPED,
    MOMENTS,
    ON_HOST,
    ROUTER_GRAPHS,
    SELECTIVE,
    SHARED,
    feature_scripts,
)
from tests.support.launch_scripts import PP, TP, imported, write_script
from tests.support.real_megatron.client import ask_megatron, releases_at_hand
from tests.support.real_megatron.features import feature_cases
from tests.support.real_megatron.jobs import request_for

LLAMA, EXPERTS = f"{DENSE} {SHARDED}", f"{GROUPED} {ALLTOALL}"
CALIBRATION = shipped_calibration()


def read(line, release=None, **keys):
    words, env, cluster = parts(line)
    launched = Launched("script", entry_point="pretrain_gpt.py", words=tuple(words), env=env)
    return import_job(Script("job", launched, cluster, keys, release=release))


def features_of(recipe):
    """Return what the recipe has beyond the plainest job."""
    found = {axis: getattr(recipe.layout, axis) for axis in PLAIN}
    found |= {
        "moments": recipe.training.optimizer_state_precision,
        "fp8_recipe": kernels_of(recipe).fp8_recipe,
        "expands": kernels_of(recipe).expandable_segments,
    }
    return {name: x for name, x in found.items() if x != {**PLAIN, "moments": "fp32"}.get(name)}


def short(value):
    return value[-60:] if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("line", "release", "expected"),
    [
        (MOE, "0.20.1", {"dispatcher": "allgather"}),
        (MOE, "0.21.0", {}),
        (f"{LLAMA} {FLEX}", None, {}),
        (f"{GROUPED} {FLEX} --moe-enable-deepep", None, {"dispatcher": "deepep"}),
        (
            f"{GROUPED} {FLEX} --moe-flex-dispatcher-backend hybridep",
            None,
            {"dispatcher": "hybridep"},
        ),
        (f"{EXPERTS} {EP_OVERLAP} --delay-wgrad-compute", None, {"ep_overlap": True}),
        (f"{EXPERTS} --recompute-activations", None, {"recompute_modules": ("core_attn",)}),
        (f"{EXPERTS} {SELECTIVE} moe_act core_attn layernorm", None, {}),
        (f"{EXPERTS} --moe-layer-recompute", None, {"recompute_modules": ("core_attn", "moe")}),
        (f"{LLAMA} --recompute-modules mlp", None, {}),
        (f"{LLAMA} {FUSED}", None, {"loss": "native"}),
        (f"{LLAMA} {FUSED} --cross-entropy-fusion-impl te", None, {"loss": "te"}),
        (f"{LLAMA} --cross-entropy-fusion-impl te", None, {}),
        (f"{LLAMA} --external-cuda-graph", None, {"cuda_graphs": True}),
        (f"{LLAMA} {GRAPHS} --cuda-graph-modules mlp attn", None, {"cuda_graphs": True}),
        (f"{EXPERTS} {ROUTER_GRAPHS} --te-rng-tracker", "0.21.0", {"cuda_graphs": True}),
        (f"{LLAMA} --cpu-offloading-num-layers 5", None, {"activation_offload": 5}),
        (
            f"{EXPERTS} {BY_MODULE} moe_act expert_fc1",
            None,
            {"activation_offload": ("expert_fc1", "moe_act")},
        ),
        (f"{LLAMA} {ON_HOST} --optimizer-offload-fraction 1", None, {"offload": "optimizer"}),
        (f"{LLAMA} {MOMENTS}", None, {"moments": "bf16"}),
        (f"{LLAMA} --fp8-format e4m3 --fp8-recipe blockwise", None, {"fp8_recipe": "blockwise"}),
        (f"{LLAMA} {EXPANDABLE}", None, {"expands": True}),
    ],
    ids=short,
)
def test_flags_become_fields_and_nothing_is_left_to_pass_on(line, release, expected):
    job = read(line, release)
    assert (job.problems, features_of(job.recipe), job.recipe.launch.env) == ([], expected, {})
    assert set(job.recipe.launch.extra_args) <= {"--moe-router-load-balancing-type", "aux_loss"}


@pytest.mark.parametrize(
    ("base", "flags", "named"),
    [
        (LLAMA, f"{ON_HOST} --optimizer-offload-fraction 0.5", "--optimizer-cpu-offload"),
        (LLAMA, AWARE, AWARE),
        (LLAMA, f"{AWARE} --exp-avg-dtype bf16", "--exp-avg-dtype"),
        (LLAMA, f"{GRAPHS} --cuda-graph-scope attn", "--cuda-graph-impl"),
        (LLAMA, "--cuda-graph-impl local", "--cuda-graph-impl"),
        (LLAMA, "--cuda-graph-impl full_iteration", "--cuda-graph-impl"),
        (LLAMA, f"{FUSED} --cross-entropy-fusion-impl liger", FUSED),
        (LLAMA, f"{SELECTIVE} gdp_in_proj", "--recompute-modules"),
        (LLAMA, f"{BY_MODULE} core_attn --activation-offload-fraction 0.5", "--offload-modules"),
        (GROUPED, f"{FLEX} --moe-flex-dispatcher-backend ncclep", "--moe-token-dispatcher-type"),
    ],
    ids=short,
)
def test_what_no_field_holds_is_passed_on_and_named(base, flags, named):
    job, plain = read(f"{base} {flags}", "0.21.0"), read(base, "0.21.0")
    assert (job.problems, job.recipe.layout) == ([], plain.recipe.layout)
    assert named in job.unmodelled and any(named in x and "not modelled" in x for x in job.notes)
    assert emitted_flags(job.recipe).items() >= {
        (flag, values) for flag, values in job.flags.items() if flag in flags.split()
    }


def test_a_rule_that_is_only_our_caution_gives_a_warning_and_the_script_can_be_exported():
    job = read(f"{GROUPED} {FLEX} gpu=gb200")
    assert (job.problems, job.recipe.layout.dispatcher) == ([], "alltoall")
    assert "deepep does not run on gb200" in job.warnings[0]
    assert judge(job.recipe, CALIBRATION).problems == []
    assert emitted_flags(job.recipe)["--moe-token-dispatcher-type"] == ("flex",)


def test_graphs_of_attention_under_yarn_are_warned_of():
    line = f"{LLAMA} --position-embedding-type yarn --rotary-scaling-factor 4 {GRAPHS}"
    assert "no positions under YaRN" in read(line, "0.19.2").bug_warnings[0]
    assert read(f"{line} --cuda-graph-modules mlp", "0.19.2").bug_warnings == ()


def test_a_script_keeps_its_own_scaling_of_fp8_and_its_fp4():
    emitted = emitted_flags(read(f"{LLAMA} --fp8-format e4m3").recipe)
    names = ("format", "recipe", "amax-history-len", "amax-compute-algo")
    assert [emitted[f"--fp8-{x}"][0] for x in names] == ["e4m3", "delayed", "1", "most_recent"]
    job = read(f"{LLAMA} --fp4-format e2m1 gpu=b200")
    assert (job.recipe.training.precision, job.recipe.launch.extra_args) == ("fp4", ())
    assert "needs Blackwell" in read(f"{LLAMA} --fp8-format e4m3 --fp8-recipe mxfp8").problems[0]


def test_a_model_fits_with_its_optimizer_on_the_host():
    large = f"{LLAMA} --num-layers 80 --hidden-size 8192 {TP} 8 --sequence-parallel {FULL}"
    on_gpus, on_host = (judge_script(read(f"{large} {x}"), CALIBRATION) for x in ("", ON_HOST))
    assert "does not fit" in on_gpus.problems[0] and on_host.problems == []
    assert on_host.candidate.step_seconds > on_gpus.candidate.step_seconds


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        (GROUPED, {"dispatcher": "deepep", "ep_overlap": True, "cuda_graphs": True}),
        (LLAMA, {"loss": "native", "offload": "optimizer", "activation_offload": ("mlp_norm",)}),
        (f"{EXPERTS} {EP_OVERLAP} --delay-wgrad-compute", {"ep_overlap": False}),
        (f"{LLAMA} --cuda-graph-impl local {FUSED}", {"cuda_graphs": False, "loss": "plain"}),
    ],
    ids=short,
)
def test_keys_change_a_scripts_features(line, keys):
    job = read(line, layout=keys)
    assert (job.problems, job.unmodelled, job.warnings) == ([], (), ())
    assert features_of(job.recipe) == {x: value for x, value in keys.items() if value != PLAIN[x]}


def test_an_unknown_choice_is_asked_for(configure):
    script = write_script(f"{GROUPED} --moe-token-dispatcher-type $KIND")
    code, _, err = configure("check", script)
    assert (code, "give KIND=" in err) == (2, True)


@pytest.mark.slow
def test_planning_a_script_may_use_its_library_and_keeps_its_numerics(configure):
    script = write_script(f"{GROUPED} {FLEX} {MOMENTS} --fp8-format e4m3 --fp8-recipe blockwise")
    assert configure(f"recipe={script} top=1 tp=1 pp=1 cp=1 out=job").code == 0
    recipe = read_recipe(Path("job"))
    assert recipe.cluster.libraries == ("deepep",)
    assert features_of(recipe).items() >= {("moments", "bf16"), ("fp8_recipe", "blockwise")}


@pytest.mark.slow
@pytest.mark.usefixtures("configure")
@pytest.mark.parametrize("release", MEGATRON_RELEASES)
def test_our_launch_files_read_back_from_their_flags_alone(release):
    recipes = [case.recipe for case in feature_cases(release, 12) if not case.broken]
    for recipe in (x for x in recipes if not support_of(x).obstacles):
        Path("launch.sh").write_text(launch_files(recipe, ["Made by: configure"])["launch.sh"])
        back = imported("launch.sh", f"gpu={recipe.cluster.gpu.name}")
        label = recipe.model.name, recipe.training.precision, recipe.layout.name
        launch = back.recipe.launch
        assert (back.problems, launch.extra_args, launch.env) == ([], (), {}), label
        assert kernels_of(back.recipe) == kernels_of(recipe), label
        # Flags cannot tell the usual modules from the same ones by name.
        usual = {"core_attn", *["layernorm", "moe_act"] * bool(kernels_of(recipe).grouped_gemm)}
        if set(recipe.layout.recompute_modules or ()) == usual:
            recipe = replace(recipe, layout=replace(recipe.layout, recompute_modules=None))
        assert back.recipe.layout == recipe.layout, label
        assert emitted_flags(back.recipe) == emitted_flags(recipe), label


# What an exported script must keep. Launch files choose the scope of graphs by themselves.
MEANING = (
    *("moe_token_dispatcher_type", "overlap_moe_expert_parallel_comm", "cuda_graph_impl"),
    *("recompute_granularity", "cross_entropy_loss_fusion", "cpu_offloading_num_layers"),
    *("fine_grained_activation_offloading", "fp8", "fp8_recipe", "fp8_amax_history_len", "fp4"),
    *("recompute_modules", "offload_modules", "moe_flex_dispatcher_backend"),
    *("cross_entropy_fusion_impl", "moe_expert_capacity_factor"),
)
OF_THE_OPTIMIZER = ("optimizer_cpu_offload", "optimizer_offload_fraction", "exp_avg_dtype")


def meaning(reply):
    found = {**reply["config"], **reply["args"]}
    is_selective = found["recompute_granularity"] == "selective"
    found["recompute_modules"] = is_selective and sorted(found["recompute_modules"])
    found["offload_modules"] = sorted(found["offload_modules"] or ())
    return found


@pytest.mark.slow
@pytest.mark.usefixtures("configure")
@pytest.mark.parametrize("release", [releases_at_hand()[n] for n in (0, -1)])
def test_megatron_agrees_on_scripts_on_their_exports_and_on_their_logs(release):
    lines = feature_scripts(release, 60)
    jobs = [read(line, release) for line in lines]
    legal = [(line, job) for line, job in zip(lines, jobs, strict=True) if not job.problems]
    wanted = {"until": "container", "config": MEANING, "args": OF_THE_OPTIMIZER, "log": True}
    requests = [request(line) | wanted for line in lines]
    requests += [request_for(job.recipe, **wanted) for _, job in legal]
    replies = ask_megatron(requests, release)
    originals = dict(zip(lines, replies, strict=False))
    verdicts = zip(lines, jobs, replies, strict=False)
    assert [
        (x, job.problems, y["error"]) for x, job, y in verdicts if y["ok"] == bool(job.problems)
    ] == []
    assert 15 < len(legal) < 50
    for (line, job), exported in zip(legal, replies[len(lines) :], strict=True):
        assert exported["ok"] and meaning(exported) == meaning(originals[line]), line
        Path("job.log").write_text(originals[line]["log"])
        logged = imported("job.log", f"gpu={job.recipe.cluster.gpu.name}").recipe
        assert logged.layout == job.recipe.layout, line
        # A log does not show the environment.
        assert features_of(logged) | {"expands": None} == features_of(job.recipe) | {
            "expands": None
        }


@pytest.mark.slow
def test_the_smallest_change_keeps_a_scripts_features_where_a_layout_can_suit_them():
    change = smallest_change(read(f"{EXPERTS} {PP} 2 {EP_OVERLAP} {FUSED}"), CALIBRATION)
    assert change.job.problems == [] and change.edits.keys() <= {PP, VPP}
    assert features_of(change.job.recipe) == {"ep_overlap": True, "loss": "native"}
    change = smallest_change(read(f"{LLAMA} {EP_OVERLAP} {FUSED}"), CALIBRATION)
    assert change.edits == {EP_OVERLAP: None}


@pytest.mark.slow
def test_the_smallest_change_offloads_only_where_nothing_else_fits():
    wide = f"{LLAMA} --hidden-size 8192 --micro-batch-size 1"
    for layers, expected in ((24, "none"), (64, "optimizer")):
        script = read(f"{wide} --num-layers {layers}")
        assert "does not fit" in judge_script(script, CALIBRATION).problems[0]
        assert smallest_change(script, CALIBRATION).job.recipe.layout.offload == expected


@pytest.mark.slow
def test_advice_on_a_feature_holds_when_it_is_followed(configure):
    flags = f"{GROUPED} {SHARED} --num-experts 64 --expert-model-parallel-size 32 {FUSED}"
    held = (
        "--moe-shared-expert-overlap --cuda-graph-impl local --moe-token-dispatcher-type alltoall"
    )

    def checked(line):
        script = write_script(line, 32)
        return json.loads(configure(f"check {script} format=json megatron=0.20").out)["files"][0]

    change = checked(flags)["change"]
    added = [x for flag, values in change["flags"].items() for x in (flag, *values)]
    after = checked(f"{flags} {shlex.join(added)}")
    assert (after["status"], after["step_seconds"]) == ("ok", change["step_seconds"])
    assert after["layout"]["loss"] == "native" and after["layout"]["dispatcher"] != "deepep"
    change = checked(f"{flags} {held}")["change"] or {"flags": {}}
    assert not {EP_OVERLAP, "--cuda-graph-impl"} & change["flags"].keys()
