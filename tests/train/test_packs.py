"""Packed conversations learn what they would one by one, and alike in every layout."""

import json
import random
from dataclasses import replace

import pytest

from configurator import modify_cfg, why_illegal
from configurator.megatron.releases import NEWEST, OLDEST
from configurator.recipes.hardware import cluster_of
from tests.support.jobs import cpu_recipe
from tests.support.many_runs import Runs, figures
from tests.support.real_megatron.jobs import with_kernels
from tests.support.tiny_architectures import ARCHITECTURES, BIAS_RATE, selection_biases
from tests.train.test_recurrent_layouts import MODELS as RECURRENT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packs")]

USER, ASSISTANT, END, WORDS = 1, 2, 3, 200
TEMPLATE = (
    "{% for x in messages %}{{ x.role }} {{ x.content }} end "
    "{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)
STEPS = 3
TOLERANCE = 2e-5
MODELS = {
    "gpt": ("gpt3_tiny", {"layers": 2, "init_std": 0.08}),  # its positions are learned
    "llama": ("llama_tiny", {"layers": 2, "init_std": 0.08}),
    **ARCHITECTURES,
    **RECURRENT,
}
ONE_BY_ONE = ("gpt", "deepseek", "gpt_oss", "delta", "mamba")
ON_GPU = ("deepseek", "gpt_oss")  # in fp32, where torch takes over from the unfused attention
LAYOUTS = {
    "gpt.dp": (OLDEST, {"zero": 0}),
    "gpt.cp": (OLDEST, {"cp": 2, "mbs": 2}),
    "deepseek.tp": (OLDEST, {"tp": 2, "ep": 2, "etp": 1, "mbs": 2, "recompute": "full"}),
    "deepseek.cp": (OLDEST, {"cp": 2, "ep": 2}),
    "gpt_oss.vpp": (OLDEST, {"pp": 2, "vpp": 2, "recompute": "full"}),
    "delta.tp": (OLDEST, {"tp": 2, "mbs": 4}),
    "mamba.cp": (OLDEST, {"cp": 2, "ep": 2, "mbs": 2}),
    "deepseek.pp": (NEWEST, {"pp": 2, "recompute": "selective", "recompute_modules": "moe"}),
    "deepseek.cp-newest": (NEWEST, {"cp": 2, "mbs": 2, "recompute": "full"}),
    "gpt_oss.cp": (NEWEST, {"cp": 2, "ep": 2, "recompute": "selective"}),
    "delta.cp": (NEWEST, {"cp": 2}),
    "mamba.tp": (NEWEST, {"tp": 2, "mbs": 2}),
}


def conversation(rng, *lengths):
    """Return the words of each turn, the user's first."""
    return [[rng.randrange(END + 1, WORDS) for _ in range(length)] for length in lengths]


def write_chats(folder, conversations):
    """Write them and a tokenizer whose word wN is token N, and return the settings for both."""
    folder.mkdir()
    vocab = {"unknown": 0, "user": USER, "assistant": ASSISTANT, "end": END}
    vocab |= {f"w{x}": x for x in range(END + 1, WORDS)}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "unknown"}
    rules = {"added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "end"}
    (folder / "tokenizer.json").write_text(json.dumps(rules))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    with (folder / "chats.jsonl").open("w") as file:
        for turns in conversations:
            messages = [
                {"role": ("user", "assistant")[n % 2], "content": " ".join(f"w{x}" for x in words)}
                for n, words in enumerate(turns)
            ]
            print(json.dumps({"messages": messages}), file=file)
    return f"data={folder / 'chats.jsonl'}", f"tokenizer={folder}"


def mixed_chats():
    """Packs with few and with many answer tokens. Under cp=2, the longest leave a rank none."""
    rng = random.Random(0)
    short = [[rng.randint(1, 6) for _ in range(rng.choice((2, 2, 4)))] for _ in range(40)]
    lengths = [*short, *[(27, 1)] * 6, *[(1, 20)] * 3]
    rng.shuffle(lengths)
    return [conversation(rng, *x) for x in lengths]


def job(model, ranks, release=OLDEST, training=(), dropout=0, **layout):
    preset, changes = MODELS[model]
    training = {
        "mode": "sft",
        "seq": 32,
        "gbs": 4,
        # With its usual eps, Adam makes whole steps of the rounding errors in tiny gradients.
        "optimizer": {"eps": 1e-6},
        "schedule": {"warmup_steps": 0, "decay": "constant"},
        "validation": {"share": 0.3, "every_steps": STEPS, "batches": 2},
        "checkpoints": {"save": model == "deepseek"},
        "expert_balance_loss": 0.1,
        "selection_bias_rate": BIAS_RATE,
        **dict(training),
    }
    base = cpu_recipe(preset, ranks, {"dropout": dropout, **changes}, training)
    base = replace(base, launch=replace(base.launch, megatron=release))
    layout = {"mbs": 1, "zero": 1, **layout}
    assert why_illegal(base, **layout) == []
    return modify_cfg(base, **layout)


def learnt(lines):
    extras = [x[key] for x in lines for key in ("mtp_loss", "validation_loss") if key in x]
    return [*figures(lines), *extras]


def add_together_and_apart(runs, model, data):
    """No two of the four conversations fit into 20 tokens, and all fit into 64."""
    alike = {"expert_balance_loss": 0, "validation": {"share": 0}, "checkpoints": {"save": False}}
    for name, seq, gbs in (("together", 64, 1), ("apart", 20, 4)):
        recipe = job(model, 1, OLDEST, alike | {"seq": seq, "gbs": gbs})
        runs.add(f"{model}-{name}", recipe, "steps=2", *data)


def four_chats():
    rng = random.Random(1)
    return [conversation(rng, *x) for x in ((4, 3), (2, 1, 1, 2), (1, 15), (11, 1))]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("packs"), "as_on_a_gpu", release=OLDEST)
    mixed = (f"steps={STEPS}", *write_chats(runs.folder / "mixed", mixed_chats()))
    four = write_chats(runs.folder / "four", four_chats())
    for model in ON_GPU:
        recipe = replace(job(model, 1, mbs=2), cluster=cluster_of("h100", gpus=1))
        # In local experts, the fused GLU clamps before it adds the bias.
        runs.add(f"{model}.gpu", with_kernels(recipe, fused_activation=False), *mixed)
    runs.start()
    runs.setups = ()
    for model in ONE_BY_ONE:
        runs.add(model, job(model, 1), *mixed)
        add_together_and_apart(runs, model, four)
    validation = {"share": 0.3, "every_steps": 1}
    for gbs, batches in ((1, 4), (4, 1)):
        training = {"gbs": gbs, "lr": 1e-12, "validation": validation | {"batches": batches}}
        runs.add(f"validated-by-{gbs}", job("gpt", 1, training=training), *mixed)
    saved = {"precision": "bf16", "checkpoints": {"every_steps": 2}}
    recipe = job("gpt_oss", 2, training=saved, dropout=0.1, cp=2, mbs=2)
    runs.add("whole", recipe, *mixed)
    runs.add("resumed", recipe, *mixed, f"resume={runs.folder / 'whole/checkpoints/step-0000002'}")
    for runs.release in (OLDEST, NEWEST):
        for name, (release, layout) in LAYOUTS.items():
            if release == runs.release:
                runs.add(name, job(name.partition(".")[0], 2, release, **layout), *mixed)
        runs.start()
    return runs


def assert_alike(found, expected):
    found, expected = learnt(found), learnt(expected)
    print(f"largest difference {max(abs(a - b) for a, b in zip(found, expected, strict=True)):.1e}")
    assert found == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("model", ONE_BY_ONE)
def test_conversations_in_one_pack_learn_as_they_do_apart(runs, model):
    """It fails if attention, a recurrence or a prediction crosses a boundary, or padding counts."""
    assert_alike(runs.metrics(f"{model}-together"), runs.metrics(f"{model}-apart"))


@pytest.mark.parametrize("name", [*LAYOUTS, *(f"{x}.gpu" for x in ON_GPU)])
def test_a_layout_learns_what_one_process_does(runs, name):
    assert "validation_loss" in runs.metrics(name)[-1]
    assert_alike(runs.metrics(name), runs.metrics(name.partition(".")[0]))


@pytest.mark.parametrize("name", [x for x in LAYOUTS if x.startswith("deepseek")])
def test_the_padding_of_a_layout_moves_no_selection_bias(runs, name):
    expected = selection_biases(runs.folder / "deepseek")
    assert any(any(bias) for bias in expected.values())
    assert selection_biases(runs.folder / name) == expected


def test_validation_weighs_every_answer_token_alike_across_its_batches(runs):
    one, four = (runs.metrics(f"validated-by-{x}")[0]["validation_loss"] for x in (1, 4))
    assert one == pytest.approx(four, abs=1e-6)


def test_a_resume_is_exact(runs):
    assert learnt(runs.metrics("resumed")) == learnt(runs.metrics("whole")[2:])
