"""Write small seeded models in the hub's layout, their samples, and the tokens that PyTorch generates."""

import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from scipy.io import wavfile
from submit_modules import Scorer
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "bird",
    "sat",
    "ran",
    "flew",
    "on",
    "under",
    "over",
    "mat",
    "tree",
    "house",
    "red",
    "small",
    "old",
    "and",
    "then",
    "slept",
]
PROMPTS = [
    "the cat sat",
    "a small red bird flew over the old house and then slept",
    "the dog ran under a tree",
]
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "eos_token_id": 1}


def write_tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[SEP]", "[CLS]", "[UNK]", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_generated(model, folder, requests):
    found = []
    for inputs in requests:
        tokens = model.eval().generate(**inputs, max_new_tokens=12, do_sample=False, eos_token_id=None)[0]
        prompt = inputs["input_ids"][0].tolist()
        found.append([prompt, tokens[1 if model.config.is_encoder_decoder else len(prompt) :].tolist()])
    (folder / "generated.json").write_text(json.dumps(found))


def text_model(folder, model):
    model.save_pretrained(folder)
    tokenizer = write_tokenizer(folder)
    if model.can_generate():
        ids = [torch.tensor([tokenizer.encode(prompt).ids]) for prompt in PROMPTS]
        write_generated(model, folder, [{"input_ids": i, "attention_mask": torch.ones_like(i)} for i in ids])


def embedder(folder):
    model = tf.BertModel(tf.BertConfig(**SIZES, **TOKENS, max_position_embeddings=24)).eval()
    text_model(folder, model)
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    dense = torch.nn.Linear(32, 8)
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode_mean_tokens": True},
        "2_Dense/config.json": {"in_features": 32, "out_features": 8},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    ids = torch.tensor([write_tokenizer(folder).encode(PROMPTS[0]).ids])
    row = dense(model(ids).last_hidden_state.mean(1)).tanh()
    np.savez(folder / "expected.npz", input_ids=ids, embedding=(row / row.norm()).detach())


def classifier(folder):
    text_model(folder, tf.BertForSequenceClassification(tf.BertConfig(**SIZES, **TOKENS)))


def llama(folder):
    config = tf.LlamaConfig(**SIZES, **TOKENS, num_key_value_heads=2, initializer_range=0.3)
    text_model(folder, tf.LlamaForCausalLM(config))


def t5(folder):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    model = tf.T5ForConditionalGeneration(tf.T5Config(**sizes, **TOKENS, decoder_start_token_id=0))
    # Untrained, it would repeat one token. It learns to say each prompt backwards, again and again.
    prompts = [write_tokenizer(folder).encode(prompt).ids for prompt in PROMPTS]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), batch_first=True)
    labels = torch.tensor([(prompt[-2::-1] * 3)[:12] for prompt in prompts])
    optimizer = torch.optim.Adam(model.eval().parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        model(ids, attention_mask=(ids > 0).long(), labels=labels).loss.backward()
        optimizer.step()
    text_model(folder, model)


def whisper(folder):
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 1), ("ffn_dim", 32))
    }
    sizes |= {"d_model": 24, "max_source_positions": 50, "bos_token_id": 1, "decoder_start_token_id": 2}
    tf.WhisperForConditionalGeneration(tf.WhisperConfig(**sizes, **TOKENS)).save_pretrained(folder)
    tf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)


def resnet(folder):
    from timm.models._hub import save_for_hf

    save_for_hf(timm.create_model("test_resnet", num_classes=5), folder, safe_serialization=True)


def program(folder):
    batch = {0: torch.export.Dim("rows")}
    example = (torch.randn(4, 6), torch.randn(4, 1))
    torch.export.save(
        torch.export.export(Scorer(), example, dynamic_shapes=(batch, batch)), folder / "scorer.pt2"
    )
    for rows in (1, 5):
        np.savez(folder / f"{rows}.npz", x=torch.randn(rows, 6), scale=torch.randn(rows, 1))


def samples(folder):
    random = np.random.default_rng(0)
    (folder / "texts.txt").write_text("\n".join(PROMPTS) + "\n")
    for kind in ("images", "audio"):
        (folder / kind).mkdir()
    for number, size in enumerate([(90, 120, 3), (200, 150)]):
        Image.fromarray(random.integers(256, size=size, dtype=np.uint8)).save(folder / f"images/{number}.png")
    wavfile.write(folder / "audio/mono.wav", 16000, random.normal(0, 0.1, 9000).astype(np.float32))
    wavfile.write(folder / "audio/stereo.wav", 44100, random.normal(0, 3000, (30000, 2)).astype(np.int16))


if __name__ == "__main__":
    for write in (embedder, classifier, llama, t5, whisper, resnet, program, samples):
        torch.manual_seed(0)
        (folder := Path(sys.argv[1], write.__name__)).mkdir(parents=True)
        write(folder)
