"""A checkpoint's ConnectorV2 pipelines, rebuilt with their filters frozen, and for one agent.

The new stack keeps spaces and filters by agent, not by module, so a policy needs to know its agent.
And it is never given the other agents' data.
"""

import contextlib
import copy
import inspect
from collections.abc import Hashable
from typing import Any

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import (
    AgentToModuleMapping,
    EnvToModulePipeline,
    MeanStdFilter,
)
from ray.rllib.connectors.env_to_module.observation_preprocessor import (
    SingleAgentObservationPreprocessor,
)
from ray.rllib.connectors.module_to_env import ModuleToEnvPipeline
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils import force_list

from rllib_ckpt.errors import CheckpointError, UsageError
from rllib_ckpt.reading.files.records import Record, name_of, short_name
from rllib_ckpt.reading.releases.stacks.new_layouts import DEFAULT_CONNECTORS
from rllib_ckpt.reading.releases.view import Checkpoint, Connector, Filter, Pipeline
from rllib_ckpt.rllib.mapping import modules_playing
from rllib_ckpt.rllib.user_state import scopes
from rllib_ckpt.serving.saved_networks import assume_alone, frozen_filter, put_changes, runner_state
from rllib_ckpt.serving.stock_classes import builtin, is_rllibs, real
from rllib_ckpt.state import attributes
from rllib_ckpt.state.compare import compare
from rllib_ckpt.state.devices import Device
from rllib_ckpt.state.rng import rngs_preserved

_TO_MODULE, _TO_ENV = "env_to_module_connector", "module_to_env_connector"
_DEFAULTS = {
    _TO_MODULE: """AddObservationsFromEpisodesToBatch AddStatesFromEpisodesToBatch
        BatchIndividualItems NumpyToTensor""",
    _TO_ENV: """GetActions TensorToNumpy UnBatchToIndividualItems RemoveSingleTsTimeRankFromBatch
        NormalizeAndClipActions ListifyDataForVectorEnv""",
}
_SCALING = {"normalize_actions": True, "clip_actions": False}

_AGENT_STEPS, _LEAST_STEPS = 64, 4  # in one episode
_OWN_SEED, _OTHERS_SEEDS = 0, (1, 2)
# Shares of an array's largest value. Rounding depends on how many agents are in a batch.
_ROUNDING, _DRIFT = 1e-5, 0.2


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
                listed = list(map(builtin, _DEFAULTS[name].split()))
                at = 0 if name == _TO_MODULE else -2
                listed[at:at] = made_by_config(checkpoint, pipeline, "cpu")
                pipeline.connectors = [Connector(each, (), {}, {}) for each in listed]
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
    listed = _in_order(checkpoint, saved, device)
    classes = [c.cls if _is_made(c) else real(c.cls, "connector", checkpoint) for c in listed]
    from_config = []
    if not all(is_rllibs(cls) or not isinstance(cls, type) for cls in classes):
        # The arguments of the user's connectors are saved only if they reach RLlib's base.
        with contextlib.suppress(Exception):  # it needs the env, or is code of another Python
            from_config = [c for c in made_by_config(checkpoint, saved, device) if not is_rllibs(c)]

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
    """Returns the config's settings that the connector did not record, or the caller changed."""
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
    """Returns the connectors as today's RLlib would run them."""
    listed = list(pipeline.connectors)
    if not pipeline.is_ordered:  # then the config's function shows the order
        made = [short_name(each) for each in made_by_config(checkpoint, pipeline, device)]
        order = [*made, *DEFAULT_CONNECTORS]
        if others := [name for c in listed if (name := short_name(c.cls)) not in order]:
            checkpoint.assumed.append(f"{_name(pipeline)} (for the order of {', '.join(others)})")
        listed.sort(key=lambda c: [*others, *order].index(short_name(c.cls)))
    # Up to Ray 2.40, the connector that adds the states added the time axis too.
    names = [short_name(connector.cls) for connector in listed]
    if "AddStatesFromEpisodesToBatch" in names and "AddTimeDimToBatchAndZeroPad" not in names:
        added = Connector(builtin("AddTimeDimToBatchAndZeroPad"), (), {}, {})
        listed.insert(names.index("AddStatesFromEpisodesToBatch"), added)
    return listed


def made_by_config(checkpoint: Checkpoint, pipeline: Pipeline, device: Device) -> list[Any]:
    """Returns what the config's function for this pipeline makes when there is no env."""
    name = _name(pipeline)
    function = real(checkpoint.config.get(f"_{name}"), name, checkpoint)
    if function is None:
        return []
    both = pipeline.observation_space, pipeline.action_space
    args = None, {INPUT_ENV_SPACES: both, INPUT_ENV_SINGLE_SPACES: both}, device
    return force_list(function(*args[: len(inspect.signature(function).parameters)]))


# One agent out of several


def possible_agents(
    checkpoint: Checkpoint, policy_id: str, agent_id: Hashable, pipeline: EnvToModulePipeline
) -> list[Any]:
    """Returns the agents that the module may play, which RLlib's connectors treat alike.

    In a single-agent run that is `[None]`.
    """
    mappers = pipeline[AgentToModuleMapping]
    if not mappers:
        return [None]
    agents = list(pipeline.input_observation_space.spaces)
    if agent_id is not None:
        named = [agent for agent in agents if str(agent) == str(agent_id)]
        if not named:
            raise UsageError(f"There is no agent {agent_id!r}. The agents: {agents}.")
        return named[:1]

    module, seen = checkpoint.modules[policy_id], mappers[0]
    fitting = [
        agent
        for agent in agents
        if seen.input_observation_space[agent] == module.observation_space
        and seen.input_action_space[agent] == module.action_space
    ] or agents
    # The run's mapping function is callable only if it is trusted.
    seats, function = checkpoint.seats(), checkpoint.config.get("policy_mapping_fn")
    fitting = [
        agent
        for agent in fitting
        if policy_id in seats.get(str(agent), ()) or policy_id in modules_playing(function, agent)
    ] or fitting
    if not _treated_alike(fitting, pipeline):
        raise _which(fitting, policy_id, "each have their own filter or spaces")
    return fitting


def _which(agents: list[Any], policy_id: str, difference: str) -> UsageError:
    return UsageError(
        f"The agents {agents} {difference}, and any could be the one that {policy_id!r} is to "
        "play. Give agent_id (--agent on the command line)."
    )


def _treated_alike(agents: list[Any], pipeline: EnvToModulePipeline) -> bool:
    first = agents[0]
    for space in (pipeline.input_observation_space, pipeline.input_action_space):
        if any(space[agent] != space[first] for agent in agents):
            return False
    means = [
        [[stats.mean for stats in tree.flatten(c._filters[a].running_stats)] for a in agents]
        for c in pipeline[MeanStdFilter]
    ]
    return all(all(map(np.array_equal, each[0], other)) for each in means for other in each)


def refuse_readers(
    checkpoint: Checkpoint,
    network: MultiRLModule,
    policy_id: str,
    agents: list[Any],
    pipelines: tuple[ConnectorPipelineV2, ConnectorPipelineV2],
) -> None:
    """Raises if a connector of the user's needs other agents' data, or tells `agents` apart.

    `pipelines` are env-to-module and module-to-env. The first of `agents` is the one to play.
    """
    to_module, (agent_id, *others) = pipelines[0], agents
    if len(to_module.input_observation_space.spaces) < 2:
        return
    for pipeline in pipelines:
        is_to_module = isinstance(pipeline, EnvToModulePipeline)
        for at, connector in enumerate(pipeline.connectors):
            if is_rllibs(connector):
                continue
            # Those before it make its input. On the way to the env, the trial makes up actions.
            chain = pipeline.connectors[: at + 1] if is_to_module else [connector]
            trial = _Trial(chain, to_module, network, policy_id, agent_id, not is_to_module)
            is_per_agent = type(connector).__call__ is SingleAgentObservationPreprocessor.__call__
            reads = False if is_per_agent else trial.reads_others()
            if reads:
                raise CheckpointError(
                    f"The connector {short_name(connector)} of {checkpoint.folder} reads other "
                    f"agents' observations or actions for agent {agent_id!r}. A loaded policy is "
                    "given only its own agent's, so its actions would be wrong. `evaluate` plays "
                    "all agents together. To serve one, have the env put that data into each "
                    "agent's observation."
                )
            if reads is None:
                assume_alone(checkpoint, connector)
            if any(map(trial.tells_from, others)):
                raise _which(agents, policy_id, f"differ for {short_name(connector)}")


class _Trial:
    """Plays random episodes on copies of some connectors, in which only the other agents differ.

    Reading a connector's code cannot tell whether it needs them, as it may treat each on its own.
    """

    def __init__(
        self,
        connectors: list[ConnectorV2],
        to_module: ConnectorPipelineV2,
        network: MultiRLModule,
        policy_id: str,
        agent_id: Hashable,
        takes_actions: bool,
    ) -> None:
        self.connectors, self.network, self.takes_actions = connectors, network, takes_actions
        self.policy_id, self.agent_id = policy_id, agent_id
        self.others_module = "other_agents"
        self.observation_spaces = dict(to_module.input_observation_space.spaces)
        self.action_spaces = dict(to_module.input_action_space.spaces)
        self.steps = max(_LEAST_STEPS, _AGENT_STEPS // len(self.observation_spaces))

    def reads_others(self) -> bool | None:
        """Returns None if the trial cannot tell."""
        alone = self._results(others_seed=None, seeds=(0, 0, 1))
        first, second = (self._results(others_seed, seeds=(0,)) for others_seed in _OTHERS_SEEDS)
        if first is None or second is None:
            if self.others_module == self.policy_id:
                return None
            self.others_module = self.policy_id  # it may know only the run's own modules
            return self.reads_others()
        if alone is None:
            return True
        if _same(alone[0], first[0]) and _same(alone[0], second[0]):
            return False
        if not _same(alone[0], alone[1]):  # it learns as it goes
            if _same(first, second):
                return False
            # One such as a shared normaliser only drifts with the others.
            return None if _same(first, second, tolerance=_DRIFT) else True
        # The others' mere presence shifts the draws of one that adds noise.
        is_random = not _same(alone[0], alone[2])
        return not (is_random and _same(first, second))

    def tells_from(self, other: Hashable) -> bool:
        """Tells whether the same episode gives something else if that agent plays it."""
        swapped = copy.copy(self)
        swapped.agent_id = other
        return not _same(self._results(None, seeds=(0,)), swapped._results(None, seeds=(0,)))

    def _results(self, others_seed: int | None, seeds: tuple[int, ...]) -> list[Any] | None:
        """Plays the same episode on one copy, once per seed of the process's generators."""
        try:
            connectors, results = copy.deepcopy(self.connectors), []
            for seed in seeds:
                with rngs_preserved(seed):
                    results.append(self._play(connectors, others_seed))
        except Exception:  # it misses the others, or cannot do with random observations
            return None
        return results

    def _play(self, connectors: list[ConnectorV2], others_seed: int | None) -> list[Any]:
        """Returns what the connectors give our agent at each step. Without a seed it is alone."""
        agents = [self.agent_id] if others_seed is None else list(self.observation_spaces)
        draws = {agent: self._draws(agent, others_seed) for agent in agents}
        episode = MultiAgentEpisode(
            id_="trial",
            observation_space={agent: self.observation_spaces[agent] for agent in agents},
            action_space={agent: self.action_spaces[agent] for agent in agents},
            agent_to_module_mapping_fn=lambda agent, *_: (
                self.policy_id if agent == self.agent_id else self.others_module
            ),
        )
        shared: dict[str, Any] = {}
        context = {
            "rl_module": self.network,
            "explore": False,
            "shared_data": shared,
            "metrics": None,
        }
        results = []
        for t in range(self.steps):
            obs, actions, rewards = ({a: draws[a][t][i] for a in agents} for i in range(3))
            if t:
                episode.add_env_step(obs, actions, rewards)
            else:
                episode.add_env_reset(observations=obs)
            batch: dict[str, Any] = {}
            if self.takes_actions:
                for agent, own in episode.agent_episodes.items():
                    action = copy.deepcopy(draws[agent][t + 1][1])
                    ConnectorV2.add_batch_item(batch, Columns.ACTIONS, action, own)
            for connector in connectors:
                batch = connector(batch=batch, episodes=[episode], **context)
            observation = episode.agent_episodes[self.agent_id].get_observations(-1)
            results.append(copy.deepcopy((observation, self._own_part(batch))))
        return results

    def _draws(self, agent: Hashable, others_seed: int | None) -> list[tuple[Any, Any, float]]:
        """Draws each step's observation, and the action and the reward that led to it."""
        is_own = others_seed is None or agent == self.agent_id
        seed = [_OWN_SEED] if is_own else [others_seed, list(self.observation_spaces).index(agent)]
        rng = np.random.default_rng(np.array(seed))
        observations = copy.deepcopy(self.observation_spaces[agent])
        actions = copy.deepcopy(self.action_spaces[agent])
        for space in (observations, actions):
            space.seed(int(rng.integers(2**31)))
        steps = range(self.steps + 1)
        return [(observations.sample(), actions.sample(), float(rng.normal())) for _ in steps]

    def _own_part(self, batch: dict[str, Any]) -> Any:
        """Returns our agent's part of a batch, which is by column until it is by module."""
        if self.policy_id in batch:
            return batch[self.policy_id]
        key = "trial", self.agent_id, self.policy_id
        return {
            column: items.get(key) if isinstance(items, dict) else items
            for column, items in batch.items()
            if not isinstance(items, dict) or key in items
        }


def _same(first: Any, second: Any, tolerance: float = _ROUNDING) -> bool:
    return not compare(first, second, tolerance=tolerance)
