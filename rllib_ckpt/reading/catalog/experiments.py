"""Whether the files that `Tuner.restore` reads are whole. They have no checksums."""

import collections
import fnmatch
import json
import pickletools

from rllib_ckpt.state.compare import Difference
from rllib_ckpt.storage.location import Location

_TUNER = "tuner.pkl"
_STATE = "experiment_state-*.json"
# Pickles, whatever their ending, by whose state each is.
_HELPERS = {
    "basic-variant-state-*.json": "search",
    "search_gen_state-*.json": "search",
    "callback-states-*.pkl": "callbacks",
}
_BY_HAND = "go on from each trial's folder with `rllib_ckpt.load_algorithm`"


def damage(experiment: Location) -> list[Difference]:
    """Returns the damaged files, each with how to go on as its `detail`.

    Of each kind of file, Tune reads the last by name.
    """
    names = sorted(entry.base_name for entry in experiment.entries() if entry.is_file)
    found = []
    if _TUNER in names and (fault := _fault(experiment / _TUNER)):
        advice = (
            "create the same Tuner again without calling fit(), which writes this file anew, and "
            f"then call Tuner.restore; or {_BY_HAND}"
        )
        found.append(Difference(_TUNER, "a whole pickle", fault, detail=advice))
    states = fnmatch.filter(names, _STATE)
    if states and (fault := _fault(experiment / states[-1])):
        advice = f"Tuner.restore cannot open it, so {_BY_HAND}"
        if len(states) > 1 and not _fault(experiment / states[-2]):
            advice = f"delete it, and Tuner.restore goes back to {states[-2]}; or {_BY_HAND}"
        found.append(Difference(states[-1], "the experiment's state", fault, detail=advice))
    elif not states and _TUNER in names:
        advice = f"Tuner.restore needs it, so {_BY_HAND}"
        found.append(Difference(_STATE, "the experiment's state", "no such file", detail=advice))
    for pattern, owner in _HELPERS.items():
        files = fnmatch.filter(names, pattern)
        if files and (fault := _fault(experiment / files[-1])):
            advice = f"delete it, and Tuner.restore goes on without this state of its {owner}"
            found.append(Difference(files[-1], "a whole pickle", fault, detail=advice))
    return found


def _fault(file: Location) -> str | None:
    if not (data := file.read()):
        return "an empty file"
    try:
        if fnmatch.fnmatch(file.name, _STATE):
            state = json.loads(data)
            if not isinstance(state, dict) or not state.keys() & {"trial_data", "checkpoints"}:
                return "JSON without trials"
        else:
            collections.deque(pickletools.genops(data), maxlen=0)  # which imports and runs nothing
    except (ValueError, RecursionError) as error:
        return f"{len(data)} bytes that are cut short or garbled ({error})"
    return None
