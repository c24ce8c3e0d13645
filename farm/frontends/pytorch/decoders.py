"""Models that generate. One graph does both prefill, where its cache is empty, and each later step."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from farm.errors import ModelError
from farm.frontends.pytorch.graphs import Axes
from farm.frontends.pytorch.parts import Part, Tensors, taken_by

PAST, PRESENT, CROSS = "past_key_values", "present", "cross"
_TOTAL = "past + sequence"
_SOURCE = "encoder_sequence"
_EXAMPLE_PAST, _EXAMPLE_STEP = 5, 3
_TOLERANCE = 1e-3  # of the logits' norm


class Stepping(Part):
    """A part that is fed its own cache."""

    def first(self, request: Tensors) -> Tensors:
        """The inputs of the first call for a request."""
        raise NotImplementedError

    def after(self, inputs: Tensors, outputs: Tensors, tokens: Any) -> Tensors:
        """The inputs of the next call."""
        following = inputs | {"input_ids": tokens}
        following |= {n.replace(PRESENT, PAST): t for n, t in outputs.items() if n.startswith(PRESENT)}
        if "attention_mask" in inputs:
            following["attention_mask"] = torch.cat([inputs["attention_mask"], torch.ones_like(tokens)], 1)
        if "position_ids" in inputs:
            following["position_ids"] = inputs["position_ids"][:, -1:] + torch.ones_like(tokens).cumsum(1)
        return following

    def _set_example(self, first: Tensors, tokens: Any) -> None:
        self.example = self.after(first, self.run(first), tokens)
        for name in self.example:
            if name.startswith(PAST):
                self.axes[name] = {0: "batch", 2: "past"}
                self.axes[name.replace(PAST, PRESENT)] = {0: "batch", 2: _TOTAL}
        self.axes |= {name: {0: "batch", 1: "sequence"} for name in ("input_ids", "position_ids", "logits")}

    def _check_logits(self, whole: Any) -> None:
        """`whole` is from the model itself, for all the example's tokens at once."""
        expected, found = whole[:, _EXAMPLE_PAST:], self.run(self.example)["logits"]
        if not (found - expected).norm() <= _TOLERANCE * expected.norm():
            raise _no_cache(self.model)


class Decoder(Stepping):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._tokens = _some_tokens()
        cache = getattr(model(input_ids=self._tokens, use_cache=True), PAST, None)
        self._layout = _layout(model, cache)
        self.axes["attention_mask"] = {0: "batch", 1: _TOTAL}
        prompt, rest = self._tokens.split([_EXAMPLE_PAST, _EXAMPLE_STEP], 1)
        self._set_example(self.first({"input_ids": prompt}), rest)

    def first(self, request: Tensors) -> Tensors:
        tokens = request["input_ids"]
        mask = torch.ones_like(tokens)
        positions = taken_by(self.model.forward, {"position_ids": mask.cumsum(1) - 1})
        return {"input_ids": tokens, "attention_mask": mask} | positions | _empty(self._layout, len(tokens))

    def run(self, inputs: Tensors) -> Tensors:
        others = {name: tensor for name, tensor in inputs.items() if not name.startswith(PAST)}
        found = self.model(**others, past_key_values=_cache(inputs, PAST), use_cache=True)
        return {"logits": found.logits} | _named(found.past_key_values, PRESENT)

    def check(self) -> None:
        self._check_logits(self.model(input_ids=self._tokens, use_cache=False).logits)


class Encoder(Part):
    """It also makes the keys and values of the decoder's cross-attention, so that no step repeats that."""

    def __init__(self, model: Any, example: Tensors, axes: Mapping[str, Axes]) -> None:
        super().__init__(model)
        self.example = taken_by(model.get_encoder().forward, example)
        for name in self.example:
            self.axes[name] = {i: _SOURCE if n == "sequence" else n for i, n in axes[name].items()}
        self.axes |= {name: {0: "batch", 2: _SOURCE} for name in self.run(self.example) if CROSS in name}

    def run(self, inputs: Tensors) -> Tensors:
        hidden = self.model.get_encoder()(**inputs).last_hidden_state
        # The exporter drops all of this step that the outputs do not need.
        start = torch.zeros(hidden.shape[0], 1, dtype=torch.int64)
        cache = _decode(self.model, start, hidden, None, DynamicCache(), DynamicCache()).past_key_values
        return {"last_hidden_state": hidden} | _named(cache.cross_attention_cache, CROSS)


class CrossDecoder(Stepping):
    def __init__(self, model: Any, example: Tensors, axes: Mapping[str, Axes]) -> None:
        super().__init__(model)
        self.encoder = Encoder(model, example, axes)
        self._tokens = _some_tokens()
        prompt, rest = self._tokens.split([_EXAMPLE_PAST, _EXAMPLE_STEP], 1)
        hidden = self.encoder.run(self.encoder.example)["last_hidden_state"]
        self._width = hidden.shape[2]
        cache = _decode(model, prompt, hidden, None, DynamicCache(), DynamicCache()).past_key_values
        self._layout = _layout(model, cache.self_attention_cache)
        self._set_example(self.first(self.encoder.example) | {"input_ids": prompt}, rest)
        varies = any(len(own) > 1 for name, own in self.encoder.axes.items() if name in self.encoder.example)
        for name in self.example:
            if name.startswith(CROSS):
                self.axes[name] = {0: "batch"} | ({2: _SOURCE} if varies else {})
        self.axes["encoder_attention_mask"] = {0: "batch", 1: _SOURCE}

    def first(self, request: Tensors) -> Tensors:
        found = self.encoder.run({name: request[name] for name in self.encoder.example})
        rows = len(found.pop("last_hidden_state"))
        start = self.model.generation_config.decoder_start_token_id or 0
        inputs = {"input_ids": torch.full((rows, 1), start)}
        if "input_ids" in request:  # the mask of audio is not as long as what the encoder makes of it
            inputs["encoder_attention_mask"] = request["attention_mask"]
        return inputs | _empty(self._layout, rows) | found

    def run(self, inputs: Tensors) -> Tensors:
        keys = inputs[f"{CROSS}.0.key"]
        hidden = keys.new_zeros(keys.shape[0], keys.shape[2], self._width)  # only its shape is read
        mask, caches = inputs.get("encoder_attention_mask"), (_cache(inputs, PAST), _cache(inputs, CROSS))
        found = _decode(self.model, inputs["input_ids"], hidden, mask, *caches)
        return {"logits": found.logits} | _named(found.past_key_values.self_attention_cache, PRESENT)

    def check(self) -> None:
        whole = self.model(**self.encoder.example, decoder_input_ids=self._tokens, use_cache=False)
        self._check_logits(whole.logits)


def _decode(model: Any, tokens: Any, hidden: Any, mask: Any, own: Any, cross: Any) -> Any:
    return model(
        decoder_input_ids=tokens,
        encoder_outputs=BaseModelOutput(last_hidden_state=hidden),
        past_key_values=EncoderDecoderCache(own, cross),
        use_cache=True,
        **({} if mask is None else {"attention_mask": mask}),
    )


def _some_tokens() -> Any:
    return torch.arange(4, 4 + 2 * (_EXAMPLE_PAST + _EXAMPLE_STEP)).reshape(2, -1)


def _layout(model: Any, cache: Any) -> dict[str, tuple[int, int]]:
    """The heads and width of each tensor of the cache."""
    layers = getattr(cache, "layers", ())
    if not layers or not all(getattr(getattr(layer, "keys", None), "ndim", 0) == 4 for layer in layers):
        raise _no_cache(model)
    return {name: (tensor.shape[1], tensor.shape[3]) for name, tensor in _named(cache, PAST).items()}


def _empty(layout: Mapping[str, tuple[int, int]], rows: int) -> Tensors:
    return {name: torch.zeros(rows, heads, 0, width) for name, (heads, width) in layout.items()}


def _named(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}.{number}.{kind}": tensor
        for number, layer in enumerate(cache.layers)
        for kind, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _cache(inputs: Tensors, prefix: str) -> Any:
    """Every layer keeps all its tokens. A sliding window is left to the mask."""
    layers = sum(name.startswith(prefix) and name.endswith(".key") for name in inputs)
    return DynamicCache([(inputs[f"{prefix}.{n}.key"], inputs[f"{prefix}.{n}.value"]) for n in range(layers)])


def _no_cache(model: Any) -> ModelError:
    return ModelError(
        f"{type(model).__name__} does not keep its state in a plain cache of keys and values",
        "use --task feature-extraction, which needs no cache, or export it yourself and submit the ONNX file",
        code="frontend",
    )
