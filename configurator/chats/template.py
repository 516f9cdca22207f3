"""A conversation as its chat template writes it, and where in that text the answers lie.

Few templates mark their answers. Nor is a shorter conversation always a prefix of a longer one:
some drop the reasoning of earlier turns. So each conversation is written a second time, with marks
on the messages around its answers. Between two marks lie the text that prompts the assistant,
the answer up to its end-of-turn token, and the opening of the next turn. Small sample
conversations show what that prompt and that token are.
"""

import inspect
import itertools
import json
import re
from typing import Any, NamedTuple

from .records import MALFORMED, REFUSED, Conversation, Message, Unusable, called_name, parsed

Span = tuple[int, int]  # of characters

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Letters and digits, which no template trims or escapes.
_MARK = re.compile(r"zQ7m([se])(\d+)m7Qz")
# Marks go inside white space and an outer tag, since templates trim the one and test for the other.
_OPENING_TAG, _CLOSING_TAG = re.compile(r"<\w+>"), re.compile(r"</\w+>\Z")
_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)

_QUESTION: Message = {"role": "user", "content": "zQ7question"}
_ANSWER: Message = {"role": "assistant", "content": "zQ7answer"}
_FOLLOW_UP: Message = {"role": "user", "content": "zQ7more"}
_LAST: Message = {"role": "assistant", "content": "zQ7last"}
_ARGUMENTS = '{"key":  "value"}'  # spaced as no template would write it again
_CALL_ID = "zQ7callid"  # Mistral's templates demand nine characters


class Rendered(NamedTuple):
    text: str
    answers: list[Span]


def _mark(side: str, index: int | str) -> str:
    return f"zQ7m{side}{index}m7Qz"


def _call(arguments: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _between(text: str, first: Message, second: Message | None = None) -> str:
    after = text.partition(first["content"])[2]
    return after.partition(second["content"])[0] if second else after


def _shared_start(one: str, other: str) -> str:
    return one[: _after_shared(other, 0, one)]


def _not_found(why: str) -> Unusable:
    return Unusable(REFUSED, f"its answers cannot be told from the rest, since {why}")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "messages"}
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._prompts: dict[str, str] = {}  # after a user's message, by the template's options

        last = _between(self._text([_QUESTION, _ANSWER]), _ANSWER)
        longer = self._sample([_QUESTION, _ANSWER, _FOLLOW_UP, _LAST])
        self._before_answer = _between(longer, _QUESTION, _ANSWER)
        self._after_answer = _between(longer, _ANSWER, _FOLLOW_UP)
        after_question = _between(self._sample([_QUESTION]), _QUESTION)
        closing = _shared_start(after_question, self._before_answer)
        self._header = self._before_answer.removeprefix(closing)

        as_object = self._sample([_QUESTION, _call({})])
        as_text = self._sample([_QUESTION, _call(_ARGUMENTS)])
        self._takes_object_arguments = bool(as_object) or not as_text
        self._takes_text_arguments = _ARGUMENTS in as_text
        call = _call({} if self._takes_object_arguments else "{}")
        bare = self._sample([_QUESTION, {**call, "content": None}])
        self._takes_no_content = bool(bare) and bare.count("None") == as_object.count("None")
        self._stops = self._stops_of_turns(last, call)

    def render(self, conversation: Conversation) -> Rendered:
        """Return the text with the spans that count in the loss, or raise `Unusable`."""
        messages, options = self.arguments(conversation)
        text = self._text(messages, **options)
        runs = _assistant_runs(messages)
        marked, insets = _marked(messages, runs)
        places = _places(text, self._text(marked, **options), insets)
        if missing := insets.keys() - places.keys():
            role = messages[min(int(_MARK.sub(r"\2", mark)) for mark in missing)]["role"]
            raise Unusable(REFUSED, f"the template leaves out its {role} message")
        prompts = {"user": self._prompt_after_user(conversation.template_options)}

        def start_of_answer(index: int) -> int:
            start, before = places[_mark("e", index - 1)], messages[index - 1]
            role, prompt = before["role"], prompts.get(before["role"])
            if before["content"][-1:].isspace():  # which the template may or may not trim
                prompt = self._prompt(marked[:index], insets, options)
            elif prompt is None or (role != "user" and not text.startswith(prompt, start)):
                prompt = prompts[role] = self._prompt(marked[:index], insets, options)
            if text.startswith(prompt, start):
                return start + len(prompt)
            # The prompt may open a thought that earlier turns lack.
            return max(_after_shared(text, start, x) for x in (prompt, self._before_answer))

        answers = []
        for run in runs:
            if conversation.answers.isdisjoint(run):
                continue
            stop = places.get(_mark("s", run.stop), len(text))
            if run.start:
                start = start_of_answer(run.start)
            elif self._header and self._header in text[:stop]:
                start = text.index(self._header) + len(self._header)
            else:
                raise _not_found("the assistant speaks first")
            for index, span in zip(run, self._turns(text, start, stop, len(run)), strict=True):
                if index in conversation.answers:
                    _check_is_written(messages[index], text[slice(*span)])
                    answers.append(span)
        return Rendered(text, answers)

    def arguments(self, conversation: Conversation) -> tuple[list[Message], dict[str, Any]]:
        """Return the messages and the keywords for `apply_chat_template`."""
        for role in dict.fromkeys(message["role"] for message in conversation.messages):
            # Many templates would write any role, and a misspelt assistant would not be learnt.
            if role not in _ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", self._source):
                raise Unusable(MALFORMED, f"the role {role[:40]!r} is none of {', '.join(_ROLES)}")
        if taken := sorted(self._reserved.intersection(conversation.template_options)):
            raise Unusable(MALFORMED, f'"chat_template_kwargs" may not set {taken[0]}')
        messages = [
            self._with_readable_calls(x) if "tool_calls" in x else x for x in conversation.messages
        ]
        return messages, {**conversation.template_options, "tools": conversation.tools}

    def _with_readable_calls(self, message: Message) -> Message:
        """Give tool calls the form that the template takes: OpenAI's API and the hub differ."""
        calls = []
        for call in message["tool_calls"]:
            function = dict(call.get("function", call))
            arguments = function.get("arguments")
            if isinstance(arguments, str) and not self._takes_text_arguments:
                function["arguments"] = parsed(arguments or "{}", "a tool call's arguments")
            elif isinstance(arguments, dict) and not self._takes_object_arguments:
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            calls.append({**call, "function": function} if "function" in call else function)
        content = message["content"] if self._takes_no_content else message["content"] or ""
        return {**message, "content": content, "tool_calls": calls}

    def _text(self, messages: list[Message], **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except ImportError:
            raise
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:200]
            raise Unusable(REFUSED, f"the template refuses it: {cause}") from None

    def _sample(self, messages: list[Message], **options: Any) -> str:
        """Return the text of a conversation that the template may well refuse."""
        try:
            return self._text(messages, **options)
        except Unusable:
            return ""

    def _stops_of_turns(self, after_last: str, call: Message) -> list[str]:
        """Return the texts that end an assistant's turn. Some templates end each kind otherwise."""
        closing = _shared_start(after_last, self._after_answer)
        final, earlier = map(self._added_token.search, (after_last, self._after_answer))
        stops = [found[0] if found else closing.rstrip() or closing for found in (final, earlier)]
        if (eos := self._tokenizer.eos_token) and eos in closing:  # maybe after another token
            stops.append(eos)
        called = self._sample([_QUESTION, call])
        if final:
            tokens = self._added_token.findall(called.removesuffix(after_last[final.end() :]))
            stops += tokens[-1:]
        elif earlier and called:  # no token closes a turn, so the model stops by opening the next
            result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": "x"}
            after_call = self._sample([_QUESTION, call, result]).removeprefix(called)
            stops += self._added_token.findall(after_call)[:1]
        return list(dict.fromkeys(filter(None, stops)))

    def _prompt_after_user(self, options: dict[str, Any]) -> str:
        if (key := repr(options)) not in self._prompts:
            prompted = self._sample([_QUESTION], add_generation_prompt=True, **options)
            has_prompt = prompted and prompted != self._sample([_QUESTION], **options)
            prompt = _between(prompted, _QUESTION) if has_prompt else self._before_answer
            self._prompts = {key: prompt}
        return self._prompts[key]

    def _prompt(self, marked: list[Message], insets: dict[str, int], options: Any) -> str:
        """Return what the template writes after the last of these messages to get an answer."""
        mark = _mark("e", len(marked) - 1)
        prompted = self._text(marked, add_generation_prompt=True, **options)
        prompt = prompted.rpartition(mark)[2][insets[mark] :]
        if prompted == self._text(marked, **options):
            prompt += self._header
        return prompt

    def _turns(self, text: str, start: int, stop: int, count: int) -> list[Span]:
        """Return the spans of `count` assistant messages in a row, which begin at `start`."""
        ends = [at + len(x) for x in self._stops if (at := text.rfind(x, start, stop)) >= 0]
        end = max(ends, default=start + len(text[start:stop].removesuffix(self._after_answer)))
        if count == 1:
            return [(start, end)]
        turns = text[start:end].split(self._header) if self._header else []
        if len(turns) != count:
            raise _not_found("it has assistant messages in a row")
        spans = []
        for turn in turns:
            spans += self._turns(text, start, start + len(turn), 1)
            start += len(turn) + len(self._header)
        return spans


def _assistant_runs(messages: list[Message]) -> list[range]:
    groups = itertools.groupby(range(len(messages)), lambda n: messages[n]["role"] == "assistant")
    runs = [list(indexes) for is_assistant, indexes in groups if is_assistant]
    return [range(run[0], run[-1] + 1) for run in runs]


def _marked(messages: list[Message], runs: list[range]) -> tuple[list[Message], dict[str, int]]:
    """Return the messages with marks next to each run, and each mark's distance from the run."""
    marked, insets = list(messages), {}
    for run in runs:
        if run.start:
            content, mark = marked[run.start - 1]["content"], _mark("e", run.start - 1)
            end = len(content.rstrip())
            tag = _CLOSING_TAG.search(content, max(end - 64, 0), end)
            at = tag.start() if tag else end
            insets[mark] = end - at
            marked[run.start - 1] = _inserted(marked[run.start - 1], at, mark)
        if run.stop < len(messages):
            content, mark = marked[run.stop]["content"], _mark("s", run.stop)
            start = len(content) - len(content.lstrip())
            tag = _OPENING_TAG.match(content, start)
            at = tag.end() if tag else start
            insets[mark] = start - at
            marked[run.stop] = _inserted(marked[run.stop], at, mark)
    return marked, insets


def _inserted(message: Message, at: int, mark: str) -> Message:
    return {**message, "content": message["content"][:at] + mark + message["content"][at:]}


def _places(text: str, marked_text: str, insets: dict[str, int]) -> dict[str, int]:
    """Return where in `text` each marked message starts or ends."""
    pieces = _MARK.split(marked_text)
    if "".join(pieces[::3]) != text:
        raise _not_found("the template changes or drops a message next to one")
    ends = itertools.accumulate(map(len, pieces[::3]))
    marks = map(_mark, pieces[1::3], pieces[2::3])
    return {mark: end + insets.get(mark, 0) for mark, end in zip(marks, ends, strict=False)}


def _after_shared(text: str, start: int, prompt: str) -> int:
    """Return where `text`, from `start` on, parts from the prompt; never inside a tag or a word."""
    for piece in _PIECE.findall(prompt):
        if not text.startswith(piece, start):
            break
        start += len(piece)
    return start


def _check_is_written(message: Message, answer: str) -> None:
    if not answer.strip():
        raise Unusable(REFUSED, "the template leaves out an answer")
    for call in message.get("tool_calls", ()):
        if called_name(call) not in answer:
            raise Unusable(REFUSED, "the template leaves out a tool call")
