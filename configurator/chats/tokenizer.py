"""A Hugging Face tokenizer, loaded and checked against the model."""

import os
from typing import Any

from .records import ChatError


def load_tokenizer(name: str, vocab: int) -> Any:
    from transformers import AutoTokenizer  # takes seconds, and token files need none

    advice = "Name a Hugging Face repository that can be reached, or a folder with tokenizer.json."
    try:
        # Unlike Path's, this leaves a name on the hub as it is.
        source = os.path.expanduser(name)  # noqa: PTH111
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # its Rust and HTTP libraries share no narrower class
        cause = " ".join(str(error).split())[:200]
        raise ChatError(f"training.tokenizer={name} cannot be loaded: {cause} {advice}") from None
    # From a folder with only a config.json, transformers builds a tokenizer that knows no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise ChatError(f"training.tokenizer={name} has no vocabulary. {advice}")
    if (size := max(tokenizer.get_vocab().values()) + 1) > vocab:
        raise ChatError(
            f"training.tokenizer={name} has {size:,} tokens, more than model.vocab={vocab}. "
            f"Plan with model.vocab={size}, or use the model's tokenizer."
        )
    return tokenizer
