"""`otro tune`."""

from typing import Annotated, Literal

import typer

app = typer.Typer()


@app.command()
def tune(
    model: Annotated[str, typer.Option(help="A folder or a Hugging Face Hub id.")],
    engine: Annotated[
        Literal["auto", "embedded", "vllm"],
        typer.Option(help="auto is vllm if that is installed and there is a GPU."),
    ] = "auto",
    revision: Annotated[str | None, typer.Option(help="A commit or branch on the Hub.")] = None,
    context_length: Annotated[
        int | None, typer.Option(min=2, help="In tokens. By default, all that the model has.")
    ] = None,
    memory_mb: Annotated[int | None, typer.Option(help="For the tables and the pools.")] = None,
    cores: Annotated[int | None, typer.Option(help="The most threads for rebuilds.")] = None,
    smallest_chunk: Annotated[int | None, typer.Option(help="In tokens.")] = None,
    longest_epoch: Annotated[int | None, typer.Option(help="In accesses.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every measurement.")] = False,
) -> None:
    """Show what the service would measure and choose at start-up, without serving."""
    import asyncio
    from contextlib import nullcontext

    from pydantic import TypeAdapter, ValidationError

    from otro_base.schema import describe
    from otro_service.model import StartError
    from otro_service.startup import loaded
    from otro_service.tuning import Budget, Tuning

    def progress(step: str) -> nullcontext[None]:
        typer.echo(f"==> {step}", err=True)
        return nullcontext()

    given = {
        "memory_mb": memory_mb,
        "cores": cores,
        "smallest_chunk": smallest_chunk,
        "longest_epoch": longest_epoch,
    }
    try:
        budget = Budget.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        raise typer.BadParameter(describe(error)) from None
    try:
        with loaded(
            model,
            engine_name=engine,
            progress=progress,
            revision=revision,
            context_length=context_length,
        ) as pipeline:
            asyncio.run(pipeline.tune(budget))
    except StartError as error:
        raise SystemExit(f"Error: {error}") from None
    assert pipeline.tuning_metrics
    tuning = pipeline.tuning_metrics.tuning
    report = "\n".join(tuning.report())
    typer.echo(TypeAdapter(Tuning).dump_json(tuning, indent=1) if as_json else report)
