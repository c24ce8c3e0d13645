"""What the profiles after the first add to a plan's size."""

from dataclasses import dataclass
from typing import Any

from farm.models.onnx_file import external_locations, open_model
from farm.records.manifest import ENGINE_FILE
from farm.units import counted, format_size
from farm.workers.pipeline.task import BuildTask, Conversion, Planned

_NOTABLE_SHARE, _NOTABLE_BYTES = 0.2, 1_000_000


@dataclass(frozen=True)
class Weighed:
    added: int
    warnings: tuple[str, ...] = ()

    def findings(self) -> dict[str, Any]:
        return {"further_profile_bytes": self.added, "warnings": self.warnings}


def weigh(task: BuildTask, conversion: Conversion, planned: Planned) -> Weighed:
    """The profiles share the weights, and each has kernels of its own. Only another build could be exact."""
    model, count = conversion.model_path(task), len(planned.profiles)
    files = [model, *(model.parent / name for name in external_locations(model, open_model(model)))]
    plan = (task.folder / ENGINE_FILE).stat().st_size
    added = max(plan - sum(file.stat().st_size for file in files), 0) * (count - 1) // count
    if added < max(_NOTABLE_SHARE * plan, _NOTABLE_BYTES):
        return Weighed(added)
    warning = (
        f"the plan's size is {format_size(plan)}, and about {format_size(added)} of that is for its "
        f"{counted(count - 1, 'further profile')}; fewer profiles (--max-profiles) make it smaller"
    )
    return Weighed(added, (warning,))


def has_further_profiles(task: BuildTask, planned: Planned) -> bool:
    return len(planned.profiles) > 1 and (task.folder / ENGINE_FILE).exists()
