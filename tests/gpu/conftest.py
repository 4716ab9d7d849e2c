import pytest
import torch

from tests.gpu import devices


@pytest.fixture(params=devices.KINDS)
def kind(request):
    return request.param


@pytest.fixture
def nccl(request):
    if torch.__version__ < "2.16" and not request.node.get_closest_marker("gpu"):
        pytest.skip("the simulated NCCL needs torch 2.16")


@pytest.fixture
def gpu(kind):
    with devices.attached(kind) as attached:
        yield attached
        attached.cuda.synchronize()
