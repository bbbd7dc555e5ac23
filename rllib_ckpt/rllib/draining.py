"""Waiting until the learner thread of IMPALA or APPO has used up its queued batches."""

import functools
import sys
import threading
import time

from rllib_ckpt.errors import Unavailable
from rllib_ckpt.rllib import remote
from rllib_ckpt.rllib.ray_internals import compat, versions
from rllib_ckpt.rllib.ray_types import Algorithm


def drain(algorithm: Algorithm) -> None:
    if not compat.is_asynchronous(algorithm):
        return
    job = functools.partial(drain_thread, seconds=remote.longest_wait(algorithm.config))
    if algorithm.learner_group is None:
        job(algorithm)
    else:
        remote.on_learners(algorithm.learner_group, job)


def drain_thread(owner: object, seconds: float) -> None:
    """Only the caller feeds the thread, so the weights then stand still.

    `owner` is a Learner, or the Algorithm on the old stack. The wait goes on for as long as the
    thread takes up another batch every `seconds`.
    """
    thread = getattr(owner, "_learner_thread", None)
    if thread is None:
        return
    threads = [thread, *getattr(owner, "_gpu_loader_threads", [])]
    threads += [thread.loader_thread] if hasattr(thread, "loader_thread") else []
    places = [(thread, "_in_queue"), (thread, "inqueue"), (thread, "ready_tower_stacks")]
    places += [(owner, "_gpu_loader_in_queue")]
    queues = [getattr(holder, name) for holder, name in places if hasattr(holder, name)]
    calm, last, deadline = 0, None, 0.0
    while calm < 2 and thread.is_alive():
        sizes = [queue.qsize() if hasattr(queue, "qsize") else len(queue) for queue in queues]
        progress = sizes, getattr(owner, "_weights_seq_no", getattr(thread, "num_steps", 0))
        if progress != last:
            last, deadline = progress, time.monotonic() + seconds
        elif time.monotonic() > deadline:
            raise Unavailable(
                f"The learner thread has not finished an update in {seconds:g} s, so its state "
                "would be torn, and is neither saved nor replaced. If an update takes that long, "
                "raise the config's `sample_timeout_s`."
            )
        idle = not any(sizes) and all(map(_is_waiting, threads))
        calm = calm + 1 if idle else 0
        time.sleep(0.002)


def _is_waiting(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return True
    while frame.f_back and frame.f_code.co_filename == threading.__file__:
        frame = frame.f_back
    polling = ("step", "__len__") if versions.RAY < (2, 54) else ()
    return frame.f_code.co_name in ("get", "sample", *polling) and "self" in frame.f_locals
