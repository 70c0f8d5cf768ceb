"""The plug-ins' switches, with no engine installed. tests/engines has the tests that need one."""

import re
import sys
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

PYPROJECT = (Path(__file__).parents[1] / "pyproject.toml").read_text()
# The group, the known release, and the module that does the switching.
ENGINES = {
    "vllm": ("vllm.general_plugins", "0.35.0", "layers"),
    "sglang": ("sglang.srt.plugins", "1.0.1", "hooks"),
}


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    name = request.param
    group, release, module = ENGINES[name]
    (target,) = re.findall(rf'^\[project\.entry-points\."{group}"\]\npla = "(.*)"$', PYPROJECT, re.MULTILINE)
    switching = mock.Mock()
    platform = mock.Mock(**{f"is_{other}.return_value": False for other in ("rocm", "xpu", "cpu", "tpu")})
    monkeypatch.setitem(sys.modules, f"pla.integrations.{name}.{module}", switching)
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=platform))

    def switches(setting, version):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__version__=version))
        monkeypatch.setenv(f"PLA_{name.upper()}", setting)
        EntryPoint("pla", target, group).load()()
        return bool(switching.method_calls)

    return SimpleNamespace(name=name, release=release, platform=platform, switches=switches)


@pytest.mark.parametrize("setting", ["", "0"])
def test_a_plugin_that_is_off_is_silent_with_any_release(engine, caplog, setting):
    assert not engine.switches(setting, engine.release)
    assert not engine.switches(setting, "9.9")
    assert not caplog.text


@pytest.mark.parametrize("build", ["", "+cu130"])
def test_it_switches_the_known_release(engine, build):
    assert engine.switches("1", engine.release + build)


def test_the_extra_installs_a_release_that_it_switches(engine):
    (pinned,) = re.findall(rf'^{engine.name} = \["{engine.name}==(.*)"\]$', PYPROJECT, re.MULTILINE)
    assert engine.switches("1", pinned)


@pytest.mark.parametrize("version", ["9.9.9", "{}rc1", "{}1", "{}.dev3+g12ab"])
def test_another_release_gets_a_message_and_keeps_its_kernels(engine, caplog, version):
    version = version.format(engine.release)
    assert not engine.switches("1", version)
    assert f"PLA knows {engine.name} {engine.release}, and found {version}." in caplog.text


def test_a_mistyped_setting_is_refused(engine):
    with pytest.raises(ValueError, match=f"PLA_{engine.name.upper()}: expected 0 or 1"):
        engine.switches("yes", engine.release)


@pytest.mark.parametrize("engine", ["vllm"], indirect=True)
def test_vllm_on_another_platform_keeps_its_kernels(engine, caplog):
    engine.platform.is_rocm.return_value, engine.platform.device_name = True, "rocm"
    assert not engine.switches("1", engine.release)
    assert "no effect on rocm" in caplog.text
