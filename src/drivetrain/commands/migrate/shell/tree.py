"""The parts of a parsed script."""

from dataclasses import dataclass, field


@dataclass
class Text:
    """Literal text in a word."""

    text: str
    quoted: bool


@dataclass
class Parameter:
    """`${#name[index]:-argument}`, where `prefix` is the `#` or a `!`."""

    name: str
    quoted: bool
    prefix: str = ""
    index: "Word | None" = None
    operator: str = ""
    argument: "Word" = field(default_factory=list)


@dataclass
class Substitution:
    """A command substitution, `$(...)`."""

    body: "Block"
    source: str
    quoted: bool


@dataclass
class Arithmetic:
    """`$((...))`, or as a command `((...))`."""

    expression: "Word"


Word = list[Text | Parameter | Substitution | Arithmetic]


@dataclass
class Assignment:
    """`name[index]=value`, `name+=value` or `name=(values)`."""

    name: str
    index: Word | None
    appends: bool
    values: list[Word]
    is_array: bool


@dataclass
class Command:
    """A simple command."""

    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    redirects: list[tuple[str, Word]] = field(default_factory=list)


@dataclass
class If:
    """An `if`. With `chained`, it stands for `&&` or `||`."""

    line: int
    test: "Block"
    then: "Block"
    otherwise: "Block"
    chained: bool = False


@dataclass
class Not:
    """`! pipeline`"""

    body: "Block"


@dataclass
class Case:
    """A `case`, with the patterns and body of each arm."""

    line: int
    subject: Word
    arms: list[tuple[list[Word], "Block"]]


@dataclass
class For:
    """A loop over words."""

    line: int
    name: str
    items: list[Word]
    body: "Block"


@dataclass
class While:
    """A `while` or `until`, or with a `step` C's kind of `for`."""

    line: int
    test: "Block"
    body: "Block"
    step: "Block" = field(default_factory=list)


@dataclass
class Function:
    """A function's definition."""

    name: str
    body: "Block"


@dataclass
class Group:
    """Commands in braces, or as a subshell in parentheses."""

    body: "Block"
    is_subshell: bool = False


@dataclass
class Pipeline:
    """Commands joined by `|`."""

    commands: "Block"


Node = Command | If | Not | Case | For | While | Function | Group | Pipeline | Arithmetic
Block = list[Node]
