import itertools
import re

import pytest

SIZES = {
    "gpt3": (1, 40, 1100),
    "llama": (3, 200, 1100),
    "mixtral": (20, 1100),
    "bert": (1, 250),
    "t5": (1, 250),
}
GRID = [
    (family, size, seq, gpu)
    for family, sizes in SIZES.items()
    for size, seq, gpu in itertools.product(sizes, (2048, 32768), ("a100-40gb", "a100-80gb"))
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "size", "seq", "gpu"), GRID)
def test_a_plan_or_what_it_would_take(configure, family, size, seq, gpu):
    line = f"model={family} size={size} gpu={gpu} top=1 format=json"
    settings = {"seq": seq, "gpus": 64}
    result = configure(line, *(f"{key}={value}" for key, value in settings.items()))
    if result.code:
        fix = re.search(r"^  (\S.*?)  +\(", result.err, re.MULTILINE)
        assert result.code == 1 and fix, result.err
        settings.update(word.split("=") for word in fix[1].split())
        result = configure(line, *(f"{key}={value}" for key, value in settings.items()))
    document = result.json
    assert document["candidates"][0]["peak_memory_gib"] <= document["cluster"]["memory_gib"]
