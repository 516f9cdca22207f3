"""Conversations, and a real tokenizer under templates of each kind that models have."""

import copy
import functools
import itertools
import json
import random

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 49152
END = "<|im_end|>"
WORDS = ("the", "a", "cat", "sat", "on", "far", "away", "home", "café", "模型", "42", ",", "?")

_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "[call {{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    # It keeps reasoning only after the last question, and there writes an empty one if none is.
    "thinking": (
        "{% set ns = namespace(last=0) %}{% for m in messages %}"
        "{% if m.role == 'user' and not m.content.startswith('<result>') %}"
        "{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% set parts = m.content.split('</think>') %}"
        "{% if loop.index0 > ns.last %}"
        "{{ parts[0] if parts | length > 1 else '<think>' }}</think>{% endif %}"
        "{{ parts[-1] }}" + _CALLS + "{% endif %}<|im_end|>\n{% endfor %}" + _PROMPT + "{% if "
        "add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    ),
    "trimming": (
        "{% for m in messages %}{% if m.role == 'system' %}"
        "{{ raise_exception('No system role') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}" + _PROMPT
    ),
    # No prompt for an answer, and the system's text moves into the last question.
    "brackets": (
        "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
        "{% for m in messages %}{% if m.role == 'user' %}[Q] "
        "{% if m is sameas asked[-1] and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ m.content }} [A]"
        "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    ),
    "plain": (
        "{% for m in messages %}{{ m.role | title }}: {{ m.content }}{{ '\n\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant: {% endif %}"
    ),
    "two ends": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "<|endoftext|><|im_end|>\n{% endfor %}" + _PROMPT
    ),
    # A turn ends where the next begins, and the arguments of calls must be text.
    "open": (
        "{% for m in messages %}"
        "{{ {'user': '<repo_name>', 'assistant': '<filename>', 'tool': '<gh_stars>'}[m.role] }}"
        "{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<filename>{% endif %}"
    ),
    # The same text as the model's own, with the answers marked for transformers.
    "marked": (
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|im_start|>system\n"
        "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
        "{% endif %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>"
        "{% endif %}{{ '\n' }}{% endfor %}" + _PROMPT
    ),
}


@functools.cache
def _loaded():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def tokenizer_with(template="own"):
    tokenizer = copy.copy(_loaded())
    if template != "own":
        tokenizer.chat_template = TEMPLATES.get(template, template)
    return tokenizer


def chat(*contents, **more):
    """A conversation of questions and answers in turn. A dict is a message as it stands."""
    roles = ("user", "assistant")
    messages = [
        x if isinstance(x, dict) else {"role": roles[n % 2], "content": x}
        for n, x in enumerate(contents)
    ]
    return {"messages": messages, **more}


def random_chats(count, seed=0, words=WORDS):
    """Conversations of up to three answers. Each begins with its own number."""
    rng, chats = random.Random(seed), []
    for number in range(count):
        texts = [
            " ".join(rng.choices(words, k=rng.randint(0, 6))) + "." + rng.choice(words)
            for _ in range(2 * rng.randint(1, 3))
        ]
        chats.append(chat(f"{seed}-{number} {texts[0]}", *texts[1:]))
    return chats


def write_lines(path, records):
    lines = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in records)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def expected_tokens(record):
    """The tokens under the model's own template, and the answers' mask, by transformers alone."""
    own = tokenizer_with().apply_chat_template(record["messages"], return_dict=False)
    marked = tokenizer_with("marked").apply_chat_template(
        record["messages"], return_dict=True, return_assistant_tokens_mask=True
    )
    assert marked["input_ids"] == own
    return own, marked["assistant_masks"]


def counted_labels(record):
    """The tokens up to the last one with a loss, each with its label; None where that is masked."""
    tokens, mask = expected_tokens(record)
    return _pairs(tokens, tokens[1:], mask[1:])


def counted_labels_in(tokens, labels, loss_mask, bounds):
    """The same for each sequence of a pack, but for padding."""
    parts = (slice(start, stop) for start, stop in itertools.pairwise(bounds))
    return [_pairs(tokens[x], labels[x], loss_mask[x]) for x in parts if any(loss_mask[x])]


def _pairs(tokens, labels, mask):
    end = max(place for place, counts in enumerate(mask) if counts) + 1
    return tuple((int(tokens[n]), int(labels[n]) if mask[n] else None) for n in range(end))
