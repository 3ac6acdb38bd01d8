import math
import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.helpers")

import vk_sdpa  # noqa: E402
from tests.helpers import ON_MATRICES, Route, has_matrices  # noqa: E402
from tests.injection import Driver  # noqa: E402

# VK_SDPA_EXAMPLES=1000 makes a long run of the property tests. The default suits a software driver.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("VK_SDPA_EXAMPLES", 4)),
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: too large for a software driver, and skipped there")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that name no route stay with their file, whose pipelines and fixtures they share."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    """Keeps the user's tuning file, verdicts and settings out of the tests, and the reverse."""
    folder = tmp_path_factory.mktemp("vk_sdpa")
    os.environ["VK_SDPA_CACHE"] = str(folder / "cache")
    os.environ["VK_SDPA_TUNING"] = str(folder / "tuning.json")
    os.environ.pop("VK_SDPA_CONFIG", None)


@pytest.fixture(autouse=True)
def _skip_large_tests_on_software(request):
    if request.node.get_closest_marker("gpu") and not request.getfixturevalue("on_gpu"):
        pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def device():
    return vk_sdpa.default_device()


@pytest.fixture(scope="session")
def on_gpu(device):
    return device.info.kind != "software"


@pytest.fixture
def route(request, device):
    """Takes its values from `helpers.on_routes`."""
    route = Route(device, *request.param)
    if route.choice in ON_MATRICES and not has_matrices(device, route.case.dtype):
        pytest.skip(f"the device has no {route.case.dtype} matrices")
    return route


@pytest.fixture
def unpaced(monkeypatch):
    """For tests that count submissions: after the host stalls, the pacer cuts even tiny calls."""
    monkeypatch.setattr("vk_sdpa.device.queue.SUBMISSION_SECONDS", math.inf)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Puts a Driver under every Device that the test opens, the default one included."""
    driver = Driver()
    monkeypatch.setattr("vk_sdpa.device._kompute.Manager", driver.manager)
    monkeypatch.setattr("vk_sdpa.device.device._shared", {})
    monkeypatch.setenv("VK_SDPA_CACHE", str(tmp_path / "cache"))
    return driver
