"""Texts, images and audio are found as people keep them."""

import pytest

from farm import InputError
from farm.shapes.inputs import ModelInputs
from farm.shapes.readers.raw import read_raw
from tests.support.shapes import signature

MODEL = ModelInputs(signature(input_ids=("int64", ["batch", "sequence"])))
TEXTS = [("Well, it works.",), ("Zwölf Boxkämpfer",)]
PAIRS = [("Who?", "Nobody, I think."), ("When?", "Now")]


@pytest.fixture
def read(tmp_path):
    def read(name, content, *columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_raw(tmp_path / name, MODEL, columns)

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Well, it works.\nZwölf Boxkämpfer\n\n"),
        ("a.TXT", "\ufeffWell, it works.\r\nZwölf Boxkämpfer"),
        ("a.jsonl", '{"id": 1, "text": "Well, it works."}\n\n{"id": 2, "text": "Zwölf Boxkämpfer"}\n'),
        ("a.jsonl", '"Well, it works."\n"Zwölf Boxkämpfer"\n'),
        ("a.json", '[\n {"review": "Well, it works."},\n {"review": "Zwölf Boxkämpfer"}\n]'),
        ("a.csv", 'label,Text\ngood,"Well, it works."\n,\nbad,Zwölf Boxkämpfer\n'),
        ("a.csv", "text\nWell, it works.\nZwölf Boxkämpfer\n"),
        ("a.csv", "sep=;\nReviews, May;\n\nid;text\n1;Well, it works.\nid;text\n2;Zwölf Boxkämpfer\n"),
        ("a.csv", 'Reviews\nid, review\n1, "Well, it works."\n2, Zwölf Boxkämpfer\n'),
        ("a.tsv", "sentence\tlabel\nWell, it works.\t1\nZwölf Boxkämpfer\t0\n"),
    ],
)
def test_each_form_gives_the_same_texts(read, name, content):
    found = read(name, content)
    assert (found.kind, found.items, found.warnings) == ("texts", TEXTS, [])


def test_pairs_go_by_their_usual_names_or_by_column(read):
    rows = '1,Who?,"Nobody, I think."\n2,When?,Now\n'
    assert read("a.csv", f"id,question,context\n{rows}").items == PAIRS
    assert read("a.csv", f"id,q,a\n{rows}", "Q", "a").items == PAIRS
    assert read("a.jsonl", '["Who?", "Nobody, I think."]\n["When?", "Now"]').items == PAIRS


def test_quotes_among_tabs_are_text_unless_a_spreadsheet_wrote_them(read):
    assert read("a.tsv", 'id\ttext\n1\t"No," he said\n').items == [('"No," he said',)]
    assert read("a.tsv", 'id\ttext\n1\t"""No,"" he said"\n').items == [('"No," he said',)]


def test_an_empty_text_is_named_and_left_out(read):
    found = read("a.txt", "one\n \ntwo\n\nthree\n")
    assert (len(found.items), found.place(2)[-6:]) == (3, "line 5")
    assert found.warnings[0].endswith("line 2 has an empty text, and is left out; likewise 1 other line")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Traffic\nbatch,sequence\n1,8\n"),
        ("a.csv", "input_ids\n1x8\n"),
        ("a.jsonl", '{"shapes": {"input_ids": [1, 8]}}'),
        ("a.txt", '{"shapes": {"input_ids": [1, 8]}}'),
    ],
)
def test_a_shape_log_stays_one(read, name, content):
    assert read(name, content) is None


@pytest.mark.parametrize(
    ("name", "content", "columns", "cause"),
    [
        ("a.txt", "\n \n", (), "has no text in it"),
        ("a.txt", "café".encode("utf-16"), (), "not UTF-8"),
        ("a.txt", "x" * (1 << 20), (), "line 1"),
        ("a.csv", "a,b\nx,y\n", (), "name it with --column"),
        ("a.csv", "a,body\nx,y\n", ("bodi",), "did you mean body"),
        ("a.csv", "id,text\n1,a, b\n", (), "line 2 has 3 cells"),
        ("a.jsonl", '{"text": "a"}\n{"text": 3}', (), "line 2: .* is not a text"),
        ("a.jsonl", '{"text": "a"}\n{"text', (), "line 2 is not JSON"),
        ("a.mp3", "", (), "not a WAV file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(read, name, content, columns, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content, *columns)


def test_a_folder_of_images_is_searched_below_and_its_labels_do_no_harm(tmp_path):
    for name in ("cats/1.JPG", "dogs/2.png", "dogs/._2.png", "labels.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = read_raw(tmp_path, MODEL)
    assert (found.kind, found.items) == ("images", [f"{tmp_path}/cats/1.JPG", f"{tmp_path}/dogs/2.png"])
    (tmp_path / "a.wav").touch()
    with pytest.raises(InputError, match="both images and audio"):
        read_raw(tmp_path, MODEL)
