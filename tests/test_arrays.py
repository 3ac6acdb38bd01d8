"""DeviceArray holds what it was given, and its views agree with numpy's."""

import numpy as np
import pytest

import vk_sdpa
from tests.helpers import assert_same_bits, normal
from tests.layouts import LAYOUTS
from vk_sdpa.planning.view import BOOL, DTYPES, F32


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 0, 3), (2, 3, 1, 2, 3, 37)], ids=str)
def test_every_bit_pattern_comes_back(device, dtype, shape):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == BOOL else 256, (*shape, 4), np.uint8)
    values = bits[..., : dtype.itemsize].copy().view(dtype).reshape(shape)

    array = device.array(values)

    assert (array.shape, array.dtype, array.ndim) == (shape, dtype, len(shape))
    assert_same_bits(array.numpy(), values)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_host_view_can_be_uploaded(device, layout):
    values = normal((2, 3, 5, 7))
    assert_same_bits(device.array(LAYOUTS[layout].lay(values)[1]).numpy(), values)


def test_an_array_is_a_copy(device):
    values = np.ones((2, 4), F32)
    array = device.array(values)
    values[...] = array.numpy()[...] = 2
    assert (array.numpy() == 1).all()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, :, 2],
        lambda x: x[..., None, 1:6:2],
        lambda x: x[::-1, 2:2],
        lambda x: x[:, ::-2, ::-1][1:],
        lambda x: x[1, 2, 3],
        lambda x: x.swapaxes(0, -1),
        lambda x: x.transpose(),
        lambda x: x.transpose(1, 0, 2)[1:, :, :3],
        lambda x: x.reshape(12, 2, -1),
    ],
)
def test_views_agree_with_numpy(device, view):
    values = normal((3, 4, 8))
    assert_same_bits(view(device.array(values)).numpy(), view(values))


def test_a_view_keeps_its_memory_alive(device):
    values = normal((3, 4, 8))
    view = device.array(values)[1]
    others = [device.array(np.zeros_like(values)) for _ in range(3)]
    assert not any(other.buffer is view.buffer for other in others)
    assert_same_bits(view.numpy(), values[1])


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda x: x[3], IndexError),
        (lambda x: x[0, 0, 0, 0], IndexError),
        (lambda x: x[[0, 1]], vk_sdpa.ArgumentTypeError),
        (lambda x: x.swapaxes(0, 1).reshape(-1), vk_sdpa.ArgumentError),
        (lambda x: x.swapaxes(0, 5), vk_sdpa.ArgumentError),
        (lambda x: x.reshape("a"), vk_sdpa.ArgumentTypeError),
        (lambda x: len(x[0, 0, 0]), vk_sdpa.ArgumentTypeError),
        (lambda x: x.broadcast_to((5, 4, 8)), vk_sdpa.ArgumentError),
        (lambda x: x.device.array(np.zeros(3)), vk_sdpa.ArgumentTypeError),
        (lambda x: x.device.empty((2, -1), F32), vk_sdpa.ArgumentError),
    ],
)
def test_an_impossible_view_or_array_is_refused(device, misuse, error):
    with pytest.raises(error):
        misuse(device.empty((3, 4, 8), F32))
