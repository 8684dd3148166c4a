"""The parts of a parsed script."""

from dataclasses import dataclass, field


@dataclass
class Text:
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
    """`$(...)`"""

    body: "Block"
    source: str
    quoted: bool


@dataclass
class Arithmetic:
    """`$((...))`, or as a command `((...))`."""

    expression: "Word"
    quoted: bool = True


Word = list[Text | Parameter | Substitution | Arithmetic]


@dataclass
class Assignment:
    name: str
    index: Word | None
    appends: bool
    values: list[Word]
    is_array: bool


@dataclass
class Command:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    redirects: list[tuple[str, Word]] = field(default_factory=list)


@dataclass
class If:
    """It also stands for `&&` and `||`."""

    line: int
    test: "Block"
    then: "Block"
    otherwise: "Block"
    chained: bool = False


@dataclass
class Not:
    body: "Block"


@dataclass
class Case:
    line: int
    subject: Word
    arms: list[tuple[list[Word], "Block"]]


@dataclass
class For:
    line: int
    name: str
    items: list[Word]
    body: "Block"


@dataclass
class While:
    line: int
    test: "Block"
    body: "Block"
    step: "Block" = field(default_factory=list)


@dataclass
class Function:
    name: str
    body: "Block"


@dataclass
class Group:
    body: "Block"
    is_subshell: bool = False


@dataclass
class Pipeline:
    commands: "Block"


Node = Command | If | Not | Case | For | While | Function | Group | Pipeline | Arithmetic
Block = list[Node]
