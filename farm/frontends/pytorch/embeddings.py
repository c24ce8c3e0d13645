"""A sentence-transformers model: the encoder, then the modules that its `modules.json` lists."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from farm.errors import InputError
from farm.frontends.pytorch.graphs import Axes
from farm.frontends.pytorch.parts import Plain, Tensors

_INSTEAD = "build the encoder alone with --task feature-extraction, and do the rest yourself"
# In the order in which sentence-transformers joins them, by the keys of its older files.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LOWEST = -1e4  # below any embedding, and within fp16


class Embedder(Plain):
    def __init__(self, model: Any, example: Tensors, axes: Mapping[str, Axes], folder: Path) -> None:
        super().__init__(model, example, axes, "forward", ())
        self._modes: Sequence[str] = ()
        self.head = torch.nn.Sequential()
        for module in json.loads((folder / "modules.json").read_bytes())[1:]:
            kind, place = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                self._modes = _pooling_modes(json.loads((place / "config.json").read_bytes()))
            elif kind == "Dense":
                self.head.extend(_dense(place))
            elif kind == "Normalize":
                self.head.append(_Normalize())
            else:
                raise InputError(f"the farm does not know the module {module['type']}", _INSTEAD)
        self.eval()

    def run(self, inputs: Tensors) -> Tensors:
        tokens = super().run(inputs)["last_hidden_state"]
        mask = inputs["attention_mask"].unsqueeze(-1).to(tokens.dtype)
        pooled = [_pool(mode, tokens, mask) for mode in self._modes]
        return {"sentence_embedding": self.head(torch.cat(pooled, 1))}


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, rows: Any) -> Any:
        return torch.nn.functional.normalize(rows, dim=1)


def _pooling_modes(config: Mapping[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for key, mode in _MODES.items() if config.get(key)]
    modes = [named] if isinstance(named, str) else named
    if not modes or not set(modes) <= set(_MODES.values()):
        raise InputError(f"the farm does not know the pooling {modes}", _INSTEAD)
    return modes


def _pool(mode: str, tokens: Any, mask: Any) -> Any:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(mask == 0, _LOWEST).amax(1)
    if mode in ("weightedmean", "lasttoken"):
        places = mask * torch.ones_like(mask).cumsum(1)
        mask = places if mode == "weightedmean" else (places == places.amax(1, keepdim=True)) * mask
    count = mask.sum(1).clamp(min=1)  # a row that is all padding gives zeros
    return (tokens * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def _dense(folder: Path) -> list[Any]:
    config = json.loads((folder / "config.json").read_bytes())
    path = config.get("activation_function", "torch.nn.Tanh")
    activation = getattr(torch.nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if activation is None:
        raise InputError(f"the farm does not know the activation {path}", _INSTEAD)
    if not (folder / "model.safetensors").is_file():
        raise InputError(
            f"the module {folder.name} has no model.safetensors, and no pickle is loaded", _INSTEAD
        )
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = load_file(folder / "model.safetensors")
    layer.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return [layer, activation()]
