"""A row that the policy replies to for itself."""

from dataclasses import dataclass

from drivetrain.data.chat.messages import Message, with_parts
from drivetrain.data.example import Example
from drivetrain.data.readers.files import Row
from drivetrain.data.readers.row_formats import ChatRow, TextRow


@dataclass(frozen=True, eq=False, kw_only=True)
class Prompt(Example):
    """A prompt to sample replies from.

    It is ordered and inspected as any example is, but its one sequence has no target.
    """

    start: ChatRow | TextRow
    row: Row  # all of its columns, for the rewards
    limit: int  # the longest reply that fits after it

    @property
    def tokens(self) -> list[int]:
        return self.sequences[0].tokens.tolist()

    @property
    def as_given(self) -> str | list[Message]:
        """The prompt as a string if the row gave it as one, and otherwise as messages."""
        if isinstance(self.start, TextRow):
            return self.start.prompt
        if self.images:
            return list(map(with_parts, self.start.messages))
        columns = "prompt", "messages", "conversations", "instruction"
        given = next((name for name in columns if self.row.get(name)), "")
        is_text = given in ("prompt", "instruction") and not isinstance(self.row[given], list | dict)
        return self.start.messages[-1]["content"] if is_text else self.start.messages

    def extras(self) -> str:
        return repr(self.row)
