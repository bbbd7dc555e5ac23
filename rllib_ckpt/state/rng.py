"""Reads, sets and preserves the random generators of this process. It does not import torch."""

import contextlib
import functools
import random
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import xxhash

from rllib_ckpt.schema import Rngs

T = TypeVar("T")


def get_rngs() -> Rngs:
    """Returns each global generator's state as plain data. In a fork, CUDA is not started."""
    torch = sys.modules.get("torch")
    cuda = torch.cuda.get_rng_state_all() if torch and torch.cuda.is_initialized() else []
    name, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tobytes(), *rest),
        "torch": torch.get_rng_state().numpy().tobytes() if torch else b"",
        "cuda": [state.numpy().tobytes() for state in cuda],
    }


def set_rngs(state: Rngs) -> None:
    random.setstate(state["python"])
    name, keys, position, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, np.frombuffer(keys, np.uint32), position, has_gauss, gauss))
    if state["torch"] and (torch := sys.modules.get("torch")):
        tensor = functools.partial(torch.frombuffer, dtype=torch.uint8)
        torch.set_rng_state(tensor(bytearray(state["torch"])))
        for device, data in enumerate(state["cuda"][: torch.cuda.device_count()]):
            torch.cuda.set_rng_state(tensor(bytearray(data)), device)


@contextlib.contextmanager
def rngs_preserved(seed: int | None = None) -> Iterator[None]:
    """Lets the block draw, from `seed` if given. The run's own sequence goes on after it."""
    before = get_rngs()
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seed)
            if before["cuda"]:
                torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        set_rngs(before)


def sampled_twice(call: Callable[[], T]) -> tuple[T, T]:
    """Returns two results of `call`, from two seeds if it draws from the global generators.

    Only then are those seeded and put back, which would repeat what another thread has drawn. No
    generator tells who drew from it. It was `call` if they move each time that it runs, and stand
    still while this thread sleeps for longer.
    """
    start, began, results = get_rngs(), time.perf_counter(), []
    now = start
    for turn in range(4):
        results.append(call())
        before, now = now, get_rngs()
        if now == before:
            return results[0], results[0]
        if turn == 1:
            time.sleep(max(time.perf_counter() - began, 0.03))
            if get_rngs() != now:
                return results[0], results[1]
    set_rngs(start)
    with rngs_preserved(seed=0):
        first = call()
    with rngs_preserved(seed=1):
        return first, call()


def continue_from(generator: Any, state: Any) -> None:
    """Sets a torch generator's state. One from another kind of device only gives a seed."""
    if state.shape == generator.get_state().shape:
        generator.set_state(state)
    else:
        generator.manual_seed(xxhash.xxh3_64_intdigest(state.numpy().tobytes()))
