import pytest
from hypothesis import given
from hypothesis import strategies as st

from configurator.errors import InputError
from configurator.files.encoding import UNICODE, encoding_of
from configurator.files.log_text import log_decoder, plain_text
from configurator.files.reading import read_text

TEXT = "# Модель, 模型\nname: modèle\n"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *(("", name) for name in ("utf-8", "utf-16-le", "utf-16-be")),
        *(("\ufeff", f"utf-{name}") for name in ("8", "16-le", "16-be", "32-le", "32-be")),
    ],
)
def test_files_and_logs_read_alike_in_each_encoding(tmp_path, mark, encoding):
    content = (mark + TEXT).encode(encoding)
    (tmp_path / "file").write_bytes(content)
    assert read_text(tmp_path / "file") == TEXT
    decoder = log_decoder(content)
    assert plain_text(decoder.decode(content[:7]) + decoder.decode(content[7:])) == TEXT


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff"), max_size=12))
def test_short_utf8_is_never_misread(text):
    content = text.encode()
    assert content.decode(encoding_of(content, (*UNICODE, "cp1252"))) == text


@pytest.mark.parametrize(
    "start", ["# coding: cp1252\n", '<meta charset="utf-16">', "GIF89a", "+/v8"]
)
def test_utf8_stays_utf8_whatever_it_starts_with(tmp_path, start):
    (tmp_path / "file").write_text(start + TEXT, encoding="utf-8")
    assert read_text(tmp_path / "file") == start + TEXT


def test_a_windows_letter_far_into_a_file_is_read(tmp_path):
    text = "a,b\n" * 200_000 + "café\n"
    (tmp_path / "file").write_text(text, encoding="cp1252")
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize(
    "content", [TEXT.encode("utf-16")[:-1], b"a: 1\n\0\0\0\0b: 2\n", b"\x1f\x8b\x08\0\0\0\0\0\x02"]
)
def test_what_is_no_text_is_refused(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="is not a text file"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("garbage", [b"\0" * 5000, bytes(range(256)), b"caf\xe9"])
def test_garbage_does_not_change_how_the_rest_of_a_log_is_read(garbage):
    content = garbage + TEXT.encode()
    assert plain_text(log_decoder(content).decode(content)).endswith(TEXT)
