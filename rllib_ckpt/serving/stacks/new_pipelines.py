"""A checkpoint's ConnectorV2 pipelines, rebuilt with their filters frozen."""

import copy
import inspect
from typing import Any

from gymnasium import spaces
from ray.rllib.connectors.env_to_module import EnvToModulePipeline, MeanStdFilter
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.utils import force_list

from rllib_ckpt.reading.files.records import Record, name_of, short_name
from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint, Connector, Filter, Pipeline
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving.saved_networks import frozen_filter, put_changes, runner_state
from rllib_ckpt.serving.stock_classes import builtin, is_rllibs, real
from rllib_ckpt.state import attributes
from rllib_ckpt.state.devices import Device

_TO_MODULE, _TO_ENV = "env_to_module_connector", "module_to_env_connector"
_DEFAULTS = {
    _TO_MODULE: """AddObservationsFromEpisodesToBatch AddStatesFromEpisodesToBatch
        BatchIndividualItems NumpyToTensor""",
    _TO_ENV: """GetActions TensorToNumpy UnBatchToIndividualItems RemoveSingleTsTimeRankFromBatch
        NormalizeAndClipActions ListifyDataForVectorEnv""",
}
_SCALING = {"normalize_actions": True, "clip_actions": False}


def saved_or_default(checkpoint: Checkpoint, policy_id: str) -> list[Pipeline]:
    """Returns both pipelines. Offline algorithms and lone modules save none."""
    module, config = checkpoint.modules[policy_id], checkpoint.config
    pipelines = []
    by_name = {_TO_MODULE: checkpoint.env_to_module, _TO_ENV: checkpoint.module_to_env}
    for name, saved in by_name.items():
        if saved is None or saved.observation_space is None:
            observations = config.get("observation_space") or module.observation_space
            connectors = saved.connectors if saved else []
            pipeline = Pipeline(observations, module.action_space, connectors, name)
            if saved is None:
                pipeline.connectors = _default_connectors(checkpoint, pipeline)
            saved = pipeline
        pipelines.append(saved)
    if checkpoint.era == "one module":  # saved without its connectors
        if f"_{_TO_MODULE}" not in config:
            checkpoint.assumed.append(f"{_TO_MODULE} (by default None)")
        is_discrete = isinstance(module.action_space, spaces.Discrete | spaces.MultiDiscrete)
        if "normalize_actions" not in config and not is_discrete:
            checkpoint.assumed.append("normalize_actions (by default True)")
    if module.filter:  # the first releases of this stack still had the old filter
        filtered = Connector(MeanStdFilter, (), {}, module.filter)
        pipelines[0].connectors.insert(0, filtered)
    return pipelines


def build_both(checkpoint: Checkpoint, policy_id: str, device: Device) -> tuple[Any, Any]:
    to_module, to_env = saved_or_default(checkpoint, policy_id)
    return build(checkpoint, to_module, device), build(checkpoint, to_env, device)


def build(checkpoint: Checkpoint, saved: Pipeline, device: Device) -> Any:
    inputs = real((saved.observation_space, saved.action_space), "space", checkpoint)
    listed = _with_time_axis(_in_order(checkpoint, saved, device))
    classes = [c.cls if _is_made(c) else real(c.cls, "connector", checkpoint) for c in listed]
    from_config = []
    if not all(is_rllibs(cls) or not isinstance(cls, type) for cls in classes):
        from_config = _try_config(checkpoint, saved, device)

    agents = set(inputs[0].spaces) if isinstance(inputs[0], spaces.Dict) else set()
    # What the checkpoint has for these is code, or a device that may be absent.
    changes: dict[str, dict[str, object]] = {
        "AgentToModuleMapping": {
            "rl_module_specs": agents,  # it then maps no spaces
            "agent_to_module_mapping_fn": None,
        },
        "NumpyToTensor": {"device": device, "pin_memory": False},
    }
    connectors = []
    for each, cls in zip(listed, classes, strict=True):
        made = [c for c in from_config if name_of(c) == name_of(cls)]
        if _is_made(each):
            connectors.append(each.cls)
        elif made:
            connectors.append(from_config.pop(from_config.index(made[0])))
        elif is_rllibs(cls):
            known = inspect.signature(cls).parameters
            kwargs = each.kwargs | changes.get(cls.__name__, {})
            if cls.__name__ == "NormalizeAndClipActions":
                kwargs |= _scaling(checkpoint, each.kwargs)
            kwargs = {key: value for key, value in kwargs.items() if key in known}
            connectors.append(cls(**real(kwargs, f"{cls.__name__}'s setting", checkpoint)))
        else:
            connectors.append(cls(*each.args, **real(each.kwargs, "setting", checkpoint)))

    kind = EnvToModulePipeline if _name(saved) == _TO_MODULE else ModuleToEnvPipeline
    pipeline = kind(*inputs, connectors=connectors)
    _restore_attributes(checkpoint, _name(saved), connectors)
    for name in dict.fromkeys(map(short_name, connectors)):
        pairs = [(c, e) for c, e in zip(connectors, listed, strict=True) if short_name(c) == name]
        _restore(checkpoint, _name(saved), pairs)
    return pipeline


def _scaling(checkpoint: Checkpoint, recorded: dict[str, Any]) -> dict[str, Any]:
    """The config's word counts where the connector recorded none, or the caller changed it."""
    now, saved = checkpoint.config, checkpoint.saved_config
    return {
        key: now.get(key, default)
        for key, default in _SCALING.items()
        if key not in recorded or now.get(key) != saved.get(key)
    }


def _name(pipeline: Pipeline) -> str:
    return pipeline.folder.rpartition("/")[2]


def _is_made(connector: Connector) -> bool:
    return not isinstance(connector.cls, type | Record)


def _restore_attributes(checkpoint: Checkpoint, pipeline: str, connectors: list[Any]) -> None:
    if owners := scopes.by_class(pipeline, connectors):
        runners, setting = checkpoint.runners(), f"_{pipeline}"
        if runners and checkpoint.config.get(setting) is checkpoint.saved_config.get(setting):
            saved = runners[-1].get("connector_data", {})
            for key in owners.keys() & saved.keys():
                vars(owners[key]).update(copy.deepcopy(saved[key]))
        put_changes(checkpoint, owners, {}, runner_state(checkpoint).get("changes"))


def _restore(checkpoint: Checkpoint, pipeline: str, pairs: list[tuple[Any, Connector]]) -> None:
    """Restores the connectors of one class, for which RLlib itself has only one slot."""
    first, saved = pairs[0]
    are_twins, entries = len(pairs) > 1 and bool(saved.state), []
    if are_twins or attributes.declared(first):
        by_position = runner_state(checkpoint).get(pipeline, ())
        entries = [each for each in by_position if each["class"] == short_name(first)]
    if are_twins and len(entries) != len(pairs):
        raise ValueError(f"RLlib saved one state for its {len(pairs)} {short_name(first)}s")
    for i, (connector, saved) in enumerate(pairs):
        _set_state(connector, entries[i]["state"] if are_twins else saved.state)
        attributes.put(connector, entries[i]["kept"] if entries else {})


def _set_state(connector: Any, state: Any) -> None:
    if not isinstance(connector, MeanStdFilter):
        if state:
            connector.set_state(state)
        return
    connector._update_stats = False
    space = connector.input_observation_space
    if isinstance(state, Filter) or not state:  # the old stack's, or none, which is refused
        connector._filters = {None: frozen_filter(state or None, space)}
        return
    connector._filters = {
        agent: frozen_filter(Filter.read(saved), space if agent is None else space[agent])
        for agent, saved in state.items()
    }


def _in_order(checkpoint: Checkpoint, pipeline: Pipeline, device: Device) -> list[Connector]:
    """Where the checkpoint does not record it, the config's function shows it."""
    if pipeline.is_ordered:
        return pipeline.connectors
    made = [short_name(each) for each in made_by_config(checkpoint, pipeline, device)]
    order = [*made, *DEFAULT_CONNECTORS]
    if others := [name for c in pipeline.connectors if (name := short_name(c.cls)) not in order]:
        checkpoint.assumed.append(f"{_name(pipeline)} (for the order of {', '.join(others)})")
    return sorted(pipeline.connectors, key=lambda c: [*others, *order].index(short_name(c.cls)))


def _with_time_axis(connectors: list[Connector]) -> list[Connector]:
    """Up to Ray 2.40, the connector that adds the states added the time axis too."""
    names = [short_name(connector.cls) for connector in connectors]
    if "AddTimeDimToBatchAndZeroPad" in names or "AddStatesFromEpisodesToBatch" not in names:
        return connectors
    at = names.index("AddStatesFromEpisodesToBatch")
    added = Connector(builtin("AddTimeDimToBatchAndZeroPad"), (), {}, {})
    return [*connectors[:at], added, *connectors[at:]]


def _default_connectors(checkpoint: Checkpoint, pipeline: Pipeline) -> list[Connector]:
    defaults = [Connector(builtin(n), (), {}, {}) for n in _DEFAULTS[pipeline.folder].split()]
    custom = [Connector(made, (), {}, {}) for made in made_by_config(checkpoint, pipeline, "cpu")]
    at = 0 if pipeline.folder == _TO_MODULE else -2
    return [*defaults[:at], *custom, *defaults[at:]]


def made_by_config(checkpoint: Checkpoint, pipeline: Pipeline, device: Device) -> list[Any]:
    """Returns what the config's function for this pipeline makes when there is no env."""
    name = _name(pipeline)
    function = real(checkpoint.config.get(f"_{name}"), name, checkpoint)
    if function is None:
        return []
    both = pipeline.observation_space, pipeline.action_space
    args = None, {INPUT_ENV_SPACES: both, INPUT_ENV_SINGLE_SPACES: both}, device
    return force_list(function(*args[: len(inspect.signature(function).parameters)]))


def _try_config(checkpoint: Checkpoint, pipeline: Pipeline, device: Device) -> list[Any]:
    """Makes the user's connectors, whose arguments are saved only if they reach RLlib's base."""
    try:
        made = made_by_config(checkpoint, pipeline, device)
    except Exception:  # it needs the env, or is code of another Python
        return []
    return [connector for connector in made if not is_rllibs(connector)]
