"""All that a new release of Ray may change: how releases differ, and the private names we use."""

import functools
import sys
from typing import Any, cast

import numpy as np
import ray
import tree
from ray.rllib.utils.metrics import metrics_logger

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib.ray_types import (
    AlgorithmConfig,
    EnvRunner,
    Learner,
    MultiAgentBatch,
    StateDict,
)
from rllib_ckpt.state import bytecode
from rllib_ckpt.state.origins import is_stock

RAY = tuple(map(int, ray.__version__.split(".")[:2]))
# Where a new-stack runner holds its episodes under way.
EPISODES = "_ongoing_episodes" if RAY >= (2, 54) else "_episodes"
# Runners, Learners and buffers hold their step counts as metrics, and not as attributes.
COUNTS_ARE_METRICS = RAY < (2, 53)
# Before that, an Algorithm adds what a total grew by since it last saw it, and does not save what
# it saw. Ray 2.49 keeps that with the sender of the total, and the later ones with the Algorithm.
SENDER_REMEMBERS = RAY < (2, 50)
METRIC_CLASSES = "stats_cls_lookup"  # a setting from Ray 2.53 on
_TARGET_UPDATE = "last_target_update_ts"
CRITIC_ADVICE = (
    "Ray 2.55 changed the critic for continuous actions. On a later Ray, "
    "`rllib_ckpt.load_algorithm` builds the earlier critic. An earlier Ray cannot build the later "
    "one, but `load_policy` and `warm_start` take the actor."
)


def vectorize_mode(mode: str) -> str:
    """Spells the mode for this Ray: earlier releases take only capitals, later ones lower case."""
    return mode.upper() if str(AlgorithmConfig().gym_env_vectorize_mode).isupper() else mode.lower()


def steps_sampled(runner: EnvRunner) -> int:
    name = "num_env_steps_sampled_lifetime"
    return runner.metrics.peek(name, default=0) if COUNTS_ARE_METRICS else getattr(runner, name, 0)


def target_updates(learner: Learner) -> dict[str, int]:
    """Returns the step of each module's last target update, where `COUNTS_ARE_METRICS`."""
    module_ids = learner.module.keys()
    return {each: learner.metrics.peek((each, _TARGET_UPDATE), default=0) for each in module_ids}


def set_target_updates(learner: Learner, steps: dict[str, int]) -> None:
    """Sets those steps, which the metrics that a later Ray saved do not bring back."""
    for module_id, now in target_updates(learner).items():
        if steps.get(module_id, now) != now:
            learner.metrics.log_value((module_id, _TARGET_UPDATE), steps[module_id], window=1)


def critics_differ(built: StateDict, saved: StateDict) -> bool:
    """Tells whether one set of weights is of SAC before Ray 2.55, and the other from then on."""
    joint, split = "qf_encoder.net.mlp.0.weight", "qf_encoder.fusion_layers.0.weight"
    return (joint in built and split in saved) or (split in built and joint in saved)


def is_later_class(module: str) -> bool:
    """Tells whether the module has classes that a config lists from Ray 2.53 on, and is missing."""
    return RAY < (2, 53) and module.startswith("ray.rllib.utils.metrics.stats.")


def without_metric_classes(config: StateDict) -> StateDict:
    """Returns a config's state that earlier releases can unpickle. Later ones have a default."""
    classes = config.get(METRIC_CLASSES)
    if classes is not None and classes != getattr(metrics_logger, "DEFAULT_STATS_CLS_LOOKUP", None):
        return config
    return {key: value for key, value in config.items() if key != METRIC_CLASSES}


def shut_down(learner: Learner) -> None:
    """Ends the learner thread. Before Ray 2.56 nothing else does, and it polls for ever."""
    thread = getattr(learner, "_learner_thread", None)
    if hasattr(learner, "shutdown"):
        learner.shutdown()
    elif thread and hasattr(thread, "request_stop"):
        thread.request_stop()
    elif thread:
        thread.stopped, queue = True, thread._in_queue
        wake = queue.add if hasattr(queue, "add") else queue.append
        wake(MultiAgentBatch({}, 0))


# Ray's private names. A Ray that lacks one gets a clear error. Each key is a class or function
# below `ray.`, and a name with brackets is a method.

_SINGLE_AGENT = "rllib.env.single_agent_env_runner.SingleAgentEnvRunner"
_RUNNER = f"""{EPISODES} _cached_to_module _callbacks _device _done_episodes_for_metrics
    _env_to_module _module_to_env _needs_initial_reset _ongoing_episodes_for_metrics _shared_data
    _weights_seq_no"""
_POLICY = "_loaded_batches _lock _optimizers"

FOR_TRAINING = {
    "rllib.algorithms.algorithm.Algorithm": """_counters _episodes_total _iteration _storage
        _episode_history _iterations_since_restore _stderr_file _stdout_file _time_since_restore
        _time_total _timesteps_since_restore _timesteps_total _trial_info restore_env_runners()
        _aggregator_actor_manager _create_local_replay_buffer_if_necessary()
        _report_class_trainable_checkpoint()""",
    "rllib.algorithms.algorithm_config.AlgorithmConfig": """_is_atari _is_frozen _learner_class
        _per_module_overrides _rl_module_spec _torch_grad_scaler_class _torch_lr_scheduler_classes
        _use_msgpack_checkpoints""",
    "train._internal.storage.StorageContext": "current_checkpoint_index",
    "rllib.utils.actor_manager.FaultTolerantActorManager": "_fetch_result()",
    "rllib.utils.replay_buffers.replay_buffer.ReplayBuffer": """_next_idx _storage
        _add_single_batch()""",
    "rllib.utils.replay_buffers.multi_agent_replay_buffer.MultiAgentReplayBuffer": "_num_added",
    "rllib.utils.replay_buffers.episode_replay_buffer.EpisodeReplayBuffer": "_num_episodes_evicted",
    "rllib.env.env_runner_group.EnvRunnerGroup": "_remote_config _worker_manager",
    # The new stack
    _SINGLE_AGENT: _RUNNER,
    "rllib.env.multi_agent_env_runner.MultiAgentEnvRunner": _RUNNER,
    "rllib.env.multi_agent_episode.MultiAgentEpisode": "_agent_to_module_mapping",
    "rllib.core.rl_module.multi_rl_module.MultiRLModule": "_rl_modules _check_component()",
    "rllib.core.learner.learner_group.LearnerGroup": "_learner _worker_manager",
    "rllib.core.learner.torch.torch_learner.TorchLearner": """_device _grad_scalers _is_built
        _learner_connector _lr_scheduler_classes _lr_schedulers _module_optimizers _named_optimizers
        _optimizer_lr_schedules _optimizer_name_to_module _optimizer_parameters _weights_seq_no
        _check_component() _get_optimizer_state() _get_subcomponents() _update()""",
    "rllib.algorithms.impala.impala_learner.IMPALALearner": """_gpu_loader_in_queue _learner_thread
        _gpu_loader_threads _learner_thread_in_queue""",
    "rllib.algorithms.impala.impala_learner._LearnerThread": "_in_queue _update_method",
    # The old stack
    "rllib.algorithms.callbacks.make_multi_callbacks": "_callback_list",
    "rllib.evaluation.rollout_worker.RolloutWorker": "_build_policy_map()",
    "rllib.env.vector_env.VectorEnvWrapper": "_init_env_state()",
    "rllib.env.multi_agent_env.MultiAgentEnvWrapper": "_init_env_state()",
    "rllib.evaluation.sampler.SyncSampler": "_env_runner _env_runner_obj",
    "rllib.evaluation.env_runner_v2.EnvRunnerV2": """_active_episodes _batch_builders _worker
        _process_observations()""",
    "rllib.evaluation.collectors.agent_collector.AgentCollector": "_next_unroll_id",
    "rllib.connectors.agent.state_buffer.StateBufferConnector": "_states",
    "rllib.policy.policy_map.PolicyMap": "_deque _valid_keys _stash_least_used_policy()",
    "rllib.policy.torch_policy.TorchPolicy": _POLICY,
    "rllib.policy.torch_policy_v2.TorchPolicyV2": _POLICY,
    "rllib.algorithms.impala.impala.IMPALA": "_learner_thread",
}

# Without one of these, a run goes on and is not checked.
FOR_CHECKS = {
    "rllib.env.env_runner_group.EnvRunnerGroup": "_local_env_runner",
    "rllib.core.learner.learner_group.LearnerGroup": "_is_shut_down _workers",
    "rllib.core.learner.learner.Learner": "_module_spec _params",
    "rllib.connectors.env_to_module.mean_std_filter.MeanStdFilter": "_filters _init_new_filters()",
    "rllib.env.multi_agent_env.MultiAgentEnv": "_agent_ids",
    "rllib.env.vector.sync_vector_multi_agent_env.SyncVectorMultiAgentEnv": "_infos _observations",
    "tune.trainable.trainable.Trainable": "_start_time",
    "tune.registry._Registry": "_to_flush",
    "rllib.policy.policy_map.PolicyMap": "_policy_state_refs",
    "rllib.policy.torch_policy_v2.TorchPolicyV2": "_init_model_and_dist_class()",
    "rllib.utils.schedules.scheduler.Scheduler": "_curr_value",
}

# For `load_policy`, `load_algorithm`, export and the command line.
FOR_TOOLS = {
    "rllib.algorithms.algorithm.Algorithm": "_logdir",
    "rllib.algorithms.algorithm_config.AlgorithmConfig": "_fake_gpus _train_batch_size_per_learner",
    "rllib.algorithms.sac.sac_catalog.SACCatalog": "_model_config_dict",
    "rllib.core.rl_module.rl_module.RLModule": "_forward_inference()",
    "rllib.connectors.env_to_module.mean_std_filter.MeanStdFilter": "_filters _update_stats",
    "rllib.connectors.module_to_env.NormalizeAndClipActions": "_action_space_struct",
    "rllib.connectors.agent.obs_preproc.ObsPreprocessorConnector": "_preprocessor",
    "rllib.models.preprocessors.Preprocessor": "_obs_space",
    "tune.schedulers.pbt.PopulationBasedTraining": "_exploit()",
    "tune.schedulers.async_hyperband.AsyncHyperBandScheduler": "_time_attr",
    "tune.schedulers.median_stopping_rule.MedianStoppingRule": "_time_attr",
    "tune.tuner.Tuner": "_local_tuner",
}

# Those that only some releases have.
if COUNTS_ARE_METRICS:
    _SEEN = "_reduce_history" if SENDER_REMEMBERS else "_prev_merge_values"
    FOR_TRAINING["rllib.utils.metrics.stats.Stats"] = f"_clear_on_reduce _reduce_method {_SEEN}"
if RAY >= (2, 52):
    FOR_TOOLS["rllib.connectors.common.flatten_observations.FlattenObservations"] = (
        "_keys_to_remove"
    )
if RAY >= (2, 54):
    FOR_TRAINING["rllib.algorithms.impala.impala_learner.IMPALALearner"] += " _model_io_lock"
if RAY >= (2, 55):
    FOR_TOOLS["rllib.algorithms.sac.sac_catalog.SACCatalog"] += " _build_qf_encoder_continuous()"
if RAY >= (2, 57):
    FOR_CHECKS[_SINGLE_AGENT] = "_env_runner_state_server"


def require(table: dict[str, str] = FOR_TRAINING) -> None:
    """Raises if a name is missing. It skips a class that is not imported, and so not in use."""
    for path, names in table.items():
        home, _, title = path.rpartition(".")
        if (module := sys.modules.get(f"ray.{home}")) is None:
            continue
        require_attribute(module, title)
        owner = getattr(module, title)
        bases = filter(is_stock, getattr(owner, "__mro__", [owner]))
        sources = [_names_in(base.__module__) for base in bases]
        for name in names.split():
            if not any(name in each for each in sources):
                require_attribute(owner, name.removesuffix("()"))


def require_attribute(obj: object, name: str) -> None:
    if not hasattr(obj, name):
        owner = getattr(obj, "__name__", type(obj).__name__)
        raise Unavailable(
            f"rllib_ckpt needs `{owner}.{name}`, which it does not find in Ray {ray.__version__}. "
            "Install a Ray release that this rllib_ckpt declares."
        )


@functools.cache
def _names_in(module: str) -> set[str]:
    """Returns the names in the module as Ray wrote it, whatever was patched since.

    No class tells the attributes of its instances.
    """
    return bytecode.names_in(cast(Any, sys.modules[module].__loader__).get_code(module))


# The new stack's metrics, which hold its counters, and which Ray 2.53 stores in another form

_METRIC_KIND = "stats_cls_identifier"  # which only the later form has


def readable_metrics(state: StateDict) -> StateDict:
    """Returns a state of metrics in this Ray's form. Of the other form, only the counters stay.

    RLlib's own conversion to the later form fails on some, such as DQN's, and it has none back.
    """
    stats, is_later = state["stats"], RAY >= (2, 53)
    if all((_METRIC_KIND in each) == is_later for each in stats.values()):
        return state
    if not is_later:
        totals = {key: each for key, each in stats.items() if each[_METRIC_KIND] == "lifetime_sum"}
        return {"stats": {key: counter_state(each["lifetime_sum"]) for key, each in totals.items()}}
    sums = {key: each for key, each in stats.items() if each["reduce"] == "sum"}
    lifetime = {key: each for key, each in sums.items() if "_lifetime" in key}
    return {"stats": {key: {**each, "clear_on_reduce": False} for key, each in lifetime.items()}}


def counter_state(total: float) -> StateDict:
    """Returns the state of a counter in the earlier form, which every release reads."""
    # Ray 2.49 also requires `window`, `ema_coeff` and `_hist`, the last three reduced values.
    form = {"reduce": "sum", "clear_on_reduce": False, "window": None, "ema_coeff": None}
    return {**form, "values": [total], "_hist": [[total]] * 3}


def report_totals(sender: object) -> dict[str, float]:
    """Makes a sender count its totals as reported, or returns them for `take_totals`."""
    if not SENDER_REMEMBERS:
        return {total.id_: total.peek() for total in _totals(sender)}
    for total in _totals(sender):
        total._reduce_history.append([np.nansum(total.values)])
    return {}


def take_totals(algorithm: object, reports: list[dict[str, float]]) -> None:
    """Makes a restored Algorithm take the present totals for those that it saw last."""
    for total in _totals(algorithm):
        if SENDER_REMEMBERS:
            total.values.append(0)  # a sender's first report turns the last value into NaN
        else:
            total._prev_merge_values.update(item for each in reports for item in each.items())


def _totals(owner: object) -> list[Any]:
    found = tree.flatten(owner.metrics.stats) if hasattr(owner, "metrics") else []
    return [each for each in found if each._reduce_method == "sum" and not each._clear_on_reduce]
