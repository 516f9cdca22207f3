"""As worker.py, but each reply also has the batch and the rate of every step that Megatron runs."""

import sys
from pathlib import Path

import stand_ins
import worker

sys.path.append(str(Path(__file__).parents[1]))
from schedules import idle_optimizer, megatron_steps


class Launch(worker.Launch):
    def container(self):
        from megatron.training import global_vars, training

        super().container()
        global_vars._GLOBAL_ARGS = self.args
        global_vars._GLOBAL_RUN_CONFIG = getattr(self, "run_config", None)
        scheduler = training.get_optimizer_param_scheduler(idle_optimizer())
        run = self.args if stand_ins.release_series() < (0, 21) else self.run_config.train
        self.reply["train_iters"] = run.train_iters
        self.reply["steps"] = megatron_steps(scheduler, run.exit_interval or run.train_iters)


if __name__ == "__main__":
    worker.Launch = Launch
    worker.main()
