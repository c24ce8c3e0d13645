"""The real inputs that two engines are compared on, as .npz files by input name."""

from collections.abc import Callable, Sequence
from pathlib import Path

from farm.client import Job
from farm.diff.sides import Side
from farm.errors import InputError
from farm.records.budget import QUANTIZED, halves
from farm.runtime.samples import find_samples, load_feed
from farm.settings import Settings
from farm.shapes.kept import write_arrays
from farm.submit.raw_samples import preprocess_for_job


def gather_samples(
    sides: Sequence[Side], given: Sequence[Path], folder: Path, warn: Callable[[str], None]
) -> list[Path]:
    """Those that were given, or else the jobs' own, less any that calibrated either engine."""
    folder.mkdir()
    if given:
        signature = sides[0].signature
        if isinstance(job := sides[0].source, Job):  # texts, images or audio, as its own submit read them
            given, _ = preprocess_for_job(Settings.load(), job.report.source, job.spec, given)
        for number, sample in enumerate(find_samples(signature, given)):
            feed = load_feed(sample, signature.inputs)
            for tensor in signature.inputs:
                if tensor.dtype != "string" and (dtype := feed[tensor.name].dtype).kind in "OUSc":
                    message = (
                        f"{sample.where}: {tensor.name} is {dtype.name}, and the model takes {tensor.dtype}"
                    )
                    raise InputError(message, "save it with that type")
            write_arrays(feed.items(), folder / f"{number:06}.npz")
        return sorted(folder.iterdir())
    specs = [(side, side.source, side.source.spec) for side in sides if isinstance(side.source, Job)]
    for side in sides if specs else ():
        if side.manifest.graph.precision in QUANTIZED and not isinstance(side.source, Job):
            warn(f"{side.name} may have been calibrated on these samples; name its job, or pass --samples")
    seen: set[str] = set()
    for side, _, spec in specs:
        if side.manifest.graph.precision in QUANTIZED:
            seen.update(halves(blob.sha256 for blob in spec.samples)[0])
    for _, job, spec in specs:
        for blob in spec.samples:
            if blob.sha256 not in seen:
                seen.add(blob.sha256)
                job.copy_file(blob, folder / f"{blob.sha256}.npz")
    return sorted(folder.iterdir())
