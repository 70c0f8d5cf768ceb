"""All of the cuda back end that a machine without a GPU can check."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pla.kernels.cuda import FAMILIES, abi, build
from pla.kernels.cuda.build import Library
from pla.kernels.cuda.launcher import Launcher
from pla.kernels.errors import MissingCompilerError

LIBRARIES = [launcher.library for family in FAMILIES.values() for launcher in family.LAUNCHERS.values()]
STRUCTS = [
    (f"{name}/arguments.h", f"pla::{name.title()}Arguments", family.ARGUMENTS) for name, family in FAMILIES.items()
]
TINY = Library("tiny", "tiny.cu", ("ANSWER=1",))

# Forked, so that PyTorch is imported once.
EIGHT_BUILDERS = """
import multiprocessing, os
from pla.kernels.cuda.build import Library, build

def builder():
    barrier.wait()
    os.write(1, build(Library("tiny", "tiny.cu")).read_bytes())

fork = multiprocessing.get_context("fork")
barrier = fork.Barrier(8)
for _ in range(8):
    fork.Process(target=builder).start()
"""


@pytest.fixture
def nvcc():
    try:
        return build.find_nvcc()
    except MissingCompilerError as error:
        pytest.skip(str(error))


@pytest.fixture
def fake_nvcc(tmp_path, monkeypatch):
    """A compiler that counts its builds, with sources and a cache of its own."""
    compiler = tmp_path / "nvcc"
    compiler.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && exec cat {tmp_path}/version\n'
        f'echo >> {tmp_path}/builds; sleep 0.3; for last; do :; done; echo library > "$last"\n'
    )
    compiler.chmod(0o755)
    (tmp_path / "version").write_text("13.0")
    sources = shutil.copytree(build.source_dir(), tmp_path / "csrc")
    monkeypatch.setattr(build, "source_dir", lambda: sources)
    monkeypatch.setenv("PLA_NVCC", str(compiler))
    monkeypatch.setenv("PLA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path


def check_claims(nvcc, source, header, claims):
    includes = f'#include <cstddef>\n#include <type_traits>\n#include "{header}"\n'
    source.write_text(includes + "".join(f"static_assert({claim});\n" for claim in claims))
    options = ["-std=c++20", "-arch=sm_90a", f"-I{build.source_dir()}"]
    command = [nvcc, *options, "-c", source, "-o", source.with_suffix(".o")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.name)
def test_every_variant_builds_and_loads_with_no_spill_or_stall(nvcc, library):
    report = build.build(library).with_suffix(".log").read_text()
    frames = dict(re.findall(r"Function properties for (\S+)\s+(.* bytes spill loads)", report))
    assert frames
    assert {kernel: frame for kernel, frame in frames.items() if re.findall(r"\d+", frame) != ["0"] * 3} == {}
    # ptxas says so when it serialises wgmma or ignores setmaxnreg, and when it adds a wait of its own.
    assert "Performance Loss" not in report
    assert "is injected" not in report
    assert "warning" not in report
    assert Launcher(library).load().pla_launch


@pytest.mark.parametrize(("header", "struct", "layout"), STRUCTS, ids=[struct for _, struct, _ in STRUCTS])
def test_python_and_c_agree_on_the_arguments(nvcc, tmp_path, header, struct, layout):
    claims = [f"sizeof({struct}) == {abi.packer(layout).size}"]
    for index, (field, code) in enumerate(layout.items()):
        claims.append(f"offsetof({struct}, {field}) == {8 * index}")
        claims.append(f"std::is_floating_point_v<std::decay_t<decltype({struct}{{}}.{field})>> == {int(code == 'd')}")
    names = ["kBFloat16", "kFloat16", "kFloat32", "kInt32", "kInt64", "kBool", "kActivated", "kSoftplus", "kBounded"]
    codes = [*abi.DTYPE_CODES.values(), abi.ACTIVATED, abi.SOFTPLUS, abi.BOUNDED]
    claims += [f"pla::{name} == {code}" for name, code in zip(names, codes, strict=True)]
    check_claims(nvcc, tmp_path / "layout.cpp", header, claims)


def test_an_early_decode_launch_is_spread_evenly_and_prefetches_within_bounds(nvcc, tmp_path):
    def start(blocks, resident, cluster_size=1, depth=4):
        config = f"pla::decode::Config<float, true, false, true, 1, {depth}, false>"
        return f"pla::decode::early_start<{config}>({blocks}, {resident}, {cluster_size}, 132)"

    def places(*launch):
        return f"228 * 1024 / ({start(*launch)}->least_shared_bytes + 1024)"  # the driver adds a KiB to each block

    claims = [
        f"{places(132 * share - 131, 8)} == {share} && {places(132 * share, 8)} == {share}" for share in range(1, 8)
    ]
    claims += [f"{places(256, 4, 2)} == 2", f"{places(256, 4, 4)} == 3", f"!{start(384, 4, 4)}", start(8, 2, 4)]
    claims += [f"{start(1 << 40, 4)}->least_shared_bytes == 0", f"{start(1 << 40, 4)}->prefetched_bytes == 8192"]
    claims += [f"{start(256, 4)}->prefetched_bytes == 16384", f"{start(4, 8, depth=1)}->prefetched_bytes == 16384"]
    check_claims(nvcc, tmp_path / "early.cu", "decode/early_start.cuh", claims)


def test_blocks_fit_at_once_up_to_the_places_that_their_shared_memory_leaves(nvcc, tmp_path):
    def fits(blocks, shared_bytes, cluster_size=1):
        return f"pla::decode::all_fit_at_once({blocks}, {shared_bytes}, {cluster_size}, 132)"

    third = 75 * 1024  # with the driver's KiB
    claims = [fits(396, third), f"!{fits(397, third)}", f"!{fits(396, third + 1)}", fits(396, third, 2)]
    claims += [fits(264, third, 4), f"!{fits(265, third, 4)}"]
    check_claims(nvcc, tmp_path / "fit.cu", "decode/early_start.cuh", claims)


def test_inline_assembly_lives_only_in_ptx():
    sources = [path for path in build.source_dir().rglob("*.*") if re.search(r"\basm\b", path.read_text())]
    assert {path.parent.name for path in sources} == {"ptx"}


def test_the_cache_is_keyed_on_sources_flags_and_compiler(fake_nvcc):
    built = [build.build(TINY)]
    assert build.build(TINY) == built[0]
    built.append(build.build(Library("tiny", "tiny.cu", ("ANSWER=2",))))
    (fake_nvcc / "version").write_text("13.1")
    built.append(build.build(TINY))
    (fake_nvcc / "csrc/ptx/sync.cuh").write_text("// changed")
    built.append(build.build(TINY))
    assert len(set(built)) == len((fake_nvcc / "builds").read_text()) == 4


def test_eight_processes_build_once_and_all_see_a_whole_file(fake_nvcc):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    seen = subprocess.check_output([sys.executable, "-c", EIGHT_BUILDERS], env=environment, text=True, timeout=120)
    assert seen.split() == ["library"] * 8
    assert len((fake_nvcc / "builds").read_text()) == 1


def test_a_failed_build_shows_the_compilers_words_and_is_not_repeated(fake_nvcc):
    (fake_nvcc / "nvcc").write_text(
        f"#!/bin/sh\necho >> {fake_nvcc}/builds; echo unsupported gpu architecture; exit 1\n"
    )
    launcher = Launcher(TINY)
    for _ in range(2):
        with pytest.raises(MissingCompilerError, match="unsupported gpu architecture"):
            launcher.load()
    assert len((fake_nvcc / "builds").read_text()) == 1


def test_a_damaged_library_is_named(fake_nvcc):
    with pytest.raises(MissingCompilerError, match=r"tiny-\w+\.so; delete it"):
        Launcher(TINY).load()


def test_an_unusable_cache_names_the_variable(fake_nvcc, monkeypatch):
    monkeypatch.setenv("PLA_CACHE_DIR", str(fake_nvcc / "version/cache"))
    with pytest.raises(MissingCompilerError, match="PLA_CACHE_DIR"):
        build.build(TINY)


def test_a_wrong_compiler_path_is_not_passed_over(monkeypatch):
    monkeypatch.setenv("PLA_NVCC", "/nowhere/nvcc")
    with pytest.raises(MissingCompilerError, match="PLA_NVCC=/nowhere/nvcc"):
        build.find_nvcc()
