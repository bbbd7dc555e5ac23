import pytest

from rllib_ckpt.rllib.buffers import buffer_restoring, buffer_saving


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """So that a buffer of a few megabytes is treated as a large one."""
    monkeypatch.setattr(buffer_saving, "_SMALLEST", 1 << 15)
    monkeypatch.setattr(buffer_saving, "_WORTH_A_FILE", 1)
    monkeypatch.setattr(buffer_restoring, "_SMALL", 1 << 20)
