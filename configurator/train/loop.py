"""The training loop."""

import contextlib
import functools
import logging
import math
import statistics
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.utils import set_ideal_affinity_for_current_gpu

from configurator.cost.calibration import shipped_calibration
from configurator.errors import ConfiguratorError
from configurator.files.checkpoint_folders import Checkpoint
from configurator.planning.ranking import candidate_of
from configurator.recipes.schema import Recipe
from configurator.train import (
    checkpoints,
    optimization,
    schedule,
    weights,
    without_transformer_engine,
)
from configurator.train.data import build_corpus
from configurator.train.disks import host_group
from configurator.train.loading import microbatches
from configurator.train.metrics import recording
from configurator.train.model_origin import kept_files
from configurator.train.models import build_chunks
from configurator.train.objectives import Batch, Objective, take_mtp_losses
from configurator.train.packs import packed_batch
from configurator.train.session import Session
from configurator.train.transformer_config import transformer_config

log = logging.getLogger("configurator")


class Trainer:
    """One rank's trainer. Every rank makes and runs one, inside a process group."""

    def __init__(self, session: Session) -> None:
        self.session, self.recipe, self.progress = session, session.recipe, session.start
        recipe, layout = self.recipe, self.recipe.layout
        self.on_gpu = not recipe.cluster.gpu.is_cpu
        self.device = torch.device(torch.cuda.current_device())
        with_engine = not without_transformer_engine.is_needed()
        if self.on_gpu and not with_engine:
            log.warning(
                "Transformer Engine is not installed, so local layers and torch's attention are "
                "used, and no activations are offloaded. The estimates of memory and time assume "
                "otherwise."
            )
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp if layout.vpp > 1 else None,
            context_parallel_size=layout.cp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp if recipe.model.experts else None,
            get_embedding_ranks=functools.partial(_embedding_ranks, recipe),
            create_gloo_process_groups=False,  # only for checkpoint formats that we do not use
        )
        self._seed_dropout()
        self.corpus = build_corpus(recipe, session.data_cache)
        self.kept_files = (
            {} if torch.distributed.get_rank() else kept_files(recipe, session.weights)
        )
        host_group()  # now, since a save at a stop has little time
        config = transformer_config(recipe, with_engine=with_engine)
        if config.tp_comm_overlap:
            _start_tp_overlap(recipe.training.seq * layout.mbs // layout.cp, config)
        if config.fine_grained_activation_offloading:
            _stay_near_gpu()
        self.chunks = [
            x.to(self.device) for x in build_chunks(recipe, config, with_engine=with_engine)
        ]
        self._set_weights()
        self.replicas = optimization.replicated(recipe, config, self.chunks)
        self.optimizer = optimization.optimizer_for(recipe, config, self.replicas)
        if session.load_optimizer and isinstance(session.weights, Checkpoint):
            checkpoints.load_optimizer(session.weights, self.chunks, self.optimizer, session.out)
        self.scheduler = schedule.scheduler_for(
            recipe, self.optimizer, self.progress.schedule_steps
        )
        self.objective = Objective(recipe, self.device)

    def _set_weights(self) -> None:
        origin, model = self.session.weights, self.recipe.model
        for parameter in (x for chunk in self.chunks for x in chunk.parameters()):
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        fresh = weights.random_source(model, self.recipe.training.seed, self.device)
        if isinstance(origin, Checkpoint):
            checkpoints.load_weights(origin, self.chunks)
        elif isinstance(origin, Path):
            from configurator.train.huggingface_weights import open_weights

            weights.fill(self.chunks, open_weights(origin, model, fresh))
        else:
            weights.fill(self.chunks, fresh)

    def _seed_dropout(self) -> None:
        """Seed dropout from the step, so that a resume needs no random state. tp ranks share it."""
        place = (
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_data_parallel_rank(with_context_parallel=True),
        )
        seed = weights.derived_seed(self.recipe.training.seed, self.progress.step, place)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def _batches(
        self, dataset: Any, batches: Iterable[range]
    ) -> contextlib.closing[Generator[list[Batch], None, None]]:
        """Open this replica's share of these global batches."""
        return contextlib.closing(microbatches(dataset, self.recipe, batches, self.device))

    def _run_batch(self, own: Sequence[Any], *, learn: bool) -> tuple[float, int]:
        """Run one global batch through the pipeline, and return its mean loss on every rank.

        With it comes the batch's weight among others: its answer tokens, or 1 if it is plain text.
        """
        seq, mbs, weight = self.recipe.training.seq, self.recipe.layout.mbs, 1
        if self.recipe.training.is_on_chats:
            (own, seq, weight), mbs = packed_batch(own, self.recipe.layout), 1
        results = get_forward_backward_func()(
            forward_step_func=self.objective,
            data_iterator=[iter(own) for _ in self.replicas],
            model=self.replicas,
            num_microbatches=len(own),
            seq_length=seq,
            micro_batch_size=mbs,
            forward_only=not learn,
        )
        total, count = self._summed(sum(float(x["loss"]) for x in results), len(results))
        return total / count, weight

    def _summed(self, *numbers: float) -> list[float]:
        """Return each number summed over all ranks."""
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        torch.distributed.all_reduce(tensor)
        return tensor.tolist()

    def _step(self, batches: Iterator[list[Batch]]) -> dict[str, float]:
        started, done = time.perf_counter(), self.progress
        self._seed_dropout()
        for replica in self.replicas:
            replica.zero_grad_buffer()
        self.optimizer.zero_grad()
        lr, scale = self.scheduler.get_lr({}), float(self.optimizer.get_loss_scale())
        own = next(batches)
        gbs = len(own) * self.recipe.layout.mbs * self.recipe.layout.dp
        loss, _ = self._run_batch(own, learn=True)
        updated, grad_norm, _ = self.optimizer.step()  # fp16 skips a step that overflowed
        grad_norm = float(grad_norm or 0) if updated else math.nan
        if updated and not math.isfinite(loss + grad_norm):
            raise ConfiguratorError(
                f"Step {done.step + 1} gave the loss {loss:g} and the gradient norm {grad_norm:g}, "
                "so training was ended without saving it. Try a lower lr or a longer warm-up."
            )
        self.scheduler.step(int(updated))
        self.progress = replace(
            done,
            step=done.step + 1,
            samples=done.samples + gbs,
            optimizer_steps=done.optimizer_steps + updated,
            schedule_steps=done.schedule_steps + updated,
        )
        torch.cuda.synchronize()
        record = {"step": self.progress.step, "loss": loss, "lr": lr, "grad_norm": grad_norm}
        if self.recipe.training.batch_grows:
            record["gbs"] = gbs
        if self.recipe.model.mtp_layers:
            sums = take_mtp_losses()
            total, count = self._summed(sum(sums), len(sums) * len(own))
            record["mtp_loss"] = total / count
        record["step_seconds"] = time.perf_counter() - started
        return record | ({"loss_scale": scale} if self.recipe.training.precision == "fp16" else {})

    @contextlib.contextmanager
    def _whole_weights(self) -> Iterator[None]:
        """Gather the updated weights, which an overlap would leave to the next forward pass."""
        sharded = [x for x in self.replicas if x.ddp_config.overlap_param_gather]
        for replica in sharded:
            replica.disable_forward_pre_hook()
        yield
        for replica in sharded:
            replica.enable_forward_pre_hook()

    def _validate(self) -> float:
        """Return the validation loss, always on the same samples."""
        samples = schedule.validation_batches(self.recipe.training)
        with (
            self._batches(self.corpus.validation, samples) as batches,
            self._whole_weights(),
            torch.no_grad(),
        ):
            for replica in self.replicas:
                replica.eval()
            losses, counts = zip(*(self._run_batch(x, learn=False) for x in batches), strict=True)
            for replica in self.replicas:
                replica.train()
        return statistics.fmean(losses, counts)

    def _save(self, save: Callable[..., Path | None]) -> Path | None:
        with self._whole_weights():
            parent = self.session.checkpoints
            return save(
                parent, self.recipe, self.progress, self.chunks, self.optimizer, self.kept_files
            )

    def train(self, stop: threading.Event) -> None:
        """Train until the last step, or until `stop` is set on any rank, and then save."""
        training, last_step = self.recipe.training, self.session.last_step
        for note in self.session.notes:
            log.info(note)
        if last_step == 0:
            with recording(self.session):
                log.info(f"Saved the initial weights in {self._save(checkpoints.save)}")
            return
        log.info(f"Step {self.progress.step + 1} uses lr {self.scheduler.get_lr({}):.6g}.")
        step_seconds: dict[float, list[float]] = {}  # by gbs
        stopping = False
        done, steps_left = self.progress, max(self.session.steps_left, 1)
        samples = schedule.training_batches(training, done.step, done.samples, steps_left)
        with (
            self._batches(self.corpus.train, samples) as batches,
            recording(self.session) as record,
            checkpoints.BackgroundSaves() as background,
        ):
            # A CPU has no cores to spare for writing, and its plan no memory for a copy.
            save_and_go_on = background.start if self.on_gpu else checkpoints.save
            while not stopping:
                values, step = self._step(batches), self.progress.step
                was_asked = self._summed(stop.is_set())[0] > 0
                validates = step % training.validation.every_steps == 0 and not was_asked
                if validates and self.corpus.validation is not None:
                    background.finish()  # its loader forks, which is not safe beside a writer
                    values["validation_loss"] = self._validate()
                record(values)
                gbs = values.get("gbs", training.gbs)
                step_seconds.setdefault(gbs, []).append(values["step_seconds"])
                stopping = was_asked or step >= last_step
                background.finish(wait=stopping)
                is_due = not stopping and step % training.checkpoints.every_steps == 0
                if is_due and training.checkpoints.save:
                    self._save(save_and_go_on)
            saved = self._save(checkpoints.save) if training.checkpoints.save else "nothing."
        log.info(f"Stopped after step {step}, with the loss {values['loss']:.4f}. Saved {saved}")
        if self.on_gpu:
            self._compare_with_prediction(statistics.median(step_seconds[gbs]), gbs)

    def _compare_with_prediction(self, step_seconds: float, gbs: float) -> None:
        free, total = torch.cuda.mem_get_info()
        outside_allocator = total - free - torch.cuda.memory_reserved()
        peak = torch.tensor(
            torch.cuda.max_memory_reserved() + outside_allocator, device=self.device
        )
        torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
        predicted = candidate_of(self.recipe, shipped_calibration())
        phase = min(predicted.phases, key=lambda x: abs(x.gbs - gbs))
        log.info(
            f"Peak memory: {float(peak) / 2**30:.1f} GiB measured, {predicted.peak_memory_gib:.1f} "
            f"predicted. Step time: {step_seconds:.3g} s measured (median), "
            f"{phase.step_seconds:.3g} predicted."
        )


def _embedding_ranks(recipe: Recipe, pipeline: list[int]) -> list[int]:
    """Return the ranks of a pipeline that hold the embedding, and so must sum its gradient."""
    model, ranks = recipe.model, {pipeline[0]}
    if model.tied:
        ranks.add(pipeline[-1])
    if model.mtp_layers:
        ranks.add(pipeline[-2 if recipe.layout.mtp_before_loss else -1])
    return sorted(ranks)


def _stay_near_gpu() -> None:
    """Run on the GPU's own CPU socket, as Megatron-LM does, so that offloaded tensors lie there."""
    try:
        set_ideal_affinity_for_current_gpu()
    except Exception as error:  # it needs cuda-python and NVML, and only speed depends on it
        log.warning(
            f"The ranks are not bound to their GPUs' CPUs, so offloading may be slow: {error}"
        )


def _start_tp_overlap(tokens: int, config: Any) -> None:
    from transformer_engine.pytorch.module.base import initialize_ub

    initialize_ub(
        shape=[tokens, config.hidden_size],
        tp_size=config.tensor_model_parallel_size,
        bootstrap_backend="nccl",
    )
