"""Finds the Vulkan devices, describes them, and opens one with the features that kernels use."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from vk_sdpa.errors import ArgumentError, DeviceError
from vk_sdpa.planning.fragments import MatrixShape
from vk_sdpa.planning.info import DeviceInfo, Kind
from vk_sdpa.planning.job import STORAGE_BUFFERS
from vk_sdpa.planning.vendors import architecture_of, vendor_of
from vk_sdpa.planning.view import BF16, F16

if TYPE_CHECKING:
    from vk_sdpa.device._kompute import Manager

INSTALL_A_DRIVER = (
    "Install your GPU's Vulkan driver. On Debian and Ubuntu, `apt install mesa-vulkan-drivers` "
    "covers Intel, AMD and a software device; on macOS, install MoltenVK."
)

VULKAN_1_1 = 1 << 22 | 1 << 12
KINDS: tuple[Kind, ...] = ("other", "integrated", "discrete", "virtual", "software")
GUESSED_CORES = {"discrete": 32, "software": 2}
GRAPHICS_QUEUE, COMPUTE_QUEUE = 1, 2
COMPUTE_STAGE, SHUFFLE_OPERATIONS, SUBGROUP_SCOPE = 0x20, 0x10, 3
COMPONENT_F32, COMPONENT_DTYPES = 1, {0: F16, 1000141000: BF16}
# lavapipe silently ends an invocation's loops after 65,535 iterations. Half is kept in reserve.
LAVAPIPE_LOOPS = 1 << 15


@dataclass(frozen=True, slots=True)
class Feature:
    """An extension, the sType of its feature struct, and the members of that which we need."""

    extension: str
    structure: int
    members: tuple[bool, ...]


PINNED_SUBGROUPS = Feature("VK_EXT_subgroup_size_control", 1000225002, (True, True))
FLOAT16 = Feature("VK_KHR_shader_float16_int8", 1000082000, (True,))
MEMORY_MODEL = Feature("VK_KHR_vulkan_memory_model", 1000211000, (True, True))
MATRICES = Feature("VK_KHR_cooperative_matrix", 1000506000, (True,))
BFLOAT16 = Feature("VK_KHR_shader_bfloat16", 1000141000, (True, False, True))
STATISTICS = Feature("VK_KHR_pipeline_executable_properties", 1000269000, (True,))
FEATURES = (PINNED_SUBGROUPS, FLOAT16, MEMORY_MODEL, MATRICES, BFLOAT16, STATISTICS)
PORTABILITY = "VK_KHR_portability_subset"  # must be enabled wherever it is offered


@dataclass(frozen=True, slots=True)
class Physical:
    info: DeviceInfo
    report: dict[str, Any]
    features: tuple[Feature, ...]

    @property
    def identity(self) -> str:
        """Changes whenever compiled pipelines or their speed might."""
        return f"{self.info.name}, {self.info.driver}"

    def open(self, manager: Manager, pipeline_cache: bytes) -> None:
        if (
            self.report["apiVersion"] < VULKAN_1_1
            or self.report["maxPerStageDescriptorStorageBuffers"] < STORAGE_BUFFERS
        ):
            raise DeviceError(
                f"{self.info.name} is too limited: vk_sdpa needs Vulkan 1.1 and {STORAGE_BUFFERS} "
                "storage buffers. Update its driver, or choose another with VK_SDPA_DEVICE."
            )
        extensions = [feature.extension for feature in self.features] + [PORTABILITY]
        members = {feature.structure: list(feature.members) for feature in self.features}
        family = queue_family(self.report["queueFlags"], self.info.vendor)
        manager.open(self.info.index, family, extensions, members, pipeline_cache)


def queue_family(flags: list[int], vendor: str) -> int:
    """The first that computes. On an H100, one without graphics answers 3 to 12 µs sooner."""
    avoided = GRAPHICS_QUEUE if vendor == "nvidia" else 0
    able = [family for family, can in enumerate(flags) if can & COMPUTE_QUEUE]
    return min(able, key=lambda family: flags[family] & avoided)


def start() -> tuple[Manager, list[Physical]]:
    try:
        kompute = import_module("vk_sdpa.device._kompute")
    except ImportError as error:
        raise DeviceError(
            f"the Vulkan loader could not be loaded ({error}). Install it: `apt install "
            "libvulkan1` on Debian and Ubuntu, or the Vulkan SDK."
        ) from error
    try:
        manager: Manager = kompute.Manager()
        count = manager.count()
    except DeviceError as error:
        raise DeviceError(f"no Vulkan driver was found ({error}). {INSTALL_A_DRIVER}") from error
    if not count:
        raise DeviceError(f"no Vulkan device was found. {INSTALL_A_DRIVER}")
    return manager, [_describe(manager, index) for index in range(count)]


def select(found: list[DeviceInfo], selector: int | str | None) -> DeviceInfo:
    """The best of the devices that `selector` names: real GPUs first, discrete ones before all."""
    text = "" if selector is None else str(selector).strip().lower()
    by_index = [info for info in found if str(info.index) == text]
    by_name = [info for info in found if text in info.name.lower()]
    # A single digit is an index; longer numbers may be a model's, as in "4090".
    is_index = isinstance(selector, int) or (text.isdecimal() and len(text) == 1)
    matches = by_index if by_index or is_index else by_name
    if not matches:
        listed = "; ".join(f"{info.index}: {info.name}" for info in found)
        raise ArgumentError(
            f"no device matches {selector!r}. Give an index or part of a name from: {listed}."
        )
    return min(matches, key=lambda info: get_args(Kind).index(info.kind))


def _describe(manager: Manager, index: int) -> Physical:
    report = manager.describe(index)
    features = tuple(each for each in FEATURES if _offers(manager, index, report, each))
    kind, vendor = KINDS[report["deviceType"]], vendor_of(report["vendorID"])
    if report["driverName"] == "Honeykrisp":  # Mesa's driver for Apple GPUs gives Mesa's own id
        vendor = "apple"
    pins = PINNED_SUBGROUPS in features and report["requiredSubgroupSizeStages"] & COMPUTE_STAGE
    shuffles = (
        (pins or vendor == "apple")  # whose subgroups have one size
        and report["subgroupOperations"] & SHUFFLE_OPERATIONS
        # Some of Qualcomm's own drivers are reported to return garbage from shuffles.
        and not report["driverName"].startswith("Qualcomm")
    )
    has_matrices = shuffles and {FLOAT16, MEMORY_MODEL, MATRICES} <= set(features)
    shares = MEMORY_MODEL in features and PORTABILITY not in report["extensions"]
    cores = report["shaderSMCount"] or report["activeComputeUnitCount"]
    info = DeviceInfo(
        name=report["deviceName"],
        index=index,
        vendor=vendor,
        architecture=architecture_of(vendor, report["deviceName"], report["deviceID"]),
        kind=kind,
        driver=f"{report['driverName']} {report['driverInfo'] or report['driverVersion']}".strip(),
        cores=cores or GUESSED_CORES.get(kind, 8),
        max_invocations=min(
            report["maxComputeWorkGroupInvocations"], report["maxComputeWorkGroupSizeX"]
        ),
        max_shared_bytes=report["maxComputeSharedMemorySize"],
        max_binding_bytes=report["maxStorageBufferRange"] // 256 * 256,
        max_allocation_bytes=report["maxMemoryAllocationSize"],
        max_loop_iterations=LAVAPIPE_LOOPS if vendor == "mesa" else None,
        pins_subgroups=bool(pins),
        subgroup_size=report["subgroupSize"] if shuffles else 0,
        max_subgroups=report["maxComputeWorkgroupSubgroups"],
        shares_between_workgroups=shares,
        matrices=_matrices(manager, index, BFLOAT16 in features) if has_matrices else (),
    )
    return Physical(info, report, features)


def _offers(manager: Manager, index: int, report: dict[str, Any], feature: Feature) -> bool:
    if feature.extension not in report["extensions"]:
        return False
    members = zip(manager.features(index, feature.structure), feature.members, strict=False)
    return all(has for has, needed in members if needed)


def _matrices(manager: Manager, index: int, has_bfloat16: bool) -> tuple[MatrixShape, ...]:
    shapes = [
        MatrixShape(COMPONENT_DTYPES[a], m, n, depth)
        for m, n, depth, a, b, c, result, _, scope in manager.matrix_shapes(index)
        if a == b
        and a in COMPONENT_DTYPES
        and c == result == COMPONENT_F32
        and scope == SUBGROUP_SCOPE
    ]
    return tuple(shape for shape in dict.fromkeys(shapes) if shape.dtype == F16 or has_bfloat16)
