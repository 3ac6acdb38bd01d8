"""Devices that can be planned for without being present, as `vk-sdpa explain --device` does.

Only the H100 was read from a real device. The rest rely on others' reports (Khronos' device
profiles, ncnn's and llama.cpp's logs, IREE's target list, makers' data sheets), and their drivers
may differ. A value that no report gave stays at the floor, or follows a related device.
"""

from dataclasses import replace

from vk_sdpa.planning.fragments import MatrixShape
from vk_sdpa.planning.info import DeviceInfo
from vk_sdpa.planning.vendors import XE2, XE3, XE3P
from vk_sdpa.planning.view import BF16, F16

KIB, GIB = 1 << 10, 1 << 30
LARGEST_BINDING = 4 * GIB - 256

_NVIDIA_LAYOUT = (
    ("ROW_SLOTS", 2),
    ("SLOT_ROWS", 0x80),
    ("ELEMENT_SLOTS", 0x11110000),
    ("ELEMENT_COLUMNS", 0x98109810),
    ("LANE_ROWS", 0x42100),
    ("LANE_COLUMNS", 0x42),
    ("LEFT_SOURCES", 0x76543210),
    ("DEPTH_LANES", 4),
    ("RIGHT_SLOTS", 0x76543210),
)
_H100 = DeviceInfo(
    name="NVIDIA H100",
    vendor="nvidia",
    kind="discrete",
    cores=132,
    max_invocations=1024,
    max_shared_bytes=48 * KIB,
    max_binding_bytes=LARGEST_BINDING,
    max_allocation_bytes=4_292_870_144,
    subgroup_size=32,
    max_subgroups=32,
    shares_between_workgroups=True,
    matrices=tuple(MatrixShape(dtype, 16, 16, 16, _NVIDIA_LAYOUT) for dtype in (F16, BF16)),
)
# Shuffles are not used on Qualcomm's own driver, so it has no subgroup size here.
_ADRENO_740 = DeviceInfo(
    name="Adreno (TM) 740",
    vendor="qualcomm",
    architecture="adreno/700",
    max_invocations=1024,
    max_shared_bytes=32 * KIB,
)
_MALI_G715 = DeviceInfo(
    name="Mali-G715",
    vendor="arm",
    max_invocations=512,
    max_shared_bytes=32 * KIB,
    subgroup_size=16,
    max_subgroups=32,
)
# How lanes hold a matrix is learnt only by probing. Without a layout, the matrix route is dropped
# for Intel and AMD here, although the real device may run it.
_XE2 = DeviceInfo(
    name="Intel Arc B580 (Xe2)",
    vendor="intel",
    architecture=XE2,
    kind="discrete",
    cores=20,
    max_invocations=1024,
    max_shared_bytes=48 * KIB,
    max_binding_bytes=GIB - 256,
    subgroup_size=32,
    max_subgroups=32,
    matrices=(MatrixShape(F16, 8, 16, 16),),
)
_XE3 = replace(_XE2, name="Intel Xe3", architecture=XE3, kind="integrated", cores=12)
_RDNA2 = DeviceInfo(
    name="AMD Radeon RX 6900 XT (RDNA2)",
    vendor="amd",
    kind="discrete",
    cores=80,
    max_invocations=1024,
    max_shared_bytes=64 * KIB,
    max_binding_bytes=LARGEST_BINDING,
    max_allocation_bytes=LARGEST_BINDING,
    subgroup_size=64,
    max_subgroups=16,
)

DESCRIBED: dict[str, DeviceInfo] = {
    "floor": DeviceInfo(name="The least that vk_sdpa needs"),
    "adreno-740": _ADRENO_740,
    "adreno-830": replace(_ADRENO_740, name="Adreno (TM) 830", architecture="adreno/800"),
    "adreno-750-turnip": replace(
        _ADRENO_740, name="Turnip Adreno (TM) 750", subgroup_size=128, max_subgroups=8
    ),
    "mali-g715": _MALI_G715,
    "mali-g720": replace(
        _MALI_G715, name="Mali-G720-Immortalis", cores=12, max_invocations=1024, max_subgroups=64
    ),
    "powervr": DeviceInfo(
        name="PowerVR C-Series CXTP-48-1536",
        vendor="imagination",
        max_invocations=1024,
        max_shared_bytes=32 * KIB,
        subgroup_size=128,
        max_subgroups=8,
    ),
    "intel-iris-xe": replace(
        _XE3,
        name="Intel Iris Xe",
        architecture="",
        cores=6,
        max_binding_bytes=LARGEST_BINDING,
        max_allocation_bytes=LARGEST_BINDING,
        matrices=(),
    ),
    "intel-xe2": _XE2,
    "intel-xe3": _XE3,
    "intel-xe3p": replace(_XE3, name="Intel Xe3p", architecture=XE3P),
    "rdna2": _RDNA2,
    "rdna3": replace(
        _RDNA2,
        name="AMD Radeon RX 7800 XT (RDNA3)",
        cores=60,
        matrices=(MatrixShape(F16, 16, 16, 16),),
    ),
    "rtx-4070": replace(
        _H100, name="NVIDIA GeForce RTX 4070", cores=46, matrices=_H100.matrices[:1]
    ),
    "h100": _H100,
    "apple-m1": DeviceInfo(
        name="Apple M1",
        vendor="apple",
        max_invocations=1024,
        max_shared_bytes=32 * KIB,
        max_binding_bytes=LARGEST_BINDING,
        max_allocation_bytes=LARGEST_BINDING,
        subgroup_size=32,
        max_subgroups=32,
    ),
    "raspberry-pi-5": DeviceInfo(
        name="V3D 7.1.7 (Raspberry Pi 5)",
        vendor="broadcom",
        max_invocations=256,
        max_binding_bytes=GIB,
    ),
}
