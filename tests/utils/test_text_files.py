# ruff: noqa: RUF001, E501 (text in other scripts)
import gzip
import os
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_ptune import UserError
from megatron_ptune.utils.text_files import TextFile, UnknownEncodingError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNMARKED = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
ASCII_ROWS = "plain text,label\n" * 200_000
RUSSIAN = "\u041f\u0440\u0438\u0432\u0435\u0442"


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "rows.csv"

    def read(content, encoding=None):
        path.write_bytes(content)
        remarks = []
        with TextFile(path, remarks.append, encoding=encoding) as file:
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


SENTENCES = {
    "english": "I don\u2019t see my £20 refund|The café\u2019s card was “declined”|It is 5 € short",
    "german": "Größere Pakete kommen später|Überweisung für März|Die Gebühr ist zu hoch",
    "french": "Où est mon colis? Il a été expédié|Le reçu est illisible|Ça coûte très cher à Noël",
    "polish": "Proszę o zwrot pieniędzy|Przesyłka wciąż nie dotarła|Już późno, chcę ją odesłać dziś",
    "czech": "Zásilka ještě nedorazila|Prosím o vrácení peněz|Příliš dlouho čekám na svůj účet",
    "turkish": "Siparişim hâlâ gelmedi|Ödeme iki kez alınmış|İade için ne yapmam gerektiğini düşün",
    "lithuanian": "Siuntinys dar neatėjo|Prašau grąžinti pinigus už prekę|Ačiū, jūsų sąskaitą gavau",
    "greek": "Το δέμα μου δεν έφτασε ακόμη|Θέλω επιστροφή χρημάτων|Άργησε πολύ η παράδοση",
    "russian": "Моя посылка ещё не пришла|Верните деньги, пожалуйста|Я жду уже две недели",
    "hebrew": "החבילה שלי עדיין לא הגיעה|אני רוצה החזר כספי|הכרטיס שלי לא עובד",
    "arabic": "لم تصل شحنتي بعد|أريد استرداد أموالي|بطاقتي لا تعمل منذ أمس",
    "thai": "พัสดุของฉันยังมาไม่ถึง|ฉันต้องการขอคืนเงิน|บัตรของฉันใช้ไม่ได้",
    "chinese": "我的包裹还没有到|我想申请退款|这张银行卡不能使用",
    "taiwanese": "我的包裹還沒有到|我想申請退款|這張信用卡不能使用",
    "japanese": "荷物がまだ届いていません|返金をお願いします|カードが使えません",
    "korean": "소포가 아직 도착하지 않았어요|환불을 받고 싶습니다|카드가 작동하지 않아요",
}
CODE_PAGES = [
    *((language, "cp1252") for language in ("english", "german", "french")),
    ("french", "mac-roman"),
    ("french", "cp850"),
    ("polish", "cp1250"),
    ("polish", "iso8859-2"),
    ("czech", "cp1250"),
    ("turkish", "cp1254"),
    ("lithuanian", "cp1257"),
    ("greek", "cp1253"),
    ("russian", "cp1251"),
    ("russian", "koi8-r"),
    ("russian", "cp866"),
    ("hebrew", "cp1255"),
    ("arabic", "cp1256"),
    ("thai", "cp874"),
    ("chinese", "gbk"),
    ("taiwanese", "big5"),
    ("japanese", "cp932"),
    ("japanese", "euc_jp"),
    ("korean", "cp949"),
]


def rows_in(language):
    return "".join(f"{sentence};billing\n" for sentence in SENTENCES[language].split("|"))


@pytest.mark.parametrize(("language", "encoding"), CODE_PAGES)
def test_a_code_page_gives_the_right_letters_and_is_named(read, language, encoding):
    for text in (f"q;a\n{rows_in(language)}", ASCII_ROWS[:510_000] + rows_in(language)):
        found, (remark,) = read(gzip.compress(text.encode(encoding), 1))
        assert found == text
        assert remark.startswith("is not UTF-8, and is read as ")


SHORT_TEXTS = [
    ("Perché non è arrivato?\nIl pacco è in ritardo\n", "cp1252"),
    ("José needs a refund,billing\nThe naïve résumé,hr\n", "cp1252"),
    ("Café “5 €”\n", "cp1252"),
    ("Název je příliš dlouhý\nNení možné přečíst účet\n", "iso8859-2"),
    ("Il pacco è già partito\nNon può arrivare\nLa città è lontana\n", "cp850"),
    ("El envío no está aquí\n", "mac-roman"),
    ("Le reçu a été envoyé à Noël\n", "mac-roman"),
    ("Šis siuntinys jau išsiųstas\n", "cp1257"),
    ("Größere Pakete kommen später\nÄnderung für März, © Österreich, Übung\n" * 3, "cp850"),
]


@pytest.mark.parametrize(("text", "encoding"), SHORT_TEXTS)
def test_a_text_that_fits_several_code_pages_is_right_or_refused(read, text, encoding):
    with suppress(UnknownEncodingError):
        assert read(text.encode(encoding))[0] == text


def test_a_single_line_is_mostly_right_and_otherwise_refused_or_a_bad_row(read):
    right = 0
    for language, encoding in CODE_PAGES:
        for line in rows_in(language).splitlines():
            content = line.encode(encoding)
            with suppress(UnknownEncodingError):
                found, _ = read(content)
                assert found in (line, content.decode(errors="surrogateescape"))
                right += found == line
    assert right > 3 * len(CODE_PAGES) / 2


@pytest.mark.parametrize(
    ("language", "encoding"),
    [("english", "cp1252"), ("german", "cp1252"), ("french", "cp1252"), ("russian", "cp1251")],
)
@pytest.mark.parametrize("stray", ["“ok” 😀;a\n".encode(), b"ok\x9d\x98;a\n"])
def test_a_stray_row_does_not_change_the_code_page(read, language, encoding, stray):
    text = "".join(f"{n} {row}\n" for n in range(10) for row in rows_in(language).splitlines())
    found, _ = read(text.encode(encoding) + stray)
    assert found == text + stray.decode(encoding, "surrogateescape")


def test_a_first_line_that_fits_many_code_pages_does_not_decide(read):
    text = "q;a\ncafé;b\n" + ASCII_ROWS[:510_000] + rows_in("polish")
    assert read(text.encode("cp1250"))[0] == text


def test_a_row_that_declares_an_encoding_does_not_decide(read):
    text = 'q;a\n<meta charset="windows-1252">Привет;b\n' + rows_in("russian")
    assert read(text.encode("cp1251"))[0] == text


@pytest.mark.parametrize(
    "content", [b"q,a\nwhere is my pa\xffrcel,b\n", b"q,a\nit costs \xa35,b\n"]
)
def test_an_encoding_that_cannot_be_told_is_refused(read, content):
    with pytest.raises(UserError, match=r"rows\.csv is not UTF-8, and its encoding cannot be told"):
        read(content)


def test_a_stated_encoding_is_used_unless_the_file_is_plainly_unicode(read):
    text = "q,a\nit costs £5,b\n"
    for saved_in in ("cp850", "utf-8", "utf-8-sig", "utf-16"):
        assert read(text.encode(saved_in), "cp850") == (text, [])
    assert read("問,答\n".encode("utf-16-le"), "utf-16-le") == ("問,答\n", [])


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
        (b"th\xe9,b\ncaf\xc3\xa9,a\n", "th\udce9,b\ncafé,a\n"),
        (b"q\n" + "Посылка".encode()[1:], "q\n\udc9fосылка"),
        (b"caf\xc3\xa9,a\ncaf\xc3", "café,a\ncaf\udcc3"),
        (b"\xef\xbb\xbfq,a\nth\xe9,b\n", "q,a\nth\udce9,b\n"),
    ],
)
def test_damage_in_utf_8_stays_in_its_place(read, content, text):
    assert read(content) == (text, [])


@given(st.sampled_from(list(SENTENCES)), st.integers(0, 60), st.integers(0x80, 0xFF))
def test_a_stray_byte_anywhere_in_utf_8_changes_no_other_row(read, language, place, byte):
    rows = rows_in(language).encode()
    damaged = rows[:place] + bytes([byte]) + rows[place:]
    assert read(damaged) == (damaged.decode(errors="surrogateescape"), [])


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
    last = gzip.compress(rows_in("french").encode("cp1252"))
    path.write_bytes(gzip.compress(ASCII_ROWS.encode()) * 10 + last)
    tracemalloc.start()
    try:
        with TextFile(path, lambda _: None) as file:
            assert file.readline() == "plain text,label\n"
        assert tracemalloc.get_traced_memory()[1] < len(ASCII_ROWS)
    finally:
        tracemalloc.stop()
