"""The shipped allowances against the published runs that they come from."""

import headroom as derivation
import pytest

from configurator.cost import headroom


@pytest.fixture(scope="module")
def cases():
    return derivation.published_cases()


@pytest.mark.slow
def test_the_allowances_are_those_that_the_script_derives(cases):
    assert derivation.allowances(cases) == (headroom.EXPECTED, headroom.WITH_HEADROOM)


def test_routing_is_not_followed_far_beyond_the_readings(cases):
    exposures, _ = derivation.readings(cases)
    seen = headroom.Exposure(*exposures.T).routing.max() / (95 * 2**30)  # they are of GH200s
    assert seen == pytest.approx(headroom.MAX_ROUTING_SHARE, rel=0.1)


def test_runs_are_judged_as_they_ended(cases):
    failed, ran = (
        derivation.verdicts(cases, status, headroom.EXPECTED, headroom.WITH_HEADROOM)
        for status in ("oom", "ok")
    )
    assert failed["do not fit"] >= 0.8 * failed.total() and failed["safe"] <= 0.1 * failed.total()
    assert ran["do not fit"] <= 0.03 * ran.total() and ran["tight"] <= 0.25 * ran.total()
