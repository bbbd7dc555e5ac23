"""For `exact_resume`: a fixed order wherever RLlib's depends on timing, hashes or DDP.

RLlib walks sets of agent and module ids, whose order is another in each process. That order
decides which agent gets which random numbers, and the rows of a train batch.
"""

import random
from collections.abc import Iterator, Set
from typing import Any

import torch
import torch.distributed as dist
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.actor_manager import FaultTolerantActorManager
from torch.nn.parallel import DistributedDataParallel

from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.rllib.ray_types import EnvRunner, Learner, RLlibCallback


class SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=str))

    def __sub__(self, other: Set[Any]) -> "SortedSet":
        return SortedSet(super().__sub__(other))

    def __or__(self, other: Set[Any]) -> "SortedSet":
        return SortedSet(super().__or__(other))

    def __and__(self, other: Set[Any]) -> "SortedSet":
        return SortedSet(super().__and__(other))

    def __repr__(self) -> str:
        return repr(set(self))


class EpisodeId(str):
    """An id whose hash is the same in every process. RLlib's leagues seat players by that hash."""

    __slots__ = ()

    def __hash__(self) -> int:
        return int(self[:15], 16)

    def __str__(self) -> str:
        return self  # a plain copy would not find this key in a dict

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if spec else self


def sorted_dict(by_id: dict[Any, Any]) -> dict[Any, Any]:
    return {key: by_id[key] for key in SortedSet(by_id)}


class OrderedMetrics(compat.Mixin):
    """A mixin for the Algorithm's logger, which adds keys in the order of a set.

    RLlib's league promotes its members in the order of a result's keys.
    """

    def compile(self) -> dict[str, Any]:
        return _sorted_inside(super().compile())


def _sorted_inside(node: Any) -> Any:
    if type(node) is not dict:
        return node
    return {key: _sorted_inside(value) for key, value in sorted_dict(node).items()}


class OrderedActorManager(FaultTolerantActorManager):
    """A manager that returns results by actor id, and waits for each state update.

    Stock returns results as they arrive, and drops a runner's state update when the one before is
    still under way.
    """

    def _fetch_result(self, **kwargs: Any) -> Any:
        ready, results = super()._fetch_result(**kwargs)
        pairs = sorted(zip(ready, results, strict=True), key=lambda pair: pair[1].actor_id)
        results.result_or_errors = [result for _, result in pairs]
        return [ref for ref, _ in pairs], results

    def foreach_actor_async_fetch_ready(
        self, func: Any, tag: str | None = None, **kwargs: Any
    ) -> Any:
        if tag == "set_state":
            kwargs["timeout_seconds"] = None
        return super().foreach_actor_async_fetch_ready(func, tag, **kwargs)


class OrderedEpisode(MultiAgentEpisode):
    """An episode whose agents are sorted. Replay buffers in checkpoints name this class."""

    __slots__ = ()

    @property
    def agent_ids(self) -> SortedSet:
        return SortedSet(self.agent_episodes)

    def get_agents_to_act(self) -> SortedSet:
        return SortedSet(super().get_agents_to_act())

    def get_agents_that_stepped(self) -> SortedSet:
        return SortedSet(super().get_agents_that_stepped())

    def add_env_step(self, observations: dict[Any, Any], *args: Any, **kwargs: Any) -> None:
        joining = SortedSet(observations.keys() - self.agent_episodes.keys())
        for agent_id in joining:
            self.module_for(agent_id)  # the mapping function may draw random numbers
        super().add_env_step(observations, *args, **kwargs)
        if joining:
            _ordered(self)

    def concat_episode(self, other: MultiAgentEpisode) -> None:
        super().concat_episode(other)
        _ordered(self)

    def cut(self, *args: Any, **kwargs: Any) -> Any:
        return _ordered(super().cut(*args, **kwargs))

    def slice(self, *args: Any, **kwargs: Any) -> Any:
        return _ordered(super().slice(*args, **kwargs))


class OrderedEpisodes(RLlibCallback):
    """A callback that orders each new episode, and draws its id from a generator that is saved."""

    def on_episode_created(self, *, episode: Any, env_runner: EnvRunner, **kwargs: Any) -> None:
        episode.id_ = f"{env_runner._ckpt_episode_ids.getrandbits(128):032x}"
        if type(episode) is MultiAgentEpisode:
            _ordered(episode).id_ = EpisodeId(episode.id_)


def start(runner: EnvRunner) -> None:
    """Makes a new-stack runner's episodes ordered, and their ids repeatable.

    The ids stay random if episodes are recorded, since two runs with one seed must not share them.
    """
    config = runner.config
    is_repeatable = config.seed is not None and not config.output
    seed = f"{config.seed} {config.in_evaluation} {runner.worker_index}" if is_repeatable else None
    runner._ckpt_episode_ids = random.Random(seed)
    runner._callbacks.insert(0, OrderedEpisodes())  # before any that reads the id


def set_episode_ids(runner: EnvRunner, generator: random.Random | None) -> None:
    """Sets the generator of the ids. With None, they are from now on such as no run has had."""
    if "_ckpt_episode_ids" in vars(runner):  # only a runner that `start` has seen draws them
        runner._ckpt_episode_ids = generator or random.Random()


class OrderedReplay(compat.Mixin):
    """A mixin for a multi-agent episode buffer, which then samples its modules in order."""

    def sample(self, *args: Any, modules_to_sample: Any = None, **kwargs: Any) -> Any:
        modules = modules_to_sample or sorted(self.get_module_ids())
        return super().sample(*args, modules_to_sample=modules, **kwargs)


def _ordered(episode: MultiAgentEpisode) -> MultiAgentEpisode:
    episode.__class__ = OrderedEpisode
    episode.agent_episodes = sorted_dict(episode.agent_episodes)
    return episode


def order_gradients(learner: Learner) -> str | None:
    """Makes several Learners add their gradients up in a fixed order. Returns why not, if not.

    DDP sums a bucket of gradients at once, in an order that depends on each number's place in it.
    It lays its buckets out anew after its first step, which a resumed run takes at another time.
    """
    limit = None
    for module in learner.module.values():
        if isinstance(module, DistributedDataParallel):
            hooks = [hook for hook, _ in module._comm_hooks]
            if not hooks:
                module.register_comm_hook(module.process_group, _average_each)
            elif hooks != [_average_each]:
                limit = "your DDP communication hook sums the gradients of three or more Learners"
    return limit


def _average_each(
    group: dist.ProcessGroup, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    whole = bucket.buffer().div_(group.size())
    sums = [dist.all_reduce(each, group=group, async_op=True) for each in bucket.gradients()]
    for each in sums:
        each.wait()
    # A future must know of a GPU, to make its reader wait for the stream.
    done = torch.futures.Future[torch.Tensor](devices=[whole.device] if whole.is_cuda else None)
    done.set_result(whole)
    return done
