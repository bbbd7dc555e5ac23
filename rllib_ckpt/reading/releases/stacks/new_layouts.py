"""Reads the checkpoints of the RLModule and Learner stack."""

import posixpath
from typing import Any

import numpy as np

from rllib_ckpt.reading.files.records import Record, fields_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import old_layouts
from rllib_ckpt.reading.releases.view import (
    Checkpoint,
    Connector,
    Module,
    Pipeline,
    Stats,
    to_space,
)
from rllib_ckpt.storage.manifest import DamageError
from rllib_ckpt.storage.names import CONSTRUCTOR, DEFAULT_ID, LEARNER

_MODULES = f"{LEARNER}/rl_module"
_PIPELINES = "env_to_module_connector", "module_to_env_connector"
_FILTER = "MeanStdFilter"
_CONNECTOR = "_env_to_module_connector"
# Where each counter has been among the metrics. The first one found is the true one.
_COUNTERS = {
    "num_env_steps_sampled": ["", "env_runners/"],
    "num_agent_steps_sampled": ["", "env_runners/"],
    "num_episodes": ["", "env_runners/"],
    "num_env_steps_trained": ["", "learners/__all_modules__/"],
}
# RLlib's default connectors in their order, for releases that did not record a pipeline's.
DEFAULT_CONNECTORS = """
    AddObservationsFromEpisodesToBatch AddTimeDimToBatchAndZeroPad AddStatesFromEpisodesToBatch
    AgentToModuleMapping BatchIndividualItems NumpyToTensor GetActions TensorToNumpy
    UnBatchToIndividualItems ModuleToAgentUnmapping RemoveSingleTsTimeRankFromBatch
    NormalizeAndClipActions ListifyDataForVectorEnv
""".split()  # noqa: SIM905


def read_tree(folder: Folder) -> Checkpoint:
    """Reads a folder per component, as Ray writes from 2.32 on."""
    checkpoint = outline(folder)
    checkpoint.modules = _modules(folder, _MODULES)
    checkpoint.env_to_module, checkpoint.module_to_env = (
        _pipeline(checkpoint, name) for name in _PIPELINES
    )
    return checkpoint


def read_module(folder: Folder) -> Checkpoint:
    """Reads what `save_to_path` of an RLModule or a MultiRLModule writes."""
    return Checkpoint(folder, "new", _modules(folder, ""))


def read_first_learner(folder: Folder) -> Checkpoint:
    """Reads a `learner` folder in a checkpoint of the old stack, as of Ray 2.4 to 2.31."""
    checkpoint = old_layouts.read_folder(folder)
    policies, checkpoint.modules, checkpoint.stack = checkpoint.modules, {}, "new"
    for key in folder.subfolders("learner/module_state"):
        under = f"learner/module_state/{key}"
        spec = folder.get(r"rl_module_metadata\.json", under=under)["module_spec_dict"]
        config = dict(spec["module_config"])
        catalog = config.pop("catalog_class_path", None)
        config["catalog_class"] = Record(catalog) if catalog else None
        weights = folder.get(r"(.*/)?module_state\.(pt|pkl)", under=under)
        checkpoint.modules[key] = _module(Record(spec["module_class"]), config, weights)
        checkpoint.modules[key].filter = policies[key].filter if key in policies else None
    checkpoint.counters = checkpoint.counters | counters_in(checkpoint.state)
    return checkpoint


def outline(folder: Folder) -> Checkpoint:
    cls, args, kwargs = _ctor(folder, "")
    state = folder.need("algorithm_state")
    return Checkpoint(
        folder,
        "new",
        {},
        algorithm_class=cls,
        config=setting_names.modernise(args[0] if args else kwargs["config"]),
        iteration=state.get("training_iteration"),
        counters=counters_in(state),
        state=state,
    )


def require_parts(folder: Folder) -> None:
    for key in _module_keys(folder, _MODULES) or ():
        folder.require(CONSTRUCTOR, f"{_MODULES}/{key}")
    folder.require("state", LEARNER)
    for name in _PIPELINES:
        if under := _place_of_pipeline(folder, name):
            listed = _ctor(folder, under)[2].get("connectors") or ()
            has_filter = any(short_name(cls) == _FILTER for cls, _, _ in listed)
            if has_filter and _FILTER not in folder.need("state", under):
                folder.require("state", f"{under}/{_FILTER}")
        elif outline(folder).config.get("input_") == "sampler":
            raise DamageError(folder, "env_runner", "its connectors", "no such folder")


def complete(checkpoint: Checkpoint, given: dict[str, Any], optimizers: bool) -> None:
    if optimizers:
        _add_optimizers(checkpoint)
    checkpoint.config = setting_names.merge(checkpoint.config, given)
    is_unsaved = checkpoint.era == "first Learner" and checkpoint.config.get(_CONNECTOR)
    if is_unsaved and _CONNECTOR not in given:
        checkpoint.assumed.append("env_to_module_connector (its state was not saved)")


def _add_optimizers(checkpoint: Checkpoint) -> None:
    """Reads the optimizers, which are two thirds of the bytes. Serving needs none of them."""
    folder = checkpoint.folder
    if folder.subfolders(LEARNER):
        saved = folder.need("state", LEARNER).get("optimizer", {})
    else:
        names = [name for name in folder.names if name.startswith("learner/optimizer_state/")]
        saved = {posixpath.basename(name).removesuffix(".pt"): folder[name] for name in names}
    for name, state in saved.items():
        owners = [key for key in checkpoint.modules if name.startswith(f"{key}_")]
        owner = state.get("module_id", max(owners, key=len, default=None))
        if module := checkpoint.modules.get(owner):
            module.optimizers[name] = state["state"] if "module_id" in state else state


def _ctor(folder: Folder, under: str) -> tuple[Any, tuple, dict[str, Any]]:
    saved = folder.need(CONSTRUCTOR, under)
    args, kwargs = saved["ctor_args_and_kwargs"]
    return saved["class"], tuple(args), dict(kwargs)


def _modules(folder: Folder, under: str) -> dict[str, Module]:
    if (keys := _module_keys(folder, under)) is None:
        cls, kwargs = _module_ctor(folder, under)
        return {DEFAULT_ID: _module(cls, kwargs, folder.need("module_state", under))}
    return {key: _modules(folder, posixpath.join(under, key))[DEFAULT_ID] for key in keys}


def _module_ctor(folder: Folder, under: str) -> tuple[Any, dict[str, Any]]:
    cls, args, kwargs = _ctor(folder, under)
    has_config = args and short_name(args[0]).endswith("RLModuleConfig")
    return cls, dict(fields_of(args[0])) if has_config else kwargs


def _module_keys(folder: Folder, under: str) -> list[str] | None:
    """Returns the ids in a MultiRLModule, or None for a single module."""
    _, kwargs = _module_ctor(folder, under)
    specs = kwargs.get("rl_module_specs", kwargs.get("modules"))
    if specs is None and folder.first(f"[^/]+/{CONSTRUCTOR}", under=under):
        specs = folder.subfolders(under)  # a MultiRLModule with arguments of its own
    return None if specs is None else list(specs)


def _module(cls: Any, kwargs: dict[str, Any], weights: dict[str, Any]) -> Module:
    if "model_config_dict" in kwargs:
        model = dict(kwargs.pop("model_config_dict") or {})
        for key in [key for key in model if key.startswith("post_fcnet_")]:
            model.setdefault(key.replace("post_", "head_"), model[key])
        kwargs["model_config"] = model
    observations, actions = kwargs.pop("observation_space", None), kwargs.pop("action_space", None)
    return Module(cls, to_space(observations), to_space(actions), weights, kwargs=kwargs)


def _place_of_pipeline(folder: Folder, name: str) -> str | None:
    # Without a local EnvRunner, the algorithm itself holds the pipelines.
    places = (f"env_runner/{name}", name)
    return next((place for place in places if f"{place}/{CONSTRUCTOR}" in folder.names), None)


def _pipeline(checkpoint: Checkpoint, name: str) -> Pipeline | None:
    folder = checkpoint.folder
    if (under := _place_of_pipeline(folder, name)) is None:
        return None
    _, (observations, actions, *_), kwargs = _ctor(folder, under)
    listed, is_ordered = kwargs.get("connectors"), True
    if listed is None:
        names = folder.subfolders(under)
        custom = [each for each in names if each not in DEFAULT_CONNECTORS]
        is_ordered = len(custom) < 2
        names = custom + [each for each in DEFAULT_CONNECTORS if each in names]
        listed = [_ctor(folder, f"{under}/{each}") for each in names]
    shared = folder.need("state", under)
    connectors = []
    for cls, args, kwargs in listed:
        key = short_name(cls)
        state = shared.get(key, {})
        if key in folder.subfolders(under) or (key == _FILTER and key not in shared):
            state = folder.need("state", f"{under}/{key}")
        connectors.append(Connector(cls, tuple(args), dict(kwargs), _modern_state(state)))
    return Pipeline(to_space(observations), to_space(actions), connectors, under, is_ordered)


def _modern_state(state: Any) -> Any:
    """Returns a connector's state, with any filter statistics under today's names."""
    if not isinstance(state, dict):
        return state
    state = dict(state)
    for agent, saved in state.items():
        stats = saved.get("running_stats") if isinstance(saved, dict) else None
        if isinstance(stats, list) and any("num_pushes_delta" not in each for each in stats):
            state[agent] = saved | {"running_stats": [Stats.read(s).to_state() for s in stats]}
    return state


def metrics(state: dict[str, Any]) -> dict[tuple[str, ...], dict[str, Any]]:
    """Returns the state of each metric by its key, once a tuple and then a joined string."""
    saved = fields_of(state.get("metrics_logger")).get("stats", {})
    return {tuple(k.split("--") if isinstance(k, str) else k): v for k, v in saved.items()}


def lifetime_sum(metric: dict[str, Any]) -> float:
    return float(metric.get("lifetime_sum", np.nansum(list(metric.get("values", ())))))


def counters_in(state: dict[str, Any]) -> dict[str, int]:
    saved = {"/".join(map(str, key)) + "/": metric for key, metric in metrics(state).items()}
    counters: dict[str, int] = {}
    for name, places in _COUNTERS.items():
        for place in places:
            # Agent steps are kept by agent.
            parts = [m for key, m in saved.items() if key.startswith(f"{place}{name}_lifetime/")]
            if parts:
                counters.setdefault(name, int(np.nansum([lifetime_sum(m) for m in parts])))
    return counters
