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
from rllib_ckpt.reading.files import allowed, arrays, embedded
from rllib_ckpt.reading.files.records import Findings, Record, name_of
from rllib_ckpt.reading.files.trusted import OTHER_PYTHON, TrustedUnpickler
from rllib_ckpt.reading.files.unpickler import Unpickler
from rllib_ckpt.rllib import classes
from rllib_ckpt.serving.classes import vetted_example
from rllib_ckpt.state import bytecode

LINKED = "rllib_ckpt.rllib.pickling.relinking.linked"
# Modules whose classes a file may name. It may make their instances, but call no constructor.
_MODULES = re.compile(
    r"""(?!.*(test|external|client|server|tcp|unity|rendering|__main__))
    (ray\.rllib\.(agents|algorithms|callbacks|connectors|core|env|evaluation|execution|models
        |offline|policy|utils)
    |rllib_ckpt\.(rllib\.(algorithm|classes|learner|migrated|old_input|optimizing|ordering|policy
        |sac_catalogs|worker)|verification\.callback|cli\.configuring)
    |gymnasium\.(core|envs|spaces|vector|wrappers)|ale_py\.env
    |torch\.(nn\.modules\.(activation|linear)|optim)
    )(\.\w+)*""",
    re.VERBOSE,
)
# Those that only make data, and so may be called.
_DATA = re.compile(
    r"""builtins\.(bool|int|float|complex|str|bytes|bytearray|list|tuple|dict|set|frozenset|slice
        |range|min|max|sum)
    |_codecs\.encode|_operator\.add|collections\.(OrderedDict|defaultdict|deque|Counter)
    |functools\.partial|types\.SimpleNamespace|random\.Random|packaging\.version\.Version
    |datetime\.(date|datetime|timedelta)|pathlib\.\w*Path
    |numpy\.(dtype|ndarray|bool_?|(u?int|float)\d+|_core\.multiarray\.(_reconstruct|scalar)
        |_core\.numeric\._frombuffer)
    |numpy\.random(\.\w+)?\.(Generator|RandomState|MT19937|PCG64\w*|Philox|SFC64|\w*SeedSequence
        |__\w+_ctor)
    |torch\.(device|Size|Tensor|\w+Storage|storage\.\w+Storage|b?float\d+|u?int\d+|bool
        |_utils\._rebuild_(tensor(_v\d)?|parameter))
    |mujoco\._structs\.Mj(Model|Data)|ale_py\._ale_py\.ALEState
    |gym\.spaces\.\w+\.[A-Z]\w+""",
    re.VERBOSE,
)
_FUNCTIONS = re.compile(
    r"""ray\.rllib\.algorithms\.algorithm_config\.AlgorithmConfig\.DEFAULT_\w+_FN
    |ray\.rllib\.evaluation\.env_runner_v2\.EnvRunnerV2\._new_batch_builder
    |ray\.rllib\.env\.multi_agent_episode\.MultiAgentEpisode\._\w+
    |rllib_ckpt\.(rllib\.migrated\.map_\w+|transfer\.loading\.config\.make_connectors)
    |torch\.nn\.init\.[a-z_]+_""",
    re.VERBOSE,
)
# RLlib pickles the lambdas in these by value.
_WITH_LAMBDAS = (
    AlgorithmConfig.get_multi_agent_setup,
    StateBufferConnector.__init__,
    ViewRequirementAgentConnector.__init__,
)
_FUNCTION_HELPERS = ("_make_function", "_make_cell", "_make_empty_cell", "_function_setstate")


def is_known(module: str, name: str) -> bool:
    """By the name alone, so also for a class that today's RLlib no longer has."""
    full = allowed.canonical(f"{module}.{name}")
    if _DATA.fullmatch(full) or _FUNCTIONS.fullmatch(full) or vetted_example(full):
        return True
    return bool(_MODULES.fullmatch(module) and re.fullmatch(r"_?[A-Z]\w*", name))


class KnownCodeUnpickler(TrustedUnpickler):
    """Leaves a record of all else, and notes in `findings.refused` that plain pickle would not."""

    findings: "Vetting"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._functions: list[object] = []  # those that this pickle has made

    def find_class(self, module: str, name: str) -> Any:
        module = moved.today(module)
        full = f"{module}.{name}"
        is_helper = module.startswith("ray.cloudpickle.") and embedded.helper(full)
        if is_helper or full in (LINKED, "torch.storage._load_from_bytes"):
            return Record(full)  # `call` does their work
        if full in self.findings.given:
            return self.findings.given[full]
        if not is_known(module, name):
            return self._refused(Unpickler.find_class(self, module, name))
        found = vetted_example(full) or super().find_class(module, name)
        # A module also has the names that it imports.
        home = getattr(found, "__module__", "")
        is_stranger = _MODULES.fullmatch(module) and not _MODULES.fullmatch(home)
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
        if job := embedded.helper(function.name):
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
        """Of what came by value, only RLlib's own lambdas and run-time classes are rebuilt."""
        first = args[0] if args else None
        if job == "_create_code" and bytecode.is_this_pythons(args):
            if bytecode.fingerprint(code := types.CodeType(*args)) in _lambdas():
                return code
        elif job == "_make_skeleton_class" and (cls := _installed(*args[1:4])):
            return self._refused(cls)
        elif job == "_class_setstate" and isinstance(first, type):
            return self._refused(first)
        elif (
            job.endswith("_cell")
            or (job == "_make_function" and isinstance(first, types.CodeType))
            or (job == "_function_setstate" and any(first is each for each in self._functions))
        ) and job in _FUNCTION_HELPERS:
            made = getattr(importlib.import_module("ray.cloudpickle.cloudpickle"), job)(*args)
            self._functions += [made] if job == "_make_function" else []
            return made
        made = Unpickler.call(self, helper, args)
        if job == "_create_code" and not bytecode.is_this_pythons(
            args
        ):  # which no unpickler of ours runs
            self.findings.missing[made.name] = OTHER_PYTHON
            return made
        is_inert = job in ("_make_function", "_function_setstate") and isinstance(first, Record)
        is_inert |= job == "_builtin_type" and first in ("CodeType", "MethodType")
        return made if is_inert else self._refused(made)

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
        return cls(given={name_of(each): each for each in code if _is_importable(each)})

    @property
    def is_plain(self) -> bool:
        """Whether plain pickle would run no more than was run here."""
        return not self.refused and set(self.formats) <= {"pickle", "torch legacy", "json"}


def leaves(value: Any) -> Iterator[Any]:
    """Of overrides."""
    if isinstance(value, PolicySpec | RLModuleSpec | MultiRLModuleSpec):
        value = vars(value)
    if not isinstance(value, dict | list | tuple):
        yield value
        return
    for each in value.values() if isinstance(value, dict) else value:
        yield from leaves(each)


def _is_importable(code: Any) -> bool:
    """So that plain pickle finds the same."""
    return getattr(sys.modules.get(code.__module__), code.__qualname__, None) is code


def _makes_data(function: Any, args: tuple) -> bool:
    if isinstance(function, type):
        if issubclass(function, enum.Enum | dict | set | str):
            return True
        if issubclass(function, AlgorithmConfig):
            return not args
    elif not inspect.isroutine(function):
        # Under numpy 1, its random generators are made by partials of ours.
        return name_of(getattr(function, "func", None)).endswith("numpy_pickles._new_generator")
    name = allowed.canonical(name_of(function))
    is_ours = name.startswith(("rllib_ckpt.state.numpy_pickles.", "rllib_ckpt.reading."))
    return is_ours or bool(_DATA.fullmatch(name) or arrays.LISTED_STORAGE.fullmatch(name))


def _installed(name: str, bases: tuple, attributes: dict) -> type | None:
    """Ray subclasses each class of an actor under the same name, and we combine classes."""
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
