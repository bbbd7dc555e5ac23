"""Making ready to play a checkpoint: its task, its env's state, and which policy plays whom.

The agents of a new-stack run act together, through a `JointActor`.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm

from rllib_ckpt.errors import explained
from rllib_ckpt.evaluation import atari, envs, opponents
from rllib_ckpt.evaluation.env_state import EnvState
from rllib_ckpt.evaluation.envs import check_actions, multi_agent_layer
from rllib_ckpt.evaluation.episodes import Request, Stage, play, rewards_of
from rllib_ckpt.evaluation.opponents import Saved
from rllib_ckpt.evaluation.players import Opponent, Player, Players
from rllib_ckpt.evaluation.task import Evaluated, Task, atari_wrapping, evaluated, task_of
from rllib_ckpt.evaluation.wrapping import Wrapping
from rllib_ckpt.reading.releases.view import Checkpoint
from rllib_ckpt.rllib.envs.nesting import agents_of
from rllib_ckpt.rllib.mapping import episode_id
from rllib_ckpt.rllib.ray_internals import versions
from rllib_ckpt.serving.building import build_actor, normalized, source_of
from rllib_ckpt.serving.observations import ByAgent, Step
from rllib_ckpt.serving.opening import Seating, choose, function_of, opened, trained_ids
from rllib_ckpt.serving.policy import Policy
from rllib_ckpt.serving.spares import made_once
from rllib_ckpt.serving.stacks import latents
from rllib_ckpt.serving.stacks.new_joint import JointActor, agents_known_to, has_users_connectors
from rllib_ckpt.state.devices import Device, check_device

_TRIAL_STEPS = 1000


@contextlib.contextmanager
def staged(path: Any, asked: Request) -> Iterator[Stage]:
    versions.require(versions.FOR_TOOLS)
    device, env, config = check_device(asked.device), asked.env, asked.config
    with contextlib.ExitStack() as stack:
        # A save to this checkpoint waits for the end of this block, and so not for the episodes.
        with opened(path, asked.trusted, config) as saved:
            run = evaluated(saved, config, path if isinstance(path, Algorithm) else None)
            checkpoint, policy_id = run.checkpoint, asked.policy_id or saved.named
            changes = asked.env_config, asked.fresh_env
            task = env if isinstance(env, Task) else task_of(run, env, *changes)
            recipe, opening = task.recipe, envs.opened(task.recipe, task.env, asked.renders)
            made = made_once(id(recipe), lambda closing: closing.enter_context(opening), stack)
            recipe.require_used(task.changes, task.env)
            wrapped = atari.with_atari_wrappers(made, atari_wrapping(checkpoint), task.env_config)
            wrapping = Wrapping(checkpoint.normalizers(), wrapped)
            wrapping.require_statistics(checkpoint.folder, task.is_fresh)
            wrapping.keep_statistics(stack)
            rival = (
                None if asked.opponent is None else opponents.find(asked.opponent, run, policy_id)
            )
            players = SavedPlayers(run, wrapping, policy_id, device, rival, asked.side)
            if envs.multi_agent_layer(made) is not None:
                opponents.read_ahead(checkpoint)
            elif isinstance(alone := players.of(None), Policy):  # to draw what its export does
                stack.enter_context(latents.drawn_from(alone._actor.acting))  # type: ignore[attr-defined]
        state = EnvState(made, task, run)
        stack.enter_context(state.applied(functools.partial(_trial, wrapping, players)))
        shown = recipe.task(task.env, state.shown)
        yield Stage(made, players, state.begin_episode, source_of(checkpoint), shown)


def _trial(wrapping: Wrapping, players: Players) -> Callable[[], object]:
    """Plays an episode, and returns what gives the rewards of the same actions again."""
    episode = play(wrapping, players, 0, False, _TRIAL_STEPS, lambda: None, keeps_actions=True)
    return functools.partial(rewards_of, wrapping, 0, episode.actions)


class SavedPlayers(Players):
    """Decides which of a checkpoint's policies plays which agent."""

    def __init__(
        self,
        run: Evaluated | Checkpoint,
        wrapping: Wrapping,
        policy_id: str | None,
        device: Device,
        opponent: Opponent | None = None,
        side: Iterable[Hashable] | None = None,
    ) -> None:
        """Lets a bare checkpoint play as in training, each agent with a `Policy` of its own."""
        is_bare = not isinstance(run, Evaluated)
        if not isinstance(run, Evaluated):
            run = Evaluated(run, Seating(run, function_of(run)))
        self._run, self.checkpoint = run, run.checkpoint
        self.device, sides = device, []
        only = opponents.only_policy(self.checkpoint) if policy_id is None else policy_id
        self._only = None if only is None else choose(self.checkpoint, only)
        if opponent:
            if policy_id is None and len(trained := trained_ids(self.checkpoint)) == 1:
                policy_id = trained[0]  # in self-play, that is the one to measure
            self._only = choose(self.checkpoint, policy_id)
            sides = opponents.sides_of(run, self._only, wrapping.env, side)
        super().__init__(wrapping, self.checkpoint.modules.get(self._only or ""), opponent, sides)
        # By whether it plays for the opponent.
        self._joint: dict[bool, tuple[Evaluated, JointActor]] = {}
        rival = opponent.player if opponent else None
        runs = {False: run, True: rival.run if isinstance(rival, Saved) else None}
        for is_rival, each in runs.items():
            if each and not is_bare and self._acts_jointly(each):
                self._joint[is_rival] = each, JointActor(each.checkpoint, device)

    def act_all(self, step: Step, explore: bool) -> ByAgent:
        for is_rival, (run, actor) in self._joint.items():
            with explained(f"The policies of {run.checkpoint.folder} cannot play this env"):
                if not self._has_begun:
                    seat = functools.partial(self._seat_jointly, is_rival)
                    actor.begin(episode_id(self._seed), step, seat)
                self._proposed[is_rival] = actor.act(explore)
        return super().act_all(step, explore)

    def observe(self, actions: ByAgent, step: Step, explore: bool) -> None:
        for is_rival, (run, actor) in self._joint.items():
            others = {a: each for a, each in actions.items() if self._is_rival(a) != is_rival}
            with explained(f"The policies of {run.checkpoint.folder} cannot play this env"):
                actor.observe(step, others, explore)
        super().observe(actions, step, explore)

    def _policy_of(self, agent: Hashable) -> str:
        if self._only or agent is None:
            return choose(self.checkpoint, self._only)
        return choose(self.checkpoint, self._run.seating.policy_of(agent, self._seed))

    def _acts_jointly(self, run: Evaluated) -> bool:
        """Tells whether the run's agents act together.

        Against an opponent they do so only for the user's connectors, as it needs stand-ins.
        """
        layer, known = multi_agent_layer(self.wrapping.env), agents_known_to(run.checkpoint)
        knows_all = layer is not None and known and known >= set(agents_of(layer))
        if not knows_all or self.wrapping.missing:
            return False
        return self.opponent is None or has_users_connectors(run.checkpoint)

    def _seat_jointly(self, is_rival: bool, agent: Hashable, episode: object) -> str:
        """Chooses an agent's module. One of the other side gets its usual one, and is overruled."""
        run, actor = self._joint[is_rival]
        is_own = self._is_rival(agent) == is_rival
        player = self.opponent.player if self.opponent else None
        policy_id = player.policy_id if is_rival and isinstance(player, Saved) else self._only
        if not is_own and isinstance(player, Saved) and player.run is self._run:
            policy_id = self._only if is_rival else player.policy_id
        elif policy_id is None or (not is_own and len(run.checkpoint.modules) > 1):
            policy_id = run.seating.policy_of(agent, self._seed, episode)
        policy_id = choose(run.checkpoint, policy_id)
        if is_own:
            check_actions(self.wrapping.env, agent, actor.action_spaces[agent])
            check_actions(self.wrapping.env, agent, run.checkpoint.modules[policy_id].action_space)
            self.lineup[agent] = None if is_rival else policy_id
        self._seed_spaces(actor.module(policy_id))
        return policy_id

    def _load(self, policy_id: str | None, agent: Hashable) -> Player:
        saved = Saved(self._run, policy_id) if policy_id else self.opponent and self.opponent.player
        if not isinstance(saved, Saved):
            return super()._load(policy_id, agent)
        checkpoint, missing = saved.run.checkpoint, self.wrapping.missing
        is_known = agent in agents_known_to(checkpoint)
        actor = build_actor(checkpoint, saved.policy_id, agent if is_known else None, self.device)
        check_actions(self.wrapping.env, agent, actor.action_space)
        if missing and saved.run is not self._run:
            missing = checkpoint.normalizers()
        return Policy(normalized(checkpoint, actor, missing))
