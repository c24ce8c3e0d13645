"""Answer the farm's calls, each a line of JSON, until it closes the pipe. A model stays loaded."""

import importlib
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[2]


def import_farm() -> None:
    """By its path. With its parent on `sys.path`, the farm's own packages would hide this environment's."""
    spec = importlib.util.spec_from_file_location("farm", _PACKAGE / "__init__.py")
    assert spec and spec.loader
    sys.modules["farm"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def answer(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    from farm.errors import FarmError
    from farm.frontends.pytorch.failures import cause_of, lacking_package

    module, _, name = function.partition(".")
    try:
        found = getattr(importlib.import_module(f"farm.frontends.pytorch.{module}"), name)
        return {"result": found(**arguments)}
    except Exception as error:
        traceback.print_exc()
        known = lacking_package(error) if isinstance(error, ImportError) else error
        if not isinstance(known, FarmError):
            return {"kind": "unexpected", "message": cause_of(error)}
        return {
            "kind": type(known).__name__,
            "message": known.message,
            "hint": known.hint,
            "code": known.code,
        }


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print goes to the log
    import_farm()
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
