from dataclasses import fields, replace

import pytest

from tilewright.errors import TargetError
from tilewright.runtime import gpu as drivers
from tilewright.runtime.gpu.driver import Limits
from tilewright.target import parse_target
from tilewright.target.options import GPU_TAGS
from tilewright.target.parse import check_present

T4 = Limits(
    "cuda", "Tesla T4", "sm_75", 32, 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), 65536, 512, 40, True
)
MI50 = Limits("rocm", "MI50", "gfx906", 64, 1024, (1024,) * 3, (2**31 - 1,) * 3, 65536, 512, 60, True)
M1 = Limits("metal", "Apple M1", "", 32, 1024, (1024,) * 3, (2**31 - 1,) * 3, 32768, 31, 7, False)


@pytest.fixture(autouse=True)
def plugged(monkeypatch):
    """The devices of this machine: none, until a test adds some."""
    devices = []

    def find_devices(kind):
        if found := [device for device in devices if device.kind == kind]:
            return found
        raise TargetError(f"no {kind} driver here.")

    monkeypatch.setattr(drivers, "find_devices", find_devices)
    return devices


@pytest.mark.parametrize(
    ("text", "device", "shared_kib", "warp"),
    [
        ("nvidia/nvidia-t4", "cuda/sm_75/40 units", 64, 32),
        ("nvidia/nvidia-a100", "cuda/sm_80/108 units", 163, 32),
        ("nvidia/nvidia-h100", "cuda/sm_90/132 units", 227, 32),
        ("cuda -arch=sm_90a", "cuda/sm_90/132 units", 227, 32),
        ("cuda -mcpu=sm_86 -num-cores=68", "cuda/sm_86/68 units", 99, 32),
        ("rocm -mcpu=gfx803", "rocm/gfx803/36 units", 64, 64),
        ("rocm -mcpu=gfx1100", "rocm/gfx1100/48 units", 64, 32),
        ("rocm -mcpu=gfx950", "rocm/gfx950/256 units", 160, 64),
        ("rocm -mcpu=gfx1010", "rocm/gfx1010/40 units", 64, 32),
        ("rocm -mcpu=gfx90c", "rocm/gfx90c/104 units", 64, 64),
        ("apple/m1-gpu", "metal/Apple M1", 32, 32),
        ("amd/radeon-pro-5500m", "metal/AMD Radeon Pro 5500M", 32, 32),
    ],
)
def test_a_named_gpu_needs_no_driver(text, device, shared_kib, warp, monkeypatch):
    monkeypatch.setattr(drivers, "find_devices", None)
    gpu = parse_target(text, threads=4)
    assert (gpu.device, gpu.shared_bytes >> 10, gpu.warp, gpu.threads) == (device, shared_kib, warp, 1)
    assert parse_target(gpu) == gpu


@pytest.mark.parametrize(
    ("limits", "tag"),
    [(T4, "nvidia/nvidia-t4"), (T4, "cuda -arch=sm_75"), (MI50, "rocm -mcpu=gfx906"), (M1, "apple/m1-gpu")],
)
def test_a_device_and_its_tag_share_records(limits, tag, plugged):
    plugged.append(limits)
    assert parse_target(limits.kind).device == parse_target(tag).device
    check_present(parse_target(tag))


def test_a_bare_kind_takes_the_limits_of_the_numbered_device(plugged):
    future = replace(T4, name="Future", arch="sm_130", shared_bytes=300 << 10)
    plugged += [T4, future]
    gpu = parse_target("cuda -device-index=1")
    assert all(getattr(gpu, field.name) == getattr(future, field.name) for field in fields(Limits))
    assert gpu.index == 1 and gpu.unit_shared_bytes >= gpu.shared_bytes
    with pytest.raises(TargetError, match=r"0 \(Tesla T4\), 1 \(Future\)"):
        parse_target("cuda -device-index=2")


def test_an_amd_chip_that_no_table_has_takes_its_limits_from_the_device(plugged):
    plugged.append(replace(MI50, arch="gfx1250", warp=32, units=7, shared_bytes=320 << 10))
    gpu = parse_target("rocm")
    assert (gpu.device, gpu.warp, gpu.shared_bytes) == ("rocm/gfx1250/7 units", 32, 320 << 10)


def test_portable_kinds_with_no_device_are_conservative():
    metal, opencl = parse_target("metal"), parse_target({"kind": "opencl"})
    assert (metal.shared_bytes, metal.max_arguments, metal.float64) == (32768, 31, False)
    assert (opencl.max_threads, opencl.warp, opencl.float64) == (256, 1, False)


def test_tvms_spellings_narrow_the_limits():
    text = (
        "rocm -keys=rocm,gpu -max_num_threads=256 -max_shared_memory_per_block=49152 "
        "-max_threads_per_block=512 "
        "-mcpu=gfx906 -mtriple=amdgcn-amd-amdhsa-hcc -thread_warp_size=64 -code-object-version=4 -host=llvm"
    )
    gpu = parse_target(text)
    assert (gpu.max_threads, gpu.max_block, gpu.shared_bytes, gpu.code_object) == (256, (256,) * 3, 49152, 4)
    as_dict = {"kind": "cuda", "tag": "nvidia/nvidia-a10", "max_function_args": 9, "host": {"kind": "llvm"}}
    assert parse_target(as_dict) == replace(parse_target("nvidia/nvidia-a10"), max_arguments=9)


def test_the_flag_of_old_code_objects_is_accepted_with_a_warning():
    with pytest.warns(UserWarning, match="code object is of version 5"):
        assert parse_target("rocm -mcpu=gfx803 -mattr=-code-object-v3") == parse_target("rocm -mcpu=gfx803")


def test_a_restricted_tag_has_fewer_threads():
    assert [parse_target(f"apple/m1-gpu{x}").max_threads for x in ("", "-restricted")] == [1024, 256]


def test_every_tag_is_usable_or_too_old():
    for tag, card in GPU_TAGS.items():
        if card.arch in ("sm_53", "sm_60", "sm_61", "sm_70"):
            with pytest.raises(TargetError, match="sm_75 and later"):
                parse_target(tag)
        else:
            assert parse_target(tag).units == card.units


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cuda", r"(?s)no cuda driver.*-arch=sm_80, or a tag"),
        ("rocm", "-mcpu=gfx906"),
        ("cuda -arch=sm_61", "too old.*sm_75 and later"),
        ("cuda -arch=sm_99", "Choose from: sm_75, sm_80"),
        ("rocm -mcpu=gfx9999", "Choose from: gfx803, gfx906, .*any other from gfx8 on"),
        ("rocm -mcpu=gfx701", "unknown rocm processor"),
        ("rocm -mcpu=gfx803 -code-object-version=3", "-code-object-version from: 4, 5, 6"),
        ("rocm -mcpu=gfx803 -mattr=+xnack", "Remove the option"),
        ("rocm -mcpu=gfx803 -mtriple=x86_64-linux-gnu", "amdgcn-amd-amdhsa"),
        ("apple/m1-gpu -max_shared_memory_per_block=49152", "Give 32768 or less"),
        ("metal -arch=sm_80", "unknown metal option 'arch'"),
        ("opencl -device-index=-1", "0 or more"),
        ("nvidia/nvidia-t44", "Did you mean 'nvidia/nvidia-t4'"),
    ],
)
def test_a_bad_gpu_target_is_explained(text, message):
    with pytest.raises(TargetError, match=message):
        parse_target(text)


def test_another_device_than_the_targets_is_not_measured_on(plugged):
    plugged += [T4, M1]
    for target, message in [
        ("nvidia/nvidia-a100", "is sm_80, but cuda device 0 here is Tesla T4 sm_75"),
        ("apple/m2-gpu", "here is Apple M1"),
        ("rocm -mcpu=gfx906", "no rocm driver"),
    ]:
        with pytest.raises(TargetError, match=message):
            check_present(parse_target(target))
