"""What the objects of one process share, over all the parts of one save or restore."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def together(place: str) -> Iterator[None]:
    yield
