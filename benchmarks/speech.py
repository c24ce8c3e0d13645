"""Two speech models that predict their output's length: how much of each TensorRT takes, and how fast.

    python benchmarks/speech.py piper|kokoro [--model FILE] [--tf32] [--verify MODE] [--build-only]

The model is submitted with --fallback to a new farm. Its result is then held to onnxruntime on the CPU, on
sentences that the build has not seen, and both are timed: on one sentence again and again, and then on a
new one in each call. The sentences are seeded random phonemes, and Piper's noise scales are 0. --build-only
needs no GPU. Without --model, the file is downloaded.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from farm import Engine, Farm
from farm.host.resources import usable_cores
from farm.models.source import locate_model

MODELS = {
    "piper": "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "kokoro": "hf://onnx-community/Kokoro-82M-v1.0-ONNX/onnx/model.onnx",
}
SAMPLE_RATES = {"piper": 22050, "kokoro": 24000}
SAMPLED_PHONEMES = {"piper": (8, 40, 100), "kokoro": (10, 40)}
TIMED_PHONEMES = {"piper": (15, 50, 90), "kokoro": (15, 35)}
CALLS = 7
NEW_SENTENCES = 40
WARM_UP_SECONDS = 3  # TensorRT-RTX compiles faster kernels for a new shape while it runs


def sentence(name, phonemes, seed=None):
    random = np.random.default_rng(phonemes if seed is None else seed)
    if name == "kokoro":
        ids = [0, *random.integers(43, 69, phonemes), 0]
        style = random.normal(0, 0.1, (1, 256)).astype(np.float32)
        return {"input_ids": np.array([ids]), "style": style, "speed": np.ones(1, np.float32)}
    # A start mark, the phonemes with a pad after each, and an end mark.
    ids = [1, 0, *(id_ for phoneme in random.integers(14, 39, phonemes) for id_ in (phoneme, 0)), 2]
    scales = np.array([0, 1, 0], np.float32)
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}


def build(name, model, folder, **options):
    (folder / "samples").mkdir()
    for phonemes in SAMPLED_PHONEMES[name]:
        np.savez(folder / "samples" / f"{phonemes}.npz", **sentence(name, phonemes))
    started = time.perf_counter()
    job = Farm(home=folder / "home").submit(model, samples=[folder / "samples"], fallback=True, **options)
    report = job.wait().report
    print(f"{report.state} in {time.perf_counter() - started:.0f} s")
    if report.error:
        print(job.logs())
    rows = report.partition.describe() if report.partition else [("in TensorRT", "all, as one engine")]
    for label, text in rows:
        print(f"{label}: {text}")
    checked = report.verification
    print(f"verification: level {checked.level}, {checked.outcome}", checked.reason, *checked.notes, sep="; ")
    return job


def seconds_for(run, feeds):
    seconds = []
    for feed in feeds:
        started = time.perf_counter()
        run(feed)
        seconds.append(time.perf_counter() - started)
    return seconds


def time_parts(engine):
    """From now on, each call of each of a bundle's engines is added to the result."""
    seconds = {}
    for name, runner in getattr(engine._runner, "runners", {}).items():
        calls = seconds[name] = []

        def run(*arguments, calls=calls, untimed=runner.run, **options):
            started = time.perf_counter()
            outputs = untimed(*arguments, **options)
            calls.append(time.perf_counter() - started)
            return outputs

        runner.run = run
    return seconds


def describe_times(engine, session, parts, feeds):
    seconds = seconds_for(engine.run, feeds)
    on_gpu = statistics.median(seconds)
    on_cpu = statistics.median(seconds_for(lambda feed: session.run(None, feed), feeds))
    shares = (f"{name} {1e3 * statistics.median(calls[-len(feeds) :]):.1f}" for name, calls in parts.items())
    return (
        f"{1e3 * on_gpu:.1f} ms ({', '.join([*shares, f'worst {1e3 * max(seconds):.1f}'])}) "
        f"against onnxruntime's {1e3 * on_cpu:.1f} ms ({on_cpu / on_gpu:.1f}x)"
    )


def new_sentences(name, seed=0):
    lengths = np.random.default_rng(seed).integers(
        min(TIMED_PHONEMES[name]), max(TIMED_PHONEMES[name]), NEW_SENTENCES
    )
    return [sentence(name, length, [seed, number]) for number, length in enumerate(lengths)]


def decibels(signal, copy):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(copy.astype(np.float64) - signal))


def spectrum(audio):
    frames = np.lib.stride_tricks.sliding_window_view(audio.ravel(), 1024)[::256]
    return abs(np.fft.rfft(frames * np.hanning(1024)))


def compare(name, engine, session, parts, phonemes):
    feed = sentence(name, phonemes)
    (expected,) = session.run(None, feed)
    (actual,) = engine.run(feed).values()
    if actual.shape == expected.shape:
        match = (
            f"max error {abs(actual - expected).max():.1e} of a peak of {abs(expected).max():.2f}, "
            f"{decibels(expected, actual):.0f} dB, {decibels(spectrum(expected), spectrum(actual)):.0f} dB "
            "without the phase"
        )
    else:
        match = f"MISMATCH: {actual.size} samples, and onnxruntime gives {expected.size}"
    warm = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm:
        engine.run(feed)
    times = describe_times(engine, session, parts, [feed] * CALLS)
    print(f"{phonemes} phonemes, {expected.size / SAMPLE_RATES[name]:.1f} s of audio: {match}; {times}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("--model")
    parser.add_argument("--tf32", action="store_true")
    parser.add_argument("--verify", default="auto")
    parser.add_argument("--build-only", action="store_true")
    arguments = parser.parse_args()
    model = locate_model(arguments.model or MODELS[arguments.name])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        job = build(arguments.name, model, folder, tf32=arguments.tf32, verify=arguments.verify)
        if arguments.build_only:
            return
        engine = Engine.load(job.fetch(folder / "out", allow_mismatch=True))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = usable_cores()
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        print(f"onnxruntime {onnxruntime.__version__} has {usable_cores()} cores")
        parts = time_parts(engine)
        for phonemes in TIMED_PHONEMES[arguments.name]:
            compare(arguments.name, engine, session, parts, phonemes)
        print(
            "a new sentence in each call:",
            describe_times(engine, session, parts, new_sentences(arguments.name)),
        )
        print("calls that fell back to onnxruntime:", engine.fallbacks)


if __name__ == "__main__":
    main()
