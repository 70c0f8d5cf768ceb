"""With `enable()`, FLA's own functions run on PLA, and FLA keeps the calls that PLA does not serve."""

import sys

import pytest
import torch
from batched_calls import batched_call, names_of, relative_error

from pla.compat import fla as compat
from pla.integrations import fla as integration
from pla.kernels import use_backend
from validation.bench import fla_settings
from validation.metrics import PREFILL_LIMIT

pytest.importorskip("triton", reason="flash-linear-attention imports Triton")

import fla.backends
import fla.ops
from fla.ops.gated_delta_rule.chunk import ChunkGatedDeltaRuleFunction
from fla.ops.kda import fused_recurrent
from fla.ops.kda.chunk import ChunkKDAFunction

SERVED = [("chunk_gated_delta_rule", "gdn", 5), ("chunk_kda", "kda", 5), ("fused_recurrent_kda", "kda", 1)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class KeptByFlaError(Exception):
    pass


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    for rival in ("FLA_FLASH_QLA", "FLA_FLASH_KDA", "FLA_TILELANG"):
        monkeypatch.setenv(rival, "0")
    integration.enable()
    yield
    integration.disable()


@pytest.fixture
def without_fla_kernels(monkeypatch):
    """They need a GPU, so here reaching one raises."""

    def reached(*args, **kwargs):
        raise KeptByFlaError

    monkeypatch.setattr(ChunkGatedDeltaRuleFunction, "apply", reached)
    monkeypatch.setattr(ChunkKDAFunction, "apply", reached)
    monkeypatch.setattr(fused_recurrent.fused_recurrent_kda_fwd_kernel, "run", reached)
    with use_backend("reference"):
        yield


@pytest.mark.usefixtures("without_fla_kernels")
@pytest.mark.parametrize(("name", "rule", "length"), SERVED)
class TestDispatch:
    def test_it_is_switched_on_and_off(self, name, rule, length, kernel_calls):
        call = batched_call(rule, 2, length, device=DEVICE)
        integration.disable()
        with pytest.raises(KeptByFlaError):
            getattr(fla.ops, name)(**call)
        integration.enable()
        integration.enable()
        result = getattr(fla.ops, name)(**call)
        assert names_of(kernel_calls) == [f"{rule}_{'decode' if length == 1 else 'prefill'}"]
        torch.testing.assert_close(result, getattr(compat, name)(**call), rtol=0, atol=0)

    @pytest.mark.parametrize("trained", ["q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias"])
    def test_a_call_that_needs_a_gradient_stays_with_fla(self, name, rule, length, trained, kernel_calls):
        call = batched_call(rule, 2, length, device=DEVICE)
        call |= {"A_log": torch.ones(4, device=DEVICE), "dt_bias": torch.ones_like(call["g"][0, 0].flatten())}
        call |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        call[trained].requires_grad_()
        with pytest.raises(KeptByFlaError):
            getattr(fla.ops, name)(**call)
        with torch.no_grad():
            getattr(fla.ops, name)(**call)
        assert len(kernel_calls) == 1

    @pytest.mark.parametrize(
        ("shape", "options"),
        [({"dims": (24, 32)}, {}), ({"device": "meta"}, {}), ({}, {"use_beta_sigmoid_in_kernel": True})],
    )
    def test_so_does_one_that_pla_does_not_serve(self, name, rule, length, shape, options):
        with pytest.raises(KeptByFlaError):
            getattr(fla.ops, name)(**batched_call(rule, 2, length, **{"device": DEVICE} | shape), **options)


@pytest.mark.usefixtures("without_fla_kernels")
@pytest.mark.parametrize(
    ("length", "options"),
    [(1, {}), (2, {"inplace_final_state": False}), (1, {"inplace_final_state": False, "ssm_state_indices": True})],
)
def test_fla_keeps_a_recurrent_call_that_is_not_a_plain_step(length, options):
    if "ssm_state_indices" in options:
        options = options | {"ssm_state_indices": torch.tensor([1, 0], device=DEVICE)}
    with pytest.raises(KeptByFlaError):
        fused_recurrent.fused_recurrent_kda_fwd(**batched_call("kda", 2, length, device=DEVICE), **options)


def test_enable_says_what_is_wrong_with_fla(monkeypatch):
    integration._register.cache_clear()
    monkeypatch.setattr(fla.backends, "_DISPATCH_DISABLED", True)
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH"):
        integration.enable()
    for version in ("0.5.2", "0.7.0.dev1"):
        monkeypatch.setattr(fla, "__version__", version)
        with pytest.raises(ImportError, match=rf"fla>=0\.6\.2,<0\.7.*found {version}"):
            integration.enable()
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.raises(ImportError, match=r"pla-kernels\[fla\]; it is not installed"):
        integration.enable()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:ShortConvolution is crucial")
@pytest.mark.parametrize(
    ("layer_class", "kernels"),
    [
        ("GatedDeltaNet", ["gdn_prefill", "gdn_prefill"]),
        ("KimiDeltaAttention", ["kda_prefill", "kda_prefill", "kda_decode"]),
    ],
)
def test_the_layers_of_fla_give_the_same_results_on_and_off(layer_class, kernels, kernel_calls):
    layers = pytest.importorskip("fla.layers", reason="needs flash-linear-attention, not only fla-core")
    from fla.models.utils import Cache

    torch.manual_seed(0)
    # The convolution is not switched, and would be more to compile. So would a first call without a state.
    shape = {"hidden_size": 256, "head_dim": 128, "expand_v": 1, "num_heads": 2, "use_short_conv": False}
    layer = getattr(layers, layer_class)(**shape, layer_idx=0).to(DEVICE, torch.bfloat16).eval()
    hidden = torch.randn(2, 201, 256, device=DEVICE, dtype=torch.bfloat16)
    state = torch.randn(2, 2, 128, 128, device=DEVICE) / 8

    @torch.no_grad()
    def two_prefills_and_a_step():
        cache = Cache()
        cache.update(recurrent_state=state.clone(), layer_idx=0, offset=1)
        outputs = [layer(part, past_key_values=cache, use_cache=True)[0] for part in hidden.split(100, dim=1)]
        return *outputs, cache[0]["recurrent_state"]

    with fla_settings.without_search():
        on = two_prefills_and_a_step()
        integration.disable()
        off = two_prefills_and_a_step()
    assert names_of(kernel_calls) == kernels
    # Each side may be off by the limit, and the layer then rounds to bf16 twice more.
    assert max(map(relative_error, on, off)) < 3 * PREFILL_LIMIT
