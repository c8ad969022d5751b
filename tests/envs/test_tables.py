import re

import pytest

from sayso import UsageError
from sayso.envs import tables
from sayso.envs.tables import read_rows

ROWS = [{"prompt": "Hello, world", "answer": "1"}, {"prompt": "Café", "answer": "2"}]
JSON_ROWS = '{"prompt": "Hello, world", "answer": "1"}', '{"Prompt": "Café", "answer": "2"}'


@pytest.fixture
def write(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'prompt,answer\n"Hello, world",1\nCafé,2'),
        ("a.CSV", "\ufeffPROMPT;answer\r\nHello, world;1\r\n;\r\n\r\nCafé;2\r\n"),
        ("a.csv", 'sep=,\nMy prompts,,\n\n Prompt , answer,\n"Hello, world", 1,\nCafé , 2,\n'),
        ("a.csv", 'Prompt\n\nanswer,prompt\n1,"Hello, world"\n2,Café\n'),
        ("a.tsv", "prompt\tanswer\nHello, world\t1\nCafé\t2\n"),
        ("a.jsonl", "\n\n".join(JSON_ROWS)),
        ("a.json", f"[{', '.join(JSON_ROWS)}]"),
    ],
)
def test_files_as_people_save_them_give_the_same_rows(write, name, text):
    assert read_rows(write(name, text)) == ROWS


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "Hello, world \r\n\r\none\u2028line"),
        ("a.csv", "prompt\nHello, world\none\u2028line\n"),
        ("a.jsonl", '"Hello, world"\n{"prompt": "one\u2028line"}\n'),
    ],
)
def test_text_alone(write, name, text):
    assert read_rows(str(write(name, text))) == [{"prompt": "Hello, world"}, {"prompt": "one\u2028line"}]


def test_a_quoted_cell_spans_lines(write):
    assert read_rows(write("a.csv", 'prompt\r\n"a\r\n""b"""\r\n')) == [{"prompt": 'a\n"b"'}]


def test_alternative_columns_and_values_that_are_lists():
    rows = ["bare", {"Messages": [{"role": "user"}]}]
    assert read_rows(rows, ("text", "messages")) == [{"text": "bare"}, {"messages": [{"role": "user"}]}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "it is empty"),
        ("a.csv", "", "it is empty"),
        ("a.csv", "prompt\n", "it is empty"),
        ("a.csv", "text,answer\nhi,1\n", "no column 'prompt'. Its first line is 'text,answer'"),
        ("a.csv", 'prompt,answer\n"a\nb",1\n,2\n', "line 4 has nothing in its column 'prompt'"),
        ("a.csv", "prompt,answer\nHello, world,1\n", "line 2 has more cells than the header"),
        ("a.csv", 'prompt,answer\n"open,1\nnext,2\n', "line 2 is not valid CSV"),
        ("a.txt", "```\nhi\n```\n", "Markdown fence"),
        ("a.csv", "prompt,answer\nhi,1\nprompt,answer\nho,2\n", "line 3 repeats the header"),
        ("a.csv", "prompt;n\nhi;1\nho;2\n;\nTOTAL;3\n;\n", "line 5 looks like a spreadsheet's total"),
        ("a.csv", "prompt,Prompt\na,b\n", "the column 'prompt' twice"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"text": "b"}', "line 3 has no column 'prompt'. It has 'text'"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2 is not valid JSON"),
        ("a.jsonl", r'"\ud83d\ude00"' + "\n" + r'"cut \ud83d"', r"line 2 holds '\ud83d'"),
        ("a.json", '{\n  "prompts": ["a"]\n}', "give a list of rows"),
        ("a.jsonl", "7", "line 1 must be a string or an object"),
        ("a.txt", "Café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "hi".encode("utf-16-le"), "not UTF-8"),
        ("a.xlsx", "PK", "must end in .txt"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(write, name, content, message):
    with pytest.raises(UsageError, match=re.escape(name) + ": .*" + re.escape(message)):
        read_rows(write(name, content))


def test_sources_that_hold_no_rows(write, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 3)
    for source, message in [
        (tmp_path / "absent.txt", "no such file"),
        (tmp_path, "holds no table"),
        (write("a.txt", "four"), "larger than"),
        (7, "give a list"),
        ([], "it is empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_rows(source)


@pytest.mark.slow
def test_datasets_tables_and_folders(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk(tmp_path)
    assert read_rows(table) == read_rows(tmp_path) == read_rows(tmp_path / "train") == ROWS
