"""Submit live modules, and print the jobs' ids and the errors. The arguments are where the farm lies."""

import json
import os
import sys

import numpy as np
import torch


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 3)

    def forward(self, x, scale):
        return {"scores": self.linear(x).softmax(-1) * scale}


class Branching(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x
        return -x


class Exotic(torch.nn.Module):
    def forward(self, x):
        return torch.special.zeta(x, x)


def main():
    from farm import Farm, FarmError

    module, dims = Scorer(), {"batch": (1, 4, 8)}
    example = (torch.randn(4, 6), torch.randn(4, 1))
    program = torch.export.export(module, example, dynamic_shapes=[{0: torch.export.Dim("rows")}] * 2)
    np.savez("sample.npz", x=np.ones((1, 6)), scale=np.ones((1, 1)))
    found = {
        "module": Farm().submit(module, samples=[(torch.randn(n, 6), torch.randn(n, 1)) for n in (1, 8)]).id,
        "program": Farm().submit(program, dims=dims).id,
        "from files": Farm().submit(module, samples="sample.npz", dims=dims).id,
        "is_training": module.training,
    }
    for name, bad in (("branch", Branching()), ("operator", Exotic())):
        try:
            Farm().submit(bad, samples=example[0])
        except FarmError as error:
            found[name] = str(error)
    print(json.dumps(found))


if __name__ == "__main__":
    sys.path += sys.argv[1:]
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path[1:])  # for the workers that it starts
    main()
