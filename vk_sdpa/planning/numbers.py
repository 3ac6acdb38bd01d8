"""Integer rounding."""


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def round_up(total: int, step: int) -> int:
    return ceil_div(total, step) * step


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def power_of_two_within(at_most: int) -> int:
    """Zero if there is none."""
    return power_of_two(at_most + 1) // 2


def even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of `total` that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, most))
