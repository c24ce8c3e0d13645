"""Build repositories of the hub from plain samples, with no shape flag, and say how near PyTorch each is.

    python benchmarks/hub_models.py --texts FILE --images DIR --audio DIR [--only WORD...] [--home DIR]

It needs the torch front end, and downloads the models.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from farm import Farm, FarmError
from farm.settings import Settings

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "texts",
    "google-bert/bert-base-uncased": "texts",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "texts",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "texts",
    "google-t5/t5-small": "texts",
    "distilbert/distilgpt2": "texts",
    "HuggingFaceTB/SmolLM2-135M": "texts",
    "timm/resnet50.a1_in1k": "images",
    "google/vit-base-patch16-224": "images",
    "facebook/dinov2-small": "images",
    "openai/whisper-tiny": "audio",
    "facebook/wav2vec2-base-960h": "audio",
}


def measure(farm, model, samples):
    started = time.perf_counter()
    batch = farm.submit_batch([{"model": f"hf://{model}", "samples": samples}])
    exported = time.perf_counter()
    for job in batch.wait().jobs:
        report, checked = job.report, job.report.verification
        error = max((output.error or 0 for output in checked.outputs), default=float("nan"))
        outcome = report.error.message if report.error else f"{checked.outcome} at level {checked.level}"
        print(f"{report.name}: {outcome}, {checked.cases} cases, error {error:.1g}", *checked.notes, sep="; ")
    print(
        f"  {exported - started:.0f} s to submit, {time.perf_counter() - exported:.0f} s to build", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for kind in dict.fromkeys(MODELS.values()):
        parser.add_argument(f"--{kind}", type=Path, required=True)
    parser.add_argument(
        "--only", nargs="+", default=[""], help="the repositories with such a word in their name"
    )
    parser.add_argument("--home", type=Path, help="a farm to use, and not a new one")
    arguments = parser.parse_args()
    os.environ["FARM_FRONTENDS_DIR"] = str(Settings.load().frontends_folder)
    with tempfile.TemporaryDirectory() as home:
        farm = Farm(home=arguments.home or home)
        for model, kind in MODELS.items():
            if any(word in model for word in arguments.only):
                try:
                    measure(farm, model, getattr(arguments, kind))
                except FarmError as error:
                    print(f"{model}: {error}", flush=True)


if __name__ == "__main__":
    main()
