"""This module is the command line. Heavy libraries load only once a command runs."""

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
from nirflow.storage.options import spelling_for
from nirflow.tasks.call import options_for

Command = Callable[..., bool]
"""A command returns whether all is well."""


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        """Run a command, and hide the credentials that Click's own errors would quote from its arguments."""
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
    """Add the options of the function's name, `--json` and `--debug`, and turn errors into a line and an exit code."""

    @functools.wraps(function)
    def guarded(as_json: bool, debug: bool, **arguments: Any) -> None:
        from nirflow.storage.parallel import processes

        processes.anticipate("nirflow.storage.formats.hdf5.sandbox_child")
        from nirflow.terminal import Terminal, one_line

        terminal = Terminal(as_json, debug)
        try:
            with spelling_for("command line"):
                code = (
                    0
                    if function(
                        terminal,
                        **{name: value for name, value in arguments.items() if value != () and value is not False},
                    )
                    else 1
                )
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
    for found in options_for(function.__name__):
        is_switch, text = found.type is bool, found.help + " Repeatable." * found.repeatable
        kind = found.type if found.type in (int, float) else None
        details: dict[str, Any] = (
            {"is_flag": True} if is_switch else {"metavar": found.metavar, "type": kind, "multiple": found.repeatable}
        )
        made.params.append(click.Option([found.flag, found.name], help=text, **details))
    made.params.append(click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON."))
    made.params.append(click.Option(["--debug"], is_flag=True, help="Show tracebacks."))
    return made


def _report(terminal: Any, function: Callable[..., Any], *places: Any, **options: Any) -> bool:
    """Call a function that gives a report, and print its progress and that report."""
    with terminal.progress() as progress:
        report = function(*places, progress=progress, **options)
    terminal.report(report)
    return bool(report.ok)


@command
@click.argument("src")
@click.argument("dst")
def convert(terminal: Any, src: str, dst: str, **options: Any) -> bool:
    """Convert a file, folder or glob.

    SRC and DST are paths or URLs. DST's suffix picks the format. For a folder or a glob, a/net.nir
    becomes DST/a/net.nir.zarr. After an interruption, the same command resumes.
    """
    return _report(terminal, nirflow.convert, src, dst, check=False, **options)


@command
@click.argument("src", nargs=-1, required=True)
@click.argument("dst")
def export(terminal: Any, src: tuple[str, ...], dst: str, **options: Any) -> bool:
    """Join recordings into one dataset.

    SRC may have fields, as in 'runs/{chip}/{run}.h5', which become columns. DST is a .zarr, .h5, .npz,
    .parquet or .csv, or with parts a folder. After an interruption, the same command resumes.
    """
    return _report(terminal, nirflow.export, src, dst, check=False, **options)


@command
@click.argument("store")
def recover(terminal: Any, store: str, **options: Any) -> bool:
    """Make a store of what a live recording had flushed before it crashed."""
    report = nirflow.recover(store, **options)
    for result in report.results:
        terminal.result(result)
    terminal.report(report)
    return report.ok


@command
@click.argument("job")
def run(terminal: Any, job: str, **options: Any) -> bool:
    """Run a job file as a Prefect flow.

    It uses the Prefect server that is configured, or that of `nirflow serve`, or else an embedded one.
    """
    return _report(terminal, nirflow.run, job, check=False, **options)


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
def validate(terminal: Any, src: tuple[str, ...], **options: Any) -> bool:
    """Report everything that is wrong with graphs and recordings.

    Errors give exit code 1; warnings do not.
    """
    return _report(terminal, nirflow.validate, src, **options)


@command
@click.argument("store")
def verify(terminal: Any, store: str, **options: Any) -> bool:
    """Check a store, or a folder of them, for damage.

    With --against, the exit code is 0 only if every source has a full copy, so that it may be deleted.
    """
    return _report(terminal, nirflow.verify, store, check=False, **options)


@command
@click.argument("a")
@click.argument("b")
def diff(terminal: Any, a: str, b: str, **options: Any) -> bool:
    """Compare two documents, in any formats, bit for bit."""
    differences = nirflow.diff(a, b, **options)
    terminal.differences(differences)
    return not differences


@command
@click.argument("a")
@click.argument("b")
def compare(terminal: Any, a: str, b: str, **options: Any) -> bool:
    """Show where recording B departs from A, as a chip's does from a simulator's."""
    with terminal.progress() as progress:
        comparison = nirflow.compare(a, b, progress=progress, **options)
    terminal.comparison(comparison)
    return comparison.ok


@command
@click.argument("src")
def inspect(terminal: Any, src: str, **options: Any) -> bool:
    """Show what a file or store holds."""
    terminal.summary(nirflow.inspect(src, **options))
    return True


@command
def stages(terminal: Any) -> bool:
    """List the installed stages, with their options."""
    from nirflow.tasks.stages.specs import describe_stages

    terminal.stages(describe_stages())
    return True
