"""Greedy decoding through `Engine`, for a decoder or an encoder-decoder that the farm exported.

    pip install 'tokenizers<1'
    farm submit hf://HuggingFaceTB/SmolLM2-135M --samples prompts.txt -o smol
    python examples/generate.py smol "The capital of France is"

    farm submit hf://google-t5/t5-small --samples prompts.txt -o t5
    python examples/generate.py t5/t5-small-decoder "translate English to German: Good morning" \\
        --encoder t5/t5-small-encoder
"""

import argparse
import json
from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

from farm import Engine


def generate(decoder: Engine, prompt: list[int], context: dict | None = None) -> Iterator[int]:
    """The likeliest next token, again and again. `context` is what `encode` made."""
    names = [tensor.name for tensor in decoder.inputs]
    held = dict(context or {})
    for tensor in decoder.inputs:
        if tensor.name.startswith("past_key_values"):
            _, heads, _, width = tensor.shape
            held[tensor.name] = np.zeros((1, heads, 0, width), np.float32)
    tokens, past = prompt, 0
    while True:
        total = past + len(tokens)
        inputs = held | {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(past, total)[None],
        }
        outputs = decoder.run({name: inputs[name] for name in names}, on_device=True)  # the cache stays there
        tokens, past = [int(outputs.pop("logits").numpy()[0, -1].argmax())], total
        held |= {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
        yield tokens[0]


def encode(encoder: Engine, text: list[int]) -> dict:
    mask = np.ones((1, len(text)), np.int64)
    outputs = encoder.run({"input_ids": np.array([text]), "attention_mask": mask}, on_device=True)
    return outputs | {"encoder_attention_mask": mask}


def main() -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Greedy decoding through Engine.")
    parser.add_argument("decoder", type=Path, help="the folder that the farm wrote")
    parser.add_argument("text")
    parser.add_argument("--encoder", type=Path)
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    arguments = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(arguments.decoder / "tokenizer.json"))
    config = json.loads((arguments.decoder / "config.json").read_text())
    prompt, context = tokenizer.encode(arguments.text).ids, None
    if arguments.encoder:
        prompt, context = [config["decoder_start_token_id"]], encode(Engine.load(arguments.encoder), prompt)
    tokens = islice(generate(Engine.load(arguments.decoder), prompt, context), arguments.tokens)
    ends = np.ravel(config.get("eos_token_id"))
    print(tokenizer.decode(list(takewhile(lambda token: token not in ends, tokens))))


if __name__ == "__main__":
    main()
