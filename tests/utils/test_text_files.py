import gzip
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune import UserError
from megatron_ptune.utils.text_files import TextFile

NOTICE = "is not UTF-8, and is read as Windows-1252."
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
UNICODE += ["utf-32", "utf-32-le", "utf-32-be"]
ASCII_ROWS = "plain text,label\n" * 200_000
RUSSIAN = "\u041f\u0440\u0438\u0432\u0435\u0442"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "rows.csv"

    def read(content):
        path.write_bytes(content)
        remarks = []
        with TextFile(path, remarks.append) as file:
            return file.read(), remarks

    return read


TEXTS = {
    "empty": "",
    "one-letter": "a",
    "even-length": "ab",
    "tiny": "é",
    "emoji": "q;a\n😊👍😊❤😀🎉;yes\n",
    "symbols": "# ─©→®™°☆“±£™ …°€°£™≤±\n",
    "code": "#!$@~^&*(){}[]\\;\n",
    "controls": "\x1b[0m\x01\x07\x7f\x9b\u202e\n",
    "nuls": "a,b\n" + "\0" * 64 + "é\n",
    "cjk": "# 在哪里放置新的尾注\n",
    "cjk-rows": "text,label\n" + "汉,汉\n" * 50_000,
    "cyrillic": f"q,a\n{RUSSIAN},b\n",
    "declared": '<?xml encoding="windows-1252"?> # coding: utf-16 é\n',
    "quoted-mojibake": "é is not Ã©\n",
    "late": ASCII_ROWS + "😊 café\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_unicode_is_read_whatever_the_text(read, name):
    for encoding in UNICODE:
        assert read(TEXTS[name].encode(encoding)) == (TEXTS[name], []), encoding


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.sampled_from(UNICODE))
def test_any_unicode_below_a_header_is_read_back(read, text, encoding):
    assert read(f"q\n{text}".encode(encoding)) == (f"q\n{text}", [])


@pytest.mark.parametrize(
    "text",
    ["é", "éa", "café", "5 €\n", "“Été” … ±3° ½\n", "# coding: utf-8 é\n", ASCII_ROWS + "café\n"],
    ids=lambda text: text[-12:],
)
def test_windows_1252_is_read_with_a_notice(read, text):
    content = text.encode("cp1252")
    assert read(content) == (text, [NOTICE])
    assert read(gzip.compress(content)) == (text, [NOTICE])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_character_may_lie_across_two_blocks(read, encoding):
    for size in (*range(2**15 - 4, 2**15 + 1), *range(2**16 - 4, 2**16 + 1)):
        text = "a" * size + "😊😊\n"
        assert read(text.encode(encoding)) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_joined_files_keep_their_inner_marks(read, encoding):
    assert read("é\n".encode(encoding) * 2) == ("é\n\ufeffé\n", [])


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"caf\xc3\xa9,a\nth\xe9,b\n", "café,a\nth\udce9,b\n"),
        (b"caf\xc3\xa9,a\ncaf\xc3", "café,a\ncaf\udcc3"),
        (b"\xef\xbb\xbfq,a\nth\xe9,b\n", "q,a\nth\udce9,b\n"),
    ],
)
def test_damage_in_utf_8_stays_in_its_place(read, content, text):
    assert read(content) == (text, [])


REFUSED = {
    "gbk": ("q,a\n今天天气很好,b\n".encode("gbk"), 2),
    "shift-jis": ("q,a\n今日はいい天気ですね,b\n".encode("shift_jis"), 2),
    "windows-1251": (f"q,a\n{RUSSIAN},b\n".encode("cp1251"), 2),
    "late-windows-1251": (f"{ASCII_ROWS}{RUSSIAN},b\n".encode("cp1251"), 200_001),
    "damaged-first": (b"q,a\rth\xe9,b\rcaf\xc3\xa9,c\r", 3),
    "damaged-first-word": (b"q,a\n\xc3\xa9\xfft\xc3\xa9,b\n", 2),
    "damaged-beside-mark": (b"\xef\xbb\xbf\xe9,a\n", 1),
    "late-utf-8": (b"th\xe9,b\n" + f"{ASCII_ROWS}café,c\n".encode(), 200_002),
    "undefined-byte": (b"q,a\n\x81,b\n", 2),
}


@pytest.mark.parametrize("name", REFUSED)
def test_other_and_mixed_encodings_are_refused(read, name):
    content, line = REFUSED[name]
    with pytest.raises(UserError, match=rf"rows\.csv, line {line}: .* Save it as UTF-8"):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04rest", "is a zip file or a workbook"),
        (b"\x28\xb5\x2f\xfdrest", "is compressed with zstd"),
        (gzip.compress(b"\xd0\xcf\x11\xe0rest"), "is an Excel workbook"),
        (gzip.compress(b"q,a\n" * 100)[:-12], "is damaged"),
        ("q,a\n".encode("utf-16")[:-1], "is damaged"),
    ],
    ids=["zip", "zstd", "xls", "cut-gzip", "cut-utf-16"],
)
def test_what_is_not_text_is_named(read, content, message):
    with pytest.raises(UserError, match=rf"rows\.csv {message}"):
        read(content)


def test_a_pipe_is_read():
    outlet, inlet = os.pipe()
    os.write(inlet, "name: café\n".encode())
    os.close(inlet)
    with TextFile(f"/dev/fd/{outlet}") as file:
        assert file.read() == "name: café\n"
    os.close(outlet)


def test_a_large_file_is_opened_in_bounded_memory(tmp_path):
    path = tmp_path / "rows.csv.gz"
    path.write_bytes(gzip.compress(ASCII_ROWS.encode()) * 10 + gzip.compress(b"caf\xe9\n"))
    tracemalloc.start()
    try:
        with TextFile(path, lambda _: None) as file:
            assert file.readline() == "plain text,label\n"
        assert tracemalloc.get_traced_memory()[1] < len(ASCII_ROWS)
    finally:
        tracemalloc.stop()
