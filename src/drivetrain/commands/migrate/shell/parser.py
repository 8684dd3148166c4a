"""Bash's grammar, as far as launch scripts use it."""

import re
from bisect import bisect

from drivetrain.commands.migrate.shell import tree
from drivetrain.commands.migrate.shell.tree import Block, Text, Word
from drivetrain.commands.migrate.unknown import PLACEHOLDER, unknown
from drivetrain.errors import InputError

DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")
NAME = r"[A-Za-z_][A-Za-z0-9_]*+"

_END = r"(?=[ \t\n;&|()<>]|\Z)"
_CLOSERS = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;;|;&|\Z"
_PLACEHOLDER = r"<(?i:specify|path to|your|[a-z]+ (?:director|path|file))[\w ./-]{0,80}(?<! )>"
_OPERATORS = r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|@"


def parse(text: str, name: str) -> Block:
    """The syntax tree of a script. `name` is for errors."""
    parser = _Parser(text, name)
    block = parser.block()
    parser.expect(r"\Z", "a command")
    return block


class _Parser:
    """A recursive-descent parser, which matches patterns at its place in the text."""

    def __init__(self, text: str, name: str) -> None:
        self.text, self.name, self.at = text, name, 0
        self._breaks = [found.end() for found in re.finditer("\n", text)]
        self._documents: list[tuple[Word, str, bool, bool]] = []  # here-documents that start after this line

    @property
    def line(self) -> int:
        return bisect(self._breaks, self.at) + 1

    def sees(self, pattern: str) -> re.Match[str] | None:
        """Matches a pattern here, without moving on."""
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        """Matches a pattern here, and moves past it."""
        if found := self.sees(pattern):
            self.at = found.end()
        return found

    def token(self, pattern: str) -> re.Match[str] | None:
        """Like `take`, after any spaces and comment."""
        self.take(r"(?:[ \t]|\\\n|\\\Z)*+(?:#[^\n]*)?")
        return self.take(pattern)

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        """`token` for something that must come. `what` names it in the error."""
        if found := self.token(pattern):
            return found
        raise self.error(what)

    def error(self, what: str) -> InputError:
        found = self.text[self.at : self.at + 30].partition("\n")[0]
        ending = "the end" if self.at == len(self.text) else "the end of the line"
        return InputError(f"{self.name}:{self.line}: expected {what}, not {repr(found) if found else ending}")

    def keyword(self, word: str) -> None:
        self.expect(re.escape(word) + _END, word)

    def newlines(self) -> None:
        """Passes over line ends, and reads the here-documents that start after them."""
        while self.token(r"\n"):
            while self._documents:
                self._document(*self._documents.pop(0))

    def block(self) -> Block:
        """Commands up to a word that closes a construct."""
        nodes: Block = []
        self.newlines()
        while not self.sees(_CLOSERS):
            nodes.append(self._chain())
            self.token(r";(?![;&])|&")
            self.newlines()
        return nodes

    def _until(self, word: str) -> Block:
        """A block and the keyword that closes it."""
        block = self.block()
        self.keyword(word)
        return block

    def _chain(self) -> tree.Node:
        """Pipelines joined by `&&` and `||`."""
        line, node = self.line, self._pipeline()
        while link := self.token(r"&&|\|\|"):
            self.newlines()
            then, otherwise = ([self._pipeline()], []) if link[0] == "&&" else ([], [self._pipeline()])
            node = tree.If(line, [node], then, otherwise, chained=True)
        return node

    def _pipeline(self) -> tree.Node:
        if self.token("!" + _END):
            return tree.Not([self._pipeline()])
        commands = [self._command()]
        while self.token(r"\|(?!\|)&?"):
            self.newlines()
            commands.append(self._command())
        return tree.Pipeline(commands) if commands[1:] else commands[0]

    def _command(self) -> tree.Node:
        if (node := self._compound()) is None:
            return self._simple()
        while self._redirect(tree.Command(self.line)):
            pass
        return node

    def _compound(self) -> tree.Node | None:
        """A compound command or a function's definition, if one starts here."""
        line = self.line
        if self.token(r"\(\("):
            return self._arithmetic(r"\)\)")
        if self.take(r"\("):
            body = self.block()
            self.expect(r"\)", ")")
            return tree.Group(body, is_subshell=True)
        if found := self.take(r"function[ \t]+([\w:.-]+)(?:[ \t]*\([ \t]*\))?|([\w:.-]++)[ \t]*\([ \t]*\)"):
            self.newlines()
            return tree.Function(found[1] or found[2], [self._command()])
        match (found := self.take(rf"(?:if|case|for|while|until|\{{|\[\[){_END}")) and found[0]:
            case "if":
                return self._if()
            case "case":
                return self._case()
            case "for":
                return self._for()
            case "while":
                return tree.While(line, self._until("do"), self._until("done"))
            case "until":
                return tree.While(line, [tree.Not(self._until("do"))], self._until("done"))
            case "{":
                return tree.Group(self._until("}"))
            case "[[":
                return self._test()
        return None

    def _if(self) -> tree.If:
        line, test, then = self.line, self._until("then"), self.block()
        ending = self.expect(f"(?:elif|else|fi){_END}", "fi")[0]
        otherwise: Block = [self._if()] if ending == "elif" else self._until("fi") if ending == "else" else []
        return tree.If(line, test, then, otherwise)

    def _case(self) -> tree.Case:
        case = tree.Case(self.line, self._needed_word(), [])
        self.newlines()
        self.keyword("in")
        self.newlines()
        while not self.take("esac" + _END):
            self.take(r"\(")
            patterns = [self._needed_word()]
            while self.token(r"\|"):
                patterns.append(self._needed_word())
            self.expect(r"\)", ")")
            case.arms.append((patterns, self.block()))
            self.expect(r";;(?!&)|(?=esac)", ";; or esac")
            self.newlines()
        return case

    def _for(self) -> tree.Node:
        """A loop over words, or C's kind, which becomes a `while`."""
        line, name, items = self.line, "", list[Word]()
        if self.token(r"\(\("):
            header = [self._arithmetic(end) for end in (";", ";", r"\)\)")]
        else:
            name = self.expect(NAME, "a variable")[0]
            items = self._words() if self.token("in" + _END) else [[tree.Parameter("@", True)]]
        self.token(";")
        self.newlines()
        self.keyword("do")
        body = self._until("done")
        if name:
            return tree.For(line, name, items, body)
        return tree.Group([header[0], tree.While(line, [header[1]], body, [header[2]])])

    def _test(self) -> tree.Command:
        """`[[ ... ]]`, as a command whose words are its operands and operators."""
        command = tree.Command(self.line, words=[[Text("[[", False)]])
        while self.newlines() or not self.take(r"\]\]"):  # type: ignore[func-returns-value]
            sign = self.take(r"&&|\|\|?|[()<>]")
            command.words.append([Text(sign[0], False)] if sign else self._needed_word())
        return command

    def _simple(self) -> tree.Command:
        """A simple command: its assignments, words and redirections."""
        command, start, declares = tree.Command(self.line), self.at, False
        while True:
            if self._redirect(command):
                continue
            if (declares or not command.words) and (assignment := self._assignment()):
                command.assignments.append(assignment)
            elif word := self._word():
                declares |= not command.words and any(word == [Text(name, False)] for name in DECLARATIONS)
                command.words.append(word)
            elif self.at == start or self.sees(r"\("):
                raise self.error("a shell command")
            else:
                return command

    def _assignment(self) -> tree.Assignment | None:
        if not (found := self.take(rf"({NAME})(?:\[([^\]\n]{{1,200}})\])?(\+?)=")):
            return None
        index = None if found[2] is None else _Parser(found[2], self.name).parts(r"\Z", quoted=False)
        if not self.take(r"\("):
            return tree.Assignment(found[1], index, bool(found[3]), [self._word()], False)
        values: list[Word] = []
        while self.newlines() or not self.take(r"\)"):  # type: ignore[func-returns-value]
            values.append(self._needed_word("a word or )"))
        return tree.Assignment(found[1], index, bool(found[3]), values, True)

    def _redirect(self, command: tree.Command) -> bool:
        """Adds a redirection to the command if one starts here, and says whether it did."""
        if not (found := self.token(rf"(?!{_PLACEHOLDER})(?:[0-9]?(?:<<<|<<-?|>>|[<>]&|>\||[<>])|&>>?)(?!\()")):
            return False
        sign, target = found[0], self._needed_word()
        if sign in ("<<", "<<-"):
            texts = [part for part in target if isinstance(part, Text)]
            ending, literal = "".join(part.text for part in texts), any(part.quoted for part in texts)
            target = []  # it is filled once the line has ended
            self._documents.append((target, ending, literal, sign == "<<-"))
        command.redirects.append((sign.removesuffix("-"), target))
        return True

    def _document(self, target: Word, ending: str, literal: bool, indented: bool) -> None:
        """Reads a here-document into `target`."""
        text = ""
        while found := self.take(r"([^\n]+)\n?|()\n"):
            if (line := (found[1] or "").lstrip("\t" if indented else "")) == ending:
                break
            text += line + "\n"
        name = f"{self.name}, in the text before line {self.line}"
        target += [Text(text, True)] if literal else _Parser(text, name).parts(r"\Z", quoted=True, nested=False)

    def _words(self) -> list[Word]:
        words: list[Word] = []
        while self.token("") and (word := self._word()):
            words.append(word)
        return words

    def _needed_word(self, what: str = "a word") -> Word:
        self.token("")
        if word := self._word():
            return word
        raise self.error(what)

    def _word(self) -> Word:
        start = self.at
        if self.take(r"[<>]\("):
            return [self._output(start, False)]
        return self.parts(_END, quoted=False)

    def parts(self, end: str, quoted: bool, nested: bool = True) -> Word:
        """Reads up to and including `end`. With `nested`, a double quote opens a string of its own."""
        word: Word = []
        opened = self.at
        while (blank := self.take(_PLACEHOLDER)) or not self.take(end):
            if blank:
                word.append(Text(unknown(blank[0], PLACEHOLDER), True))
            elif self.take(r"\\\n"):
                continue
            elif part := self._expansion(quoted):
                word.append(part)
            elif found := self.take(r"\\([$`\\])" if quoted else r"\\(.?)") or (end != r"\Z" and self.take(r'\\(")')):
                word.append(Text(found[1], True))
            elif not quoted and (found := self.take(r"\$'((?:[^'\\]|\\.)*+)'")):
                word.append(Text(found[1].replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\'", "'"), True))
            elif not quoted and (found := self.take(r"'([^']*)'")):
                word.append(Text(found[1], True))
            elif nested and self.take(r'\$?"'):
                word += self.parts('"', quoted=True, nested=False) or [Text("", True)]
            elif found := self.take(r"[\w.,=+*-]+|" + ("." if quoted else "[^']")):
                if word and isinstance(last := word[-1], Text) and last.quoted == quoted and len(last.text) < 1000:
                    last.text += found[0]
                else:
                    word.append(Text(found[0], quoted))
            else:
                self.at = opened
                raise InputError(f"{self.name}:{self.line}: a quote or bracket is never closed")
        return word

    def _expansion(self, quoted: bool) -> tree.Parameter | tree.Substitution | tree.Arithmetic | None:
        """A parameter, command substitution or arithmetic, if one starts here."""
        start = self.at
        if not self.sees("[$`]"):
            return None
        if found := self.take(r"\$\(\(|\$\["):
            return self._arithmetic(r"\]" if found[0] == "$[" else r"\)\)")
        if self.take(r"\$\("):
            return self._output(start, quoted)
        if found := self.take(r"`((?:[^`\\]|\\.)*+)`"):
            inner = parse(re.sub(r"\\([`$\\])", r"\1", found[1]), f"{self.name}:{self.line}")
            return tree.Substitution(inner, found[0], quoted)
        if found := self.take(rf"\$({NAME}|[0-9@*#?$!-])"):
            return tree.Parameter(found[1], quoted)
        if not self.take(r"\$\{"):
            return None
        if not (found := self.take(rf"([#!]?)({NAME}|[0-9]{{1,4}}|[@*#?$!-])")):
            raise self.error("a variable")
        index = self.parts(r"\]", quoted=False) if self.take(r"\[") else None
        operator = sign[0] if (sign := self.take(_OPERATORS)) else ""
        argument = self.parts(r"\}", quoted=quoted and operator.lstrip(":") in ("-", "=", "+", "?"))
        return tree.Parameter(found[2], quoted, found[1], index, operator, argument)

    def _output(self, start: int, quoted: bool) -> tree.Substitution:
        body = self.block()
        self.expect(r"\)", ")")
        return tree.Substitution(body, self.text[start : self.at], quoted)

    def _arithmetic(self, end: str) -> tree.Arithmetic:
        word: Word = []
        depth = 0
        while depth or not self.take(end):
            if part := self._expansion(True):
                word.append(part)
            elif found := self.take(r"\w+|\\\n|."):
                depth += {"(": 1, ")": -1}.get(found[0], 0)
                word.append(Text("" if found[0] in ('"', "\\\n") else found[0], True))
            else:
                raise self.error("the end of the arithmetic")
        return tree.Arithmetic(word)
