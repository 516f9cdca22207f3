"""One rank of many_runs.py for Muon. Runs whose names start with "theirs" get Megatron's own.

After each run, state-RANK.json has the bytes of the optimizer's masters and moments.
"""

import contextlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import many_runs_rank
from any_megatron import MUON_PACKAGE

from configurator.train import feature_fixes, megatron_fixes, muon_fixes, rank


def megatrons_muon(recipe, chunks):
    """Build it from the settings that Bridge is given."""
    import torch
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from configurator.megatron.settings import megatron_config, section_of

    fields = section_of(megatron_config(recipe), "optimizer")
    fields["params_dtype"] = getattr(torch, fields["params_dtype"])
    return get_megatron_optimizer(OptimizerConfig(**fields), chunks, use_gloo_process_groups=False)


def held_tensors(optimizer):
    """Return the master and the moments of each weight that this rank updates."""
    if hasattr(optimizer, "local_states"):
        return [(x.master, *x.moments.values()) for x in optimizer.local_states()]
    states = (x for part in optimizer.chained_optimizers for x in part.optimizer.state.items())
    return [(master, *(x for x in state.values() if x.dim())) for master, state in states]


def dealt_by_megatron(held, replicas):
    """Return the bytes of the fullest replica, were the tensors shared out as 0.16 does it."""
    from megatron.core.optimizer import layer_wise_optimizer as module

    size_of = {tensors[0]: sum(x.nbytes for x in tensors) for tensors in held}
    dealer = SimpleNamespace(pg_collection=SimpleNamespace(dp_cp=None, expt_dp=None))
    with mock.patch.multiple(module, get_pg_size=lambda _: replicas, get_pg_rank=lambda _: 0):
        optimizer = SimpleNamespace(param_groups=[{"params": list(size_of)}])
        module.LayerWiseDistributedOptimizer.shard_params(dealer, [optimizer])
    return max(sum(map(size_of.get, own)) for own in dealer.dp_cp_params_list)


def patch_trainer():
    import torch

    from configurator.train import loop, optimization

    real_start, real_train = loop.Trainer.__init__, loop.Trainer.train

    def start(self, session):
        with contextlib.ExitStack() as patches:
            if session.out.name.startswith("theirs"):
                theirs = lambda recipe, _: megatrons_muon(recipe, self.replicas)  # noqa: E731
                patches.enter_context(mock.patch.object(optimization, "Muon", theirs))
            real_start(self, session)

    def train(self, stop):
        real_train(self, stop)
        held = held_tensors(self.optimizer)
        found = {"bytes": sum(x.nbytes for tensors in held for x in tensors)}
        if self.session.out.name.startswith("dealt"):
            found["fullest"] = {n: dealt_by_megatron(held, n) for n in (2, 4, 8, 64)}
        file = self.session.out / f"state-{torch.distributed.get_rank()}.json"
        file.write_text(json.dumps(found))

    loop.Trainer.__init__, loop.Trainer.train = start, train


def main():
    if "with_megatrons" in sys.argv:
        sys.argv.remove("with_megatrons")
        sys.path.append(str(MUON_PACKAGE))
        feature_fixes.install(megatron_fixes, muon_fixes)
    real_group = rank.process_group

    @contextlib.contextmanager
    def process_group(recipe):  # megatron can be imported only within it
        with real_group(recipe):
            patch_trainer()
            yield

    rank.process_group = process_group
    many_runs_rank.main()


if __name__ == "__main__":
    main()
