"""The old API stack's offline data, for a run that has moved to the new stack.

RLlib's own reader of it fails on the compressed columns that the old stack writes, takes each line
for one episode, and does not normalise the actions. Checkpoints refer to this class by name. An
export for stock RLlib carries it by value, so this module imports nothing of ours.
"""

import json
from typing import Any

import numpy as np
from ray.rllib.offline.json_reader import from_json_data
from ray.rllib.offline.offline_prelearner import OfflinePreLearner
from ray.rllib.policy.sample_batch import SampleBatch, convert_ma_batch_to_sample_batch
from ray.rllib.utils.compression import pack
from ray.rllib.utils.spaces.space_utils import clip_action, normalize_action

_COLUMNS = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")


class OldStackPreLearner(OfflinePreLearner):
    """Takes lines of JSON, as `read_text` gives them."""

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        episodes = [episode for line in batch["text"] for episode in self._episodes_in(line)]
        columns = {name: [episode[name] for episode in episodes] for name in _COLUMNS}
        columns["obs"] = [pack(obs) for obs in columns["obs"]]  # the one form that stays an array
        return super().__call__(columns)

    def _episodes_in(self, line: str) -> list[SampleBatch]:
        saved = convert_ma_batch_to_sample_batch(from_json_data(json.loads(line), worker=None))
        steps = {name: np.asarray(saved[name]) for name in (*_COLUMNS, "eps_id") if name in saved}
        steps.setdefault("new_obs", steps["obs"])
        for name in ("rewards", "terminateds", "truncateds"):
            steps.setdefault(name, np.zeros(len(steps["obs"]), bool))
        for name in ("obs", "new_obs", "rewards"):
            steps[name] = steps[name].astype(np.float32)
        config = self.config
        if config.clip_actions:
            steps["actions"] = clip_action(steps["actions"], config.action_space)
        if config.normalize_actions and not config.actions_in_input_normalized:
            steps["actions"] = normalize_action(steps["actions"], config.action_space)
        return SampleBatch(steps).split_by_episode()
