import gc
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from scripts.loopback import confine
from tests.startup import fork_server, sitecustomize  # noqa: F401 (this process began without it)

ROOT = Path(__file__).parent.parent

# Flushing and deleting thousands of small checkpoints takes a tenth of the time on a disk.
MEMORY = "/dev/shm"
has_room = os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 8 * 2**30
confine(os.environ.get("PYTEST_XDIST_WORKER", ""), MEMORY if has_room else None)
# Ray's workers and the tests' child processes import the tests' own classes.
paths = [str(ROOT), str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
os.environ.update(
    OMP_NUM_THREADS="1",
    NUMBA_DISABLE_JIT="1",  # tianshou would compile for seconds what it runs a few times
    RAY_enable_worker_prestart="0",  # most tests need no worker
    RAY_prestart_worker_first_driver="0",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    return psutil.cpu_count() + 1  # one works while another waits for Ray


def pytest_collection_finish():
    gc.freeze()  # what was imported stays, so no collection needs to walk it


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="session")
def samples():
    """The folder of real checkpoints, which is not part of the repository."""
    path = Path(os.environ.get("RLLIB_CKPT_SAMPLES", ROOT.parent / "shared" / "checkpoints"))
    if not path.is_dir():
        pytest.skip("no real checkpoints: set RLLIB_CKPT_SAMPLES to their folder")
    return path


@pytest.fixture(scope="session")
def forks():
    """Makes new processes start quickly, where forking is safe."""
    import torch

    from rllib_ckpt.rllib.ray_internals import versions
    from tests.elsewhere import hash_seed

    is_old = versions.RAY < (2, 61)  # on 2.49 the forks crash
    if is_old or sys.platform != "linux" or torch.cuda.is_available():
        yield
        return
    os.environ[fork_server.ADDRESS] = os.path.join(tempfile.gettempdir(), "forks")
    with fork_server.running(), fork_server.running(PYTHONHASHSEED=hash_seed()):
        yield


@pytest.fixture(scope="session")
def start_cluster(forks):
    import ray

    def start():
        ray.shutdown()
        ray.init("local", num_cpus=8, include_dashboard=False, log_to_driver=False)
        # It polls the log of every worker that there has ever been, for nobody.
        ray._private.worker._global_node.kill_log_monitor()

    yield start
    ray.shutdown()


@pytest.fixture(scope="session")
def cluster(start_cluster):
    """A local Ray instance with more logical CPUs than the machine has cores."""
    start_cluster()


@pytest.fixture(scope="module")
def elsewhere(cluster):
    """One process serves a module: without forks, its imports take longer than most tests."""
    import ray

    from tests.elsewhere import start

    yield (actor := start())
    ray.kill(actor)


@pytest.fixture(scope="session")
def s3():
    """A filesystem with one bucket, and the query that makes a URI reach the same server."""
    import pyarrow.fs
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    # S3 alone: moto's own server searches all of its services at each request.
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    options = {
        "scheme": "http",
        "region": "us-east-1",
        "endpoint_override": f"127.0.0.1:{server.port}",
    }
    fs = pyarrow.fs.S3FileSystem(
        access_key="test", secret_key="test", allow_bucket_creation=True, **options
    )
    fs.create_dir("bucket")
    query = "&".join(f"{key}={value}" for key, value in options.items())
    yield fs, lambda key: f"s3://test:test@bucket/{key}?{query}"
    server.shutdown()


@pytest.fixture
def build(cluster):
    """`build(config, iterations, **options)` gives an enabled Algorithm, stopped after the test.

    The periodic check is off unless asked for, and `stock=True` leaves the config as it is.
    """
    import rllib_ckpt as rc
    from rllib_ckpt.rllib.ray_internals import versions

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
        if versions.RAY < (2, 56) and algorithm.learner_group is not None:
            versions.shut_down(algorithm.learner_group._learner)  # or it slows every later test


@pytest.fixture
def said(caplog):
    """What the package has logged so far: its progress and its warnings."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "rllib_ckpt"]
