"""Token ids and targets, against what the serving template produces."""

import json
import re
from datetime import datetime
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from drivetrain import InputError
from drivetrain.config.data import DataConfig
from drivetrain.data.chat.render import Renderer
from drivetrain.data.chat.tokenizer import use_chatml
from drivetrain.data.dataset import RowEncoder
from drivetrain.data.readers import row_formats
from drivetrain.data.readers.files import FileRow
from drivetrain.data.readers.row_formats import Dropped
from tests.support import tiny


def user(text):
    return {"role": "user", "content": text}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "sings"}
TURNS = [SYSTEM, user("what cat"), bot("the red cat"), user("why"), bot("it runs")]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "add", "arguments": {"a": 1, "b": "2"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {"properties": {}}}}]


def reader(tokenizer=None, arguments=None, **settings):
    tokenizer = tokenizer or tiny.make_tokenizer()
    return RowEncoder(
        Renderer(tokenizer, len(tokenizer), arguments or {}), DataConfig(train="unused", **settings), 2**20
    )


def shown(reader, example):
    """Each sequence as text, with its targets in brackets."""
    texts = []
    for sequence in example.sequences:
        tokens, at = sequence.tokens.tolist(), sequence.target_positions
        assert sequence.targets[at].tolist() == sequence.tokens[at + 1].tolist()
        pieces = [reader.renderer.decode_after(tokens[:index], [token]) for index, token in enumerate(tokens)]
        text = "".join(f"⟦{piece}⟧" if index - 1 in at else piece for index, piece in enumerate(pieces))
        texts.append(text.replace("⟧⟦", "").replace("<|im_start|>", "<").replace("<|im_end|>", ">"))
    return texts


def show(row, kind="supervised", **settings):
    made = reader(**settings)
    return shown(made, getattr(made, kind)(FileRow(row, row), set()))


def published(name):
    """A real model's template, as TRL ships it, over a tiny vocabulary that has its markers."""
    template = files(pytest.importorskip("trl")).joinpath("chat_templates", f"{name}.jinja").read_text("utf-8")
    markers = re.findall(r"<\|\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]", template)
    tokenizer = tiny.make_tokenizer(template, [*markers, "<s>"])
    tokenizer.bos_token = "<s>"
    return tokenizer


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, user("a\n\nb"), bot("c")]},
        {"messages": json.dumps([SYSTEM, user("a\n\nb"), bot("c"), user("unanswered")]), "prompt": "ignored"},
        {"messages": [user([{"type": "text", "text": "a\n\nb"}]), bot("c", tool_calls=None)], "system": "sings"},
        {"prompt": [SYSTEM, user("a\n\nb")], "completion": [bot("c")]},
        {"prompt": "a\n\nb", "completion": "c", "system": "sings", "messages": None},
        {"instruction": "a", "input": "b", "output": "c", "system": "sings", "text": "ignored"},
        {
            "conversations": [
                {"from": f, "value": v} for f, v in (("system", "sings"), ("human", "a\n\nb"), ("gpt", "c"))
            ]
        },
    ],
)
def test_every_row_format_gives_the_same_example(row):
    assert show(row) == ["<system\nsings>\n<user\na\n\nb>\n<assistant\n⟦c>⟧"]


@pytest.mark.parametrize(
    ("train_on", "expected"),
    [
        (
            "assistant",
            "<system\nsings>\n<user\nwhat cat>\n<assistant\n⟦the red cat>⟧\n<user\nwhy>\n<assistant\n⟦it runs>⟧",
        ),
        ("last", "<system\nsings>\n<user\nwhat cat>\n<assistant\nthe red cat>\n<user\nwhy>\n<assistant\n⟦it runs>⟧"),
        ("all", "<⟦system\nsings>\n<user\nwhat cat>\n<assistant\nthe red cat>\n<user\nwhy>\n<assistant\nit runs>⟧"),
    ],
)
def test_targets_follow_the_setting(train_on, expected):
    assert show({"messages": TURNS}, train_on=train_on) == [expected]


def test_replies_in_a_prompt_or_with_no_weight_are_context():
    last = show({"messages": TURNS}, train_on="last")
    assert show({"prompt": TURNS[:4], "completion": "it runs"}) == last
    assert show({"messages": [*TURNS[:2], bot("the red cat", weight=0), *TURNS[3:]]}) == last
    assert (
        show({"system": "sings", "history": [["what cat", "the red cat"]], "instruction": "why", "output": "it runs"})
        == last
    )


@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("qwen2_5", "<|im_end|>"),
        ("qwen3", "<|im_end|>"),
        ("llama3", "<|eot_id|>"),
        ("llama3_1", "<|eot_id|>"),
        ("llama3_2", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("mistral", "<|endoftext|>"),
        ("mistral_v2", "<|endoftext|>"),
        ("deepseek_r1_distill", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_each_reply_is_trained_after_the_prompt_that_would_generate_it(name, end):
    tokenizer = published(name)
    made = reader(tokenizer, {"enable_thinking": False})
    sequences = made.supervised(FileRow({"messages": TURNS}, {}), set()).sequences
    trained = []
    for sequence in sequences:
        at = sequence.target_positions.tolist()
        starts = [position for position in at if position - 1 not in at]
        ends = [position for position in at if position + 1 not in at]
        trained += [
            (sequence.tokens[: s + 1].tolist(), sequence.targets[s : e + 1]) for s, e in zip(starts, ends, strict=True)
        ]
    for turn, (context, reply) in zip((2, 4), trained, strict=True):
        served = tokenizer.apply_chat_template(TURNS[:turn], add_generation_prompt=True, enable_thinking=False)
        assert context == served["input_ids"] == made.renderer.prompt(row_formats.ChatRow(TURNS[:turn]))
        closing = "</think>\n\n" * tokenizer.decode(context).rstrip().endswith("<think>")
        assert tokenizer.decode(reply).strip() == closing + TURNS[turn]["content"] + end


def test_thinking_that_history_loses_is_still_trained():
    messages = [user("a"), bot("<think>\nhmm\n</think>\n\nb"), user("c"), bot("<think>\nwell\n</think>\n\nd")]
    assert show({"messages": messages}, tokenizer=published("qwen3")) == [
        "<user\na>\n<assistant\n⟦<think>\nhmm\n</think>\n\nb>⟧",
        "<user\na>\n<assistant\nb>\n<user\nc>\n<assistant\n⟦<think>\nwell\n</think>\n\nd>⟧",
    ]


def test_reasoning_is_trained_whole_or_reported():
    row = {"messages": [user("a"), bot("<think>\nwork\n</think>\n\n42")]}
    (found,) = show(row, tokenizer=published("deepseek_r1_distill"))
    assert "<think>\n⟦work\n</think>\n\n42<" in found
    with pytest.raises(Dropped, match="reasoning"):
        show(row, tokenizer=published("qwen3"), arguments={"enable_thinking": False})


@pytest.mark.parametrize("arguments", ['{"a": 1}', {"a": 1}])
@pytest.mark.parametrize("printed", ["arguments | tojson", "arguments"])
def test_tool_arguments_take_the_form_that_the_template_needs(arguments, printed):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"
    template += "{{ c.function." + printed + " }}{% endfor %}<|im_end|>{% endfor %}"
    row = {"messages": [user("a"), bot("", tool_calls=[{"name": "add", "arguments": arguments}])]}
    assert show(row, tokenizer=tiny.make_tokenizer(template)) == ['a>⟦add{"a": 1}>⟧']


def test_a_renamed_column_loses_its_old_role():
    assert show(row_formats.rename({"input": "a", "output": "b"}, {"instruction": "input"})) == [
        "<user\na>\n<assistant\n⟦b>⟧"
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_tool_calls_are_targets_and_their_results_are_not(name):
    tokenizer = published(name)
    messages = [user("sum"), bot(None, tool_calls=[CALL]), {"role": "tool", "content": "RESULT"}, bot("three")]
    made = reader(tokenizer)
    example = made.supervised(FileRow({"messages": messages, "tools": json.dumps(TOOLS)}, {}), set())
    targets = re.findall("⟦(.*?)⟧", "".join(shown(made, example)), re.DOTALL)
    assert ['{"a": 1, "b": "2"}' in targets[0], "three" in targets[1], "RESULT" in "".join(targets)] == [
        True,
        True,
        False,
    ]
    served = tokenizer.apply_chat_template([user("sum"), bot("", tool_calls=[CALL]), *messages[2:]], tools=TOOLS)
    assert tokenizer.decode(example.sequences[-1].tokens) == tokenizer.decode(served["input_ids"]).rstrip()


def test_a_tool_call_that_the_template_hides_is_reported_and_not_trained():
    made, remarks = reader(published("llama3")), set()
    example = made.supervised(
        FileRow({"messages": [user("a"), bot("c"), user("b"), bot(None, tool_calls=[CALL]), user("d"), bot("e")]}, {}),
        remarks,
    )
    assert re.findall("⟦(.*?)⟧", "".join(shown(made, example))) == ["c<|eot_id|>"]
    assert "tool call" in remarks.pop()


def test_the_end_of_a_reply_is_a_target_even_if_it_is_the_padding():
    tokenizer = tiny.make_tokenizer()
    tokenizer.pad_token = "<|im_end|>"
    assert show({"prompt": "a", "completion": "b<|im_end|>c"}, tokenizer=tokenizer) == ["<user\na>\n<assistant\n⟦b>c>⟧"]


def test_a_template_without_an_end_token_gets_the_tokenizer_s():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}.{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    found = show({"prompt": "a", "completion": "cat"}, tokenizer=tiny.make_tokenizer(template))
    assert found == ["user: a.assistant:⟦ cat.<|endoftext|>⟧"]


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize(("prompt", "completion"), [("the", " cat"), ("the ", "cat"), ("the c", "at"), ("a\n", "\nb")])
def test_a_prompt_keeps_its_own_tokens_whatever_follows(sentencepiece, prompt, completion):
    tokenizer = tiny.make_tokenizer(None, sentencepiece=sentencepiece)
    (sequence,) = (
        reader(tokenizer).supervised(FileRow({"prompt": prompt, "completion": completion}, {}), set()).sequences
    )
    assert sequence.tokens[: sequence.target_positions[0] + 1].tolist() == tokenizer.encode(prompt)
    assert tokenizer.decode(sequence.tokens, skip_special_tokens=True).lstrip() == prompt + completion


def test_a_start_token_is_never_doubled():
    tokenizer = tiny.make_tokenizer(None, sentencepiece=True)
    made, start, end = reader(tokenizer), tokenizer.bos_token_id, tokenizer.eos_token_id
    examples = [made.supervised(FileRow({"text": text}, {}), set()) for text in ("the cat", "<s>the cat<|endoftext|>")]
    use_chatml(tokenizer)
    examples.append(reader(tokenizer).supervised(FileRow({"messages": TURNS}, {}), set()))
    for index, example in enumerate(examples):
        tokens = example.sequences[0].tokens.tolist()
        assert (tokens[0], tokens.count(start), tokens.count(end)) == (start, 1, index < 2)


def test_plain_text_and_raw_prompts():
    assert show({"text": "the cat"}) == ["the⟦ cat<|endoftext|>⟧"]
    assert show({"prompt": "the", "completion": " cat"}, raw=True) == ["the⟦ cat<|endoftext|>⟧"]


def test_a_template_s_date_can_be_held_still():
    tokenizer = published("llama3_2")
    renderer = Renderer(tokenizer, len(tokenizer), {}, datetime(2031, 2, 3))
    assert "03 Feb 2031" in tokenizer.decode(renderer.prompt(row_formats.ChatRow([user("a")])))


@pytest.mark.parametrize("limit", range(2, 60, 3))
def test_a_long_example_loses_its_end_and_never_its_prompt(limit):
    (whole,) = reader().supervised(FileRow({"messages": TURNS}, {}), set()).sequences
    kept = [position for position in whole.target_positions if position + 1 < limit]
    if not kept:
        with pytest.raises(Dropped, match="the prompt fills"):
            reader(max_length=limit).supervised(FileRow({"messages": TURNS}, {}), set())
        return
    (cut,) = reader(max_length=limit).supervised(FileRow({"messages": TURNS}, {}), remarks := set()).sequences
    assert cut.target_positions.tolist() == kept
    assert cut.tokens.tolist() == whole.tokens[: kept[-1] + 2].tolist()
    assert remarks == ({f"cut to data.max_length ({limit})"} if limit < len(whole.tokens) else set())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": [user("a")], "chosen": [bot("b")], "rejected": [bot("c")]},
        {"chosen": [user("a"), bot("b")], "rejected": [user("a"), bot("c")]},
        {"prompt": "a", "chosen": [user("a"), bot("b")], "rejected": [user("a"), bot("c")], "messages": TURNS},
        {"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
        {"instruction": "a", "input": "", "chosen": "b", "rejected": "c"},
    ],
)
def test_every_pair_format_gives_the_same_pair(row):
    assert show(row, "pair") == ["<user\na>\n<assistant\n⟦b>⟧", "<user\na>\n<assistant\n⟦c>⟧"]


def test_a_common_start_is_context():
    transcripts = {"chosen": "Q: why A: the river", "rejected": "Q: why A: the red"}
    assert show(transcripts, "pair") == [f"Q: why A: the⟦ {word}<|endoftext|>⟧" for word in ("river", "red")]
    chosen, _ = show({"chosen": TURNS, "rejected": [*TURNS[:4], bot("no")]}, "pair")
    assert [chosen] == show({"messages": TURNS}, train_on="last")


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        ("supervised", {"question": "a", "answer": "b"}, "the row has question, answer, but needs"),
        ("supervised", {"prompt": "a", "completion": None}, r"completion \(null\)"),
        ("supervised", {"prompt": "a", "completion": 1.5}, "completion must be text, not 1.5"),
        ("supervised", {"prompt": "a", "completion": "\ud83d"}, "surrogate"),
        ("supervised", {"messages": "hello"}, "messages must be a list"),
        ("supervised", {"messages": [user("a"), "b"]}, "message 2 of messages: expected an object"),
        ("supervised", {"messages": [user("a"), {"role": "asistant", "content": "b"}]}, "unknown role 'asistant'"),
        ("supervised", {"messages": [user([{"type": "image"}]), bot("b")]}, "takes only text"),
        ("pair", {"prompt": "a", "chosen": "b"}, "needs chosen and rejected"),
        ("pair", {"chosen": "b", "rejected": "c"}, "a common start"),
        ("pair", {"question": "2+2?", "chosen": "It is 4", "rejected": "It is 5"}, "the row has question"),
        ("pair", {"chosen": [user("a"), bot("b")], "rejected": [user("z"), bot("c")]}, "the same conversation"),
        ("rated_pair", {"prompt": "a", "chosen": "b", "rejected": "c", "win_rate": "NaN"}, "from 0 to 1"),
    ],
)
def test_bad_rows_say_what_is_wrong(kind, row, message):
    with pytest.raises(InputError, match=message):
        getattr(reader(), kind)(FileRow(row, row), set())


def test_template_failures_are_input_errors():
    with pytest.raises(InputError, match="no chat template"):
        show({"messages": TURNS}, tokenizer=tiny.make_tokenizer(None))
    with pytest.raises(InputError, match="must alternate"):
        show({"messages": TURNS}, tokenizer=tiny.make_tokenizer("{{ raise_exception('roles must alternate') }}"))


@pytest.mark.hub
def test_gsm8k_equals_smollm_s_template(gsm8k):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOLLM)
    made = reader(tokenizer)
    for line in (gsm8k / "sft.jsonl").read_text("utf-8").split("\n")[:200]:
        row = json.loads(line)
        (sequence,) = made.supervised(FileRow(row, {}), set()).sequences
        assert (
            sequence.tokens.tolist()
            == tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"][:-1]
        )
        assert (
            tokenizer.decode(sequence.targets[sequence.target_positions])
            == row["completion"][0]["content"] + "<|im_end|>"
        )
