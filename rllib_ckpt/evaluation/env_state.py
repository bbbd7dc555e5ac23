"""Giving the env and its wrappers the attributes of the user's that they had in the run.

Those of the env are the task's, such as a curriculum's level. Those of a wrapper of observations or
actions are the policy's, such as a running mean.
"""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator
from typing import Any

import gymnasium as gym

from rllib_ckpt import schema
from rllib_ckpt.errors import CheckpointError, UsageError, explained
from rllib_ckpt.evaluation.task import Evaluated, Task, read_pickle
from rllib_ckpt.evaluation.wrapping import (
    GENERATORS,
    OF_POLICY,
    OR_FRESH,
    is_of_task,
    require_wrappers,
)
from rllib_ckpt.reading.files.records import Record, short_name
from rllib_ckpt.rllib.envs import nesting, wrappers
from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.envs.wrappers import Entries, is_wrapper
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving.stock_classes import real
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.convert import unpack, unpack_placed
from rllib_ckpt.state.origins import is_users_class
from rllib_ckpt.state.reach import reachable
from rllib_ckpt.state.rng import rngs_preserved
from rllib_ckpt.state.tree import PLAIN, preserved

_STATISTICS = {"obs_rms", "return_rms"}


class EnvState:
    """The user's attributes for one checkpoint in one task, which may be that of another.

    Attributes:
        shown: The numbers and texts in which the task differs from a new env.
    """

    def __init__(self, env: Env, task: Task, own: Evaluated) -> None:
        self._env, self._task, self._own = env, task, own
        self._owners: dict[str, Any] = wrappers.owners_among(nesting.nested(env))
        self.shown: dict[str, Any] = {}
        self._entries: Entries = {}
        self._first_looks: dict[str, tuple[Any, Any]] = {}

    @contextlib.contextmanager
    def applied(self, trial: Callable[[], Callable[[], object]]) -> Iterator[None]:
        """Gives the env its state for the block.

        `trial` plays once, and gives a function that repeats those actions and returns the rewards.
        """
        if self._task.is_fresh:
            yield
            return
        if (built_with := set_up_of(self._task.of)) and self._makes_its_env():
            wrappers.put_set_up(self._env, built_with)
        self._entries = self._loaded(self._own)
        require_wrappers(self._own.checkpoint.folder, needed_wrappers(self._own), self._env)
        others = self._entries if self._task.of is self._own else self._loaded(self._task.of)
        doubtful = self._choose(others)
        with _classes_preserved(self._owners, self._entries):
            built = {key: scopes.own_values(each) for key, each in self._owners.items()}
            if self._entries or doubtful:
                wrappers.record(self._env, wrappers.Setup())
                self._settle(doubtful, trial)
                self._start(built)
                self._refuse_idle_changes(built)
            self._put_listed(self._owners)
            self._first_looks = self._looks()
            yield
        self._refuse_learners()

    def begin_episode(self) -> None:
        """Starts what is the policy's from the saved state. The rest goes on, as in the run."""
        keys = [key for key in self._entries if isinstance(self._owners[key], OF_POLICY)]
        if keys:
            self._put({key: self._entries[key] for key in keys})
            self._put_listed(keys)

    def _makes_its_env(self) -> bool:
        """Tells whether the env is the one whose attributes are saved."""
        return not self._task.is_built_by_caller and not self._task.of.has_own_env

    def _takes_state(self, key: str) -> bool:
        return is_wrapper(key) or self._makes_its_env()

    def _loaded(self, run: Evaluated) -> Entries:
        found = {}
        for key, entry in saved_entries(run).items():
            if key not in self._owners or not self._takes_state(key):
                continue
            if is_wrapper(key) and entry["lost"]:
                name, why = next(iter(entry["lost"].items()))
                raise UsageError(
                    f"{run.checkpoint.folder} lacks `{name}` of {entry['kind']}, as {why}. Give an "
                    f"env that has it, and {OR_FRESH}."
                )
            # In another's task, a wrapper may have to go back to how it was built.
            if schema.names_in(entry) or (is_wrapper(key) and self._task.of is not self._own):
                found[key] = (
                    entry if run.checkpoint.folder.trusted else self._as_data(run, key, entry)
                )
        return found

    def _as_data(
        self, run: Evaluated, key: str, entry: schema.ChangedAttributes
    ) -> schema.ChangedAttributes:
        """Returns the entry with its pickles read by the reader that runs no code."""
        plain = data_in(run, entry)
        for name in schema.names_in(entry):
            if name not in plain and not _is_passing(self._env, self._owners[key], name):
                raise UsageError(
                    f"{run.checkpoint.folder} holds `{name}` of {entry['kind']}, which only "
                    "its own code can load. If you trust the checkpoint, pass trusted=True "
                    f"(--trusted). Or {OR_FRESH}."
                )
        return {**entry, "plain": plain, "pieces": [], "rebound": []}

    def _choose(self, of_task: Entries) -> Entries:
        """Takes the task's entries in. Returns those that may as well be the policy's."""
        own = self._entries
        self._entries = {key: entry for key, entry in own.items() if is_wrapper(key)}
        for key, entry in of_task.items():
            if not is_wrapper(key) and (entry := self._unless_changed(self._owners[key], entry)):
                self._entries[key] = entry
        if of_task is own:
            return {}
        open_ = [k for k in of_task if is_wrapper(k) and not isinstance(self._owners[k], OF_POLICY)]
        return {key: of_task[key] for key in open_}

    def _unless_changed(self, owner: object, entry: schema.ChangedAttributes) -> Any:
        """Returns the entry without the attributes that name or hold a key of the caller's.

        The merge lets stand whatever else the caller's `env_config` changes in the env.
        """
        given = self._task.changes
        if given and "built" not in entry:
            return None
        named = {n for n, v in scopes.own_values(owner).items() if _keys_in(n, v) & given.keys()}
        return {
            **entry,
            "plain": {name: v for name, v in entry["plain"].items() if name not in named},
            "pieces": [each for each in entry["pieces"] if named.isdisjoint(each["names"])],
        }

    def _refuse_idle_changes(self, built: dict[str, schema.Attributes]) -> None:
        """Refuses a key that leaves a new env as it was, and may be meant to undo a curriculum."""
        saved = self._task.of.checkpoint.config["env_config"]
        named = {key for each in built.values() for n, v in each.items() for key in _keys_in(n, v)}
        for key, value in self._task.changes.items() if self.shown else ():
            if key not in named and (key not in saved or not compare(value, saved[key])):
                raise UsageError(
                    f"The run had changed {', '.join(self.shown)}, and nothing tells whether "
                    f"{key}={value!r} is to undo that. To keep it, leave out that key. "
                    f"Or {OR_FRESH}."
                )

    def _settle(self, doubtful: Entries, trial: Callable[..., Callable[[], object]]) -> None:
        """Takes a wrapper's state from the task if the same actions earn other rewards with it."""
        if not doubtful:
            return
        self._put(self._entries)
        repeat = trial()

        def rewards(entries: Entries) -> object:
            self._put(entries)
            return repeat()

        expected = rewards(self._entries)
        is_repeatable = rewards(self._entries) == expected
        for key, entry in doubtful.items():
            is_reward = isinstance(self._owners[key], gym.RewardWrapper)
            own = self._entries.get(key)
            if (
                own is None
                or is_reward
                or (is_repeatable and rewards({**self._entries, key: entry}) != expected)
            ):
                self._entries[key] = entry
                expected = rewards(self._entries)

    def _start(self, built: dict[str, schema.Attributes]) -> None:
        with self._explained():
            wrappers.try_out(self._env, wrappers.packed(self._entries))
        for key, entry in self._entries.items():  # what a reset leaves is not of an episode
            now = scopes.own_values(self._owners[key])
            for name, value in entry["plain"].items():
                if is_of_task(self._owners[key], value, now.get(name), built[key].get(name)):
                    self.shown[f"{entry['kind']}.{name}"] = value
        self._put(self._entries)

    def _put(self, entries: Entries) -> None:
        with self._explained():
            failure = wrappers.put(self._env, wrappers.packed(entries))
        if failure:
            raise UsageError(f"{failure} Or {OR_FRESH}.")

    def _put_listed(self, keys: Collection[str]) -> None:
        """Puts in the attributes that a class names in `checkpoint_attributes`."""
        for key in keys:
            owner = self._owners[key]
            run = self._own if isinstance(owner, OF_POLICY) else self._task.of
            is_listing = not isinstance(owner, type) and attributes.declared(owner)
            if run.runner is None or not is_listing or not self._takes_state(key):
                continue
            values = listed_by(run).get(key.partition("/")[2], {})
            values = {k: v for k, v in values.items() if k.strip("_") not in self._task.changes}
            attributes.put(owner, real(values, f"state of {short_name(owner)}", run.checkpoint))
            if not isinstance(owner, OF_POLICY):
                plain = {name: v for name, v in values.items() if type(v) in PLAIN}
                self.shown |= {f"{short_name(owner)}.{name}": v for name, v in plain.items()}

    def _looks(self) -> dict[str, tuple[Any, Any]]:
        """Returns what goes into and comes out of each unsaved wrapper that may learn."""
        if self._task.is_built_by_caller:
            return {}
        found, saved = {}, saved_entries(self._own)
        for key, owner in self._owners.items():
            if key not in saved and isinstance(owner, gym.Wrapper) and is_users_class(type(owner)):
                is_listed = attributes.declared(owner) and self._own.runner
                has_statistics = hasattr(owner, "obs_rms") and self._own.checkpoint.normalizers()
                draws = any(isinstance(each, GENERATORS) for each in vars(owner).values())
                if not (is_listed or has_statistics or draws):
                    found[key] = _first_observation(owner.env), _first_observation(owner)
        return found

    def _refuse_learners(self) -> None:
        for key, (given, made) in self._looks().items():
            was_given, was_made = self._first_looks[key]
            if not compare(was_given, given) and compare(was_made, made):
                raise UsageError(
                    f"The wrapper {short_name(self._owners[key])} learns from episode to episode, "
                    f"and {self._own.checkpoint.folder} does not hold what it had learned. Give as "
                    f"env=... an env whose wrapper has that state, or {OR_FRESH}."
                )

    def _explained(self) -> contextlib.AbstractContextManager[None]:
        problem = f"The env cannot take its state from {self._own.checkpoint.folder}"
        return explained(problem, f"Give the env of the run, or {OR_FRESH}.")


def _is_passing(env: Env, owner: object, name: str) -> bool:
    """Tells whether an attribute is a matter of chance, or made anew for each episode."""
    found = []
    for _ in range(2):
        with rngs_preserved():
            env.reset(seed=0)
        found.append(getattr(owner, name, None))
    return found[0] is None or found[0] is not found[1] or isinstance(found[0], GENERATORS)


def data_in(run: Evaluated, entry: schema.ChangedAttributes) -> schema.Attributes:
    """Returns those of its attributes that are read without other objects."""
    found = dict(entry["plain"])
    for piece in entry["pieces"]:
        with contextlib.suppress(CheckpointError):
            for name, value in read_pickle(run.checkpoint, piece["pickled"], entry["kind"]).items():
                if not any(isinstance(each, Record) for _, each in reachable([value])):
                    found[name] = value
    return found


def needed_wrappers(run: Evaluated) -> set[str]:
    """Names the user's wrappers that had state, or that change observations or actions."""
    saved = saved_entries(run).items()
    needed = {entry["kind"] for key, entry in saved if is_wrapper(key) and schema.names_in(entry)}
    needed |= set(built_with["shaping"] if (built_with := set_up_of(run)) else ())
    return needed - {each["wrapper"] for each in run.checkpoint.normalizers()}


def listed_by(run: Evaluated) -> dict[str, schema.Attributes]:
    """Returns by class the attributes that the first env names in `checkpoint_attributes`."""
    packed, kinds = run.runner["state"] if run.runner else ({"envs": []}, {})
    return next(iter(unpack({"envs": packed["envs"]}, kinds)["envs"]), {})


def _keys_in(name: str, value: object) -> set[Any]:
    """Returns the keys of an `env_config` that an attribute stands for."""
    return {name.strip("_"), *(value if isinstance(value, dict) else ())}


def set_up_of(run: Evaluated) -> schema.SetUp | None:
    return run.runner.get("set_up") if run.runner else None


def saved_entries(run: Evaluated) -> Entries:
    """Returns the run's entries, without the statistics that `Wrapping` gives."""
    if run.runner is None or "wrappers" not in run.runner:
        return {}
    saved = unpack_placed(*run.runner["wrappers"][0])
    entries = wrappers.users_entries(saved)
    normalizing = {each["wrapper"] for each in run.checkpoint.normalizers()}
    for key, entry in entries.items():
        if entry["kind"] in normalizing:
            pieces = [each for each in entry["pieces"] if _STATISTICS.isdisjoint(each["names"])]
            entries[key] = {**entry, "pieces": pieces}
    return entries if saved["unlisted"] else {}


def _first_observation(env: Env) -> Any:
    with rngs_preserved(0):
        return copy.deepcopy(env.reset(seed=0)[0])


@contextlib.contextmanager
def _classes_preserved(owners: dict[str, Any], entries: Entries) -> Iterator[None]:
    """Puts back what the classes hold, such as a level, as the caller's process shares them."""
    with contextlib.ExitStack() as stack:
        for key, entry in entries.items():
            for name in schema.names_in(entry) if isinstance(cls := owners[key], type) else ():
                stack.enter_context(preserved(cls, name))
                if name in vars(cls):
                    setattr(cls, name, copy.deepcopy(vars(cls)[name]))
        yield
