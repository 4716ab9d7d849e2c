import pytest

from tests.gpu import devices


@pytest.fixture(params=devices.KINDS)
def kind(request):
    return request.param


@pytest.fixture
def gpu(kind):
    with devices.attached(kind) as attached:
        yield attached
        attached.cuda.synchronize()
