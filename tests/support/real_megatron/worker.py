"""Put command lines through Megatron's own start-up checks: worker.py TREE < requests.

Requests and replies are JSON lines, described in client.py. The checks that Megatron makes only
in a forward pass, and its data files, are not covered.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import io
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import stand_ins
from parser_rows import parser_rows

from configurator.train import megatron_fixes

DEFAULT_TOKENIZERS = {  # args_defaults of the pretrain scripts
    **dict.fromkeys(("gpt", "mamba", "hybrid"), "GPT2BPETokenizer"),
    "bert": "BertWordPieceLowerCase",
    "t5": "BertWordPieceLowerCase",
}
STAGES = (
    *("parse", "validate", "batch", "config", "container", "tokenizer"),
    *("groups", "layers", "schedule", "build"),
)
OPTIONAL = ("tokenizer", "build")
install_fixes = functools.cache(megatron_fixes.install)


class ChecksPassed(Exception):
    """Stops the interleaved schedule where it would start to compute."""


class Launch:
    """One request. Megatron is imported inside the stages, once the tree has been chosen."""

    accepted_grids = set()  # noqa: RUF012 - shared on purpose: group set-up is the slowest check

    def __init__(self, request):
        self.world_size = request["world_size"]
        self.argv = [str(word) for word in request["argv"]]
        self.entry = request.get("entry", "gpt")
        self.default_tokenizer = DEFAULT_TOKENIZERS[self.entry]
        self.env = request.get("env", {})
        self.capability = tuple(request.get("capability", (9, 0)))
        self.wanted = {part: request.get(part, ()) for part in ("args", "config")}
        self.wants_log = request.get("log")
        last = STAGES.index(request.get("until", STAGES[-1]))
        self.stages = [x for x in STAGES[: last + 1] if x not in OPTIONAL or request.get(x)]
        self.reply = {"ok": True, "error": "", "stage": "", "dp": None, "chunk_layers": None}

    def run(self):
        with mock.patch.dict(os.environ), stand_ins.gpu(self.capability):
            os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
            os.environ.update({name: str(value) for name, value in self.env.items()})
            os.environ.update(RANK="0", WORLD_SIZE=str(self.world_size))
            try:
                for stage in self.stages:
                    self.reply["stage"] = stage
                    getattr(self, stage)()
            except (Exception, SystemExit) as error:  # Megatron refuses in many ways
                self.reply.update(ok=False, error=describe(error))
        return self.reply

    def parse(self):
        from megatron.training import arguments

        with mock.patch.object(sys, "argv", [f"pretrain_{self.entry}.py", *self.argv]):
            self.args = arguments.parse_args()

    def validate(self):
        from megatron.training import arguments

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            arguments.validate_args(self.args, {"tokenizer_type": self.default_tokenizer})
        if self.wants_log:
            self.reply["log"] = printed.getvalue()
        self.reply["dp"] = self.args.data_parallel_size
        self.report("args", self.args)

    def report(self, part, source):
        if names := self.wanted[part]:
            self.reply[part] = {x: getattr(source, x) for x in names if hasattr(source, x)}

    def batch(self):
        from megatron.core import num_microbatches_calculator as calculator

        args = self.args
        calculator.destroy_num_microbatches_calculator()
        if hasattr(args, "step_batch_size_schedule"):
            growth = {x: getattr(args, x) for x in ("step_batch_size_schedule", "seq_length")}
        else:
            growth = {"rampup_batch_size": args.rampup_batch_size}
        calculator.init_num_microbatches_calculator(
            rank=0,
            global_batch_size=args.global_batch_size,
            micro_batch_size=args.micro_batch_size,
            data_parallel_size=args.data_parallel_size * getattr(args, "gtp_weight_remat_size", 1),
            decrease_batch_size_if_needed=args.decrease_batch_size_if_needed,
            **growth,
        )
        self.micro_batches = calculator.get_num_microbatches()

    def config(self):
        from megatron.training import arguments

        self.core_config = arguments.core_transformer_config_from_args(self.args)
        self.report("config", self.core_config)
        if self.entry == "t5" and self.args.pipeline_model_parallel_size > 1:
            # Restated from model_provider in pretrain_t5.py, which the wheel does not hold.
            raise ValueError("Pipeline parallelism is not supported for T5.")

    def container(self):
        """Build the run's configuration, as the entry scripts do from 0.18 on.

        Its sections check themselves. From 0.20 on, it also makes checks that validate_args made.
        """
        if stand_ins.release_series() < (0, 18):
            self.optimizer()
            self.data_parallel()
            return
        from megatron.training import argument_utils as helpers

        args = copy.copy(self.args)
        if stand_ins.release_series() < (0, 20):  # there the tokenizer has been built by now
            args.padded_vocab_size = args.padded_vocab_size or 128 * args.tensor_model_parallel_size
        kind = "hybrid" if self.entry == "mamba" else self.entry
        model_config = getattr(helpers, f"{kind}_config_from_args", lambda args: None)
        data = {}
        if kind in ("gpt", "hybrid") and hasattr(helpers, "gpt_data_config_from_args"):
            data["data_cfg"] = helpers.gpt_data_config_from_args(args)
        with stand_ins.fused_adam():
            run = helpers.pretrain_cfg_container_from_args(args, model_config(args), **data)
            for step in ("validate", "finalize"):
                if hasattr(run, step):
                    getattr(run, step)()
        self.run_config = run

    def optimizer(self):
        from megatron.core.optimizer import OptimizerConfig

        names = {field.name for field in dataclasses.fields(OptimizerConfig)}
        with stand_ins.fused_adam():
            OptimizerConfig(**{x: value for x, value in vars(self.args).items() if x in names})

    def data_parallel(self):
        """Restated from get_model in training.py, which holds these steps before 0.18."""
        from megatron.core.distributed import DistributedDataParallelConfig as Config

        args = self.args
        if args.use_torch_fsdp2:
            return
        if args.ddp_num_buckets is not None and (
            args.ddp_bucket_size is not None or args.ddp_num_buckets <= 0
        ):
            raise ValueError("--ddp-num-buckets must be above 0, and without --ddp-bucket-size.")
        names = {field.name for field in dataclasses.fields(Config)}
        values = {x: value for x, value in vars(args).items() if x in names}
        values["grad_reduce_in_fp32"] = args.accumulate_allreduce_grads_in_fp32
        if patterns := getattr(args, "ddp_param_name_patterns_for_fp32_local_accumulation", None):
            values["param_name_patterns_for_fp32_local_accumulation"] = tuple(patterns)
        Config(**values)

    def tokenizer(self):
        from megatron.training import global_vars

        install_fixes()  # as launch.sh does
        with mock.patch.object(global_vars, "_GLOBAL_TOKENIZER", None):
            if stand_ins.release_series() < (0, 21):
                tokenizer, sizes = global_vars._build_tokenizer(self.args), self.args
            else:
                tokenizer = global_vars._build_tokenizer(self.run_config, self.args)
                global_vars._bind_dataset_tokenizer(self.run_config)
                sizes = self.run_config.tokenizer
        if stand_ins.release_series() == (0, 16) and not self.args.legacy_tokenizer:
            from megatron.core.tokenizers.text.utils.build_tokenizer import build_tokenizer

            tokenizer = build_tokenizer(self.args)  # its scripts build another for their datasets
        self.args.padded_vocab_size = sizes.padded_vocab_size
        self.reply.update(vocab=tokenizer.vocab_size, padded_vocab=sizes.padded_vocab_size)
        for name in (
            "bos",
            "eos",
            "eod",
            "pad",
            "mask",
            "cls",
            "sep",
            "additional_special_tokens_ids",
        ):
            with contextlib.suppress(Exception):  # each kind lacks some, and says so in its own way
                self.reply.setdefault("token_ids", {})[name] = getattr(tokenizer, name)

    def groups(self):
        grid = repr((self.world_size, stand_ins.grid_options(self.args)))
        if grid not in self.accepted_grids:
            with stand_ins.process_groups(self.args):
                self.accepted_grids.add(grid)

    def layers(self):
        from megatron.core.transformer.transformer_block import get_num_layers_to_build

        config, table = self.core_config, []
        if pattern := getattr(self.args, "hybrid_layer_pattern", None):
            self.hybrid_layers(pattern)
            return
        for stage in range(config.pipeline_model_parallel_size):
            with stand_ins.pipeline_rank(config, stage):  # layout strings read global state
                chunks = stand_ins.virtual_stages(config)
                table.append([get_num_layers_to_build(config, chunk, stage) for chunk in chunks])
        self.reply["chunk_layers"] = table

    def hybrid_layers(self, pattern):
        """From 0.17 on, a hybrid's pattern splits it."""
        if stand_ins.release_series() < (0, 18):
            from megatron.core.ssm import mamba_hybrid_layer_allocation as allocation
        else:
            from megatron.core.models.hybrid import hybrid_layer_allocation as allocation

        config, table = self.core_config, []
        size = config.pipeline_model_parallel_size
        select = functools.partial(
            allocation.select_pipeline_segment,
            allocation.parse_hybrid_pattern(pattern).main_pattern,
            pp_group=stand_ins.Group(size),
            first_stage_layers=config.num_layers_in_first_pipeline_stage,
            last_stage_layers=config.num_layers_in_last_pipeline_stage,
            **({"config": config} if stand_ins.release_series() >= (0, 20) else {}),
        )
        for stage in range(size):
            with (
                mock.patch("torch.distributed.get_rank", return_value=stage),
                mock.patch("torch.distributed.get_world_size", return_value=size),
                mock.patch.object(allocation, "log_on_each_pipeline_stage"),
            ):
                chunks = stand_ins.virtual_stages(config)
                table.append([len(select(vp_stage=chunk)[0]) for chunk in chunks])
        self.reply["chunk_layers"] = table

    def schedule(self):
        import torch
        from megatron.core.pipeline_parallel import schedules

        config = self.core_config
        vpp = config.virtual_pipeline_model_parallel_size
        if vpp is None:
            return
        groups = mock.Mock(
            tp=stand_ins.Group(config.tensor_model_parallel_size),
            cp=stand_ins.Group(config.context_parallel_size),
            pp=stand_ins.Group(config.pipeline_model_parallel_size),
        )
        link = mock.Mock(config=config, pp_group=groups.pp)
        link.virtual_pipeline_model_parallel_size = vpp
        link.recv_forward.side_effect = ChecksPassed
        chunk = torch.nn.Module()
        chunk.config, chunk.model_type = config, None
        # The schedule's token counter is a torch.zeros on "cuda".
        with mock.patch.object(torch, "zeros"), contextlib.suppress(ChecksPassed):
            schedules.forward_backward_pipelining_with_interleaving(
                forward_step_func=None,
                data_iterator=[None] * vpp,
                model=[chunk] * vpp,
                num_microbatches=self.micro_batches,
                seq_length=self.args.seq_length,
                micro_batch_size=self.args.micro_batch_size,
                p2p_communicator=link,
                pg_collection=groups,
            )

    def build(self):
        import meta_models

        install_fixes()  # as launch.sh does
        stages = meta_models.built_stages(self.entry, self.args, self.core_config)
        self.reply["stage_parameters"] = meta_models.stage_parameters(stages)
        if self.entry not in ("bert", "t5"):
            self.reply["built_layers"] = meta_models.described_layers(stages)


def describe(error):
    """Many of Megatron's asserts have no message, so name the place and fall back on the code."""
    if isinstance(error, SystemExit):
        return "SystemExit: Megatron exited, as it does when given a retired flag"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split()) or frame.line
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def plain(value):
    """Return what stands in JSON for an enum, a function or a dtype."""
    return value.name if isinstance(value, enum.Enum) else getattr(value, "__name__", str(value))


def main():
    # Read everything first: Megatron refuses retired flags with exit(), which closes stdin.
    requests = [json.loads(line) for line in sys.stdin if line.strip()]
    replies, sys.stdout = sys.stdout, sys.stderr
    parser = stand_ins.load_megatron(Path(sys.argv[1]).resolve())
    for request in requests:
        reply = list(parser_rows(parser)) if request.get("parser") else Launch(request).run()
        print(json.dumps(reply, default=plain), file=replies, flush=True)


if __name__ == "__main__":
    main()
