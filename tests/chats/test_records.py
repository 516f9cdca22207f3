"""Lines as people write and save them, and what planning makes of a file's first ones."""

import gzip
import json
from pathlib import Path

import pytest

from configurator.chats import records
from configurator.chats.checks import check_chat_data
from configurator.chats.records import Unusable, conversation_of, numbered_lines
from configurator.errors import InputError
from configurator.recipes.schema import DataSource
from tests.support.chats import SMOL, chat, write_lines
from tests.support.jobs import recipe_for

GOOD = chat("café\u2028?", "模型")
QUESTION, ANSWER = GOOD["messages"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, newline):
    line, file = json.dumps(GOOD, ensure_ascii=False), tmp_path / "a.jsonl"
    file.write_text(f"{line}\n \n\ufeff{line}\n\x1a", encoding, newline=newline)
    assert list(numbered_lines(file)) == [(1, line), (3, line)]


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xdc")])
def test_bad_bytes_and_huge_lines_cost_only_their_line(tmp_path, monkeypatch, encoding, bad):
    monkeypatch.setattr(records, "LONGEST_LINE", 200)
    line, file = f"{json.dumps(GOOD)}\n", tmp_path / "a.jsonl"
    text = line + line.replace("caf", "X") + line.replace("caf", "y" * 1000) + line
    file.write_bytes(text.encode(encoding).replace("X".encode(encoding), bad))
    outcomes = {}
    for number, line in numbered_lines(file):
        try:
            outcomes[number] = conversation_of(line).messages
        except Unusable as error:
            outcomes[number] = error.kind
    assert outcomes == {1: GOOD["messages"], 2: "malformed", 3: "too long", 4: GOOD["messages"]}


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": QUESTION["content"], "completion": ANSWER["content"]},
        {"prompt": [QUESTION], "completion": [ANSWER], "messages": None},
        {"prompt": [QUESTION], "completion": ANSWER["content"], "tools": "[]"},
        chat(QUESTION, [{"type": "text", "text": "模"}, {"type": "text", "text": "型"}]),
        chat(QUESTION, {**ANSWER, "tool_calls": [], "name": None}, id=7),
    ],
)
def test_every_form_gives_the_same_conversation(record):
    assert conversation_of(json.dumps(record)) == (GOOD["messages"], {1}, None, {})


def test_answers_in_a_prompt_or_without_weight_do_not_count():
    with_prompt = {"prompt": [QUESTION, ANSWER, QUESTION], "completion": [ANSWER]}
    weighted = chat(QUESTION, {**ANSWER, "weight": 0}, QUESTION, {**ANSWER, "weight": 1})
    for record in (with_prompt, weighted):
        assert conversation_of(json.dumps(record)).answers == {3}


@pytest.mark.parametrize(
    ("record", "kind", "reason"),
    [
        ('{"messages": [', "malformed", "not JSON"),
        pytest.param("[" * 100_000, "malformed", "too deep", id="deep"),
        ([GOOD], "malformed", "not a JSON object"),
        ({"prompt": "a"}, "malformed", "neither"),
        ({"messages": "hello"}, "malformed", "not a list"),
        ({"messages": ["hello"]}, "malformed", "not a list"),
        ({"prompt": 1, "completion": "a"}, "malformed", '"prompt" is not'),
        (chat({"content": "a"}, "b"), "malformed", '"role"'),
        (chat("a", 5), "malformed", 'message 2 of "messages" has no text'),
        (chat("a", None), "malformed", "has no text"),
        (chat([{"type": "image", "url": "x"}], "b"), "malformed", "not text"),
        (chat("a", {**ANSWER, "weight": 0.5}), "malformed", "weight"),
        (chat("a", {**ANSWER, "tool_calls": [{"function": 1}]}), "malformed", "no function"),
        (chat("a", "b", tools="{"), "malformed", '"tools" is not JSON'),
        (chat("a", "b", chat_template_kwargs=[1]), "malformed", "not an object"),
        ({"messages": []}, "empty", "no text"),
        ({"prompt": "", "completion": " "}, "empty", "no text"),
        (chat("a"), "without an answer", "no assistant"),
        (chat("a", "b", "c", "\n"), "without an answer", "message 4"),
    ],
)
def test_a_bad_line_is_told_by_kind_and_cause(record, kind, reason):
    with pytest.raises(Unusable) as caught:
        conversation_of(record if isinstance(record, str) else json.dumps(record))
    assert caught.value.kind == kind and reason in caught.value.reason


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(Path("chats.jsonl"), ["{", {"text": "a"}, *[{}] * 500, GOOD])
    write_lines(Path("only.jsonl"), [GOOD])
    write_lines(Path("text.jsonl"), [{"text": "a"}])
    write_lines(Path("both.jsonl"), [{"text": "a", **GOOD}])
    write_lines(Path("alpaca.jsonl"), [{"instruction": "a", "output": "b"}])
    Path("list.json").write_text(json.dumps([GOOD], indent=2))
    Path("chats.jsonl.gz").write_bytes(gzip.compress(Path("only.jsonl").read_bytes(), mtime=0))
    for name in ("story.txt", "corpus.idx"):
        Path(name).write_text("Once upon a time")
    for name, config in (("base", {}), ("tuned", {"chat_template": "x"}), ("newer", {})):
        Path(name).mkdir()
        Path(name, "tokenizer_config.json").write_text(json.dumps(config))
    Path("newer/chat_template.jinja").write_text("x")

    def run(mode, path, tokenizer=SMOL):
        data = (DataSource(path=path),)
        check_chat_data(recipe_for("llama_tiny", 1, mode=mode, data=data, tokenizer=tokenizer))

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("pretrain", "only.jsonl"), "Set mode=sft"),
        (("finetune", "only.jsonl"), "Set mode=sft"),
        (("sft", "text.jsonl"), "plain text.*mode=finetune"),
        (("sft", "story.txt"), "plain text.*mode=finetune"),
        (("sft", "/elsewhere/story.txt"), "plain text.*mode=finetune"),
        (("sft", "/elsewhere/corpus.bin"), "token files.*mode=finetune"),
        (("sft", "corpus"), "token files.*mode=finetune"),
        (("sft", "alpaca.jsonl"), "keys instruction, output.*completion"),
        (("sft", "list.json"), "jq -c"),
        (("sft", "chats.jsonl.gz"), "Unpack"),
        (("sft", "/elsewhere/chats.jsonl", None), "Set tokenizer="),
        (("sft", "only.jsonl", "base"), "no chat template.*chat_template.jinja"),
        (("sft", "only.jsonl", "/elsewhere/tokenizer.model"), "no chat template"),
    ],
)
def test_planning_refuses_what_does_not_suit_the_mode(check, arguments, message):
    with pytest.raises(InputError, match=message):
        check(*arguments)


def test_planning_leaves_bad_lines_and_unseen_files_to_the_start(check):
    for name in ("chats.jsonl", "both.jsonl", "/elsewhere/chats.jsonl"):
        check("finetune", name)
        for tokenizer in (SMOL, "tuned", "newer"):
            check("sft", name, tokenizer)
