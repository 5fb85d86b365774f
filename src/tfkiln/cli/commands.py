"""The commands."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from tfkiln.backends.table import BACKENDS, EXPORTERS
from tfkiln.cli import options
from tfkiln.cli.model_flags import ModelChoice, with_model_flags
from tfkiln.cli.options import (
    Bounds,
    Feeds,
    Json,
    Threads,
    progress,
    show,
)
from tfkiln.cli.target_flags import chosen_options, with_target_flags
from tfkiln.errors import Error, import_extra
from tfkiln.files import refuse_overwriting, same_format, staged

app = typer.Typer(
    help="A compiler for TensorFlow models that needs no TensorFlow.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Target = Annotated[str | None, typer.Option("--to", metavar="TARGET", help=f"One of {', '.join(EXPORTERS)}.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"tfkiln {version('tfkiln')}")
        raise typer.Exit


@app.callback()
def _(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
@with_model_flags
def inspect(
    model: ModelChoice,
    to: Target = None,
    as_json: Json = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")] = None,
    bound: Bounds = None,
    profile: Annotated[str | None, typer.Option(help="`micro` tries the model for TFLite Micro.")] = None,
) -> None:
    """Show signatures, ops, variables, what runs where, and every blocker."""
    from tfkiln.reports import inspection

    with progress("Inspecting"):
        loaded = model.load()
        report = inspection.inspect(loaded, to, options.read_bounds(bound), profile)
    if html:
        from tfkiln.reports.page import render_page

        refuse_overwriting(html, loaded._program.source.files)
        with staged(html, same_format([".html", ".htm"], b"<!doctype html")) as draft:
            draft.write_text(render_page(model.path.name, report), encoding="utf-8", errors="backslashreplace")
    show(report, inspection.as_text(report), as_json)
    raise typer.Exit(1 if report["blockers"] else 0)


@app.command()
@with_model_flags
def run(
    model: ModelChoice,
    backend: Annotated[str, typer.Option(help=f"One of auto, {', '.join(BACKENDS)}.")] = "auto",
    feed: Feeds = None,
    out: Annotated[Path | None, typer.Option("-o", metavar="FILE.npz", help="Save the outputs here.")] = None,
    as_json: Json = False,
    threads: Threads = None,
    allow_read: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="Let datasets read files here.")] = None,
) -> None:
    """Call a model or a built C library once, and print or save its outputs."""
    from tfkiln.cli import feeds
    from tfkiln.reports import outputs
    from tfkiln.runtime.library import Library, is_library

    call: Callable[[Any], dict[str, Any]]
    with progress("Running"):
        if is_library(model.path):
            library, files = Library(model.path), list(model.path.iterdir())
            key = library.key_of(model.signature)
            call, inputs = library.signatures[key], library.types(key, "inputs")
        else:
            loaded = model.load()
            compiled = loaded.compile(backend, threads=threads, allow_read=allow_read or ())
            call, inputs, files = compiled.default, compiled.default.inputs, loaded._program.source.files
        results = call(feeds.read_feed(feed, inputs))
    if out:
        refuse_overwriting(out, [*files, *feeds.feed_files(feed)])
        outputs.save(results, out)
    else:
        show(outputs.as_lists(results) if as_json else None, outputs.as_text(results), as_json)


@app.command()
@with_model_flags
@with_target_flags
def convert(
    model: ModelChoice,
    out: Annotated[Path, typer.Option("-o", metavar="OUT", help="The file or folder to write.")],
    to: Target = None,
    bound: Bounds = None,
    quantize: Annotated[str | None, typer.Option(help="fp16, int8-weights, int4-weights, int8 or int16.")] = None,
    calibration: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="int8, int16, int4: sample inputs, as for --feed.")
    ] = None,
    integer_only: Annotated[bool, typer.Option("--integer-only", help="Use integers for every op.")] = False,
    io_type: Annotated[
        str, typer.Option(help="The type of float inputs and outputs: int8, uint8 or int16.")
    ] = "float32",
    memory_budget: Annotated[
        int | None, typer.Option(min=1, metavar="BYTES", help="Rematerialise to fit. Needs --bound.")
    ] = None,
    **target_options: Any,
) -> None:
    """Write the model as TFLite, a C library, StableHLO, a SavedModel, a GraphDef or MLIR."""
    refuse_overwriting(out, map(Path, calibration or ()))
    with progress("Converting"), options.reporting():
        loaded = model.load()
        loaded.convert(
            out,
            to,
            quantize=quantize,
            calibration=[options.read_feed([file], loaded) for file in calibration or ()],
            integer_only=integer_only,
            io_type=io_type,
            memory_budget=memory_budget,
            bounds=options.read_bounds(bound),
            **chosen_options(target_options),
        )


@app.command()
@with_model_flags
def verify(
    model: ModelChoice,
    artifact: Annotated[Path, typer.Argument(metavar="ARTIFACT", help="What `convert` wrote.")],
    feed: Feeds = None,
    tolerance: Annotated[float, typer.Option(help="The error allowed, as a share of each value's scale.")] = 2e-4,
    expect: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Outputs recorded from TensorFlow, to compare with too.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the inputs that are made up when there is no --feed.")] = 0,
    as_json: Json = False,
) -> None:
    """Run a model and its export side by side, and exit with 1 if they differ."""
    from tfkiln.reports import verification

    with progress("Verifying"):
        loaded = model.load()
        report = verification.verify(loaded, artifact, options.read_feed(feed, loaded), tolerance, seed, expect)
    show(report, verification.as_text(report), as_json)
    raise typer.Exit(0 if report["agrees"] else 1)


@app.command()
@with_model_flags
def bench(
    model: ModelChoice,
    backend: Annotated[list[str] | None, typer.Option(help="By default, each of them.")] = None,
    feed: Feeds = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to time each back end.")] = 1.0,
    as_json: Json = False,
    threads: Threads = None,
) -> None:
    """Measure latency, compile time and memory on each back end, and profile by layer."""
    from tfkiln.cli import feeds
    from tfkiln.reports import benchmark
    from tfkiln.runtime.library import Library, is_library

    with progress("Measuring"):
        if is_library(model.path):
            library = Library(model.path)
            key = library.key_of(model.signature)
            report = benchmark.bench_library(library, key, feeds.read_feed(feed, library.types(key, "inputs")), seconds)
        else:
            loaded = model.load()
            report = benchmark.bench(loaded, backend, options.read_feed(feed, loaded), seconds, threads)
    show(report, benchmark.as_text(report), as_json)


@app.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
def serve(words: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """Serve models over REST and gRPC, with TensorFlow Serving's flags."""
    import_extra("tfkiln.serving.server", "serve").serve(words or [])


@app.command(context_settings={"ignore_unknown_options": True})
def opt(words: Annotated[list[str] | None, typer.Argument(metavar="[FILE.mlir] [-o FILE] [-PASS ...]")] = None) -> None:
    """Run passes on MLIR text, as tf-opt does. --list-passes names them."""
    from tfkiln import opt_tool

    # `-o` is read here, since an option parser would find it inside every single-dash flag that has an o.
    words, out = list(words or ()), None
    if "-o" in words[:-1]:
        out = Path(words.pop(words.index("-o") + 1))
        words.remove("-o")
    flags = [word for word in words if word.startswith("-") and word != "-"]
    file, *extra = [word for word in words if word not in flags] or ["-"]
    if extra:
        raise Error(f"opt reads one file, but was given {file} and {extra[0]}. Write an option's value after `=`.")
    data = b"" if "--list-passes" in flags else sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    text = opt_tool.run(data.decode("utf-8-sig", "surrogateescape"), flags, "<stdin>" if file == "-" else file)
    if out is None:
        sys.stdout.write(text)
    else:
        refuse_overwriting(out, [Path(file)])
        with staged(out) as draft:
            draft.write_text(text, encoding="utf-8")
