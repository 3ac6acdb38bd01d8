"""Stored programs on the stock runtime: state, traffic, failures and exit."""

import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vk_sdpa
from tests.executorch.models import tensors
from tests.graph import cases
from tests.graph.cases import PROGRAMS
from tests.helpers import assert_close
from vk_sdpa.errors import ArgumentError, DeviceError, ProgramError
from vk_sdpa.executorch import build, register

FORMAT_V1 = PROGRAMS / "format_v1.pte"


def check_step(method, step, dtype=np.float32):
    inputs, expected = step
    assert_close(method.execute(tensors(inputs))[0].numpy(), expected, dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("format_v1", np.float32),
        ("stock_vulkan", np.float32),
        ("stock_vulkan_force_fp16", np.float16),
    ],
)
def test_stored_programs_run_unchanged(device, load_method, name, dtype):
    method = load_method(PROGRAMS / f"{name}.pte")
    before = device.stats["decode"]
    for step in cases.generation():
        check_step(method, step, dtype)
    assert device.stats["decode"] - before >= cases.LENGTHS.count(1)


def test_a_stock_constant_comes_from_the_runtimes_named_data(load_method):
    check_step(load_method(PROGRAMS / "stock_vulkan_constant_mask.pte"), cases.constant_mask_step())


def test_caches_that_start_non_zero_are_honoured(load_method):
    check_step(load_method(PROGRAMS / "primed.pte"), cases.primed_step(position=5))


@pytest.mark.usefixtures("unpaced")
def test_a_decode_step_moves_only_the_new_token(device, load_method):
    method = load_method(PROGRAMS / "gqa_cached.pte")
    for position in (498, 499):
        method.execute(tensors(cases.step_inputs(1, position)))
    q, k, v, _ = inputs = cases.step_inputs(1, 500)

    before = device.stats.copy()
    method.execute(tensors(inputs))
    spent = device.stats - before

    token_bytes, parameter_bytes = q.nbytes + k.nbytes + v.nbytes, 1024
    assert token_bytes <= spent["bytes_uploaded"] <= token_bytes + parameter_bytes
    assert spent["bytes_downloaded"] == q.nbytes
    assert spent["submits"] == spent["decode"] == 1
    assert spent["allocations"] == spent["pipelines"] == spent["recordings"] == 0


def test_each_loaded_method_has_its_own_caches(load_method):
    first, second = load_method(FORMAT_V1), load_method(FORMAT_V1)
    for step in cases.generation():
        check_step(first, step)
        q, k, v, position = step[0]
        second.execute(tensors([q, -k, -v, position]))


def test_caches_are_freed_with_their_method(load_method, monkeypatch):
    alive = weakref.WeakValueDictionary()

    class WatchedCache(vk_sdpa.KVCache):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            alive[id(self)] = self

    monkeypatch.setattr("vk_sdpa.graph.interpreter.KVCache", WatchedCache)
    method = load_method(FORMAT_V1)
    check_step(method, next(cases.generation()))
    assert len(alive) == 1
    del method
    assert len(alive) == 0


def test_a_failure_raises_our_error_and_the_method_carries_on(load_method):
    method = load_method(FORMAT_V1)
    for step in cases.generation():
        with pytest.raises(ArgumentError, match=r"3 token\(s\) at position 14 .* 16 positions"):
            method.execute(tensors(cases.step_inputs(3, 14)))
        check_step(method, step)


def test_the_runtimes_own_failures_pass_through(load_method):
    with pytest.raises(RuntimeError, match="set_inputs"):
        load_method(FORMAT_V1).execute(tensors(cases.step_inputs(cases.MAX_LENGTH + 1, 0)))


def test_a_stock_program_with_other_ops_fails_to_load_and_names_them(load_method):
    with pytest.raises(ProgramError, match=r"aten\.sigmoid\.default.*VkSdpaPartitioner"):
        load_method(PROGRAMS / "stock_vulkan_gated.pte")


def test_another_thread_can_run_a_method(load_method):
    method = load_method(FORMAT_V1)
    with ThreadPoolExecutor(1) as pool:
        for step in cases.generation():
            pool.submit(check_step, method, step).result()


def test_registering_again_is_harmless(load_method):
    register()
    check_step(load_method(FORMAT_V1), next(cases.generation()))


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_SDPA_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "no-compiler"))
    with pytest.raises(DeviceError, match=r"apt install g\+\+"):
        build.import_plugin()
    assert list(tmp_path.iterdir()) == []


def test_the_process_exits_cleanly_after_a_failure_with_a_method_still_loaded():
    script = """
import sys, torch, vk_sdpa.executorch
from executorch.runtime import Runtime
vk_sdpa.executorch.register()
method = Runtime.get().load_program(sys.argv[1]).load_method("forward")
q, kv = torch.ones(1, 1, 8, 64), torch.ones(1, 1, 2, 64)
method.execute([q, kv, kv, torch.tensor([0])])
method.execute([q, kv, kv, torch.tensor([99])])
"""
    done = subprocess.run([sys.executable, "-c", script, FORMAT_V1], capture_output=True, text=True)
    assert done.returncode == 1
    assert "ArgumentError: 1 token(s) at position 99" in done.stderr.splitlines()[-1]
