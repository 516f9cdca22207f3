"""The table of Megatron's conditions on flags, and what a verdict says of them."""

import re
from pathlib import Path

import pytest

from configurator.megatron.known_flags import flags_of_any_release, known_flags
from configurator.megatron.releases import NEWEST
from configurator.megatron.settings import SETTINGS
from configurator.recipes.schema import MEGATRON_RELEASES
from configurator.review import rule_table
from configurator.review.coverage import uncovered_flags
from configurator.review.flags import Flags, grouped
from configurator.review.rule_table import rules_of, table_problems
from configurator.shell.launch_line import Unresolved
from tests.support.launch_scripts import GPT, PP, imported, write_script
from tests.support.real_megatron.checks import checks_of

MOE = f"{GPT} --swiglu --disable-bias-linear --num-experts 8 --expert-model-parallel-size 8"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"


def flags_of(words, release=NEWEST):
    words = words.split() if isinstance(words, str) else words
    return Flags(grouped(words, release)[0], {}, release)


def reasons(words, release=NEWEST):
    return [problem.text for problem in table_problems(flags_of(words, release))]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (
            f"{MOE} --moe-router-enable-expert-bias",
            "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid",
        ),
        (
            f"{MOE} --moe-shared-expert-intermediate-size 1024 --moe-shared-expert-overlap",
            "--moe-token-dispatcher-type allgather cannot go with --moe-shared-expert-overlap",
        ),
        (
            f"{MOE} --moe-enable-deepep --moe-token-dispatcher-type alltoall",
            "--moe-enable-deepep needs --moe-token-dispatcher-type flex",
        ),
        (
            f"{MOE} --recompute-granularity selective --recompute-modules moe_act",
            "--recompute-modules moe_act needs --moe-grouped-gemm",
        ),
        (f"{GPT} {FIRST} 4", f"{FIRST} 4 needs a pipeline of at least 2 stages"),
        (f"{GPT} {LAST} 4", f"{LAST} 4 needs a pipeline of at least 2 stages"),
        (f"{GPT} {PP} 2 {FIRST} 4 {LAST} 4", "need a pipeline of at least 3 stages"),
        (f"{GPT} {PP} 2 {FIRST} 30", "more than the model's 24 layers"),
    ],
    ids=lambda x: x[-40:],
)
def test_a_job_that_megatron_refuses_fails_with_the_rule(configure, line, reason):
    result = configure("check", write_script(line))
    assert result.code == 1
    assert reason in " ".join((result.out + result.err).split())


def test_every_rule_names_flags_and_choices_that_megatron_has():
    rules = {rule for release in MEGATRON_RELEASES for rule in rules_of(release)}
    settings = {
        x for rule in rules for either in (*rule.when, *rule.unless, *rule.then) for x in either
    }
    for flag, relation, operand in settings:
        assert flags_of_any_release()[flag].flag == flag
        rows = [known_flags(x)[flag] for x in MEGATRON_RELEASES if flag in known_flags(x)]
        if operand and operand.startswith("--"):
            assert operand in flags_of_any_release()
        elif operand and not relation and all(row.choices for row in rows):
            assert set(operand.split("|")) <= {x for row in rows for x in row.choices}


def test_a_reason_names_what_applies_in_the_release():
    need = "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid"
    assert reasons("--moe-router-enable-expert-bias", "0.17.1") == [need]
    assert reasons("--moe-router-enable-expert-bias", "0.18.2") == [f"{need} or sqrtsoftplus"]
    assert reasons("--ckpt-convert-format torch --load a") == [
        "--ckpt-convert-format needs --ckpt-convert-save"
    ]
    assert reasons("--max-steps 5 --train-iters 9") == [
        "--max-steps must be at least --train-iters"
    ]


def test_a_reason_names_the_flag_that_implies_another():
    patterns = "--ddp-param-name-patterns-for-fp32-local-accumulation"
    assert reasons(f"--bf16 {patterns} a") == [
        f"{patterns} cannot go with --accumulate-allreduce-grads-in-fp32 (which --bf16 implies)"
    ]
    assert reasons(f"--bf16 --grad-reduce-in-bf16 {patterns} a") == []


def test_a_rule_holds_from_its_first_release_to_its_last():
    refusing = [x for x in MEGATRON_RELEASES if reasons("--deterministic-mode --use-flash-attn", x)]
    assert refusing == ["0.16.1", "0.17.1", "0.18.2"]


def test_an_unresolved_value_breaks_no_rule():
    words = ["--qk-clip", "--qk-clip-alpha"]
    assert reasons([*words, "2"]) == ["--qk-clip needs --qk-clip-alpha below 1"]
    assert reasons([*words, Unresolved("$ALPHA", ("ALPHA",))]) == []


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("--train-iters 9 --eval-iters 0", "--train-iters needs --eval-interval"),
        ("--train-samples 9 --eval-interval 0", "needs --eval-interval other than 0"),
        (
            "--wandb-project a --wandb-exp-name b",
            "--wandb-project needs --save or --wandb-save-dir",
        ),
        ("--train-data-path a --split 9,1", "--train-data-path cannot go with --split"),
    ],
)
def test_what_fails_in_megatrons_own_scripts_is_named_only_for_a_whole_launch(line, reason):
    flags = flags_of(line, "0.20.1")
    assert list(table_problems(flags)) == []
    flags.is_whole = True
    [problem] = table_problems(flags)
    assert reason in problem.text


def test_with_the_users_own_script_such_a_rule_is_a_warning(tmp_path):
    line = GPT.replace("--eval-interval 1000", "")
    stock, own = (
        imported(write_script(line, entry=x, name=tmp_path / f"{x}.sh")) for x in ("gpt", "my_gpt")
    )
    assert "needs --eval-interval" in stock.problems[0] and not stock.warnings
    assert own.problems == []
    [warning] = own.warnings
    assert warning.startswith("Unless its script") and "needs --eval-interval" in warning


@pytest.mark.parametrize(
    ("line", "release", "needed"),
    [
        ("--micro-batch-size 2 --tokenizer-type SFTTokenizer", "0.17.1", ["--micro-batch-size"]),
        ("--micro-batch-size 2 --tokenizer-type SFTTokenizer", "0.18.2", []),
        ("--micro-batch-size 1 --tokenizer-type TikTokenizer", "0.18.2", ["--tokenizer-type"]),
        ("--micro-batch-size 1 --mock-data", "0.20.1", []),
    ],
)
def test_megatrons_own_fine_tuning_needs_its_tokenizer_and_one_sample(line, release, needed):
    flags = flags_of(f"--sft {line}", release)
    flags.is_whole = True
    assert [problem.text.split()[2] for problem in table_problems(flags)] == needed


def test_a_block_of_no_layers_is_no_recomputation(tmp_path):
    line = f"{GPT} --recompute-granularity full --recompute-num-layers 0 --recompute-method"
    block, uniform = (
        imported(write_script(f"{line} {x}", name=tmp_path / x)) for x in ("block", "uniform")
    )
    assert (block.problems, block.recipe.layout.recompute) == ([], "none")
    assert "--recompute-num-layers above 0" in uniform.problems[0]


def test_a_missing_switch_that_changes_no_result_is_offered_as_the_fix():
    [problem] = table_problems(flags_of("--overlap-param-gather"))
    assert problem.fix == {"--overlap-grad-reduce": ()}


@pytest.mark.parametrize(
    ("line", "uncovered"),
    [
        (f"{MOE} --transformer-impl local --spec local --log-throughput --of-a-fork", []),
        ("--transformer-impl inference_optimized", ["--transformer-impl inference_optimized"]),
        ("--spec my.module layers --use-checkpoint-args", ["--spec", "--use-checkpoint-args"]),
        ("--triton-autotune-mode pinned", ["--triton-autotune-mode"]),
    ],
)
def test_flags_with_unknown_rules_are_named(line, uncovered):
    assert uncovered_flags(flags_of(line)) == uncovered


# Flags that Megatron's checks read, and that need no rule by their own name.
WITHOUT_RULES = {
    "checked only inside a feature that gets no verdict, or an uncovered one": (
        "(no-)?rl-.*|refit-method|mhc-.*|csa-.*|output-projection-.*|mrope-section|manual-gc|"
        "ddp-average-in-collective|disable-symmetric-registration|inference-(moe|flashinfer)-.*"
    ),
    "the check repeats the parser's choices": (
        "async-write-results-mp-mode|moe-hybridep-routing-map-mode"
    ),
    "the check compares two copies of the flag": "full-validation|multiple-validation-sets",
    "the check is of a package's version": "log-max-attention-logit",
    "the rule reads the model's field": "untie-embeddings-and-output-weights",
}


@pytest.mark.slow
def test_each_flag_in_a_check_of_the_newest_release_has_a_rule_or_is_named_as_uncovered():
    folder = Path(rule_table.__file__).parent
    text = " ".join(path.read_text() for path in folder.glob("*.*") if path.is_file())
    named = {*re.findall(r"--[\w-]+", text), *(str(x.flag_name) for x in SETTINGS.values())}
    dests = {known.dest for flag, known in known_flags(NEWEST).items() if flag in named}
    checked = {flag for check in checks_of(NEWEST) for flag in check.flags}
    unruled = [x for x in sorted(checked) if known_flags(NEWEST)[x].dest not in dests]
    excused = re.compile(f"--({'|'.join(WITHOUT_RULES.values())})")
    assert [x for x in unruled if not (uncovered_flags(flags_of(x)) or excused.fullmatch(x))] == []
