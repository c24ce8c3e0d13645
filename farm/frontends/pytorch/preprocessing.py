"""Turn texts, images or audio into a model's inputs: the shapes of all, and the data of a few."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import InputError, listed
from farm.frontends.pytorch import media
from farm.frontends.pytorch.arrays import write_arrays
from farm.frontends.pytorch.failures import cause_of
from farm.frontends.pytorch.media import Arrays

_MOST_WITH_DATA = 32
_TEXTS_AT_ONCE = 1000

Spec = Mapping[str, Any]  # an input's name and shape
Shapes = tuple[tuple[int, ...], ...]  # in the order of the inputs


def preprocess(
    preprocessor: str,
    kind: str,
    items: Sequence[Any],
    inputs: Sequence[Spec],
    rows: int,
    most_tokens: int | None,
    folder: str,
) -> dict[str, Any]:
    """Writes N.npz, the smallest first. The shapes of the other items come back with their counts."""
    lengths: list[int] = []
    make: Callable[[int], Arrays]
    if kind == "texts":
        texts = _Texts(preprocessor, inputs, most_tokens)
        lengths, most_tokens = list(texts.lengths(items)), texts.limit

        def make(index: int) -> Arrays:
            return _fitted(texts.encode(items[index]), inputs, rows, kind)

        examples = {length: index for index, length in enumerate(lengths)}
        by_length = {length: _shapes(make(index)) for length, index in examples.items()}
        shapes = [by_length[length] for length in lengths]
    else:

        def make(index: int) -> Arrays:
            return _fitted(media.read(preprocessor, kind, items[index]), inputs, rows, kind)

        shapes = [_shapes(make(index)) for index in range(len(items))]
    usable = [index for index in range(len(items)) if not lengths or lengths[index]]
    chosen = _spread(usable, shapes)
    for number, index in enumerate(chosen):
        write_arrays(make(index), Path(folder) / f"{number}.npz")
    names = [spec["name"] for spec in inputs]
    counts = Counter(shapes[index] for index in usable) - Counter(shapes[index] for index in chosen)
    return {
        "chosen": [dict(zip(names, shapes[index], strict=True)) for index in chosen],
        "others": [{"shapes": dict(zip(names, s, strict=True)), "count": n} for s, n in counts.items()],
        "empty": [index for index, length in enumerate(lengths) if not length],
        "overlong": {index: n for index, n in enumerate(lengths) if most_tokens and n > most_tokens},
        "most_tokens": most_tokens,
    }


class _Texts:
    """With a tokenizer.json, neither transformers nor PyTorch is imported."""

    def __init__(self, folder: str, inputs: Sequence[Spec], most_tokens: int | None) -> None:
        self._tokenizer = tokenizer = _tokenizer(Path(folder))
        shape = next((spec["shape"] for spec in inputs if len(spec["shape"] or ()) == 2), (None, None))
        self._fixed = shape[1] if isinstance(shape[1], int) else None
        self.limit = self._fixed or most_tokens
        self._pad_id = _pad_id(Path(folder), tokenizer) if self._fixed else 0
        tokenizer.no_padding()  # the file keeps whatever was set when it was saved

    def lengths(self, texts: Sequence[Sequence[str]]) -> Iterator[int]:
        self._tokenizer.no_truncation()
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [t[0] if len(t) == 1 else tuple(t) for t in texts[start : start + _TEXTS_AT_ONCE]]
            yield from map(len, self._tokenizer.encode_batch_fast(some))

    def encode(self, text: Sequence[str]) -> Arrays:
        if self.limit:
            self._tokenizer.enable_truncation(self.limit)
        found = self._tokenizer.encode(*text)
        if self._fixed:
            found.pad(self._fixed, pad_id=self._pad_id)
        rows = {
            "input_ids": found.ids,
            "attention_mask": found.attention_mask,
            "token_type_ids": found.type_ids,
            "position_ids": range(len(found)),
        }
        return {name: np.array([row], np.int64) for name, row in rows.items()}


def _tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    try:
        if (folder / "tokenizer.json").is_file():
            return Tokenizer.from_file(str(folder / "tokenizer.json"))
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        return loaded.backend_tokenizer
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises the root class itself
        raise InputError(
            f"the tokenizer cannot be loaded: {cause_of(error)}",
            "give --preprocessor a repository that has a tokenizer.json, or pass the samples as .npz files",
        ) from error


def _pad_id(folder: Path, tokenizer: Any) -> int:
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    file = folder / "tokenizer_config.json"
    token = json.loads(file.read_bytes()).get("pad_token") if file.is_file() else None
    token = token.get("content") if isinstance(token, dict) else token
    return (token and tokenizer.token_to_id(token)) or 0


def _fitted(arrays: Arrays, inputs: Sequence[Spec], rows: int, kind: str) -> Arrays:
    """A model's only input takes the preprocessor's main array, whatever it is called."""
    fitted = {}
    for spec in inputs:
        name, declared = spec["name"], spec["shape"]
        array = arrays.get(name, next(iter(arrays.values())) if len(inputs) == 1 else None)
        if array is None:
            raise InputError(
                f"the model has the input {name}, and from {kind} the preprocessor makes {listed(arrays)}",
                "pass samples of the kind that the model takes, or pass them as .npz files",
            )
        batch = declared[0] if declared and isinstance(declared[0], int) else rows
        fitted[name] = array = np.repeat(array, batch, axis=0)
        sizes = zip(declared or (), array.shape, strict=False)
        if declared and (len(declared) != array.ndim or any(isinstance(a, int) and a != b for a, b in sizes)):
            raise InputError(
                f"{name} has the shape {declared}, and the preprocessor makes {list(array.shape)}",
                "pass samples of the kind that the model takes, or name its own --preprocessor",
            )
    return fitted


def _shapes(arrays: Arrays) -> Shapes:
    return tuple(array.shape for array in arrays.values())


def _spread(indices: Sequence[int], shapes: Sequence[Shapes]) -> list[int]:
    """Items at even steps from the smallest to the largest."""
    ordered = sorted(indices, key=shapes.__getitem__)
    places = np.linspace(0, len(ordered) - 1, min(len(ordered), _MOST_WITH_DATA)).round().astype(int)
    return [ordered[place] for place in places]
