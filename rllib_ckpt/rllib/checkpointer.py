"""What a save or a restore is asked to do, and the `Checkpointer`: our own state on an Algorithm.

That holds what its saves and restores share, and the `Outcome` of its present weights.
"""

import contextlib
import dataclasses
import re
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Literal

from rllib_ckpt import schema
from rllib_ckpt.errors import logger, printable
from rllib_ckpt.reading.releases import results
from rllib_ckpt.rllib.classes import combined
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import Algorithm, StateDict
from rllib_ckpt.state.renaming import Renaming
from rllib_ckpt.storage.background import BackgroundWriter
from rllib_ckpt.storage.commit import Draft
from rllib_ckpt.storage.files import Linkable
from rllib_ckpt.storage.location import Location
from rllib_ckpt.storage.segments import Previous

Commit = Callable[[], object]
RunnerId = tuple[str, int]  # its group and its worker index
Digests = dict[str, dict[str, bytes]]  # by module or policy, of each weight
# Which modules or policies are trained. None means all.
Trainable = Collection[str] | Callable[..., bool] | None

_OF_RUNNERS = "env_runners/"
_OF_EPISODES = re.compile(
    r"env_runners/((agent_|module_)?episode_(return|reward|len)|policy_reward|custom_metrics).*"
)


@dataclasses.dataclass(frozen=True)
class SaveRequest:
    purpose: Literal["memory", "disk", "check", "undo"]
    exact: bool = False  # with what only `exact_resume` saves
    # For a background save: takes each network by name, to be searched for NaN later.
    search_later: Callable[[str, object], None] | None = None


@dataclasses.dataclass(frozen=True)
class PolicyChange:
    """How the policies of the config differ from the saved ones, on purpose."""

    dropped: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    renamed: dict[str, str] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dropped or self.fresh or self.renamed)

    def new_id(self, saved: str) -> str | None:
        """Returns the id that a saved policy has now, or None if its state is not restored."""
        new = self.renamed.get(saved, saved)
        return None if saved in self.dropped or new in self.fresh else new


@dataclasses.dataclass(frozen=True)
class RestoreRequest:
    """What a restore is asked to do.

    A "check" goes into a twin, which has nothing to undo, fires no callback and says nothing.
    """

    purpose: Literal["resume", "check", "undo"] = "resume"
    # The Algorithm was built from the checkpoint's config, so what differs is stock's rewriting.
    has_saved_config: bool = False
    policy_ids: Collection[str] | None = None  # that the old stack's `from_checkpoint` picks
    # What `load_algorithm` was told. These settings win even if the saved run began with them.
    overridden: Collection[str] = ()
    policy_change: PolicyChange = dataclasses.field(default_factory=PolicyChange)
    lost_segments: frozenset[str] = frozenset()  # of a replay buffer, to go on without


@dataclasses.dataclass(frozen=True)
class FromStock:
    """What the files of a whole state of stock RLlib tell, in place of our extras."""

    networks: schema.Networks = dataclasses.field(default_factory=schema.Networks)
    settings: schema.SavedSettings | None = None


@dataclasses.dataclass(frozen=True)
class RestorePlan:
    # A "partial" state holds some components only, such as one module's weights.
    origin: Literal["ours", "stock", "partial"]
    purpose: Literal["resume", "check", "undo"]
    state: StateDict  # RLlib's slots
    extras: schema.AlgorithmExtras | None  # of a state of ours
    networks: schema.Networks
    changed: dict[str, tuple[object, object]]  # the user's settings, with the old and new value
    policy_change: PolicyChange = dataclasses.field(default_factory=PolicyChange)
    renaming: Renaming = dataclasses.field(default_factory=Renaming)
    refits: bool = False  # a Learner has to rewrite its saved state, as `fitting.py` does

    def runners(self, group: str) -> dict[int, schema.Runner]:
        return self.extras["runners"].get(group, {}) if self.extras else {}

    def evaluates(self, member: str) -> bool:
        """Tells whether evaluation is to have a module or policy that the saved run had added."""
        saved = self.runners("eval")
        if not saved or self.changed.keys() & {"policy_mapping_fn", "evaluation_config"}:
            return True
        runner = saved[max(saved)]
        return member in runner.get("policies", runner["state"][0].get("modules", ()))

    def share(self, group: str, index: int, remote_count: int) -> schema.Runner | None:
        """Returns the saved state for a runner, also when their number has changed."""
        saved = self.runners(group)
        samplers = [i for i in saved if i] or list(saved)
        if index in saved and (index or remote_count or samplers == [0]):
            return saved[index]
        if not samplers or (index == 0 and remote_count):
            return None
        return saved[samplers[(index - 1) % len(samplers) if index else 0]]


@dataclasses.dataclass(frozen=True)
class RunSave:
    """A save that a `Run` has asked for."""

    target: Location
    facts: schema.Facts  # what it adds to the manifest
    approve: Callable[[], None]  # may raise, once the state is captured
    when_written: Callable[[], None]  # once the checkpoint is whole on disk
    kind: str  # only checkpoints of one kind share the files of a frozen module
    copies: int  # of such a file, between which they take turns. With 0 none is shared.


@dataclasses.dataclass
class Transaction:
    """A restore under way. The user's overrides may set several states within it."""

    request: RestoreRequest
    undo: Commit | None = None
    last_steps: list[Commit] = dataclasses.field(default_factory=list)  # which cannot be undone
    has_read_checkpoint: bool = False


@dataclasses.dataclass(frozen=True)
class Owed:
    """What a restore had for a runner that was down."""

    share: schema.Runner | None
    changed: frozenset[str]
    iteration: int
    renaming: Renaming


@dataclasses.dataclass(frozen=True, eq=False)
class Restored:
    """One restore of a whole state. One from memory, or from stock's files, has no `facts`."""

    iteration: int
    facts: schema.Facts = dataclasses.field(default_factory=schema.Facts)


@dataclasses.dataclass(eq=False)
class Outcome:
    """The numbers that belong to the present weights. An iteration or a restore begins another.

    RLlib's results repeat what an earlier iteration has measured, and report some things one late.
    """

    since: Restored | None = None
    result: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the user may add to it
    is_under_way: bool = False
    is_trained: bool = False  # here, and not before a restore
    # The very objects in the result that are from an earlier iteration. The user may replace them.
    repeated: dict[str, object] = dataclasses.field(default_factory=dict)
    before: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the last one's result
    evaluated: object = None  # what `evaluate` has last returned
    logged: results.Numbers = dataclasses.field(default_factory=dict)  # by `NotingMetrics`
    given: results.Numbers = dataclasses.field(default_factory=dict)  # to `Run.save`

    def take(self, algorithm: Algorithm, result: Mapping[str, Any], is_kept: bool) -> None:
        """Takes the iteration's result, before the user's callbacks have seen it.

        `is_kept` says that a result holds the last evaluation, also if its iteration had none.
        """
        self.result, self.given, self.is_trained, self.is_under_way = result, {}, True, False
        found, config = results.leaves(result), algorithm.config
        intervals = config.evaluation_interval, config.offline_evaluation_interval
        is_fresh = any(each and algorithm.iteration % each == 0 for each in intervals)
        has_episodes = found.get(f"{_OF_RUNNERS}num_episodes") != 0
        before = {} if has_episodes else results.numbers(self.before)
        noted = getattr(algorithm.metrics, "_ckpt_noted", {})

        def needs_episodes(name: str, value: object) -> bool:
            """Tells whether a metric is of episodes. RLlib does not tell that of the user's own."""
            is_still = name in before and results.numbers({name: value}).get(name) == before[name]
            return bool(_OF_EPISODES.fullmatch(name)) or (is_still and name.startswith(_OF_RUNNERS))

        self.repeated = {
            name: value
            for name, value in found.items()
            if (is_kept and not is_fresh and name.startswith(results.EVALUATION))
            or (not has_episodes and needs_episodes(name, value))
            or noted.get(name)
        }

    def measured(self, result: Mapping[str, Any] | None = None) -> results.Numbers:
        """Returns what this iteration has measured, in its result or in a part or a copy of it."""
        found = results.leaves(self.result if result is None else result)
        fresh = {n: v for n, v in found.items() if self.repeated.get(n, self) is not v}
        if result is not None:
            return results.numbers(fresh)
        aside = results.numbers({"evaluation": self.evaluated}) | self.logged
        return aside | results.numbers(fresh) | self.given

    def reported(self) -> results.Numbers:
        """Returns `measured`, and the running means over the training episodes, however old."""
        means = {n: v for n, v in self.repeated.items() if n.startswith(_OF_RUNNERS)}
        return results.numbers(means) | self.measured()


class NotingMetrics(compat.Mixin):
    """A mixin for the Algorithm's logger, which sees when a metric is logged to it."""

    _ckpt_noted: dict[str, bool]  # by the names to look out for: whether they are logged here
    _ckpt_logged: results.Numbers  # that of the present Outcome

    def log_value(self, key: str | tuple[str, ...], *args: Any, **kwargs: Any) -> None:
        super().log_value(key, *args, **kwargs)
        name = "/".join(map(str, key)) if isinstance(key, tuple) else key
        if name in self._ckpt_noted:
            self._ckpt_noted[name] = True
            self._ckpt_logged |= results.numbers({name: self.peek(key)})


# A `Draft` is one to which the user's own `save_checkpoint` may add files.
Activity = SaveRequest | RunSave | Draft | RestoreRequest | Transaction | None


@dataclasses.dataclass
class Checkpointer:
    initial_settings: schema.Settings
    activities: dict[int, Activity] = dataclasses.field(default_factory=dict)  # by thread
    writer: BackgroundWriter = dataclasses.field(default_factory=BackgroundWriter)
    warned: set[str] = dataclasses.field(default_factory=set)
    owed: dict[RunnerId, Owed] = dataclasses.field(default_factory=dict)
    left_out: list[RunnerId] = dataclasses.field(default_factory=list)  # of the last state taken
    # The modules that a restore has added, and whether to the runners too.
    restored_modules: dict[str, bool] = dataclasses.field(default_factory=dict)
    trainer: int | None = None  # the thread of the last iteration
    # The churn, as it was before the last save.
    before_save: dict[tuple[str, ...], object] = dataclasses.field(default_factory=dict)
    has_tried_envs: bool = False  # a check has, for `exact_resume`
    has_used_objects: bool = False  # its config is a saved one, until that run's restore
    why_inexact: set[str] = dataclasses.field(default_factory=set)  # as its warnings have said
    spaces: dict[str, dict[str, str]] | None = None
    outcome: Outcome = dataclasses.field(default_factory=Outcome)
    last_trained: Outcome = dataclasses.field(default_factory=Outcome)
    metrics: object = None  # the Algorithm's logger, once `watch` has been given it
    # Where its code and its weights come from, for each manifest.
    origins: schema.Facts = dataclasses.field(default_factory=schema.Facts)
    jobs: dict[str, Any] = dataclasses.field(default_factory=dict)  # of `Run`, by its folder
    # The checkpoint that a `Run` has last written or resumed from, until another is restored.
    replaceable: Location | None = None
    linkable: Previous | None = None  # the last checkpoint with a buffer, saved or restored
    # The files of the last saves to a disk, by a `RunSave`'s kind and copies.
    lines: dict[tuple[str, int], deque[Linkable]] = dataclasses.field(default_factory=dict)
    until_stop: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    refills_since: int | None = None  # the step at which it resumed without its buffer
    fallback: str | None = None  # for the next result: that a trial had to go back, and why

    def numbers(self, iteration: int) -> results.Numbers:
        """Returns the numbers of that iteration, if it is the last one."""
        found = self.outcome.reported()
        return found if found.get(results.ITERATION, iteration) == iteration else {}

    def begin_iteration(self) -> None:
        """Begins a new Outcome, unless an iteration has begun and has no result yet."""
        if not self.outcome.is_under_way:
            self.move_on(Outcome(self.outcome.since, is_under_way=True, before=self.outcome.result))

    def note_restore(self, restored: Restored, seconds_trained: float) -> None:
        """Begins a new Outcome. The last iteration's state, told by its time, keeps its numbers."""
        last = self.last_trained
        clocks = last.result.get(results.ITERATION), last.result.get(results.SECONDS)
        if clocks == (restored.iteration, seconds_trained):
            self.move_on(dataclasses.replace(last, since=restored, logged=dict(last.logged)))
        else:
            self.move_on(Outcome(restored, results.recorded(restored.facts)))

    def note_new_weights(self) -> None:
        """Notes that a restored state no longer has its checkpoint's scores, nor its place."""
        if not self.outcome.is_trained and not self.outcome.is_under_way:
            self.move_on(Outcome(self.outcome.since))
            self.replaceable = None

    def watch(self, metrics: Any, name: str) -> dict[str, bool]:
        """Has the Algorithm's logger note a metric. Returns, by name, whether each has come."""
        if not isinstance(metrics, NotingMetrics):
            vars(metrics).update(_ckpt_noted={}, _ckpt_logged=self.outcome.logged)
            metrics.__class__ = combined(type(metrics).__name__, NotingMetrics, type(metrics))
        self.metrics = metrics
        metrics._ckpt_noted.setdefault(name, False)
        return metrics._ckpt_noted

    def move_on(self, outcome: Outcome) -> None:
        for job in self.jobs.values():
            job.note(self.outcome)
        if isinstance(self.metrics, NotingMetrics):
            # The logger gets only this dict, since it has to stay free of all else of ours.
            self.metrics._ckpt_logged = outcome.logged
        self.outcome = outcome

    def stop(self) -> None:
        with self.until_stop:
            self.writer.wait()

    @contextlib.contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Sets this thread's activity for the block.

        RLlib's signatures, and the user's overrides of them, have no room for an argument.
        """
        outer, self.activities[threading.get_ident()] = self.activity, activity
        try:
            yield
        finally:
            self.activities[threading.get_ident()] = outer

    @property
    def activity(self) -> Activity:
        return self.activities.get(threading.get_ident())

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning("%s", printable(message))


def checkpointer_of(algorithm: Algorithm) -> Checkpointer:
    return algorithm._ckpt
