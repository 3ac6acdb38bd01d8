"""Writes a buffer twice with no barrier between, which synchronization validation must report."""

from vk_sdpa.device import driver
from vk_sdpa.device.memory import DEVICE_LOCAL

manager, (physical,) = driver.start()
physical.open(manager, b"")
span = manager.tensor(16, DEVICE_LOCAL), 0, 16
sequence = manager.sequence(0)
sequence.fill(span, 1)
sequence.fill(span, 2)
sequence.submit()
sequence.wait(0)
