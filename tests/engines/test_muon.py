"""Each release of Megatron, and Bridge, judges our Muon jobs and reads from them what we mean."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from configurator.engines import command_of, rules_for
from configurator.engines.megatron_models import on_release
from configurator.engines.shipped_fixes import FIXES_FOLDER, fixes_files
from configurator.layouts.columns import Layouts
from configurator.layouts.rules import broken_rules
from configurator.megatron.releases import OLDEST, at_least
from configurator.planning.modify import rewritten
from configurator.recipes.kernels import with_good_practice
from configurator.recipes.training import Optimizer
from configurator.train import megatron_fixes, muon_fixes
from tests.support.real_bridge import client as bridge
from tests.support.real_megatron.client import ask_megatron, releases_at_hand
from tests.support.real_megatron.features import Case, feature_request
from tests.support.real_megatron.jobs import job, legal_layouts

pytestmark = pytest.mark.slow

MUON = {"optimizer": Optimizer(name="muon")}
PRESETS = ("llama3_8b", "qwen3_30b_a3b", "deepseek_v2_lite", "gpt3_7b")
MOONLIGHT = {
    "muon_momentum": 0.95,
    "muon_scale_mode": "spectral",
    "muon_extra_scale_factor": 0.2,
    "muon_num_ns_steps": 5,
    "muon_tp_mode": "duplicated",
    "muon_fp32_matmul_prec": "medium",
}
READ = (
    *MOONLIGHT,
    *("optimizer", "muon_nesterov", "muon_use_nesterov", "use_layer_wise_distributed_optimizer"),
    *("use_layer_wise_param_layout", "layer_wise_param_layout", "use_distributed_optimizer"),
)
FEATURES = (
    *({"cuda_graphs": True}, {"ep_overlap": True}, {"loss": "native"}, {"recompute": "full"}),
    {"activation_offload": ("core_attn", "attn_proj")},
)


def sample(engine, releases, count):
    """Return legal jobs for any of the releases."""
    chance, jobs = random.Random(f"{engine} {releases}"), []
    while len(jobs) < count:
        gpu, precision = chance.choice([("h100", "bf16"), ("h100", "fp8"), ("b200", "fp8")])
        base = job(PRESETS[len(jobs) % 4], 16, gpu, engine=engine, precision=precision, **MUON)
        base = with_good_practice(on_release(base, chance.choice(releases)))
        table = legal_layouts(base, mbs=1, vpp=[1, 2], recompute="none", zero=len(jobs) // 4 % 2)
        values = table.values(chance.randrange(len(table))) | chance.choice(FEATURES)
        if not broken_rules(recipe := rewritten(base, values), rules_for(base)):
            jobs.append(recipe)
    return jobs


def refused(base):
    """Return jobs that break one of Muon's rules each."""
    changes = {"muon_fsdp": {"zero": 3}, "muon_offload": {"zero": 1, "offload": "optimizer"}}
    for name, change in changes.items():
        recipe = rewritten(base, change)
        layouts = Layouts.of([recipe.layout])
        assert [x.name for x in rules_for(recipe) if not x.check(recipe, layouts)[0]] == [name]
        yield recipe
    yield replace(base, training=replace(base.training, optimizer_state_precision="bf16"))


@pytest.mark.parametrize("release", releases_at_hand())
def test_a_release_takes_its_own_jobs_and_the_oldest_ones(release):
    legal = sample("megatron-lm", (OLDEST, release), 8)
    illegal = [*refused(on_release(job("llama3_8b", 16, **MUON), release))]
    requests = [feature_request(Case(x, ()), release) | {"args": READ} for x in legal + illegal]
    overlapping = feature_request(Case(job("llama3_8b", 16, **MUON), ()), release)
    overlapping["argv"] += ["--optimizer", "muon", "--overlap-grad-reduce"]
    *replies, of_overlap = ask_megatron([*requests, overlapping], release)
    assert of_overlap["ok"] == at_least(release, "0.18")
    assert [x["ok"] for x in replies[len(legal) :]] == [False] * len(illegal)
    for recipe, reply in zip(legal, replies, strict=False):
        assert reply["ok"], (recipe.layout.name, reply["error"])
        args = reply["args"]
        assert {name: args[name] for name in MOONLIGHT} == MOONLIGHT
        assert args.get("muon_nesterov") or args["muon_use_nesterov"]
        assert "muon" in args["optimizer"]
        is_sharded = args["optimizer"] == "dist_muon" or args.get("use_distributed_optimizer")
        is_sharded = is_sharded or args.get("use_layer_wise_distributed_optimizer", False)
        assert is_sharded == (recipe.layout.zero == 1)
        if is_sharded:
            assert not args.get("use_layer_wise_param_layout")
            assert args.get("layer_wise_param_layout") != "padded"


def test_bridge_takes_our_jobs_and_refuses_the_others():
    legal = sample("bridge", (OLDEST,), 8)
    illegal = [*refused(job("llama3_8b", 16, engine="bridge", **MUON))]
    if "MEGATRON_BRIDGE" in os.environ:  # before 0.8.0, its validation lets FSDP pass
        illegal = [x for x in illegal if x.layout.zero < 2]
    replies = bridge.ask_bridge(map(bridge.request_for, legal + illegal))
    assert all(reply["error"] for reply in replies[len(legal) :])
    for recipe, reply in zip(legal, replies, strict=False):
        assert reply["error"] is None, recipe.layout.name
        config = reply["config"]
        assert {name: config[f"optimizer.{name}"] for name in MOONLIGHT} == MOONLIGHT
        assert config["optimizer.muon_nesterov"] and "muon" in config["optimizer.optimizer"]
        is_sharded = config["optimizer.use_layer_wise_distributed_optimizer"]
        is_sharded = is_sharded or config["optimizer.optimizer"] == "dist_muon"
        assert is_sharded == (recipe.layout.zero == 1)
        assert config["ddp.overlap_grad_reduce"]
        assert not (config["ddp.overlap_param_gather"] or config["ddp.fp8_param_gather"])


@pytest.mark.parametrize(
    ("minor", "version", "advice"),
    [
        (16, None, "it is not installed. Run: pip install git+"),
        (16, "0.3.0", "version 0.3.0 does not suit it. Run: pip install git+"),
        (18, "0.1.0", "version 0.1.0 does not suit it. Run: pip install emerging-optimizers"),
        (16, "0.1.0", None),
        (17, "0.1.0", None),
        (17, "0.3.0", None),
        (21, "0.3.0", None),
    ],
)
def test_a_job_without_the_right_package_ends_as_it_imports_megatron(
    tmp_path, minor, version, advice
):
    files = fixes_files("muon_fixes")
    assert files.items() <= command_of(job("llama3_8b", **MUON)).files.items()
    files["megatron/core/package_info.py"] = f"MAJOR, MINOR = 0, {minor}"
    if version:
        files["emerging_optimizers/__init__.py"] = f"__version__ = {version!r}"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = "import sitecustomize, megatron.core.package_info"
    command, env = [sys.executable, "-S", "-c", script], {"PYTHONPATH": FIXES_FOLDER}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert result.returncode == bool(advice), result.stderr
    assert (advice or "") in result.stderr and "Traceback" not in result.stderr


def test_weights_of_transformer_engine_get_the_axis_that_tp_splits():
    import torch

    class Linear(torch.nn.Linear):
        def __init__(self, *, parallel_mode):
            super().__init__(2, 2)
            self.weight.partition_dim = 0  # as for every layer that it is not told to split

    class Grouped(torch.nn.Linear):
        __init__ = lambda self, *, parallel_mode: torch.nn.Linear.__init__(self, 2, 2)  # noqa: E731

    fix = muon_fixes.FIXES["megatron.core.extensions.transformer_engine"]
    fix(SimpleNamespace(TELinear=Linear, TEGroupedLinear=Grouped), megatron_fixes._wrap)
    for layer in (Linear, Grouped):
        modes = ("column", "row", "duplicated")
        assert [layer(parallel_mode=x).weight.partition_dim for x in modes] == [0, 1, -1]
