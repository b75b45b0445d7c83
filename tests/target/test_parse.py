import llvmlite.binding as llvm
import pytest

from tilewright.errors import InputError, TargetError
from tilewright.runtime import default_threads
from tilewright.runtime.host import check_host
from tilewright.target import known_cpus, parse_target
from tilewright.target.cpu import BUNDLES, INSTRUCTION_SETS, PASSED_ON
from tilewright.target.known_cpus import CHIPS


def test_the_host_can_run_its_own_target():
    cpu = parse_target()
    check_host(cpu.triple, cpu.required_features)
    assert cpu == parse_target("LLVM") == parse_target("llvm -mcpu=native")
    assert cpu.threads == default_threads()
    assert 0 < cpu.l1 <= cpu.l2


@pytest.mark.parametrize(
    ("name", "device", "vectors"),
    [
        ("x86-64", "x86_64/x86-64/sse", (16, 16, 1)),
        ("sandybridge", "x86_64/sandybridge/avx", (32, 16, 1)),
        ("haswell", "x86_64/haswell/avx2", (32, 16, 2)),
        ("cascadelake", "x86_64/cascadelake/avx512", (64, 32, 2)),
        ("znver4", "x86_64/znver4/avx512", (64, 32, 1)),
        ("znver4 -mattr=-avx512f", "x86_64/znver4/avx2", (32, 16, 2)),
        ("haswell -mattr=+avx512vl", "x86_64/haswell/avx512", (64, 32, 1)),
        ("apple-m1", "aarch64/apple-m1/neon", (16, 32, 4)),
        ("generic -mtriple=arm64-linux-gnu -mattr=+v8.2a,+dotprod", "aarch64/generic/neon", (16, 32, 2)),
    ],
)
def test_vectors_follow_the_name_and_attributes(name, device, vectors):
    cpu = parse_target(f"llvm -mcpu={name}")
    assert cpu.device == device
    assert (cpu.vector_bytes, cpu.vector_registers, cpu.fma_per_cycle) == vectors


def test_flags_and_json_say_the_same():
    cpu = parse_target("llvm -mcpu=haswell -mattr=+gfni,-fma -num-cores=4")
    assert cpu == parse_target("CPU --mcpu haswell --mattr=gfni --mattr=-fma --num-cores=4")
    assert cpu == parse_target(
        '{"kind": "llvm", "mcpu": "haswell", "mattr": ["+gfni", "-fma"], "num-cores": 4}'
    )
    assert cpu.threads == 4


def test_the_threads_argument_wins():
    cpu = parse_target("llvm -num-cores=4", threads=3)
    assert (cpu.threads, parse_target(cpu).threads, parse_target(cpu, 5).threads) == (3, 3, 5)
    with pytest.raises(InputError):
        parse_target("cpu", threads=0)


def test_only_instructions_that_code_may_use_are_required():
    required = parse_target("llvm -mcpu=znver4 -mattr=-avx2,+aes").required_features
    assert "avx" in required
    assert not {"avx2", "avx512f", "avx512vnni", "aes", "sse4a"} & set(required)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("llvm -mcpu=skylake-avx521", "Did you mean 'skylake-avx512'"),
        ("llvm -mcpu=haswell -mattr=+axv2", "Did you mean 'avx2'"),
        ("llvm -mcpu=haswell -mattr=+neon", "unknown x86_64 attribute"),
        ("llvm -mcpu=haswell -mattr=-sse2", "needs sse2"),
        ("llvm -mcpu=haswell -mtriple=aarch64-linux-gnu", "is x86_64, but the triple"),
        ("llvm -mtriple=arch64-linux-gnu", "Did you mean 'aarch64-linux-gnu'"),
        ("llvm -mcup=haswell", "Did you mean 'mcpu'"),
        ("llvm -mcpu=", "needs a value"),
        ("llvm haswell", "Options look like"),
        ("llvm -num-cores=0", "1 or more"),
        ("lvm", "Did you mean 'llvm'"),
        ("", "Choose from: cpu"),
        ('{"kind": ', "not valid JSON"),
        (None, "a target is a string"),
    ],
)
def test_a_bad_target_is_explained(text, message):
    with pytest.raises(TargetError, match=message):
        parse_target(text)


def multiply_add(cpu):
    """Assembly for one multiply-add of whole vectors."""
    lanes = cpu.vector_bytes // 4
    vector = f"<{lanes} x float>"
    source = f"""
        declare {vector} @llvm.fmuladd.v{lanes}f32({vector}, {vector}, {vector})
        define void @f(ptr %p) "min-legal-vector-width"="0" {{
          %x = load {vector}, ptr %p
          %y = call {vector} @llvm.fmuladd.v{lanes}f32({vector} %x, {vector} %x, {vector} %x)
          store {vector} %y, ptr %p
          ret void
        }}"""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(cpu.triple)
    machine = target.create_target_machine(cpu.name, ",".join(cpu.features), codemodel="small")
    return machine.emit_assembly(llvm.parse_assembly(source))


@pytest.mark.parametrize("name", CHIPS)
def test_llvm_accepts_every_cpu_and_keeps_its_vectors_whole(name, capfd):
    cpu = parse_target(f"llvm -mcpu={name}" + " -mtriple=aarch64-linux-gnu" * (name == "generic"))
    arm = CHIPS[name].architecture == "aarch64"
    assert (".4s" if arm else {16: "xmm", 32: "ymm", 64: "zmm"}[cpu.vector_bytes]) in multiply_add(cpu)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("architecture", PASSED_ON)
def test_llvm_accepts_every_attribute(architecture, capfd):
    tables = INSTRUCTION_SETS, PASSED_ON, BUNDLES
    names = ",".join(name for table in tables for name in table[architecture])
    multiply_add(parse_target(f"llvm -mcpu=generic -mtriple={architecture}-linux-gnu -mattr={names}"))
    assert capfd.readouterr().err == ""


def test_each_instruction_set_is_listed_after_what_it_needs():
    for sets in INSTRUCTION_SETS.values():
        order = list(sets)
        assert all(order.index(need) < order.index(name) for name in sets for need in sets[name])


def test_an_unlisted_host_falls_back_to_its_level(monkeypatch):
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "futurelake")
    monkeypatch.setattr(known_cpus, "host_triple", lambda: "x86_64-unknown-linux-gnu")
    monkeypatch.setattr(known_cpus, "host_features", lambda: frozenset({"avx2", "sse4a", "xsave"}))
    name, chip = known_cpus.detect_host.__wrapped__()
    assert (name, chip.instruction_sets) == ("x86-64-v3", {"avx2"})


def test_data_caches_are_read_from_sysfs(tmp_path):
    for index, values in enumerate(["Data 1 48K", "Instruction 1 32K", "Unified 2 2M", "Unified 3"]):
        folder = tmp_path / f"cpu0/cache/index{index}"
        folder.mkdir(parents=True)
        for name, value in zip(("type", "level", "size"), values.split()):
            (folder / name).write_text(value + "\n")
    assert known_cpus.linux_caches(tmp_path) == {1: 48 << 10, 2: 2 << 20}
