"""Which back end runs a call."""

import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from random_calls import random_call, run_reference

from pla.kernels import BackendUnavailableError, UnsupportedCallError, devices, dispatch, gdn_prefill, use_backend
from pla.kernels.errors import MissingCompilerError


@pytest.fixture(autouse=True)
def _nothing_forced_or_warned(monkeypatch):
    monkeypatch.delenv("PLA_BACKEND", raising=False)
    monkeypatch.setattr(dispatch, "_warned", set())


class Marker:
    """A back end that writes its number to the output."""

    def __init__(self, number):
        self.number = number
        self.unavailable = self.reason = self.unbuildable = None

    def require(self, device):
        if self.unavailable:
            raise self.unavailable

    def declines(self, call):
        return self.reason

    def load(self, call):
        if self.unbuildable:
            raise self.unbuildable

    def run(self, call):
        call.out.fill_(self.number)


@pytest.fixture
def backends(monkeypatch):
    """Markers in the place, and so in the order, of the real back ends."""
    for number, name in enumerate(dispatch.BACKENDS):
        monkeypatch.setitem(dispatch.BACKENDS, name, Marker(number))
    return SimpleNamespace(**dispatch.BACKENDS)


def backend_that_runs():
    return list(dispatch.BACKENDS)[int(gdn_prefill(**random_call("gdn", [1]))[0, 0, 0])]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("obstacle", "value"), [("reason", "K is 16"), ("unavailable", BackendUnavailableError())])
def test_the_best_back_end_that_can_is_chosen_in_silence(backends, obstacle, value):
    assert backend_that_runs() == "cuda"
    setattr(backends.cuda, obstacle, value)
    assert backend_that_runs() == "triton"
    setattr(backends.triton, obstacle, value)
    assert backend_that_runs() == "reference"


def test_a_missing_compiler_warns_once_for_each_back_end_at_the_callers_line(backends):
    backends.cuda.unbuildable = MissingCompilerError("no nvcc")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backend_that_runs(), backend_that_runs()] == ["triton", "triton"]
        backends.triton.unavailable = MissingCompilerError("no Triton")
        assert [backend_that_runs(), backend_that_runs()] == ["reference", "reference"]
    assert [str(warning.message).split(": ")[-1] for warning in caught] == ["no nvcc", "no Triton"]
    assert {(warning.category, warning.filename) for warning in caught} == {(RuntimeWarning, __file__)}


@pytest.mark.filterwarnings("error")
def test_a_compiler_is_not_missed_for_a_call_that_it_would_not_serve(backends):
    backends.cuda.unbuildable, backends.cuda.reason = MissingCompilerError("no nvcc"), "K is 16"
    assert backend_that_runs() == "triton"


def test_use_backend_nests_and_overrides_the_environment(backends, monkeypatch):
    monkeypatch.setenv("PLA_BACKEND", "triton")
    with use_backend("reference"):
        with use_backend("cuda"):
            assert backend_that_runs() == "cuda"
        assert backend_that_runs() == "reference"
    assert backend_that_runs() == "triton"
    monkeypatch.setenv("PLA_BACKEND", "")
    assert backend_that_runs() == "cuda"


def test_an_exception_ends_the_forcing(backends):
    with pytest.raises(KeyError), use_backend("reference"):
        raise KeyError
    assert backend_that_runs() == "cuda"


def test_forcing_does_not_reach_a_running_thread(backends):
    forced, seen = threading.Event(), []
    thread = threading.Thread(target=lambda: forced.wait() and seen.append(backend_that_runs()))
    thread.start()
    with use_backend("reference"):
        forced.set()
        thread.join()
    assert seen == ["cuda"]


@pytest.mark.parametrize(
    ("obstacle", "value", "error", "message"),
    [
        ("reason", "K is 16", UnsupportedCallError, "cuda back end declines this call: K is 16"),
        ("unavailable", BackendUnavailableError("not Hopper"), BackendUnavailableError, "not Hopper"),
        ("unbuildable", MissingCompilerError("no nvcc"), BackendUnavailableError, "no nvcc"),
    ],
)
def test_a_forced_back_end_raises_instead_of_falling_back(backends, obstacle, value, error, message):
    setattr(backends.cuda, obstacle, value)
    out = torch.full((1, 4, 32), -1.0, dtype=torch.float64)
    with use_backend("cuda"), pytest.raises(error, match=message):
        gdn_prefill(**random_call("gdn", [1]), out=out)
    assert out.eq(-1).all()


def test_an_unknown_name_is_refused_with_the_choices(monkeypatch):
    with pytest.raises(ValueError, match="cuda, triton, reference, got 'hopper'"), use_backend("hopper"):
        pass
    monkeypatch.setenv("PLA_BACKEND", "Triton")
    with pytest.raises(ValueError, match=r"^PLA_BACKEND: .* got 'Triton'"):
        gdn_prefill(**random_call("gdn", [1]))


def test_cuda_cannot_be_forced_on_cpu_tensors():
    with use_backend("cuda"), pytest.raises(BackendUnavailableError, match="cpu"):
        gdn_prefill(**random_call("gdn", [1], key_dim=128, value_dim=128, dtype=torch.bfloat16))


def test_float64_goes_to_the_reference():
    call = random_call("gdn", [3, 70])
    expected = run_reference("gdn", call)
    torch.testing.assert_close((gdn_prefill(**call), call["state"]), expected, rtol=0, atol=0)


@pytest.fixture
def pretend_gpu(monkeypatch):
    def pretend(name, capability, **versions):
        properties = SimpleNamespace(name=name, major=capability[0], minor=capability[1], multi_processor_count=64)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        for attribute, version in versions.items():
            monkeypatch.setattr(torch.version, attribute, version, raising=False)
        devices.describe.cache_clear()
        return torch.device("cuda", 0)

    yield pretend
    devices.describe.cache_clear()


@pytest.mark.parametrize(
    ("name", "capability", "versions", "is_ppu", "is_hopper"),
    [
        ("PPU-ZW810E", (8, 0), {}, True, False),
        ("ZW-M890P", (8, 9), {}, True, False),
        ("ZW-next", (9, 0), {}, True, False),
        ("renamed", (9, 0), {"sail": "1.0"}, True, False),
        ("AMD Instinct MI250X", (9, 0), {"hip": "7.0"}, False, False),
        ("NVIDIA A100", (8, 0), {}, False, False),
        ("NVIDIA B200", (10, 0), {}, False, False),
        ("NVIDIA H200", (9, 0), {}, False, True),
    ],
)
def test_a_ppu_is_detected_before_any_capability_rule(pretend_gpu, name, capability, versions, is_ppu, is_hopper):
    chip = devices.describe(pretend_gpu(name, capability, **{"sail": None, "hip": None} | versions))
    assert (chip.is_ppu, chip.is_hopper) == (is_ppu, is_hopper)


def test_a_ppu_is_refused_by_cuda_without_a_word_about_compilers(pretend_gpu):
    with pytest.raises(BackendUnavailableError, match="Hopper") as refusal:
        dispatch.BACKENDS["cuda"].require(pretend_gpu("ZW-next", (9, 0)))
    assert not isinstance(refusal.value, MissingCompilerError)
