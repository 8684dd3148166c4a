"""Files as people save them give the clean file's rows, or an error that names the place."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import drivetrain
from drivetrain import InputError
from drivetrain.config.corpus import CorpusConfig
from drivetrain.config.loading import load_config
from drivetrain.data.corpus.listing import with_listed
from drivetrain.data.readers import files, folders
from drivetrain.data.readers.row_formats import win_rate
from drivetrain.recipes.sft.config import SftConfig
from tests.support import corpora

ROWS = [
    {"prompt": "0012", "completion": "null"},
    {"prompt": "NaN", "completion": "1.10"},
    {"prompt": "one\u2028two\u2029three\x85four\x0c", "completion": ' "quoted", with; marks\t'},
    {"prompt": "lines\n\n  indented\r\nwindows\n", "completion": "naïve 日本語 🙂"},
]


def as_jsonl(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def as_csv(rows, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row for _, row in files.read_rows(folder / name)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", as_jsonl(ROWS)),
        ("a.JSONL", "\r\n" + as_jsonl(ROWS, "\r\n \r\n")),
        ("a.ndjson", as_jsonl(ROWS).rstrip("\n")),
        ("a.jsonl", as_jsonl(ROWS[:2]) + "\ufeff" + as_jsonl(ROWS[2:])),
        ("a.json", json.dumps(ROWS, ensure_ascii=False)),
        ("a.Json", json.dumps(ROWS, indent=2).replace("\n", "\r\n")),
        ("a.json", as_jsonl(ROWS)),
        ("a.csv", as_csv(ROWS)),
        ("a.CSV", "\r\n" + as_csv(ROWS, quoting=csv.QUOTE_ALL) + ",\r\n\r\n"),
        ("a.csv", as_csv(ROWS, delimiter=";")),
        ("a.tsv", as_csv(ROWS, delimiter="\t")),
        ("a.csv", as_csv(ROWS).replace("prompt,completion", " Prompt,COMPLETION ")),
        ("a.csv", as_csv(ROWS, quoting=csv.QUOTE_ALL).replace('","', '", "')),
        ("a.csv", "sep=|\r\n" + as_csv(ROWS, delimiter="|")),
        ("a.csv", "\nSEP=;;\n" + as_csv(ROWS, delimiter=";")),
        ("a.json", as_jsonl(ROWS[:2]) + "\ufeff" + json.dumps(ROWS[2], indent=1) + as_jsonl(ROWS[3:])),
        ("a.csv", as_csv([{"": index, **row} for index, row in enumerate(ROWS)])),
    ],
)
def test_text_files_read_faithfully(tmp_path, name, content, mark):
    assert read(tmp_path, name, mark + content) == ROWS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0")), min_size=1, max_size=4))
def test_any_text_survives_every_format(tmp_path_factory, texts):
    folder, rows = tmp_path_factory.getbasetemp(), [{"prompt": "p", "completion": text} for text in texts]
    assert read(folder, "a.jsonl", as_jsonl(rows)) == rows
    assert read(folder, "a.json", json.dumps(rows, ensure_ascii=False, indent=1)) == rows
    assert read(folder, "a.csv", as_csv(rows)) == rows


@given(st.text('[]{},:" \n1a', max_size=14) | st.lists(st.sampled_from(["[", "]", ",", '{"a":1}', " "])).map("".join))
def test_the_array_reader_accepts_what_json_does(tmp_path_factory, text):
    text = "[" + text
    try:
        expected = json.loads(text)
        expected = [row for row in expected if row] if all(isinstance(row, dict) for row in expected) else None
    except ValueError:
        expected = None
    try:
        found = read(tmp_path_factory.getbasetemp(), "a.json", text)
    except InputError:
        found = None
    assert found == expected


def test_parquet_invents_no_keys(tmp_path):
    calls = [{"name": "add", "arguments": {"a": 1}}, {"name": "find", "arguments": {"city": "Oslo"}}]
    rows = [
        {"messages": [{"role": "user", "content": "0012"}, {"role": "assistant", "tool_calls": [c]}]} for c in calls
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.PARQUET")
    assert [row for _, row in files.read_rows(tmp_path / "a.PARQUET")] == rows


def test_arguments_of_mixed_types_keep_them(tmp_path):
    rows = [{"arguments": {"x": value}} for value in (1, "1", 1.5, None, [1], {"y": True}, 2**70)]
    assert json.dumps(read(tmp_path, "a.jsonl", as_jsonl(rows))) == json.dumps(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', r"a\.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"a": "\u2028"}\n"text"\n', r"a\.jsonl:2: expected an object"),
        ("a.jsonl", '[\n{"a": 1}\n]', "belongs in a .json file"),
        ("a.jsonl", "[" * 200_000, r"a\.jsonl:1: the JSON is nested too deeply"),
        ("a.jsonl", b'{"a": 1}\n{"a": "caf\xe9"}\n', r"a\.jsonl:2: this is not UTF-8"),
        ("a.jsonl", as_jsonl(ROWS).encode("utf-16"), "not UTF-8.* UTF-16"),
        ("a.tsv", as_csv(ROWS, delimiter="\t").encode("utf-16-le"), "not UTF-8.* UTF-16"),
        ("a.jsonl", json.dumps(ROWS[0], indent=1), "several lines belongs in a .json file"),
        ("a.jsonl", '```json\n{"a": 1}\n```', "remove the Markdown fence"),
        ("a.jsonl", '{"a": 1},\n{"a": 2}', "remove the last comma"),
        ("a.jsonl", "{'a': 1}", "double quotes"),
        ("a.json", '// mine\n[{"a": 1}]', "JSON has no comments"),
        ("a.json", '[{"a": 1},\n]', "remove the last comma"),
        ("a.csv", "My prompts\n\na,b\n1,2\n", r"a\.csv:3: .*\(My prompts\).* needs a header row"),
        ("a.tsv", 'a\tb\n"cut ""short""', r"a\.tsv:2: not valid CSV"),
        ("a.json", '[\n{"a": 1},\n{"a": 2}\n{"a": 3}]', r"a\.json:4: not valid JSON"),
        ("a.json", '[\n{"a": 1},\n\n7]', r"a\.json:4: expected an object"),
        ("a.json", '[{"a": 1},', "not valid JSON"),
        ("a.csv", 'a,b\n"two\nlines",x\n1,2,3\n', r"a\.csv:4: 3 cells under a header of 2"),
        ("a.csv", "a,b\n1\n", r"a\.csv:2: 1 cells"),
        ("a.csv", 'a,b\n1,2\n3,"open\n4,5\n', r"a\.csv:3: not valid CSV"),
        ("a.csv", "a,a\n1,2\n", "the same name"),
        ("a.csv", "a,A\n1,2\n", "the same name"),
        ("a.parquet", "not parquet", "not a readable Parquet file"),
        ("a.xlsx", "", "cannot read this kind of file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named_with_their_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_tsv_without_quoting_keeps_all_its_quotes(tmp_path, capsys):
    rows = [{"a": '"Yes"', "b": 'a 5" disk'}, {"a": '"No," she said', "b": '"'}]
    assert read(tmp_path, "a.tsv", "a\tb\n" + "".join(f"{row['a']}\t{row['b']}\n" for row in rows)) == rows
    assert "a.tsv:3: text follows a closing quote" in capsys.readouterr().err


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
def test_a_title_and_a_repeated_header_are_no_text(model, tmp_path, recipe):
    def examples(content):
        (path := tmp_path / f"{len(content)}.csv").write_text(content)
        own = {"data.cache": tmp_path, "data.max_length": 2} if recipe == "pretrain" else {}
        return drivetrain.inspect(recipe, {"model.source": model, "data.train": path}, own, count=99)

    assert examples("My texts,\n,\nid,text\n1,the cat\nid,text\n2,a dog\n") == examples("text\nthe cat\na dog\n")


@pytest.mark.parametrize("recipe", ["sft", "pretrain", "selfplay"])
@pytest.mark.parametrize(("name", "message"), [("~no such user/a", "unknown user"), ("a" * 300, "name too long")])
def test_an_impossible_path_is_named(model, recipe, name, message):
    with pytest.raises(InputError, match=message):
        drivetrain.inspect(recipe, {"model.source": model, "data.train": name})


def test_a_win_rate_may_have_a_decimal_comma():
    assert win_rate({"win_rate": "0,75"}) == 0.75


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[optim]\nlr = 1".encode("utf-16"), "UTF-16"),
        ("[optim]\nlr = 1".encode("utf-16-le"), "UTF-16"),
        (b'[data]\r\ntrain = "C:\\Users\\a.csv"\r\n', r'in: train = "C:.*goes in single quotes'),
        (b"```toml\n[optim]\n", "line 1, column 1.*```toml"),
    ],
)
def test_a_config_file_s_fault_is_named(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_config(SftConfig, tmp_path / "a.toml")


@pytest.mark.parametrize("start", ["// mine\n", "# mine\n", "```json\n", "/* mine */"])
def test_a_json_blend_is_never_read_as_prefixes(tmp_path, start):
    (tmp_path / "blend").write_text(start + '{"train": "web"}')
    with pytest.raises(InputError, match="not valid JSON"):
        with_listed(CorpusConfig(blend=str(tmp_path / "blend")))


def test_settings_for_text_are_not_ignored_in_silence(tmp_path, cli):
    config = {"model.source": corpora.shape_folder(tmp_path / "shape"), "data.max_length": 8, "data.cache": tmp_path}
    config |= {"data.train": corpora.write(tmp_path / "a", corpora.documents(9))}
    assert "ignores" not in cli("inspect", "pretrain", config)[2]
    said = cli("inspect", "pretrain", config, {"data.documents": "line", "data.columns.text": "body"})[2]
    assert "tokenised already, so it ignores data.documents and data.columns" in said


def test_a_folder_gives_its_visible_data_files_in_order(tmp_path):
    for name in ("b.csv", "a.JSONL", "sub/c.json", "notes.md", "._a.jsonl", ".ipynb_checkpoints/a.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert folders.data_files(tmp_path) == [tmp_path / name for name in ("a.JSONL", "b.csv", "sub/c.json")]
