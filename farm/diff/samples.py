"""The real inputs that two engines are compared on, as .npz files by input name."""

from collections.abc import Sequence
from pathlib import Path

from farm.client import Job
from farm.diff.sides import Side
from farm.records.budget import QUANTIZED, halves
from farm.runtime.samples import find_samples, load_feed
from farm.shapes.kept import write_arrays


def gather_samples(sides: Sequence[Side], given: Sequence[Path], folder: Path) -> list[Path]:
    """Those that were given, or else the jobs' own, less any that calibrated either engine."""
    folder.mkdir()
    if given:
        signature = sides[0].signature
        for number, sample in enumerate(find_samples(signature, given)):
            write_arrays(load_feed(sample, signature.inputs).items(), folder / f"{number:06}.npz")
        return sorted(folder.iterdir())
    specs = [(side, side.source.spec) for side in sides if isinstance(side.source, Job)]
    seen: set[str] = set()
    for side, spec in specs:
        if side.manifest.graph.precision in QUANTIZED:
            seen.update(halves(blob.sha256 for blob in spec.samples)[0])
    for side, spec in specs:
        for blob in spec.samples:
            if blob.sha256 not in seen and isinstance(side.source, Job):
                seen.add(blob.sha256)
                side.source.copy_file(blob, folder / f"{blob.sha256}.npz")
    return sorted(folder.iterdir())
