"""Keeps a run that fits several models from printing the same note, or INFO message, for each of them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

_NUMBER = re.compile(r"-?\d+([.,]\d+)*")


class NoteFilter(logging.Filter):
    """Drops an INFO message that has been printed already. Warnings always pass.

    A run's fits train on different data, so the counts in a note differ from one to the next. A note
    therefore also counts as printed if an earlier fit printed it with other numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._earlier_wordings: set[str] = set()  # the notes of earlier fits, without their numbers
        self._current_notes: dict[str, logging.LogRecord] = {}  # each note's first record in this fit

    @contextmanager
    def for_one_fit(self) -> Iterator[None]:
        """Filter what the package logs inside the block."""
        # A logger's own filters do not see the messages of its children, but its handlers' filters do.
        handlers = list(logging.getLogger("recmodels").handlers)
        for handler in handlers:
            handler.addFilter(self)
        try:
            yield
        finally:
            for handler in handlers:
                handler.removeFilter(self)
            self._earlier_wordings.update(map(_without_numbers, self._current_notes))
            self._current_notes.clear()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno > logging.INFO:
            return True
        note = record.getMessage()
        if _without_numbers(note) in self._earlier_wordings:
            return False
        first_record = self._current_notes.setdefault(note, record)
        return record is first_record  # Each handler asks about the same record.


def _without_numbers(note: str) -> str:
    return _NUMBER.sub("#", note)
