"""The iteration, steps and return of a checkpoint whose manifest, if it has one, lacks them."""

import contextlib
import json
import re

from rllib_ckpt.errors import CheckpointError
from rllib_ckpt.reading import new_stack, results
from rllib_ckpt.reading.folders import Folder
from rllib_ckpt.reading.records import fields_of
from rllib_ckpt.schema import Facts
from rllib_ckpt.storage import finding
from rllib_ckpt.storage.location import Location

SMALL = 1 << 22  # bytes of a state that holds only a config, counters and metrics


def from_state(folder: Folder) -> Facts:
    """From the files that hold no weights."""
    folder.nested = False
    state = fields_of(folder.get(r"algorithm_state\.\w+"))
    tunes = fields_of(folder.get(r".*\.tune_metadata"))  # before Ray 2.7
    counters = fields_of(state.get("counters")) or new_stack.counters_in(state)
    steps = counters.get("num_env_steps_sampled", tunes.get("timesteps_total"))
    last = results.numbers({results.STEPS: steps, **fields_of(tunes.get("last_result"))})
    facts = results.progress(last)
    if isinstance(iteration := tunes.get("iteration", state.get(results.ITERATION)), int):
        facts["iteration"] = iteration
    return facts


class TuneResults:
    """A trial's `result.json`, which has a line for each iteration."""

    def __init__(self, trial: Location) -> None:
        self._lines: dict[int, list[bytes]] = {}
        self._numbers_are_iterations = True  # as they were before Ray 2.7
        with contextlib.suppress(CheckpointError):
            for line in (trial / "result.json").read().splitlines():
                # Each line repeats the whole config, so only those that are needed are parsed.
                for iteration in set(re.findall(rb'"training_iteration": ?(\d+)', line)):
                    self._lines.setdefault(int(iteration), []).append(line)
                if b'"checkpoint_dir_name"' in line or b'"env_runners"' in line:
                    self._numbers_are_iterations = False

    def facts_of(self, name: str, known: Facts) -> Facts:
        iteration = known.get("iteration")
        if iteration is None and self._numbers_are_iterations:
            iteration = finding.number_of(name)
        if iteration is None or not (logged := self._results(iteration)):
            return {}
        # A restart or PBT repeats iterations. The one that was saved is the last before the save.
        before = [each for each in logged if each.get("timestamp", 0) <= known.get("saved_at", 0)]
        return {"iteration": iteration, **results.progress((before or logged)[-1])}

    def _results(self, iteration: int) -> list[results.Numbers]:
        found = []
        for line in self._lines.get(iteration, ()):
            with contextlib.suppress(ValueError, RecursionError):  # a kill cuts the last line short
                found.append(results.numbers(fields_of(json.loads(line))))
        return [each for each in found if each.get(results.ITERATION) == iteration]
