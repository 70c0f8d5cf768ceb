"""An installed copy works away from the checkout. Dependencies come from the running environment."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files_under(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def wheel_by_way_of_the_sdist(scratch):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", scratch, ROOT, cwd=scratch)
    (wheel,) = scratch.glob("pla_kernels-*-py3-none-any.whl")
    return wheel


def git_url(scratch):
    """A repository of the working tree as it is now, so that uncommitted changes are tested too."""
    clone = scratch / "repository"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", clone)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--message", "Snapshot")):
        run("git", *arguments, cwd=clone, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{clone.as_uri()}"


@pytest.fixture(scope="module", params=[wheel_by_way_of_the_sdist, git_url])
def site(request, tmp_path_factory):
    scratch, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, request.param(scratch), cwd=scratch)
    shutil.rmtree(scratch)
    return target


def test_the_harness_runs(site, tmp_path):
    output = run(
        sys.executable, "-m", "validation.e2e", "--device", "cpu", "--backend", "reference", "--match", "golden/packed",
        cwd=tmp_path, PYTHONPATH=str(site),
    )  # fmt: skip
    assert "golden/packed" in output


def test_it_finds_its_own_complete_sources_and_golden_tensors(site, tmp_path):
    program = (
        "from pla.kernels.cuda.build import source_dir\n"
        "from validation.harness.golden_store import GoldenStore\n"
        "print(source_dir(), GoldenStore().directory, sep='\\n')"
    )
    found = run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site)).splitlines()
    for folder, original in zip(map(Path, found), ("csrc", "golden"), strict=True):
        assert folder.resolve().is_relative_to(site.resolve())
        assert files_under(folder) == files_under(ROOT / original)


def test_installing_does_not_pull_in_triton_and_carries_the_licence(site):
    (distribution,) = distributions(path=[str(site)])
    requirements = map(Requirement, distribution.requires)
    required = {each.name for each in requirements if each.marker is None or each.marker.evaluate({"extra": ""})}
    assert "torch" in required
    assert "triton" not in required
    assert {"LICENSE", "NOTICE"} <= {file.name for file in distribution.files}
