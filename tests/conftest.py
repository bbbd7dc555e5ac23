import os
from pathlib import Path

import pytest
from hypothesis import settings

from scripts.loopback import confine

ROOT = Path(__file__).parent.parent

confine()
# Ray's workers and the tests' child processes import the tests' own classes.
os.environ["PYTHONPATH"] = str(ROOT)
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples():
    """The folder of real checkpoints, which is not part of the repository."""
    path = Path(os.environ.get("RLLIB_CKPT_SAMPLES", ROOT.parent / "shared" / "checkpoints"))
    if not path.is_dir():
        pytest.skip("no real checkpoints: set RLLIB_CKPT_SAMPLES to their folder")
    return path


@pytest.fixture(scope="session")
def cluster():
    """A local Ray instance with more logical CPUs than the machine has cores."""
    import ray

    ray.shutdown()
    ray.init(num_cpus=8, include_dashboard=False, log_to_driver=False)
    yield
    ray.shutdown()
