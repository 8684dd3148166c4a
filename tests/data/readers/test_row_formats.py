"""What a row says reaches the model as it is meant, or the row is dropped and counted, or the command refuses."""

import bz2
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import drivetrain
from drivetrain import InputError
from drivetrain.data.readers import splits
from tests.support import tiny

PLAIN = (  # it knows four roles, shows only a call where there is one, and has no place for tools or reasoning
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|im_start|>{{ m.role }}\n"
    "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GOOD = {"prompt": "q", "completion": "r"}
CALL = {"name": "tide", "arguments": '{"port": "north"}'}


def user(text):
    return {"role": "user", "content": text}


def reply(text, **rest):
    return {"role": "assistant", "content": text, **rest}


@pytest.fixture
def seen(model, tmp_path, caplog):
    """The examples of some rows or of a path, as text with their targets in brackets."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    caplog.set_level("INFO", "drivetrain")

    def text(example):
        marks = [False, *(target is not None for target in example["targets"][:-1])]
        words = [tokenizer.decode([token]) for token in example["tokens"]]
        joined = "".join(f"⟦{word}⟧" if mark else word for word, mark in zip(words, marks, strict=True))
        return joined.replace("⟧⟦", "").replace("<|im_start|>", "<").replace("<|im_end|>", ">").replace("\n", " ")

    def read(rows, recipe="sft", **settings):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        given = {"model.source": model, "model.chat_template": PLAIN, "data": {"train": path, "shuffle": False}}
        found = drivetrain.inspect(recipe, given, {k.replace("__", "."): v for k, v in settings.items()}, count=99)
        return [text(side) for each in found for side in (each.values() if "chosen" in each else [each])]

    return read


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"instruction": "when", "context": "in May", "response": "May"}, "<user when  in May><assistant ⟦May>⟧"),
        ({"prompt": "say", "input": "hi", "completion": "hi"}, "<user say  hi><assistant ⟦hi>⟧"),
        ({"prompt": "say hi", "context": "hi", "answer": "hi", "text": "note"}, "<user say hi><assistant ⟦hi>⟧"),
        ({"prompt": "1 or 0?", "input": "1", "completion": "0"}, "<user 1 or 0?  1><assistant ⟦0>⟧"),
        ({"instruction": "add", "question": "2 and 2", "answer": "4"}, "<user add  2 and 2><assistant ⟦4>⟧"),
        (GOOD | {"instruction": "other", "output": "its own"}, "<user q><assistant ⟦r>⟧"),
        (GOOD | {"system_prompt": "s"}, "<system s><user q><assistant ⟦r>⟧"),
        ({"messages": [user("q")], "completion": "r"}, "<user q><assistant ⟦r>⟧"),
        (
            {"messages": [{"role": "developer", "content": "s"}, user("q"), reply("r")]},
            "<system s><user q><assistant ⟦r>⟧",
        ),
        (
            {"conversations": [{"from": "user", "value": "q"}, {"from": "chatgpt", "value": "r"}]},
            "<user q><assistant ⟦r>⟧",
        ),
        ({"messages": [user([{"type": "text", "value": "q"}]), reply("r")]}, "<user q><assistant ⟦r>⟧"),
        ({"prompt": "q", "completion": "r<|im_end|>"}, "<user q><assistant ⟦r>⟧"),
        (
            {"prompt": "<|im_start|>user\nq<|im_end|><|im_start|>assistant\n", "completion": "r"},
            "<user q><assistant ⟦r>⟧",
        ),
        ({"text": "<|im_start|>user\nq<|im_end|>\n"}, "<⟦user q>⟧"),
        (GOOD | {"label": True, "images": []}, "<user q><assistant ⟦r>⟧"),
        (
            {
                "messages": [
                    user("q"),
                    reply(None, function_call=CALL),
                    {"role": "function", "content": "low"},
                    reply("r"),
                ]
            },
            '<user q><assistant ⟦{"name": "tide", "arguments": {"port": "north"}}>⟧<tool low><assistant ⟦r>⟧',
        ),
    ],
)
def test_a_row_reaches_the_model(seen, row, expected):
    assert seen([row]) == [expected]


@pytest.mark.parametrize(
    "mask",
    [
        {"weight": "0"},
        {"loss": False},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"trainable": "false"},
        {"masked": True},
        {"Weight": 0},
        {"step_loss_mask": 0},
        {"ignore": True},
        {"content": [{"type": "text", "text": "bad", "train": False}]},
    ],
)
def test_a_masked_turn_is_context_only(seen, mask):
    row = {"messages": [user("q"), reply("bad", **mask), user("again"), reply("r", weight=1)]}
    assert seen([row]) == ["<user q><assistant bad><user again><assistant ⟦r>⟧"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (GOOD | {"label": False}, "its label marks the reply as bad"),
        (GOOD | {"kto_tag": "False"}, "its kto_tag marks"),
        (GOOD | {"kto_tag": "thumbs_down"}, "its kto_tag marks"),
        (GOOD | {"weight": 0}, "its weight marks"),
        ({"prompt": "cut", "completion": "<think>\nand then"}, "a think block that never closes"),
        (
            {
                "messages": [
                    {"role": "system", "content": "s", "functions": '[{"name": "tide"}]'},
                    user("q"),
                    reply("r"),
                ]
            },
            "the tools that the chat template leaves out",
        ),
        ({"prompt": "unanswered", "completion": " "}, "an empty reply"),
        ({"prompt": "", "completion": "unasked"}, "an empty prompt"),
        (GOOD | {"functions": [{"name": "tide"}]}, "the tools that the chat template leaves out"),
        (
            {"messages": [user("q"), reply("", tool_calls=[CALL, CALL])]},
            "a tool call that the chat template leaves out",
        ),
        ({"messages": [user("q"), reply("", tool_calls=[CALL | {"arguments": "{port"}])]}, "not valid JSON"),
    ],
)
def test_a_row_is_dropped_and_counted(seen, caplog, row, reason):
    assert seen([row, GOOD]) == ["<user q><assistant ⟦r>⟧"]
    assert "1 used, 0 cut, 1 dropped" in caplog.text and reason in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (GOOD | {"images": ["door.png"]}, "takes only text"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}]), reply("r")]}, "takes only text"),
        *((GOOD | {"label": label}, "data.columns.label") for label in (0, -1, "Bad")),
        (GOOD | {"kto_tag": "so-so"}, "neither good nor bad"),
        (GOOD | {"weight": 0.1}, "data.ignore to weight"),
        (GOOD | {"loss_mask": [0, 1]}, "data.ignore to loss_mask"),
        (GOOD | {"instruction": "in French"}, "instruction is not part of prompt"),
        ({"prompt": "2 and 2", "text": "4"}, "prompt is not part of text"),
        ({"prompt": "[INST] q [/INST]", "completion": "r"}, "data.raw"),
        ({"prompt": "<|im_start|>user\nq<|im_end|>", "completion": "r", "system": "kind"}, "has no place"),
        (
            {
                "messages": [
                    user("q"),
                    reply([{"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}]),
                ]
            },
            "only some of its parts are masked",
        ),
        ({"messages": [user("q"), reply("r")], "context": "elsewhere"}, "data.ignore"),
        ({"messages": [user("q"), reply("r", weight=0.5)]}, "either trained or not"),
        ({"question": "q", "answer": "r", "text": "note"}, "data.columns"),
        ({"prompt": "<|user|>q<|assistant|>", "completion": "r"}, "data.raw"),
    ],
)
def test_an_ambiguous_row_is_refused_with_the_setting_that_decides(seen, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl:1: .*{message}"):
        seen([row])


@pytest.mark.parametrize(
    "given",
    [{"args": {"port": "north"}}, {"parameters": {"port": "north"}}, {"arguments": json.dumps(CALL["arguments"])}],
    ids=str,
)
def test_a_call_keeps_its_arguments_however_they_are_written(seen, given):
    rows = [{"messages": [user("q"), reply("", tool_calls=[call])]} for call in (CALL, {"name": "tide"} | given)]
    usual, other = seen(rows)
    assert usual == other and '{"port": "north"}' in usual


def test_those_settings_decide(seen):
    rows = [GOOD | {"label": 0, "context": "c"}, GOOD | {"label": 1}]
    assert seen(rows, data__ignore=["label", "context"]) == ["<user q><assistant ⟦r>⟧"] * 2
    assert len(seen(rows, data__columns={"label": "label"})) == 1
    with pytest.raises(InputError, match="only for the rewards"):
        seen(rows, "online", reward__function="no_stop_penalty")
    asked = {"reward__function": "no_stop_penalty", "data__max_rows": 1}
    assert seen(rows, "online", **asked, data__columns={"input": "context"}) == ["<user q  c><assistant "]
    assert seen(rows, "online", **asked, data__ignore="context") == ["<user q><assistant "]


def test_what_is_left_out_is_said_once(seen, caplog):
    rows = [{"messages": [user("q"), reply("beside", tool_calls=[CALL], thinking="hm", mood=1)], "source": "web"}] * 2
    assert len(seen(rows)) == 2
    for words in (
        "columns that nothing reads: source",
        "messages that nothing reads: mood",
        "2 rows with reasoning",
        "2 rows with text beside",
    ):
        assert caplog.text.count(words) == 1


def test_a_think_block_that_the_prompt_opens_is_filled_and_closed(seen):
    template = PLAIN.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n{% endif", "assistant\n<think>\n{% endif"
    )
    rows = [
        {"messages": [user("q"), each]}
        for each in (reply("<think>\nhm\n</think>\nr"), reply("r"), reply("r", reasoning="hm"))
    ]
    found = [text.partition("<think> ")[2] for text in seen(rows, model__chat_template=template)]
    assert found == ["⟦hm </think> r>⟧", "⟦ </think>  r>⟧", "⟦hm </think>  r>⟧"]


def test_pairs(seen, caplog):
    talk, asked = (
        "\n\nHuman: hi\n\nAssistant: ho\n\nHuman: q\n\nAssistant:",
        "<user hi><assistant ho><user q><assistant ",
    )
    for row in (
        {"chosen": f"{talk} I can", "rejected": f"{talk} I won't"},
        {"prompt": talk, "chosen": "I can", "rejected": "I won't"},
    ):
        assert seen([row], "dpo") == [f"{asked}⟦I can>⟧", f"{asked}⟦I won't>⟧"]
        assert "Human" in seen([row], "dpo", data__raw=True)[0]
    sides, expected = (
        {"chosen": "a b<|im_end|>", "rejected": "a c"},
        ["<user q><assistant ⟦a b>⟧", "<user q><assistant ⟦a c>⟧"],
    )
    assert seen([sides | {"context": "q"}], "dpo") == expected
    assert seen([sides | {"prompt": "<|im_start|>user\nq<|im_end|><|im_start|>assistant\n"}], "dpo") == expected
    assert seen([sides | {"messages": [user("q"), reply("a b")]}], "dpo") == expected
    assert seen([{"chosen": "User: q\nAssistant: a b", "rejected": "User: q\nAssistant: a c"}], "dpo") == expected
    whole = {side: [user("q"), reply(text)] for side, text in sides.items()}
    briefed = whole | {"prompt": [{"role": "system", "content": "s"}, user("q")]}
    assert seen([briefed, whole | {"weight": 0}], "dpo") == [f"<system s>{each}" for each in expected]
    long = {"prompt": "q", "chosen": "a " * 40 + "b", "rejected": "a " * 40 + "c"}
    assert len(seen([long, sides | {"prompt": "q"}], "dpo", data__max_length=30)) == 2
    assert "chosen and rejected are the same once they are cut" in caplog.text


def test_by_default_an_example_stays_within_the_context(model, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "long.jsonl", [{"text": "a cat " * 900}])
    (example,) = drivetrain.inspect("sft", {"model.source": model, "data.train": rows})
    assert len(example["tokens"]) == 512
    (sample,) = drivetrain.inspect(
        "pretrain", {"model.source": model, "data": {"train": rows, "cache": tmp_path}}, count=1
    )
    assert len(sample["tokens"]) == 512
    longer = {"model.source": model, "data": {"train": rows, "max_length": 600}, "run.dir": tmp_path / "run"}
    assert json.loads((drivetrain.sft(longer).model / "config.json").read_text())["max_position_embeddings"] == 600


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("prompt,completion\ncafé,r\n", "utf-16"),
        ("prompt,completion\r\ncafé,r\r\n", "cp1252"),
        ("Answers, March\n\nPrompt,Completion\ncafé,r\n", "utf-8"),
        ("Training data, text\n\nprompt,completion\ncafé,r\n", "utf-8"),
        ("Export,v2\nprompt,completion\nExport,v2\nprompt,completion\ncafé,r\n", "utf-8"),
        ("""prompt,completion\n"[{'role': 'user', 'content': 'café'}]",r\n""", "utf-8"),
        ('prompt,completion\ncafé,"[{""role"": ""assistant"", ""content"": ""r""}]"\n', "utf-8"),
        ("Answers\nexported today;;\nprompt;completion\ncafé;r\n", "utf-8"),
        ("prompt,completion\nunanswered,\n\ufeffCompletion,Prompt\nr,café\n", "utf-8"),
    ],
)
def test_a_csv_as_people_save_it(seen, tmp_path, content, encoding):
    (path := tmp_path / "rows.csv").write_bytes(content.encode(encoding))
    assert seen(path, data__encoding=encoding) == seen([{"prompt": "café", "completion": "r"}])
    if encoding != "utf-8":
        with pytest.raises(InputError, match=r"set data\.encoding"):
            seen(path)


def test_two_lines_of_a_tsv_never_become_one_row_in_silence(seen, tmp_path):
    (path := tmp_path / "rows.tsv").write_text('prompt\tcompletion\nq\t"r\nlength\t2"\n')
    with pytest.raises(InputError, match=r"rows\.tsv:2: a quote here closes only on line 3"):
        seen(path)
    path.write_text('prompt\tcompletion\nq\t"r\ns"\n')
    assert seen(path) == ["<user q><assistant ⟦r s>⟧"]


def write_named(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(folder / name, [{"text": name}])
    return folder


def test_a_folder_gives_its_training_split_and_names_the_rest(seen, model, tmp_path, caplog):
    folder = write_named(tmp_path / "data", "train.jsonl", "Test.jsonl", "dev.jsonl", "notes.xlsx")
    (folder / "train-2.jsonl.bz2").write_bytes(bz2.compress(b'{"text": "zipped"}'))
    (folder / "linked").symlink_to(write_named(tmp_path / "elsewhere", "train-3.jsonl"))
    (folder / "loop").symlink_to(folder)
    assert len(seen(folder)) == 3
    assert "'train': Test.jsonl, dev.jsonl" in caplog.text and "of another kind: notes.xlsx" in caplog.text
    settings = {"model.source": model, "data": {"train": folder, "max_length": 4, "cache": tmp_path / "cache"}}
    assert drivetrain.inspect("pretrain", settings)
    assert "Tokenised train-3.jsonl, train-2.jsonl.bz2, train.jsonl:" in caplog.text


@pytest.mark.parametrize(
    ("trained", "held"),
    [
        ("train/a", "test b"),
        ("train", "holdout"),
        ("training_data/train", "training_data/valid training_data/test"),
        ("train", "train_val train_eval"),
        ("trainset", "valset testset"),
        ("chat-training-train", "chat-training-test"),
        ("cats dog-training", ""),
        ("contest protest", ""),
    ],
)
def test_held_out_files_are_never_trained_on(seen, tmp_path, trained, held):
    folder = write_named(tmp_path / "data", *(f"{name}.jsonl" for name in f"{trained} {held}".split()))
    assert seen(folder) == seen([{"text": f"{name}.jsonl"} for name in trained.split()])


def test_a_saved_dataset_is_read_without_its_caches(seen, tmp_path):
    datasets = pytest.importorskip("datasets")
    parts = {"train": datasets.Dataset.from_list([GOOD]), "test": datasets.Dataset.from_list([GOOD | {"prompt": "t"}])}
    datasets.DatasetDict(parts).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"prompt": "mapped"})
    assert seen(tmp_path / "saved") == seen(tmp_path / "saved/train") == ["<user q><assistant ⟦r>⟧"]


def test_a_run_folder_is_never_data(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    drivetrain.sft(config, {"data.train": ".", "run.stop_at": 1})
    assert drivetrain.sft(config, {"data.train": "."}).step == 3


def test_training_rows_that_are_in_the_validation_data_are_counted(seen, tmp_path, caplog):
    seen([GOOD, GOOD, GOOD | {"prompt": "other"}], data__valid=tiny.write_jsonl(tmp_path / "valid.jsonl", [GOOD]))
    assert "2 training rows also in the validation data" in caplog.text


WORDS = st.sampled_from(["train", "test", "dev", "data", "contest", "my_train", "val1", "train-00000-of-00001", "a"])


@given(
    st.sets(
        st.lists(WORDS, min_size=1, max_size=2).map(lambda parts: "/".join(parts) + ".jsonl"), min_size=1, max_size=4
    )
)
def test_the_splits_are_those_that_datasets_finds(tmp_path_factory, names):
    files = pytest.importorskip("datasets.data_files")
    folder = str(write_named(tmp_path_factory.mktemp("splits"), *names))
    found = files.DataFilesDict.from_patterns(files.get_data_patterns(folder), folder)
    expected = {split: sorted(path.removeprefix(f"{folder}/") for path in paths) for split, paths in found.items()}
    assert (splits.named_splits(sorted(names)) or {"train": sorted(names)}) == expected


@pytest.mark.parametrize("pattern", ["data/*", "data/train-*", "data/**", "**/train-*", "*.jsonl", "data/*/*.jsonl"])
def test_a_card_s_patterns_match_what_they_do_in_datasets(tmp_path, pattern):
    files = pytest.importorskip("datasets.data_files")
    names = ["a.jsonl", "data/test/train-1.jsonl", "data/train-0.jsonl", "data/train-1.jsonl.gz"]
    card = {"configs": [{"config_name": "default", "data_files": [{"split": "train", "path": pattern}]}]}
    (write_named(tmp_path, *names) / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    expected = sorted(path.removeprefix(f"{tmp_path}/") for path in files.resolve_pattern(pattern, str(tmp_path)))
    assert splits.select_files(names, *splits.card_patterns(tmp_path, "name", None, "train"), "train") == expected
