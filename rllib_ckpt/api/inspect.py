"""`inspect`: what a checkpoint holds."""

from typing import Any

from rllib_ckpt.reading.catalog.summary import summarise
from rllib_ckpt.storage.location import CheckpointPath


def inspect(path: CheckpointPath) -> dict[str, Any]:
    """Returns what `rllib-ckpt inspect --json` prints. It runs none of the checkpoint's code.

    `path` is any that `load` takes. Of a damaged or incomplete checkpoint it has what can still be
    read. If none in a run's folder is good, it shows the newest.

    Keys:
        path, size, files, formats: Where it is, its bytes in all and by file, and the file formats.
        library, version, written_with: What wrote it. The last has the releases of each package.
        algorithm, iteration, steps, return: What was trained, and how far. None is unknown.
        stack, framework, env, counters: Only for RLlib's checkpoints.
        spaces: By policy, its `observation` and `action` space as text.
        modules: By network, its `class`, `parameters`, `values` (with buffers), `tensors`, `dtypes`
            and `bytes`.
        optimizers: By optimizer, its `class`, `lr`, `step`, `parameters`, `parameters_with_state`
            and the names in its `state`.
        attributes: By object, the attributes of your classes that were saved as they had changed.
        attributes_left_out: Those that were not saved, each with the reason.
        git, resumed_from, warm_started_from, metadata: Where it comes from. `git` has the `commit`
            around the script, and is `clean` if no tracked file had changed and no Python, notebook
            or YAML file was untracked.
        devices: Those from which its tensors were saved.
        damage: Each file that is missing, has changed or does not open.
        non_finite: By path, the number of NaN and Inf values, except in metrics, configs and the
            bounds of spaces.
        embedded_code, imports: The classes and functions whose code lies in it, and those that it
            would import. A file can give its code any name, so a short list proves nothing.
    """
    return summarise(path)
