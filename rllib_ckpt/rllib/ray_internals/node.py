"""Noticing the end of the raylet, the process through which a driver reaches all of Ray."""

import selectors
import socket
import threading

from ray._private import worker


def wait_for_death(until: threading.Event) -> None:
    """Behind Ray Client there is no raylet on this machine, and only `until` ends the wait."""
    address = getattr(worker.global_worker.node, "raylet_socket_name", None)
    if address is None or not address.startswith("/") or not hasattr(socket, "AF_UNIX"):
        until.wait()
        return
    with socket.socket(socket.AF_UNIX) as connection, selectors.DefaultSelector() as selector:
        try:
            connection.connect(address)
        except (ConnectionRefusedError, FileNotFoundError):
            return
        # It sends nothing to a client that asks for nothing, so only its end makes this readable.
        selector.register(connection, selectors.EVENT_READ)
        while not until.is_set() and not selector.select(0.1):
            continue
