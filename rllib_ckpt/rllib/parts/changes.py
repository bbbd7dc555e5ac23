"""The attributes of the user's objects that have changed since the build: saved, and put back."""

from collections import deque

from rllib_ckpt import schema
from rllib_ckpt.rllib.parts import baseline, data, ownership
from rllib_ckpt.rllib.parts.baseline import LIMIT, Baseline, Lookup, Start
from rllib_ckpt.rllib.parts.data import Dump, NotData, Obstacle
from rllib_ckpt.rllib.parts.putting_back import Origins, Restore
from rllib_ckpt.rllib.parts.scopes import Scope
from rllib_ckpt.state import attributes
from rllib_ckpt.state.findings import Finding
from rllib_ckpt.state.merging import is_trainable
from rllib_ckpt.state.reach import reachable


def take(scope: Scope) -> schema.Changes:
    """The tensors in the result are the live ones."""
    built, lookup, objects = baseline.of(scope.home), Lookup(scope), {}
    origins = _still_in_place(scope, built, lookup)
    for key, owner in scope.owners.items():
        values = baseline.watched(owner, scope.saves_unlisted)
        if values or ownership.is_users(owner):
            objects[key] = _take_one(owner, values, key, built, lookup, origins)
    saved = schema.Changes(settings=built.digest, unlisted=scope.saves_unlisted, objects=objects)
    if scope.saves_unlisted:
        saved["requires_grad"] = baseline.take_requires_grad(scope.networks(), built.requires_grad)
    return saved


def put(scope: Scope, saved: schema.Changes | None, moved: bool = False) -> None:
    """`saved` is None in a state of format 1."""
    if saved is None:
        return
    built, lookup = baseline.of(scope.home), Lookup(scope)
    built.has_been_restored = True
    unlisted = scope.saves_unlisted and saved["unlisted"]
    for key, entry in saved["objects"].items():
        if key in scope.owners:
            restore = Restore(scope.owners[key], key, entry, built, lookup, moved)
            restore.run(unlisted, settings_differ=saved["settings"] != built.digest)
        elif unlisted and schema.names_in(entry) and not key.startswith("modules/"):
            built.warn(f"This run has no {key}, so its saved attributes are not restored.")
    if unlisted:
        baseline.put_requires_grad(
            scope.networks(), built.requires_grad, saved.get("requires_grad", {})
        )
        note_left_out(scope.home, saved)


def fingerprints(scope: Scope) -> dict[tuple[str, str], object]:
    """Equal at two moments if no attribute that is data has changed in between."""
    lookup, found = Lookup(scope), dict[tuple[str, str], object]()
    for key, owner in scope.owners.items():
        for name, value in ownership.own_values(owner).items():
            dump = lookup.dump(name, value)
            found[key, name] = repr(value) if dump is None else getattr(dump, "digest", None)
    return found


def note_left_out(home: object, saved: schema.Changes) -> None:
    built = baseline.of(home)
    for entry in saved["objects"].values():
        by_reason: dict[str, list[str]] = {}
        for name, reason in entry["left_out"].items():
            built.left_out[f"{entry['kind']}.{name}"] = reason
            by_reason.setdefault(reason, []).append(name)
        for reason, names in by_reason.items():
            built.warn(
                f"The checkpoint lacks {', '.join(names)} of {entry['kind']}: {reason}. List in "
                "`checkpoint_attributes` what is to be saved.",
            )


def only_left_out(kind: str, left_out: dict[str, str]) -> schema.ChangedAttributes:
    """For an object of which nothing is saved here."""
    return schema.ChangedAttributes(
        kind=kind,
        plain={},
        pickled_names=[],
        rebound=[],
        present=[],
        unchanged=[],
        removed=[],
        outlines={},
        copies={},
        left_out=left_out,
    )


def _still_in_place(scope: Scope, built: Baseline, lookup: Lookup) -> Origins:
    """The objects from the build that a restore fills, whatever refers to them."""
    found = {}
    for key, owner in scope.owners.items():
        listed, starts = attributes.declared(owner), built.starts.get(key, {})
        for name, value in baseline.watched(owner, scope.saves_unlisted).items():
            if name in starts and starts[name].contents:
                inside = baseline.contents_of(name, value, lookup.names, like=starts[name].contents)
                for path, obj in inside.items():
                    if name not in listed or is_trainable(obj):
                        found[key, path] = obj
    return found


def _take_one(
    owner: object,
    values: schema.Attributes,
    key: str,
    built: Baseline,
    lookup: Lookup,
    origins: Origins,
) -> schema.ChangedAttributes:
    starts, listed = built.starts.get(key, {}), attributes.declared(owner)
    changed: dict[str, Dump | None] = {}
    obstacles: dict[str, NotData | str] = {}
    unchanged, sought = [], set(map(id, origins.values()))
    for name, value in values.items():
        start = starts.get(name)
        if name in listed and not _needs_objects(value, start):
            continue
        dump = lookup.dump(name, value, None if name in listed else LIMIT, sought)
        if isinstance(dump, NotData):
            # Of a module that was added in training, nothing is known to be new.
            if name not in listed and key in built.starts and not _was_obstacle(start):
                obstacles[name] = dump
        elif start is not None and start.is_kept(value, dump):
            unchanged.append(name)
        elif dump is not None and dump.pickled is None:
            obstacles[name] = f"it is larger than {LIMIT >> 20} MB"
        elif name not in listed and (error := built.load_error(owner, name, dump, lookup)):
            obstacles[name] = f"its pickle does not load ({error})"
        else:
            changed[name] = dump
    unlisted = {name: values[name] for name in changed if name not in listed}
    left_out = _left_out(obstacles, unlisted)
    changed = {name: dump for name, dump in changed.items() if name not in left_out}
    pickled = {name: values[name] for name, dump in changed.items() if dump is not None}
    entry: schema.ChangedAttributes = {
        "kind": type(owner).__name__,
        "plain": {name: values[name] for name in changed if name not in pickled},
        "pickled_names": list(pickled),
        "rebound": [name for name in pickled if _is_rebound(values[name], starts.get(name))],
        "present": list(ownership.own_values(owner)),
        "unchanged": unchanged,
        "removed": [name for name in starts if not hasattr(owner, name)],
        "outlines": {name: starts[name].outline for name in changed if name in starts},
        "copies": {n: c for n in changed if (c := _copied(values[n], starts.get(n), built))},
        "left_out": left_out,
    }
    if pickled:  # together, since an optimizer refers to the parameters of a module beside it
        dumps = [dump for dump in changed.values() if dump is not None]
        held = {each for dump in dumps for each in dump.found}
        tops = [(key, (name,)) for name in pickled]  # of which `rebound` tells
        if inside := {at: obj for at, obj in origins.items() if id(obj) in held and at not in tops}:
            pickled[schema.ORIGINS] = inside
        dump = dumps[0]
        if len(pickled) > 1:
            dump = data.dump(pickled, lookup.names)
        entry["pickled"], entry["tensors"] = dump.pickled or b"", dump.tensors
    return entry


def _left_out(obstacles: dict[str, NotData | str], changed: schema.Attributes) -> dict[str, str]:
    """What is not saved of an object that has gained things which cannot be, and why."""
    left_out = {}
    for name, obstacle in obstacles.items():
        if isinstance(obstacle, str):
            left_out[name] = obstacle
        elif obstacle.obstacle is Obstacle.HANDLE:
            reason = f"the object gained {obstacle} in `{name}` after it was built"
            return dict.fromkeys(changed, reason)
        for flag in (each for each, value in changed.items() if isinstance(value, bool)):
            left_out[flag] = f"it may be a flag for `{name}`, which is not saved"
    return left_out


def _needs_objects(value: object, start: Start | None) -> bool:
    """Whether a listed value holds objects with a `state_dict` that a new build may lack."""
    if start is not None and attributes.has_state_dict(start.value):
        return False
    return any(attributes.has_state_dict(each) for each in _items_in(value))


def _items_in(value: object) -> list[object]:
    """The value and all that its containers hold. They may hold each other, as in a tree."""
    found = []

    def is_leaf(obj: object) -> bool:
        found.append(obj)
        return not isinstance(obj, dict | list | tuple | deque)

    reachable(value, is_end=is_leaf)
    return found


def _was_obstacle(start: Start | None) -> bool:
    return start is not None and isinstance(start.dump, NotData)


def _is_rebound(value: object, start: Start | None) -> bool:
    """Whether it is another object than the one that was built, which then must not be filled."""
    if start is None or start.value is None:  # an optimizer may hold what was made since
        return not any(is_trainable(each) for each in _items_in(value))
    return value is not start.value


def _copied(value: object, start: Start | None, built: Baseline) -> dict[str, str]:
    """The settings that a value may have been read from, at its first use."""
    is_telling = isinstance(value, str) or (isinstance(value, float) and value not in (0, 1))
    if not is_telling or (start is not None and start.value is not None):
        return {}
    return {name: text for name, text in built.settings.items() if text == repr(value)}


def review(scope: Scope, saved: schema.Changes | None) -> list[Finding]:
    return []
