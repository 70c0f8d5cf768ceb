import os

import pytest
import torch

# Triton reads this when it is imported, so it is set before any test module loads.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "hopper: needs a Hopper GPU")


def pytest_runtest_setup(item):
    from pla.kernels.devices import describe

    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not (has_gpu and describe(torch.device("cuda")).is_hopper):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def kernel_calls(monkeypatch):
    """The checked calls that reached a back end."""
    from pla.kernels import operators

    calls, run_call = [], operators.run_call

    def recording(call, kind):
        run_call(call, kind)
        calls.append(call)

    monkeypatch.setattr(operators, "run_call", recording)
    return calls
