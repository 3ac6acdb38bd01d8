"""A layer's step starts on a guess. A wrong or failed guess must leave no trace."""

import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import vk_sdpa
from tests.helpers import assert_close
from tests.injection import DEVICE_LOST, OUT_OF_DEVICE_MEMORY
from tests.transformers.models import WINDOW, calls, tiny
from vk_sdpa import reference
from vk_sdpa.device.memory import Place
from vk_sdpa.device.workspace import Workspace
from vk_sdpa.transformers import VulkanCache
from vk_sdpa.transformers.attention import vulkan_attention
from vk_sdpa.transformers.layer_store import LayerStore

pytestmark = pytest.mark.usefixtures("unpaced")


@pytest.fixture(autouse=True, params=["bytes", "tensors"])
def way(request, monkeypatch):
    """How a step's inputs are copied."""
    if request.param == "tensors":
        monkeypatch.setattr("vk_sdpa.transformers.snapshot.MAX_BYTES", 0)
        monkeypatch.setattr("vk_sdpa.transformers.layer_store.slot_at", lambda *_: None)
    return request.param


@pytest.fixture(autouse=True, params=["host", "kernel"])
def host_appends(request, monkeypatch, device):
    if request.param == "kernel":
        monkeypatch.setattr(LayerStore, "write", lambda *_: False)
    elif not device.queue.memory.inbox_is_ample:
        pytest.skip("the host can reach too little of this device's memory")
    return request.param == "host"


def changed(x, name, change):
    return change[name](x) if name in (change or ()) else x


class Layer:
    """It has taken enough steps to guess the next."""

    def __init__(self, **settings):
        self.cache = VulkanCache(tiny("llama").config, **settings)
        self.stats = vk_sdpa.default_device().stats
        self.k, self.v = torch.randn(2, 2, 2, 40, 16).half().float()
        self.cache.update(self.k, self.v, 0)
        for _ in range(4):
            self.step()

    def add(self, factor=1.0, tokens=1, change=None):
        k, v = torch.randn(2, 2, 2, tokens, 16).half().float()
        self.k, self.v = torch.cat([self.k, k], 2), torch.cat([self.v, v], 2)
        return self.cache.update(changed(k, "k", change), changed(v * factor, "v", change), 0)

    @torch.no_grad()
    def step(self, entries=None, q_shape=(2, 4, 1, 16), change=None, **options):
        """Checks the result, and returns the number of submissions."""
        q, before = torch.randn(q_shape), self.stats["submits"]
        given = changed(q, "q", change), *(entries or self.add())
        out, _ = vulkan_attention(torch.nn.Module(), *given, **options)
        arrays = (x.numpy() for x in (q, self.k, self.v))
        expected = reference.attention(*arrays, scale=options.get("scaling"))
        assert_close(out.transpose(1, 2).numpy(), expected, self.cache.layers[0].store.keys.dtype)
        return self.stats["submits"] - before


def test_a_right_guess_is_the_only_run_and_a_wrong_one_is_run_again():
    layer = Layer()
    before = calls(layer.stats)
    assert [layer.step(), layer.step(scaling=3.0)] == [1, 2]
    assert calls(layer.stats) == before + 2


@pytest.mark.parametrize(
    ("shape", "passes_as"),
    [
        ((1, 4, 1, 16), "tensors"),
        ((2, 2, 2, 16), "bytes"),
        ((2, 8, 1, 16), ""),
        ((2, 4, 3, 16), ""),
    ],
)
def test_a_query_of_another_shape_is_no_part_of_a_guess(way, shape, passes_as):
    """One that torch can broadcast, or that has the same size, is found out after the guess."""
    layer = Layer()
    assert layer.step(q_shape=shape, is_causal=False) == 1 + (way == passes_as)
    assert layer.cache.get_seq_length() == 45


def test_torch_copies_no_small_token(way, monkeypatch):
    layer, copy, copies = Layer(), torch._foreach_copy_, []
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: copies.append(copy(*lists)))
    assert layer.step() == 1
    assert len(copies) == (way == "tensors")


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


def negated_lazily(x):
    return torch._neg_view(-x)


def amid_others(x):
    return torch.stack([x + 1, x, x + 2])[1]


@pytest.mark.parametrize("disguise", [with_gaps, negated_lazily, amid_others, torch.nn.Parameter])
@pytest.mark.parametrize("which", ["q", "k", "v"])
@torch.no_grad()
def test_a_tensor_counts_by_its_values_and_not_by_its_memory(disguise, which):
    layer = Layer()
    for _ in range(3):
        layer.step(layer.add(change={which: disguise}), change={which: disguise})


def test_the_caller_may_reuse_a_token_before_attention():
    layer, given = Layer(), []
    entries = layer.add(change=dict.fromkeys("kv", lambda x: given.append(x) or x))
    for x in given:
        x.zero_()
    assert layer.step(entries) == 1


def test_one_token_is_not_guessed_to_be_several():
    layer = Layer()
    for _ in range(2):
        layer.step(layer.add(tokens=3), q_shape=(2, 4, 3, 16), is_causal=False)
    assert layer.step() == 1


@pytest.mark.parametrize("options", [{"scaling": 3.0}, {"sinks": torch.full((4,), -torch.inf)}])
def test_a_second_reader_is_not_guessed_and_spoils_no_guess(options):
    """As a layer that shares another's keys."""
    layer = Layer()
    for _ in range(3):
        entries = layer.add()
        assert [layer.step(entries), layer.step(entries, **options)] == [1, 1]


@pytest.mark.filterwarnings("ignore::vk_sdpa.PerformanceWarning")
@pytest.mark.parametrize("is_new", [True, False])
def test_no_guess_passes_over_an_edit(is_new):
    layer = Layer()
    held = layer.cache.layers[0]
    entries = layer.add() if is_new else (held.keys, held.values)
    entries[1].mul_(0)
    with pytest.raises(vk_sdpa.ArgumentError, match="edited in place"):
        layer.step(entries)


@torch.no_grad()
def test_a_tracer_at_the_first_guess_is_refused_and_spoils_no_later_step(device, host_appends):
    """Tensors that were first made under it would be copies, and not the device's memory."""
    layer = Layer()
    device.queue.memory.release_spares()
    entries = layer.add()
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="make_fx"):
        make_fx(lambda q: vulkan_attention(None, q, *entries)[0])(torch.randn(2, 4, 1, 16))
    if not host_appends:  # the token was refused along with its query
        layer.k, layer.v = layer.k[:, :, :-1], layer.v[:, :, :-1]
    for _ in range(3):
        layer.step()


@pytest.mark.parametrize("pre_dispatch", [False, True])
@torch.no_grad()
def test_a_right_guess_is_still_refused_under_a_tracer(pre_dispatch):
    entries = Layer().add()
    trace = make_fx(lambda q: vulkan_attention(None, q, *entries)[0], pre_dispatch=pre_dispatch)
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="make_fx"):
        trace(torch.randn(2, 4, 1, 16))


@pytest.mark.parametrize(
    "trace",
    [
        lambda f, x: make_fx(f)(x),
        lambda f, x: make_fx(f, pre_dispatch=True)(x),
        lambda f, x: torch.jit.trace(f, x),
    ],
    ids=["make_fx", "pre-dispatch", "jit"],
)
@pytest.mark.filterwarnings("ignore")
def test_a_tracer_cannot_take_a_download_for_a_constant(trace):
    cache = Layer().cache
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="make_fx"):
        trace(lambda k: cache.update(k, k, 0)[0].sum(), torch.randn(2, 2, 1, 16))


@pytest.mark.parametrize("which", ["q", "k", "v"])
def test_a_tensor_with_too_few_axes_is_refused(which):
    layer, flat = Layer(), {which: lambda x: x.reshape(2, -1)}
    with pytest.raises(vk_sdpa.ArgumentError, match=f"{which} is \\(2, .*four axes"):
        layer.step(layer.add(change=flat), change=flat)


@torch.no_grad()
def test_views_that_have_no_memory_are_refused():
    cache = Layer().cache

    def step(fused):
        q, k, v = (part.view(2, -1, 1, 16) for part in fused.split([128, 64, 64]))
        return vulkan_attention(None, q, *cache.update(k, v, 0))[0]

    with pytest.raises(vk_sdpa.ArgumentTypeError, match="functionalize"):
        torch.func.functionalize(step)(torch.randn(256))


@pytest.mark.filterwarnings("ignore:.*quantize")
@torch.no_grad()
def test_a_quantized_token_is_refused():
    layer = Layer()
    entries = layer.add(change={"k": lambda k: torch.quantize_per_tensor(k, 0.1, 0, torch.qint8)})
    with pytest.raises(vk_sdpa.ArgumentTypeError, match="dense torch tensor"):
        layer.step(entries)


def test_a_guess_does_not_search_for_its_recording(monkeypatch):
    layer = Layer()
    monkeypatch.setattr(Workspace, "recording_key", lambda *_: pytest.fail("searched"))
    assert layer.step() == 1


@torch.no_grad()
def test_a_guess_that_was_wrong_is_not_made_again(device):
    """A call that names no window needs a copy, once its layer holds more than the window."""
    cache, submits = VulkanCache(tiny("qwen2").config), []
    q, k = torch.randn(2, 4, 1, 16), torch.randn(2, 2, 1, 16)
    for _ in range(WINDOW + 3):
        before = device.stats["submits"]
        vulkan_attention(torch.nn.Module(), q, *cache.update(k, k, 0))
        submits.append(device.stats["submits"] - before)
    assert submits[WINDOW] - 1 == submits[WINDOW + 1] == submits[WINDOW + 2]


def test_a_guess_does_not_outlast_the_devices_plans(device):
    layer = Layer()
    plan = device.last_plan
    device.plans.clear()  # as tuning does
    layer.step()
    assert device.last_plan is not plan


def test_a_guess_follows_other_work_that_shares_its_buffers():
    layer, x = Layer(), torch.randn(1, 2, 30, 16)
    for _ in range(3):
        entries = layer.add()
        assert_close(vk_sdpa.attention(x, x, x), reference.attention(x, x, x), "float32")
        layer.step(entries)


def test_a_guess_keeps_no_buffer_that_the_device_has_released(device):
    layer = Layer()
    buffers = [weakref.ref(x) for x in device.queue.memory.buffers if x.place is Place.HOST]
    device.queue.memory.release_spares()
    assert buffers
    assert not any(buffer() for buffer in buffers)
    assert layer.step() == 1


def test_steps_are_right_across_buckets_and_new_stores():
    layer = Layer()
    submits = [layer.step() for _ in range(230)]
    assert submits.count(1) > 220


def test_a_call_that_is_refused_after_its_guess_began_can_be_made_again():
    layer = Layer()
    entries, before = layer.add(), layer.stats["submits"]
    with pytest.raises(vk_sdpa.ArgumentError, match="dropout"):
        layer.step(entries, dropout=0.5)
    assert layer.stats["submits"] == before + 1
    assert layer.step(entries) == 1


def test_ctrl_c_after_a_right_guess_does_not_add_its_token_twice(monkeypatch):
    layer, repeat_step = Layer(), LayerStore.repeat_step

    def interrupted(*arguments):
        assert repeat_step(*arguments) is not None
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(LayerStore, "repeat_step", interrupted)
        with pytest.raises(KeyboardInterrupt):
            layer.step()
    layer.step()
    assert layer.cache.get_seq_length() == 46


def test_a_guessed_step_is_still_refused_what_the_cache_cannot_hold():
    layer = Layer(dtype="float16")
    with pytest.raises(vk_sdpa.ArgumentError, match="Nothing was appended"):
        layer.step(layer.add(1e9))
    assert layer.cache.get_seq_length() == 44


@pytest.mark.parametrize("call", ["submit", "wait"])
def test_a_guess_that_runs_out_of_memory_is_run_again(driver, call):
    layer = Layer()
    before = driver.calls["submit"]
    driver.inject(call, OUT_OF_DEVICE_MEMORY)
    layer.step()
    assert driver.calls["submit"] == before + 2


def test_a_guess_that_the_driver_drops_is_noticed_and_can_be_made_again(driver):
    layer = Layer()
    entries = layer.add()
    driver.inject("submit", lambda: None)
    with pytest.raises(vk_sdpa.DeviceError, match="dropped the work"):
        layer.step(entries)
    assert layer.step(entries) == 1


def test_a_guess_that_cannot_allocate_tries_again(driver):
    layer = Layer()
    vk_sdpa.default_device().queue.memory.release_spares()
    driver.inject("tensor", OUT_OF_DEVICE_MEMORY)
    assert layer.step() == 1


@pytest.mark.parametrize(("call", "dropout"), [("submit", 0), ("wait", 0), ("wait", 0.5)])
def test_a_device_that_is_lost_under_a_guess_says_so(driver, call, dropout):
    layer = Layer()
    driver.inject(call, DEVICE_LOST)
    for given in dropout, 0:
        with pytest.raises(vk_sdpa.DeviceLost, match="Make those again"):
            layer.step(dropout=given)
