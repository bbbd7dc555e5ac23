"""All that a checkpoint holds beyond RLlib's own state, and the one parser of it.

We add the manifest, the files of each replay buffer, and our extras: one key in the state of the
Algorithm and of each Learner or policy. The names of the keys are the format, so none may change.
"""

import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from typing_extensions import NotRequired, TypedDict, get_type_hints, is_typeddict

from rllib_ckpt import migrations
from rllib_ckpt.errors import CheckpointError, explained

FORMAT_VERSION = 10
# By class name and version: what turns a value of that version into one of the next.
# Versions 2 to 4 and 7 to 10 only add to it. Version 5 pickles arrays and describes functions anew.
MIGRATIONS: dict[tuple[str, int], Callable[[dict[str, Any]], dict[str, Any]]] = {
    ("Changes", 5): migrations.changes_from_5,
    ("Buffer", 5): migrations.buffer_from_5,
}

Attributes = dict[str, Any]  # of one object, by name
Settings = dict[str, Any]  # of a config, as plain data
Edits = dict[str, tuple[Any, Any]]  # what the run wrote into a config: the first and last value
Kinds = dict[str, Any]  # how to turn arrays back into what they were, and on which device
Packed = tuple[Any, Kinds]  # state with arrays for tensors
Pickled = bytes  # so that the state around it loads without the user's code
Callbacks = list[tuple[str, Attributes]]  # each with its class name


class FileEntry(TypedDict):
    size: int
    xxh3: str
    arrays: NotRequired[list[list[int]]]  # the offset and length of each large array


class RunRecord(TypedDict):
    """What `Run` notes in a checkpoint that it writes."""

    id: str  # of the run
    name: str  # of the checkpoint's folder
    best: str | None
    mode: Literal["max", "min"]
    metrics: dict[str, float]  # the finite numbers that the iteration has measured
    keep_best: NotRequired[int]
    branch: NotRequired[int]  # these two are a `Line`
    forks: NotRequired[list[list[int]]]
    goes_on: NotRequired[bool]  # the run had not reached its end
    began_with: NotRequired[str]  # the run's checkpoint that the job's script restored at its start
    sparse: NotRequired[bool]  # `best` comes only now and then
    logged: NotRequired[bool]  # `best` comes through the Algorithm's own MetricsLogger


class Git(TypedDict):
    commit: str
    clean: bool


class Parent(TypedDict):
    """A checkpoint that an Algorithm has taken its state or its weights from."""

    path: str
    iteration: int | None


class Facts(TypedDict, total=False):
    versions: dict[str, str]
    algorithm: str
    api_stack: Literal["new", "old"]
    iteration: int
    spaces: dict[str, dict[str, str]]
    non_finite: list[str]  # the weights that hold NaN or Inf
    steps: int  # sampled from the env
    episode_return: float  # the mean that the iteration reported
    saved_at: float  # in seconds since 1970
    run: RunRecord
    git: Git  # of the user's code, when the Algorithm was built
    replaced_envs: list[str]  # Gymnasium's ids, for which `register_env` had another maker
    resumed_from: Parent
    warm_started_from: list[Parent]
    metadata: dict[str, Any]  # the user's
    buffers: list[str]  # the replay buffers that we saved. A user's file may have such a name too.


class Manifest(Facts):
    format_version: int
    files: dict[str, FileEntry]
    xxh3: NotRequired[str]  # of all the rest


class Rngs(TypedDict):
    """The global generators of one process."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: bytes
    cuda: list[bytes]


class Probe(TypedDict):
    """A few inputs of one network, and the outputs that they gave."""

    inputs: dict[str, Any]
    outputs: dict[str, Any]
    real: bool  # rows of a train batch, and not samples of the space
    device: str
    coarse: NotRequired[bool]  # computed in 16 bits
    digest: NotRequired[str]  # of the weights, which the user may edit in a state in memory


class Built(TypedDict):
    """What the three-way merge needs to know of one object."""

    firsts: dict[str, str]  # by attribute, its Mark as JSON
    # By attribute: the path of each leaf that has changed, with its first and its last value, as
    # JSON. None if they are too many.
    learned: dict[str, str | None]
    code: str  # these are digests
    inputs: str
    settings: str
    seed: str
    place: str  # the index of its runner, and of its env
    is_partial: NotRequired[bool]  # `firsts` has some of the leaves, with their values for texts


# Formats 2 to 5 keep the `origins` of a Piece in its pickle, under this key.
ORIGINS = "<origins>"


class Piece(TypedDict):
    """One attribute, or those that share objects."""

    names: list[str]
    pickled: Pickled  # the Attributes of those names
    tensors: list[Any]  # and large arrays, which that pickle refers to by position
    token: NotRequired[str]
    again: NotRequired[bool]  # another object has this very piece
    origins: NotRequired[str]  # as JSON: which objects in it were made at the build, and where
    same: NotRequired[str]  # as JSON: which objects in it an earlier piece holds too


class ChangedAttributes(TypedDict):
    plain: Attributes  # None, numbers and text
    pieces: list[Piece]
    rebound: list[str]  # those that are no longer the object that was built
    present: list[str]  # all that the object had, saved or not
    unchanged: list[str]
    removed: list[str]
    left_out: dict[str, str]  # and why
    lost: dict[str, str]  # data that has changed and cannot be saved, and why
    kind: str  # the object's class
    built: NotRequired[Built]


def names_in(entry: ChangedAttributes) -> list[str]:
    return [*entry["plain"], *(name for piece in entry["pieces"] for name in piece["names"])]


class Changes(TypedDict):
    """What has changed in the user's objects since they were built."""

    format_version: int
    place: str  # the process, whose other Changes may share objects with these
    unlisted: bool  # False under `save_attributes="listed"`
    objects: dict[str, ChangedAttributes]  # by the names of `rllib/user_state/scopes.py`
    requires_grad: NotRequired[dict[str, bool]]  # of the parameters for which it has changed


Connector = TypedDict("Connector", {"class": str, "state": dict[str, Any], "kept": Attributes})
# A new optimizer's class, its plain hyperparameters and, on the new stack, its lr schedule.
OptimizerStart = TypedDict(
    "OptimizerStart",
    {
        "class": str,
        "groups": list[Settings],
        "schedule": NotRequired[Any],
        # By group, the name of each parameter in its network. None for one that is outside it.
        "parameters": NotRequired[list[list[str | None]]],
    },
)


class BufferSegment(TypedDict):
    data: Any  # the columns of its items. On disk it is the name of the file that holds them.
    volatile: list[Any]  # the columns that they refer to by position, since sampling changes them


class BufferList(TypedDict):
    """A replay buffer's episodes, or one policy's batches."""

    path: tuple[Any, ...]  # to the empty list in the buffer's `columns` that they fill
    segments: list[BufferSegment]


# The file of a replay buffer. `ray` is the release that wrote it.
Buffer = TypedDict(
    "Buffer",
    {
        "class": str,
        "capacity": int,
        "ray": Any,
        "columns": Any,
        "lists": NotRequired[list[BufferList]],
        "metrics": NotRequired[Any],
        "format_version": int,
        "built": NotRequired[Built],  # of the user's attributes
    },
)


class PartExtras(TypedDict):
    """What the extras of a Learner and of a policy have in common."""

    format_version: int
    kept: Attributes  # what it learns outside RLlib's state, and what its class declares
    edits: Edits
    changes: NotRequired[Changes]
    gradients: NotRequired[dict[str, Any]]  # those that are pending, by network and parameter
    kinds: NotRequired[Kinds]  # of the whole state around it


class LearnerExtras(PartExtras):
    modules: dict[str, Attributes]
    connectors: list[Connector]
    timestep: int  # at which its schedules stand
    scheduled: list[str]  # the modules that have an entropy schedule
    optimizers: dict[str, OptimizerStart]
    settings: dict[str, Settings]  # by module: those that `kept` stems from
    inference_only: NotRequired[bool]


class PolicyStart(TypedDict):
    optimizers: list[OptimizerStart]
    settings: Settings  # those that `kept` stems from


class PolicyExtras(PartExtras):
    start: PolicyStart
    parts: dict[str, Attributes]  # of the model, the exploration and the callbacks
    registered: NotRequired[dict[str, str]]  # by the name of its `custom_model`: what to import


class RankState(TypedDict):
    """What is not averaged across Learners, such as the KL coefficient and SAC's temperature."""

    own: LearnerExtras
    metrics: dict[str, Any]
    optimizers: dict[str, Any]


class Rank(TypedDict):
    state: Packed  # a RankState
    rngs: Rngs | Literal[False]


class Mapping(TypedDict):
    """The function that maps agents to modules."""

    described: Any
    pickled: Pickled
    linked: NotRequired[Pickled]  # the same, with names for the live callbacks that it refers to


class RunnerStateOfStack(TypedDict, total=False):
    # The new stack
    modules: dict[str, Attributes]
    env_config: Pickled | None  # format 1: all of it, if the run has rewritten it
    env_config_edits: Pickled | None  # the keys that the run has set, and those it has removed
    env_config_built: Built
    steps: int
    env_to_module_connector: list[Connector]
    module_to_env_connector: list[Connector]
    # The old stack
    timestep: int
    grad_updates: dict[str, int]


class RunnerState(RunnerStateOfStack):
    callbacks: Callbacks
    envs: list[dict[str, Attributes]]  # for each env, by the class name of each wrapper
    mapping: NotRequired[Mapping]
    trainable: NotRequired[Pickled]  # which modules or policies it takes for trained
    changes: NotRequired[Changes]


class Unshared(TypedDict):
    """A module that a runner has to itself, or with other weights than the Learner's."""

    weights: dict[str, Any]
    spec: NotRequired[Pickled]


class EnvState(TypedDict):
    """The state of one env or wrapper, without those inside it."""

    fields: Attributes  # those that pickle
    staying: list[str]  # those that do not, and stay as the restoring process has them
    opaque: list[str]  # those of the latter that may hold state
    native: NotRequired[Any]  # what the simulator's library can copy of itself
    own: NotRequired[Any]  # from its `get_state`
    seen: NotRequired[Any]  # what it observed


class Episodes(TypedDict):
    """One pickle, since episodes, connectors and envs refer to each other."""

    fields: list[Attributes]  # of each object that holds a part of the episodes
    vector: Attributes  # of the vector env
    envs: NotRequired[list[dict[str, EnvState]]]  # of each sub-env, by path
    ids: NotRequired[Any]  # the generator of episode ids
    spaces: list[Any]  # the generators that draw random actions
    metrics: dict[str, Any]
    unsent: NotRequired[dict[str, Attributes]]  # in format 1. See InFlight.


class Recording(TypedDict):
    """The episode under way of an env that does not pickle."""

    start: Pickled  # the EnvState of it and of the envs inside it before the reset, by path
    calls: list[Pickled]  # the arguments of the reset, and of each step
    rngs: dict[int, Any]  # by call that drew from them: the global generators before it
    draws: dict[int, Any]  # by call before which a wrapper drew from it: the env's own generator
    result: Any  # of the last call, without its info


class EnvOutline(TypedDict):
    """What has to be in place before the `Episodes` that refer to an env can be loaded."""

    classes: dict[str, tuple[type, Any]]  # by path, each with its constructor's arguments
    recordings: dict[str, Recording]
    builds: NotRequired[Pickled]  # by path, a Built


class InFlight(TypedDict):
    """What `exact_resume` adds to a runner."""

    rngs: Rngs
    versions: tuple[int, ...]  # of Python and Ray
    limit: str | None  # why there is no `flight`
    flight: NotRequired[Pickled]  # Episodes
    unsent: NotRequired[Pickled]  # by module or policy: the weights that no sync has filled
    weights_seq_no: NotRequired[int]  # of the last sync that it took
    outlines: NotRequired[list[Pickled]]  # an EnvOutline for each sub-env
    elsewhere: NotRequired[list[tuple[Pickled, Pickled, Rngs]]]  # those in their own processes


class Normalizer(TypedDict):
    """The statistics of one of Gymnasium's normalising wrappers."""

    wrapper: str
    of: Literal["observation", "reward"]
    mean: Any
    variance: Any
    count: float
    epsilon: float
    space: NotRequired[tuple[Any, Any]]  # the bounds of what it is given
    clip: NotRequired[tuple[Any, Any]]  # by a wrapper outside it
    inside: list[str]  # the wrappers that change the value before it
    outside: list[str]  # and after it
    unknown: NotRequired[list[str]]  # those outside it that may or may not change it


class SetUp(TypedDict):
    """What a reader cannot see of a runner's first env by making one."""

    # By layer and attribute: the value as it was made, and as the build's callbacks left it.
    given: dict[str, dict[str, tuple[Any, Any]]]
    shaping: list[str]  # the user's wrappers of observations and actions


class RunnerOfStack(TypedDict, total=False):
    inference_only: dict[str, bool]  # new stack, by module
    unshared: dict[str, Unshared]  # new stack
    policies: dict[str, dict[str, Any]]  # old stack: their states, less networks and optimizers


class Runner(RunnerOfStack):
    state: Packed  # a RunnerState
    wrappers: NotRequired[list[Packed]]  # the Changes of each sub-env
    normalizers: NotRequired[list[list[Normalizer]]]  # of each sub-env
    exact: NotRequired[InFlight]
    # By `str(agent)`: the policies that have played it under the present mapping function.
    seats: NotRequired[dict[str, list[str]]]
    seated: NotRequired[int]  # in so many episodes, which are counted up to 100
    set_up: NotRequired[SetUp]
    connector_data: NotRequired[dict[str, Attributes]]  # new stack: the numbers in the user's
    # Old stack, by policy: the dotted keys of its observations, as their values were joined.
    key_order: NotRequired[dict[str, list[str]]]


class Aggregator(TypedDict):
    connectors: list[Connector]
    changes: Changes


class Declared(TypedDict):
    algorithm: Attributes
    callbacks: Callbacks
    changes: NotRequired[Changes]


class SavedSettings(TypedDict):
    given: Settings  # by the user
    now: Settings  # those that the run has rewritten since


class Networks(TypedDict, total=False):
    """Facts about the networks, whose weights are in RLlib's slots.

    The old stack has the first two.
    """

    probes: dict[str, Probe]
    non_finite: list[str]
    module_ids: list[str]
    specs: dict[str, Pickled]  # by module: its RLModuleSpec and its overrides of the config
    mapping: Mapping
    ranks: list[Rank]  # if there are several Learners, or remote ones that resume exactly


class PastEpisode(TypedDict):
    length: int
    reward: float
    agents: list[tuple[str, str, float]]  # each with its policy and its reward
    custom: dict[str, float]


class Applied(TypedDict):
    """The entries of `renamed` and `start_fresh` that the saving run was built with."""

    renamed: dict[str, str]
    start_fresh: list[str]


class AlgorithmExtras(Networks):
    format_version: int
    settings: SavedSettings
    declared: Packed  # a Declared
    progress: Attributes  # Tune's own counts
    counters: dict[str, int]
    episode_history: NotRequired[list[PastEpisode]]  # old stack
    runners: dict[str, dict[int, Runner]]  # "train" and "eval", by worker index
    aggregators: NotRequired[list[Packed]]  # each an Aggregator
    buffer_sizes: dict[str, int]
    refills_since: NotRequired[int]  # the step at which it resumed without its buffer
    applied: NotRequired[Applied]
    folders: NotRequired[list[str]]  # in which the run writes its logs
    rngs: Rngs | None  # for `exact_resume`
    buffers: NotRequired[dict[str, Pickled | Buffer]]  # in memory; on disk they are files
    mark: NotRequired[str]  # on disk: it tells a lost manifest from a stock checkpoint


Saved = TypeVar("Saved")


def parse(kind: type[Saved], value: object, where: object) -> Saved:
    """Returns `value` as today's `kind`, once it has that class's keys, at every depth."""
    return typing.cast(Saved, _check_keys(kind, value, str(where)))


def algorithm_extras(found: object) -> AlgorithmExtras | None:
    """Parses our key's value.

    A stock state that the user gave to `save_to_path` has only a mark.
    """
    if not found or (isinstance(found, dict) and found.keys() <= {"mark", "buffers"}):
        return None
    return parse(AlgorithmExtras, found, "The Algorithm's state")


def refuse_newer(where: object, version: int) -> None:
    if version > FORMAT_VERSION:
        raise later_release(
            f"{where} has format version {version}, newer than the {FORMAT_VERSION}"
        )


def later_release(found: str) -> CheckpointError:
    return CheckpointError(f"{found} that this release reads. Upgrade rllib_ckpt.")


def _migrated(kind: Any, value: dict[str, Any], where: str) -> dict[str, Any]:
    """Brings a saved part to today's format.

    A class that did not say its version before format 6 is of format 5 if it does not.
    """
    version = value.get("format_version", 5 if (kind.__name__, 5) in MIGRATIONS else None)
    if isinstance(version, int):
        refuse_newer(where, version)
        for earlier in range(version, FORMAT_VERSION):
            with explained(f"{where} is not of format version {earlier}"):
                value = MIGRATIONS.get((kind.__name__, earlier), dict)(value)
    return value


def _check_keys(kind: Any, value: object, where: str) -> object:
    """Returns it migrated. What it holds stays as it is, since `Kinds` name paths in that."""
    container, items = _parts(kind)
    if is_typeddict(kind):
        if not isinstance(value, dict):
            found = type(value).__name__
            raise CheckpointError(f"{where}: expected a dict, found a {found}.")
        value = _migrated(kind, value, where)
        for key, item in value.items():
            if key not in kind.__annotations__:
                raise later_release(f"{where} has the key {key!r}, which is not among the keys")
            if _has_keys(_fields(kind)[key]):
                _check_keys(_fields(kind)[key], item, f"{where}/{key}")
        if missing := sorted(kind.__required_keys__ - value.keys()):
            raise CheckpointError(f"{where} is incomplete: it has no {missing[0]!r}.")
    elif container is dict and isinstance(value, dict):
        for key, item in value.items():
            _check_keys(items[1], item, f"{where}/{key}")
    elif container is list and isinstance(value, list) and is_typeddict(items[0]):
        for position, item in enumerate(value):
            _check_keys(items[0], item, f"{where}/{position}")
    elif container in (types.UnionType, typing.Union) and isinstance(value, dict):
        for choice in filter(is_typeddict, items):
            _check_keys(choice, value, where)
    return value


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


@functools.cache
def _has_keys(kind: Any) -> bool:
    """Tells whether a type has any keys to check. A listing parses thousands of manifests."""
    return is_typeddict(kind) or any(map(_has_keys, typing.get_args(kind)))


_fields = functools.cache(get_type_hints)
