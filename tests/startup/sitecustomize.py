"""Python runs this in each process that a test starts, since conftest.py puts it on the path."""

import gc
import inspect
import os

# With the default of 700, collecting takes about a seventh of the time that RLlib needs to import.
gc.set_threshold(100_000)

# Each of RLlib's connectors calls `inspect.stack()`, which looks up the source of every frame anew,
# and searches all modules for a frame that belongs to none. That would double the tests' time.
look_up, known = inspect.getframeinfo, {}


def look_up_once(frame, context=1):
    if not inspect.isframe(frame):
        return look_up(frame, context)
    place = frame.f_code, frame.f_code.co_filename, frame.f_lasti, context
    if place not in known:
        known[place] = look_up(frame, context)
    return known[place]


inspect.getframeinfo = look_up_once

if "RLLIB_CKPT_FORK_SERVER" in os.environ:
    import fork_server

    if fork_server.is_wanted():
        fork_server.hand_over()
