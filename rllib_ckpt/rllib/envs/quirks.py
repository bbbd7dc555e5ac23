"""The one table of what a simulator needs beyond a pickle or a replay."""

from collections.abc import Callable
from typing import NamedTuple

from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.rllib.origins import is_users_module, package_of


class Quirk(NamedTuple):
    # Its state lies in objects that do not pickle, whatever a subclass lists.
    needs_replay: bool = False
    # Attributes that are no state, and stay as the restoring process has them.
    staying: tuple[str, ...] = ()
    before_reset: Callable[[Env], None] | None = None
    after_restore: Callable[[Env], None] | None = None
    # The part of the state that outlasts a reset, through the simulator's own library.
    get_native: Callable[[Env], object] | None = None
    set_native: Callable[[Env, object], None] | None = None
    # Its observation, by a call that changes nothing.
    observe: Callable[[Env], object] | None = None


def _new_world(env: Env) -> None:
    """A Box2D world remembers its earlier bodies in the order in which it finds contacts."""
    env._destroy()
    env.world.contactListener = None
    env.world = type(env.world)(gravity=tuple(env.world.gravity))


def _point_renderer_at_data(env: Env) -> None:
    renderer = env.mujoco_renderer
    if renderer.data is not env.data:
        renderer.close()
        vars(renderer).update(model=env.model, data=env.data, viewer=None, _viewers={})


def _by_library(method: str, *arguments: str) -> Callable[[Env], object]:
    """The user's own version of the method may add noise, and so change the run."""

    def observe(env: Env) -> object:
        function = getattr(type(env), method)
        if is_users_module(function.__module__):
            return None
        return function(env, *(getattr(env, name) for name in arguments))

    return observe


# By the package and the name of a class. Subclasses inherit rows.
TABLE = {
    ("gymnasium", "MujocoEnv"): Quirk(
        staying=("mujoco_renderer",),
        after_restore=_point_renderer_at_data,
        observe=_by_library("_get_obs"),
    ),
    ("gymnasium", "LunarLander"): Quirk(needs_replay=True),
    ("gymnasium", "BipedalWalker"): Quirk(needs_replay=True, before_reset=_new_world),
    ("gymnasium", "CarRacing"): Quirk(needs_replay=True, before_reset=_new_world),
    # A copy of ALE's state lacks the action that may stick, so it serves only before a reset.
    ("ale_py", "AtariEnv"): Quirk(
        needs_replay=True,
        get_native=lambda env: env.ale.cloneState(include_rng=True),
        set_native=lambda env, state: env.ale.restoreState(state),
        observe=lambda env: env.ale.getRAM(),
    ),
    ("pettingzoo", "BaseWrapper"): Quirk(),
    ("pettingzoo", "AECEnv"): Quirk(observe=_by_library("observe", "agent_selection")),
    ("ray", "OpenSpielEnv"): Quirk(observe=lambda env: str(env.state)),
}

# These wrappers know only of the episode under way, so they have nothing to save without it.
EPISODIC_WRAPPERS = frozenset(
    """TimeLimit OrderEnforcing PassiveEnvChecker Autoreset DelayObservation StickyAction
    TimeAwareObservation FrameStackObservation MaxAndSkipObservation AtariPreprocessing
    RenderCollection RecordVideo HumanRendering""".split()  # noqa: SIM905
)


def of(env: Env) -> Quirk:
    keys = [(package_of(base), base.__name__) for base in type(env).__mro__]
    return next((TABLE[key] for key in keys if key in TABLE), Quirk())
