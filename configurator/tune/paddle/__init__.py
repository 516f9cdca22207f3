"""The JSON file of PaddlePaddle's auto tuner, as version 3.3.1 reads it. See docs/tuning.md."""

from configurator.tune.paddle.tuner_file import PaddleJob, read_paddle_job

__all__ = ["PaddleJob", "read_paddle_job"]
