"""Goes once `load_algorithm` calls `Filter.fill`."""

from rllib_ckpt.reading.releases.view import Filter


def fill(live: object, saved: Filter, is_new_stack: bool) -> None:
    saved.fill(live)
