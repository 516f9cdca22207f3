"""One rank of many_runs.py: many_runs_rank.py JOBS.pickle [SETUP...]"""

import pickle
import sys
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

from jobs import recipe_for

from configurator.train import supervisor


def main():
    from configurator.train import rank
    from configurator.train.session import session_of

    jobs = pickle.loads(Path(sys.argv[1]).read_bytes())
    with supervisor.as_rank(), rank.process_group(recipe_for("gpt3_tiny", 1, "cpu")):
        import rank_setups
        import torch
        from megatron.core import parallel_state

        from configurator.train.loop import Trainer

        rank_setups.without_loader_workers()
        for name in sys.argv[2:]:
            getattr(rank_setups, name)()
        # Megatron forgets its groups, and each keeps threads that would soon swamp the cores.
        new_group, groups, asked = torch.distributed.new_group, {}, Counter()

        def reused_group(ranks=None, **options):
            if ranks is None:  # ours, which is made once or destroyed after use
                return new_group(**options)
            asked[tuple(ranks)] += 1
            key = (tuple(ranks), asked[tuple(ranks)])
            if key not in groups:
                groups[key] = new_group(ranks, **options)
            return groups[key]

        torch.distributed.new_group = reused_group
        for recipe, options in jobs:
            asked.clear()
            rank_setups.forget_balance_losses()
            if torch.distributed.get_rank() == 0:
                print(options.out.name, flush=True)
            Trainer(session_of(recipe, options)).train(threading.Event())
            torch.distributed.barrier()
            # From 0.21 on it also destroys them, though the next run is to use them again.
            with mock.patch.object(torch.distributed, "destroy_process_group"):
                parallel_state.destroy_model_parallel()


if __name__ == "__main__":
    main()
