"""Objects that are made ahead, while the host would only be waiting for the device."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import is_inference_mode_enabled

Made = TypeVar("Made")


class Spares:
    """A layer usually asks for what the one before it did. A wrong guess is just dropped."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._asked: dict[Callable[..., Any], tuple[Any, ...]] = {}
        self._made: dict[tuple[Any, ...], Any] = {}

    def take(self, make: Callable[..., Made], *arguments: Any) -> Made:
        """`make(*arguments)`, which must depend on nothing else but torch's inference mode."""
        self._asked[make] = arguments
        made: Made | None = self._made.pop((make, arguments, is_inference_mode_enabled()), None)
        return make(*arguments) if made is None else made

    def replace_taken(self) -> None:
        asked = self._asked
        self.clear()
        for make, arguments in asked.items():
            self._made[make, arguments, is_inference_mode_enabled()] = make(*arguments)
