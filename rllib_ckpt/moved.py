"""The one table of modules that stored pickles name, and that have moved since.

Ray and Tune open such pickles with their own unpicklers, so the import system has to answer.
"""

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "rllib_ckpt."
_MOVED = {
    "api.evaluating.evaluate": "evaluation.evaluate",
    "api.load_algorithm": "transfer.load_algorithm",
    "api.resuming.config": "transfer.loading.config",
    "api.resuming.joint_critic": "rllib.sac_catalogs",
    "api.reusing.warm_start": "transfer.warm.warm_start",
    "api.running.limits": "runs.limits",
    "api.running.run": "runs.run",
    "api.tune": "runs.tune",
    "rllib.parts.data": "rllib.user_state.data",
    "rllib.probe": "rllib.networks.probe",
    "rllib.ray_internals.relinking": "rllib.pickling.relinking",
}
# With a function that uses this package, cloudpickle imports each submodule whose name is among
# the function's words, as `state.weights` for `self.state` and `net.weights`. It uses none of them.
_GONE = """
    api.evaluating api.resuming api.reusing api.running rllib.parts
"""


def today(module: str) -> str:
    """Returns the present name of a module that a pickle names."""
    if module == "pathlib._local":  # of Python 3.13 alone
        return "pathlib"
    if module.startswith(_PACKAGE) and (new := _MOVED.get(module.removeprefix(_PACKAGE))):
        return _PACKAGE + new
    return module


class Finder:
    """Imports a moved module as one that hands out the names of its successor."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith(_PACKAGE) and name[len(_PACKAGE) :] in (*_MOVED, *_GONE.split()):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (new := today(module.__name__)) != module.__name__:
            vars(module)["__getattr__"] = importlib.import_module(new).__getattribute__
