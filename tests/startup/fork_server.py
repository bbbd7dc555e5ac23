"""Forks Ray's workers from a process that has imported RLlib, which takes seconds each time.

conftest.py runs this file as the server. A worker that Ray starts calls `hand_over`, and only
stands in for its fork from then on: when either of the two ends, so does the other.
"""

import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import threading

# Neither this package nor its tests: a worker imports those as it would anywhere.
PRELOADED = ("ray.rllib.algorithms", "scipy.signal", "torch._dynamo", "torch._inductor.config")
STANDARD_STREAMS = [0, 1, 2]


def hand_over(address):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    socket.send_fds(connection, [b"."], STANDARD_STREAMS)
    connection.sendall(pickle.dumps((sys.orig_argv[1:], dict(os.environ), os.getcwd())))
    connection.recv(1)
    os._exit(0)


def serve(listener):
    """Returns in each fork, with its connection. The server ends when its input closes."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        for name in PRELOADED:  # not before they are needed, since most tests start no worker
            importlib.import_module(name)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def become_worker(connection):
    os.setsid()  # Ray may end a worker's whole process group
    _, streams, *_ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    for stream, number in zip(streams, STANDARD_STREAMS, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    sys.argv, environment, folder = pickle.load(connection.makefile("rb"))
    os.environ.update(environment)
    os.chdir(folder)
    # Or all forks would draw the same numbers.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    threading.Thread(target=end_with, args=[connection], daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


def end_with(connection):
    connection.recv(1)
    os._exit(1)


if __name__ == "__main__":
    become_worker(serve(socket.socket(fileno=int(sys.argv[1]))))
