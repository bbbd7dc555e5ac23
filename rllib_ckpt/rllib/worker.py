"""The old stack's RolloutWorker, through which every Policy comes to be."""

from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from ray.rllib.env.env_context import EnvContext
from ray.rllib.evaluation.env_runner_v2 import EnvRunnerV2

from rllib_ckpt.rllib import mapping, policy
from rllib_ckpt.rllib.classes import fitted
from rllib_ckpt.rllib.envs import nesting, snapshot, wrappers
from rllib_ckpt.rllib.options import options_of, require_callback
from rllib_ckpt.rllib.ordering import SortedSet
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import PolicySpec, SampleBatch
from rllib_ckpt.rllib.user_state import baseline, scopes

_is_saving = ContextVar("is_saving", default=False)


class SamplerOutputs:
    """The sampling loop, with its undelivered outputs where they can be saved.

    Stock's is a generator, which hides them.
    """

    def __init__(self, loop: EnvRunnerV2) -> None:
        self.loop, self.waiting = loop, deque[object]()

    def __next__(self) -> object:
        while not self.waiting:
            self.waiting.extend(self.loop.step())
        return self.waiting.popleft()


class WorkerMixin(compat.Mixin):
    def __init__(self, **kwargs: Any) -> None:
        config: Any = kwargs.get("config")
        creator = kwargs["env_creator"]
        if config is not None:
            require_callback(config)
        is_exact = config is not None and options_of(config).exact_resume
        if creator and config is not None and not config["remote_worker_envs"]:
            kwargs["env_creator"] = partial(_watched_env, creator, is_exact)
        super().__init__(**kwargs)
        self.env_creator = creator
        mapping.watch_loop(self)
        if not is_exact:
            return
        self.policy_map._valid_keys = SortedSet(self.policy_map._valid_keys)
        if self.sampler is not None:
            self.sampler._env_runner = SamplerOutputs(self.sampler._env_runner_obj)

    def _build_policy_map(self, *, policy_dict: dict[str, PolicySpec], **kwargs: Any) -> None:
        """Adds the mixin to each policy: the default class, a spec's own, and `add_policy`'s."""
        for spec in policy_dict.values():
            spec.policy_class = fitted(spec.policy_class)
        built = kwargs.get("policy")
        if built is not None and fitted(type(built)) is not type(built):
            built.__class__ = fitted(type(built))
            policy.start(built)
            baseline.of(built).starts.clear()  # it may have trained
        super()._build_policy_map(policy_dict=policy_dict, **kwargs)
        for policy_id in policy_dict.keys() & self.policy_map.cache.keys():
            each = self.policy_map.cache[policy_id]
            if each is not built and isinstance(each, policy.PolicyMixin):
                baseline.record(scopes.of_policy(each))  # its own `__init__` has ended only now

    def get_policies_to_train(self, batch: SampleBatch | None = None) -> set[str]:
        return SortedSet(super().get_policies_to_train(batch))

    def get_state(self) -> dict[str, Any]:
        token = _is_saving.set(True)
        try:
            with compat.hidden_from_overrides(self, "get_state"):
                return super().get_state()
        finally:
            _is_saving.reset(token)

    def get_filters(self, flush_after: bool = False) -> dict[str, Any]:
        """Flushes none in `get_state`. Stock does, so that its saves change the run."""
        return super().get_filters(flush_after and not _is_saving.get())


def _watched_env(
    creator: Callable[[EnvContext], object], is_exact: bool, context: EnvContext
) -> object:
    """Makes an env, and watches it before the worker seeds it.

    The worker does that by a reset, which in an Atari game starts the first episode.
    """
    env = creator(context)
    if nesting.is_env(env):
        if not context.vector_index:
            wrappers.note_made(env)
        if is_exact:
            snapshot.watch(env)
    return env
