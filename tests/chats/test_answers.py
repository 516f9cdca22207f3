"""Which tokens count, under each kind of template, and what is said of the lines left out."""

import itertools
import logging
import re
from pathlib import Path

import numpy as np
import pytest

from configurator.chats import index
from configurator.chats.index import index_chats, left_out_of, open_chats
from configurator.chats.packing import Packing
from configurator.chats.records import ChatError
from configurator.chats.report import report_left_out
from tests.support.chats import (
    END,
    WORDS,
    chat,
    expected_tokens,
    random_chats,
    tokenizer_with,
    write_lines,
)

pytestmark = pytest.mark.slow

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
RESULT = {"role": "tool", "content": "rain"}
CALLED = '[call weather {"city": "Oslo"}]'


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def call(arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}


def indexed(folder, records, template="own"):
    file = write_lines(folder / "chats.jsonl", records)
    return index_chats(file, tokenizer_with(template), folder / "cache")


def conversations_in(folder):
    chats = open_chats(folder)
    cuts = np.cumsum(chats.lengths)[:-1]
    parts = zip(np.split(chats.tokens, cuts), np.split(chats.counted, cuts), strict=True)
    return [(tokens.tolist(), counted.tolist()) for tokens, counted in parts]


def answers_in(tokens, counted):
    runs = itertools.groupby(zip(tokens, counted, strict=True), lambda pair: pair[1])
    return [tokenizer_with().decode([x for x, _ in run]) for counts, run in runs if counts]


def test_tokens_and_masks_equal_those_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_BATCH_CHARACTERS", 5000)
    awkward = ("\n", "\n\n", " ", "\t", END, "<|im_start|>assistant\n", "<b>", "</b>", "🙂", "{{")
    records = random_chats(300, words=WORDS + awkward)
    found = conversations_in(indexed(tmp_path, records))
    assert found == [expected_tokens(record) for record in records]


@pytest.mark.parametrize(
    ("template", "record", "answers"),
    [
        ("own", chat("same", "same", "same", "same", "same"), ["same" + END] * 2),
        ("own", chat("a", "b", "", "d"), ["b" + END, "d" + END]),
        ("own", chat("a", "\n\nb"), ["\n\n\nb" + END]),  # one token spans the header's line end
        ("own", chat(assistant("a"), user("b"), assistant("c")), ["a" + END, "c" + END]),
        ("own", chat(SYSTEM, "a", assistant("b")), ["a" + END, "b" + END]),
        ("own", chat("a", {**assistant("b"), "weight": 0}, assistant("c")), ["c" + END]),
        (
            "thinking",
            chat("a", "<think>x</think>b", "c", "<think>y</think>d"),
            ["b" + END, "<think>y</think>d" + END],
        ),
        ("thinking", chat("a", "b", "c", "d"), ["b" + END, "<think></think>d" + END]),
        (
            "thinking",
            chat("a", "<think>x</think>b", "<result>c</result>", "d"),
            ["<think>x</think>b" + END, "<think></think>d" + END],
        ),
        (
            "thinking",
            chat("a", "<b", "c", "d", chat_template_kwargs={"enable_thinking": False}),
            ["<b" + END, "d" + END],
        ),
        (
            "thinking",
            chat("a", {**call({"city": "Oslo"}), "content": ""}, RESULT, "b", "c", tools=TOOLS),
            [CALLED + END, "b" + END],
        ),
        ("trimming", chat(" a \n", "\n b ", " c", "d\n"), ["b" + END, "d" + END]),
        (
            "brackets",
            chat(SYSTEM, user("a"), assistant("b"), user("c"), assistant("d")),
            [" b" + END, " d" + END],
        ),
        ("plain", chat("a", "b\n\nUser: c", "d", "e"), [" b\n\nUser: c\n\n", " e\n\n"]),
        ("two ends", chat("a", "b", "c", "d"), [f"b<|endoftext|>{END}", f"d<|endoftext|>{END}"]),
        (
            "open",
            chat("a", call("{}"), RESULT, "b", "c", "d"),
            ["weather{}<gh_stars>", "b<repo_name>", "d"],
        ),
        ("marked", chat("a", "b", "c", "d"), ["b" + END, "d" + END]),
    ],
)
def test_only_the_answers_count(tmp_path, template, record, answers):
    folder = indexed(tmp_path, [record], template)
    assert not list(left_out_of(folder))
    [(tokens, counted)] = conversations_in(folder)
    assert answers_in(tokens, counted) == answers
    options = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    theirs = tokenizer_with(template).apply_chat_template(record["messages"], **options)
    assert tokens == theirs["input_ids"]


@pytest.mark.parametrize(
    ("template", "text", "answer"),
    [
        ("thinking", '{"city":"Oslo"}', f"<think></think>{CALLED}{END}"),
        ("open", '{"city": "Oslo"}', 'weather{"city": "Oslo"}'),
    ],
)
def test_tool_calls_of_openais_api_read_like_the_hubs(tmp_path, template, text, answer):
    calls = ({**call({"city": "Oslo"}), "content": ""}, call(text))
    one, other = conversations_in(indexed(tmp_path, [chat("a", x) for x in calls], template))
    assert one == other and answers_in(*one) == [answer]


@pytest.mark.parametrize(
    ("template", "record", "reason"),
    [
        ("trimming", chat(SYSTEM, user("a"), assistant("b")), "refuses it: No system role"),
        ("own", chat("a", call({})), "leaves out a tool call"),
        ("brackets", chat("a", "b", RESULT, "c"), "leaves out its tool message"),
        ("own", chat("a", "b", "c", {"role": "Assistant", "content": "d"}), "role 'Assistant'"),
        ("own", chat("a", "b", chat_template_kwargs={"chat_template": "x"}), "may not set"),
        ("own", r'{"prompt": "a", "completion": "\ud83d"}', "surrogate"),
        ("thinking", chat("a", call("{")), "arguments is not JSON"),
    ],
)
def test_what_a_template_would_spoil_is_left_out_by_line(tmp_path, template, record, reason):
    folder = indexed(tmp_path, [chat("a", "b"), "", record, chat("c", "d")], template)
    [left_out] = left_out_of(folder)
    assert left_out.line == 3 and reason in left_out.reason
    assert open_chats(folder).lines.tolist() == [1, 4]


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "has no chat template"), ("{% if %}", "cannot write a question")],
)
def test_a_tokenizer_without_a_template_is_refused(tmp_path, template, message):
    with pytest.raises(ChatError, match=f"{message}.*chat_template.jinja"):
        indexed(tmp_path, [chat("a", "b")], template)


def test_a_tokenizer_that_spells_out_quoted_tokens_is_not_contradicted(tmp_path):
    tokenizer = tokenizer_with()
    tokenizer.sanitize_control_tokens = True
    file = write_lines(tmp_path / "chats.jsonl", [chat("a", "b"), chat(f"a{END}", "b")])
    folder = index_chats(file, tokenizer, tmp_path)
    assert [left_out.line for left_out in left_out_of(folder)] == [2]
    assert conversations_in(folder) == [expected_tokens(chat("a", "b"))]


def test_the_cache_follows_the_content_and_the_template(tmp_path):
    first = indexed(tmp_path, [chat("a", "b")])
    assert indexed(tmp_path, [chat("a", "b")]) == first
    others = {indexed(tmp_path, [chat("a", "c")]), indexed(tmp_path, [chat("a", "b")], "plain")}
    assert set((tmp_path / "cache").iterdir()) == {first, *others} and len(others - {first}) == 2


def test_the_first_lines_left_out_are_shown_and_all_are_listed(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("configurator"), "handlers", [caplog.handler])
    exact, longer = chat("a", "b c", tools=TOOLS), chat("a", "b c d")
    folder = indexed(tmp_path, [exact, longer, chat("a"), *["{"] * 20, longer])
    seq = len(expected_tokens(exact)[0])
    report_left_out("my.jsonl", folder, Packing(seq, 1, 0))
    said = "\n".join(dict.fromkeys(caplog.messages))
    assert "left out 23 of 24 conversations: 20 malformed, 2 too long, 1 without an answer" in said
    assert f"my.jsonl: line 2: too long: it has {seq + 1} tokens" in said
    assert re.findall(r"line (\d+):", said) == [str(line) for line in range(2, 12)]
    file = Path(re.search("listed in (.*)", said)[1])
    listing = file.read_text()
    assert re.findall(r"my.jsonl: line (\d+):", listing) == [str(line) for line in range(2, 25)]
    assert "ignores the tools of 1 conversation, first on line 1" in said

    file.unlink()
    file.mkdir()
    report_left_out("my.jsonl", folder, Packing(seq, 1, 0))
    assert "cannot all be listed" in caplog.text and not list(file.parent.glob(".*"))

    with pytest.raises(ChatError, match=r"no conversation to train on.*3 too long.*Raise seq"):
        report_left_out("my.jsonl", folder, Packing(seq - 1, 1, 0))
    with pytest.raises(ChatError, match=r"1 empty.*Write one object a line"):
        report_left_out("my.jsonl", indexed(tmp_path, [chat()]), Packing(seq, 1, 0))
