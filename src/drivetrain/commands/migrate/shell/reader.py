"""Follows a script's flow. It follows both branches of a test that cannot be decided, and what differs is unknown."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from drivetrain.commands.migrate.shell import tree
from drivetrain.commands.migrate.shell.conditions import evaluate_test, matches, negated
from drivetrain.commands.migrate.shell.expansion import NOT_RUN, STEP, Expander, OverBudget, Variable, is_unset
from drivetrain.commands.migrate.shell.parser import DECLARATIONS, NAME, parse
from drivetrain.commands.migrate.shell.paths import find, located, printed_by
from drivetrain.commands.migrate.shell.slurm import slurm_variables
from drivetrain.commands.migrate.shell.tree import Block, Word
from drivetrain.commands.migrate.unknown import causes, is_unknown, is_wholly_unknown, spelled, unknown
from drivetrain.errors import InputError

Status = bool | None
_UNKNOWN_OUTPUT = unknown("output", NOT_RUN)


@dataclass(frozen=True)
class Call:
    """A program that the script would start."""

    place: str
    words: list[str]
    variables: Mapping[str, Variable]
    exported: tuple[str, ...]
    files: Mapping[str, str]
    """What the script has written by then."""

    def value(self, name: str) -> str | None:
        return self.variables.get(name, {}).get("0")


class _ControlFlow(Exception):
    """The jump of an `exit`, `return`, `break` or `continue`."""

    def __init__(self, word: str, status: Status) -> None:
        self.word, self.status = word, status


class _Exit(_ControlFlow):
    """It ends a subshell or the whole script."""


class _Return(_ControlFlow):
    """It ends a function or a sourced script."""


class _Break(_ControlFlow):
    """It ends a loop."""


class _Continue(_ControlFlow):
    """It ends a loop's iteration."""


_JUMPS = {"exit": _Exit, "return": _Return, "break": _Break, "continue": _Continue}


class Reader(Expander):
    """Interprets scripts without running any program, and collects the training commands in `calls`."""

    def __init__(self, given: Mapping[str, str], is_training: Callable[[list[str]], bool]) -> None:
        """`given` has variables and numbered arguments. `is_training` tells which commands to collect."""
        super().__init__({"PWD": ".", "HOME": "~"} | dict(given))
        self.given, self.is_training = given, is_training
        count = max((int(name) for name in given if name.isdigit()), default=0)
        self.store_items("@", [self._or_unset(str(n), given.get(str(n))) for n in range(1, count + 1)])
        self.calls: list[Call] = []
        self.notes: dict[str, None] = {}
        self._functions: dict[str, Block] = {}
        self._files: dict[str, str] = {}
        self._exported: dict[str, None] = {}
        self._locals: dict[str, Variable | None] = {}
        self._printed: list[str] = []
        self._name, self._undecided = "", 0

    def read(self, text: str, name: str) -> None:
        """Follows one script, with the variables that earlier ones have left."""
        try:
            with suppress(_ControlFlow):
                self._script(text, name)
        except RecursionError:
            raise InputError(f"{name} is nested too deeply, or calls itself") from None
        except OverBudget as error:
            raise InputError(f"{name}: {error}") from None

    def output(self, part: tree.Substitution) -> str:
        outer, self._printed = self._printed, []
        self._subshell(partial(self._block, part.body))
        text, self._printed = "".join(self._printed).rstrip("\n"), outer
        return unknown(" ".join(part.source.split()), NOT_RUN) if _UNKNOWN_OUTPUT in text else text

    def _script(self, text: str, name: str) -> Status:
        """Parses and follows shell text, with the variables that its `#SBATCH` lines imply."""
        self.spend(8 * len(text))
        block, outer = parse(text, name), self._name
        self.variables = {key: {"0": value} for key, value in slurm_variables(text).items()} | self.variables
        try:
            self.store("BASH_SOURCE", name)
            self._name = name
            return self._block(block)
        finally:
            self.store("BASH_SOURCE", outer)
            self._name = outer

    def _subshell(self, run: Callable[[], Status]) -> Status:
        """Runs something whose changes to the variables do not last."""
        self.spend(len(self.variables))
        outer, exported, status = dict(self.variables), dict(self._exported), None
        with suppress(_ControlFlow):
            status = run()
        self.variables, self._exported = outer, exported
        return status

    def _block(self, block: Block) -> Status:
        status: Status = True
        for node in block:
            self.spend(STEP)
            status = self._node(node)
        return status

    def _node(self, node: tree.Node) -> Status:
        """Follows one node, and gives whether it succeeds, or None if that cannot be told."""
        match node:
            case tree.Command():
                return self._command(node)
            case tree.If():
                if (answer := self._test(node.test)) is None:
                    self._follow_all(node.line, partial(self._block, node.then), partial(self._block, node.otherwise))
                    return None
                branch = node.then if answer else node.otherwise
                return answer if node.chained and not branch else self._block(branch)
            case tree.Not():
                return negated(self._block(node.body))
            case tree.Case():
                self.unknowns_read = {}
                return self._case(node.line, self.text(node.subject), node.arms)
            case tree.For():
                self._for(node)
            case tree.While():
                self._while(node)
            case tree.Function():
                self._functions[node.name] = node.body
            case tree.Group():
                return self._subshell(partial(self._block, node.body)) if node.is_subshell else self._block(node.body)
            case tree.Pipeline():
                length = len(self._printed)
                for command in node.commands:
                    del self._printed[length:]
                    status = self._subshell(partial(self._node, command))
                return status
            case tree.Arithmetic():
                return None if is_unknown(result := self.calculate(self.text(node.expression))) else result != "0"
        return True

    def _test(self, block: Block) -> Status:
        self.unknowns_read = {}
        return self._block(block)

    def _case(self, line: int, subject: str, arms: list[tuple[list[Word], Block]]) -> Status:
        """Follows the arm that matches, or every one that might."""
        branches: list[Block] = []
        for patterns, body in arms:
            if (answer := matches(subject, map(self.pattern, patterns))) is not False:
                branches.append(body)
            if answer:
                break
        else:
            branches.append([])
        if len(branches) == 1:
            return self._block(branches[0])
        self._follow_all(line, *(partial(self._block, branch) for branch in branches))
        return None

    def _for(self, loop: tree.For) -> None:
        """Follows a loop item by item, or if those are unknown, as one iteration that may not happen."""
        self.unknowns_read = {}
        items = self.fields(loop.items)
        if is_unknown(items) or any(glob.has_magic(item) for item in items):
            self.store(loop.name, unknown(f"${loop.name}", f"an item of the loop at {self._name}:{loop.line}"))
            self._follow_all(loop.line, partial(self._iteration, loop.body), lambda: True)
            return
        with suppress(_Break):
            for item in items:
                self.store(loop.name, item)
                with suppress(_Continue):
                    self._block(loop.body)

    def _while(self, loop: tree.While) -> None:
        """Follows a loop while its test holds, and as one that may go on if that cannot be told."""
        with suppress(_Break):
            while answer := self._test(loop.test):
                outer = dict(self.variables)
                self.spend(len(outer))
                with suppress(_Continue):
                    self._block(loop.body)
                self._block(loop.step)
                if self.variables == outer:  # it waits, or tries again, until something outside changes
                    return
            if answer is None:
                self._follow_all(loop.line, partial(self._iteration, loop.body), lambda: True)

    def _iteration(self, body: Block) -> Status:
        with suppress(_Break, _Continue):
            self._block(body)
        return None

    def _follow_all(self, line: int, *branches: Callable[[], Status]) -> None:
        """Follows every branch of an undecided test from the same state, and merges what they leave."""
        needs = f", which needs {', '.join(list(self.unknowns_read)[:5])}" if self.unknowns_read else ""
        place, start, ends = f"{self._name}:{line}", self.variables, list[dict[str, Variable]]()
        printed, files = len(self._printed), dict(self._files)
        self._undecided += 1
        for branch in branches:
            self.spend(8 * len(start))
            self.variables = dict(start)
            try:
                branch()
            except _Exit:
                continue
            except _ControlFlow as jump:
                note = f"{place}: whether the script takes this {jump.word} cannot be told; it was read on."
                self.notes[note] = None
            ends.append(self.variables)
        self._undecided -= 1
        self._printed[printed:] = [_UNKNOWN_OUTPUT] if self._printed[printed:] else []
        self._files = {name: text if files.get(name) == text else _UNKNOWN_OUTPUT for name, text in self._files.items()}
        names = dict.fromkeys(name for end in ends for name in end)
        why = f"decided at {place}{needs}"
        self.variables = {name: self._merged(name, [end.get(name) for end in ends], why) for name in names} or start

    def _merged(self, name: str, versions: list[Variable | None], why: str) -> Variable:
        """A variable after branches that may have left it different.

        Options that were there before the test stay known.
        """
        if (first := versions[0]) is not None and all(version == first for version in versions):
            return first
        if name in self.given:
            return {"0": self.given[name]}
        mark, lists = unknown(f"${name}", why), [list((version or {}).values()) for version in versions]
        self.spend(sum(len(item) for items in lists for item in items))
        is_array = any(len(items) > 1 for items in lists)
        lists = lists if is_array else ["".join(items).split() for items in lists]
        shared = list(os.path.commonprefix(lists))  # noqa: RUF071 - these are not paths
        if not is_array:
            shared = [" ".join([*shared, mark]) if any(word.startswith("-") for word in shared) else mark]
        return {str(index): item for index, item in enumerate([*shared, mark] if is_array else shared)}

    def _command(self, command: tree.Command) -> Status:
        """Follows a simple command, with its assignments and redirections."""
        if command.words and self.text(command.words[0][:1]) == "[[":
            words = [self.text(word) for word in command.words[1:]]
            return evaluate_test(words, [self.pattern(word) for word in command.words[1:]], self._is_empty)
        words = self.fields(command.words)
        names = [assignment.name for assignment in command.assignments]
        if not words or words[0] in DECLARATIONS:
            names += [word for word in words[1:] if re.fullmatch(NAME, word)]
            self._exported |= dict.fromkeys(names if words[:1] == ["export"] else [])
            self.tables |= set(names if "-A" in words else [])
            if words[:1] == ["local"]:
                self._locals = {name: self.variables.get(name) for name in names} | self._locals
            for assignment in command.assignments:
                self.assign(assignment)
            return True

        outer, start = {name: self.variables.get(name) for name in names}, len(self._printed)
        for assignment in command.assignments:
            self.assign(assignment)
        redirects = {sign: self.text(word) for sign, word in command.redirects}
        status = self._run(words, f"{self._name}:{command.line}", names, redirects.get("<<"))
        self._restore(outer)
        if target := redirects.get(">") or redirects.get(">>"):
            path = located(self.value("PWD"), target)
            before = self._files.get(path, "") if ">>" in redirects else ""
            self.spend(len(before) // 8 + len(self._files))
            self._files = self._files | {path: before + "".join(self._printed[start:])}
        if target or ">&" in redirects:
            del self._printed[start:]
        return status

    def _restore(self, outer: Mapping[str, Variable | None]) -> None:
        """Puts variables back. None stands for one that was not set."""
        for name, variable in outer.items():
            self.variables.pop(name, None)
            self.variables |= {} if variable is None else {name: variable}

    def _is_empty(self, text: str) -> Status:
        """Whether a text is empty. Asking whether an unset variable is empty is how a script offers a default."""
        if is_unset(text):
            self.assumed |= dict.fromkeys(causes(text))
            return True
        return None if is_wholly_unknown(text) else not text

    def _run(self, words: list[str], place: str, exported: list[str], document: str | None) -> Status:
        """Follows a function or a builtin. Any other command is a program that the script would start."""
        match words:
            case [name, *rest] if name in self._functions:
                return self._call(partial(self._block, self._functions[name]), rest)
            case ["[", *rest, "]"] | ["test", *rest]:
                return evaluate_test(rest, None, self._is_empty)
            case ["true" | "false" | ":" | "mkdir" as name, *_]:
                return name != "false"
            case ["exit", *_] if not (self._undecided or self.calls):
                self.notes[f"{place}: with what it is given, the script would stop here; it was read on."] = None
            case ["exit" | "return" | "break" | "continue" as word, *rest]:
                raise _JUMPS[word](word, rest == ["0"] if rest and not is_unknown(rest) else None)
            case ["shift", *rest] if re.fullmatch("[0-9]{0,4}", count := "".join(rest)):
                self.store_items("@", list(self.variables["@"].values())[int(count or 1) :])
            case ["set", "--", *rest]:
                self.store_items("@", rest)
            case ["unset", *names]:
                self._restore(dict.fromkeys(name for name in names if name != "@"))
            case ["let", *sums]:
                for text in sums:
                    self.calculate(text)
            case ["read" | "mapfile" | "readarray" | "getopts" as name, *rest] | ["printf" as name, "-v", *rest]:
                for target in filter(re.compile(NAME).fullmatch, rest):
                    self.store(target, unknown(f"${target}", f"set by {name} at {place}, which is not run"))
                return None
            case ["cd" | "pushd", folder]:
                self.variables["PWD"] = {"0": located(self.value("PWD"), folder)}
            case ["expr", *rest] if set(rest[1::2]) <= set("+-*/%"):
                self._printed.append(self.calculate(" ".join(rest)) + "\n")
            case ["eval", *rest]:
                return self._script(" ".join(rest), place)
            case ["source" | ".", name, *rest]:
                return self._call(partial(self._follow, name, place), rest or None)
            case _ if (printed := printed_by(words, self.value("PWD") or ".", document)) is not None:
                self._printed.append(printed)
            case _:
                self._printed.append(_UNKNOWN_OUTPUT)
                self._subshell(partial(self._start, words, place, exported))
                return None
        return True

    def _call(self, run: Callable[[], Status], arguments: list[str] | None) -> Status:
        """Runs a function or script with its own local variables and, unless they are None, arguments."""
        outer, self._locals = self._locals, {}
        if arguments is not None:
            self._locals["@"] = self.variables["@"]
            self.store_items("@", arguments)
        try:
            return run()
        except _Return as jump:
            return jump.status
        finally:
            self._restore(self._locals)
            self._locals = outer

    def _start(self, words: list[str], place: str, exported: list[str]) -> Status:
        """Records a program that would start, if it trains.

        A shell under `srun`, `docker` and the like is followed too.
        """
        self._exported |= dict.fromkeys(exported)
        for at, word in enumerate(words):
            follows_shell = at > 0 and Path(words[at - 1]).name in ("sh", "bash")
            if "env" in words[:at] and (pair := re.fullmatch(rf"({NAME})=(.*)", word)):
                self.store(pair[1], pair[2])
            elif word.endswith(".py"):
                break
            elif follows_shell and re.fullmatch("-[a-z]?c", word) and words[at + 1 :]:
                return self._script(words[at + 1], place)
            elif word.endswith((".sh", ".slurm", ".sbatch")) and (not at or {"sh", "bash", "sbatch"} & {*words[:at]}):
                return self._call(partial(self._follow, word, place), words[at + 1 :])
        if self.is_training(words):
            self.spend(8 * len(self.variables))
            self.calls.append(Call(place, words, dict(self.variables), tuple(self._exported), self._files))
        return None

    def _follow(self, name: str, place: str) -> Status:
        """Follows another script, or notes why it cannot."""
        try:
            if found := find(name, self.value("PWD"), self._files, [Path(self._name).parent]):
                return self._script(found[1].replace(_UNKNOWN_OUTPUT, ""), found[0])
            self.notes[f"{place}: {spelled(name)} was not found, so what it sets is missing."] = None
        except OverBudget:
            raise
        except InputError as error:
            self.notes[f"{place}: what {spelled(name)} sets is missing ({error})."] = None
        return None
