"""A run's history: a row of numbers for each iteration of its line, over all jobs.

A row reaches the disk before any checkpoint of its iteration does, so a job only has to drop the
rows after the one that it goes on from. The events repeat the first rows, one record for each.

In a bucket, each save uploads both files whole, and the job holds them in memory. A row of PPO
takes 4 to 8 kB in each.
"""

import contextlib
import io
import itertools
import json
import re
import struct
from collections.abc import Iterator

from rllib_ckpt.reading.catalog.newest import Line
from rllib_ckpt.reading.releases import results
from rllib_ckpt.reading.releases.results import ITERATION, Numbers
from rllib_ckpt.storage.growing import GrowingFile
from rllib_ckpt.storage.location import Location

FILE = "run_history.jsonl"
BRANCH = "run_branch"  # in a row, unless it is 0
_EVENTS = "events.out.tfevents.rllib_ckpt"
# The rows that were taken out. The user may yet restore a checkpoint that they lead to.
_ABANDONED = ".rllib_ckpt.abandoned.jsonl"

# Parsing every row would hold up each job of a long run.
_ITERATION = re.compile(rb'"%b": ?(\d+)' % ITERATION.encode())
_BRANCH = re.compile(rb'"%b": ?(\d+)' % BRANCH.encode())


def read(folder: Location) -> Iterator[Numbers]:
    yield from _rows_in(GrowingFile(folder / FILE))


class History:
    """The files of a run's history, as the job that holds the folder writes them."""

    def __init__(self, folder: Location) -> None:
        self._rows, self._events = GrowingFile(folder / FILE), GrowingFile(folder / _EVENTS)
        self._abandoned = GrowingFile(folder / _ABANDONED)
        self._last: Numbers = {}
        self._unsent: list[bytes] = []  # events

    def rows(self) -> Iterator[Numbers]:
        return _rows_in(self._rows)

    def go_to(self, line: Line, iteration: int) -> None:
        """Makes the history that of `line`, up to that iteration."""

        def belongs(text: bytes) -> bool:
            number, branch = _place(text)
            return 0 <= number <= iteration and branch == line.branch_at(number)

        count = size = last = 0
        with self._rows.open() as file:
            for text in itertools.takewhile(belongs, file):
                count, size, last = count + 1, size + len(text), _place(text)[0]
            file.seek(size)
            rest = list(file)
        with self._abandoned.open() as file:
            back = {_place(text)[0]: text for text in itertools.chain(file, rest) if belongs(text)}
        left = [text for text in rest if not belongs(text)]
        self._abandoned.append(b"".join([b"\n", *left]) if left else b"")  # a kill may have cut it
        self._abandoned.flush()
        sent = self._cut_events(count)
        self._rows.cut(size)
        self._rows.append(b"".join(back[number] for number in sorted(back) if number > last))
        self._rows.flush()
        text = b""
        with self._rows.open() as file:
            for position, text in enumerate(file):
                if position >= sent:
                    self._events.append(_event(_row(text)))
        self._last, self._unsent = _row(text), []

    def add(self, line: Line, numbers: Numbers) -> None:
        """Adds a row. More numbers of the last iteration go into its row."""
        iteration, last = int(numbers[ITERATION]), self._last.get(ITERATION, -1)
        row = {ITERATION: iteration, **(self._last if iteration == last else {})}
        for name, value in results.finite(numbers).items():
            row[name] = int(value) if value % 1 == 0 and abs(value) < 2**53 else value
        if branch := line.branch_at(iteration):
            row[BRANCH] = branch
        if row == self._last:
            return
        if iteration <= last:
            self.go_to(line, iteration - 1)
        self._rows.append(json.dumps(row).encode() + b"\n")
        self._last = row
        self._unsent.append(_event(row))

    def flush(self) -> None:
        """Puts the rows and the events on disk.

        It is called only before a save, so that a TensorBoard that is watching gets little that a
        kill undoes.
        """
        self._rows.flush()
        self._events.append(b"".join(self._unsent))
        self._unsent = []
        self._events.flush()

    def _cut_events(self, most: int) -> int:
        """Returns how many whole records stay."""
        count = size = 0
        with self._events.open() as file:
            end = file.seek(0, io.SEEK_END)
            while count < most:
                file.seek(size)
                after = size + 16 + int.from_bytes(file.read(8), "little")
                if after > end:
                    break
                count, size = count + 1, after
        self._events.cut(size)
        self._events.flush()
        return count


def _rows_in(rows: GrowingFile) -> Iterator[Numbers]:
    with rows.open() as file:
        yield from filter(None, map(_row, file))


def _place(text: bytes) -> tuple[int, int]:
    """Returns a row's iteration and branch, or -1 for both if a kill has cut it short."""
    iteration, branch = _ITERATION.search(text), _BRANCH.search(text)
    if not iteration or not text.endswith((b"}\n", b"}\r\n")):
        return -1, -1
    return int(iteration[1]), int(branch[1]) if branch else 0


def _row(text: bytes) -> Numbers:
    with contextlib.suppress(ValueError):
        if isinstance(row := json.loads(text), dict) and ITERATION in row:
            return row
    return {}


def _event(row: Numbers) -> bytes:
    """Encodes a row as a TFRecord. The library's writer has a thread, and cannot append."""
    # Not at the top: a reader of the run can spare the second that this takes.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=row.get("timestamp", 0), step=int(row.get(ITERATION, 0)))
    for name, value in results.numbers(row).items():
        event.summary.value.add(tag=name.encode(errors="replace").decode(), simple_value=value)
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)
