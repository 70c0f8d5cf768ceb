"""One decode step of a hybrid block, three KDA layers and an MLA layer, replayed from a single CUDA graph.

The weights are random, and the layers have no MLP. Without a GPU, the same step runs eagerly.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from pla.kernels import Conv, Gate, GatedNorm, LatentCache, kda_layer_step, mla_decode

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, HEADS, HEAD_DIM = 256, 4, 128
CONTENT, ROTARY, PAGE_SIZE = 512, 64, 64


@dataclass
class Batch:
    """What changes between steps. A graph reads these tensors, so they are rewritten in place."""

    hidden: Tensor  # [N, WIDTH]
    slots: Tensor  # [N] rows of the KDA pools
    page_table: Tensor  # [N, pages of a request]
    lengths: Tensor  # [N], with this step's token


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def weight(inputs: int, outputs: int) -> Tensor:
    return zeros(inputs, outputs).normal_(std=inputs**-0.5)


class KdaLayer:
    def __init__(self, rows: int) -> None:
        channels = HEADS * HEAD_DIM
        self.widths = (3 * channels, channels, channels, HEADS)  # q, k and v; the decay; the norm's gate; beta
        self.project, self.output = weight(WIDTH, sum(self.widths)), weight(channels, WIDTH)
        self.pool = zeros(rows, HEADS, HEAD_DIM, HEAD_DIM, dtype=torch.float32)
        self.conv = Conv(weight(4, 3 * channels).T, state=zeros(rows, 3 * channels, 3))
        self.gate = Gate(A_log=zeros(HEADS), dt_bias=zeros(HEADS, HEAD_DIM) - 3)
        self.norm_weight = zeros(HEAD_DIM) + 1

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        x, g, z, beta = (hidden @ self.project).split_with_sizes(self.widths, 1)
        g, z = (part.unflatten(1, (HEADS, HEAD_DIM)) for part in (g, z))
        norm = GatedNorm(self.norm_weight, z, activation="sigmoid")
        out = kda_layer_step(
            x, g, beta, self.pool, self.conv, slots=batch.slots, gate=self.gate, normalize_qk=True, norm=norm
        )
        return out.flatten(1) @ self.output


class MlaLayer:
    """The key's and the value's up-projections are absorbed into `project` and `output`.

    As in Kimi Linear, the 64 extra channels are not rotated. Another model applies RoPE to them before they are cached.
    """

    def __init__(self, pages: int) -> None:
        self.project, self.output = weight(WIDTH, (HEADS + 1) * (CONTENT + ROTARY)), weight(HEADS * CONTENT, WIDTH)
        self.pages = zeros(pages, PAGE_SIZE, CONTENT + ROTARY)
        self.cache = LatentCache(self.pages[..., :CONTENT], self.pages[..., CONTENT:])

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        projected = (hidden @ self.project).unflatten(1, (HEADS + 1, CONTENT + ROTARY))
        queries, latent = projected[:, :HEADS], projected[:, HEADS]
        position = batch.lengths - 1
        page = batch.page_table.gather(1, position[:, None] // PAGE_SIZE)[:, 0]
        self.pages[page, position % PAGE_SIZE] = latent
        q, q_rotary = queries.split_with_sizes((CONTENT, ROTARY), 2)
        out = mla_decode(q, q_rotary, self.cache, batch.page_table, batch.lengths, scale=(HEAD_DIM + ROTARY) ** -0.5)
        return out.flatten(1) @ self.output


def make_step(batch: Batch) -> Callable[[], Tensor]:
    """The weights are the same every time, and the states and the cache start empty."""
    torch.manual_seed(0)
    layers: list[KdaLayer | MlaLayer] = [KdaLayer(rows=len(batch.slots)) for _ in range(3)]
    layers.append(MlaLayer(pages=batch.page_table.numel()))

    def step() -> Tensor:
        hidden = batch.hidden
        for layer in layers:
            hidden = hidden + layer(rms_norm(hidden, (WIDTH,)), batch)
        batch.hidden.copy_(rms_norm(hidden, (WIDTH,)))  # in place of sampling and embedding a token
        batch.lengths += 1
        return hidden

    return step


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()

    def replay() -> Tensor:
        graph.replay()
        return out

    return replay


@torch.inference_mode()
def generate(requests: int, steps: int, use_graph: bool) -> Tensor:
    pages = -(-steps // PAGE_SIZE)
    torch.manual_seed(1)
    batch = Batch(
        hidden=zeros(requests, WIDTH).normal_(),
        slots=torch.arange(requests, device=DEVICE),
        page_table=torch.arange(requests * pages, device=DEVICE).view(pages, requests).T,
        lengths=torch.ones(requests, dtype=torch.int64, device=DEVICE),
    )
    step = make_step(batch)
    out = step()  # the first call builds the kernels, so it is eager
    next_step = captured(step) if use_graph else step
    for _ in range(steps - 1):
        out = next_step()
    return out


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=positive, default=4)
    parser.add_argument("--steps", type=positive, default=70)
    arguments = parser.parse_args()

    eager = generate(arguments.requests, arguments.steps, use_graph=False)
    size = eager.float().square().mean().sqrt()
    print(f"{arguments.steps} eager steps on {DEVICE}: the last output's RMS is {size:.3f}")
    if DEVICE == "cuda":
        replayed = generate(arguments.requests, arguments.steps, use_graph=True)
        print(f"The same steps as replays of one graph: the largest difference is {(replayed - eager).abs().max():g}")


if __name__ == "__main__":
    main()
