"""Converts a source's rows in blocks, which the cores of all ranks take in turn.

Each rank parses all the rows, which takes about a fiftieth of the time that tokenising them does.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from drivetrain.activity import phase
from drivetrain.console import log
from drivetrain.data.account import Convert, Records
from drivetrain.data.chat.render import Renderer
from drivetrain.data.example import Example
from drivetrain.data.images.image import noting_reads
from drivetrain.data.notices import collected_warnings
from drivetrain.data.ranks import Ranks
from drivetrain.data.readers.files import FileRow
from drivetrain.data.row_cache.entry import Manifest
from drivetrain.data.row_cache.keys import settled_stamp
from drivetrain.data.row_cache.records import Unstorable, encode
from drivetrain.data.sizes import size_table
from drivetrain.errors import InputError, RunError

FORK_AFTER_SECONDS = 1.0  # less work than this is not worth further processes
_MOST_CORES = 256  # more would only wait for the parsing
_MOST_ROWS, _MOST_BYTES = 64, 2**20  # in a block
_REPORT_SECONDS = 20


@dataclass
class _Rows:
    """Some consecutive rows, and what reading them has shown."""

    records: list[tuple[str, FileRow]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    error: InputError | None = None  # that of the row after them
    is_last: bool = False


@dataclass
class Block:
    """The examples of some consecutive rows."""

    records: list[bytes]
    sizes: np.ndarray
    manifest: Manifest
    error: InputError | Unstorable | None  # that of the first row which has one
    is_last: bool


class _Share(NamedTuple):
    """What a rank tells all others about its blocks of a round."""

    length: int  # of the message that holds them
    bytes_per_row: float
    error: InputError | Unstorable | None
    is_last: bool


def convert_blocks(
    records: Records, convert: Convert, renderer: Renderer | None, ranks: Ranks, writers: list[int], private: bool
) -> Generator[Block, None, None]:
    """Yields all blocks in order on the ranks that are `writers`, and none on the others. All must run it to its end.

    All raise the error of the first row that has one. Without its `renderer`, `convert` runs in this process only.
    """
    cores = ranks.all_gather_object(torch.get_num_threads() if renderer else 1)
    owners = [rank for rank, count in enumerate(cores) for _ in range(count)][:_MOST_CORES]
    reader, work = _Reader(records), partial(_block, convert, renderer, private)

    def start_round(size: int) -> list[Future[Block]]:
        parts = ((owner, reader.take(size)) for owner in (owners if ranks.rank in owners else ()))
        return [pool.submit(rows) for owner, rows in parts if owner == ranks.rank]

    with closing(_Pool(work, owners.count(ranks.rank))) as pool:
        size, is_last = 1, False
        running = start_round(size)
        while not is_last:
            with phase("tokenising"):
                following = start_round(size)  # this keeps the cores busy while the ranks exchange their blocks
                own, running = list(map(_result, running)), following
                message = pickle.dumps(own) if own and ranks.size > 1 else b""
                shares = ranks.all_gather_object(_share(own, message))
                if error := next((share.error for share in shares if share.error), None):
                    raise error
            for sender, share in enumerate(shares):
                if sender == ranks.rank:
                    for writer in (writer for writer in writers if writer != sender and message):
                        send_bytes(ranks, message, writer)
                    yield from own if sender in writers else ()
                elif share.length and ranks.rank in writers:
                    yield from pickle.loads(receive_bytes(ranks, share.length, sender))
            is_last = any(share.is_last for share in shares)
            fitting = int(_MOST_BYTES / max(1, *(share.bytes_per_row for share in shares)))
            size = max(1, min(4 * size, _MOST_ROWS, fitting))


def send_bytes(ranks: Ranks, content: bytes, receiver: int) -> None:
    ranks.send(torch.frombuffer(bytearray(content), dtype=torch.uint8), receiver)


def receive_bytes(ranks: Ranks, length: int, sender: int) -> bytes:
    return ranks.recv(torch.empty(length, dtype=torch.uint8), sender).numpy().tobytes()


def _share(blocks: list[Block], message: bytes) -> _Share:
    lengths = [len(record) for block in blocks for record in block.records]
    error = next((block.error for block in blocks if block.error), None)
    return _Share(len(message), sum(lengths) / max(len(lengths), 1), error, any(block.is_last for block in blocks))


class _Reader:
    """Takes a source's rows a block at a time."""

    def __init__(self, records: Records) -> None:
        self._records, self._next_report = iter(records), time.monotonic() + _REPORT_SECONDS

    def take(self, count: int) -> _Rows:
        rows = _Rows()
        with collected_warnings() as rows.warnings:
            try:
                for record in islice(self._records, count):
                    rows.records.append(record)
            except InputError as error:
                rows.error = error
        rows.is_last = len(rows.records) < count
        for message in rows.warnings:
            log.warning(message)
        if rows.records and time.monotonic() > self._next_report:
            log.info(f"tokenising {rows.records[0][0]}")
            self._next_report = time.monotonic() + _REPORT_SECONDS
        return rows


def _block(convert: Convert, renderer: Renderer | None, private: bool, rows: _Rows) -> Block:
    """Converts some rows, in whichever process."""
    manifest, examples, records = Manifest(warnings=rows.warnings), list[Example](), list[bytes]()
    error: InputError | Unstorable | None = rows.error

    def note(file: Path | None, digest: str) -> None:
        manifest.add(Manifest(images={str(file): [digest, settled_stamp(file)]}) if file else Manifest(downloads=True))

    with noting_reads(note), renderer.recording_usage(manifest.usage) if renderer else nullcontext():
        try:
            for example in manifest.account.examples(rows.records, convert):
                records.append(encode(example, private))
                examples.append(example)
        except (InputError, Unstorable) as failure:
            error = failure
    return Block(records, size_table(examples), manifest, error, rows.is_last)


class _Pool:
    """Works in this process at first, and in forks of it once that has taken a while.

    A fork has the tokenizer and the user's functions without pickling them. It touches no device and no collective.
    """

    def __init__(self, work: Callable[[_Rows], Block], processes: int) -> None:
        self.work, self._spent = work, 0.0
        self.processes = processes if sys.platform == "linux" and not multiprocessing.current_process().daemon else 1
        self._executor: ProcessPoolExecutor | None = None

    def submit(self, rows: _Rows) -> Future[Block]:
        if self.processes > 1 and self._spent >= FORK_AFTER_SECONDS and rows.records:
            fork, given = multiprocessing.get_context("fork"), (self.work, os.getpid())
            self._executor = self._executor or ProcessPoolExecutor(self.processes, fork, _begin_worker, given)
            try:
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking with threads
                    return self._executor.submit(_work, rows)
            except BrokenProcessPool:
                raise _died() from None
        began, done = time.perf_counter(), Future[Block]()
        done.set_result(self.work(rows))
        self._spent += time.perf_counter() - began
        return done

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(cancel_futures=True)


def _result(future: Future[Block]) -> Block:
    try:
        return future.result()
    except BrokenProcessPool:
        raise _died() from None


def _died() -> RunError:
    return RunError("a process that tokenises rows has died, perhaps for lack of memory; launch.cpus sets their number")


_worker: list[Callable[[_Rows], Block]] = []


def _begin_worker(work: Callable[[_Rows], Block], parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    _worker.append(work)
    gc.freeze()  # the parent's garbage may hold a device's memory
    torch.set_num_threads(1)  # the threads of OpenMP and of the tokenizer have stayed behind
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _work(rows: _Rows) -> Block:
    return _worker[0](rows)
