"""What an error message tells the caller to do gives the result that they meant."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import Case, assert_close
from vk_sdpa import reference

Q, K, V = Case(queries=3, keys=5).inputs()
PADDING = np.array([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
VISIBLE = PADDING[:, None, None, :] == 1


@pytest.mark.parametrize(
    ("mask", "remedy"),
    [
        (PADDING[:, None, None, :], "mask != 0"),
        (VISIBLE[:, 0, 0], "mask[:, None, None, :]"),
        (VISIBLE[:, 0].repeat(3, axis=1), "mask[:, None]"),
    ],
)
def test_a_mask_is_mended_as_its_error_says(mask, remedy):
    with pytest.raises(vk_sdpa.Error) as refusal:
        vk_sdpa.attention(Q, K, V, mask=mask)
    assert remedy in str(refusal.value)

    out = vk_sdpa.attention(Q, K, V, mask=eval(remedy, {"mask": mask}))

    assert_close(out, reference.attention(Q, K, V, mask=VISIBLE), Q.dtype)


def test_a_window_with_minus_one_for_no_bound_is_told_to_use_none():
    with pytest.raises(vk_sdpa.ArgumentError, match="None for no bound"):
        vk_sdpa.attention(Q, K, V, window=(-1, 0))
