"""A checkpoint's view, for tests that look into it."""

from rllib_ckpt.reading.catalog import newest
from rllib_ckpt.reading.releases import eras


def read_checkpoint(path, **options):
    with newest.opened(path) as source:
        return eras.read(source, **options)
