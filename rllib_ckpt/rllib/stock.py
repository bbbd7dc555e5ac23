"""As much of our key as the files of a stock checkpoint tell."""

import contextlib
from typing import Any

from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.rllib import (
    compat,
    pickling,
    runners,
    settings,
)
from rllib_ckpt.rllib.layout import LEARNER_FOLDER
from rllib_ckpt.storage.names import CONSTRUCTOR
from rllib_ckpt.storage.reader import Source


def own_part(algorithm: Any, source: Source, state: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"stock": True}
    config = state.get("config")
    if compat.is_new_stack(algorithm.config):
        folder = LEARNER_FOLDER + "rl_module/"
        inside = [name.removeprefix(folder) for name in source.names if name.startswith(folder)]
        own["module_ids"] = sorted({name.split("/")[0] for name in inside if "/" in name})
        own["specs"] = {}
        with contextlib.suppress(CheckpointError):  # stock's `restore` needs none of its classes
            config = pickling.read(source, CONSTRUCTOR)["ctor_args_and_kwargs"][0][0]
            for module_id in own["module_ids"] if algorithm.config.is_multi_agent else ():
                made = pickling.read(source, f"{folder}{module_id}/{CONSTRUCTOR}")
                spec = RLModuleSpec(made["class"], **made["ctor_args_and_kwargs"][1])
                overrides = config["algorithm_config_overrides_per_module"].get(module_id)
                own["specs"][module_id] = pickling.dumps((spec, overrides))
            if set(config["policies"]) > set(algorithm._ckpt.given["policies"]):
                own["mapping"] = runners.get_mapping(config["policy_mapping_fn"])
    if isinstance(config, dict):
        ours = ("_learner_class", "env_runner_cls", "callbacks_class", *settings.MULTI_AGENT)
        given = {k: v for k, v in settings.of_config(config).items() if k not in ours}
        own["settings"] = {"given": given, "now": {}}
    return own
