"""Time to first token of a transformers model of Qwen3.5-0.8B's shape, with random weights: stock, FLA and PLA."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

import pla.integrations.transformers
from validation.bench import fla_settings

FORMAT_VERSION = 1
MODEL_MODULE = "transformers.models.qwen3_5.modeling_qwen3_5"
SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,  # every fourth has full attention
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}

Switch = Callable[[], AbstractContextManager[Any]]


class Row(NamedTuple):
    tokens: int
    contender: str
    milliseconds: float  # the median
    logit_difference: float  # RMS of the difference from stock's logits, over their RMS


@contextmanager
def with_pla() -> Iterator[None]:
    pla.integrations.transformers.enable()
    try:
        yield
    finally:
        pla.integrations.transformers.disable()


def with_fla() -> AbstractContextManager[Any]:
    """What transformers binds for itself when it finds FLA."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    def chunk(*inputs: Tensor, **options: Any) -> Any:
        known = ("g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens")
        return chunk_gated_delta_rule(*inputs, **{name: options[name] for name in known})

    fla_settings.keep_calls()
    return patch(f"{MODEL_MODULE}.torch_chunk_gated_delta_rule", chunk)


def build_model(device: torch.device) -> Any:
    with fla_settings.hidden():
        module = import_module(MODEL_MODULE)
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(module.Qwen3_5TextConfig(**SHAPE), dtype=torch.bfloat16).eval()


@torch.inference_mode()
def first_token(model: Any, prompt: Tensor) -> tuple[float, Tensor]:
    """Milliseconds until the token is on the host, with the cache filled; and the token's logits."""
    start = time.perf_counter()
    logits = model(prompt, use_cache=True, logits_to_keep=1).logits
    logits.argmax().item()
    return 1000 * (time.perf_counter() - start), logits.float()


def measure(model: Any, tokens: int, switches: dict[str, Switch], repeats: int) -> Iterator[Row]:
    """The first contender is the one that the others' logits are compared with."""
    prompt = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
    expected = None
    for name, switch in switches.items():
        with switch():
            _, logits = first_token(model, prompt)  # compiles
            times = [first_token(model, prompt)[0] for _ in range(repeats)]
        expected = logits if expected is None else expected
        yield Row(tokens, name, statistics.median(times), float((logits - expected).norm() / expected.norm()))


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text}")
    return number


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m validation.bench.first_token", description=__doc__)
    parser.add_argument("--tokens", type=positive, nargs="+", default=[2048, 8192, 32768], help="prompt lengths")
    parser.add_argument("--repeats", type=positive, default=3, help="timed runs of each, after one that is not timed")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="FLA is left out on a CPU")
    parser.add_argument("--untuned-fla", action="store_true", help="skip FLA's autotuning, which takes minutes")
    parser.add_argument("--json", type=Path, help="a file for the results")
    arguments = parser.parse_args(argv)
    on_gpu = arguments.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU")
    if find_spec("transformers") is None:
        parser.error("transformers is not installed; it is the extra pla-kernels[transformers]")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: {arguments.json.parent} is not a folder")

    switches: dict[str, Switch] = {"stock": nullcontext, "pla": with_pla}
    if on_gpu and find_spec("fla") is not None:
        switches["fla-untuned" if arguments.untuned_fla else "fla"] = with_fla
    else:
        print("FLA is left out: it needs a GPU and the extra pla-kernels[fla]")
    setting = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "torch": str(torch.__version__),
        "transformers": version("transformers"),
    }
    print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    model = build_model(torch.device(arguments.device))

    rows = []
    print(f"{'tokens':>8}  {'contender':<12}{'ms':>10}  logits against stock")
    with fla_settings.without_search() if "fla-untuned" in switches else nullcontext():
        for tokens in arguments.tokens:
            for row in measure(model, tokens, switches, arguments.repeats):
                rows.append(row._asdict())
                print(
                    f"{tokens:>8}  {row.contender:<12}{row.milliseconds:>10.1f}  {row.logit_difference:.2%}", flush=True
                )
    if arguments.json:
        arguments.json.write_text(json.dumps({"format_version": FORMAT_VERSION, **setting, "rows": rows}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
