"""Get the models that quantization.py measures, with their published weights and with natural inputs.

    python benchmarks/quantization_models.py FOLDER [NAME...] --photos DIR

It needs `transformers`, Debian's `fortunes` and 656 JPEG files, and not the farm. Each model gets
FOLDER/NAME/model.onnx, samples/ for the tools, and unseen/ for the table. The two share no text or photo.
"""

import argparse
import shutil
import warnings
from pathlib import Path

import numpy as np

_MINILM = "Xenova/all-MiniLM-L6-v2"
_CLASSIFIERS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}
_TOPICS = {"samples": ("people", "science", "work"), "unseen": ("education", "food", "law", "literature")}
_PAIRS = {"samples": 64, "unseen": 100}  # of sentences, padded to the longer
_CROPS = {"samples": 256, "unseen": 400}  # each of a photograph of its own


def minilm(folder: Path, fortunes: Path) -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
    tokenizer.enable_padding()
    for part, topics in _TOPICS.items():
        sayings = (text for topic in topics for text in (fortunes / topic).read_text().split("\n%\n"))
        texts = [" ".join(text.split()) for text in sayings if 20 < len(text) < 160]
        for number, pair in enumerate(np.random.default_rng(0).choice(texts, (_PAIRS[part], 2), False)):
            rows = tokenizer.encode_batch(pair.tolist())
            np.savez(
                folder / part / f"{number}.npz",
                input_ids=[row.ids for row in rows],
                attention_mask=[row.attention_mask for row in rows],
                token_type_ids=[row.type_ids for row in rows],
            )
    shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), folder / "model.onnx")


def classifier(name: str, folder: Path, photos: Path) -> None:
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    processor = AutoImageProcessor.from_pretrained(name)
    random = np.random.default_rng(0)
    files = random.permutation(
        sorted(p for p in photos.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))
    ).tolist()
    for part, count in _CROPS.items():
        for number in range(count):
            photo = Image.open(files.pop()).convert("RGB")
            side = int(min(photo.size) * random.uniform(0.6, 1))
            left, top = (random.integers(size - side + 1) for size in photo.size)
            pixels = processor(photo.crop((left, top, left + side, top + side)), return_tensors="pt")
            np.savez(folder / part / f"{number}.npz", pixel_values=pixels["pixel_values"].numpy())
    model = AutoModelForImageClassification.from_pretrained(name, attn_implementation="eager").eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (pixels["pixel_values"],),
            str(folder / "model.onnx"),
            input_names=["pixel_values"],
            output_names=["logits"],
            opset_version=17,
            dynamo=False,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=["minilm", *_CLASSIFIERS])
    parser.add_argument("--fortunes", type=Path, default=Path("/usr/share/games/fortunes"))
    parser.add_argument("--photos", type=Path, help="a folder of photographs, for the image models")
    arguments = parser.parse_args()
    for name in arguments.names:
        folder = arguments.folder / name
        for part in _PAIRS:
            (folder / part).mkdir(parents=True, exist_ok=True)
        if name in _CLASSIFIERS:
            classifier(_CLASSIFIERS[name], folder, arguments.photos)
        else:
            minilm(folder, arguments.fortunes)
        print(folder, flush=True)


if __name__ == "__main__":
    main()
