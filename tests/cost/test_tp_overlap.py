"""tp overlap is asked for, and costed, only where Transformer Engine can do it."""

import pytest

from configurator import modify_cfg
from configurator.megatron.flags import layout_flags
from tests.support.jobs import estimate_of, recipe_for


def asks_for_overlap(base, **layout):
    return layout_flags(modify_cfg(base, **layout))["--tp-comm-overlap"]


def overlap_buffer_bytes(base, **layout):
    """Sequence parallelism changes nothing else outside the allocator."""
    on, off = (estimate_of(base, **layout, sequence_parallel=x) for x in (True, False))
    return (on.stage_gib[0]["cuda"] - off.stage_gib[0]["cuda"]) * 2**30


@pytest.mark.parametrize("tp", [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
def test_only_sizes_with_a_kernel_overlap(tp):
    heads = {"heads": 192, "kv_heads": 192, "head_dim": 64}
    host = {"host_memory_gib": 4096}  # for a save of this model from a few nodes
    base = recipe_for("gpt3_175b", tp, "gb200", host, heads, seq=6144)
    has_kernel = tp in (2, 4, 8, 16, 32)
    assert asks_for_overlap(base, tp=tp, sequence_parallel=True) == has_kernel
    assert (overlap_buffer_bytes(base, tp=tp) > 0) == has_kernel


@pytest.mark.parametrize(("hidden", "overlaps"), [(4128, True), (4112, False)])
def test_a_quarter_of_a_row_must_be_whole_lines(hidden, overlaps):
    base = recipe_for("llama3_8b", 8, model={"hidden": hidden})
    assert asks_for_overlap(base, tp=2, sequence_parallel=True) == overlaps


@pytest.mark.parametrize(("precision", "bytes_a_value"), [("bf16", 12 * 2), ("fp8", 8 + 4 * 2)])
def test_there_are_twelve_buffers_of_a_whole_microbatch(precision, bytes_a_value):
    base = recipe_for("llama3_8b", 8, precision=precision)
    values = 2 * base.training.seq // 2 * base.model.hidden
    assert overlap_buffer_bytes(base, tp=2, cp=2, mbs=2) == pytest.approx(bytes_a_value * values)
