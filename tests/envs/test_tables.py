import gzip
import json
import re

import pytest

from sayso import UsageError
from sayso.envs import tables
from sayso.envs.tables import read_rows
from sayso.envs.tasks import built_in_rows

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
        ("a.jsonl.gz", gzip.compress("\r\n".join(JSON_ROWS).encode(), mtime=0)),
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
        ("a.jsonl", '"a"\n{"prompt": "a", "prompt": "b"}', "line 2 has the field 'prompt' twice"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', "line 1 has the column 'prompt' twice"),
        ("a.jsonl", '{"task": {"text": "a"}}', "It has 'task.text'"),
        ("a.csv", "prompt\n[{'role': 'user', 'content': 'a'}]", "line 2 holds messages that are not JSON"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0)[:-4], "cannot be read"),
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
        ("data/absent.parquet", "no such file"),
        ("imdb", "OWNER/NAME"),
        (f"{write('b.txt', 'b')}@test", "neither configs nor splits"),
        (write("a.txt", "four"), "larger than"),
        (7, "give a list"),
        ([], "it is empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_rows(source)


def test_conversations_without_a_column_or_in_a_cell(write):
    talk = [{"role": "user", "content": "Hello, world"}]
    text = json.dumps(talk)
    cell = text.replace('"', '""')
    for source in (
        [talk, talk],
        write("a.jsonl", f"{text}\n{text}\n"),
        write("a.json", f"[{text},\n{text}]"),
    ):
        assert read_rows(source) == [{"prompt": talk}] * 2
    assert read_rows([talk], ("text", "messages")) == [{"messages": talk}]
    assert read_rows(write("a.csv", f'prompt,n\n"{cell}",1')) == [{"prompt": talk, "n": "1"}]


def test_a_built_in_table_stands_for_a_file():
    assert read_rows("sayso:lookup") == built_in_rows("sayso:lookup")


def test_nested_and_renamed_columns(write):
    row = {"Task": {"turns": ["first", "last"]}, "text": "said"}
    assert read_rows([row], "task.turns.0") == [row | {"task.turns.0": "first"}]
    renamed = {"prompt": "task.turns.-1", "completion": "TEXT"}
    wanted = {"Task": row["Task"], "prompt": "last", "completion": "said"}
    assert read_rows([row], "completion", renamed) == [wanted]
    sheet = write("a.csv", "q;a\nhi;ho")
    assert read_rows(sheet, "completion", {"completion": "a"}) == [{"q": "hi", "completion": "ho"}]
    with pytest.raises(UsageError, match=r"row 2 has no column 'task\.turns\.-1'"):
        read_rows([row, row | {"Task": {"turns": []}}], "completion", renamed)


def test_a_column_without_a_name_is_not_left_out_in_silence(write, caplog):
    assert read_rows(write("a.csv", ",prompt\n0,hi\n1,ho\n")) == [{"prompt": "hi"}, {"prompt": "ho"}]
    assert caplog.messages == ["Column 1 of a.csv has no name, so it is not read."]


@pytest.fixture
def datasets(tmp_path_factory, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


@pytest.mark.slow
def test_datasets_tables_and_saved_folders(datasets, tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk(tmp_path)
    assert read_rows(table) == read_rows(tmp_path) == read_rows(tmp_path / "train") == ROWS
    assert read_rows(f"{tmp_path}@test") == ROWS[:1]
    for ending, message in [("@tset", "Did you mean 'test'"), (":a", "no configs"), ("/test@a", "no splits")]:
        with pytest.raises(UsageError, match=message):
            read_rows(f"{tmp_path}{ending}")


@pytest.mark.slow
def test_arrow_adds_no_field_to_a_message_and_takes_none_away(datasets, tmp_path, monkeypatch):
    def calling(**arguments):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": arguments}]}
        return [{"role": "user", "content": "hi"}, call]

    rows = [
        {"prompt": calling(a=1), "tools": [{"name": "f"}], "meta": {"a": 1, "b": None}},
        {"prompt": calling(b="x"), "tools": [{"name": "f", "description": "g"}], "meta": {"a": 2, "b": 3}},
    ]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "a.parquet")
    assert read_rows(table) == read_rows(tmp_path / "a.parquet") == rows

    rows, as_json = [{"prompt": calling(a=None)}], datasets.Features(prompt=datasets.List(datasets.Json()))
    datasets.Dataset.from_list(rows, as_json).to_parquet(tmp_path / "b.parquet")
    assert read_rows(tmp_path / "b.parquet") == rows

    (tmp_path / "cut.parquet").write_bytes((tmp_path / "b.parquet").read_bytes()[:-9])
    monkeypatch.setattr(tables, "MAX_BYTES", 3)
    for name, message in [("cut", "cannot be read as Parquet"), ("a", "larger than")]:
        with pytest.raises(UsageError, match=message):
            read_rows(tmp_path / f"{name}.parquet")


@pytest.mark.slow
def test_a_data_set_by_its_name_config_and_split(datasets, tmp_path, monkeypatch):
    folder = tmp_path / "set"
    for name, rows in {"easy/train": ROWS, "easy/test": ROWS[1:], "hard/dev": ROWS[:1]}.items():
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{name}.parquet")
    configs = [{"config_name": name, "data_dir": name} for name in ("easy", "hard")]
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    load = datasets.load_dataset  # the folder stands in for the Hub's repository
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *a, **k: load(name.replace("me/v1.0", str(folder)), *a, **k)
    )
    for name in ("me/v1.0", folder):
        assert read_rows(f"{name}:easy") == ROWS
        assert read_rows(f"{name}:easy@test") == ROWS[1:]
        assert read_rows(f"{name}:easy@train[:1]") == read_rows(f"{name}:hard") == ROWS[:1]
    digests = [tables.rows_digest(f"me/v1.0:{part}") for part in ("easy@train[:1]", "hard", "easy@test")]
    assert digests[0] == digests[1] != digests[2]
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("me/v1.0", r"'easy', 'hard'.*me/v1\.0:CONFIG"),
        ("me/v1.0:medium", "'medium' not found"),
        ("me/v1.0:easy@dev", "Unknown split"),
        ("me/absent", "no such folder, and the Hub's data set cannot be read"),
        (tmp_path / "empty", "this folder cannot be read"),
    ]:
        with pytest.raises(UsageError, match=message):
            read_rows(name)
