import gzip
import os
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune import UserError
from megatron_ptune.utils.text_files import TextFile

NOTICE = "is not UTF-8, and is read as Windows-1252"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
ASCII_ROWS = "plain text,label\n" * 200_000
RUSSIAN = "\u041f\u0440\u0438\u0432\u0435\u0442"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "rows.csv"

    def read(content):
        path.write_bytes(content)
        remarks = []
        with TextFile(path, remarks.append) as file:
            return file.read(), [remark.partition(". ")[0] for remark in remarks]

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
    "declared-in-a-row": '{"text": "<meta charset=gbk>"}\n',
    "like-an-image": "BM25,label\n1,a\n",
    "quoted-mojibake": "é is not Ã©\n",
    "late": ASCII_ROWS + "😊 café\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_unicode_is_read_whatever_the_text(read, name):
    for encoding in UNICODE:
        assert read(TEXTS[name].encode(encoding)) == (TEXTS[name], []), encoding


@pytest.mark.parametrize("encoding", UNMARKED)
def test_a_table_needs_no_byte_order_mark(read, encoding):
    for cell in ("plain", "café", RUSSIAN, "我的包裹在哪里" * 20, "मेरा पार्सल", "😊👍"):
        text = "text,label\n" + f"{cell},a\n" * 50
        assert read(text.encode(encoding)) == (text, [])


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")), st.sampled_from(UNICODE))
def test_any_unicode_below_a_header_is_read_back(read, text, encoding):
    assert read(f"q\n{text}".encode(encoding)) == (f"q\n{text}", [])


@pytest.mark.parametrize(
    "text",
    [
        "é",
        "éa",
        "café",
        "5 €\n",
        "“Été” … ±3° ½\n",
        "# coding: utf-8 é\n",
        '{"text": "año"}',
        ASCII_ROWS + "café\n",
    ],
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


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("q,a\n今天天气很好,b\n", "gb18030"),
        ("q,a\n今日はいい天気ですね,b\n", "cp932"),
        ("q,a\n내 소포는 어디에 있나요,b\n", "cp949"),
        (f"q,a\n{RUSSIAN},b\n", "cp1251"),
        (f"{ASCII_ROWS}{RUSSIAN},b\n", "cp1251"),
    ],
    ids=lambda text: text[-12:],
)
def test_the_code_page_of_another_script_is_refused(read, text, encoding):
    with pytest.raises(UserError, match=rf"rows\.csv looks like {encoding}, .* Save it as UTF-8"):
        read(text.encode(encoding))


def test_windows_1252_before_utf_8_gets_the_notice(read):
    assert read(b"q,a\nth\xe9,b\ncaf\xc3\xa9,c\n")[1] == [NOTICE]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04rest", "is a zip file or a workbook"),
        (b"\x28\xb5\x2f\xfdrest", "is compressed with zstd"),
        (gzip.compress(b"\xd0\xcf\x11\xe0rest"), "is an Excel workbook"),
        (gzip.compress(b"q,a\n" * 100)[:-12], "is damaged"),
        ("q,a\n".encode("utf-16")[:-1], "is damaged"),
        (b"q,a\n\x81,b\n", "is damaged"),
    ],
    ids=["zip", "zstd", "xls", "cut-gzip", "cut-utf-16", "undefined-byte"],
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
