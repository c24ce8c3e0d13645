"""A repository in the hub's layout, there or in a folder: its files, and what its config says of it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from farm.errors import InputError, did_you_mean, listed, on_os_error
from farm.frontends.files import find_entry
from farm.models import hub

CONFIG_FILE = "config.json"
PARTS = ("encoder", "decoder")
# By how the name of a model's class ends.
TASKS = {
    "feature-extraction": (),
    "sentence-embedding": (),
    "fill-mask": ("ForMaskedLM",),
    "text-classification": ("ForSequenceClassification",),
    "token-classification": ("ForTokenClassification",),
    "question-answering": ("ForQuestionAnswering",),
    "text-generation": ("ForCausalLM", "LMHeadModel"),
    "text2text-generation": ("ForConditionalGeneration", "WithLMHeadModel", "MTModel"),
    "image-feature-extraction": (),
    "image-classification": ("ForImageClassification", "ForImageClassificationWithTeacher"),
    "object-detection": ("ForObjectDetection",),
    "semantic-segmentation": ("ForSemanticSegmentation",),
    "depth-estimation": ("ForDepthEstimation",),
    "image-to-text": ("VisionEncoderDecoderModel",),
    "audio-classification": ("ForAudioClassification",),
    "automatic-speech-recognition": ("ForCTC", "SpeechEncoderDecoderModel"),
}
_WITH_A_DECODER = ("text2text-generation", "image-to-text", "automatic-speech-recognition")
PREPROCESSOR_FILE = re.compile(
    r"(config|(generation|tokenizer|preprocessor|processor)_config|tokenizer|special_tokens_map|added_tokens"
    r"|normalizer|vocab)\.json|(vocab|merges)\.txt|(spiece|sentencepiece\.bpe|spm|tokenizer)\.model"
    r"|(source|target)\.spm|chat_template\.jinja"
)
_MODEL = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(modules|sentence_bert_config)\.json"
    r"|\d+_\w+/(config\.json|model\.safetensors)"
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_NO_LIMIT = 1_000_000  # tokenizers write 1e30 for none


@dataclass(frozen=True)
class Repository:
    source: str  # with its commit, if it is on the hub
    folder: Path
    names: tuple[str, ...]  # of its files, which may be yet to download
    on_hub: str | None = None  # OWNER/REPO

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.on_hub else None

    @cached_property
    def config(self) -> Mapping[str, Any]:
        return self._object(CONFIG_FILE)

    @cached_property
    def preprocessor_files(self) -> dict[str, Path]:
        return self._fetch(filter(PREPROCESSOR_FILE.fullmatch, self.names))

    @cached_property
    def model_files(self) -> dict[str, Path]:
        """No other file is downloaded, so no code and no pickle."""
        return self._fetch(filter(_MODEL.fullmatch, self.names)) | self.preprocessor_files

    @property
    def architecture(self) -> str | None:
        named = self.config.get("architectures")
        return str(named[0]) if isinstance(named, list) and named else None

    @cached_property
    def task(self) -> str:
        config, name = self.config, self.architecture or ""
        hears = any("conv_kernel" in key or "mel_bins" in key for key in config)
        if self._is_sentence_model:
            return "sentence-embedding"
        if "pretrained_cfg" in config:  # timm
            return "image-classification" if config.get("num_classes") else "image-feature-extraction"
        endings = [(len(end), task) for task, ends in TASKS.items() for end in ends if name.endswith(end)]
        task = max(endings)[1] if endings else "feature-extraction"
        if hears:
            heard = {
                "text2text-generation": _WITH_A_DECODER[-1],
                "text-classification": "audio-classification",
            }
            return heard.get(task, task)
        sees = "image_size" in config or "num_channels" in config
        return "image-feature-extraction" if task == "feature-extraction" and sees else task

    def parts(self, task: str) -> tuple[str, ...]:
        """Empty for a model that is one engine."""
        is_split = task == "text2text-generation" or self.config.get("is_encoder_decoder")
        return PARTS if task in _WITH_A_DECODER and is_split else ()

    @cached_property
    def most_tokens(self) -> int | None:
        """The longest text that the model takes."""
        own = self._object("sentence_bert_config.json").get("max_seq_length")
        tokenizer = self._object("tokenizer_config.json").get("model_max_length")
        return _least(own, tokenizer, self._positions("max_position_embeddings", "n_positions"))

    @property
    def most_generated(self) -> int | None:
        """The longest sequence that its decoder takes, the prompt included."""
        return self._positions("max_target_positions", "max_position_embeddings", "n_positions")

    def check(self, task: str | None, is_built_in: Callable[["Repository"], bool]) -> None:
        """Refuse what cannot be built, before any weights are downloaded.

        Many repositories still carry the code of an architecture that transformers has since taken in.
        """
        if task is not None and task not in TASKS:
            raise InputError(
                f"there is no task {task}", f"{did_you_mean(task, TASKS)}use {listed(TASKS, 20)}"
            )
        if task == "sentence-embedding" and not self._is_sentence_model:
            raise InputError(
                f"{self.source} has no modules.json that says how to pool", "use --task feature-extraction"
            )
        if self._has_own_code and not is_built_in(self):
            raise InputError(
                f"{self.source} needs remote code, and the farm never runs a repository's code",
                "if you trust it, load it in Python and pass the module to Farm().submit",
            )
        if not any(re.fullmatch(r"model[\w-]*\.safetensors", name) for name in self.names):
            raise _no_weights(self.source, self.names)
        if self.config.get("quantization_config"):
            raise InputError(
                f"{self.source} has weights that were quantized for another runtime",
                "name the repository that it was made from",
            )

    @property
    def _has_own_code(self) -> bool:
        classes = self.config.get("auto_map")
        return isinstance(classes, dict) and any(name.startswith("AutoModel") for name in classes)

    @cached_property
    def _is_sentence_model(self) -> bool:
        modules = self._json("modules.json") or []
        if not isinstance(modules, list) or not all(map(_is_module, modules)):
            raise InputError(f"{self.source}: modules.json is not a list of modules", "download it again")
        return any(module["type"].endswith("Pooling") for module in modules)

    def _positions(self, *keys: str) -> int | None:
        config = self.config.get("decoder") or self.config.get("text_config") or self.config
        size = _least(next((config[key] for key in keys if isinstance(config, dict) and key in config), None))
        return size - 2 if size and size % 64 == 2 else size  # RoBERTa and its kin count from 2

    def _fetch(self, names: Iterable[str]) -> dict[str, Path]:
        if self.on_hub:
            return {name: hub.download(self.on_hub, self.commit, name) for name in names}
        return {name: self.folder / name for name in names}

    def _json(self, name: str) -> Any:
        if name not in self.names:
            return None
        path = self._fetch([name])[name]
        try:
            with on_os_error(f"cannot read {path}", "check the file"):
                return json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}", "mend it, or download it again") from None

    def _object(self, name: str) -> Mapping[str, Any]:
        found = self._json(name) or {}
        if not isinstance(found, dict):
            raise InputError(f"{self.source}: {name} is not a JSON object", "mend it, or download it again")
        return found


def is_repository(source: str) -> bool:
    if source.startswith(hub.SCHEME):
        return not hub.split_name(source)[2]
    path = Path(source).expanduser()
    return (path / CONFIG_FILE).is_file() and find_entry(path) is None


def open_repository(source: str) -> Repository:
    """Only its config is downloaded."""
    if not source.startswith(hub.SCHEME):
        folder = Path(source).expanduser().absolute()
        if not folder.is_dir():
            raise InputError(f"{source} is not a folder", "name a model's folder, or hf://OWNER/REPO")
        return Repository(source, folder, _files_in(folder))
    name, revision, file = hub.split_name(source)
    if file:
        raise InputError(f"{source} names a file, and a repository is needed", f"write hf://{name}")
    try:
        folder = hub.download(name, revision, CONFIG_FILE).parent  # which is named after the commit
    except InputError as error:
        try:
            names = hub.list_files(name, revision)
        except InputError:
            raise error from None
        raise error if CONFIG_FILE in names else _no_weights(source, names) from None
    try:
        names = hub.list_files(name, folder.name)
    except InputError:  # offline, with what an earlier submit downloaded
        names = list(_files_in(folder))
        if names == [CONFIG_FILE]:
            raise
    return Repository(f"{hub.SCHEME}{name}@{folder.name}", folder, tuple(sorted(names)), name)


def _files_in(folder: Path) -> tuple[str, ...]:
    with on_os_error(f"cannot read {folder}", "check the folder"):
        files = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file()]
    return tuple(sorted(path.relative_to(folder).as_posix() for path in files))


def _no_weights(source: str, names: Iterable[str]) -> InputError:
    names = list(names)
    graphs = sorted((name for name in names if name.endswith(".onnx")), key=len)
    instead = f"name an ONNX file of its own, such as {source.rstrip('/')}/{graphs[0]}" if graphs else ""
    if CONFIG_FILE not in names:
        message = f"{source} has no {CONFIG_FILE}, so it is not a transformers or timm model"
        return InputError(message, instead or "name a model's file in it, as hf://OWNER/REPO/PATH")
    if pickles := [name for name in names if name.endswith(_PICKLES) and "model" in name]:
        return InputError(
            f"{source} has only pickled weights ({listed(pickles, 2)}), which can run code when loaded",
            instead
            or "name a revision that has safetensors, as in hf://OWNER/REPO@refs/pr/1; or, if you trust it, "
            "load it in Python, call save_pretrained(FOLDER), and submit that folder",
        )
    return InputError(f"{source} has no model.safetensors", instead or "save the model with save_pretrained")


def _is_module(module: Any) -> bool:
    return (
        isinstance(module, dict)
        and isinstance(module.get("type"), str)
        and isinstance(module.get("path"), str)
        and re.fullmatch(r"\w*", module["path"]) is not None
    )


def _least(*sizes: Any) -> int | None:
    return min((size for size in sizes if isinstance(size, int) and 1 < size < _NO_LIMIT), default=None)
