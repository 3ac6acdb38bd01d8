"""A route and its tiling, as tables, tuning files and `config=` spell them."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

from vk_sdpa.errors import ArgumentError

VARIANTS: dict[str, tuple[str, ...]] = {
    "decode": ("base", "tile2", "non_gqa", "matrix"),
    "tiled": (),
    "matrix": (),
    "small": (),
    "split": (),
}
MAX_FIELD = 1 << 16


@dataclass(frozen=True, slots=True)
class Config:
    """The route chooses each field that is None."""

    route: str
    variant: str | None = None
    workgroup: int | None = None  # invocations
    block_q: int | None = None  # rows per workgroup (per team, in small)
    block_kv: int | None = None  # keys per step
    block_v: int | None = None  # result channels per workgroup
    block_d: int | None = None  # channels staged at once; in matrix, those of q in registers
    team: int | None = None  # invocations that share a key or a row
    matrix_n: int | None = None  # which of the device's matrix shapes
    fill: int | None = None  # keys are sliced until each core has this many workgroups

    @classmethod
    def parse(cls, text: str) -> Config:
        choice, *settings = (part.strip() for part in text.split(","))
        route, _, variant = choice.partition(":")
        if route not in VARIANTS or (variant and variant not in VARIANTS[route]):
            known = [
                f"{r}:{v}" if v else r for r, variants in VARIANTS.items() for v in ("", *variants)
            ]
            raise ArgumentError(f"config {text!r} names no kernel. Use one of {', '.join(known)}.")
        sizes = {}
        for setting in settings:
            name, _, value = (part.strip() for part in setting.partition("="))
            if name not in SIZES or not value.isdecimal() or not 0 < int(value[:9]) <= MAX_FIELD:
                raise ArgumentError(
                    f"{setting!r} in config {text!r} is not a setting. Write name=number, with a "
                    f"number from 1 to {MAX_FIELD} and one of the names {', '.join(SIZES)}."
                )
            sizes[name] = int(value)
        return cls(route, variant or None, **sizes)

    @property
    def sizes(self) -> dict[str, int]:
        """The fields that are set."""
        return {name: value for name in SIZES if (value := getattr(self, name)) is not None}

    def shares_shader(self, other: Config) -> bool:
        """If so, its sizes suit the other too. With no variant it stands for the whole route."""
        same_units = (self.variant == "matrix") == (other.variant == "matrix")
        return self.route == other.route and (same_units or not self.variant)

    def over(self, defaults: Config) -> Config:
        """This config, with the fields that it leaves open taken from `defaults`."""
        return replace(defaults, variant=self.variant or defaults.variant, **self.sizes)  # type: ignore[arg-type]

    def __str__(self) -> str:
        choice = f"{self.route}:{self.variant}" if self.variant else self.route
        return ",".join([choice, *(f"{name}={value}" for name, value in self.sizes.items())])


SIZES = tuple(field.name for field in fields(Config))[2:]
