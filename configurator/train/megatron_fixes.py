"""Fixes for faults of megatron-core that lose a job's work, spoil it, or keep it from starting.

llm-configurator's trainer installs them itself. Jobs of Megatron-LM and Megatron-Bridge carry this
file as a sitecustomize.py, which Python runs at its start. So it needs nothing but the standard
library, and patches each module as that is imported. A fault that Megatron has fixed is left to it
from that release on. Each patch is harmless where the fault is gone all the same, as in a fork.
"""

import atexit
import contextlib
import copy
import functools
import importlib.machinery
import importlib.util
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_SECONDS_TO_END = 3
_FEWEST_VALUES_TO_JUDGE = 1024
_LARGEST_ROUNDING_ERROR = 0.5  # of the norm; fp8 makes it 0.03, and unrelated values 1.4


@contextlib.contextmanager
def children_ignore_stops() -> Iterator[None]:
    """Start processes that outlive a stop sent to the whole process group, so that a rank can save.

    They inherit the blocked signals, which unlike a handler covers their start-up too.
    """
    resource_tracker.ensure_running()  # starting it unblocks the signals
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with(parent: int) -> None:
    """End this process once its parent is gone. No stop would, and it holds the parent's files."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _end_workers() -> None:
    """Kill the loaders' workers at exit. They ignore SIGTERM, and Python would wait for ever."""
    workers = [child for child in multiprocessing.active_children() if child.daemon]
    if workers:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or torch reports each of them
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _SECONDS_TO_END
    for worker in workers:
        worker.join(max(deadline - time.monotonic(), 0))
        worker.kill()


def _ignore_late_stops() -> None:
    """Keep a stop from killing a rank that has saved, as it would once Python drops its handlers.

    The job would count as failed, and torchrun on the other nodes would wait 5 minutes for it.
    """
    if callable(signal.getsignal(signal.SIGTERM)):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a function, if this release has it, by one that gets the original first."""

    def replace(wrapper: Callable[..., Any]) -> None:
        if owner and (original := getattr(owner, name, None)):

            @functools.wraps(original)
            def call(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            setattr(owner, name, call)

    return replace


def _may_lack_fix_of(minor: int) -> bool:
    """Tell whether this megatron-core may be from before release 0.`minor`, which fixed a fault.

    While a release is being developed, a checkout already calls itself 0.`minor`.0.
    """
    info = importlib.import_module("megatron.core.package_info")
    version: tuple[int, int, int] = info.MAJOR, info.MINOR, info.PATCH
    return version <= (0, minor, 0)


def _start_shielded(owner: Any, name: str) -> None:
    @_wrap(owner, name)
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        with children_ignore_stops():
            return original(*args, **kwargs)


def _keep_save_manager(filesystem_async: Any) -> None:
    """Shield from stops the process that every save needs. From 0.20 on the module is gone."""
    for name in ("_get_write_results_queue", "get_write_results_queue"):
        _start_shielded(filesystem_async, name)


def _keep_save_worker(async_utils: Any) -> None:
    """Shield from stops the process that writes for --async-save. A rank would wait for ever."""
    # 0.16 starts it with the first save, and later releases along with the job.
    caller = getattr(async_utils, "PersistentAsyncCaller", None)
    _start_shielded(caller, "schedule_async_call")
    _start_shielded(async_utils, "init_persistent_async_worker")


def _keep_bridge_save_worker(state: Any) -> None:
    _start_shielded(getattr(state, "GlobalState", None), "initialize_async_checkpoint_worker")


class _Send:
    """A send that keeps its tensor alive until it has been waited for."""

    def __init__(self, request: Any, tensor: Any) -> None:
        self.request, self.tensor = request, tensor

    def wait(self) -> None:
        if self.tensor is not None:
            self.request.wait()
        self.tensor = None


def _keep_outputs_until_sent(p2p_communication: Any) -> None:
    """Keep interleaving from freeing an output in mid-send (Megatron-LM's pull request 4047)."""
    if not _may_lack_fix_of(18):
        return

    @_wrap(getattr(p2p_communication, "P2PCommunicator", None), "send_forward_recv_forward")
    def _(original: Any, self: Any, output_tensor: Any, *args: Any, **kwargs: Any) -> Any:
        # The schedule frees by replacing the tensor's data, which leaves an alias untouched.
        alias = None if output_tensor is None else output_tensor.detach()
        result = original(self, alias, *args, **kwargs)
        requests = result[1] if isinstance(result, tuple) else None
        if isinstance(requests, dict) and "send_next" in requests:
            requests["send_next"] = _Send(requests["send_next"], alias)
        return result


def _reset_offload_after_validation(schedules: Any) -> None:
    """0.16 rewinds its list of offloaded chunks only after a training step (pull request 3739)."""
    if not _may_lack_fix_of(17):
        return
    pipelines = (f"pipelining_{kind}_interleaving" for kind in ("with", "without"))
    for name in ("no_pipelining", *pipelines):

        @_wrap(schedules, f"forward_backward_{name}")
        def _(original: Any, *, model: Any, forward_only: bool = False, **kwargs: Any) -> Any:
            result = original(model=model, forward_only=forward_only, **kwargs)
            config = schedules.get_model_config(model[0] if isinstance(model, list) else model)
            if forward_only and config.fine_grained_activation_offloading:
                schedules.off_interface.reset()
            return result


def _guard_optimizer_state(distrib_optimizer: Any) -> None:
    optimizer = distrib_optimizer.DistributedOptimizer
    if _may_lack_fix_of(20):
        _save_without_shift(optimizer)
    _refuse_shifted_state(optimizer)  # on every release, since an earlier one may have saved it
    _guard_against_other_experts(optimizer)
    if _may_lack_fix_of(21):
        _keep_offloaded_step(optimizer)


def _keep_offloaded_step(optimizer: Any) -> None:
    """Keep a load from resetting the step count of Adam on the host, and so its bias correction."""

    @_wrap(optimizer, "_set_main_param_and_optimizer_states")
    def _(original: Any, self: Any, weight: Any, state: dict[str, Any]) -> Any:
        if self.config.optimizer_cpu_offload:  # the saved count has come with the parameter groups
            state = {name: value for name, value in state.items() if name != "step"}
        return original(self, weight, state)


def _guard_against_other_experts(optimizer: Any) -> None:
    """`dp_reshardable` state suits one ep and etp, but Megatron compares only its size."""

    def placement(self: Any) -> str:
        config = self.model_chunks[0].config
        return f"ep={config.expert_model_parallel_size} etp={config.expert_tensor_parallel_size}"

    @_wrap(optimizer, "sharded_param_state_dp_reshardable")
    def _save(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        state = original(self, *args, **kwargs)
        # Megatron stores this list and never reads it, so the checkpoint also loads without us.
        if sizes := state.get("per_bucket_numel"):
            sizes.data = [*sizes.data, placement(self)]
        return state

    @_wrap(optimizer, "load_parameter_state_from_dp_reshardable")
    def _load(original: Any, self: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        for saved in (state or {}).get("per_bucket_numel", ()):
            if isinstance(saved, str) and saved != placement(self):
                raise RuntimeError(
                    f"The checkpoint's optimizer state was saved with {saved}, and cannot be "
                    f"loaded with {placement(self)}. Run the old layout for one more step, saved "
                    "as fully reshardable: see docs/checkpoints.md of llm-configurator."
                )
        return original(self, state, *args, **kwargs)


def _save_without_shift(optimizer: Any) -> None:
    """Keep a padded bucket from shifting `fully_reshardable` state (pull request 5077)."""

    @_wrap(optimizer, "sharded_param_state_fully_reshardable")
    def _save(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        # With the padding kept, the offsets that Megatron slices at are the right ones.
        sizes = {x: x.grad_data.numel() for own in self.buffers for x in (own, *own.buckets)}
        unpadded = {part: part.numel_unpadded for part in sizes}
        try:
            for part, size in sizes.items():
                part.numel_unpadded = size
            return original(self, *args, **kwargs)
        finally:
            for part, size in unpadded.items():
                part.numel_unpadded = size


def _refuse_shifted_state(optimizer: Any) -> None:
    @_wrap(optimizer, "load_parameter_state_from_fully_reshardable")
    def _load(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        set_state = self._set_main_param_and_optimizer_states

        def check_and_set(weight: Any, state: dict[str, Any]) -> None:
            own = self._get_model_param_range_map(weight)["param"]
            _require_match(state["param"], weight.detach().float().flatten()[own.start : own.end])
            set_state(weight, state)

        self._set_main_param_and_optimizer_states = check_and_set
        try:
            return original(self, *args, **kwargs)
        finally:
            del self._set_main_param_and_optimizer_states


def _require_match(master: Any, weight: Any) -> None:
    """Refuse master weights that are not those of the weights, which were loaded before them."""
    if master.is_floating_point() and len(master) >= _FEWEST_VALUES_TO_JUDGE:
        error = (master.detach().to(weight) - weight).norm()
        if error > _LARGEST_ROUNDING_ERROR * weight.norm() > 0:
            raise RuntimeError(
                "The checkpoint's master weights do not match its weights: its optimizer state "
                "was saved shifted. To repair it, install llm-configurator with its train extra "
                "and run: python -m configurator.train.repair CHECKPOINT_FOLDER"
            )


def _allow_expert_biases(experts: Any) -> None:
    for kind in ("SequentialMLP", "TEGroupedMLP"):

        @_wrap(getattr(experts, kind, None), "__init__")
        def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            config = self.config
            if not config.add_bias_linear:
                return
            # A lone expert adds its bias in place, which autograd forbids on a reduction's output.
            for expert in getattr(self, "local_experts", ()):
                expert.linear_fc2.register_forward_hook(lambda _, __, x: (x[0].clone(), *x[1:]))
            # Megatron takes the biases for copies on all tp ranks, though those hold other
            # experts: it would sum their gradients, and count only the first rank's in the norm.
            if config.expert_tensor_parallel_size == 1 < config.tensor_model_parallel_size:
                for name, parameter in self.named_parameters():
                    if "bias" in name:
                        parameter.sequence_parallel, parameter.tensor_model_parallel = False, True


def _keep_selection_bias_exact(router: Any) -> None:
    """Keep the cast to 16 bits from rounding the bias, and before 0.20 the counts that move it."""

    @_wrap(router.TopKRouter, "_apply")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        names = ("expert_bias", "local_tokens_per_expert")
        before = {name: getattr(self, name, None) for name in names}
        result = original(self, *args, **kwargs)
        for name, exact in before.items():
            if exact is not None and exact.dtype != getattr(self, name).dtype:
                setattr(self, name, exact.to(getattr(self, name).device))
        return result


def _count_each_weight_once(extension: Any) -> None:
    """Say truly which weights tp splits: the gradient norm takes the others from one rank only."""
    if not getattr(extension, "HAVE_TE", True):
        return

    @_wrap(extension.TEDotProductAttention, "__init__")  # fixed in 0.21
    def _sinks(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.config.softmax_type == "learnable":
            self.softmax_offset.tensor_model_parallel = True
            self.softmax_offset.data.zero_()  # Transformer Engine 2.9 to 2.12 leave them unset

    @_wrap(extension.TELinear, "__init__")  # fixed in 0.17
    def _whole_projections(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if kwargs.get("parallel_mode") == "duplicated":
            for parameter in self.parameters():
                parameter.tensor_model_parallel = False


def _mend_prediction_layers(prediction: Any) -> None:
    if _may_lack_fix_of(19):
        _recompute_without_padding_mask(prediction.MultiTokenPredictionLayer)
    if _may_lack_fix_of(21):
        _weigh_predictions_alike(prediction)


def _recompute_without_padding_mask(layer: Any) -> None:
    """0.18 passes its recomputation a mask that it does not take. Only packed data has one."""

    @_wrap(layer, "_checkpointed_forward")
    def _(original: Any, *args: Any, padding_mask: Any = None, **kwargs: Any) -> Any:
        if padding_mask is not None:
            kwargs["padding_mask"] = padding_mask
        return original(*args, **kwargs)


def _weigh_predictions_alike(prediction: Any) -> None:
    """Divide the prediction layers' loss by the mean count of tokens over cp, not by a rank's own.

    The rank with the end of a sequence has fewer, so that the gradient would depend on cp.
    """

    @_wrap(prediction, "roll_tensor")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        rolled, count = original(*args, **kwargs)
        group = kwargs.get("cp_group")
        is_loss_mask = count is not None and count.is_floating_point()
        if is_loss_mask and group is not None and group.size() > 1:
            prediction.torch.distributed.all_reduce(count, group=group)
            count = count / group.size()
        return rolled, count


def _drop_unused_output_weight(language_module: Any) -> None:
    """A tied last stage with prediction layers uses their embedding, but also gets a weight.

    That never has a gradient, and the first save fails on it.
    """

    @_wrap(language_module.LanguageModule, "setup_embeddings_and_output_layer")
    def _(original: Any, self: Any) -> Any:
        is_tied = self.share_embeddings_and_output_weights
        if is_tied and self.post_process and getattr(self, "mtp_process", False):
            self.output_layer.weight = None
        return original(self)


def _predict_with_last_layer(gpt: Any) -> None:
    """Beside a delta net or an indexer, Megatron-LM builds other prediction layers, or fails to."""

    @_wrap(gpt, "mtp_block_spec")
    def _(original: Any, config: Any, *args: Any, **place: Any) -> Any:
        transformer = config.transformer
        if not (transformer.experimental_attention_variant and transformer.mtp_num_layers):
            return original(config, *args, **place)
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

        layers = specs.get_transformer_layer_with_experimental_attention_variant_spec(transformer)
        return get_gpt_mtp_block_spec(transformer, layers[-1], use_transformer_engine=True, **place)


def _leave_direct_queries_unnormed(norm_config: Any) -> None:
    """From 0.19 on, latent attention without a query latent gets a norm that no such model has."""

    @_wrap(getattr(norm_config, "QKNormConfigResolver", None), "_mla_fused_linear_or_default")
    def _(original: Any, self: Any, module_spec: Any, module_name: str) -> Any:
        if module_name == "linear_q_proj" and module_spec:
            return module_spec
        return original(self, module_spec, module_name)


def _recompute_with_mask_pairs(random: Any) -> None:
    """T5's cross attention takes a pair of masks, and recomputation can keep only tensors."""

    def is_masks(value: Any) -> bool:
        return isinstance(value, tuple) and all(
            random.torch.is_tensor(x) and x.dtype == random.torch.bool for x in value
        )

    @_wrap(random, "checkpoint")
    def _(original: Any, function: Any, distribute: bool, *args: Any) -> Any:
        masks = {place: value for place, value in enumerate(args) if is_masks(value)}

        def with_masks(*given: Any) -> Any:
            return function(*(masks.get(place, value) for place, value in enumerate(given)))

        tensors = (None if place in masks else value for place, value in enumerate(args))
        return original(with_masks if masks else function, distribute, *tensors)


def _do_without_apex(layers: Any) -> None:
    """Only Megatron's own layers, such as the output layer, take their fused gradient from Apex."""
    if getattr(layers, "_grad_accum_fusion_available", True):
        return
    for layer in (layers.ColumnParallelLinear, layers.RowParallelLinear):

        @_wrap(layer, "__init__")
        def _(original: Any, self: Any, *args: Any, config: Any, **kwargs: Any) -> None:
            unfused = copy.copy(config)
            unfused.gradient_accumulation_fusion = False
            original(self, *args, config=unfused, **kwargs)
            self.config = config


def _keep_sentinels(tokenizers: Any) -> None:
    """Keep T5's sentinels under the name that its dataset asks for, which transformers 5 lacks."""
    if not _may_lack_fix_of(18):
        return

    @_wrap(tokenizers.HuggingFaceTokenizer, "add_special_tokens")
    def _(original: Any, self: Any, special_tokens_dict: dict[str, Any]) -> Any:
        if "additional_special_tokens" in special_tokens_dict:
            self.additional_special_tokens = list(special_tokens_dict["additional_special_tokens"])
        return original(self, special_tokens_dict)


def _guard_empty_splits(datasets: Any) -> None:
    """Megatron repeats a split's documents until it has enough tokens: for ever, if it has none."""

    @_wrap(datasets.MegatronDataset, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.indices is None or len(self.indices):
            return
        documents = self.numel_low_level_dataset(self.dataset)
        if self.index_split.name != "test":
            raise ValueError(
                f"{self.dataset_path} has too few documents ({documents}) for both training and "
                "validation to get one. Plan the job with another validation.share, or with 0."
            )
        # The splits are built in order, so validation has the last document and it is held out.
        self.indices = datasets.numpy.array([documents - 1], self.indices.dtype)


_FIXES = {
    "megatron.bridge.training.state": _keep_bridge_save_worker,
    "megatron.core.datasets.megatron_dataset": _guard_empty_splits,
    "megatron.core.dist_checkpointing.strategies.async_utils": _keep_save_worker,
    "megatron.core.dist_checkpointing.strategies.filesystem_async": _keep_save_manager,
    "megatron.core.extensions.transformer_engine": _count_each_weight_once,
    "megatron.core.models.common.language_module.language_module": _drop_unused_output_weight,
    "megatron.core.optimizer.distrib_optimizer": _guard_optimizer_state,
    "megatron.core.pipeline_parallel.p2p_communication": _keep_outputs_until_sent,
    "megatron.core.pipeline_parallel.schedules": _reset_offload_after_validation,
    "megatron.core.tensor_parallel.layers": _do_without_apex,
    "megatron.core.tensor_parallel.random": _recompute_with_mask_pairs,
    "megatron.core.tokenizers.text.libraries.huggingface_tokenizer": _keep_sentinels,
    "megatron.core.transformer.mla_qk_norm_config": _leave_direct_queries_unnormed,
    "megatron.core.transformer.moe.experts": _allow_expert_biases,
    "megatron.core.transformer.moe.router": _keep_selection_bias_exact,
    "megatron.core.transformer.multi_token_prediction": _mend_prediction_layers,
    "megatron.training.async_utils": _keep_save_worker,
    "megatron.training.models.gpt": _predict_with_last_layer,
}


def _fix(module: Any) -> None:
    if not vars(module).get("_is_fixed"):  # both this file and its copy may be installed
        _FIXES[module.__name__](module)
        module._is_fixed = True


class _FixingImporter(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        found = name in _FIXES and importlib.machinery.PathFinder.find_spec(name, path)
        if not found or not found.origin:
            return None
        found.loader = cls(name, found.origin)
        return found

    def exec_module(self, module: Any) -> None:
        super().exec_module(module)
        _fix(module)


def install() -> None:
    """Fix the modules that are imported already, and the others when they are."""
    sys.meta_path.insert(0, _FixingImporter)
    multiprocessing.util.Finalize(None, _end_workers, exitpriority=0)
    atexit.register(_ignore_late_stops)
    for name in _FIXES.keys() & sys.modules.keys():
        _fix(sys.modules[name])


def _run_next_sitecustomize() -> None:
    """Python runs only the first one on its path."""
    here = Path(__file__).resolve().parent
    others = [folder for folder in sys.path if Path(folder).resolve() != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    # The copy of a job that started this one would only lead back here.
    if spec and spec.loader and Path(spec.origin or "").parent.name != here.name:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if __name__ == "sitecustomize":
    install()
    if "--multiprocessing-fork" in sys.orig_argv:  # a rank's helper, such as the manager of saves
        exit_with(os.getppid())
    _run_next_sitecustomize()
