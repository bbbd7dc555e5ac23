"""A second device for tests: torch's `lazy` backend, which computes real values and refuses to
mix with the CPU, and CUDA where there is one."""

import pytest
import torch
import torch._lazy.ts_backend

_NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=_NO_CUDA)])
def other(request):
    try:
        torch.empty(1, device="lazy")
    except RuntimeError:  # it can be started only once
        torch._lazy.ts_backend.init()
    return request.param
