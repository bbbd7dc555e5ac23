"""Forks the tests' processes from one that has imported RLlib, which takes seconds each time.

conftest.py runs this file as the server. A new process that `is_wanted` calls `hand_over`, and only
stands in for its fork from then on: when either of the two ends, so does the other. The fork's exit
status is passed on and signals are not, so a test that sends one starts its process without forks.
"""

import contextlib
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading

# Neither this package nor its tests: a fork imports those as it would anywhere.
PRELOADED = (
    *("ray.rllib.algorithms", "scipy.signal", "torch._dynamo", "torch._inductor.config"),
    *("gymnasium.envs.classic_control", "ray._private.arrow_serialization"),
)
STANDARD_STREAMS = [0, 1, 2]
ADDRESS = "RLLIB_CKPT_FORK_SERVER"
IN_A_FORK = "RLLIB_CKPT_IN_A_FORK"


def address_for(environment):
    """A fork has the server's hash seed, so each seed that is asked for needs its own server."""
    return environment.get(ADDRESS, "") + environment.get("PYTHONHASHSEED", "")


@contextlib.contextmanager
def running(**variables):
    """A server for the processes that have these variables."""
    environment = os.environ | variables
    with socket.create_server(address := address_for(environment), family=socket.AF_UNIX) as own:
        command = [sys.executable, "-m", "fork_server", str(own.fileno())]
        pipes = {"stdin": subprocess.PIPE, "pass_fds": [own.fileno()]}
        server = subprocess.Popen(command, env=environment, **pipes)
    with server:
        yield
        server.kill()  # a test's own fork may hold its input open
    os.remove(address)


def is_wanted():
    """Ray's workers, the tests' own scripts, and the check processes of these two."""
    first, second, *_ = [*sys.orig_argv[1:], "", ""]
    is_check = first == "-c" and "import server" in second and IN_A_FORK in os.environ
    is_script = first == "-m" and second.startswith("tests.")
    is_served = ADDRESS in os.environ and os.path.exists(address_for(os.environ))
    return is_served and (first.endswith("default_worker.py") or is_script or is_check)


def hand_over():
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address_for(os.environ))
    socket.send_fds(connection, [b"."], STANDARD_STREAMS)
    connection.sendall(pickle.dumps((sys.orig_argv[1:], dict(os.environ), os.getcwd())))
    if (code := int(connection.recv(16) or 1)) < 0:
        os.kill(os.getpid(), -code)
    os._exit(abs(code))


def serve(listener):
    """Returns in each fork, with its connection. The server ends when its input closes."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        for name in PRELOADED:  # not before they are needed, since most tests start no process
            importlib.import_module(name)
        gc.freeze()  # a collection in a fork would copy every page
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def take_over(connection):
    _, streams, *_ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    with connection.makefile("rb") as file:
        arguments, environment, folder = pickle.load(file)
    if child := os.fork():
        for stream in streams:
            os.close(stream)
        supervise(child, connection)
    connection.close()
    os.setsid()  # Ray may end a worker's whole process group
    for stream, number in zip(streams, STANDARD_STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment, **{IN_A_FORK: "1"})
    os.chdir(folder)
    tempfile.tempdir = None
    # Or all forks would draw the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    run(*arguments)


def supervise(child, connection):
    def end_with_stand_in():
        connection.recv(1)
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=end_with_stand_in, daemon=True).start()
    _, status = os.waitpid(child, 0)
    with contextlib.suppress(OSError):
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def run(first, *rest):
    sys.argv = [first, *rest[first in ("-c", "-m") :]]
    if first == "-c":
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    take_over(serve(socket.socket(fileno=int(sys.argv[1]))))
