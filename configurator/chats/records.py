"""The conversations of a JSONL file, in the forms that TRL and OpenAI's API use."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]  # a line's object
Message = dict[str, Any]

LONGEST_LINE = 2**23  # characters: some two million tokens
MALFORMED, EMPTY, NO_ANSWER, TOO_LONG = "malformed", "empty", "without an answer", "too long"
REFUSED = "not fit for the chat template"
FORMS = (
    'Write one object a line: {"messages": [{"role": "user", "content": "..."}, '
    '{"role": "assistant", "content": "..."}]}, or {"prompt": "...", "completion": "..."}.'
)

# No JSON holds a zero, so it can stand for bytes that do not decode, which then cost one line.
_AS_ZERO = "configurator-zero"
codecs.register_error(_AS_ZERO, lambda error: ("\0", getattr(error, "end", 0)))


class ChatError(Exception):
    """Why the job cannot start, with the way out."""


class Unusable(Exception):
    """Why one line is left out."""

    def __init__(self, kind: str, reason: str) -> None:
        super().__init__(kind, reason)
        self.kind, self.reason = kind, reason


class Conversation(NamedTuple):
    messages: list[Message]  # each content is a string, or None beside tool calls
    answers: frozenset[int]  # the messages that count in the loss
    tools: list[dict[str, Any]] | None
    template_options: dict[str, Any]


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".json")  # Megatron's are named .json


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank. One above `LONGEST_LINE` is cut just after that."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    with path.open(encoding=encoding, errors=_AS_ZERO) as file:
        for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE and not line.endswith("\n"):
                yield number, line
                while (rest := file.readline(LONGEST_LINE)) and not rest.endswith("\n"):
                    pass
            # Joined files have a byte order mark in the middle, and DOS editors end with Ctrl-Z.
            elif line := line.strip().strip("\ufeff\x1a").strip():
                yield number, line


def record_of(line: str) -> Record:
    if len(line) > LONGEST_LINE:
        raise Unusable(TOO_LONG, f"it has more than {LONGEST_LINE:,} characters")
    if "\0" in line:
        raise Unusable(MALFORMED, "it has bytes that are not text; save the file as UTF-8")
    record = parsed(line, "it")
    if not isinstance(record, dict):
        raise Unusable(MALFORMED, "it is not a JSON object")
    return _without_nulls(record)


def is_chat(record: Record) -> bool:
    return "messages" in record or ("prompt" in record and "completion" in record)


def conversation_of(line: str) -> Conversation:
    """Return the line's conversation, or raise `Unusable`."""
    record = record_of(line)
    if not is_chat(record):
        raise Unusable(MALFORMED, 'it has neither "messages" nor "prompt" and "completion"')
    if "messages" in record:
        prompt, rest = [], _messages(record, "messages")
    else:
        prompt = _messages(record, "prompt", role_of_text="user")
        rest = _messages(record, "completion", role_of_text="assistant")
    messages = [*prompt, *rest]
    if not any(map(_says_something, messages)):
        raise Unusable(EMPTY, "it has no text")
    answers = [
        index
        for index, message in enumerate(rest, len(prompt))
        if message["role"] == "assistant" and message.get("weight", 1)
    ]
    if not answers:
        raise Unusable(NO_ANSWER, "it has no assistant message that counts")
    for index in answers:
        if not _says_something(messages[index]):
            raise Unusable(NO_ANSWER, f"message {index + 1}, the assistant's, is empty")
    options = record.get("chat_template_kwargs", {})
    if not isinstance(options, dict):
        raise Unusable(MALFORMED, '"chat_template_kwargs" is not an object')
    return Conversation(messages, frozenset(answers), _tools(record), _without_nulls(options))


def parsed(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", "too large or too deep")
        raise Unusable(MALFORMED, f"{name} is not JSON ({problem})") from None


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the nulls that a table's export writes for the keys that only other rows have."""
    return {key: value for key, value in fields.items() if value is not None}


def _are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _says_something(message: Message) -> bool:
    return bool(message.get("tool_calls") or message["content"].strip())


def _messages(record: Record, key: str, role_of_text: str = "") -> list[Message]:
    given = record[key]
    if role_of_text and isinstance(given, str):
        return [{"role": role_of_text, "content": given}]
    if not _are_objects(given):
        forms = "a string or a list of messages" if role_of_text else "a list of messages"
        raise Unusable(MALFORMED, f'"{key}" is not {forms}')
    return [_message(fields, f'message {n} of "{key}"') for n, fields in enumerate(given, 1)]


def _message(fields: dict[str, Any], name: str) -> Message:
    message = _without_nulls(fields)
    if not isinstance(message.get("role"), str):
        raise Unusable(MALFORMED, f'{name} has no string under "role"')
    if message.get("weight", 1) not in (0, 1):
        raise Unusable(MALFORMED, f'{name} has a "weight" other than 0 or 1')
    if calls := message.pop("tool_calls", None):  # templates take an empty list for a call
        if not _are_objects(calls) or not all(map(called_name, calls)):
            raise Unusable(MALFORMED, f'{name} has "tool_calls" that name no function')
        if message["role"] != "assistant":
            raise Unusable(MALFORMED, f'{name} has "tool_calls", and is not the assistant\'s')
        message["tool_calls"] = calls
    content: Any = message.get("content")
    if _are_objects(content):  # many templates would print the list, brackets and all
        texts = [part.get("text") for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise Unusable(MALFORMED, f"{name} has a part that is not text")
        content = "".join(texts)
    if not isinstance(content, str) and not (calls and content is None):
        raise Unusable(MALFORMED, f'{name} has no text under "content"')
    return {**message, "content": content}


def called_name(call: dict[str, Any]) -> str:
    """Return the name of the function in a tool or a tool call; empty if it has none."""
    function = call.get("function", call)
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else ""


def _tools(record: Record) -> list[dict[str, Any]] | None:
    tools = record.get("tools") or []
    if isinstance(tools, str):  # as tables store them, since their fields differ from row to row
        tools = parsed(tools, '"tools"')
    if not _are_objects(tools):
        raise Unusable(MALFORMED, '"tools" is not a list of objects')
    return tools or None
