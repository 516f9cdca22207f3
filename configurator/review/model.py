"""The model that Megatron builds from its flags."""

import re
from typing import Any

from configurator.errors import shown
from configurator.megatron import pairs
from configurator.megatron.architecture_settings import HYBRID_PATTERN_SINCE
from configurator.megatron.known_flags import releases_with
from configurator.megatron.layer_patterns import HybridString
from configurator.megatron.releases import at_least, null_tokenizer_extra_ids
from configurator.megatron.settings import NORMALIZATIONS
from configurator.recipes.schema import Model
from configurator.review.attention import attention_values, position_values
from configurator.review.experts import expert_values
from configurator.review.flags import TOKENIZER_TYPE, BrokenJob, Flags, Problem
from configurator.review.hybrids import SCRIPT_WORDS, hybrid_values
from configurator.review.settings import read_section
from configurator.shell.launch_line import text_of

_USUAL_VOCABS = {
    "GPT2BPETokenizer": 50257,
    "BertWordPieceLowerCase": 30522,
    "BertWordPieceCase": 28996,
    "Llama2Tokenizer": 32000,
    "Llama3Tokenizer": 128256,
}
_USUAL_WORDS = {
    *("tokenizer", "tok", "model", "vocab", "encoder", "json", "txt", "bpe", "spm", "spiece"),
    *("gpt", "bert", "base", "large", "uncased", "cased", "llama"),
    *("tokenizers", "data", "dataset", "datasets", "workspace", "path"),
}
_VOCABS_BY_NAME = {  # the first that matches
    r"llama[-_]?3": 128256,
    r"llama[-_]?2|mistral[-_]7b[-_]v0\.[12]|mixtral[-_]8x7b": 32000,
    r"llama[-_]?4": 202048,
    r"qwen[-_]?3[._]5(?!\d*b)": 248320,
    r"qwen[-_]?[23]": 151936,
    r"deepseek[-_]?(v3|r1(?![-_]distill))": 129280,
    r"deepseek[-_]?v2": 102400,
    r"kimi[-_]?k2|moonlight": 163840,
    r"glm[-_]?4[._]5": 151552,
    r"gpt[-_]?oss": 201088,
    r"nemotron[-_](h|3[-_](nano|super|ultra))\b": 131072,
    r"gpt[-_]?2": 50257,
    r"gpt[-_]?neox|pythia": 50277,
}


def architecture_of(flags: Flags, script_name: str) -> str:
    if "model.architecture" in flags.keys:
        return str(flags.keys["model.architecture"])
    if re.search(f"gpt|{SCRIPT_WORDS}", script_name):
        return "decoder"
    if "t5" in script_name:
        return "encoder_decoder"
    if "--decoder-seq-length" in flags:
        # Models of images or audio give the length of their text by this flag.
        if script_name and not any(flag.startswith("--encoder-") for flag in flags.given):
            flags.unknown.append(
                f"what {shown(script_name)} trains, since it has --decoder-seq-length: "
                "give model.architecture=encoder_decoder if it is a T5"
            )
        return "encoder_decoder"
    if "bert" in script_name or "--bert-no-binary-head" in flags:
        return "encoder"
    if flags.peek(TOKENIZER_TYPE).startswith("Bert"):
        flags.notes.append("Its tokenizer suggests BERT. If not, give model.architecture=decoder.")
        return "encoder"
    return "decoder"


def either(flags: Flags, plain: str, of_encoder: str, key: str) -> int:
    """Megatron has two flags for the depth, and two for the length."""
    both = plain in flags and of_encoder in flags
    flags.require(not both, f"{plain} and {of_encoder} exclude each other")
    flags.taken |= {plain, of_encoder}
    return flags.required(of_encoder if of_encoder in flags else plain, key)


def tokenizer_type(flags: Flags, architecture: str) -> str:
    if TOKENIZER_TYPE in flags:
        return flags.peek(TOKENIZER_TYPE)
    return "GPT2BPETokenizer" if architecture == "decoder" else "BertWordPieceLowerCase"


def _names_tokenizer(flags: Flags) -> bool:
    return TOKENIZER_TYPE in flags or "--vocab-file" in flags


def _has_usual_files(flags: Flags) -> bool:
    """Return whether the tokenizer's files are not named after another tokenizer."""
    paths = (x for flag in ("--tokenizer-model", "--vocab-file") for x in flags.given.get(flag, ()))
    for path in paths:
        *_, folder, name = f"/{text_of(path).lower()}".split("/")
        # A name such as vocab.json says nothing, and then its folder may.
        parts = [name] if re.search("gpt|bert|llama", name) else [folder, name]
        known = (part for part in parts if "$" not in part)
        if not _USUAL_WORDS.issuperset(re.findall(r"[a-z]{3,}|\d{2,}", " ".join(known))):
            return False
    return True


def _tokenizer_vocab(flags: Flags, architecture: str) -> tuple[int | None, str]:
    """Return the vocabulary, and where it is a guess, what the guess rests on."""
    kind = tokenizer_type(flags, architecture)
    if kind in flags.fork.tokenizers:
        return flags.fork.tokenizers[kind], ""
    # A fork's own flags may choose another tokenizer, or add to its vocabulary.
    is_replaced = any(x not in flags.known and re.search("tokenizer|vocab", x) for x in flags.given)
    if "--vocab-size" in flags and not (kind in _USUAL_VOCABS and _names_tokenizer(flags)):
        size = flags.count("--vocab-size", "model.vocab")
        if kind.startswith("Null"):
            return size + null_tokenizer_extra_ids(flags.release), ""
        flags.taken.remove("--vocab-size")
        return size, "" if kind == "TikTokenizer" else "as --vocab-size says"
    if is_replaced or not (kind in _USUAL_VOCABS or releases_with(TOKENIZER_TYPE, kind)):
        return None, ""
    extra_ids = flags.peek("--vocab-extra-ids")
    extra = int(extra_ids) if extra_ids.isdecimal() and kind.startswith("Bert") else 0
    name = " ".join(map(text_of, flags.given.get("--tokenizer-model", ()))).lower()
    for pattern, size in _VOCABS_BY_NAME.items():
        if re.search(pattern, name):
            return size, "going by the name of --tokenizer-model"
    if kind in _USUAL_VOCABS and _has_usual_files(flags):
        return _USUAL_VOCABS[kind] + extra, f"as is usual for {kind}"
    return None, ""


def _vocabulary(flags: Flags, architecture: str, tp: int) -> dict[str, int]:
    padded = flags.count("--padded-vocab-size", "model.padded_vocab")
    vocab = flags.keys.get("model.vocab")
    if vocab is not None:
        flags.taken.add("--vocab-size")
        padded = padded if padded and padded >= vocab else None
    else:
        vocab, guess = _tokenizer_vocab(flags, architecture)
        if padded:
            vocab = min(vocab or padded, padded)
        elif vocab is None:
            flags.unknown.append(
                "the vocabulary, which only the tokenizer knows: give model.vocab="
            )
        elif guess:
            flags.notes.append(
                f"The vocabulary is taken to be {vocab}, {guess}; model.vocab= sets it."
            )
    multiple, vocab = flags.count("--make-vocab-size-divisible-by") * tp, vocab or 2
    return {"vocab": vocab, "padded_vocab": padded or -(-vocab // multiple) * multiple}


def _layers(flags: Flags, hybrid: HybridString | None) -> int:
    if not (hybrid and at_least(flags.release, HYBRID_PATTERN_SINCE)):
        return either(flags, "--num-layers", "--encoder-num-layers", "model.layers")
    flags.taken.add("--num-layers")  # the pattern wins
    return int(flags.keys.get("model.layers", hybrid.fields["layers"]))


def _activation(flags: Flags, model: dict[str, Any]) -> dict[str, Any]:
    swiglu, geglu, relu2 = map(flags.switch, pairs.ACTIVATION_FLAGS)
    flags.require(
        not (swiglu and (geglu or relu2)), "--swiglu excludes --quick-geglu and --squared-relu"
    )
    values = pairs.activation_of(swiglu, geglu, relu2)
    is_fused = swiglu and flags.is_on("bias_swiglu_fusion")
    if is_fused and model["glu_clamp"] and not at_least(flags.release, "0.20"):
        flags.notes.append(
            "Before Megatron-LM 0.20, the fused SwiGLU ignores --activation-func-clamp-value."
        )
        values["glu_clamp"] = None
    return values if values["gated"] else {**values, "glu_clamp": None, "glu_offset": 0.0}


def _kv_heads(flags: Flags, heads: int) -> int:
    is_grouped = flags.switch("--group-query-attention") or "model.kv_heads" in flags.keys
    if flags.switch("--num-query-groups") and not is_grouped:
        flags.notes.append("Megatron ignores --num-query-groups without --group-query-attention.")
    return (
        int(flags.count("--num-query-groups", "model.kv_heads") or heads) if is_grouped else heads
    )


def model_values(
    flags: Flags, architecture: str, tp: int, hybrid: HybridString | None
) -> dict[str, Any]:
    """Return the fields of a `Model`. Some are stand-ins while `flags.unknown` is not empty."""
    layers = _layers(flags, hybrid)
    hidden = flags.required("--hidden-size", "model.hidden")
    heads = flags.required("--num-attention-heads", "model.heads")
    positions = flags.required("--max-position-embeddings", "model.max_positions")
    experts = flags.count("--num-experts", "model.experts", low=0) or 0
    values = {"architecture": architecture, "experts": experts, **position_values(flags)}
    values = read_section(flags, "model", Model, values) | values
    head_dim, kv_heads = values["head_dim"], _kv_heads(flags, heads)
    swiglu, is_latent = "--swiglu" in flags, bool(values["latent_attention"])
    norms = {name: ours for ours, name in NORMALIZATIONS.items()}
    two_stacks = architecture == "encoder_decoder"
    # What follows from several flags, and the defaults that Megatron works out after parsing.
    values |= {
        "layers": layers,
        "decoder_layers": (flags.count("--decoder-num-layers") or layers) if two_stacks else 0,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": heads if is_latent else kv_heads,
        "head_dim": head_dim or max(hidden // heads, 1),
        "ffn": values["ffn"] or (int(4 * hidden * 2 / 3 / 64) * 64 if swiglu else 4 * hidden),
        "max_positions": positions,
        **_activation(flags, values),
        "norm": norms[flags.value("--normalization")],
        "qkv_bias": values["qkv_bias"] or values["ffn_bias"],
        "attention_out_bias": values["ffn_bias"],
        "output_bias": architecture == "encoder" or (two_stacks and values["tied"]),
        "token_types": 2 * values.get("sentence_head", 0),
        "attention_dropout": flags.value("--attention-dropout", "model.attention_dropout"),
        **_vocabulary(flags, architecture, tp),
        **attention_values(flags, layers, values["position"]),
    }
    if experts:
        values |= expert_values(flags, experts, values["top_k"], None if hybrid else layers)
    elif values["expert_latent"]:
        raise flags.broken("--moe-latent-size needs --num-experts")
    if hybrid:
        values |= hybrid_values(flags, hybrid, values)
    values["mtp_shared"] = values["mtp_shared"] and values["mtp_layers"] > 0
    shapeless = {
        f"--num-query-groups {kv_heads} must divide --num-attention-heads {heads}": heads
        % kv_heads,
        f"--num-attention-heads {heads} must divide --hidden-size {hidden}, unless there is "
        "--kv-channels": not head_dim and hidden % heads,
    }
    if any(shapeless.values()) and not flags.unknown:
        raise BrokenJob(
            [*flags.problems, *(Problem(x) for x, broken in shapeless.items() if broken)]
        )
    return values
