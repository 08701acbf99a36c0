"""A trained model's perplexity with bf16, FP8 and MXFP8 attention, as a table for the manual.

python3 perplexity.py [ARCH] [--model NAME] [--tokens N] [--texts N]

It runs on the GPU, or on a simulated ARCH such as sm_100a. MXFP8 needs Blackwell. The texts are
pages of Python's own reference. It fails if a format's perplexity is 10% above bf16's.
"""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import tlx_kernels

PAGES = ["execmodel", "types", "specialnames", "compound", "formatstrings", "comparisons"]
ALLOWED = 1.1

Attend = Callable[..., Any]


def padded_mxfp8(*qkv: Tensor, **options: object) -> Tensor:
    """Zeros bring the head dim to MXFP8's."""
    head_dim = qkv[0].shape[-1]
    attend: Attend = tlx_kernels.mxfp8_attention
    out: Tensor = attend(*(torch.nn.functional.pad(x, (0, 128 - head_dim)) for x in qkv), **options)
    return out[..., :head_dim]


def layer(
    attend: Attend, _: object, q: Tensor, k: Tensor, v: Tensor, *rest: object, **options: object
) -> tuple[Tensor, None]:
    """The rest of the model stays in float32."""
    qkv = (x.transpose(1, 2).bfloat16().contiguous() for x in (q, k, v))
    return attend(*qkv, softmax_scale=options["scaling"], causal=True).float(), None


@torch.no_grad()
def report(arguments: argparse.Namespace, device: str, has_mx: bool) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(device)
    pages = (" ".join(topics[page].split()) for page in PAGES[: arguments.texts])
    texts = [torch.tensor([tokenizer.encode(it)[: arguments.tokens]]).to(device) for it in pages]
    formats: dict[str, Attend] = {
        "bf16": tlx_kernels.flash_attn_func,
        "FP8": tlx_kernels.fp8_attention,
    }
    if has_mx:
        formats["MXFP8"] = padded_mxfp8
    found = {}
    print("| Attention | Perplexity | Over bf16's |\n|---|--:|--:|")
    for name, attend in formats.items():
        AttentionInterface.register(name, partial(layer, attend))
        model.set_attn_implementation(name)
        losses = [model(text, labels=text).loss.item() for text in texts]
        found[name] = math.exp(sum(losses) / len(losses))
        print(f"| {name} | {found[name]:.2f} | {found[name] / found['bf16']:.3f} |", flush=True)
    return all(perplexity <= ALLOWED * found["bf16"] for perplexity in found.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="?")
    parser.add_argument("--model", default="EleutherAI/pythia-160m")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--texts", type=int, default=2, choices=range(1, len(PAGES) + 1))
    arguments = parser.parse_args()
    arch = arguments.arch
    with tlx_kernels.simulate(arch) if arch else nullcontext():
        is_hopper = arch == "sm_90a" if arch else torch.cuda.get_device_capability()[0] == 9
        return 0 if report(arguments, "cpu" if arch else "cuda", not is_hopper) else 1


if __name__ == "__main__":
    sys.exit(main())
