"""The table of simulators: what each needs beyond a pickle or a replay.

A new simulator is a row in `TABLE`, and one in `tests/simulators/envs.py`. None is imported.
"""

from collections.abc import Callable
from typing import NamedTuple

from rllib_ckpt.rllib.envs.nesting import Env
from rllib_ckpt.state.origins import is_users_code, package_of


class Simulator(NamedTuple):
    # Its state lies in objects that do not pickle, whatever a subclass lists.
    needs_replay: bool = False
    # Attributes that are no state, and stay as the restoring process has them.
    staying: tuple[str, ...] = ()
    # It hands out arrays over its own memory, of which a pickle would be a dead copy.
    has_views: bool = False
    before_reset: Callable[[Env], None] | None = None
    after_restore: Callable[[Env], None] | None = None
    # The part of the state that outlasts a reset, through the simulator's own library.
    get_native: Callable[[Env], object] | None = None
    set_native: Callable[[Env, object], None] | None = None
    # Its observation, by a call that changes nothing.
    observe: Callable[[Env], object] | None = None


def _new_world(env: Env) -> None:
    """Replaces a Box2D world, whose earlier bodies bear on the order in which it finds contacts."""
    env._destroy()
    env.world.contactListener = None
    env.world = type(env.world)(gravity=tuple(env.world.gravity))


def _point_renderer_at_data(env: Env) -> None:
    renderer = env.mujoco_renderer
    if renderer.data is not env.data:
        renderer.close()
        vars(renderer).update(model=env.model, data=env.data, viewer=None, _viewers={})


def _by_library(method: str, *arguments: str) -> Callable[[Env], object]:
    """Observes only by the library's method. The user's own may add noise, and change the run."""

    def observe(env: Env) -> object:
        function = getattr(type(env), method)
        if is_users_code(function):
            return None
        return function(env, *(getattr(env, name) for name in arguments))

    return observe


# By the package and the name of a class. Subclasses inherit rows.
TABLE = {
    ("gymnasium", "MujocoEnv"): Simulator(
        staying=("mujoco_renderer",),
        has_views=True,
        after_restore=_point_renderer_at_data,
        observe=_by_library("_get_obs"),
    ),
    ("gymnasium", "LunarLander"): Simulator(needs_replay=True),
    ("gymnasium", "BipedalWalker"): Simulator(needs_replay=True, before_reset=_new_world),
    ("gymnasium", "CarRacing"): Simulator(needs_replay=True, before_reset=_new_world),
    # A copy of ALE's state lacks the action that may stick, so it serves only before a reset.
    ("ale_py", "AtariEnv"): Simulator(
        needs_replay=True,
        get_native=lambda env: env.ale.cloneState(include_rng=True),
        set_native=lambda env, state: env.ale.restoreState(state),
        observe=lambda env: env.ale.getRAM(),
    ),
    ("pettingzoo", "BaseWrapper"): Simulator(),
    ("pettingzoo", "AECEnv"): Simulator(observe=_by_library("observe", "agent_selection")),
    ("ray", "OpenSpielEnv"): Simulator(observe=lambda env: str(env.state)),
}

# A replay makes the objects of these packages again, so no saved copy takes their place.
NATIVE_PACKAGES = ("Box2D", "mujoco")

# These wrappers of Gymnasium know only of the episode under way, so they have nothing to save.
_EPISODIC_WRAPPERS = frozenset(
    """TimeLimit OrderEnforcing PassiveEnvChecker Autoreset DelayObservation StickyAction
    TimeAwareObservation FrameStackObservation MaxAndSkipObservation AtariPreprocessing
    RenderCollection RecordVideo HumanRendering""".split()  # noqa: SIM905
)


def of(env: Env) -> Simulator:
    """Returns the row of the env's nearest class, or one that needs nothing."""
    keys = [(package_of(base), base.__name__) for base in type(env).__mro__]
    return next((TABLE[key] for key in keys if key in TABLE), Simulator())


def is_episodic(wrapper: Env) -> bool:
    """Tells whether it is a library's wrapper that knows only of the episode under way."""
    package = package_of(type(wrapper))
    is_known = package == "gymnasium" and type(wrapper).__name__ in _EPISODIC_WRAPPERS
    return is_known or package == "pettingzoo"
