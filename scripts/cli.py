"""`simlens COMMAND key=value …`: finds the command, answers `--help` at once, and reports errors plainly."""

import signal
import sys
from importlib import resources

from simlens import __version__
from simlens.runtime.errors import InputError

COMMANDS = {
    "run": ("inference.chain.command", "ChainSettings"),
    "sources": ("simlens.commands", "SourcesSettings"),
    "mock": ("simlens.commands", "CatalogueSettings"),
    "model": ("detector.modelling.command", "ModelCommandSettings"),
    "train": ("detector.neural.train.command", "TrainSettings"),
    "detect": ("detector.detect", "DetectSettings"),
    "sensitivity": ("sensitivity.commands", "SensitivitySettings"),
    "excess": ("sensitivity.commands", "ExcessSettings"),
    "posterior": ("inference.commands", "PosteriorSettings"),
    "imaging": ("sensitivity.imaging", "ImagingSettings"),
    "forecast": ("inference.forecast", "ForecastSettings"),
}
"""The module that holds each command's function, which has the command's name, and its settings."""
_COMMON = """
Every command takes out=FOLDER, seed=N and device=cpu|cuda. Repeat a command to resume it.
`--cfg job` lists every key with its default, and `--multirun key=a,b` runs each value in turn."""


def main() -> None:
    """The console entry point."""
    command, *arguments = sys.argv[1:] or ["--help"]
    if command == "--version":
        print(f"simlens {__version__}")
    elif command in ("-h", "--help"):
        listing = "\n".join(f"  {name:<12} {_help(name).splitlines()[0]}" for name in COMMANDS)
        print(f"usage: simlens COMMAND key=value ...\n\n{listing}\n{_COMMON}\n`simlens COMMAND --help` gives examples.")
    elif command not in COMMANDS:
        sys.exit(f"simlens: there is no command {command!r}. Choose from {', '.join(COMMANDS)}.")
    elif {"-h", "--help"} & set(arguments):
        print(_help(command) + _COMMON)
    else:
        from .launch import launch

        try:
            launch(command, *COMMANDS[command], arguments)
        except InputError as error:
            sys.exit(f"simlens {command}: {error}")
        except KeyboardInterrupt:
            print(f"\nsimlens {command}: stopped. The same command resumes it.", file=sys.stderr)
            sys.exit(128 + signal.SIGINT)


def _help(command: str) -> str:
    """The comment at the head of the command's config file."""
    lines = (resources.files("simlens.conf") / f"{command}.yaml").read_text(encoding="utf-8").splitlines()
    return "".join(line[2:] + "\n" for line in lines if line.startswith("#"))


if __name__ == "__main__":
    main()
