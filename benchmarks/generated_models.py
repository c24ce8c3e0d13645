"""Compose small models from seeds, and take each through the farm.

    python -m benchmarks.generated_models [--first SEED] [--count N] [--write FOLDER] [--processes N]

A refusal that names no node, a crash, or a difference from onnxruntime is a fault: the exit status is 1.
"""

import sys
from functools import partial
from pathlib import Path

from benchmarks.model_trials import new_parser, report
from tests.support.generated import write_generated


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--seeds", type=int, nargs="+", help="these seeds, in the place of a run of them")
    parser.add_argument("--write", type=Path, help="only write the models, each in a folder of this one")
    arguments = parser.parse_args()
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    if arguments.write:
        for seed in seeds:
            write_generated(seed, arguments.write / str(seed))
    else:
        sys.exit(not report({str(seed): partial(write_generated, seed) for seed in seeds}, arguments))


if __name__ == "__main__":
    main()
