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
    "rllib.components.envs": "rllib.runners.runner_envs",
    "rllib.parts.data": "rllib.user_state.data",
    "rllib.probe": "rllib.networks.probe",
    "rllib.ray_internals.relinking": "rllib.pickling.relinking",
    "rllib.simulators.replay": "rllib.envs.snapshot",
    "serving.classes": "serving.stock_classes",
    "state.foreign": "state.bytecode",
}
# With a function that uses this package, cloudpickle imports each submodule whose name is among the
# function's words, such as `state.merging`. So these, and all below them, import as empty ones.
_GONE = {
    "api": "evaluating migrating resuming reusing running schedulers tables text",
    "cli": "dialect diff evaluate export inspect listing migrate train verify",
    "reading": """
        allowed arrays attributes bytecode embedded eras experiments folders foreign_paths formats
        hashing incidentals inference judging limits lines listing live nesting new_stack newest
        old_stack overview records results roles settings spaces summary tensors torch_files trusted
        unpickler unrecorded view
    """,
    "rllib": """
        adopting building churn components copying git gradients later_search loading outcome parts
        plans recovery refill sampled simulators undo
    """,
    "rllib.ray_internals": """
        code_secrets draining handles metrics names node origins other_python pickling remote
        shortages tune_names
    """,
    "rllib.stacks": "base env_config seed_paths",
    "serving": """
        agents details extras filters graphs heuristics joint key_order live local_paths mapping
        networks new_stack normalizing old_networks old_stack other_agents pickle_editor pipelines
        plain program proof saved
    """,
    "state": "in_place log_folders matching merging optimizer_matching outline placement scalers",
    "storage": """
        answers flocked_file fsspec_handler infos job_lock json_types lock_file pending stamps
        threads uploading writing
    """,
    "verification": """
        alone behaviour buffers drawn effects files garbage isolation members on_cpu overrides
        rebuilding steps
    """,
    "verification.process": "sending wire",
}


def today(module: str) -> str:
    """Returns the present name of a module that a pickle names."""
    if module == "pathlib._local":  # of Python 3.13 alone
        return "pathlib"
    if module.startswith(_PACKAGE) and (new := _MOVED.get(module.removeprefix(_PACKAGE))):
        return _PACKAGE + new
    return module


def _was_ours(module: str) -> bool:
    package, _, name = module.rpartition(".")
    is_listed = module in _MOVED or name in _GONE.get(package, "").split()
    return is_listed or (bool(package) and _was_ours(package))


class Finder:
    """Imports a moved module as one that hands out the names of its successor."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith(_PACKAGE) and _was_ours(name.removeprefix(_PACKAGE)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (new := today(module.__name__)) != module.__name__:
            vars(module)["__getattr__"] = importlib.import_module(new).__getattribute__
