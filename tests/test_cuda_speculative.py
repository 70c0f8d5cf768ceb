"""What the cuda back end declines of verify and commit, and what it hands to their kernels."""

import pytest
import torch

from pla import _signatures
from pla.kernels import Conv, Records, cuda
from pla.kernels.cuda import abi, speculative_launch

N, W, H, HV, D, ROWS = 2, 4, 1, 2, 128, 3
CHANNELS = (2 * H + HV) * D


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


def verify(dim=D, dtype=torch.bfloat16, **changes):
    call = {name: zeros(N * W, heads, dim, dtype=dtype) for name, heads in zip("qkv", (H, H, HV), strict=True)}
    call |= {"g": zeros(N * W, HV), "beta": zeros(N * W, HV), "state": zeros(ROWS, HV, dim, dim), "window": W}
    return _signatures.gdn_verify(**call | changes)


def commit(state, **options):
    return _signatures.commit_drafts(state, Records.for_pool(state, "gdn", W), zeros(N, dtype=torch.int32), **options)


def fields(arguments):
    layout = speculative_launch.ARGUMENTS
    return dict(zip(layout, abi.packer(layout).unpack(arguments), strict=True))


DECLINED = {
    "K = V = 128": lambda: verify(dim=64),
    "bf16 or fp16": lambda: verify(dtype=torch.float32),
    "takes q with": lambda: verify(q=shifted(zeros(N * W, H, D))),
    "takes k with": lambda: verify(k=shifted(zeros(N * W, H, D))),
    "takes snapshots with": lambda: verify(snapshots=shifted(zeros(N, W, HV, D, D))),
    "takes state with": lambda: commit(shifted(zeros(2, ROWS, HV, D, D))),
    "float64": lambda: commit(zeros(ROWS, HV, D, D, dtype=torch.float64)),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_decline_says_why(reason):
    assert reason in cuda.declines(DECLINED[reason]())


def test_other_operands_may_be_misaligned():
    v = shifted(zeros(N * W, HV, D))
    assert cuda.declines(verify(v=v, out=shifted(v), g=shifted(zeros(N * W, HV)))) is None
    conv = Conv(shifted(zeros(CHANNELS, 4)), shifted(zeros(ROWS, CHANNELS, 3)))
    assert cuda.declines(verify(q=shifted(zeros(N * W, H, D)), conv=conv)) is None


def test_the_pool_picks_the_library():
    pool = zeros(2, ROWS, HV, D, D, dtype=torch.float16)
    assert speculative_launch.launcher_of(commit(pool.mT)).library.name == "speculative-fp16-v-last"
    assert speculative_launch.launcher_of(verify(state=pool[1])).library.name == "speculative-fp16-k-last"


def test_a_slot_table_saves_into_the_pool():
    call = verify(slots=zeros(N, W + 2, dtype=torch.int64), slot_zero_is_padding=True)
    given = fields(speculative_launch.verify_arguments(call, None))
    assert given["drafts.saves.data"] == given["state.data"] == call.state.data_ptr()
    assert [given[f"drafts.saves.stride[{axis}]"] for axis in range(3)] == [HV * D * D, 0, D * D]
    assert [given[f"drafts.{name}"] for name in ("start_columns", "save_rows.first", "save_rows.stop")] == [6, 1, ROWS]


def test_commit_covers_all_layers_and_no_more_than_its_path():
    given = fields(speculative_launch.commit_arguments(commit(zeros(5, ROWS, HV, D, D), path=zeros(N, 3).long())))
    assert [given[name] for name in ("layers", "requests", "value_heads")] == [5, N, HV]
    assert [given["accepted.limit"], given["accepted.most"]] == [W, 3]
    assert [given["records.keys.stride[4]"], given["records.decays.stride[4]"]] == [1, 0]


def test_a_verify_of_no_requests_clears_its_output():
    call = verify(cu_seqlens=zeros(1, dtype=torch.int32), out=zeros(N * W, HV, D) + 1)
    cuda.run(call)
    assert not call.out.any()
