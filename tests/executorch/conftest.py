import pytest


def pytest_collect_file():
    pytest.importorskip("executorch.runtime", reason="needs the executorch extra")


@pytest.fixture(scope="session")
def load_method():
    """Loads a path or bytes on the stock runtime, with our backend registered."""
    from executorch.runtime import Runtime

    from vk_sdpa.executorch import register

    register()
    in_use = []  # the runtime reads a program's bytes in place, and a Method does not hold them

    def load_method(program):
        in_use.append(program)
        return Runtime.get().load_program(program).load_method("forward")

    return load_method
