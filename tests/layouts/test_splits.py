import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.layouts.splits import splits


def check(layers, pp, vpp, loss_layers):
    for chunks in splits(layers, pp, vpp, loss_layers):
        in_order = [n for rank in chunks for n in rank]
        assert [len(rank) for rank in chunks] == [vpp] * pp
        assert sum(in_order) == layers
        assert min(in_order) >= 0
        assert 0 not in in_order[1:-1]
        assert all(map(sum, chunks))


@pytest.mark.slow
@pytest.mark.parametrize("loss_layers", [0.01, 1.0, 2.6, 500.0])
def test_every_small_legal_pipeline_has_a_split(loss_layers):
    for layers in range(2, 65):
        for pp in range(2, layers + 1):
            for vpp in range(1, (layers + 2) // pp + 1):
                check(layers, pp, vpp, loss_layers)


@given(st.data(), st.integers(2, 1024), st.floats(0, 2000))
def test_deep_pipelines_have_a_split(data, layers, loss_layers):
    pp = data.draw(st.integers(2, layers))
    check(layers, pp, data.draw(st.integers(1, (layers + 2) // pp)), loss_layers)


@pytest.mark.parametrize(
    ("layers", "pp", "vpp", "loss_layers", "first"),
    [
        (30, 1, 1, 1.0, ((30,),)),
        (30, 4, 1, 0.5, ((7,), (8,), (8,), (7,))),
        (32, 4, 2, 0.0, ((4, 4),) * 4),
        (9, 2, 1, 3.0, ((6,), (3,))),
        (6, 4, 2, 1.0, ((0, 1), (1, 1), (1, 1), (1, 0))),
    ],
)
def test_the_ends_are_lighter(layers, pp, vpp, loss_layers, first):
    assert splits(layers, pp, vpp, loss_layers)[0] == first


def test_the_even_split_is_offered_beside_the_balanced_one():
    balanced, even = splits(32, 4, 1, 4.0)
    assert balanced[-1] < even[-1]
    assert even == ((8,),) * 4
