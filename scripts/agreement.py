"""Compare the verdict of `configure check` with Megatron's own validation, on drawn flags.

    python scripts/agreement.py [--seed N] [--cases N] [--list] [RELEASE ...]

Release 0.16 needs a checkout of Megatron-LM, named by MEGATRON_TREE.
"""

import argparse
import functools
import re
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

sys.path.append(str(Path(__file__).parent.parent))  # for tests.support

from configurator.errors import InputError, NoPlanError
from configurator.megatron.releases import hybrid_name
from configurator.recipes.schema import Cluster
from configurator.review.coverage import uncovered_flags
from configurator.review.flags import Flags, Unmodelled, grouped
from configurator.review.imported import Script, import_job
from configurator.shell.launch_line import Launched
from tests.support.real_megatron.client import ask_megatron, releases_at_hand
from tests.support.real_megatron.drawn_jobs import CONNECTIONS, drawn_jobs
from tests.support.real_megatron.jobs import CAPABILITIES, job

GPUS = 8
VARIABLE = re.compile(r"(gpu|entry|(CUDA|NCCL|NVTE|PYTORCH)_\w+)=")
# Refusals that come from this machine: a package or a file is missing. They are no rules.
NOT_A_RULE = re.compile(
    "ModuleNotFoundError|ImportError|FileNotFoundError|nvidia[-_]resiliency|torch_memory_saver|"
    "multistorageclient|requires FlashInfer|DeepGEMM"
)
# Our reasons that go beyond the validation, by where the job then fails.
FAILS_LATER = {
    "when the model is built": (
        r"builds --(experimental-attention-variant dsa|position-embedding-type yarn) from",
        r"dsa needs (--multi-latent-attention|--dsa-indexer-n-heads)",
        r"must divide the (experts' FFN width|shared expert's width)",
        r"must divide the (recipe's padded vocabulary|\d+ Mamba heads)",
        r"--mamba-head-dim \d+ must divide",
        r"--hybrid-override-pattern (has \d+ layers|must have as many)",
        r"layers with experts \(E\) need --num-experts",
        r"--transformer-impl local lacks --experimental-attention-variant",
        r"--multi-latent-attention cannot go with --qk-l2-norm",
        r"must be shares that add up",
        r"deepep needs experts that are spread",
        r"lists \d+ layers, and the model has",
    ),
    "when the loggers and the datasets are set up": (
        r"--wandb-project needs",
        r"needs --eval-interval",
        r"--use-checkpoint-args needs",
        r"--ckpt-convert-format needs",
        r"cannot go with --split",
        r"--sft needs --(micro-batch-size|tokenizer-type)",
        r"--dataloader-(fast-cache-load|defer-npy-index-mmap) ",
    ),
    "when the learning rate's schedule is built": (
        r"--lr-warmup-init must be",
        r"--(start|end)-weight-decay at least",
        r"--override-opt_param-scheduler cannot go with",
        r"--lr-decay-style WSD needs",
        r"the warm-up of \d+ steps must end",
    ),
    "in the first step": (
        r"with experts, --tensor-model-parallel-size \d+ needs --sequence-parallel",
        r"--moe-router-topk \d+ is above",
        r"--moe-apply-probs-on-input needs",
        r"with biases (in a dense layer )?needs",
        r"--overlap-moe-expert-parallel-comm (needs a decoder-only|with a gated delta net)",
    ),
    "in Transformer Engine": (
        r"needs (every matrix width|a multiple of \d+ tokens)",
        r"mxfp8 needs Blackwell",
        r"needs fused attention",
    ),
}

AGREED, FALSE_LEGAL, FALSE_ILLEGAL = "agreed", "false legal", "false illegal"
LATER, UNMODELLED, NO_VERDICT, NO_ANSWER = "fails later", "unmodelled", "no verdict", "no answer"
JUDGED = (AGREED, LATER, FALSE_LEGAL, FALSE_ILLEGAL)


class Case(NamedTuple):
    line: str
    outcome: str
    theirs: str  # Megatron's error, or empty
    ours: list[str]
    is_covered: bool


@functools.cache
def _cluster(gpu: str) -> Cluster:
    return job("gpt3_7b", GPUS, gpu).cluster


def parts(line: str) -> tuple[list[str], dict[str, str], Cluster]:
    """Return a line's flags, its environment and its cluster."""
    words = shlex.split(line)
    env = dict(word.split("=") for word in words if VARIABLE.match(word))
    cluster = _cluster(env.pop("gpu", "h100"))
    env.pop("entry", None)
    return [x for x in words if not VARIABLE.match(x)], {CONNECTIONS: "1", **env}, cluster


def _entry(line: str) -> str:
    return "hybrid" if "entry=hybrid" in line else "gpt"


def request(line: str) -> dict[str, Any]:
    """Return the request that puts a line before Megatron."""
    (words, env, cluster), entry = parts(line), _entry(line)
    capability = CAPABILITIES[cluster.gpu.generation]
    return {"world_size": GPUS, "argv": words, "env": env, "capability": capability, "entry": entry}


def our_problems(line: str, release: str) -> list[str]:
    """Return our reasons that a line does not start. Raise InputError where there is no verdict."""
    (words, env, cluster), entry = parts(line), _entry(line)
    name = f"pretrain_{hybrid_name(release) if entry == 'hybrid' else entry}.py"
    launched = Launched("script", entry_point=name, words=tuple(words), env=env)
    try:
        return import_job(Script("job", launched, cluster, release=release)).problems
    except NoPlanError as error:
        return str(error).splitlines()


def fails_later(reason: str) -> bool:
    return any(re.search(x, reason) for patterns in FAILS_LATER.values() for x in patterns)


def judged(line: str, release: str, theirs: str) -> Case:
    """Compare our verdict on a line with Megatron's error, which is empty if it accepts."""
    flags = Flags(grouped(parts(line)[0], release)[0], {}, release)
    try:
        ours = our_problems(line, release)
    except InputError as error:
        ours, outcome = [str(error)], UNMODELLED if isinstance(error, Unmodelled) else NO_VERDICT
    else:
        if NOT_A_RULE.search(theirs):
            outcome = NO_ANSWER
        elif bool(ours) == bool(theirs):
            outcome = AGREED
        elif theirs:
            outcome = FALSE_LEGAL
        else:
            outcome = LATER if any(map(fails_later, ours)) else FALSE_ILLEGAL
    return Case(line, outcome, theirs, ours, not uncovered_flags(flags))


def compared(lines: Sequence[str], release: str) -> list[Case]:
    replies = ask_megatron([request(line) for line in lines], release)
    return [judged(x, release, reply["error"]) for x, reply in zip(lines, replies, strict=True)]


def _share(cases: Sequence[Case], *outcomes: str) -> str:
    return f"{sum(case.outcome in outcomes for case in cases) / len(cases):.2%}"


def summary(cases: Sequence[Case]) -> dict[str, object]:
    """Return a row of the table, by its columns' titles."""
    counts = Counter(case.outcome for case in cases)
    with_verdict = [case for case in cases if case.outcome in JUDGED]
    return {
        "drawn": len(cases),
        **{outcome: counts[outcome] for outcome in (UNMODELLED, NO_VERDICT, NO_ANSWER)},
        "judged": len(with_verdict),
        "Megatron refuses": f"{sum(bool(x.theirs) for x in with_verdict) / len(with_verdict):.0%}",
        **{outcome: counts[outcome] for outcome in (FALSE_LEGAL, FALSE_ILLEGAL, LATER)},
        "agreement": _share(with_verdict, AGREED, LATER),
        "with covered flags only": _share([x for x in with_verdict if x.is_covered], AGREED, LATER),
        "same as validation": _share(with_verdict, AGREED),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("releases", nargs="*", default=releases_at_hand())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=2000, help="for each release")
    parser.add_argument("--list", action="store_true", help="print each disagreement")
    options = parser.parse_args()
    rows = []
    for release in options.releases:
        cases = compared(drawn_jobs(release, options.seed, options.cases), release)
        rows.append({"release": release, **summary(cases)})
        for case in cases if options.list else ():
            if case.outcome in (FALSE_LEGAL, FALSE_ILLEGAL):
                print(f"{release} {case.outcome}: {case.theirs or case.ours}\n  {case.line}")
    for cells in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
