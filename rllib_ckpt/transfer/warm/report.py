"""What a warm start has loaded, and the names that it goes by."""

import dataclasses
from collections.abc import Iterable

from rllib_ckpt.storage.names import DEFAULT_ID
from rllib_ckpt.tables import table

FILTER = "observation_filter"  # the name under which a module's filter is listed


def full_name(module_id: str, name: str) -> str:
    return name if module_id == DEFAULT_ID else f"{module_id}/{name}"


def layer_of(name: str) -> str:
    """A pattern for a layer's weight and bias. Any other tensor stands for itself."""
    layer, _, tensor = name.rpartition(".")
    return f"{layer}.*" if layer and tensor in ("weight", "bias") else name


def _short(names: list[str], loaded: Iterable[str]) -> list[str]:
    """With one pattern for a module of which nothing was loaded. A league has many such."""
    modules = {name.partition("/")[0] for name in loaded}
    parts = (name.partition("/") for name in names)
    short = (
        f"{m}/*" if slash and m not in modules else m + slash + rest for m, slash, rest in parts
    )
    return list(dict.fromkeys(short))


@dataclasses.dataclass(frozen=True, repr=False)
class WarmStartReport:
    """Each name is that of a tensor, after `module/` in a multi-agent run.

    Attributes:
        sources: For each of the target's names that was loaded, the source's.
        unused: The source's that went nowhere.
        untouched: The target's that are as they were.
    """

    sources: dict[str, str]
    unused: list[str]
    untouched: list[str]

    @property
    def loaded(self) -> list[str]:
        """The target's names."""
        return list(self.sources)

    def __repr__(self) -> str:
        entries = [("loaded", target, source) for target, source in self.sources.items()]
        entries += [("unused", "-", name) for name in _short(self.unused, self.sources.values())]
        entries += [("untouched", name, "-") for name in _short(self.untouched, self.sources)]
        by_layer: dict[tuple[str, ...], list[tuple[str, str, str]]] = {}
        for entry in entries:
            by_layer.setdefault(tuple(map(layer_of, entry)), []).append(entry)
        rows = [list(layer if len(each) > 1 else each[0]) for layer, each in by_layer.items()]
        return (
            f"{table([['', 'target', 'source'], *rows], left=range(3))}\n{len(self.sources)} "
            f"loaded, {len(self.unused)} unused, {len(self.untouched)} untouched"
        )
