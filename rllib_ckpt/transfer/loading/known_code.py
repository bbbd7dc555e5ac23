"""The code that `load_algorithm` runs without trust, and an unpickler that rebuilds only that."""

import dataclasses
import enum
import functools
import importlib
import inspect
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.agent.state_buffer import StateBufferConnector
from ray.rllib.connectors.agent.view_requirement import ViewRequirementAgentConnector
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec

from rllib_ckpt import moved
from rllib_ckpt.reading.files import arrays, records, unpickler
from rllib_ckpt.reading.files.records import Findings, Record, name_of
from rllib_ckpt.reading.files.trusted import OTHER_PYTHON, TrustedUnpickler
from rllib_ckpt.reading.files.unpickler import Unpickler
from rllib_ckpt.rllib import classes
from rllib_ckpt.serving.stock_classes import vetted_example
from rllib_ckpt.state import bytecode

LINKED = "rllib_ckpt.rllib.pickling.relinking.linked"
MAKE_CONNECTORS = "rllib_ckpt.transfer.loading.config.make_connectors"


def _any_of(table: dict[str, str]) -> re.Pattern[str]:
    """Makes one pattern of the names below each prefix. A name may itself be a pattern."""
    rows = (f"{re.escape(prefix)}\\.({'|'.join(names.split())})" for prefix, names in table.items())
    return re.compile("|".join(rows))


# A file may name the classes of these modules and of those below them. It may make their
# instances, but call no constructor.
_MODULES = {
    "ray.rllib": """agents algorithms callbacks connectors core env evaluation execution models
        offline policy utils""",
    "rllib_ckpt.rllib": """algorithm classes learner migrated old_input optimizing ordering policy
        sac_catalogs worker""",
    "rllib_ckpt.verification": "callback",
    "rllib_ckpt.cli": "configuring",
    "gymnasium": "core envs spaces vector wrappers",
    "ale_py": "env",
    "torch": "optim",
    "torch.nn.modules": "activation linear",
}
_KNOWN_MODULE = re.compile(rf"({_any_of(_MODULES).pattern})(\.\w+)*")
# But not if one of these is in the module's name.
_NEVER = ("test", "external", "client", "server", "tcp", "unity", "rendering", "__main__")
_CLASS_NAME = re.compile(r"_?[A-Z]\w*")

_OF_RANDOM = r"Generator RandomState MT19937 PCG64\w* Philox SFC64 \w*SeedSequence __\w+_ctor"
# These only make data, and so may be called.
_DATA = _any_of(
    {
        "builtins": """bool int float complex str bytes bytearray list tuple dict set frozenset
            slice range min max sum""",
        "_codecs": "encode",
        "_operator": "add",
        "collections": "OrderedDict defaultdict deque Counter",
        "datetime": "date datetime timedelta",
        "functools": "partial",
        "pathlib": r"\w*Path",
        "random": "Random",
        "types": "SimpleNamespace",
        "packaging.version": "Version",
        "numpy": r"dtype ndarray bool bool_ int\d+ uint\d+ float\d+",
        "numpy._core.multiarray": "_reconstruct scalar",
        "numpy._core.numeric": "_frombuffer",
        "numpy.random": " ".join(rf"(\w+\.)?{name}" for name in _OF_RANDOM.split()),
        "torch": r"device Size Tensor \w+Storage bool int\d+ uint\d+ float\d+ bfloat\d+",
        "torch.storage": r"\w+Storage",
        "torch._utils": r"_rebuild_tensor _rebuild_tensor_v\d _rebuild_parameter",
        "mujoco._structs": "MjModel MjData",
        "ale_py._ale_py": "ALEState",
        "gym.spaces": r"\w+\.[A-Z]\w+",
    }
)
# These functions may be named.
_FUNCTIONS = _any_of(
    {
        "ray.rllib.algorithms.algorithm_config.AlgorithmConfig": r"DEFAULT_\w+_FN",
        "ray.rllib.evaluation.env_runner_v2.EnvRunnerV2": "_new_batch_builder",
        "ray.rllib.env.multi_agent_episode.MultiAgentEpisode": r"_\w+",
        "rllib_ckpt.rllib.migrated": r"map_\w+",
        "torch.nn.init": "[a-z_]+_",
    }
)
# RLlib pickles the lambdas in these by value.
_WITH_LAMBDAS = (
    AlgorithmConfig.get_multi_agent_setup,
    StateBufferConnector.__init__,
    ViewRequirementAgentConnector.__init__,
)


def is_known(module: str, name: str) -> bool:
    """Judges by the name alone, so also a class that today's RLlib no longer has."""
    module = moved.today(module)
    full = unpickler.canonical(f"{module}.{name}")
    if _DATA.fullmatch(full) or _FUNCTIONS.fullmatch(full) or full == MAKE_CONNECTORS:
        return True
    return bool(vetted_example(full) or (_is_known_module(module) and _CLASS_NAME.fullmatch(name)))


def _is_known_module(module: str) -> bool:
    return bool(_KNOWN_MODULE.fullmatch(module)) and not any(word in module for word in _NEVER)


class KnownCodeUnpickler(TrustedUnpickler):
    """Leaves a record of all else, and notes in `findings.refused` that plain pickle would not."""

    findings: "Vetting"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._functions: list[object] = []  # those that this pickle has made

    def find_class(self, module: str, name: str) -> Any:
        module = moved.today(module)
        full = f"{module}.{name}"
        is_helper = module.startswith("ray.cloudpickle.") and records.pickler_helper(full)
        if is_helper or full in (LINKED, "torch.storage._load_from_bytes"):
            return Record(full)  # `call` does their work
        if full in self.findings.given:
            return self.findings.given[full]
        if not is_known(module, name):
            return self._refused(Unpickler.find_class(self, module, name))
        found = vetted_example(full) or super().find_class(module, name)
        # A module also has the names that it imports.
        home = getattr(found, "__module__", "")
        is_stranger = _is_known_module(module) and not _is_known_module(home)
        return self._refused(Record(full)) if is_stranger and type(found) is not Record else found

    def get_extension(self, code: int) -> None:
        super().get_extension(code)
        self._refused(self.stack[-1])

    def call(self, function: Any, args: tuple) -> Any:
        if not isinstance(function, Record):
            if _makes_data(function, args):
                return super().call(function, args)
            return self._refused(Record(name_of(function), args))
        if not function.is_reference:
            return self._refused(Unpickler.call(self, function, args))
        if function.name == LINKED:  # to a live object, or with more arguments to the user's code
            is_live = len(args) == 1
            return Record(LINKED, args) if is_live else self._refused(Record(".".join(args[:2])))
        if function.name == "types.MethodType" and isinstance(args[0], types.FunctionType):
            return Record(LINKED, args)
        if job := records.pickler_helper(function.name):
            return self._embedded(function, job, args)
        return super().call(function, args)

    def new(self, cls: Any, args: tuple, kwargs: dict) -> Any:
        if isinstance(cls, Record):
            made = Unpickler.new(self, cls, args, kwargs)
            return made if cls.is_reference else self._refused(made)
        # An Algorithm builds itself from the state that it is given.
        if not isinstance(cls, type) or hasattr(cls, "get_default_config"):
            return self._refused(Record(name_of(cls), args))
        return super().new(cls, args, kwargs)

    def build(self, target: Any, state: Any) -> Any:
        if isinstance(target, type | types.FunctionType) or name_of(target) == LINKED:
            return self._refused(Record(name_of(target), ()))
        return super().build(target, state)

    def _embedded(self, helper: Record, job: str, args: tuple) -> Any:
        """Rebuilds only RLlib's own lambdas and run-time classes, of all that came by value."""
        first = args[0] if args else None
        is_other_pythons = job == "_create_code" and not bytecode.is_this_pythons(args)
        if job == "_create_code" and not is_other_pythons:
            if bytecode.fingerprint(code := types.CodeType(*args)) in _lambdas():
                return code
        elif job == "_make_skeleton_class" and (cls := _installed(*args[1:4])):
            return self._refused(cls)
        elif job == "_class_setstate" and isinstance(first, type):
            return self._refused(first)
        elif self._makes_known_function(job, first):
            made = getattr(importlib.import_module("ray.cloudpickle.cloudpickle"), job)(*args)
            self._functions += [made] if job == "_make_function" else []
            return made
        made = Unpickler.call(self, helper, args)
        if is_other_pythons:  # which no unpickler of ours runs
            self.findings.missing[made.name] = OTHER_PYTHON
            return made
        is_inert = job in ("_make_function", "_function_setstate") and isinstance(first, Record)
        is_inert |= job == "_builtin_type" and first in ("CodeType", "MethodType")
        return made if is_inert else self._refused(made)

    def _makes_known_function(self, job: str, first: object) -> bool:
        if job == "_make_function":
            return isinstance(first, types.CodeType)  # all other code is a record
        if job == "_function_setstate":
            return any(first is each for each in self._functions)
        return job in ("_make_cell", "_make_empty_cell")

    def _refused(self, found: Any) -> Any:
        self.findings.refused.add(name_of(found))
        return found


@dataclasses.dataclass
class Vetting(Findings):
    unpickler: Any = KnownCodeUnpickler
    given: dict[str, Any] = dataclasses.field(default_factory=dict)  # the caller's code, by name
    refused: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, overrides: dict[str, Any]) -> "Vetting":
        code = [each for each in leaves(overrides) if isinstance(each, type | types.FunctionType)]
        # Only what plain pickle would find as this very code, by its name.
        given = {}
        for each in code:
            if getattr(sys.modules.get(each.__module__), each.__qualname__, None) is each:
                given[name_of(each)] = each
        return cls(given=given)

    @property
    def is_plain(self) -> bool:
        """Tells whether plain pickle would run no more than was run here."""
        return not self.refused and set(self.formats) <= {"pickle", "torch legacy", "json"}


def leaves(value: Any) -> Iterator[Any]:
    """Yields the values in the caller's overrides, also those inside of RLlib's specs."""
    if isinstance(value, PolicySpec | RLModuleSpec | MultiRLModuleSpec):
        value = vars(value)
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for each in value.values() if isinstance(value, dict) else value:
        yield from leaves(each)


def _makes_data(function: Any, args: tuple) -> bool:
    if isinstance(function, type):
        if issubclass(function, enum.Enum | dict | set | str):
            return True
        if issubclass(function, AlgorithmConfig):
            return not args
    elif not inspect.isroutine(function):
        # Under numpy 1, its random generators are made by partials of ours.
        return name_of(getattr(function, "func", None)).endswith("numpy_pickles._new_generator")
    name = unpickler.canonical(name_of(function))
    is_ours = name.startswith(("rllib_ckpt.state.numpy_pickles.", "rllib_ckpt.reading."))
    return is_ours or bool(_DATA.fullmatch(name) or arrays.LISTED_STORAGE.fullmatch(name))


def _installed(name: str, bases: tuple, attributes: dict) -> type | None:
    """Returns the installed class for one that was made at run time, or None.

    Ray subclasses each class of an actor under the same name, and we combine classes.
    """
    if not all(isinstance(base, type) for base in bases) or not bases:
        return None
    module = attributes.get("__module__")
    if len(bases) == 1:
        return bases[0] if (module, name) == (bases[0].__module__, bases[0].__name__) else None
    return classes.combined(name, *bases) if module == classes.__name__ else None


@functools.cache
def _lambdas() -> set[tuple]:
    inner = bytecode.codes_in(*_WITH_LAMBDAS)[len(_WITH_LAMBDAS) :]
    return set(map(bytecode.fingerprint, inner))
