"""Fixes that make Megatron's Muon learn the same under every layout and release.

Jobs of Megatron-LM and Bridge carry this file, so it imports only the standard library.
"""

import importlib
import importlib.util
import sys
from typing import Any

_SPLIT_AXES = {"column": 0, "row": 1}  # of a weight, by its layer's `parallel_mode`
_SOAP = "emerging_optimizers.soap"
_FIRST_PACKAGE = "git+https://github.com/NVIDIA-NeMo/Emerging-Optimizers.git@v0.1.0"
_LATER_PACKAGE = "emerging-optimizers==0.3.0"


def _require_package(info: Any, wrap: Any) -> None:
    """End the job at its first import of Megatron, and not after it has built the model."""
    release = info.MAJOR, info.MINOR
    wants_first = release < (0, 17)  # later versions renamed Muon's arguments; 0.17 takes both
    version = None
    if importlib.util.find_spec("emerging_optimizers"):
        version = importlib.import_module("emerging_optimizers").__version__
    if version is None or (version.startswith("0.1.") != wants_first and release != (0, 17)):
        found = f"version {version} does not suit it" if version else "it is not installed"
        raise SystemExit(
            f"Muon under Megatron {info.MAJOR}.{info.MINOR} needs NVIDIA's emerging-optimizers, "
            f"and {found}. Run: pip install {_FIRST_PACKAGE if wants_first else _LATER_PACKAGE}"
        )


def _keep_soap_importable(muon_package: Any, wrap: Any) -> None:
    """Give SOAP the name that 0.21 imports beside Muon. No release up to 0.4.0 has it."""
    name = "emerging_optimizers.legacy_soap"
    if importlib.util.find_spec(name) is None and importlib.util.find_spec(_SOAP):
        sys.modules[name] = importlib.import_module(_SOAP)


def _leave_to_adam(owner: Any, wrap: Any, part: str = "") -> None:
    def build(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for parameter in self.get_submodule(part).parameters():
            parameter.is_embedding_or_output_parameter = True  # the one mark that all releases read

    wrap(owner, "__init__")(build)


def _mark_embeddings(embeddings: Any, wrap: Any) -> None:
    """Megatron marks only the words, and before 0.18 not the prediction layers' copy of them."""
    _leave_to_adam(embeddings.LanguageModelEmbedding, wrap)


def _mark_relative_positions(positions: Any, wrap: Any) -> None:
    _leave_to_adam(positions.RelativePositionEmbedding, wrap)


def _mark_mamba_projection(mixer: Any, wrap: Any) -> None:
    """Do as Megatron does from 0.20 on."""
    _leave_to_adam(mixer.MambaMixer, wrap, "in_proj")


def _mark_split_axes(extension: Any, wrap: Any) -> None:
    """Say truly along which axis tp splits a weight, since Muon gathers it along that.

    Transformer Engine says 0 for every layer that it does not split itself: for latent attention's
    down projections, which are whole, and for the experts' second matrices, which etp splits by 1.
    """
    if not getattr(extension, "HAVE_TE", True):
        return

    def build(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for weight in self.parameters():
            if weight.dim() == 2:
                weight.partition_dim = _SPLIT_AXES.get(kwargs["parallel_mode"], -1)

    for layer in (extension.TELinear, extension.TEGroupedLinear):
        wrap(layer, "__init__")(build)


FIXES = {
    "emerging_optimizers.orthogonalized_optimizers": _keep_soap_importable,
    "megatron.core.extensions.transformer_engine": _mark_split_axes,
    "megatron.core.models.common.embeddings.language_model_embedding": _mark_embeddings,
    "megatron.core.models.common.embeddings.relative_pos_embedding": _mark_relative_positions,
    "megatron.core.package_info": _require_package,
    "megatron.core.ssm.mamba_mixer": _mark_mamba_projection,
}
