"""What a repository's config says, and why one is refused. None of this needs PyTorch."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from farm import InputError
from farm.models.repository import open_repository
from tests.support.fleet import finish, start_farm
from tests.support.repositories import write_repository
from tests.support.servers import HOST

COMMIT = "c" * 40
POOLED = [{"type": f"sentence_transformers.models.{kind}", "path": ""} for kind in ("Transformer", "Pooling")]
HUB = {
    "owner/pickled": ({}, ["pytorch_model.bin"]),
    "owner/custom": ({"auto_map": {"AutoModel": "own.Model"}}, ["model.safetensors", "own.py"]),
    "owner/plain": ({}, ["model.safetensors"]),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        path = self.path.removeprefix("/api/models").partition("?")[0]
        name = "/".join(path.split("/")[1:3])
        status, headers, content = 200, {"X-Repo-Commit": COMMIT, "ETag": '"1"'}, {}
        if name not in HUB:
            status, headers = 401, {"X-Error-Code": "GatedRepo" if "gated" in name else "RepoNotFound"}
        elif "/tree/" in path:
            content = [
                {"type": "file", "path": n, "size": 1, "oid": "1"} for n in ("config.json", *HUB[name][1])
            ]
        else:
            content = HUB[name][0]
        body = json.dumps(content).encode()
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(body))):
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def test_each_refusal_names_its_cause_before_any_weights_are_downloaded(tmp_path):
    with ThreadingHTTPServer((HOST, 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        variables = {"HF_ENDPOINT": f"http://{HOST}:{server.server_port}", "HF_HOME": str(tmp_path / "hub")}
        variables |= {"NO_PROXY": HOST, "HF_HUB_DISABLE_TELEMETRY": "1"}
        models = [f"hf://{name}" for name in ("owner/gated", "owner/missing", *HUB)]
        try:
            done = finish(start_farm(tmp_path, variables, "submit", *models, "--dry-run"))
        finally:
            server.shutdown()
    said = " ".join(done.stderr.split())
    assert done.returncode == 2
    assert "owner/gated is gated" in said
    assert "the hub has no repository owner/missing" in said
    assert f"owner/pickled@{COMMIT} has only pickled weights (pytorch_model.bin)" in said
    assert f"owner/custom@{COMMIT} needs remote code" in said
    assert "farm frontend install torch" in said
    assert not [path for path in server.asked if path.endswith((".py", ".bin", ".safetensors"))]


@pytest.mark.parametrize(
    ("architecture", "config", "task", "parts"),
    [
        ("BertForMaskedLM", {}, "fill-mask", 0),
        ("BertModel", {}, "feature-extraction", 0),
        ("Dinov2Model", {"image_size": 518}, "image-feature-extraction", 0),
        ("GPT2LMHeadModel", {}, "text-generation", 0),
        ("T5WithLMHeadModel", {}, "text2text-generation", 2),
        ("BartForSequenceClassification", {"is_encoder_decoder": True}, "text-classification", 0),
        ("Wav2Vec2ForSequenceClassification", {"conv_kernel": [10]}, "audio-classification", 0),
        ("Wav2Vec2ForCTC", {"conv_kernel": [10]}, "automatic-speech-recognition", 0),
        (
            "WhisperForConditionalGeneration",
            {"num_mel_bins": 80, "is_encoder_decoder": True},
            "automatic-speech-recognition",
            2,
        ),
        (None, {"pretrained_cfg": {}, "num_classes": 1000}, "image-classification", 0),
    ],
)
def test_the_task_comes_from_the_config(tmp_path, architecture, config, task, parts):
    found = open_repository(str(write_repository(tmp_path, config | {"architectures": [architecture]})))
    assert (found.task, len(found.parts(task))) == (task, parts)


def test_a_sentence_model_is_pooled_and_has_its_own_limit(tmp_path):
    files = {"modules.json": POOLED, "sentence_bert_config.json": {"max_seq_length": 256}, "own.py": ""}
    found = open_repository(str(write_repository(tmp_path, {"max_position_embeddings": 512}, files)))
    assert (found.task, found.most_tokens, "own.py" in found.model_files) == (
        "sentence-embedding",
        256,
        False,
    )


@pytest.mark.parametrize(
    ("config", "task", "cause"),
    [
        ({}, "fillmask", "did you mean fill-mask"),
        ({}, "sentence-embedding", "no modules.json"),
        ({"quantization_config": {"bits": 4}}, None, "quantized for another runtime"),
        ([1], None, "not a JSON object"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, config, task, cause):
    with pytest.raises(InputError, match=cause):
        open_repository(str(write_repository(tmp_path, config))).check(task, lambda _: False)
