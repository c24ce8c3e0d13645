"""Hand over a model and some real inputs; get checked TensorRT engines."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from farm.moved import MovedModules

if TYPE_CHECKING:
    from farm.client import Batch, Farm, Job
    from farm.client.cleaning import Collection
    from farm.client.doctor import Finding
    from farm.client.options import BatchRequest, SubmitOptions
    from farm.db.shape_sets import ShapeSets, ShapeSetSummary
    from farm.errors import AccessError, FarmError, InputError, JobFailedError, UnreachableError
    from farm.recorder import ShapeRecorder
    from farm.records.capabilities import Capabilities
    from farm.records.manifest import Manifest
    from farm.records.partition import Partition
    from farm.records.profile import Bounds, Profile
    from farm.records.reports import AttemptReport, BatchState, BatchSummary, JobReport, State, WorkerReport
    from farm.records.results import (
        Artifact,
        Culprit,
        Failure,
        OutputError,
        ProfileTiming,
        Repair,
        Toolchain,
        Verification,
    )
    from farm.records.shape_request import Observation
    from farm.records.signature import TensorSpec
    from farm.records.spec import BuildSpec
    from farm.runtime import Engine
    from farm.store.ownership import Adoption

sys.meta_path.append(MovedModules())

__version__ = "0.1.0"
__all__ = [
    "AccessError", "Adoption", "Artifact", "AttemptReport", "Batch", "BatchRequest", "BatchState",
    "BatchSummary", "Bounds", "BuildSpec", "Capabilities", "Collection",
    "Culprit", "Engine", "Failure", "Farm", "FarmError", "Finding", "InputError", "Job", "JobFailedError",
    "JobReport", "Manifest", "Observation", "OutputError", "Partition", "Profile", "ProfileTiming", "Repair",
    "ShapeRecorder", "ShapeSetSummary", "ShapeSets", "State", "SubmitOptions", "TensorSpec", "Toolchain",
    "UnreachableError", "Verification", "WorkerReport",
]  # fmt: skip

# Loaded on first use, so that a serving process never imports the database, nor the CLI NumPy.
_MODULES = {
    "client": ("Batch", "Farm", "Job"),
    "client.cleaning": ("Collection",),
    "client.doctor": ("Finding",),
    "client.options": ("BatchRequest", "SubmitOptions"),
    "db.shape_sets": ("ShapeSets", "ShapeSetSummary"),
    "errors": ("AccessError", "FarmError", "InputError", "JobFailedError", "UnreachableError"),
    "recorder": ("ShapeRecorder",),
    "records.capabilities": ("Capabilities",),
    "records.manifest": ("Manifest",),
    "records.partition": ("Partition",),
    "records.profile": ("Bounds", "Profile"),
    "records.reports": ("AttemptReport", "BatchState", "BatchSummary", "JobReport", "State", "WorkerReport"),
    "records.results": (
        "Artifact",
        "Culprit",
        "Failure",
        "OutputError",
        "ProfileTiming",
        "Repair",
        "Toolchain",
        "Verification",
    ),
    "records.shape_request": ("Observation",),
    "records.signature": ("TensorSpec",),
    "records.spec": ("BuildSpec",),
    "runtime": ("Engine",),
    "store.ownership": ("Adoption",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"farm.{module}"), name)
    raise AttributeError(f"module 'farm' has no attribute {name!r}")
