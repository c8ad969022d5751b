"""The `sayso` command. Each subcommand imports what it needs, so that mistakes are reported at once."""

import atexit
import gc
import io
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

import sayso
from sayso.errors import SaysoError, UsageError
from sayso.report.text import printable

app = typer.Typer(
    help="Train Hugging Face language models to act, by reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change.")]
AgentName = Annotated[str, typer.Argument(metavar="RUN", help="A run folder, an export or a model's name.")]
Which = Annotated[str, typer.Option(help="last, best, an update's number, or 0 for the untrained agent.")]
Greedy = Annotated[bool, typer.Option("--greedy", help="Take the likeliest action, and do not sample.")]


def _show_version(asked: bool) -> None:
    if asked:
        print(f"sayso {sayso.__version__}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def _recipes_help() -> str:
    """Each built-in recipe, with the first sentence of its opening comment."""
    lines = []
    for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml")):
        comment = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        lines.append(f"  {path.stem:<12}{re.split('[.] [A-Z]|[.]$', comment)[0]}")
    example = "  sayso train quickstart updates=10 optimizer.lr=5e-5 output=runs/first"
    return "\n".join(["\b\nRecipes:", *lines, "\n\b\nExample:", example])  # \b keeps a paragraph's lines


@app.command(epilog=_recipes_help())
def train(
    recipe: Annotated[str, typer.Argument(help="A built-in recipe's name, a YAML file or a run folder.")],
    overrides: Overrides = None,
) -> None:
    """Train an agent. The same command again resumes the run."""
    folder = sayso.train(recipe, overrides or [])
    if _is_main():
        print(f"Done. See {folder / 'report.html'}, or run: sayso eval {folder}")


@app.command("eval")
def evaluate(
    run: AgentName,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(help="How many held-out levels to play.")] = 200,
    greedy: Greedy = False,
    checkpoint: Which = "last",
    samples: Annotated[
        int | None, typer.Option(metavar="K", help="Play each level K times, and add pass@K.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the episodes as JSON lines.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")] = False,
) -> None:
    """Measure an agent on levels that training never uses."""
    with _output_to_stderr():
        found = sayso.evaluate(
            run,
            overrides or [],
            episodes=episodes,
            greedy=greedy,
            checkpoint=checkpoint,
            samples=samples,
            save=save,
        )
    from sayso.training.evaluation import describe

    if _is_main():
        print(json.dumps(found) if as_json else printable(describe(found)))


@app.command()
def play(
    run: AgentName,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(help="How many episodes to show.")] = 1,
    seed: Annotated[
        int | None, typer.Option(help="The first level's seed. By default, a held-out one.")
    ] = None,
    greedy: Greedy = False,
    checkpoint: Which = "last",
    delay: Annotated[float, typer.Option(help="Seconds that a step waits for you at a terminal.")] = 1.0,
    manual: Annotated[bool, typer.Option("--manual", help="Start with you in control.")] = False,
) -> None:
    """Watch an agent play, and take over with Enter."""
    from sayso.commands.play import play

    play(
        run,
        overrides or [],
        checkpoint=checkpoint,
        greedy=greedy,
        seed=seed,
        episodes=episodes,
        delay=delay,
        manual=manual,
    )


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A run folder, or several to compare.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The HTML file to write.")] = None,
) -> None:
    """Write a page with learning curves, times and episodes. It works during a run too."""
    from sayso.report import write_report

    print(printable(str(write_report(runs, output))))


@app.command()
def generalise(
    run: AgentName,
    overrides: Overrides = None,
    episodes: Annotated[int, typer.Option(help="How many held-out levels to play in each test.")] = 200,
    test: Annotated[list[str] | None, typer.Option(help="Play only this test. It may be repeated.")] = None,
    greedy: Greedy = False,
    checkpoint: Which = "last",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")] = False,
) -> None:
    """Measure a BabyAI agent on GLAM's generalisation tests."""
    from sayso.commands import generalise

    with _output_to_stderr():
        found = generalise.measure(run, overrides or [], test or [], episodes, greedy, checkpoint)
    if _is_main():
        print(json.dumps(found) if as_json else generalise.table(found))


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    overrides: Overrides = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write the adapter alone, for PEFT.")] = False,
    checkpoint: Which = "last",
) -> None:
    """Write a run's model as a folder that plain transformers loads."""
    print(sayso.export(run, folder, overrides or [], adapter=adapter, checkpoint=checkpoint))


@app.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[str, typer.Argument(help="A Python script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")
    ] = None,
    run_as: Annotated[
        str | None, typer.Option("--as", help="trl or trlx: the library that it imports.")
    ] = None,
    config_file: Annotated[
        Path | None, typer.Option("--config_file", "--config-file", help="An accelerate or DeepSpeed file.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option("--workers", "--num_processes", help="How many processes.")
    ] = None,
) -> None:
    """Run a script in one process or several."""
    from sayso.compat.launch.script import launch_script

    raise typer.Exit(
        launch_script(script, arguments or [], config_file=config_file, run_as=run_as, workers=workers)
    )


@app.command()
def doctor() -> None:
    """Print versions, devices and precision, and try an exchange between two processes."""
    from sayso.commands.doctor import diagnose

    for label, text in diagnose():
        print(f"{label:<14}{text}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows has a narrow encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("sayso").setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    atexit.register(gc.freeze)  # collecting torch's and transformers' objects at exit takes two seconds
    try:
        app(prog_name="sayso")
    except SaysoError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _is_main() -> bool:
    """Whether this process prints the result. Under torchrun or srun, every worker runs the command."""
    from sayso.distributed.ranks import find_rank_info, launched

    return not launched() or find_rank_info().rank == 0


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Keep standard output for the result. Environments print too, also from C code and other processes."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
