"""The command line. Nothing heavy is imported until a command runs."""

import sys

from tfkiln.errors import Error, printable

_TYPER_INTERRUPTED = 130


def main() -> None:
    from tfkiln.cli.commands import app

    try:
        app(prog_name="tfkiln")
    except SystemExit as exit:
        sys.exit("error: interrupted." if exit.code == _TYPER_INTERRUPTED else exit.code)
    except (Error, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except MemoryError:
        sys.exit("error: out of memory. Use smaller inputs, or cut the model with --input and --output.")
