"""`input_=None`: an offline Algorithm without its data, to act, evaluate or export."""

import glob
import os
from typing import Any, NoReturn

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.offline.input_reader import InputReader
from ray.rllib.offline.offline_data import OfflineData
from ray.rllib.utils import force_list
from ray.tune.registry import registry_contains_input

from rllib_ckpt.errors import UsageError
from rllib_ckpt.reading.files.records import fields_of
from rllib_ckpt.transfer.loading.job import Job

ADVICE = (
    "Pass `input_=...` (--set input_=PATH) with the place of the data, or `input_=None` "
    "(--set input_=null) for an Algorithm without data, which can do all but train."
)
_NOWHERE = "no data"  # the new stack tells an offline run by its having an `input_`


def settle_input(job: Job, config: AlgorithmConfig) -> None:
    """Refuse data that is gone, or do without it if that was asked for."""
    if not job.is_without_data:
        _require(config, config.input_, config.input_config, "input_")
        evaluation = fields_of(config.evaluation_config)
        if config.evaluation_interval or getattr(config, "offline_evaluation_interval", None):
            details = evaluation.get("input_config", config.input_config)
            _require(config, evaluation.get("input_"), details, "evaluation_config's input_")
        return
    if job.checkpoint.saved_config.get("input_", "sampler") == "sampler":
        raise UsageError("input_=None is for an offline run, and this one samples its env.")
    if config.enable_rl_module_and_learner:
        config.input_, config.offline_data_class = _NOWHERE, _stand_in(OfflineData)
    else:
        config.input_, config.input_config = _reader(), {}
    idle: dict[str, Any] = {"offline_evaluation_interval": None, "num_offline_eval_runners": 0}
    evaluation = fields_of(config.evaluation_config)
    if not config.enable_rl_module_and_learner and evaluation.get("input_") != "sampler":
        idle |= {"evaluation_interval": None, "evaluation_num_env_runners": 0}
        idle |= {"off_policy_estimation_methods": {}, "evaluation_parallel_to_training": False}
    for key in idle.keys() & vars(config).keys() - job.overrides.keys():
        config[key] = idle[key]
    job.notes.append("it has no data, so it cannot train or evaluate on data")


def _require(config: AlgorithmConfig, paths: Any, details: Any, setting: str) -> None:
    """Only what lies on this machine can be looked for without reading it."""
    if paths == "dataset":
        paths = fields_of(details).get("paths")
    for path in list(paths) if isinstance(paths, dict) else force_list(paths):
        if not isinstance(path, str) or "://" in path or config.input_filesystem:
            continue
        is_reader = path == "sampler" or registry_contains_input(path)
        if not config.enable_rl_module_and_learner:  # which also takes the name of a class
            is_reader |= path.replace("-", "").replace(".", "_").isidentifier() and (
                "." in path and not path.endswith((".json", ".zip"))
            )
        path = os.path.expanduser(path)
        found = [path] if os.path.exists(path) else glob.glob(path)
        if not is_reader and not any(os.path.isfile(each) or os.listdir(each) for each in found):
            raise UsageError(f"The run's {setting} is {path!r}, and there is no data. {ADVICE}")


def _stand_in(base: Any) -> type:
    """It is pickled by value, so that an export opens without this package."""

    class NoData(base):
        def __init__(self, *unused: object) -> None:
            pass

        def next(self, *unused: object, **also_unused: object) -> NoReturn:
            raise RuntimeError(
                "This algorithm was loaded with input_=None, so it cannot train. "
                "Pass `input_=...` to `load_algorithm`."
            )

        sample = next  # as the new stack calls it

    return NoData


def _reader() -> Any:
    """The old stack takes a function."""
    cls = _stand_in(InputReader)
    return lambda context: cls()
