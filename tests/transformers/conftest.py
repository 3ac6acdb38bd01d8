import pytest


def pytest_collect_file():
    """In a hook, because a skip on import is a crash when this folder is named to pytest."""
    for module in ("torch", "transformers"):
        pytest.importorskip(module, reason="needs the transformers extra")


@pytest.fixture(autouse=True)
def _fresh_backend():
    import torch

    from vk_sdpa.transformers import register
    from vk_sdpa.transformers.notices import warn_once

    register()
    warn_once.cache_clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _one_torch_thread():
    """Idle torch threads spin, and take cores from a software driver."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
