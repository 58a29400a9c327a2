"""The command line: `python -m opaque_backend`."""

import argparse
import sys
from pathlib import Path

import opaque_backend as ob
from opaque_backend.errors import OpaqueBackendError


def _inspect(given: argparse.Namespace) -> int:
    program = ob.load(given.file)
    # A file's text must not drive the terminal.
    print("".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in repr(program)))
    if given.stablehlo:
        given.stablehlo.write_text(program.as_text(), encoding="utf-8")
    return 0


def _doctor(_: argparse.Namespace) -> int:
    from opaque_backend.report.doctor import doctor

    return 0 if doctor() else 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m opaque_backend")
    commands = parser.add_subparsers(required=True)
    inspect = commands.add_parser(
        "inspect", help="print a saved program's signature, islands and versions"
    )
    inspect.add_argument("file", type=Path)
    inspect.add_argument("--stablehlo", type=Path, metavar="OUT", help="write its StableHLO here")
    inspect.set_defaults(run=_inspect)
    doctor = commands.add_parser(
        "doctor", help="print versions, devices and the cache, and run a self-test"
    )
    doctor.set_defaults(run=_doctor)
    given = parser.parse_args()
    try:
        return int(given.run(given))
    except (OpaqueBackendError, OSError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
