"""A replay buffer of CartPole steps to a file and back, against pickling its `get_state()`.

    python scripts/bench_buffers.py new|old [--scaling] [--steps 100000] [--rounds 3]

The buffer is DQN's default on each stack, filled with copies of real samples. Figures are CPU time.
Scaling is a run of its own, since the heap that stock leaves behind would hide our memory.
"""

import argparse
import copy
import gc
import pickle
import tempfile
from pathlib import Path
from typing import Any

from timing import extra_memory, local_ray, on_stack, race, report


def filled(stack: str, steps: int) -> Any:
    from ray.rllib.algorithms.dqn import DQNConfig

    import rllib_ckpt as rc

    config = on_stack(DQNConfig(), stack).environment("CartPole-v1").debugging(seed=0)
    config.env_runners(rollout_fragment_length=2000)
    config.replay_buffer_config["capacity"] = steps
    algorithm = rc.enable(config, verify_every=0).build_algo()
    samples = algorithm.env_runner.sample()
    for turn in range(steps // 2000):
        for episode in (fresh := copy.deepcopy(samples)) if stack == "new" else ():
            episode.id_ = f"{episode.id_[:24]}{turn:08d}"
        algorithm.local_replay_buffer.add(fresh if stack == "new" else samples.copy())
    return algorithm


def measure(stack: str, steps: int, rounds: int, with_stock: bool) -> list[float]:
    """Returns our CPU time and extra memory, for a save and for a load."""
    from rllib_ckpt.rllib.components import buffers
    from rllib_ckpt.rllib.ray_internals import pickling
    from rllib_ckpt.storage.files import FolderSink
    from rllib_ckpt.storage.location import locate
    from rllib_ckpt.storage.reader import Source

    algorithm, name = filled(stack, steps), "local_replay_buffer"
    buffer, sink = algorithm.local_replay_buffer, FolderSink(tempfile.mkdtemp())
    file = Path(sink.folder, "stock")

    def save() -> None:
        pickling.write(sink, name, buffers.encode(buffer))

    def load() -> Any:
        source = Source(locate(sink.folder))
        source.entries = sink.entries
        saved = pickling.read(source, name)
        buffers.install(algorithm.local_replay_buffer, buffers.decode(algorithm, name, saved))

    def stock_save() -> None:
        with file.open("wb") as stream:
            pickle.dump(buffer.get_state(), stream, 5)

    def stock_load() -> None:
        with file.open("rb") as stream:
            algorithm.local_replay_buffer.set_state(pickle.load(stream))

    def empty(_: Any = None) -> None:
        algorithm.local_replay_buffer = buffers.empty_like(algorithm, name)
        gc.collect()

    empty()
    memory = extra_memory(save), extra_memory(load)
    assert len(algorithm.local_replay_buffer) == len(buffer) > 0.99 * steps
    saves = race(rounds, save, *[stock_save] * with_stock, after=empty)
    loads = race(rounds, load, *[stock_load] * with_stock, after=empty)
    if with_stock:
        title = f"{stack}, {steps:,} steps:"
        report(f"{title} save", saves[0].cpu, saves[1].cpu, 0.1)
        report(f"{title} load", loads[0].cpu, loads[1].cpu, 0.1)
        report(f"{title} both", *(s.cpu + r.cpu for s, r in zip(saves, loads, strict=True)), 0.1)
        report(f"{title} file", sink.entries[name]["size"], file.stat().st_size, unit="MB")
    algorithm.stop()
    return [saves[0].cpu, loads[0].cpu, *memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", choices=["new", "old"])
    parser.add_argument(
        "--scaling", action="store_true", help="Ours alone, at ten times the steps."
    )
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with local_ray():
        small = measure(options.stack, options.steps, options.rounds, not options.scaling)
        if options.scaling:
            large = measure(options.stack, 10 * options.steps, options.rounds, with_stock=False)
            names = "save, CPU", "load, CPU", "save, memory", "load, memory"
            for name, a, b in zip(names, large, small, strict=True):
                unit = "ms" if "CPU" in name else "MB"
                report(f"{options.stack}: ten times the steps, {name}", a, b, 10, unit)


if __name__ == "__main__":
    main()
