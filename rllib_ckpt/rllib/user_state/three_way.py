"""The three-way merge: what training learned is the checkpoint's, and an edit is the script's.

A leaf has a first value, as the saving run built it, a saved one, and the one that it has now, as
the restoring run built it. Where now differs from first, now wins. Elsewhere the saved one does.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from rllib_ckpt import schema
from rllib_ckpt.rllib.user_state import data, marks
from rllib_ckpt.rllib.user_state.marks import Level, Mark, Marker, Script
from rllib_ckpt.state import renaming
from rllib_ckpt.state.findings import Finding

Path = tuple[str, ...]  # an attribute's name, and the tokens of the parts below it
Learned = tuple[Path, str, str]  # with the first and the saved value, as the log shows them

_NOTHING = "nothing"
_MOVED = "another of the objects that were built"
_OBJECT = "a ", "an ", "[", "{"  # how the log begins to show one
_MOST_LEARNED = 2000  # leaves of one attribute. Beyond that, each of them counts as learned.
_MOST_GAINED = 64
_LARGEST_UNSAVED = 4096  # bytes of the first values of an attribute that is not saved


@dataclasses.dataclass
class Build:
    """How one object was built: the first values of the merge, and what made them."""

    marks: dict[str, Mark]
    script: Script = dataclasses.field(default_factory=Script)
    settings: str = ""  # a digest
    seed: str = ""  # empty without one
    place: str = ""  # the index of its runner, and of its env
    is_env: bool = False
    defaults: dict[str, Mark] = dataclasses.field(default_factory=dict)  # those of its class
    is_played: bool = False  # RLlib's check of an env has stepped it with random actions

    def firsts(self) -> dict[str, str]:
        return {name: marks.dumps(each) for name, each in self.marks.items()}

    def inherit(self, firsts: dict[str, str]) -> list[str]:
        """Counts it as built like an earlier object. Returns the attributes in which it was not."""
        differing = [n for n, stored in self.firsts().items() if firsts.get(n, stored) != stored]
        pending = [(marks.loads(firsts[name]), self.marks[name]) for name in differing]
        self.marks |= {name: then for name, (then, _) in zip(differing, pending, strict=True)}
        for then, now in pending:  # an edit still gives the values of this build
            then.key, then.value, then.shown = now.key, now.value, _shown(then)
            inner = then.parts or {}
            pending += [(inner[k], each) for k, each in (now.parts or {}).items() if k in inner]
        return differing

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()  # a copy of its holder has no use for it


def record(
    build: Build, values: schema.Attributes, gone: Collection[str], foreign: Collection[int] = ()
) -> schema.Built:
    """Returns what a later merge needs. `values` are those that may have changed."""
    firsts, learned = {}, dict[str, str | None]()
    for name, first in {**build.defaults, **build.marks}.items():
        is_whole = name in values or len(marks.dumps(first)) <= _LARGEST_UNSAVED
        firsts[name] = marks.dumps(first, is_whole)
        if name in gone:
            learned[name] = json.dumps([((name,), first.shown, _NOTHING)])
    built = [each.objects for each in build.marks.values() if each.objects]
    for name, value in values.items():
        known = build.marks.get(name) or build.defaults.get(name)
        walk = _learned(known, name, value, (name,), Marker(foreign), built)
        if found := list(itertools.islice(walk, _MOST_LEARNED)):
            learned[name] = json.dumps(found) if len(found) < _MOST_LEARNED else None
    code, inputs = build.script
    return schema.Built(
        firsts=firsts,
        learned=learned,
        code=code,
        inputs=inputs,
        settings=build.settings,
        seed=build.seed,
        place=build.place,
    )


def has_changed(first: Mark | None, name: str, value: object, foreign: Collection[int]) -> bool:
    return any(_learned(first, name, value, (name,), Marker(foreign, _MOST_LEARNED * 10), []))


def _learned(
    first: Mark | None,
    key: object,
    value: Any,
    path: Path,
    marker: Marker,
    built: list[dict[int, object]],
) -> Iterator[Learned]:
    """Yields the changed leaves. `built` has the objects in each attribute at the build, by id."""

    def changed() -> Learned:
        return path, first.shown if first else _NOTHING, marks.shown(key, value, marker.known)

    if first is None or first.kind != marks.kind_of(value):
        yield changed()
    elif value is not first.value and any(id(value) in each for each in built):
        yield path, first.shown, _MOVED  # as in `self.stage = self.stages[1]`
    elif not first.text:
        return
    elif first.parts is None or (parts := _first_parts(first.parts, value)) is None:
        is_resized = isinstance(value, list) and str(len(value)) != first.shape
        is_resized |= first.length is not None and first.length != len(value)
        now = Mark() if is_resized else marker.mark(key, value)
        if (now.text, now.shape) != (first.text, first.shape):
            yield changed()
    else:
        gained = itertools.islice((each for each in parts if each not in first.parts), _MOST_GAINED)
        for token in (*first.parts, *gained):
            if token in parts:
                yield from _learned(
                    first.parts.get(token), *parts[token], (*path, token), marker, built
                )
            else:
                yield (*path, token), first.parts[token].shown, _NOTHING


def _first_parts(firsts: dict[str, Mark], value: object) -> data.Parts | None:
    """Returns the parts that `_learned` looks at, and not all that a dict has gained."""
    parts = data.parts_of(value, len(firsts) + _MOST_GAINED)
    return parts if parts is None or firsts.keys() <= parts.keys() else data.parts_of(value)


class Edit(NamedTuple):
    path: Path
    now: Mark | None  # None if the script no longer makes it
    only_if_absent: bool = False


class ThreeWay:
    """The merge for one object. It decides from marks alone, so a preview loads no attribute.

    Args:
        kind: The name of its class.
        listed: The attributes that the user wants back even if they are drawn anew.
        is_exact: All of its attributes are saved, and not only those that have changed.
        was: The name that its class had.
    """

    def __init__(
        self,
        kind: str,
        saved: schema.Built,
        build: Build,
        listed: Collection[str] = (),
        is_exact: bool = False,
        was: str = "",
    ) -> None:
        self.edits: list[Edit] = []
        self.findings: list[Finding] = []
        # By an env's attribute: what to say of it, unless a reset shows that it is an episode's.
        self.doubts: dict[str, str] = {}
        # A digest of code begins with the version of its Python, and tells nothing under another.
        is_comparable = saved["code"].partition(" ")[0] == build.script.code.partition(" ")[0]
        self.is_code_edited = is_comparable and saved["code"] != build.script.code
        self.is_edited = self.is_code_edited  # beyond doubt
        self._kind, self._build, self._listed, self._is_exact = kind, build, listed, is_exact
        self._renaming, self._moves = renaming.current(), list[tuple[Path, str]]()
        self._kinds = was or kind, kind
        self._is_partial = saved.get("is_partial", False)
        # What the two builds have in common, by which `_is_luck` tells chance from an edit.
        inputs = saved["inputs"] or build.script.inputs
        is_same = (inputs, saved["settings"]) == (build.script.inputs, build.settings)
        self._is_same_script = is_same and not self.is_code_edited
        self._has_same_code = inputs == build.script.inputs and not self.is_code_edited
        self._is_noisy = not build.seed or saved["seed"] != build.seed
        self._has_moved = saved["place"] not in ("", build.place)
        # What training has changed: whole attributes, leaves, and the holders of those leaves.
        self._all_learned = {name for name, found in saved["learned"].items() if found is None}
        self._learned = {
            tuple(path): (first, last)
            for found in saved["learned"].values()
            for path, first, last in json.loads(found or "[]")
        }
        self._above_learned = {path[:end] for path in self._learned for end in range(len(path))}
        now = {**build.defaults, **build.marks}
        firsts = {
            name: now[name] if name in now and marks.dumps(now[name]) == text else marks.loads(text)
            for name, text in saved["firsts"].items()
        }
        self._is_noisy |= any(_is_drawn_anew(firsts[name], now.get(name)) for name in firsts)
        if self.is_code_edited:
            self.findings.append(Finding("edited", kind, "its code"))
        self._parts(Mark(kind=kind, parts=firsts), root := Mark(kind=kind, parts=now), (), ())
        self._start_fresh(root)
        if build.is_env and saved["settings"] != build.settings and not self._is_partial:
            for name, detail in self._made_later():
                if any(edit.path == (name,) for edit in self.edits):
                    continue
                self.doubts[name] = f"{self._name((name,))}: {detail}"
                self.findings.append(Finding("restored", self._name((name,)), detail))  # to preview

    def _new_name(self, name: str) -> str:
        return self._renaming.new_name(name, *self._kinds)

    def learned(self) -> Iterator[Finding]:
        """Yields a finding for each learned leaf that is restored."""
        edited = {edit.path for edit in self.edits}
        for path, (_, last) in self._learned.items():
            new = (self._new_name(path[0]), *path[1:])
            if edited.isdisjoint(new[: end + 1] for end in range(len(new))):
                was = self._name(path) if new != path else ""
                yield Finding("restored", self._name(new), last, was=was)
        for name in sorted(self._all_learned - {path[0] for path in edited if len(path) == 1}):
            yield Finding("restored", self._name((self._new_name(name),)))

    def apply(
        self, values: schema.Attributes, built: Callable[[Path, Mark], object] | None = None
    ) -> None:
        """Writes the edits into saved values, whose own names are the new ones already."""
        for path, token in self._moves:
            holder, parts = locate(values, path)
            if path[-1] in parts:
                key, value = parts[path[-1]]
                data.remove_part(holder, key)
                data.set_part(holder, token, value)
        found: dict[Path, tuple[Any, data.Parts]] = {}
        for path, now, only_if_absent in self.edits:
            if path[0] not in values:
                continue
            holder, parts = found.get(path[:-1]) or locate(values, path)
            found[path[:-1]] = holder, parts
            key = parts[path[-1]][0] if path[-1] in parts else now and now.key
            if now is None and path[-1] in parts:
                data.remove_part(holder, key)
            elif now and holder is not None and not (only_if_absent and path[-1] in parts):
                data.set_part(holder, key, built(path, now) if built else now.value)

    def _parts(self, first: Mark, now: Mark, old: Path, new: Path) -> None:
        """Merges the parts at a path, which is `old` in the checkpoint and `new` in the script."""
        firsts, nows = first.parts or {}, now.parts or {}
        tokens = {each: self._new_token(each, old, first.kind) for each in firsts}
        taken = set(tokens.values())
        added = {token: each for token, each in nows.items() if token not in taken}
        for each, token in tokens.items():
            if token != each and new:
                self._moves.append(((*new, each), token))
            if token in nows:
                self._walk(firsts[each], nows[token], (*old, each), (*new, token))
            elif not self._is_partial:
                heirs = [k for k, m in added.items() if _has_role(m, firsts[each], first.kind, old)]
                self._decide(firsts[each], None, (*old, each), (*new, token), heirs)
        for token, gained in added.items():
            if not self._is_partial:
                self._decide(None, gained, (*old, token), (*new, token))
            elif new:
                self.edits.append(Edit((*new, token), gained, only_if_absent=True))

    def _walk(self, first: Mark, now: Mark, old: Path, new: Path) -> None:
        if (first is now and not now.has_code) or self._learned.get(old, ("", ""))[1] == _MOVED:
            return
        kind = self._renaming.new_name(first.kind) or now.kind
        is_alike = kind == now.kind and (first.shape or now.shape) == now.shape
        has_parts = first.parts is not None and now.parts is not None
        if has_parts and is_alike and old in self._learned:  # training has replaced all of it
            if first.text != now.text:
                self._decide(first, now, old, new)
        elif has_parts and is_alike:
            self._parts(first, now, old, new)
        elif _differ(first, now, self._is_partial):
            self._decide(first, now, old, new)
        elif now.has_code and not self._is_learned(old):
            self.edits.append(Edit(new, now))  # a saved copy would still call the old code

    def _decide(
        self,
        first: Mark | None,
        now: Mark | None,
        old: Path,
        new: Path,
        heirs: Collection[str] = (),
    ) -> None:
        """Notes an edit and its finding for a leaf that differs, unless that is chance."""
        is_learned, name = self._is_learned(old), self._name(new)
        is_default = new[0] in self._build.defaults.keys() - self._build.marks.keys()
        if is_default and not self._is_learned(old[:1]):
            return  # it is told with the attributes of the class
        level = _level(first, now, new[-1], self._build.is_env)
        then, last = self._learned.get(old) or (_shown(first), "its saved value")
        is_text = now is not None and now.kind == "str"
        is_luck = not _is_reshaped(first, now) and self._is_luck(level, is_learned, new[0], is_text)
        if is_luck or (_is_reordered(first, now) and (is_learned or self._is_same_script)):
            is_usual = self._is_same_script and (self._build.is_env or level > Level.WHOLE)
            if level <= Level.FINE and is_learned and not is_usual and new[0] not in self._listed:
                detail = (
                    f"{last}, as it looks like chance that it starts as {_shown(now)}, not {then}"
                )
                # Of a number, a reset does not show whether it sets it anew or counts on from it.
                if self._build.is_env and (new[1:] or last.startswith(_OBJECT)):
                    said = filter(None, [self.doubts.get(new[0]), f"{name}: {detail}"])
                    self.doubts[new[0]] = "; ".join(said)
                else:
                    self.findings.append(Finding("restored", name, detail, is_doubtful=True))
            return
        self.edits.append(Edit(new, now))
        is_doubtful = self._is_same_script and not is_learned and level > Level.TYPED
        self.is_edited |= not is_doubtful or _is_reshaped(first, now)
        # RLlib's check of an env has left whatever its random actions led to.
        is_leftover = self._is_same_script and self._build.is_played
        if now is None and is_learned:
            self.findings.append(self._dropped(old, last, [(*new[:-1], each) for each in heirs]))
        elif now is None:
            detail = "the script no longer sets it"
            self.findings.append(Finding("dropped", name, detail, quiet=is_leftover))
        elif is_learned:
            detail = f"first {then}, saved {last}, now {now.shown}, which is used"
            detail = detail if then and now.shown else "it starts anew, as the script builds it"
            self.findings.append(_of_class(Finding("edited", name, detail), first, now))
        elif first is None:
            self.findings.append(Finding("new", name, now.shown, quiet=self._is_same_script))
        else:
            is_quiet = is_doubtful or is_leftover or (level >= Level.FINE and self._has_same_code)
            detail = f"{then} -> {now.shown}" if then else f"now {now.shown}"
            self.findings.append(Finding("edited", name, detail, quiet=is_quiet))

    def _is_luck(self, level: int, is_learned: bool, attribute: str, is_text: bool) -> bool:
        """Tells whether two builds differ by chance. See docs/contributing/architecture.md."""
        is_listed, is_played = attribute in self._listed, self._build.is_played
        if level == Level.WEIGHTS or (is_learned and (level == Level.DRAWN or is_played)):
            return True
        if is_listed and (level >= Level.FINE or is_text):
            return True
        if level == Level.FINE and is_learned and self._has_same_code:
            return True
        if not self._is_same_script:
            return False
        if level >= Level.FINE or (is_played and self._is_exact):
            return True
        if not self._is_noisy or self._has_moved:  # as with `self.cursor = 1000 * worker_index`
            return False
        is_kept = is_learned or is_listed or self._is_exact
        return (level == Level.WHOLE and is_kept) or (is_learned and self._build.is_env)

    def _made_later(self) -> Iterator[tuple[str, str]]:
        """Names what an env may have loaded at its first reset, which looks as if learned."""
        advice = "If it stems from the old settings, name it in `start_fresh`"
        for (old, *inside), (first, last) in self._learned.items():
            if not inside and first in ("None", _NOTHING) and last.startswith(_OBJECT):
                yield self._new_name(old), f"{last}. {advice}"

    def _dropped(self, path: Path, last: str, heirs: list[Path]) -> Finding:
        name, dotted = self._name(path), ".".join(path)
        if not heirs or self._renaming.is_fresh(dotted, *self._kinds, fits=False):
            return Finding("dropped", name, f"it was saved as {last}")
        return unclaimed(name, [self._name(each) for each in heirs])

    def _start_fresh(self, now: Mark) -> None:
        if not self._renaming.start_fresh:
            return
        paths = [*self._learned, *((name,) for name in self._all_learned)]
        starts = dict.fromkeys(path[: end + 1] for path in paths for end in range(len(path)))
        fresh = [p for p in starts if self._renaming.is_fresh(".".join(p), *self._kinds)]
        for path in (path for path in fresh if path[:-1] not in fresh):
            self.edits = [each for each in self.edits if each.path[: len(path)] != path]
            self.edits.append(Edit(path, now.at(path)))
            self.findings.append(Finding("new", self._name(path), "it starts fresh"))
            self.is_edited = True

    def _is_learned(self, path: Path) -> bool:
        is_within = path in self._learned or path in self._above_learned
        return is_within or path[0] in self._all_learned

    def _new_token(self, token: str, path: Path, kind: str) -> str:
        if not path:
            return self._new_name(token)
        if not self._renaming.renamed:
            return token
        whole = ".".join((*path, token))
        if (new := self._new_name(whole)).rpartition(".")[2] != whole.rpartition(".")[2]:
            return new.rpartition(".")[2]
        return token if kind == "dict" else self._renaming.new_name(token, kind)

    def _name(self, path: Path) -> str:
        return ".".join((self._kind, *path) if self._kind else path)


def unclaimed(name: str, heirs: list[str]) -> Finding:
    """Refuses saved state that matches nothing, while something new stands in its role."""
    return Finding(
        "dropped",
        name,
        refusal=f"The saved state of {name} matches nothing, and {' and '.join(heirs[:3])} is new. "
        f"If it is not the same thing under a new name, drop it with start_fresh={[name]!r}.",
        renamed=((name, heirs[0]),),
    )


def locate(values: schema.Attributes, path: Path) -> tuple[Any, data.Parts]:
    """Returns what holds the end of a path, and its parts. None if the path leads nowhere."""
    holder: Any = values
    for token in path[:-1]:
        holder = (data.parts_of(holder) or {}).get(token, (None, None))[1]
    parts = data.parts_of(holder)
    return (None, {}) if parts is None else (holder, parts)


def _differ(first: Mark, now: Mark, is_partial: bool) -> bool:
    if _is_reshaped(first, now):
        return True
    if is_partial:  # whose texts are the values themselves, or a deque's bound
        is_shown = bool(now.text) and not (now.kind == "list" and now.shown.startswith("a "))
        return is_shown and first.text not in ("", now.text, now.shown, now.shape)
    return first.kind != now.kind or bool(first.text and now.text and first.text != now.text)


def _is_reshaped(first: Mark | None, now: Mark | None) -> bool:
    """Tells whether a shape differs. The length of a list does not count, as it may be drawn."""
    if first is None or now is None or first.kind == "list":
        return False
    return bool(first.shape and now.shape) and first.shape != now.shape


def _is_reordered(first: Mark | None, now: Mark | None) -> bool:
    """Tells whether only an order differs, as that of a set of strings does in each process."""
    return first is not None and now is not None and "" != first.words == now.words


def _is_drawn_anew(first: Mark, now: Mark | None) -> bool:
    if now is None or first.text == now.text:
        return False
    if min(first.level, now.level) >= Level.DRAWN or _is_reordered(first, now):
        return True
    parts = now.parts or {}
    return any(_is_drawn_anew(each, parts.get(k)) for k, each in (first.parts or {}).items())


def _level(first: Mark | None, now: Mark | None, token: str, is_env: bool) -> int:
    if first and now:
        if first.kind == "list" and first.shape != now.shape:
            return min(first.level, now.level, Level.WHOLE)
        is_other_object = now.parts is not None and first.kind != now.kind
        return Level.TYPED if is_other_object else min(first.level, now.level)
    level = marks.level_of_text(token)  # of a key that comes or goes
    return level if level == Level.FINE or is_env else Level.TYPED


def _shown(leaf: Mark | None) -> str:
    if leaf is None:
        return _NOTHING
    return leaf.shown or (leaf.text if leaf.kind in ("int", "float", "bool", "NoneType") else "")


def _has_role(new: Mark, gone: Mark, holder: str, path: Path) -> bool:
    """Tells whether `new` may be `gone`, renamed. A dict's keys are data, and come and go."""
    return holder != "dict" and new.kind == gone.kind and (not path or new.text == gone.text)


def _of_class(finding: Finding, first: Mark | None, now: Mark) -> Finding:
    """Refuses instead if only the class differs, since that has most likely been renamed."""
    if first and first.parts and now.parts and first.kind != now.kind:
        is_spent = renaming.current().is_fresh(first.kind, fits=False)
        if first.parts.keys() == now.parts.keys() and not is_spent:
            return unclaimed(first.kind, [now.kind])
    return finding
