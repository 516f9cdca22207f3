"""Our reading of scripts and logs against each release's own validation."""

import random
import re
from pathlib import Path

import pytest
from agreement import AGREED, FALSE_ILLEGAL, FALSE_LEGAL, compared, request

from configurator.megatron.known_flags import known_flags
from configurator.review.passthrough import emitted_flags
from configurator.review.rule_table import rules_of
from tests.support.launch_scripts import GPT, PP, TP, imported, write_script
from tests.support.real_megatron.client import ask_megatron, releases_at_hand
from tests.support.real_megatron.drawn_jobs import CONNECTIONS, TEXTS, drawn_jobs

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", releases_at_hand())]

LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope"
EXPERTS = "--num-experts 8 --expert-model-parallel-size 2 --disable-bias-linear"
VPP = "--num-virtual-stages-per-pipeline-rank"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
FSDP = f"--use-megatron-fsdp --ckpt-format fsdp_dtensor {CONNECTIONS}=8"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EP_OVERLAP = "--overlap-moe-expert-parallel-comm"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
IN_SAMPLES = GPT.replace("--train-iters 5000", "--train-samples 1280000")
NO_BATCH = IN_SAMPLES.replace("--global-batch-size 256", "")
DENSE, MOE = f"{GPT} {LLAMA}", f"{GPT} {LLAMA} {EXPERTS}"
BASES = [GPT, IN_SAMPLES, f"{DENSE} {TP} 2 --sequence-parallel {SHARDED}", MOE, f"{MOE} {PP} 2"]
# A word with = is a variable, and gpu= is the GPU. Three rules of ours go beyond the validation,
# and are kept out: bf16 on a V100, experts with tp and no sequence parallelism, FSDP in a pipeline.
CHANGES = [
    *(f"{TP} {n} --sequence-parallel" for n in (1, 3, 4)),
    *(f"{PP} {n}" for n in (4, 5)),
    f"{PP} 2 {VPP} 2",
    f"{PP} 4 {VPP} 2 --no-overlap-p2p-communication",
    "--context-parallel-size 2",
    "--micro-batch-size 3",
    "--seq-length 4096",
    "gpu=b200",
    f"{CONNECTIONS}=8",
    SHARDED,
    FSDP,
    f"{FSDP} --grad-reduce-in-bf16",
    f"{FSDP} --megatron-fsdp-main-grads-dtype fp32",
    f"{FSDP} --megatron-fsdp-main-grads-dtype fp32 --megatron-fsdp-grad-comm-dtype bf16",
    f"{FSDP} --grad-reduce-in-bf16 --megatron-fsdp-version 2",
    f"{FSDP} --grad-reduce-in-bf16 --fsdp-manual-registration --use-nccl-ub",
    FULL,
    "--recompute-activations",
    "--recompute-granularity selective --recompute-modules core_attn moe_act",
    NO_DROPOUT,
    EP_OVERLAP,
    f"{EP_OVERLAP} --moe-token-dispatcher-type alltoall",
    "--overlap-dispatch-backward-with-experts-wgrad",
    "--moe-grouped-gemm",
    "--no-moe-grouped-gemm",
    "--moe-use-grouped-tensor",
    "--moe-extended-tp",
    "--moe-router-enable-expert-bias --moe-router-score-function sqrtsoftplus",
    "--fp8-format hybrid",
    "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-output-proj gpu=b200",
    "--use-precision-aware-optimizer",
    "--exp-avg-dtype bf16",
    "--optimizer lion",
    "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te",
    "--cross-entropy-loss-fusion --cross-entropy-fusion-impl liger",
    "--tp-comm-overlap",
    "--deterministic-mode NCCL_ALGO=Tree",
    "--deterministic-mode NCCL_ALGO=Ring --use-flash-attn",
    "--rampup-batch-size 16 16 10000",
    "--eval-global-batch-size 24",
    "--eval-micro-batch-size 4",
    "--start-weight-decay 0.01",
    "--save out --save-interval 100 --async-save",
    "--save out --save-interval 100 --save-params-interval 100",
    "--legacy-tokenizer",
    "--tokenizer-hf-use-fast",
    "--tokenizer-hf-no-use-fast",
    "--no-scatter-gather-tensors-in-pipeline",
    "--hybrid-context-parallel",
    "--fused-residual-rmsnorm",
]
# Where the releases are known to differ, and chance might not go.
CHOSEN = [
    f"{MOE} {EP_OVERLAP} --moe-token-dispatcher-type alltoall {FULL} {dropout} {fp8}"
    for dropout in ("", NO_DROPOUT)
    for fp8 in ("", "--fp8-format hybrid")
]
CHOSEN += [
    f"{base.replace('--bf16', '--fp16')} gpu=v100-32gb {flag}"
    for base in (GPT, MOE)
    for flag in ("--moe-grouped-gemm", "--no-moe-grouped-gemm", "")
]
CHOSEN += [f"{MOE} --cuda-graph-impl local"]
CHOSEN += [f"{GPT} {FSDP} --grad-reduce-in-bf16 --use-precision-aware-optimizer"]
CHOSEN += [
    f"{base} --step-batch-size-schedule '{schedule}'"
    for base in (NO_BATCH, IN_SAMPLES)
    for schedule in ("0:64 1.5B:128,3b:256", "1M:64", "0:64 0:128", "64")
]


def mutated_scripts(seed, count):
    chance = random.Random(seed)
    singles = [f"{base} {change}" for change in CHANGES for base in (GPT, MOE)]
    mixed = [
        " ".join([chance.choice(BASES), *chance.sample(CHANGES, chance.choice([1, 2, 2, 3]))])
        for _ in range(count)
    ]
    return [*BASES, *CHOSEN, *singles, *(x for x in mixed if not (FSDP in x and PP in x))]


def test_we_accept_just_the_scripts_that_the_release_accepts(release):
    cases = compared(mutated_scripts(release, 30), release)
    assert [case for case in cases if bool(case.theirs) != bool(case.ours)] == []
    assert len(cases) / 5 < sum(not case.theirs for case in cases) < len(cases) * 4 / 5


# Megatron starts these jobs, and does not train what their flags say.
REFUSED_ON_PURPOSE = "builds no hybrid|would sum the experts' gradients|FSDP in a pipeline"


def test_verdicts_on_flags_of_any_kind_are_those_of_the_release(release):
    cases = compared(drawn_jobs(release, seed=0, count=60), release)
    assert [x for x in cases if x.outcome == FALSE_LEGAL] == []
    too_strict = [x for x in cases if x.outcome == FALSE_ILLEGAL]
    assert [x for x in too_strict if not re.search(REFUSED_ON_PURPOSE, str(x.ours))] == []
    assert {bool(x.theirs) for x in cases if x.outcome == AGREED} == {True, False}


def spelled(setting, release, *, holds=True):
    """Return words with which a setting of the table holds, or with which it does not."""
    flag, relation, operand = setting
    known = known_flags(release)[flag]
    if operand is None:
        value = (*known.choices, *TEXTS.get(flag, "").split(), "2")[0]
        value = " ".join([value] * known.fewest_values) if known.takes != "*" else value
        return f"{flag} {value}" if holds else ""
    if relation is None:
        listed = operand.split("|")
        values = [x for x in known.choices or listed if (x in listed) == holds]
        return f"{flag} {values[0]}" if values else ""
    if not re.fullmatch(r"[\d.]+", operand):
        return ""
    steps = {"above": (0, 1), "below": (0, -1), "at least": (-1, 0), "at most": (1, 0)}
    steps |= {"equal to": (1, 0), "other than": (0, 1), "a multiple of": (1, 0)}
    return f"{flag} {float(operand) + steps[relation][holds]:g}"


def breaking(rule, release):
    """Return flags that break a rule of the table, or None if the release lacks one of them."""
    table = known_flags(release)
    wanted = [*rule.when, *rule.then[:1]]
    settings = [next((x for x in either if x.flag in table), None) for either in wanted]
    if None in settings or rule.verb in ("implies", "turns off"):
        return None
    words = [spelled(setting, release) for setting in settings[: len(rule.when)]]
    if rule.then:
        words.append(spelled(settings[-1], release, holds=rule.verb == "cannot go with"))
    return " ".join(words)


def test_the_release_refuses_what_the_table_refuses(release):
    """Each rule is tried on one release: the first at hand that has it."""
    earlier = releases_at_hand()[: releases_at_hand().index(release)]
    tried = {rule for other in earlier for rule in rules_of(other) if breaking(rule, other)}
    lines = [breaking(rule, release) for rule in rules_of(release) if rule not in tried]
    base = f"NVTE_CPU_OFFLOAD_V1=1 NCCL_ALGO=Ring gpu=b200 {GPT}"
    cases = compared([f"{base} {line}" for line in lines if line], release)
    assert [x for x in cases if x.outcome in (FALSE_LEGAL, FALSE_ILLEGAL)] == []
    assert sum(bool(case.theirs) for case in cases) > 0.8 * len(cases)


@pytest.mark.usefixtures("configure")
def test_a_log_gives_the_release_and_the_job_of_its_script(release):
    lines = [
        f"{GPT} --eval-interval 10",
        f"{MOE} {TP} 2 --sequence-parallel {PP} 2 {VPP} 3 {SHARDED} --manual-gc --split 9,1",
        f"{DENSE} --fp8-format hybrid --recompute-activations --save out --save-interval 10",
    ]
    replies = ask_megatron([request(line) | {"log": True} for line in lines], release)
    for line, reply in zip(lines, replies, strict=True):
        Path("pretrain.log").write_text(reply["log"])
        from_log = imported("pretrain.log")
        from_script = imported(write_script(line), f"megatron={release}")
        assert from_log.recipe.launch.megatron == release
        assert from_log.recipe.launch.extra_args == from_script.recipe.launch.extra_args
        assert emitted_flags(from_log.recipe) == emitted_flags(from_script.recipe)
        assert from_log.software == from_script.software
