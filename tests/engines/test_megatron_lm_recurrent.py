"""Megatron-LM's unmodified scripts train Mamba hybrids and gated delta nets on a CPU."""

import math
import re
from pathlib import Path

import pytest

from tests.engines import test_megatron_lm_training as training

pytestmark = training.pytestmark


@pytest.mark.parametrize("model", ["nemotron_h_tiny", "qwen3_next_tiny model.mtp_layers=1"])
def test_the_launch_script_trains_and_saves(configure, model):
    job = f"model={model} engine=megatron-lm gpu=cpu gpus=1 tokens=3.072k out=job"  # 6 steps
    assert configure(job).code == 0
    losses = [float(x) for x in re.findall(r"lm loss: (\S+)", training.launch())]
    assert len(losses) == 6 and losses[0] == pytest.approx(math.log(1024), abs=0.1)
    assert losses[-1] < losses[0] - 0.2
    saved = Path("job/checkpoints-synthetic/latest_checkpointed_iteration.txt")
    assert saved.read_text().strip() == "6"
