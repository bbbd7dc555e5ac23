"""The arguments of `warm_start` that say what goes where."""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping

from rllib_ckpt.api.reusing.sources import Array, Source
from rllib_ckpt.errors import UsageError
from rllib_ckpt.state.weights import some_names

Modules = Mapping[str, str] | Iterable[str] | str | None
Patterns = Iterable[str] | str | None
Rename = Mapping[str, str] | Callable[[str], str] | None


def module_pairs(modules: Modules, targets: Collection[str], source: Source) -> dict[str, str]:
    """For each of the target's modules that is to be loaded, the source's."""
    sources = list(source.weights)
    if not sources:
        raise UsageError(f"{source.name} holds no weights.")
    if modules is None:
        ids = [each for each in targets if each in sources] or list(targets)
    else:
        ids = _listed("modules", modules)
    pairs = {each: sources[0] if len(sources) == 1 else each for each in ids}
    if isinstance(modules, Mapping):
        pairs = dict(modules)
    if pairs and pairs.keys() <= set(targets) and set(pairs.values()) <= set(sources):
        return pairs
    raise UsageError(
        f"The target has the modules {list(targets)}, and {source.name} has {sources}. "
        "Say which goes where, as modules={target's id: source's id}"
        + ("." if modules is None else f", which {modules!r} does not.")
    )


class Selection:
    """`only` and `skip`. A pattern also takes in all that lies below the name that it matches."""

    def __init__(self, only: Patterns, skip: Patterns) -> None:
        self._only = None if only is None else _listed("only", only)
        self.skip = [] if skip is None else _listed("skip", skip)
        self._used: set[str] = set()

    def takes(self, module_id: str, name: str) -> bool:
        is_skipped = self.skips(module_id, name)
        is_wanted = self._only is None or self._matches(self._only, module_id, name)
        return is_wanted and not is_skipped

    def skips(self, module_id: str, name: str) -> bool:
        return self._matches(self.skip, module_id, name)

    def idle_patterns(self) -> list[str]:
        """Those that have matched no name so far."""
        return [each for each in [*(self._only or ()), *self.skip] if each not in self._used]

    def _matches(self, patterns: list[str], module_id: str, name: str) -> bool:
        found = {
            pattern
            for pattern in patterns
            for spelling in (name, f"{module_id}/{name}")
            for widened in (pattern, f"{pattern.rstrip('./')}[./]*")
            if fnmatch.fnmatchcase(spelling, widened)
        }
        self._used |= found
        return bool(found)


def renamed(names: Collection[str], rename: Rename) -> dict[str, str]:
    """By the name that each of the source's weights is to go by, the name that it has."""
    if callable(rename):
        new_names = [rename(name) for name in names]
    elif isinstance(rename, Mapping):
        new_names = [_with_prefix_replaced(name, rename) for name in names]
    elif rename is None:
        new_names = list(names)
    else:
        raise UsageError(f"rename must be a dict or a function, not {rename!r}.")
    # A weight that was renamed takes the place of one that has that name already.
    pairs = sorted(zip(new_names, names, strict=True), key=lambda pair: pair[0] != pair[1])
    return dict(pairs)


def check_rename(rename: Rename, weights: Iterable[Mapping[str, Array]]) -> None:
    if not isinstance(rename, Mapping):
        return
    names = [name for each in weights for name in each]
    for old, new in rename.items():
        if not isinstance(old, str) or not isinstance(new, str):
            raise UsageError(f"rename must map names to names, not {old!r} to {new!r}.")
        if not any(_starts_with(name, _parts(old)) for name in names):
            raise UsageError(
                f"rename goes from the source's names to the target's, and the source has no "
                f"{old!r}. It has: {some_names(names)}."
            )


def _with_prefix_replaced(name: str, rename: Mapping[str, str]) -> str:
    for old in sorted(rename, key=len, reverse=True):
        if _starts_with(name, _parts(old)):
            return ".".join([*_parts(rename[old]), *name.split(".")[len(_parts(old)) :]])
    return name


def _parts(prefix: str) -> list[str]:
    """ "body", "body." and "body.*" mean the same."""
    return [part for part in prefix.rstrip("*").split(".") if part]


def _starts_with(name: str, parts: list[str]) -> bool:
    return name.split(".")[: len(parts)] == parts


def _listed(argument: str, given: Iterable[str] | str) -> list[str]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(each, str) for each in listed):
        raise UsageError(f"{argument} must be a string or a list of strings, not {given!r}.")
    return listed
