"""Giving an env's wrappers what they had learned, for as long as it is played in."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from rllib_ckpt import schema
from rllib_ckpt.api.text import warn
from rllib_ckpt.reading.view import Checkpoint
from rllib_ckpt.rllib.parts import changes
from rllib_ckpt.rllib.simulators import nesting, wrappers
from rllib_ckpt.rllib.simulators.nesting import Env
from rllib_ckpt.serving.normalizing import pooled_normalizers, sampling_runners

_NORMALIZERS = {
    "observation": (gym.wrappers.NormalizeObservation, "obs_rms"),
    "reward": (gym.wrappers.NormalizeReward, "return_rms"),
}


class RewardTap(gym.Wrapper):
    """Below `NormalizeReward`, where a reward means the same for every checkpoint."""

    reward = 0.0

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.reward = float(outcome[1])
        return outcome


class Wrapping:
    """The saved state of wrappers, matched with those of `env`.

    Attributes:
        missing: The saved normalisers that the env lacks, which the policy has to apply itself.
        tap: Where to read the reward, if the env's own is normalised.
    """

    def __init__(self, checkpoint: Checkpoint, env: Env) -> None:
        self.env, saved = env, pooled_normalizers(checkpoint)
        inside_out = list(reversed(nesting.nested(env).values()))
        self._pairs: list[tuple[Env, schema.Normalizer]] = []
        self.missing: list[schema.Normalizer] = []
        for of, (kind, _) in _NORMALIZERS.items():
            present = [each for each in inside_out if isinstance(each, kind)]
            stated = [each for each in saved if each["of"] == of]
            self._pairs += zip(present, stated, strict=False)
            self.missing += stated[len(present) :]
            if of == "observation" and len(present) > len(stated):
                warn(f"{checkpoint.folder} holds no statistics for the env's {kind.__name__}.")
        scaling = [e for e in nesting.layers(env) if isinstance(e, gym.wrappers.NormalizeReward)]
        self._scaling = scaling[-1] if scaling else None
        self.tap = RewardTap(scaling[-1].env) if scaling else None
        self._own = _state_of_own_wrappers(checkpoint, inside_out, saved)
        if self._own:
            wrappers.record(env, wrappers.Setup(saves_unlisted=True, settings={}))
            wrappers.try_out(env, self._own, saves_unlisted=True)

    @contextlib.contextmanager
    def episode(self) -> Iterator[None]:
        """Each starts from the saved state, so that none depends on those before it."""
        if self._own:
            wrappers.put(self.env, self._own, saves_unlisted=True)
        with contextlib.ExitStack() as stack:
            for wrapper, saved in self._pairs:
                running = RunningMeanStd(shape=np.shape(saved["mean"]))
                running.mean, running.var = saved["mean"], saved["variance"]
                stack.enter_context(_replaced(wrapper, _NORMALIZERS[saved["of"]][1], running))
                stack.enter_context(_replaced(wrapper, "update_running_mean", False))
            if self._scaling:
                stack.enter_context(_replaced(self._scaling, "env", self.tap))
            yield


def _state_of_own_wrappers(
    checkpoint: Checkpoint, envs: list[Env], normalizers: list[schema.Normalizer]
) -> schema.Packed | None:
    saved = next((r["wrappers"][0] for r in sampling_runners(checkpoint) if "wrappers" in r), None)
    if saved is None:
        return None
    objects = {k: v for k, v in saved[0]["objects"].items() if k.startswith("wrappers/")}
    saved = {**saved[0], "objects": objects}, saved[1]
    entries = changes.parsed(saved[0])["objects"].values()
    changed = {entry["kind"] for entry in entries if schema.names_in(entry)}
    changed -= {each["wrapper"] for each in normalizers}
    changed = {kind for kind in changed if not hasattr(gym.wrappers, kind)}
    own = {type(each).__name__ for each in envs}
    if lacking := sorted(changed - own):
        warn(f"The policy was trained with {', '.join(lacking)}, which this env lacks.")
    if not changed & own:
        return None
    if not checkpoint.folder.trusted:
        warn(
            f"The saved state of {', '.join(sorted(changed & own))} is not applied, as loading it "
            "may run the checkpoint's code. If it bears on actions, pass trusted=True (--trusted)."
        )
        return None
    return saved


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
