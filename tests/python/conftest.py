import pytest

import attnd

pytest.register_assert_rewrite("support", "oracle")

import both_clients  # noqa: E402
import support  # noqa: E402
from proxies import CallProxy  # noqa: E402

NO_DRAIN = "--cache-drain-time", "1ms"  # A test may leave a cache to its lease.


@pytest.fixture(scope="session")
def cpu_address():
    with support.run_server(*NO_DRAIN, device="cpu") as address:
        yield address


@pytest.fixture(scope="session")
def cuda_address():
    with support.run_server(*NO_DRAIN, device="cuda") as address:
        yield address


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture
def address(request, device):
    """A server on each kind of device in turn."""
    return request.getfixturevalue(f"{device}_address")


@pytest.fixture
def client(address):
    with attnd.Client(address) as client:
        yield client


@pytest.fixture
def cpu_client(cpu_address):
    """For what does not depend on the device."""
    with attnd.Client(cpu_address) as client:
        yield client


@pytest.fixture
def local():
    """It needs no server, and runs on the device of each call's tensors."""
    with attnd.Local(library=support.LIBRARY, threads=2) as local:
        yield local


@pytest.fixture(params=["blocking", "asyncio"])
def api(request):
    """attnd, and then its asyncio classes dressed as the blocking ones."""
    if request.param == "blocking":
        yield attnd
    else:
        with both_clients.Asyncio() as dressed:
            yield dressed


@pytest.fixture
def proxy(cpu_address):
    with CallProxy(cpu_address) as proxy:
        yield proxy
