"""Which device is chosen, and what is said when there is none."""

import sys

import pytest

import vk_sdpa
from tests.helpers import Case, assert_attention, run_python
from vk_sdpa import DeviceInfo
from vk_sdpa.device.driver import queue_family, select

FOUND = [
    DeviceInfo(index=0, name="llvmpipe (LLVM 15.0.6, 256 bits)", kind="software"),
    DeviceInfo(index=1, name="Intel(R) Iris(R) Xe Graphics", kind="integrated"),
    DeviceInfo(index=2, name="NVIDIA GeForce RTX 4090", kind="discrete"),
    DeviceInfo(index=3, name="Intel(R) Arc(tm) A770 Graphics", kind="discrete"),
]


@pytest.mark.parametrize(("count", "best"), [(1, 0), (2, 1), (4, 2)])
def test_the_best_real_gpu_is_the_default(count, best):
    assert select(FOUND[:count], None).index == best


@pytest.mark.parametrize(
    ("selector", "index"),
    [(0, 0), (3, 3), ("1", 1), ("LLVMpipe", 0), (" iris ", 1), ("intel", 3), ("4090", 2)],
)
def test_a_selector_is_an_index_or_part_of_a_name(selector, index):
    assert select(FOUND, selector).index == index


@pytest.mark.parametrize("selector", [4, -1, "4", 4090, "Radeon"])
def test_a_selector_that_matches_nothing_lists_the_devices(selector):
    with pytest.raises(vk_sdpa.ArgumentError, match=r"0: llvmpipe.*2: NVIDIA GeForce RTX 4090"):
        select(FOUND, selector)


def test_the_environment_chooses_unless_the_caller_does(device, monkeypatch):
    monkeypatch.setenv("VK_SDPA_DEVICE", "no such GPU")
    with pytest.raises(vk_sdpa.ArgumentError, match="no such GPU"):
        vk_sdpa.Device()
    with vk_sdpa.Device(device.info.name) as chosen:
        assert chosen.info == device.info


def test_a_call_takes_an_index_from_the_listed_devices(device):
    listed = vk_sdpa.devices()[device.info.index]
    inputs = Case(queries=8, keys=8).inputs()

    assert_attention(vk_sdpa.attention(*inputs, device=listed.index), *inputs)

    assert vk_sdpa.default_device(listed.index).last_plan.device_name == listed.name


def test_falling_back_to_software_is_said_once(on_gpu):
    script = """
        import warnings, vk_sdpa
        warnings.simplefilter("always")
        vk_sdpa.Device(), vk_sdpa.Device()
    """
    assert run_python(script).stderr.count("software Vulkan driver") == (0 if on_gpu else 1)


def test_without_a_driver_the_error_says_what_to_install(tmp_path):
    script = """
        import vk_sdpa
        try:
            vk_sdpa.Device()
        except vk_sdpa.DeviceError as error:
            print(error)
    """
    nowhere = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(tmp_path / "none.json"))
    assert "apt install mesa-vulkan-drivers" in run_python(script, **nowhere).stdout


def test_without_a_loader_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "vk_sdpa.device._kompute", None)  # importing it then fails
    with pytest.raises(vk_sdpa.DeviceError, match="apt install libvulkan1"):
        vk_sdpa.devices()


@pytest.mark.parametrize(
    ("flags", "vendor", "family"),
    [
        ([0xF, 0xC, 0xE], "nvidia", 2),
        ([0xF, 0xC], "nvidia", 0),
        ([0xF, 0xE], "amd", 0),
        ([0x1, 0x3], "arm", 1),
    ],
)
def test_the_queue_computes_and_on_nvidia_avoids_graphics(flags, vendor, family):
    assert queue_family(flags, vendor) == family
