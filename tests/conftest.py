import inspect
import os
from pathlib import Path

import pytest
from hypothesis import settings

from scripts.loopback import confine

ROOT = Path(__file__).parent.parent

confine(os.environ.get("PYTEST_XDIST_WORKER", ""))
# Ray's workers and the tests' child processes import the tests' own classes.
paths = [str(ROOT), str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ["OMP_NUM_THREADS"] = "1"

# Each of RLlib's connectors calls `inspect.stack()`, which searches all modules anew for each frame
# that belongs to none. Those of pytest's launchers and of `exec` would double the tests' time.
for file in ["<string>", *(frame.filename for frame in inspect.stack())]:
    inspect.modulesbyfile.setdefault(file, "__main__")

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
def start_cluster():
    import ray

    def start():
        ray.shutdown()
        ray.init("local", num_cpus=8, include_dashboard=False, log_to_driver=False)

    yield start
    ray.shutdown()


@pytest.fixture(scope="session")
def cluster(start_cluster):
    """A local Ray instance with more logical CPUs than the machine has cores."""
    start_cluster()


@pytest.fixture
def build(cluster):
    """`build(config, iterations, **options)` gives an enabled Algorithm, stopped after the test.

    The periodic check is off unless asked for, and `stock=True` leaves the config as it is.
    """
    import rllib_ckpt as rc

    built = []

    def build(config, iterations=0, stock=False, **options):
        config = config if stock else rc.enable(config, **{"verify_every": 0, **options})
        built.append(config.build_algo())
        for _ in range(iterations):
            built[-1].train()
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


@pytest.fixture
def said(caplog):
    """The package's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "rllib_ckpt"]
