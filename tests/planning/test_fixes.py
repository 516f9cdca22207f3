import re
from pathlib import Path

import pytest


def fixes_in(message):
    return re.findall(r"^  (\S.*?)  +\(", message, re.MULTILINE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "cause", "keys"),
    [
        ("model=gpt3 size=175 gpus=8", "GiB short", {"gpus"}),
        ("model=gpt3 size=7 gpus=8 tp=3", "tp=3", {"tp"}),
        ("model=gpt3 size=7 gpus=8 ep=2", "dense", {"ep"}),
        ("model=gpt3 size=7 gpus=24 gbs=7 mbs=2", "gbs=7", {"mbs", "gbs"}),
        ("model=gpt3 size=7 gpus=8 gbs=6 tp=1 cp=1 pp=4 vpp=2", "gbs=6", {"gbs", "vpp"}),
        ("model=gpt3 size=13 gpus=8 tp=1 pp=1 zero=0", "GiB short", {"tp", "pp", "zero"}),
        ("model=gpt3 size=175 gpus=8 gbs=8 tp=3 mbs=3", "tp=3", {"tp", "gpus"}),
        ("model=gpt3 size=7 gpus=8 days=1", "days=1", {"days", "tokens", "gpus"}),
        ("model=gpt3 size=7 gpus=8 days=9 tflops=140", "days=9", {"days", "tokens", "gpus"}),
        ("model=gpt3 size=175 gpus=8 days=30", "GiB short", {"gpus"}),
        ("model=gpt3 size=13 gpus=1 days=0.0001 tflops=140", "GiB short", {"gpus", "days"}),
        ("model=gpt3 gpus=8 days=30 tflops=400 tokens=3", "GiB short", {"size", "gpus"}),
        ("model=gpt3 gpus=8 days=7 tp=7", "tp=7", {"tp"}),
        ("model=llama3_8b model.ffn=14344 precision=fp8", "multiple of 16", {"precision"}),
    ],
)
def test_every_fix_plans_when_typed(configure, line, cause, keys):
    code, out, err = configure(line)
    assert (code, out) == (1, "") and cause in err.splitlines()[0], err
    assert len(err.splitlines()) <= 10 and not list(Path().iterdir())
    assert keys <= set(re.findall(r"(\w+)=", " ".join(fixes_in(err)))), err
    for fix in fixes_in(err):
        settings = dict(word.split("=") for word in f"{line} {fix} top=1".split())
        result = configure("", *map("=".join, settings.items()))
        assert result.code == 0, f"{fix}: {result.err}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "released"),
    [
        ("model=gpt3 size=7 gpus=8 tp=3 pp=5 mbs=1 cp=1", {"tp", "pp"}),
        (  # on AMD's GPUs nothing is offloaded unasked
            "model=gpt3 size=7 gpus=8 tp=1 pp=1 cp=1 zero=0 mbs=64 recompute=none gpu=mi250x",
            {"zero", "mbs"},
        ),
        ("model=qwen size=175 gpus=16 seq=16384 engine=lightning ep=8 mbs=2", {"ep"}),
        ("model=gpt3 size=7 gpus=8 engine=deepspeed ep=2 offload=optimizer mbs=256", {"ep", "mbs"}),
    ],
)
def test_the_first_fix_releases_the_pins_that_are_the_cause_and_no_others(
    configure, line, released
):
    def code_with(words):
        settings = dict(word.split("=") for word in [*line.split(), *words, "top=1"])
        return configure("", *map("=".join, settings.items())).code

    fix = fixes_in(configure(line).err)[0].split()
    releases = [word for word in fix if word.endswith("=auto")]
    assert {word.removesuffix("=auto") for word in releases} == released
    assert code_with(fix) == 0
    assert all(code_with([word for word in fix if word != kept]) == 1 for kept in releases)


@pytest.mark.slow
def test_an_illegal_pin_is_named_even_where_nothing_would_fit(configure):
    err = configure("model=gpt3 size=7 gpus=8 gpu.memory_gib=0.2 ep=2 mbs=1").err
    assert "\nep=auto makes it legal, but is not enough. Nothing fits" in err


@pytest.mark.slow
def test_fewer_gpus_are_offered_where_an_odd_count_allows_no_sharding(configure):
    assert "gpus=1024" in fixes_in(configure("model=llama31_405b gpus=1028").err)


@pytest.mark.parametrize(("gpus", "noted"), [(8, False), (4096, True)])
def test_a_batch_too_small_for_the_cluster_is_pointed_out(configure, gpus, noted):
    assert ("GPUs busy" in configure(f"model=gpt3 size=0.1 gpus={gpus} top=1").out) == noted


@pytest.mark.parametrize(("more", "noted"), [("", True), ("tokenizer=gpt2", False)])
def test_text_without_a_tokenizer_is_pointed_out(configure, more, noted):
    assert ("needs a tokenizer" in configure(f"model=llama_tiny data=a.txt {more}").out) == noted


@pytest.mark.slow
def test_a_small_shortfall_is_mended_by_bf16_gradients(configure):
    # They save memory only where enough ranks share the optimizer's fp32 copy.
    line = "model=gpt3 size=7 gpus=16 tp=1 pp=1 cp=1 top=1"
    needed = float(re.search(r"needs ([\d.]+) GiB", configure(f"{line} gpu.memory_gib=9").err)[1])
    line += f" gpu.memory_gib={needed - 2}"
    assert {"grad_precision=bf16", "zero=3", "tp=auto"} <= set(fixes_in(configure(line).err))
    assert configure(f"{line} grad_precision=bf16").code == 0


@pytest.mark.slow
def test_what_frees_the_optimizers_memory_is_offered(configure):
    line = "model=gpt3 size=3 gpus=1 mbs=2 offload=none engine=megatron-core top=1"
    line += " recompute=none activation_offload=none"
    needed = float(re.search(r"needs ([\d.]+) GiB", configure(f"{line} gpu.memory_gib=1").err)[1])
    line += f" gpu.memory_gib={needed - 4} cluster.host_memory_gib=512"
    moments = "optimizer_state_precision=bf16 engine=megatron-lm"
    assert {"offload=auto", moments} <= set(fixes_in(configure(line).err))


@pytest.mark.slow
def test_an_implied_pin_goes_with_the_one_that_implies_it(configure):
    line = "model=gpt3_126m gpus=1 top=1 recompute_modules="
    change, name = re.search(
        r"^  (\S+)  +\(.*, (.*)\)", configure(f"{line}moe_act").err, re.M
    ).groups()
    assert change == "recompute_modules=auto"
    assert name == configure(f"{line}auto format=json").json["candidates"][0]["name"]


@pytest.mark.slow
def test_a_deadline_that_is_just_missed_takes_just_a_few_more_nodes(configure):
    line = "model=gpt3 size=7 gpus=256 tflops=140 days=5"  # 5.4 by the rule of thumb
    assert "gpus=280" in fixes_in(configure(line).err)


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["", "gbs=1024"])
def test_a_prime_share_of_the_batch_is_pointed_out(configure, batch):
    out = configure(f"model=gpt3 size=1.3 gpus=24 top=1 {batch}").out
    assert re.search(r"gbs=(1008|1056) would be \d\d% faster", out)


@pytest.mark.slow
def test_one_more_recomputed_layer_avoids_a_tight_fit(configure):
    plan = configure("model=mt5_3b gpus=8 gpu=a100-40gb top=30 format=json").json["candidates"]
    assert plan[0]["layout"]["recompute_layers"] and not plan[0]["tight"]
    assert len({candidate["name"] for candidate in plan}) == 30


@pytest.mark.slow
def test_a_size_with_experts_meets_the_budget_that_gave_it(configure):
    line = "model=mixtral days=10 tokens=1T gpus=64 tflops=400 top=1"
    size = re.search(r"allow (size=[\d.]+)\.", configure(line).out)[1]
    assert configure(line, size).code == 0
