"""The real binding, with a place to put the faults of a bad driver."""

import json
from collections import Counter

from vk_sdpa.device._kompute import Manager
from vk_sdpa.errors import from_vulkan
from vk_sdpa.planning.job import SPIRV

OUT_OF_DEVICE_MEMORY, DEVICE_LOST, UNKNOWN_ERROR = -2, -4, -13
HEAD_DIM = json.loads((SPIRV / "manifest.json").read_text())["constants"]["HEAD_DIM"]


class Driver:
    """Counts and replaces calls: `tensor`, `algorithm`, `sequence`, `event`, `submit`, `wait`."""

    def __init__(self):
        self.calls = Counter()
        self.grids = []  # the workgroups of each recorded dispatch
        self.miscompiled = self.refused = ()  # shaders, by how their names start
        self._faults = {}

    def manager(self):
        return _Manager(self, Manager())

    def inject(self, call, fault, *, after=0, times=1):
        """`fault` is a VkResult to raise, or a function to call in place of the real one."""
        first = self.calls[call] + after
        self._faults[call] = range(first, first + times), fault

    def heal(self):
        self._faults.clear()

    def call(self, name, real, *arguments):
        when, fault = self._faults.get(name, ((), None))
        self.calls[name] += 1
        if self.calls[name] - 1 not in when:
            return real(*arguments)
        if callable(fault):
            return fault()
        raise from_vulkan(fault, f"injected into {name}")


class _Wrapper:
    def __init__(self, driver, real):
        self._driver, self._real = driver, real

    def __getattr__(self, name):
        return getattr(self._real, name)


class _Manager(_Wrapper):
    def tensor(self, *arguments):
        return self._driver.call("tensor", self._real.tensor, *arguments)

    def sequence(self, *arguments):
        real = self._driver.call("sequence", self._real.sequence, *arguments)
        return _Sequence(self._driver, real)

    def algorithm(self, spirv, constants, *others):
        if _belongs(spirv, self._driver.refused):
            raise from_vulkan(UNKNOWN_ERROR, "injected into the compiler")
        if _belongs(spirv, self._driver.miscompiled):
            constants[HEAD_DIM] -= 1  # the scores then miss a channel, and still look plausible
        return self._driver.call("algorithm", self._real.algorithm, spirv, constants, *others)


class _Sequence(_Wrapper):
    def dispatch(self, algorithm, bindings, groups, *others):
        self._driver.grids.append(groups)
        self._real.dispatch(algorithm, bindings, groups, *others)

    def end_with_event(self):
        self._driver.call("event", self._real.end_with_event)

    def submit(self):
        self._driver.call("submit", self._real.submit)

    def wait(self, *arguments):
        has_ended = self._real.wait(*arguments)  # even a lost device has stopped working by then
        self._driver.call("wait", lambda: None)
        return has_ended


def _belongs(spirv, shaders):
    return any(spirv == path.read_bytes() for s in shaders for path in SPIRV.glob(f"{s}*.spv"))
