"""Folders in the hub's layout, for tests that do not need their weights."""

import json


def write_repository(folder, config, files=()):
    folder.mkdir(exist_ok=True)
    for name, content in {"config.json": config, "model.safetensors": "", **dict(files)}.items():
        (folder / name).write_text(json.dumps(content))
    return folder
