"""What latent attention, sinks, routers and prediction layers would do without our fixes."""

import contextlib
import json
import subprocess
from types import SimpleNamespace

import pytest

from configurator.megatron.releases import NEWEST, OLDEST
from configurator.train import megatron_fixes
from tests.support.many_runs import Runs
from tests.support.megatron_wheels import python_path
from tests.support.processes import ENV
from tests.support.tiny_architectures import ARCHITECTURES, BIAS_RATE, selection_biases, tiny_job
from tests.support.warm_python import warm_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("architecture-fixes")]

# test_layouts.py shows that with the fixes such layouts agree.
SPOILT = {"rope-key": {"tp": 2, "etp": 2}, "prediction-loss": {"cp": 2}}


@pytest.fixture(scope="module")
def unfixed(tmp_path_factory):
    runs = Runs(tmp_path_factory.mktemp("unfixed"), "without_architecture_fixes", release=OLDEST)
    for name, layout in {"plain": {"mbs": 2}, **SPOILT}.items():
        runs.add(name, tiny_job("deepseek", 2, **layout), "steps=1")
    runs.add("bf16", tiny_job("deepseek", 2, precision="bf16", mbs=2), "steps=1")
    runs.add("tied", tiny_job("tied_predictions", 2, pp=2), "steps=1")
    with (
        (runs.folder / "error.txt").open("w") as error,
        contextlib.redirect_stderr(error),
        pytest.raises(AssertionError),  # the last fails
    ):
        runs.start()
    return runs


@pytest.mark.parametrize("name", SPOILT)
def test_the_loss_is_right_and_the_gradient_norm_wrong(unfixed, name):
    (found,), (expected,) = unfixed.metrics(name), unfixed.metrics("plain")
    print(f"{found['grad_norm']:.6f} for {expected['grad_norm']:.6f}")
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    assert found["grad_norm"] != pytest.approx(expected["grad_norm"], abs=1e-5)


def test_in_16_bits_the_selection_bias_is_rounded(unfixed):
    exact, rounded = (
        max(map(max, selection_biases(unfixed.folder / x).values())) for x in ("plain", "bf16")
    )
    assert exact == pytest.approx(BIAS_RATE) and rounded != pytest.approx(BIAS_RATE)


def test_tied_prediction_layers_in_a_pipeline_cannot_be_saved(unfixed):
    assert "assert output_layer_weight_key not in" in (unfixed.folder / "error.txt").read_text()


def test_transformer_engines_weights_are_marked_as_tp_holds_them():
    import torch

    class Attention:
        def __init__(self, config):
            self.config, self.softmax_offset = config, torch.nn.Parameter(torch.ones(4))

    class Linear:
        def __init__(self, parallel_mode):
            self.weight = SimpleNamespace(tensor_model_parallel=True)

        def parameters(self):
            return [self.weight]

    extension = SimpleNamespace(TEDotProductAttention=Attention, TELinear=Linear)
    megatron_fixes._FIXES["megatron.core.extensions.transformer_engine"](extension)
    sinks = Attention(SimpleNamespace(softmax_type="learnable")).softmax_offset
    assert sinks.tensor_model_parallel and not sinks.any()
    assert not Linear(parallel_mode="duplicated").weight.tensor_model_parallel
    assert Linear(parallel_mode="column").weight.tensor_model_parallel


BUILD_BOTH_WAYS = """
import json, os
from configurator.train import rank, supervisor
from tests.support.tiny_architectures import ARCHITECTURES, tiny_job

port = str(supervisor.free_port())
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
with rank.process_group(tiny_job("deepseek", 1)):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.mla_qk_norm_config import QKNormConfigResolver as Resolver
    from configurator.train.models import build_chunks
    from configurator.train.transformer_config import transformer_config
    from tests.support.real_megatron import engine_layers

    def built(name, with_engine):
        recipe = tiny_job(name, 1)
        config = transformer_config(recipe, with_engine=False)
        config.transformer_impl = "transformer_engine" if with_engine else "local"
        (chunk,) = build_chunks(recipe, config, with_engine=with_engine)
        leaves = [x for x in chunk.modules() if list(x.parameters(recurse=False))]
        return sum(x.numel() for x in chunk.parameters()), [type(x).__name__ for x in leaves]

    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    found = {"local": {name: built(name, False) for name in ARCHITECTURES}}
    with engine_layers.installed():
        found["engine"] = {name: built(name, True) for name in ARCHITECTURES}
        Resolver._mla_fused_linear_or_default = Resolver._mla_fused_linear_or_default.__wrapped__
        found["unfixed"] = built("direct_queries", True)
    print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def built(request):
    """Each model's parameters and the classes that hold them, on the newest release."""
    path = f"{python_path(NEWEST)}:{request.config.rootpath}"
    done = subprocess.run(
        [warm_python(), "-c", BUILD_BOTH_WAYS],
        env=ENV | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_with_transformer_engine_the_same_model_is_built_from_its_layers(built, name):
    parameters, classes = built["engine"][name]
    assert parameters == built["local"][name][0]
    others = [x for x in classes if not x.startswith("TE") and x != "TopKRouter"]
    assert others[0] == "VocabParallelEmbedding" and others[1:] in ([], ["ColumnParallelLinear"])


def test_direct_queries_would_get_a_norm_of_their_own(built):
    model = tiny_job("direct_queries", 1).model
    assert built["unfixed"][0] - built["engine"]["direct_queries"][0] == model.layers * model.hidden
