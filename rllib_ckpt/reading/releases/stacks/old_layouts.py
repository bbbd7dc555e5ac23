"""Reads the checkpoints of the Policy stack: one file up to Ray 2.0, a folder from 2.1 on."""

import re
from typing import Any

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading.files.records import Record, fields_of, short_name
from rllib_ckpt.reading.releases import setting_names
from rllib_ckpt.reading.releases.folders import Folder
from rllib_ckpt.reading.releases.stacks import old_inference
from rllib_ckpt.reading.releases.view import Checkpoint, Filter, Module, to_space
from rllib_ckpt.storage.location import RequestError
from rllib_ckpt.storage.names import DEFAULT_ID, INFO
from rllib_ckpt.storage.reader import Source

_SAMPLED = "num_env_steps_sampled"
_COUNTERS = {"num_steps_sampled": _SAMPLED, "num_steps_trained": "num_env_steps_trained"}
_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")
# Before Ray 1.5, a policy's state was its weights with these among them.
_AMONG_WEIGHTS = ("_optimizer_variables", "_exploration_state")
# What SAC's two models lack in a whole config comes from RLlib's defaults, and not from SAC's.
_SAC_MODELS = ("policy_model_config", "q_model_config")
_PLAIN_MODEL = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "post_fcnet_activation": "relu",
}


def read_single_file(folder: Folder) -> Checkpoint | None:
    """Reads a checkpoint of Ray 2.0 or earlier. Returns None for another library's files."""
    names = folder.names
    if not folder.source.is_one_file:
        names = [name for name in names if re.fullmatch(r"checkpoint(-\d+)?", name)]
    if not names:
        return None
    chosen = (folder.source.chosen or "").removesuffix(".tune_metadata")
    name = max(names, key=lambda name: (name == chosen, len(name), name))
    state, worker = folder[name], fields_of(folder[name]).get("worker")
    # Bytes are a nested pickle that is too damaged to open.
    if not isinstance(worker, bytes) and "filters" not in fields_of(worker):
        return None
    worker = state["worker"]
    metadata = _beside(folder, f"{name}.tune_metadata", ".tune_metadata") or {}
    result = metadata.get("last_result") or {}
    config = worker.get("policy_config") or result.get("config") or _params(folder)
    config = setting_names.modernise(config)
    specs = _specs(worker, config)
    number = re.search(r"-(\d+)$", name)
    checkpoint = Checkpoint(
        folder,
        "old",
        {
            key: _policy(saved, specs.get(key), worker["filters"].get(key))
            for key, saved in worker["state"].items()
        },
        ray_version=metadata.get("ray_version"),
        config=config,
        iteration=metadata.get("iteration", number and int(number[1])),
        state=state,
    )
    for each in (config, *(module.config for module in checkpoint.modules.values())):
        if isinstance(shares := each.get("vf_share_layers"), bool):  # later releases ignore it
            each["model"] = {**fields_of(each.get("model")), "vf_share_layers": shares}
    # Tune's own `timesteps_total` counts trained steps in these releases.
    counters = state.get("train_exec_impl", {}).get("counters") or result.get("counters")
    sampled = max(module.state.get("global_timestep", 0) for module in checkpoint.modules.values())
    sampled = sampled or metadata.get("timesteps_total") or 0
    checkpoint.counters = _counters(counters or result.get("info") or {_SAMPLED: sampled})
    return checkpoint


def read_folder(folder: Folder) -> Checkpoint:
    checkpoint = outline(folder)
    filters = fields_of(fields_of(checkpoint.state.get("worker")).get("filters"))
    checkpoint.modules = {
        key: _policy(folder.need("policy_state", f"policies/{key}"), None, filters.get(key))
        for key in _policy_ids(checkpoint)
    }
    return checkpoint


def read_policy(folder: Folder) -> Checkpoint:
    """Reads what `Policy.export_checkpoint` writes."""
    module = _policy(folder.need("policy_state"), None, None)
    return Checkpoint(folder, "old", {DEFAULT_ID: module}, config=module.config)


def outline(folder: Folder) -> Checkpoint:
    state, metadata = folder.need("algorithm_state"), folder.get(r"\.tune_metadata")
    return Checkpoint(
        folder,
        "old",
        {},
        ray_version=metadata.get("ray_version"),
        algorithm_class=state.get("algorithm_class"),
        config=setting_names.modernise(state["config"]),
        iteration=state.get("training_iteration", metadata.get("iteration")),
        counters=_counters(state.get("counters", {})),
        state=state,
    )


def require_parts(folder: Folder) -> None:
    saved = folder.get(re.escape(INFO)).get("policy_ids")  # which the first releases lack
    for key in _policy_ids(outline(folder)) if saved is None else saved:
        folder.require("policy_state", f"policies/{key}")


def complete(checkpoint: Checkpoint, given: dict[str, Any], optimizers: bool) -> None:
    """Completes the config of the algorithm and of each policy. Optimizers came with the latter."""
    modules = checkpoint.modules.values()
    for module in modules:  # the first releases save no spaces with a policy
        config = checkpoint.config | module.config | given
        for name in ("observation_space", "action_space"):
            if getattr(module, name) is None and not isinstance(config.get(name), str):
                setattr(module, name, config.get(name))
    if checkpoint.framework == "torch":
        # Bare weights tell the time before Ray 1.5, whose files record no release.
        is_single = checkpoint.era == "single file"
        is_early = is_single and all(map(_is_bare, checkpoint.state["worker"]["state"].values()))
        old_inference.fill_in(checkpoint, given, is_before_ray_1_5=is_early)
    checkpoint.config = setting_names.merge(checkpoint.config, given)
    for module in modules:
        saved = setting_names.merge(checkpoint.config, module.config)
        module.config = setting_names.merge(saved, given)
    if checkpoint.era != "single file":
        for config in (checkpoint.config, *(each.config for each in modules)):
            for key in config.keys() & _SAC_MODELS:
                config[key] = _PLAIN_MODEL | fields_of(config[key])


def _policy_ids(checkpoint: Checkpoint) -> list[str]:
    present = checkpoint.folder.subfolders("policies")
    if checkpoint.config.get("checkpoint_trainable_policies_only"):
        return present
    return list(fields_of(checkpoint.state.get("worker")).get("policy_ids", present))


def _counters(saved: dict) -> dict[str, int]:
    numbers = {k: v for k, v in saved.items() if hasattr(v, "__index__")}
    return {_COUNTERS.get(key, key): int(value) for key, value in numbers.items()}


def _beside(folder: Folder, *names: str) -> Any:
    """Reads the first of `names` that there is. One may start with `../`."""
    home = folder.source.home
    for name in names:
        if name in folder.names:
            return folder[name]
        file = home.parent / name.removeprefix("../") if name.startswith("../") else home / name
        if file.is_visible():
            neighbour = Folder(Source(file), folder.trusted)
            neighbour.findings = folder.findings
            return neighbour[file.name]
    return None


def _params(folder: Folder) -> Any:
    """Reads the config that Tune leaves in the trial's folder."""
    text = _beside(folder, "params.json", "../params.json")
    try:
        pickled = _beside(folder, "params.pkl", "../params.pkl")
    except CheckpointError as error:
        if text is None or isinstance(error, RequestError):
            raise
        pickled = None
    return pickled if text is None else setting_names.from_json(text, pickled)


def _specs(worker: dict[str, Any], config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns each policy's class, spaces and own settings, which at first were in the config."""
    configured, saved = fields_of(config.get("policies")), worker.get("policy_specs", {})
    specs = {}
    for key in worker["state"]:
        # params.json has a space as its repr, which lacks a Box's bounds.
        given = spec_fields(configured.get(key))
        specs[key] = {name: value for name, value in given.items() if not isinstance(value, str)}
        specs[key] |= {n: v for n, v in spec_fields(saved.get(key)).items() if v is not None}
    return specs


def spec_fields(spec: Any) -> dict[str, Any]:
    """Reads a `PolicySpec`: a named tuple in Ray 1.x, an object or its dict or tuple since."""
    values = spec.args if isinstance(spec, Record) and spec.args else spec
    if isinstance(values, tuple | list):
        return dict(zip(_SPEC_FIELDS, values, strict=False))
    return fields_of(spec)


def _is_bare(state: Any) -> bool:
    """Tells whether a policy's state is its weights, as before Ray 1.5 and with TensorFlow."""
    return not isinstance(state, dict) or "weights" not in state


def _policy(state: Any, spec: Any, worker_filter: Any) -> Module:
    if not isinstance(state, dict):
        state = {"weights": state}
    elif _is_bare(state):  # it gets the layout of later releases
        weights = {key: value for key, value in state.items() if key not in _AMONG_WEIGHTS}
        weights = weights.get("_state", weights)  # eager TensorFlow's
        state = {"weights": weights, **{key: state[key] for key in _AMONG_WEIGHTS if key in state}}
    spec = spec_fields(state.get("policy_spec", spec))
    optimizers = state.get("_optimizer_variables")  # TensorFlow's are no list of dicts
    is_torch = type(optimizers) is list and all(isinstance(each, dict) for each in optimizers)
    module = Module(
        spec.get("policy_class"),
        to_space(spec.get("observation_space")),
        to_space(spec.get("action_space")),
        state["weights"],
        {str(i): saved for i, saved in enumerate(optimizers)} if is_torch else {},
        setting_names.modernise(spec.get("config")),
        state=state,
    )
    if module.weights is None:  # a scripted policy may have none
        module.weights = {}
    elif not isinstance(module.weights, dict):  # eager TensorFlow's are a list
        module.weights = {str(i): value for i, value in enumerate(module.weights)}
    pipelines = fields_of(state.get("connector_configs")).values()
    connectors = [connector for pipeline in pipelines for connector in pipeline[1]]
    module.connectors = [name for name, _ in connectors]
    # The connector is the one that acts. The worker's filter can be a stale copy of it.
    filters = [fields for name, fields in connectors if "MeanStd" in name and fields]
    if not filters and worker_filter is not None and short_name(worker_filter) != "NoFilter":
        if not short_name(worker_filter).endswith("MeanStdFilter"):
            module.config["observation_filter"] = worker_filter  # the user's own
            return module
        filters = [fields_of(worker_filter)]
    if filters:
        module.filter = Filter.read(filters[0])
        module.config["observation_filter"] = "MeanStdFilter"
    return module
