"""Variables, and how words expand."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from drivetrain.commands.migrate.shell.arithmetic import calculate
from drivetrain.commands.migrate.shell.tree import Arithmetic, Assignment, Parameter, Substitution, Text, Word
from drivetrain.commands.migrate.unknown import PLACEHOLDER, causes, is_unknown, is_wholly_unknown, unknown
from drivetrain.errors import InputError

UNSET, NOT_RUN = "not set", "the output of a command, which is not run"
MAX_WORK = 2**23
STEP = 2**8
"""A character of expanded text is one unit of work, and a command is this many."""

Variable = Mapping[str, str]
"""A variable's items by index. A plain value is item 0."""
Piece = tuple[str, bool] | None
"""Text and whether it is quoted, or the gap between two of an array's items."""

_BRACES = re.compile(r"\{(?:([0-9]{1,9})\.\.([0-9]{1,9})|([^{},]*+,[^{}]*+))\}")


class OverBudget(InputError):
    """The script takes too much work. That ends the reading, even inside a file whose other faults are only noted."""


class Expander(ABC):
    """A script's variables, and bash's expansion of words with them."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self.given = given
        self.variables: dict[str, Variable] = {name: {"0": value} for name, value in given.items()}
        self.tables: set[str] = set()
        self.assumed: dict[str, None] = {}
        """The variables whose being unset has decided something."""
        self.unknowns_read: dict[str, None] = {}
        """The unknowns that were expanded since this was last cleared."""
        self._work = 0

    @abstractmethod
    def output(self, part: Substitution) -> str:
        """What a command in `$(...)` would print."""

    def spend(self, work: int) -> None:
        """Counts work against the budget that stops a runaway script."""
        self._work += work
        if self._work > MAX_WORK:
            raise OverBudget(f"the script takes over {MAX_WORK // STEP:,} steps, or expands to {MAX_WORK:,} characters")

    def value(self, name: str) -> str | None:
        return self.variables.get(name, {}).get("0")

    def store(self, name: str, value: str) -> None:
        self.variables[name] = {**self.variables.get(name, {}), "0": self._named(name, value)}

    def store_items(self, name: str, items: list[str]) -> None:
        self.variables[name] = {str(index): item for index, item in enumerate(items)}

    def assign(self, assignment: Assignment) -> None:
        """Carries out an assignment to a variable, an array or one of its items."""
        name, old = assignment.name, self.variables.get(assignment.name, {})
        self.spend(STEP // 4 + 8 * len(old))
        if not assignment.is_array:
            index = "0" if assignment.index is None else self._index(name, assignment.index)
            value = self._named(name, self.text(assignment.values[0]))
            value = old.get(index, "") + value if assignment.appends else value
            self.spend(len(value) // 8)
            self.variables[name] = {"0": index} if is_unknown(index) else {**old, index: value}
            return
        items = dict(old) if assignment.appends else {}
        for word in assignment.values:
            keyed = isinstance(first := word[0], Text) and not first.quoted and first.text.startswith("[")
            if keyed and (pair := re.fullmatch(r"\[(.*?)\]=(.*)", self.text(word), re.DOTALL)):
                items[pair[1]] = pair[2]
            else:
                items |= {str(len(items) + index): field for index, field in enumerate(self.fields([word]))}
        self.variables[name] = items

    def text(self, word: Word) -> str:
        """A word expanded, without splitting."""
        return "".join(piece[0] if piece else " " for piece in self._pieces(word))

    def pattern(self, word: Word) -> str:
        """A word expanded as a pattern, in which quoted wildcards are only text."""
        return "".join(glob.escape(text) if quoted else text for text, quoted in filter(None, self._pieces(word)))

    def fields(self, words: list[Word]) -> list[str]:
        """Words expanded and split, as a command's arguments are."""
        fields: list[list[str]] = []
        for word in (variant for each in words for variant in self._braced(each)):
            is_open = False
            for piece in self._pieces(word):
                text, quoted = piece or (" ", False)
                for index, chunk in enumerate([text] if quoted else re.split("[ \t\n]+", text)):
                    is_open &= not index
                    if chunk or quoted:
                        fields += [] if is_open else [[]]
                        fields[-1].append(chunk)
                        is_open = True
        self.spend(32 * len(fields))
        return ["".join(field) for field in fields]

    def calculate(self, text: str) -> str:
        """The result of arithmetic, or the unknowns that it depends on."""
        missing: list[str] = []

        def read(name: str) -> int:
            value = self._or_unset(name, self.value(name))
            value = value if is_unknown(value) else self.calculate(value)
            if is_unknown(value):
                missing.append(value)
            return 1 if missing else int(value)

        self.spend(16 + 8 * len(text))
        try:
            if is_unknown(text):
                return _marks(text)
            result = calculate(text, read, lambda name, value: self.store(name, _marks(*missing) or str(value)))
        except (ValueError, ZeroDivisionError, IndexError):
            return _marks(*missing) or unknown(f"$(({text.strip()}))", "arithmetic without an answer")
        self.unknowns_read |= dict.fromkeys(causes("".join(missing)))
        return _marks(*missing) or str(result)

    def _named(self, name: str, value: str) -> str:
        """The value to store in a variable.

        What a command would print takes the variable's name, so that the user can give it.
        """
        if is_unknown(value) and name in self.given:
            return self.given[name]
        if sources := [source for source, why in causes(value).items() if why in (NOT_RUN, PLACEHOLDER)]:
            return value if " -" in f" {value}" else unknown(f"${name}", f"set from {sources[0]}, which cannot be read")
        return value

    def _braced(self, word: Word) -> Iterator[Word]:
        """The words that brace expansion makes of one."""
        for at, part in enumerate(word):
            if isinstance(part, Text) and not part.quoted and (found := _BRACES.search(part.text)):
                first, last = int(found[1] or 0), int(found[2] or 0)
                width = len(found[1]) if found[1] and found[1].startswith("0") else 0
                numbers = range(first, last + 1) if first <= last else range(first, last - 1, -1)
                for item in found[3].split(",") if found[3] else (str(number).zfill(width) for number in numbers):
                    self.spend(STEP + len(word))
                    text = part.text[: found.start()] + item + part.text[found.end() :]
                    yield from self._braced([*word[:at], Text(text, False), *word[at + 1 :]])
                return
        yield word

    def _pieces(self, word: Word) -> list[Piece]:
        """The expansion of each part of a word."""
        pieces: list[Piece] = []
        for part in word:
            match part:
                case Text():
                    new: list[Piece] = [(part.text, part.quoted)]
                case Substitution():
                    new = [(self.output(part), part.quoted)]
                case Arithmetic():
                    new = [(self.calculate(self.text(part.expression)), True)]
                case Parameter():
                    new = self._parameter(part)
            for text, _ in filter(None, new):
                self.spend(len(text) + 8)
                self.unknowns_read |= dict.fromkeys(causes(text))
            pieces += new
        return pieces

    def _index(self, name: str, word: Word) -> str:
        """An array's subscript, as a key of its `Variable`."""
        text = self.text(word)
        if name in self.tables or text in ("@", "*") or is_unknown(text := self.calculate(text)):
            return text
        return text if int(text) >= 0 else str(int(text) + len(self.variables.get(name, {})))

    def _or_unset(self, name: str, value: str | None) -> str:
        return unknown(f"${name}", UNSET) if value is None else value

    def _parameter(self, part: Parameter) -> list[Piece]:
        """The expansion of `$name` or of one of its `${...}` forms."""
        name, prefix, sign = part.name, part.prefix, part.operator.lstrip(":")
        index = "0" if part.index is None else self._index(name, part.index)
        if prefix == "!" and part.index is None:
            name, prefix = self._or_unset(name, self.value(name)), ""
        if is_unknown(name + index):
            return [(_marks(name, index), part.quoted)]
        if name in ("@", "*", "#") or name.isdigit():
            self.assumed |= {"$@": None} if not (name.isdigit() or self.variables["@"]) else {}
            prefix = "#" if name == "#" else prefix
            index = str(int(name) - 1) if name.isdigit() else "*" if name == "*" else "@"
            name, index = ("BASH_SOURCE", "0") if index == "-1" else ("@", index)
        variable, is_list = self.variables.get(name), index in ("@", "*")
        items = list((variable or {}) if prefix == "!" else (variable or {}).values())
        items = items if is_list else [variable[index]] if variable and index in variable else []
        label = part.name if name == "@" else name

        if sign in ("-", "=", "+"):
            items = [item for item in items if not is_unset(item)]
            self.assumed |= {} if items or label in ("@", "*") else {f"${label}": None}
            is_set = any(items) if part.operator != sign else bool(items)
            if is_set == (sign == "+"):
                if sign == "=":
                    self.store(name, self.text(part.argument))
                return [("", part.quoted), *self._pieces(part.argument)]
            items = [] if sign == "+" else items
        elif not items and (variable is None or not is_list):
            items = [self._or_unset(label, None)]
        if prefix == "#":
            items = [_marks(*items) or str(len(items) if is_list else len(items[0]))]
        elif part.operator and sign not in ("-", "=", "+", "?"):
            items = self._edited(["", *items] if is_list and name == "@" and not sign else items, part, is_list)
        if index != "@":
            return [(" ".join(items), part.quoted)]
        return [piece for item in items for piece in (None, (item, part.quoted))][1:]

    def _edited(self, items: list[str], part: Parameter, is_list: bool) -> list[str]:
        """Values after the slicing, change of case, trimming or replacement in a `${...}`."""
        sign, argument = part.operator, self.text(part.argument)
        if marks := _marks(*items, argument):
            return [marks]
        if sign == ":":
            numbers = [self.calculate(number) for number in argument.split(":")[:2]]
            if marks := _marks(*numbers):
                return [marks]
            start, length = int(numbers[0]), int(numbers[1]) if numbers[1:] else None
            return items[start:][:length] if is_list else [items[0][start:][:length]]
        if sign[0] in "^,":
            change, count = str.upper if sign[0] == "^" else str.lower, None if sign[1:] else 1
            return [change(item[:count]) + item[count or len(item) :] for item in items]
        if sign[0] in "#%":
            return [self._trimmed(item, self.pattern(part.argument), sign) for item in items]
        old, _, new = argument.partition("/")
        if sign in ("/", "//") and old and not glob.has_magic(old) and Text("/", True) not in part.argument:
            self.spend(sum(item.count(old) for item in items) * len(new))
            return [item.replace(old, new, -1 if sign == "//" else 1) for item in items]
        return [unknown(f"${{{part.name}{sign}{argument}}}", "an expansion that is not read")]

    def _trimmed(self, text: str, pattern: str, sign: str) -> str:
        """A text without the shortest or longest start or end that matches, as for `#`, `##`, `%` and `%%`."""
        self.spend(len(text) * (len(text) + len(pattern)) // 16)
        cuts = range(len(text) + 1)
        for cut in cuts if sign in ("#", "%%") else reversed(cuts):
            gone, kept = (text[:cut], text[cut:]) if sign[0] == "#" else (text[cut:], text[:cut])
            if fnmatchcase(gone, pattern):
                return kept
        return text


def is_unset(text: str) -> bool:
    """Whether a text is nothing but variables that are not set."""
    return is_wholly_unknown(text) and set(causes(text).values()) == {UNSET}


def _marks(*texts: str) -> str:
    """Only the unknown parts of these texts."""
    return "".join(unknown(*cause) for cause in causes("".join(texts)).items())
