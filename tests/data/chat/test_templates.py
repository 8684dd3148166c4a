"""The renderer on every chat template that TRL ships: each part of a row reaches the model, or is accounted for."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from drivetrain.data.chat.render import Renderer
from drivetrain.data.readers import row_formats
from drivetrain.errors import InputError

TRL = find_spec("trl")
TEMPLATES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
CONTROL = re.compile(r"<\|[^<>\s'+]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def call(name):
    return {"id": name[:9], "type": "function", "function": {"name": name, "arguments": f'{{"city": "ARG{name}"}}'}}


def said(role, content, **rest):
    return {"role": role, "content": content, **rest}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "LISTED", "description": "Weather", "parameters": CITY}}]
ASKED = said("user", "ASK1")
# Each has its row, what the last reply must see, and what must be a target.
ROWS = {
    "turns": (
        {
            "messages": [
                said("developer", "RULE"),
                ASKED,
                said("assistant", "SAY1"),
                said("user", "ASK2"),
                said("assistant", "SAY2"),
            ]
        },
        ["RULE", "ASK1", "SAY1", "ASK2"],
        ["SAY1", "SAY2"],
    ),
    "inline": (
        {"messages": [ASKED, said("assistant", "<think>\nTHOUGHT\n</think>\n\nSAY1")]},
        ["ASK1"],
        ["THOUGHT", "SAY1"],
    ),
    "field": ({"messages": [ASKED, said("assistant", "SAY1", reasoning="THOUGHT")]}, ["ASK1"], ["THOUGHT", "SAY1"]),
    "tools": (
        {
            "messages": [
                ASKED,
                said("assistant", "BESIDE", tool_calls=[call("FIRSTCALL")]),
                said("tool", "RESULT", tool_call_id="FIRSTCALL", name="FIRSTCALL"),
                said("assistant", "SAY1"),
            ],
            "tools": TOOLS,
        },
        ["LISTED", "ASK1", "ARGFIRSTCALL", "RESULT"],
        ["BESIDE", "ARGFIRSTCALL", "SAY1"],
    ),
    "parallel": (
        {
            "messages": [
                ASKED,
                said("assistant", None, tool_calls=[call("FIRSTCALL"), call("OTHERCALL")], thinking="THOUGHT"),
            ]
        },
        ["ASK1"],
        ["THOUGHT", "ARGFIRSTCALL", "ARGOTHERCALL"],
    ),
}


def renderer_of(path):
    template, alphabet = path.read_text("utf-8"), pre_tokenizers.ByteLevel.alphabet()
    backend = Tokenizer(models.BPE({letter: index for index, letter in enumerate(sorted(alphabet))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.add_tokens(sorted(set(CONTROL.findall(template))), special_tokens=True)
    return Renderer(tokenizer, len(tokenizer), {})


def outcome(renderer, name):
    """How the row fared. It fails where a part is lost with no word of it."""
    row, context, targets = ROWS[name]
    remarks = set()
    try:
        turns = list(renderer.replies(row_formats.supervised(row, False), False, remarks))
    except InputError as error:
        assert "the chat template" in str(error)
        return "refused"
    learned = [renderer.decode(turn.targets[turn.target_positions].tolist()) for turn in turns]
    seen = [renderer.decode(turn.tokens[: turn.target_positions[0] + 1].tolist()) for turn in turns]
    for before, reply in zip(seen, learned, strict=True):
        assert not any(word in reply for word in ("ASK", "RULE", "RESULT", "LISTED")), reply
        assert '\\"city\\"' not in reply and "{'city'" not in reply, reply
        opened = before.rstrip().endswith("<think>") + reply.count("<think>")
        assert opened == reply.count("</think>") <= 1, before[-40:] + reply
        assert reply.count("think>") == reply.count("<think>") + reply.count("</think>"), reply
        if targets[-1] in reply:
            assert all(word in before for word in context), before
    explained = {"THOUGHT": "reasoning", "BESIDE": "text beside"}
    for word in (word for word in targets if not any(word in reply for reply in learned)):
        assert any("not trained" in remark or explained.get(word, "?") in remark for remark in remarks), (word, learned)
    return "remarked" if remarks else "whole"


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * ("_training" in path.stem)) for path in TEMPLATES],
)
def test_each_part_survives_or_is_accounted_for(path):
    renderer = renderer_of(path)
    outcomes = {name: outcome(renderer, name) for name in ROWS}
    print(path.stem, outcomes)
    if path.stem in ("qwen3", "glm4moe", "qwen3_5_think"):  # these can hold everything
        assert set(outcomes.values()) == {"whole"}
