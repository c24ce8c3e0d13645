"""The `farm` command: parse, call the client, render."""

import os
import sys


def main() -> None:
    import gc

    for stream in (sys.stdout, sys.stderr):  # a name may hold what the terminal's encoding lacks
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.disable()  # start-up makes many objects and no garbage; collecting during it costs a tenth of its time
    from farm.cli.app import make_app
    from farm.cli.output import print_error, print_json
    from farm.errors import FarmError, on_missing_package
    from farm.records.results import Failure
    from farm.text import redact

    try:
        with on_missing_package():
            app = make_app(sys.argv[1] if len(sys.argv) > 1 else "")
            gc.freeze()
            gc.enable()
            app(prog_name="farm")
    except FarmError as error:
        print_error(error)
        if "--json" in sys.argv:
            print_json({"error": Failure.of(error)})
        sys.exit(error.exit_status)
    except BrokenPipeError:  # as in `farm jobs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception:  # a bug, whose message may quote a URL
        import traceback

        sys.exit(redact(traceback.format_exc().rstrip()))
