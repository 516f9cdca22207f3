"""Scripts of today's architectures against each release's validation, and the model it builds."""

import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.errors import ConfiguratorError
from configurator.megatron.releases import hybrid_spec
from configurator.recipes.layers import layer_kinds
from configurator.sizing.counts import mtp_parameters, parameters
from tests.review.architecture_scripts import (
    CP,
    DEEPSEEK,
    DELTA_NET,
    DENSE,
    ENV,
    EXPERTS,
    GPT_OSS,
    HYBRID,
    INDEXER,
    LATENT,
    LAYOUT,
    MAMBA,
    PATTERN,
    PP,
    SPEC,
    TP,
    entry_of,
    read,
)
from tests.support.launch_scripts import imported
from tests.support.real_megatron.client import ask_megatron, releases_at_hand

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("configure")]

MTP = "--mtp-num-layers"
EP_OVERLAP = "--overlap-moe-expert-parallel-comm --expert-model-parallel-size 2"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
OF_ANY = [f"{TP} 2", f"{TP} 4", f"{PP} 2", f"{PP} 4", f"{SELECTIVE} mla_up_proj"]
# Each base with its changes. What fails only in a first step is beyond the real Megatron here.
CHANGES = {
    DENSE: [
        *(f"--no-rope-freq '{x}'" for x in (0, 2, 3, "[1,0,0,0]", "[1,0]", "[1, 0]*2")),
        *(f"--window-size 63,0 --window-attn-skip-freq '{x}'" for x in (3, "[1,0]*3", "[1]*3")),
        "--rope-type yarn",
        "--qk-l2-norm",
        "--attention-output-gate",
        "--mla-down-proj-fusion",
        "--moe-latent-size 64",
        "--moe-ffn-hidden-size 64",
        "--moe-ffn-hidden-size 64 --moe-layer-freq 2",
        "--moe-layer-freq often",
        "--activation-func-clamp-value 7",
        "--glu-linear-offset 1",
        "--glu-linear-offset 1 --no-bias-swiglu-fusion",
        f"{MTP} 2",
        f"{MTP} 2 --mtp-use-repeated-layer",
        f"{MTP} 1 --position-embedding-type learned_absolute",
        "--position-embedding-type none",
        LATENT,
        INDEXER,
    ],
    DEEPSEEK: [
        *(f"--moe-layer-freq '{x}'" for x in (2, 0, "[0]+[1]*4", "[0,2]*2", "2*[0,1]", "[1]+1")),
        "--group-query-attention",
        "--attention-output-gate",
        "--rotary-interleaved",
        "--qk-l2-norm",
        "--rope-type rope",
        "--rope-type rope --no-rope-fusion",
        "--rope-type rope --position-embedding-type none",
        "--rotary-scaling-factor 40 --mscale-all-dim 1",
        "--qk-head-dim 32 --qk-pos-emb-head-dim 16 --v-head-dim 64",
        *(
            f"--moe-router-num-groups {x} --moe-router-group-topk {y}"
            for x, y in ("21", "31", "23")
        ),
        "--moe-router-group-topk 2",
        "--moe-router-score-function softmax",
        "--moe-shared-expert-overlap",
        "--moe-shared-expert-overlap --moe-token-dispatcher-type allgather",
        f"--moe-shared-expert-overlap {SELECTIVE} shared_experts",
        "--moe-shared-expert-intermediate-size 0",
        "--moe-latent-size 64",
        *(f"{MTP} {n} {x}" for n in (0, 1, 2) for x in ("", EP_OVERLAP)),
        *(
            f"{MTP} {n} {PP} {pp} {LAYOUT} '{layout}'"
            for n, pp, layout in (
                (1, 2, "Et*3|tmL"),
                (2, 2, "Et*4|m*2L"),
                (1, 2, "Et*3|tL"),
                (0, 2, "Et*3|tmL"),
                (1, 4, "Ett|tt|m|L"),
                (1, 4, "E|(t|)*4|,m|L"),
                (2, 4, "Ett|tt|m|mL"),
                (1, 2, "Etm|tttL"),
                (0, 4, "Ett||tt|L"),
            )
        ),
        INDEXER,
        f"{INDEXER} {CP} 2",
        f"{INDEXER} --dsa-indexer-topk-freq 2 {PP} 2",
        f"{INDEXER} --dsa-indexer-topk-freq 3 {PP} 2",
        f"{INDEXER} --dsa-indexer-topk-freq 2 --dsa-indexer-skip-topk-offset 2",
        INDEXER.removesuffix("--no-rope-fusion"),
    ],
    GPT_OSS: [
        "--no-bias-gelu-fusion",
        "--moe-grouped-gemm",
        "--moe-shared-expert-intermediate-size 128",
        f"{TP} 2 --expert-tensor-parallel-size 2",
        "--position-embedding-type yarn --rotary-scaling-factor 32",
        f"{CP} 2 --cp-comm-type a2a",
    ],
    GPT_OSS.replace("--no-bias-dropout-fusion", "--moe-grouped-gemm"): [],
    DELTA_NET: [
        *(f"--linear-attention-freq '{x}'" for x in (1, 3, "[1,1,0,1]", "[1]*4", "[1,0]")),
        f"--linear-attention-freq 1 {TP} 4",
        "--linear-num-value-heads 3",
        "--experimental-attention-variant gdn",
        "--transformer-impl local",
        f"{CP} 2",
        f"{SELECTIVE} gdn_norm_out",
        f"{SELECTIVE} gdn",
        f"{EXPERTS} --moe-shared-expert-intermediate-size 128 --moe-shared-expert-gate",
    ],
    DELTA_NET.replace("--linear-attention-freq 2", ""): [],
    HYBRID: [
        *(f"{PATTERN} '{x}'" for x in ("M*M", "M*MX", "MEM*", "M*|M-", "M*M-/*-/*-", "M*M-/*/M")),
        f"{PATTERN} 'MEM*' {EXPERTS} --moe-latent-size 64",
        *(f"{PP} 2 {PATTERN} '{x}'" for x in ("M|*M-", "M|*|M|-", "M|*|M-", "M*M|-/*")),
        f"{PP} 2 --decoder-first-pipeline-num-layers 1",
        f"{PP} 2 {PATTERN} 'M|*M-' --decoder-first-pipeline-num-layers 1",
        f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2",
        "--hybrid-layer-pattern MMMM",
        f"{MTP} 1",
        f"{MTP} 1 --mtp-hybrid-override-pattern '*-'",
        "--hybrid-attention-ratio 0.25 --hybrid-mlp-ratio 0.25",
        "--hybrid-attention-ratio 0.5",
        "--mamba-num-heads 6 --mamba-state-dim 32",
        "--mamba-num-groups 3",
        "--mamba-head-dim 48",
        "--position-embedding-type none --qk-layernorm",
        f"{CP} 4",
    ],
    HYBRID.replace(SPEC, ""): [],
}
RATIOS = [
    f"{MAMBA} --num-layers {n} --hybrid-attention-ratio {attention} --hybrid-mlp-ratio {dense}"
    for n, attention, dense in ((13, 0.08, 0.5), (10, 0.3, 0.2), (7, 0, 0.4), (4, 0.6, 0.6))
]
LOGGED = [
    f"{DEEPSEEK} {MTP} 1 {PP} 4 {LAYOUT} 'Ett|tt|m|L' --rotary-scaling-factor 40",
    f"{GPT_OSS} --window-attn-skip-freq '[1,1,0,1]' --no-rope-freq 4",
    DELTA_NET,
    f"{HYBRID} {PP} 2",
]
PARTS = {"mamba": "Mamba", "gated_delta": "Delta", "experts": "MoE", "dense": "MLP"}


def mutated_scripts(seed, count):
    chance = random.Random(seed)
    singles = [f"{base} {x}" for base, changes in CHANGES.items() for x in ("", *changes)]
    bases = chance.choices(list(CHANGES), [len(x) for x in CHANGES.values()], k=count)
    mixed = [" ".join([x, chance.choice(CHANGES[x]), chance.choice(OF_ANY)]) for x in bases]
    return [*singles, *mixed]


def request(line, release, **more):
    # The harness cannot build through the older module, which later releases keep as an alias.
    words = shlex.split(line.replace(SPEC, f"--spec {' '.join(hybrid_spec(release))}"))
    return {"world_size": 8, "argv": words, "env": ENV, "entry": entry_of(line), **more}


def model_differences(recipe, reply):
    """Yield where the model that we read is not the one that Megatron built."""
    model, layout = recipe.model, recipe.layout
    if list(map(list, recipe.chunk_layers)) != reply["chunk_layers"]:
        yield recipe.chunk_layers, reply["chunk_layers"]
    for kind, built in zip(layer_kinds(model), reply["built_layers"], strict=True):
        parts = {name for name, word in PARTS.items() if word in "".join(built["parts"])}
        has_window = kind.mixer == "window"
        if parts != PARTS.keys() & set(kind[:2]) or has_window != bool(built["window"]):
            yield kind, built
        if kind.mixer in ("attention", "window") and kind.rope != bool(built["rope"]):
            yield kind, built
    if layout.tp == layout.pp == layout.ep == 1:
        padded = replace(model, vocab=model.padded_vocab)
        if [count := parameters(padded) + mtp_parameters(padded)] != reply["stage_parameters"]:
            yield count, reply["stage_parameters"]


def disagreements(line, reply, release):
    try:
        job = read(line, release)
    except ConfiguratorError as error:
        is_unmodelled = "prediction layers on the first rank" in str(error)
        return [str(error)] if reply["ok"] and not is_unmodelled else []
    if reply["ok"] == bool(job.problems):
        return [*job.problems, reply["error"]]
    return list(model_differences(job.recipe, reply)) if reply["ok"] else []


@pytest.mark.parametrize("release", releases_at_hand())
def test_scripts_and_logs_get_the_verdict_and_the_model_of_the_release(release):
    lines = [*mutated_scripts(release, 20), *RATIOS]
    requests = [request(line, release, build=True) for line in lines]
    replies = ask_megatron([*requests, *(request(x, release, log=True) for x in LOGGED)], release)
    found = {x: disagreements(x, reply, release) for x, reply in zip(lines, replies, strict=False)}
    assert {line: what for line, what in found.items() if what} == {}
    assert len(lines) / 4 < sum(reply["ok"] for reply in replies) < len(lines) * 3 / 4
    for line, reply in zip(LOGGED, replies[len(lines) :], strict=True):
        Path("job.log").write_text(reply["log"])
        from_log, from_script = imported("job.log").recipe, read(line, release).recipe
        assert from_log.launch.megatron == release
        assert (from_log.model, from_log.layout) == (from_script.model, from_script.layout)
        assert from_log.launch.extra_args == from_script.launch.extra_args
