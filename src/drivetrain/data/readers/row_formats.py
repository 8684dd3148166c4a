"""Recognises the row formats that people have, and brings them to one."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

from drivetrain.data.chat.messages import NO_VIDEO, Message, decoded, flag, messages_of, text_of, transcript
from drivetrain.data.readers.delimited import HEADER_ADVICE
from drivetrain.data.readers.files import Row, column_name
from drivetrain.errors import InputError

# A row with the columns of several formats is read as the first of them.
_FORMATS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"), ("text",))
_ANSWERS = ("completion", "output", "response", "answer")
_QUESTIONS = ("question", "query", "problem")  # these need `data.columns`
_SYSTEM = ("system", "system_prompt", "system_message")
EXTRAS = ("input", "context")
"""The columns whose text joins the prompt."""
ONLY_SFT = "the row has input_ids, but only sft reads tokenised rows"
_FEEDBACK = dict.fromkeys(("good", "thumbs_up", "thumbsup", "up", "like", "desirable", "chosen", "correct"), True)
_FEEDBACK |= dict.fromkeys(("bad", "thumbs_down", "thumbsdown", "down", "dislike", "undesirable", "rejected"), False)
_FEEDBACK |= dict.fromkeys(("-1", "-1.0", "incorrect", "wrong"), False)
_LONG_WORD = 12  # characters
_MEDIA = ("video", "videos", "video_path", "audio", "audios")


class Dropped(InputError):
    """A well-formed row that gives nothing to train on. The message is the reason."""


@dataclass(frozen=True)
class ChatRow:
    """A conversation, with the arguments for its chat template."""

    messages: list[Message]
    first_reply: int = 0  # messages before this one are context only
    template_args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class TextRow:
    """Text that goes through no template."""

    prompt: str
    completion: str = ""
    templated: bool = False  # it is written in the model's template already, so it ends as a turn does


def ends_with_reply(item: ChatRow | TextRow) -> bool:
    return isinstance(item, ChatRow) and bool(item.messages) and item.messages[-1]["role"] == "assistant"


def last_user_turn(chat: ChatRow) -> int | None:
    """The index of the user's last message, if there is one."""
    return max((at for at, message in enumerate(chat.messages) if message["role"] == "user"), default=None)


def rename(row: Row, columns: Mapping[Any, str], ignored: tuple[str, ...] = ()) -> Row:
    """Fills roles from the user's columns. Naming a role also settles which format the row is read as."""
    found = {role: row[column_name(name)] for role, name in columns.items() if column_name(name) in row}
    chosen = [roles for roles in _FORMATS if found.keys() & roles]
    rivals = {role for roles in _FORMATS if chosen and roles not in chosen for role in roles}
    gone = rivals | {column_name(name) for name in (*columns.values(), *ignored)}
    return {name: value for name, value in row.items() if name not in gone} | found


def supervised(row: Row, raw: bool) -> ChatRow | TextRow:
    """What `sft` trains on in a row of any format. `raw` keeps string prompts and replies out of the chat template."""
    if column := _first(row, "messages", "conversations"):
        start = _start(row, raw, column)
        answer = _first(row, *_ANSWERS)
        return _answered(row, column, answer, raw) if answer and not ends_with_reply(start) else start
    for question, own in (("prompt", "completion"), ("instruction", "output")):
        if _has(row, question) and _has(row, own):
            return _answered(row, question, own, raw)
    if (asked := _first(row, "prompt", "instruction")) and (answer := _first(row, *_ANSWERS)):
        return _answered(row, asked, answer, raw)
    if _is_plain_text(row):
        _check_media(row)
        _check_question(row, "text")
        return TextRow("", text_of(row["text"], "text"))
    raise _unknown(row, "messages, conversations, prompt and completion, instruction and output, or only text")


def is_tokenized(row: Row) -> bool:
    """Whether a row is trained on its `input_ids`. One that also has text in a known format is trained on that."""
    if row.get("input_ids") in (None, ""):
        return False
    is_answered = _first(row, "prompt", "instruction") and _first(row, *_ANSWERS)
    return not (_first(row, "messages", "conversations") or is_answered or _is_plain_text(row))


def _is_plain_text(row: Row) -> bool:
    return _has(row, "text") and not (_first(row, *_QUESTIONS, *EXTRAS) and _first(row, *_ANSWERS))


def check_wanted(row: Row, labelled: bool) -> None:
    """Drops a row that is marked as bad. Unless the user has `labelled` the column, a 0 in it may be a class."""
    check_weight(row)
    for name in ("label", "kto_tag"):
        if (said := str(row.get(name)).strip().lower()) in ("", "none"):
            continue
        wanted, is_feedback = _FEEDBACK.get(said, flag(said)), labelled or name == "kto_tag"
        if wanted is None and is_feedback:
            raise InputError(f"{name} is {row[name]!r:.40}, which says neither good nor bad; make it true or false")
        if wanted is False and not is_feedback and said != "false":
            raise InputError(
                f"label is {row[name]!r}, which may mark a bad reply or be a class. To drop such rows, set "
                "data.columns.label to label; to train on them, set data.ignore to label"
            )
        if wanted is False:
            raise Dropped(f"its {name} marks the reply as bad")
        if wanted:
            _ = row[name]  # it has been read


def feedback(row: Row) -> bool:
    """Whether a row marks its reply as good or as bad."""
    if not (name := _first(row, "label", "kto_tag")) or row[name] == "":
        raise _unknown(row, "a label that says whether the reply is good, or chosen and rejected")
    said = str(row[name]).strip().lower()
    if (wanted := _FEEDBACK.get(said, flag(said))) is None:
        raise InputError(f"{name} is {row[name]!r:.40}, which says neither good nor bad; make it true or false")
    return wanted


def is_pair(row: Row) -> bool:
    return _has(row, "chosen") and _has(row, "rejected")


def check_weight(row: Row) -> None:
    """Drops a row whose weight is 0. A row is either trained or not, so any weight but 0 and 1 is refused."""
    for name in ("weight", "loss_mask", "loss_weight"):
        if row.get(name) in (None, ""):
            continue
        if (wanted := flag(row[name])) is None:
            raise InputError(
                f"{name} is {row[name]!r:.40}, but a row is either trained or not: make it 0 or 1, "
                f"give single messages a weight, or set data.ignore to {name}"
            )
        if not wanted:
            raise Dropped(f"its {name} marks the reply as bad")


def pair(row: Row, raw: bool) -> tuple[ChatRow | TextRow, ChatRow | TextRow]:
    """The chosen and the rejected side of a row, each with the prompt."""
    if not is_pair(row):
        raise _unknown(row, "chosen and rejected")
    sides = row["chosen"], row["rejected"]
    if all(isinstance(side, list) for side in sides):
        chosen, rejected = messages_of(sides[0], "chosen"), messages_of(sides[1], "rejected")
        if chosen and rejected and "assistant" not in (chosen[0]["role"], rejected[0]["role"]):
            return _whole_conversations(row, chosen, rejected, InputError)
    one, other = (transcript(side) if isinstance(side, str) and not raw else None for side in sides)
    if one and other:
        return _whole_conversations(row, one, other, Dropped)  # HH has a few that part at a human's turn
    if column := _prompt_column(row) or _first(row, *EXTRAS):
        return _answered(row, column, "chosen", raw), _answered(row, column, "rejected", raw)
    if not all(isinstance(side, str) for side in sides):
        raise InputError("the pair has no prompt, and chosen and rejected do not start with one")
    # Whole transcripts. The split falls before a word, so that both sides keep their usual tokens.
    start = os.path.commonprefix(sides)  # noqa: RUF071 - these are not paths
    start = start[: max(start.rfind(" "), start.rfind("\n"), 0)] or start
    if not start or row.keys() & set(_QUESTIONS):
        raise _unknown(row, "a prompt, or chosen and rejected with a common start")
    _check_media(row)
    return TextRow(start, sides[0][len(start) :]), TextRow(start, sides[1][len(start) :])


def win_rate(row: Row) -> float | None:
    """How often the chosen reply wins, if the row says."""
    if not (name := _first(row, "win_rate", "winrates")) or (given := row[name]) == "":  # the second is Trans-Zero's
        return None
    try:  # below 1, a comma can only be a decimal one
        if 0 <= (rate := float(given.replace(",", ".") if isinstance(given, str) else given)) <= 1:
            return rate
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"win_rate must be a number from 0 to 1, not {given!r:.60}")


def prompt(row: Row, raw: bool) -> ChatRow | TextRow:
    """What to generate from. A whole conversation loses its last reply."""
    if (column := _prompt_column(row)) is None:
        wanted = "a prompt, messages or an instruction"
        raise InputError(f"the row has {', '.join(row):.300}, but needs {wanted}; {HEADER_ADVICE}")
    start = _start(row, raw, column)
    if column != "prompt" and isinstance(start, ChatRow) and ends_with_reply(start):
        return replace(start, messages=start.messages[:-1])
    return start


def any_prompt(row: Row, raw: bool) -> ChatRow | TextRow:
    """What to generate from, in a row of any format. A pair gives what its sides share, and plain text is continued."""
    if is_pair(row):
        side = pair(row, raw)[0]
        if isinstance(side, TextRow):
            return TextRow(side.prompt)
        return replace(side, messages=side.messages[: side.first_reply])
    if _prompt_column(row):
        return prompt(row, raw)
    if _has(row, "text"):
        _check_media(row)
        return TextRow(text_of(row["text"], "text"))
    raise _unknown(row, "a prompt, messages, conversations, an instruction, chosen and rejected, or text")


def _start(row: Row, raw: bool, column: str) -> ChatRow | TextRow:
    """A column's text or messages, with the row's system message, further input and tools."""
    _check_media(row)
    if column in ("messages", "conversations") or isinstance(row[column], list | dict):
        return _chat(row, messages_of(decoded(row[column], column), column))
    text = text_of(row[column], column)
    if not raw and (turns := transcript(text)) and not turns[-1]["content"]:
        return _chat(row, turns[:-1])
    joined = (*EXTRAS, *_QUESTIONS) if column == "instruction" else EXTRAS
    for name in (name for name in joined if name != column and _has(row, name)):
        extra, alpaca = _extra(row, name), (column, name) == ("instruction", "input")
        if extra and (alpaca or not contains_value(text, extra)):
            text += f"\n\n{extra}"
    history = _history(row)
    if raw and not history:
        system, text = _system(row), f"{text}\n\n" if column == "instruction" else text
        if tools_of(row):
            raise Dropped("it has tools, which only a chat template can show")
        return TextRow(f"{system}\n\n{text}" if system else text)
    return _chat(row, [*history, {"role": "user", "content": text}])


def contains_value(text: str, part: str) -> bool:
    """Whether a text holds a column's value already. One short word can be in it by chance."""
    part = part.strip()
    return text.rstrip().endswith(part) or (part in text and (" " in part or len(part) >= _LONG_WORD))


def _check_question(row: Row, column: str) -> None:
    """Refuses a row whose answer would be trained without its question, which is in a column that is not read."""
    if not isinstance(row[column], str) or sum(_has(row, name) for name in _ANSWERS) > 1:
        return  # with two answers, the other question has its own
    for name in ("prompt", "instruction", *_QUESTIONS):
        if isinstance(asked := row.get(name), str) and asked.strip() not in row[column]:
            roles = "prompt and completion" if column == "text" else "instruction and input"
            raise InputError(
                f"{name} is not part of {column}, so the model would not see it; "
                f"give the two the roles {roles} in data.columns, or set data.ignore to {name}"
            )


def _chat(row: Row, messages: list[Message]) -> ChatRow:
    """Messages with the row's system message, template arguments and tools."""
    if (system := _system(row)) and not (messages and messages[0]["role"] in ("system", "developer")):
        messages = [{"role": "system", "content": system}, *messages]
    for name in (name for name in EXTRAS if _has(row, name) and row[name] != ""):
        if not any(_extra(row, name).strip() in message["content"] for message in messages):
            raise InputError(f"{name} is in none of the messages; put it in one, or set data.ignore to {name}")
    arguments = decoded(row["chat_template_kwargs"], "chat_template_kwargs") if "chat_template_kwargs" in row else {}
    arguments = arguments or {}
    if not isinstance(arguments, dict):
        raise InputError("chat_template_kwargs must be an object")
    return ChatRow(messages, template_args={**arguments, "tools": tools} if (tools := tools_of(row)) else arguments)


def _system(row: Row) -> str:
    return next((text for name in _SYSTEM if _has(row, name) and (text := text_of(row[name], name))), "")


def _extra(row: Row, name: str) -> str:
    """The text of a column that joins the prompt."""
    if isinstance(row[name], list | dict):
        advice = f"make it text, or set data.ignore to {name}"
        raise InputError(f"{name} is not text, so it cannot join the prompt; {advice}")
    return text_of(row[name], name)


def tools_of(row: Row) -> list[Any]:
    """The tools of a row, or of one of its messages."""
    if not (name := _first(row, "tools", "functions")):
        return []
    if not isinstance(tools := decoded(row[name], name) or [], list):
        raise InputError(f"{name} must be a list")
    return [{"type": "function", "function": each} for each in tools] if name == "functions" else tools


def _check_media(row: Row) -> None:
    if name := next((name for name in _MEDIA if row.get(name)), None):
        raise InputError(f"the row has {name}, {NO_VIDEO}; data.ignore leaves a column out")


def _prompt_column(row: Row) -> str | None:
    return _first(row, "prompt", "messages", "conversations", "instruction")


def _answered(row: Row, question: str, answer: str, raw: bool) -> ChatRow | TextRow:
    """The prompt in the column `question`, with the reply in the column `answer`."""
    structured = isinstance(row[answer], list | dict)
    if question == "prompt":
        _check_question(row, question)
    start = _start(row, raw and not structured, question)
    if isinstance(start, TextRow):
        if not (completion := text_of(row[answer], answer)).strip():
            raise Dropped("the reply is empty")
        return TextRow(start.prompt, completion)
    if structured:
        reply = messages_of(row[answer], answer)
    else:
        reply = [{"role": "assistant", "content": text_of(row[answer], answer)}]
    context = start.messages
    if question != "prompt" and [message["role"] for message in (*context[-1:], *reply[:1])] == ["assistant"] * 2:
        context = context[:-1]  # a whole conversation, beside a pair of replies to its last question
    return replace(start, messages=context + reply, first_reply=len(context))


def _whole_conversations(
    row: Row, chosen: list[Message], rejected: list[Message], error: type[InputError]
) -> tuple[ChatRow, ChatRow]:
    """A pair from two whole conversations, whose shared start is the prompt."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise error("chosen and rejected must be the same conversation up to an assistant's turn")
    _check_media(row)
    context = chosen[:shared]
    if isinstance(row.get("prompt"), list) and context[0]["role"] not in ("system", "developer"):
        context = [each for each in messages_of(row["prompt"], "prompt")[:1] if each["role"] == "system"] + context
    start = _chat(row, context)
    start = replace(start, first_reply=len(start.messages))
    one, other = (replace(start, messages=start.messages + side[shared:]) for side in (chosen, rejected))
    return one, other


def _history(row: Row) -> list[Message]:
    """Alpaca's earlier turns, as pairs of a question and an answer."""
    turns = (decoded(row["history"], "history") if "history" in row else None) or []
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        raise InputError("history must be a list of [question, answer] pairs; data.ignore leaves a column out")
    texts = (text_of(text, "history") for turn in turns for text in turn)
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


def _first(row: Row, *names: str) -> str | None:
    """The first of these columns that the row has."""
    return next((name for name in names if _has(row, name)), None)


def _has(row: Row, name: str) -> bool:
    """Whether a row has a value in a column.

    An empty cell under `messages` is absent; an empty string under `completion` is an empty reply.
    """
    return row.get(name) is not None and (row.get(name) != "" or name not in ("messages", "conversations"))


def _unknown(row: Row, wanted: str) -> InputError:
    """The error for a row in no format that this recipe reads."""
    if row.get("input_ids") not in (None, ""):
        return InputError(f"{ONLY_SFT}, and this recipe needs {wanted}")
    found = ", ".join(name if value is not None else f"{name} (null)" for name, value in row.items())
    advice = f"data.columns renames columns, and {HEADER_ADVICE}"
    return InputError(f"the row has {found:.300}, but needs {wanted}; {advice}")
