"""The config table, tried on descriptions of devices. Nothing here needs a driver."""

from dataclasses import replace
from itertools import product

import pytest

from vk_sdpa import UnsupportedConfig
from vk_sdpa.bench.suites import MODELS
from vk_sdpa.cases import Case
from vk_sdpa.planning.attention import plan_attention
from vk_sdpa.planning.config import Config
from vk_sdpa.planning.described import DESCRIBED
from vk_sdpa.planning.records import Criteria, facts_of
from vk_sdpa.planning.selection import choose
from vk_sdpa.planning.table import TABLE
from vk_sdpa.planning.vendors import architecture_of

every_device = pytest.mark.parametrize("info", DESCRIBED.values(), ids=DESCRIBED)

# The shapes that oneDNN tests its small tile with.
TINY_SHAPES = [
    "1,4,16x16,6",
    "2,4,16x16,6",
    "1,16,16x16,8",
    "1,32,16x16,16",
    "1,4,1x16,6",
    "1,16,1x8,8",
    "1,32,1x16,16",
    "1,16/4,1x16,16",
]


def choice(shape, info, forced=None):
    return choose(Case.parse(shape).call().problem, info, forced and Config.parse(forced))


def config(shape, info):
    return choice(shape, info).tiling.config


def plan(shape, info, forced=None):
    return plan_attention(Case.parse(shape).call(), info, choice(shape, info, forced))


def of_vendor(vendor):
    found = [info for info in DESCRIBED.values() if info.vendor == vendor]
    assert found
    return found


@pytest.mark.parametrize(
    ("vendor", "variant"),
    [
        ("qualcomm", "tile2"),
        ("arm", "base"),
        ("apple", "base"),
        ("unknown", "base"),
    ],
)
def test_each_vendor_gets_its_decode_variant(vendor, variant):
    for info, shape in product(of_vendor(vendor), ("1,32/8,1x1024,64", "1,24/8,1x4096,128")):
        assert (config(shape, info).route, config(shape, info).variant) == ("decode", variant)


def test_nvidia_decodes_on_matrix_units_or_else_with_the_wide_tile():
    for info, shape in product(of_vendor("nvidia"), ("1,32/8,1x4096,64", "1,24/8,1x4096,128,int8")):
        assert config(shape, info).variant == "matrix"
        assert config(shape, replace(info, matrices=())).variant == "tile2"


def test_nvidia_takes_only_brief_f32_prompts_to_decode():
    h100 = DESCRIBED["h100"]
    for shape in "1,14/2,60x60,64,causal,f32", "1,8/4,30x900,256,causal,f32":
        assert config(shape, h100).route == "decode"
    for shape in "1,14/2,250x250,64,causal,f32", "60,12,20x20,64,f32", "1,1,300x300,64,f32":
        assert config(shape, h100).route == "tiled"
    assert config("1,14/2,60x60,64,causal", h100).route == "matrix"


def test_a_forced_variant_takes_no_sizes_from_another_shaders_row():
    h100, shape = DESCRIBED["h100"], "1,32/8,1x4096,128"
    assert choice(shape, h100, "decode").record.use.variant == "matrix"
    assert choice(shape, h100, "decode:base").record.name == "nvidia-decode"


@every_device
def test_tiny_heads_get_the_small_route(info):
    for shape, suffix in product(TINY_SHAPES, ("", ",causal", ",f32", ",bf16")):
        assert config(shape + suffix, info).route == "small"


@every_device
def test_the_small_rows_shadow_nothing(info, monkeypatch):
    others = "1,16,384x384,16", "1,16,384x384,16,f32", "1,8,512x512,128,bf16", "1,8,1x16,128,f32"
    others += "1,8,4x16,64,bf16", "1,16,1x4096,16"
    before = [config(shape, info) for shape in others]
    monkeypatch.setattr("vk_sdpa.planning.selection.TABLE", [r for r in TABLE if not r.when.tiny])

    assert [config(shape, info) for shape in others] == before
    assert "small" not in {each.route for each in before}


@every_device
def test_no_problem_is_left_without_a_config(info):
    for dim, lengths, dtype in product(
        (1, 6, 33, 72, 129, 200, 320, "576/512"),
        ("1x1", "1x9000", "7x300", "16x16", "40x3", "2000x2000"),
        ("f16", "f32", "bf16", "int8"),
    ):
        chosen = choice(f"2,12/2,{lengths},{dim},{dtype}", info)
        assert chosen.tiling.shared_bytes <= info.max_shared_bytes
        assert chosen.tiling.config.workgroup <= info.max_invocations
        assert chosen.record.evidence


@every_device
def test_split_is_never_chosen_for_decode(info):
    decoding = [case for cases in MODELS.values() for case in cases if case.q_len == 1]
    assert "split" not in {config(str(case), info).route for case in decoding}


def test_adreno_splits_only_the_heads_at_which_tiled_spills():
    for info in of_vendor("qualcomm"):
        routes = [config(f"1,8/2,1024x1024,{dim}", info).route for dim in (64, 128, 256, 512)]
        assert routes == ["tiled", "tiled", "tiled", "split"]


@every_device
@pytest.mark.parametrize("shape", ["1,1,16384x16384,512", "1,8/2,3000x400000,128,f32"])
def test_split_needs_under_256_mib_of_scratch(info, shape):
    assert plan(shape, info, "split").scratch_bytes < 256 << 20


@every_device
def test_decoding_a_long_context_compiles_only_a_handful_of_kernels(info):
    lengths = {1, *(n + extra for n in (1 << p for p in range(15)) for extra in (0, 1)), 32768}
    plans = [plan(f"1,32/8,1x{keys},128", info) for keys in lengths]
    assert len({dispatch.kernel for each in plans for dispatch in each.dispatches}) <= 6


def test_an_architecture_inherits_its_familys_rows():
    problem, xe2 = Case.parse("1,4,16x16,8").call().problem, of_vendor("intel")[0]

    def score(row, device):
        return Criteria(architecture=row).score(
            facts_of(problem, replace(xe2, architecture=device))
        )

    assert score("xe2/xe3", "xe2/xe3") > score("xe2", "xe2/xe3") > 0
    assert score("xe2/xe3", "xe2") is None
    assert score("xe2/xe3", "xe2/xe3p") is None


def test_a_row_that_cannot_run_is_dropped_with_its_reason():
    chosen = choice("1,32/8,2048x2048,128,f32", of_vendor("nvidia")[0])
    dropped = [each for each in chosen.candidates if not each.tiling]

    assert chosen.tiling.config.route == "tiled"
    assert dropped[0] is chosen.candidates[0]
    assert all("f32" in each.objection for each in dropped)


def test_the_earlier_row_wins_a_tie(monkeypatch):
    first, second = (replace(TABLE[0], name=name) for name in ("first", "second"))
    monkeypatch.setattr("vk_sdpa.planning.selection.TABLE", [first, second])
    assert choice("1,4,99x99,64", of_vendor("arm")[0]).record is first


@every_device
def test_an_override_faces_the_same_checks_as_a_row(info):
    with pytest.raises(UnsupportedConfig, match="shared memory"):
        choice("1,4,99x99,64", info, "tiled,block_q=256,block_kv=128")


def test_rows_have_names_of_their_own():
    assert len({record.name for record in TABLE}) == len(TABLE)


def test_nvidia_gives_large_groups_a_kernel_that_reads_k_and_v_once():
    shapes = "64,71/1,1x8192,64", "64,32/2,1x32768,256", "256,64/8,16x512,128"
    for info, shape in product(of_vendor("nvidia"), (*shapes, "8,128/1,16x8192,576/512,bf16")):
        chosen, rows = config(shape, info), Case.parse(shape).call().problem.rows
        assert chosen.route != "decode" or chosen.block_q == rows


@every_device
def test_split_keeps_its_blocks_of_rows_full_however_many_the_keys(info):
    split = plan("1,1,256x1000000,64", info, "split")
    assert len(split.dispatches) < 1000


@pytest.mark.parametrize(
    ("device_id", "architecture"),
    [(0x56A0, ""), (0xE20B, "xe2"), (0xB640, ""), (0xD740, "xe2/xe3"), (0xD750, "xe2/xe3/xe3p")],
)
def test_intel_devices_are_told_apart_by_id(device_id, architecture):
    assert architecture_of("intel", "Intel(R) Graphics", device_id) == architecture
