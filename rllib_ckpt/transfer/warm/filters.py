"""Goes once the migration calls `Filter`'s methods."""

from rllib_ckpt.reading.releases.view import Filter

reordered = Filter.reordered


def are_alike(filters: list[Filter]) -> bool:
    return Filter.is_like(*filters)
