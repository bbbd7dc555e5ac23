"""The check process: its life, its deadline, and how the user's code gets there."""

import ctypes
import enum
import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import psutil
import pytest
import torch
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.models import ModelCatalog
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork

import rllib_ckpt as rc
from rllib_ckpt import systems
from rllib_ckpt.rllib.ray_internals import compat
from rllib_ckpt.verification.process import client
from tests.configs import brief
from tests.scenarios.test_self_play import add_rival
from tests.verification.verdicts import assert_green, assert_passed

TRAINER = os.getpid()
in_a_check = {}


class Acting(PPOTorchLearner):
    """Does in a check what the test has put into `in_a_check`."""

    def compute_loss_for_module(self, **kwargs):
        if os.getpid() != TRAINER:
            in_a_check["do"]()
        return super().compute_loss_for_module(**kwargs)


@pytest.fixture
def acting(build, monkeypatch):
    def acting(do):
        monkeypatch.setitem(in_a_check, "do", do)
        return build(brief().training(learner_class=Acting), verify_every=1)

    return acting


def check_processes(parent=None):
    children = psutil.Process(parent).children()
    alive = [each for each in children if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in alive if "verification.process" in " ".join(each.cmdline())]


def test_one_process_starts_with_the_build_and_serves_every_algorithm(build, acting, monkeypatch):
    def look():
        assert os.getppid() == TRAINER and os.environ["CUDA_VISIBLE_DEVICES"] == ""

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    client.stop()
    build(brief(), 1, verify_every=0)
    assert check_processes() == []
    first = acting(look)
    (process,) = check_processes()
    for algorithm in (first, build(brief("DQN", "old"), verify_every=1)):
        assert_green(algorithm.train())
    assert check_processes() == [process]


def wait_for_ever():
    threading.Event().wait()


MISHAPS = {
    "waits": (wait_for_ever, "deadline"),
    "is stopped": (lambda: signal.raise_signal(signal.SIGSTOP), "deadline"),
    "crashes": (lambda: ctypes.string_at(0), "ended"),
    "is killed": (lambda: signal.raise_signal(signal.SIGKILL), "too little memory"),
}


@pytest.mark.parametrize(
    "mishap", ["waits", *(pytest.param(m, marks=pytest.mark.slow) for m in list(MISHAPS)[1:])]
)
def test_training_goes_on_after_a_check_that_does_not_end_well(acting, mishap, said):
    do, word = MISHAPS[mishap]
    check = (algorithm := acting(do)).train()["checkpoint_check"]
    assert check["ok"] and not check["complete"] and word in check["first_skipped"]
    in_a_check["do"] = list
    assert_green(algorithm.train())
    assert len(said()) == len(check_processes()) == 1


@pytest.mark.slow
def test_the_deadline_grows_with_the_iterations(acting):
    algorithm = acting(functools.partial(time.sleep, 1.5))
    algorithm._time_total = 60.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rllib_ckpt.verification.check._LEAST_SECONDS", 0.1)
        assert_green(algorithm.train())


class Preempted(Exception):
    pass


def test_a_handlers_error_is_not_taken_for_the_checks(acting):
    def on_signal(*_):
        raise Preempted

    def signal_the_trainer():
        ctypes.CDLL(None).kill(TRAINER, int(signal.SIGUSR1))
        wait_for_ever()

    algorithm, before = acting(signal_the_trainer), signal.signal(signal.SIGUSR1, on_signal)
    try:
        with pytest.raises(Preempted):
            algorithm.train()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert check_processes() == []


def test_no_process_starts_without_room_for_it(build, monkeypatch):
    client.stop()
    monkeypatch.setattr(compat, "free_memory", lambda: 100 << 20)
    check = build(brief(), verify_every=1).train()["checkpoint_check"]
    assert check["ok"] and "too little memory" in check["first_skipped"] and not check_processes()


@pytest.mark.parametrize(
    "line, mount, files",
    [
        ("0::", "", "memory.max memory.current inactive_file"),
        ("4:memory:", "memory", "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file"),
    ],
)
def test_the_limit_of_a_nested_cgroup_is_seen(tmp_path, line, mount, files, monkeypatch):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n{line}/slurm/job_7/step_0\n")
    limit, used, cache = files.split()
    for group, most in (("slurm", 9000), ("slurm/job_7", 1000), ("slurm/job_7/step_0", "max")):
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True)
        (folder / limit).write_text(f"{most}\n")
        (folder / used).write_text("700\n")
        (folder / "memory.stat").write_text(f"anon 600\n{cache} 100\n")
    room = functools.partial(systems.room_in_cgroups, tmp_path)
    monkeypatch.setattr(systems, "room_in_cgroups", room)
    assert compat.free_memory() == 400


T = TypeVar("T")
HALF, KINDS = 0.5, {}


class Phase(enum.Enum):
    EARLY, LATE = (1, "slow"), (2, "fast")

    def __init__(self, number, speed):
        self.speed = speed


class Registering(type):
    def __init__(cls, name, *args):
        assert name not in KINDS
        KINDS[name] = cls


class Box(Generic[T], metaclass=Registering):
    __slots__ = ("__held",)
    sizes = [1, 2]  # noqa: RUF012

    def __init__(self):
        self.__held = 1


class Crate(Box[int]):
    pass


@dataclass
class Weights:
    values: list = field(default_factory=lambda: [0.5])


class Unpicklable:
    def __reduce__(self):
        return "DEFAULT"


MISSING, DEFAULT = object(), Unpicklable()
DATA_SET = {}


class Registered:
    names = []  # noqa: RUF012

    def __init_subclass__(cls, key=None):
        assert key is None or key not in cls.names
        cls.names.append(key)


@functools.cache
def scale_of(phase):
    return {Phase.EARLY: 1.0, Phase.LATE: 2.0}[phase]


def counter():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return advance, lambda: count


advance, read = counter()


class Elaborate(PPOTorchLearner, Registered, key="elaborate"):
    def build(self):
        super().build()
        self.box = Box()
        self.phase, self.weights, self.limit, self.default = Phase.LATE, Weights(), MISSING, DEFAULT

    @torch.no_grad()
    def factor(self, given=MISSING):
        from tests.verification import test_process

        advance()
        assert self.phase.speed == "fast" and isinstance(self.box, KINDS["Box"])
        assert [each.__name__ for each in Box.__subclasses__()] == ["Crate"]
        assert vars(Box)["sizes"] == [1, 2]
        assert globals().get("KINDS") is vars(test_process)["KINDS"]
        assert eval("2 * HALF") == 1
        assert given is self.limit is test_process.MISSING and self.default is DEFAULT
        assert isinstance(self.weights, Weights) and read() > 1 - (os.getpid() == TRAINER)
        return scale_of(self.phase) * self.weights.values[0] * read()

    def compute_loss_for_module(self, **kwargs):
        return super().compute_loss_for_module(**kwargs) * self.factor()

    def load_data(self):
        return DATA_SET


class Unread:
    def __reduce__(self):
        pytest.fail("a variable that the check does not read was sent")


@pytest.mark.ray_version
def test_the_users_code_means_there_what_it_means_here(build, monkeypatch):
    monkeypatch.setitem(DATA_SET, "rows", Unread())
    algorithm = build(brief().training(learner_class=Elaborate), 1)
    before = read()
    assert_passed(report := rc.verify(algorithm))
    assert read() == before and not report.notes


class Named(FullyConnectedNetwork):
    pass


@pytest.mark.ray_version
def test_a_model_that_the_script_has_registered_is_found(build):
    ModelCatalog.register_custom_model("named", Named)
    algorithm = build(brief("PPO", "old", "multi").training(model={"custom_model": "named"}), 1)
    add_rival(algorithm)
    assert_passed(rc.verify(algorithm))


HELPER = """
    import os
    os.system("echo imported >> log")
    SCALE = None
    def scaled(loss):
        return loss * SCALE
"""
SCRIPT = """
    import os, pickle, sys, time, ray, helper, rllib_ckpt as rc
    from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
    from tests.configs import brief

    os.system("echo ran >> log")
    helper.SCALE = 2.0
    with open("helper.py", "w") as file:
        file.write("this is being edited")

    class Memo:
        pass

    class Learner(PPOTorchLearner):
        def compute_loss_for_module(self, **kwargs):
            return helper.scaled(super().compute_loss_for_module(**kwargs))

        def get_state(self, *args, **kwargs):
            return {**super().get_state(*args, **kwargs), "memo": pickle.dumps(Memo())}

        def set_state(self, state):
            assert isinstance(pickle.loads(state["memo"]), Memo)
            super().set_state(state)

    ray.init(sys.argv[1], log_to_driver=False)
    check = rc.enable(brief().training(learner_class=Learner)).build_algo().train()
    check = check["checkpoint_check"]
    if (fork := os.fork()) == 0:  # as of an env, which outlives a killed parent
        time.sleep(600)
    print("green" if check["ok"] and check["complete"] else repr(check), fork, flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize(
    "launch", [["script.py"], pytest.param(["-c", "import script"], marks=pytest.mark.slow)]
)
def test_no_file_of_the_users_runs_again_and_sigkill_leaves_nothing(cluster, tmp_path, launch):
    import ray

    for name, text in (("helper.py", HELPER), ("script.py", SCRIPT)):
        (tmp_path / name).write_text(textwrap.dedent(text))
    command = [sys.executable, *launch, ray.get_runtime_context().gcs_address]
    script = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    try:
        *verdict, fork = script.stdout.readline().split()
        (process,) = check_processes(script.pid)
        folder = process.environ()["TMPDIR"]
    finally:
        script.kill()
        script.wait()
    try:
        deadline = time.monotonic() + 30
        while os.path.exists(folder) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not os.path.exists(folder)
        assert process in psutil.wait_procs([process], 5)[0] or process.status() == "zombie"
    finally:
        os.kill(int(fork), signal.SIGKILL)
    assert verdict == ["green"] and (tmp_path / "log").read_text() == "imported\nran\n"


class Monitor(threading.Thread):
    scale = 0.5


class Monitored(PPOTorchLearner):
    def build(self):
        super().build()
        self.monitor, self.say = Monitor(), print

    def compute_loss_for_module(self, **kwargs):
        self.say(end="")
        return super().compute_loss_for_module(**kwargs) * self.monitor.scale


@pytest.mark.parametrize("name", ["APPO", "PPO"])
def test_a_run_is_checked_after_print_was_replaced(build, monkeypatch, name):
    """Ray does so at a worker's first log, and each thread holds on to the original."""
    config = brief(name)
    algorithm = build(config.training(learner_class=Monitored) if name == "PPO" else config, 1)
    monkeypatch.setattr("builtins.print", functools.partial(print))
    assert_passed(rc.verify(algorithm))
