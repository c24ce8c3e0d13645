"""`farm export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from farm.cli import options
from farm.cli.jobs import Selection
from farm.cli.output import print_json, say, warn

app = typer.Typer(help="Write engines in the layout that a server loads.", no_args_is_help=True)


class TritonBackend(StrEnum):
    tensorrt = "tensorrt"
    python = "python"


@app.command()
def triton(
    jobs: options.JobRefs,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="REPO", help="The model repository; made if it is new.")
    ],
    name: Annotated[
        str | None, typer.Option(help="The model's name in Triton; the job's by default.")
    ] = None,
    batching: Annotated[
        bool | None,
        typer.Option(
            "--batching/--no-batching",
            help="Whether Triton may join requests along the first axis; by default, where that is safe.",
            show_default=False,
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Replace an edited config.pbtxt, and keep a copy of it.")
    ] = False,
    as_json: options.Json = False,
    backend: Annotated[
        TritonBackend | None,
        typer.Option(
            help="Triton's backend. By default python, around `farm.Engine`, where tensorrt cannot serve.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Add engines to a Triton model repository. Jobs of one name become one model, for several GPUs."""
    from farm.export.triton import export_models

    chosen = Selection(jobs)
    models = export_models(
        chosen.backend,
        chosen.job_ids,
        output,
        name=name,
        batching=batching,
        force=force,
        triton_backend=backend.value if backend else None,
    )
    if as_json:
        print_json(models)
    for model in models:
        if not as_json:
            news = "wrote" if model.is_new else "already there:"
            say(f"{news} {', '.join(f'{model.folder}/{model.version}/{plan}' for plan in model.plans)}")
            why = f", since {model.no_batching_reason}" if model.no_batching_reason else ""
            say(f"  max_batch_size {model.max_batch_size}{why}")
            if model.backend == "python":
                why = f", since {model.backend_reason}" if model.backend_reason else ""
                say(f"  backend python{why}")
        warn(f"{model.name}: {warning}" for warning in model.warnings)
