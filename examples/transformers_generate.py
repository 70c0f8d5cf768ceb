"""Continues a prompt with a transformers model whose linear attention runs on PLA."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pla.integrations.transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default="Qwen/Qwen3.5-0.8B", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens to generate")
    arguments = parser.parse_args()

    pla.integrations.transformers.enable()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    inputs = tokenizer(arguments.prompt, return_tensors="pt").to(device)
    tokens = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    main()
