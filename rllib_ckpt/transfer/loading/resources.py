"""Fitting a config to the CPUs, GPUs and custom resources that are free here."""

import math
import time
from collections.abc import Collection
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_ckpt.errors import UsageError
from rllib_ckpt.transfer.loading.load_job import Job
from rllib_ckpt.transfer.loading.stacks import stack_for

# Each kind of actor: the settings for how many there are, and the ending of those for their needs.
_ACTORS = {
    "num_env_runners": "env_runner",
    "evaluation_num_env_runners": "env_runner",
    "num_offline_eval_runners": "offline_eval_runner",
    "num_learners": "learner",
}
_KINDS = ("env_runner", "offline_eval_runner", "learner")
_AGGREGATORS = "num_aggregator_actors_per_learner"
_LAG_S = 1.0  # Ray shows what was just taken as free until the nodes report, every 0.1 s or later
_PATIENCE_S = 3.0  # Ray frees what a stopped algorithm held a moment later


def fit_to_machine(job: Job, config: AlgorithmConfig) -> None:
    if changes := fit_resources(config, job.overrides):
        job.notes.append(f"to fit this machine, changed {', '.join(changes)}")


def fit_resources(config: AlgorithmConfig, fixed: Collection[str]) -> list[str]:
    """Lowers what `config` asks for, but for the settings in `fixed`. Returns what was changed."""
    fit = _Fit(config, fixed)
    fit.local_gpus()
    if _demand(config) or (not config.is_online and config.input_ != "sampler"):
        if not ray.is_initialized():
            ray.init()  # as building the algorithm would
        fit.cluster()
    fit.total_batch()
    fit.dependents()
    return [
        f"{key}: {old} -> {config[key]}" for key, old in fit.before.items() if old != config[key]
    ]


def _actors(config: AlgorithmConfig) -> dict[str, int]:
    """Returns how many actors of each kind there are."""
    used = [key for key in _ACTORS if key != "num_learners" or stack_for(config).HAS_LEARNERS]
    return {count: getattr(config, count, 0) or 0 for count in used}


def _needs(config: AlgorithmConfig, count: str) -> dict[str, float]:
    """Returns what one actor of the kind asks for."""
    kind = _ACTORS[count]
    evaluation = (config.evaluation_config or {}) if count.startswith("evaluation") else {}

    def get(name: str) -> Any:
        return evaluation.get(f"{name}_per_{kind}", getattr(config, f"{name}_per_{kind}", None))

    cpus, gpus = get("num_cpus"), get("num_gpus") or 0
    cpus = int(not gpus) if cpus == "auto" else cpus or 0
    return {"CPU": cpus, "GPU": gpus, **(get("custom_resources") or {})}


def _demand(config: AlgorithmConfig) -> dict[str, float]:
    aggregators = config[_AGGREGATORS] if stack_for(config).HAS_LEARNERS else 0
    total: dict[str, float] = {"CPU": aggregators * max(config.num_learners or 0, 1)}
    for count, number in _actors(config).items():
        for name, amount in _needs(config, count).items():
            total[name] = total.get(name, 0) + amount * number
    return {name: amount for name, amount in total.items() if amount}


class _Fit:
    def __init__(self, config: AlgorithmConfig, fixed: Collection[str]) -> None:
        self.config, self.fixed = config, fixed
        self.before: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> None:
        if key not in self.fixed and hasattr(self.config, key):
            self.before.setdefault(key, self.config[key])
            self.config[key] = value

    def lower(self, key: str, limit: float) -> None:
        value = getattr(self.config, key, None)
        if isinstance(value, int | float) and value > limit:
            self.set(key, limit)

    def local_gpus(self) -> None:
        """Lowers the GPUs that this process itself would use."""
        config, here = self.config, torch.cuda.device_count()
        is_local = {
            "num_gpus": not config._fake_gpus,
            "num_gpus_per_learner": config.num_learners == 0,
            "num_gpus_per_env_runner": config.num_env_runners == 0,
        }
        for key in filter(is_local.get, is_local):
            self.lower(key, here)
            if config[key] > here:
                raise UsageError(f"{key}={config[key]}, and this machine has {here} GPUs.")
        self.lower("local_gpu_idx", max(here - 1, 0))

    def cluster(self) -> None:
        """Lowers the actors' needs and then their numbers, until they fit into what is free."""
        config = self.config
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if len(nodes) == 1 and not torch.cuda.is_available():  # whatever Ray was told
            nodes = [{**nodes[0], "GPU": 0}]
        self._fit_one_actor(nodes)
        free = self._free(nodes)

        def short(name: str) -> bool:
            return _demand(config).get(name, 0) > free.get(name, 0)

        for kind in _KINDS:  # the Learners are the last to lose their GPUs
            if short("GPU") and kind == "learner" and free.get("GPU", 0) >= 1:
                self.lower("num_learners", int(free["GPU"] / (config.num_gpus_per_learner or 1)))
            elif short("GPU"):
                self.lower(f"num_gpus_per_{kind}", 0)
        for kind in _KINDS:
            if short("CPU"):
                self.lower(f"num_cpus_per_{kind}", 1)
        # From what costs least to give up.
        steps = [(_AGGREGATORS, 0), ("num_offline_eval_runners", 0)]
        steps += [("evaluation_num_env_runners", 1)]
        if not config.num_gpus_per_learner:
            steps += [("num_learners", 0)]
        steps += [("num_env_runners", 1), ("evaluation_num_env_runners", 0)]
        for key, least in [*steps, ("num_env_runners", 0), ("num_learners", 0)]:
            while key not in self.fixed and (getattr(config, key, 0) or 0) > least:
                if not _shortfall(config, free, nodes):
                    break
                self.set(key, config[key] - 1)
        self.local_gpus()
        if shortfall := _shortfall(config, free, nodes):
            asked = ", ".join(f"{key}={config[key]}" for key in self.fixed if "num_" in key)
            raise UsageError(
                f"The overrides ({asked}) would wait for ever: {shortfall}. Lower them or leave "
                "them out, or stop what holds the resources."
            )

    def _fit_one_actor(self, nodes: list[dict[str, float]]) -> None:
        def most(name: str) -> float:
            return max(node.get(name, 0) for node in nodes)

        for kind in _KINDS:
            self.lower(f"num_cpus_per_{kind}", int(most("CPU")))
            self.lower(f"num_gpus_per_{kind}", int(most("GPU")))
            custom = getattr(self.config, f"custom_resources_per_{kind}", None) or {}
            available = {name: amount for name, amount in custom.items() if most(name) >= amount}
            self.set(f"custom_resources_per_{kind}", available)
        if isinstance(overrides := self.config.evaluation_config, dict):
            others = {k: v for k, v in overrides.items() if "_per_env_runner" not in k}
            needs = _needs(self.config, "evaluation_num_env_runners")
            if len(others) < len(overrides) and any(v > most(k) for k, v in needs.items()):
                self.set("evaluation_config", others)

    def _free(self, nodes: list[dict[str, float]]) -> dict[str, float]:
        total = {name: sum(n.get(name, 0) for n in nodes) for node in nodes for name in node}
        wanted = {k: min(v, total.get(k, 0)) for k, v in _demand(self.config).items()}
        deadline = time.monotonic() + _PATIENCE_S
        time.sleep(_LAG_S)
        while True:
            free = {k: min(v, total.get(k, 0)) for k, v in ray.available_resources().items()}
            if all(free.get(k, 0) >= v for k, v in wanted.items()) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
        if stack_for(self.config).HAS_LEARNERS and self.config.input_ != "sampler":
            free["CPU"] = max(free.get("CPU", 0) - self._fit_data_pipeline(free), 0)
        return free

    def _fit_data_pipeline(self, free: dict[str, float]) -> float:
        """Returns the CPUs to leave to Ray Data, which waits as well and needs one to read with."""
        limit = max(int(free.get("CPU", 0)) - 1, 1)
        mapping = dict(self.config.map_batches_kwargs)
        workers = mapping.get("concurrency", 1)
        workers = workers[0] if isinstance(workers, tuple | list) else workers
        cpus = workers * (mapping.get("num_cpus") or 1)
        if cpus > limit:
            mapping, cpus = mapping | {"concurrency": min(workers, limit), "num_cpus": 1}, limit
        if (mapping.get("num_gpus") or 0) * workers > free.get("GPU", 0):
            del mapping["num_gpus"]
        self.set("map_batches_kwargs", mapping)
        return cpus + 1

    def dependents(self) -> None:
        """Mends the settings that hold only for the number of actors that they were chosen for."""
        config = self.config
        if config.num_env_runners == 0:
            self.set("create_local_env_runner", True)
        if config.evaluation_num_env_runners == 0:
            self.set("evaluation_parallel_to_training", False)
            if config.evaluation_duration == "auto":
                self.set("evaluation_duration", 10)
        try:
            if hasattr(config, "clip_param") and not hasattr(config, "vtrace"):  # PPO
                config.validate_train_batch_size_vs_rollout_fragment_length()
        except ValueError:
            self.set("rollout_fragment_length", "auto")

    def total_batch(self) -> None:
        """Keeps the total batch: each Learner takes its own, so fewer of them need larger ones."""
        config = self.config
        then, now = (max(n, 1) for n in (self.before.get("num_learners", 0), config.num_learners))
        if then <= now or not stack_for(config).HAS_LEARNERS:
            return
        # Without it, the size is a share of `train_batch_size`. DreamerV3 divides its own.
        for key in ("_train_batch_size_per_learner", "minibatch_size"):
            if config[key]:
                self.set(key, round(config[key] * then / now))


def _shortfall(
    config: AlgorithmConfig, free: dict[str, float], nodes: list[dict[str, float]]
) -> str | None:
    for name, amount in _demand(config).items():
        if amount > free.get(name, 0) + 1e-9:
            return f"they need {amount:g} {name}, and {free.get(name, 0):g} is free"
    for count, number in _actors(config).items():
        needs = {name: amount for name, amount in _needs(config, count).items() if amount}
        room = [min((n.get(k, 0) // v for k, v in needs.items()), default=math.inf) for n in nodes]
        if number > sum(room):
            return f"the nodes have room for {count}={sum(room):g}"
    return None
