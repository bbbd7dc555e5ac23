"""A checkpoint's view, for tests that look into it."""

from rllib_ckpt.reading import eras, newest


def read_checkpoint(path, **options):
    with newest.opened(path) as source:
        return eras.read(source, **options)
