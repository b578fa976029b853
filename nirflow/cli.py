"""The command line. Heavy libraries load only once a command runs."""

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import click

import nirflow
from nirflow.storage import secrets
from nirflow.storage.errors import Cancelled, NirflowError, UsageError

Command = Callable[..., bool]
"""Returns whether all is well."""

_HINTS = [
    ("--dt", "TIME", "For a file that does not say: the length of a step, such as 1ms."),
    ("--axes", "NAMES", "For such a file: its axes, such as sample,time,neuron."),
    ("--time-unit", "UNIT", "For such a file: the unit of its times, such as ms."),
    ("--columns", "NAMES", "For such a table: what its columns are, such as time,neuron."),
    ("--t0", "TIME", "For such a file: when it starts.  [default: 0]"),
    ("--t-max", "TIME", "For such a file: when it ends.  [default: with its data]"),
    ("--neurons", "N", "For such a file: how many neurons there are.  [default: as in its data]"),
    ("--sensor", "WxH", "For such a file: the width and height of its sensor, such as 346x260."),
    ("--spikes", "NAME", "For such a file: an observable that is spikes, and so is counted. Repeatable."),
    ("--signal", "NAME", "For such a file: an observable that is a signal, and so is averaged. Repeatable."),
]


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Click's own errors quote arguments, which may hold credentials."""
        for argument in context.args:
            secrets.split(argument.partition("=")[2] if argument.startswith("--") else argument)
        try:
            return super().invoke(context)
        except click.UsageError as error:
            raise click.UsageError(secrets.scrub(error.format_message()), error.ctx) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="nirflow")
def main() -> None:
    """NIR graphs and spike recordings, to Zarr and back.

    Exit codes: 0 fine, 1 a problem in the data, 2 a wrong call.
    """


def command(function: Command) -> click.Command:
    """Adds `--json` and `--debug`, and turns errors into one line and an exit code."""

    @functools.wraps(function)
    def guarded(as_json: bool, debug: bool, **arguments: Any) -> None:
        from nirflow.storage.parallel import processes

        processes.anticipate("nirflow.storage.formats.hdf5.sandbox_child")
        from nirflow.terminal import Terminal, one_line

        terminal = Terminal(as_json, debug)
        try:
            code = 0 if function(terminal, **arguments) else 1
        except KeyboardInterrupt:
            click.echo("Interrupted. The same command resumes the work.", err=True)
            os._exit(130)  # without waiting for requests that may never return
        except Cancelled:
            click.echo("Cancelled. The same command resumes the work.", err=True)
            code = 130
        except BrokenPipeError:
            raise
        except Exception as error:
            if debug:
                raise
            ours = isinstance(error, NirflowError)
            message = str(error if ours else NirflowError(f"unexpected {type(error).__name__}: {error} (see --debug)"))
            if as_json:
                click.echo(json.dumps({"ok": False, "error": message}))
            click.echo(f"error: {one_line(message)}", err=True)
            code = 2 if isinstance(error, UsageError) else 1
        sys.exit(code)

    made = main.command()(guarded)
    made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."))
    made.params.append(click.Option(["--debug"], is_flag=True, help="Show tracebacks."))
    return made


exclude = click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave out such files. Repeatable.")


def hints(function: Command) -> Command:
    """What a file may not say about itself."""
    for name, metavar, text in reversed(_HINTS):
        function = click.option(name, metavar=metavar, help=text, multiple=metavar == "NAME")(function)
    return function


def resources(function: Command) -> Command:
    memory = click.option("--memory", default="1GiB", show_default=True, help="Peak memory to stay under.")
    workers = click.option("--workers", type=click.IntRange(min=1), help="Parallel tasks.  [default: all cores]")
    base = click.option("--base", metavar="SRC", help="What a store made by the stage delta was taken against.")
    return base(memory(workers(hints(function))))


def writing(function: Command) -> Command:
    """The options of the commands that write."""
    options = [
        click.option(
            "--to", metavar="FORMAT", help="Such as zarr, h5 or parquet; source is what a store was made from."
        ),
        click.option(
            "--stage", "stages", multiple=True, metavar="SPEC", help="Such as to-grid:dt=1ms,on=*/spikes. Repeatable."
        ),
        click.option("--compression", metavar="NAME", help="For HDF5 targets: gzip, gzip:LEVEL, lzf, szip or none."),
        exclude,
        click.option("--strict", is_flag=True, help="Refuse a document that has errors."),
        click.option("--overwrite", is_flag=True, help="Replace a target that holds something else."),
        click.option("--verify", is_flag=True, help="Read each result back and compare it with its source."),
        click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing."),
        click.option("--scheduler", metavar="URL", help="Run on this Dask cluster, such as tcp://host:8786."),
    ]
    return functools.reduce(lambda inner, option: option(inner), reversed(options), resources(function))


@command
@click.argument("src")
@click.argument("dst")
@click.option("--graph", metavar="G", help="Also validate recordings against this graph.")
@writing
def convert(terminal: Any, src: str, dst: str, **options: Any) -> bool:
    """Convert a file, folder or glob.

    SRC and DST are paths or URLs. DST's suffix picks the format. For a folder or a glob, a/net.nir
    becomes DST/a/net.nir.zarr. After an interruption, the same command resumes.
    """
    with terminal.progress() as progress:
        report = nirflow.convert(src, dst, progress=progress, check=False, **options)
    terminal.report(report)
    return report.ok


@command
@click.argument("src", nargs=-1, required=True)
@click.argument("dst")
@click.option("--nodes", metavar="NAMES", help="Such as lif1,lif2 or 'lif*'.")
@click.option("--observables", metavar="NAMES", help="Such as spikes.")
@click.option("--samples", metavar="NUMBERS", help="Of each source, such as 0:64.")
@click.option("--time", metavar="WINDOW", help="Such as 0s:250ms.")
@click.option("--where", multiple=True, metavar="CONDITION", help="Such as chip=a+b or label!=0. Repeatable.")
@click.option("--part-size", metavar="SIZE", help="Write a folder of parts with at most this much of values each.")
@click.option("--part-samples", type=int, metavar="N", help="Write a folder of parts with at most N samples each.")
@click.option("--graph", metavar="G", help="Check the result against this graph, and save that beside it.")
@writing
def export(terminal: Any, src: tuple[str, ...], dst: str, **options: Any) -> bool:
    """Join recordings into one dataset.

    SRC may have fields, as in 'runs/{chip}/{run}.h5', which become columns. DST is a .zarr, .h5, .npz,
    .parquet or .csv, or with parts a folder. After an interruption, the same command resumes.
    """
    with terminal.progress() as progress:
        report = nirflow.export(src, dst, progress=progress, check=False, **options)
    terminal.report(report)
    return report.ok


@command
@click.argument("store")
@click.option("--stage", "stages", multiple=True, metavar="SPEC", help="As given to nirflow.record. Repeatable.")
@click.option("--overwrite", is_flag=True, help="Replace a target that holds something else.")
@click.option("--force", is_flag=True, help="Take the recorder for dead, though it ran on another machine.")
@click.option("--memory", default="1GiB", show_default=True, help="Peak memory to stay under.")
def recover(terminal: Any, store: str, **options: Any) -> bool:
    """Make a store of what a live recording had flushed before it crashed."""
    report = nirflow.recover(store, **options)
    for result in report.results:
        terminal.result(result)
    terminal.report(report)
    return report.ok


@command
@click.argument("job")
@click.option("--only", metavar="PATTERN", help="Take only the files with such a name.")
@click.option("--dry-run", is_flag=True, help="Show the plan, and write nothing.")
@click.option("--workers", type=click.IntRange(min=1), help="Parallel tasks.  [default: as in the job]")
@click.option("--retry-failed", is_flag=True, help="Open again the unchanged files that are recorded as bad.")
def run(terminal: Any, job: str, **options: Any) -> bool:
    """Run a job file as a Prefect flow.

    It uses the Prefect server that is configured, or that of `nirflow serve`, or else an embedded one.
    """
    with terminal.progress() as progress:
        report = nirflow.run(job, progress=progress, check=False, **options)
    terminal.report(report)
    return report.ok


@command
@click.argument("jobs", metavar="JOB...", nargs=-1, required=True)
@click.option("--port", type=click.IntRange(1, 65535), default=4200, show_default=True, help="For the dashboard.")
def serve(terminal: Any, jobs: tuple[str, ...], port: int) -> bool:
    """Run jobs on their schedules, with a dashboard, until stopped.

    It starts a Prefect server on loopback, unless one is configured, as by PREFECT_API_URL.
    """
    from nirflow.flows.launch import serve_jobs

    serve_jobs([os.path.abspath(job) for job in jobs], port, terminal.event)
    return True


@command
@click.argument("src", nargs=-1, required=True)
@click.option("--graph", metavar="G", help="Also check that recordings fit this graph.")
@resources
def validate(terminal: Any, src: tuple[str, ...], **options: Any) -> bool:
    """Report everything that is wrong with graphs and recordings.

    Errors give exit code 1; warnings do not.
    """
    with terminal.progress() as progress:
        report = nirflow.validate(src, progress=progress, **options)
    terminal.report(report)
    return report.ok


@command
@click.argument("store")
@click.option("--against", metavar="SRC", help="Also prove that this source, or each in this folder, has a full copy.")
@click.option("--allow-partial", is_flag=True, help="Accept a copy that is right, but does not give its source back.")
@exclude
@resources
def verify(terminal: Any, store: str, **options: Any) -> bool:
    """Check a store, or a folder of them, for damage.

    With --against, the exit code is 0 only if every source has a full copy, so that it may be deleted.
    """
    with terminal.progress() as progress:
        report = nirflow.verify(store, progress=progress, check=False, **options)
    terminal.report(report)
    return report.ok


@command
@click.argument("a")
@click.argument("b")
@resources
def diff(terminal: Any, a: str, b: str, **options: Any) -> bool:
    """Compare two documents, in any formats, bit for bit."""
    differences = nirflow.diff(a, b, **options)
    terminal.differences(differences)
    return not differences


@command
@click.argument("a")
@click.argument("b")
@click.option("--tolerance", default=0, metavar="STEPS", help="How far apart two spikes may be and still match.")
@click.option("--lag", default="0", metavar="STEPS", help="By how much B is later; auto finds it for each observable.")
@click.option("--step", metavar="TIME", help="The step to compare in.  [default: the longer dt]")
@click.option("--graph", metavar="G", help="Report in this graph's order.")
@click.option(
    "--pair", "pairs", multiple=True, metavar="A=B", help="Nodes or observables that go together. Repeatable."
)
@click.option("--b", "b_hints", multiple=True, metavar="OPTION=VALUE", help="For B alone, as in axes=neuron,time.")
@click.option("--html", metavar="FILE", help="Also write a page with overlaid rasters and traces.")
@click.option("--fail-under", type=float, metavar="SCORE", help="Exit with 1 if any score is lower, as with 0.9.")
@resources
def compare(terminal: Any, a: str, b: str, b_hints: tuple[str, ...], **options: Any) -> bool:
    """Show where recording B departs from A, as a chip's does from a simulator's."""
    known = {name[2:].replace("-", "_") for name, _, _ in _HINTS}
    own = {name.replace("-", "_"): value for name, _, value in (text.partition("=") for text in b_hints)}
    if own.keys() - known:
        raise UsageError(f"--b sets one of {', '.join(name[2:] for name, _, _ in _HINTS)}, as in --b dt=100us")
    with terminal.progress() as progress:
        comparison = nirflow.compare(a, b, b_hints=own, progress=progress, **options)
    terminal.comparison(comparison)
    return comparison.ok


@command
@click.argument("src")
@click.option(
    "--plot", metavar="FILE", help="Save a graph's diagram, or a recording's spikes and traces: .png, .svg or .pdf."
)
@click.option("--sample", type=int, default=0, show_default=True, help="The sample to plot.")
@click.option("--base", metavar="SRC", help="What a store made by the stage delta was taken against.")
@hints
def inspect(terminal: Any, src: str, **options: Any) -> bool:
    """Show what a file or store holds."""
    terminal.summary(nirflow.inspect(src, **options))
    return True


@command
def stages(terminal: Any) -> bool:
    """List the installed stages, with their options."""
    from nirflow.tasks.stages.specs import described

    terminal.stages(described())
    return True
