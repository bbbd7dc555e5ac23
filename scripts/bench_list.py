"""The time that `rllib-ckpt list` takes for 2,000 checkpoints, against reading their manifests."""

import contextlib
import io
import json
import os
import shutil
import tempfile
from pathlib import Path

from timing import local_ray, race, report, wide_ppo

COUNT = 2000


def measure(stack: str, folder: Path) -> None:
    import rllib_ckpt as rc
    from rllib_ckpt.cli import main
    from rllib_ckpt.storage import manifest
    from rllib_ckpt.storage.location import locate

    algorithm = rc.enable(wide_ppo(None, stack), verify_every=0).build_algo()
    list(rc.Run(folder, best="env_runners/episode_return_mean").train(algorithm, 10))
    algorithm.stop()
    for number in range(11, 10 + COUNT):
        copy = folder / f"checkpoint_{number:06d}"
        shutil.copytree(folder / "checkpoint_000010", copy, copy_function=os.link)

    def list_all() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            main(["list", str(folder)], standalone_mode=False)

    def read_checked() -> None:
        for checkpoint in folder.glob("checkpoint_*"):
            manifest.read(locate(checkpoint))

    def read_plain() -> None:
        for file in folder.glob("*/rllib_ckpt.json"):
            json.loads(file.read_bytes())

    listed, checked, plain = race(5, list_all, read_checked, read_plain)
    report(f"{stack} stack: list / read and check the manifests", listed.wall, checked.wall)
    report(f"{stack} stack: list / json.loads of the manifests", listed.wall, plain.wall)


if __name__ == "__main__":
    with local_ray():
        for stack in ("new", "old"):
            with tempfile.TemporaryDirectory() as scratch:
                measure(stack, Path(scratch))
