"""Small seeded PyTorch models, through the whole farm. With a GPU their engines are run."""

import json
import os
import shutil
import subprocess
import sysconfig
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from examples.generate import encode, generate
from farm import Engine, InputError
from farm.models.repository import open_repository
from tests.conftest import has_gpu
from tests.frontends.conftest import torch_python
from tests.test_readme import ROOT, blocks, run

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("with_torch")]
LEVEL = "engine" if has_gpu() else "graph"


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    subprocess.run([torch_python(), Path(__file__).with_name("make_torch.py"), folder], check=True)
    return folder


@pytest.fixture
def submit(farm, cli, made):
    """The jobs of a model that matches PyTorch."""

    def submit(model, samples, *flags):
        ran = cli(
            "submit", made / model, *(["--samples", made / samples] if samples else []), *flags, "--json"
        )
        assert ran.status == 0, ran.err + ran.out[-2000:]
        for job in ran.json:
            checked = job["verification"]
            assert (checked["level"], checked["outcome"]) == (LEVEL, "passed")
            assert checked["notes"][0].endswith("PyTorch's own output")
            assert not any("does not run" in note for note in checked["notes"])
        return [farm.job(job["id"]) for job in ran.json]

    return submit


def shapes(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


def test_a_sentence_model_gives_its_embedding(submit, made):
    import onnxruntime

    [job] = submit("embedder", "samples/texts.txt", "--dim", "batch=1:4")
    assert shapes(job.report.outputs) == {"sentence_embedding": ("batch", 8)}
    expected = np.load(made / "embedder/expected.npz")
    ids = expected["input_ids"]
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    padded = {name: np.pad(array, [(0, 0), (0, 3)]) for name, array in feed.items()}
    graph = job.fetch("out", onnx=True) / "converted.onnx"
    [found] = onnxruntime.InferenceSession(graph).run(None, padded)
    np.testing.assert_allclose(found, expected["embedding"], atol=1e-5)


def test_an_overlong_text_is_cut_and_named(farm, cli, made, tmp_path):
    (tmp_path / "long.txt").write_text("the cat\n" + "cat " * 100)
    ran = cli("shapes", "plan", made / "embedder", "--samples", "long.txt", "--json")
    assert "line 2 has 102 tokens, and the model takes 24" in " ".join(ran.err.split())
    assert ran.json["profiles"][-1]["input_ids"]["max"] == [1, 24]


def test_coverage_reads_texts_too(submit, cli, tmp_path):
    [job] = submit("embedder", "samples/texts.txt", "--dim", "batch=1:4")
    (tmp_path / "new.txt").write_text("the old cat sat\n" * 3 + "cat " * 20)
    found = cli("shapes", "coverage", job.id, "--samples", "new.txt", "--json").json
    assert (found["requests"], found["coverage"]) == (4, 0.75)


def test_pairs_reach_a_classifier_and_its_onnx_file(submit, farm, made, tmp_path):
    (tmp_path / "pairs.csv").write_text("a,b\nthe cat,sat\nthe old dog,ran under a tree\n")
    [job] = submit("classifier", tmp_path / "pairs.csv", "--column", "a,b")
    assert job.report.profiles[0]["input_ids"].max == (1, 10)
    graph = job.fetch("onnx", onnx=True) / "converted.onnx"
    plain = farm.submit(
        graph, samples="pairs.csv", column=["a", "b"], preprocessor=made / "classifier"
    ).wait()
    assert (plain.report.profiles, plain.spec.samples) == (job.report.profiles, job.spec.samples)
    assert (plain.fetch("out") / "tokenizer.json").exists()


def test_the_task_can_be_changed_but_not_to_an_untrained_head(submit, farm, made):
    [job] = submit("classifier", None, "--task", "feature-extraction", "--dim=batch=2", "--dim=sequence=1:9")
    assert shapes(job.report.outputs)["last_hidden_state"] == ("batch", "sequence", 32)
    with pytest.raises(InputError, match="would be random"):
        farm.submit(made / "classifier", task="fill-mask")


def test_images(submit, cli, made, tmp_path):
    [job] = submit("resnet", "samples/images")
    assert shapes(job.report.inputs) == {"pixel_values": ("batch", 3, 160, 160)}
    (tmp_path / "cut.png").write_bytes((made / "samples/images/0.png").read_bytes()[:99])
    assert "cut.png cannot be read as an image" in cli("check", made / "resnet", "--samples", "cut.png").err


def test_speech_gives_an_encoder_and_a_decoder_as_one_batch(submit):
    encoder, decoder = (job.report for job in submit("whisper", "samples/audio"))
    assert (encoder.name, decoder.name, encoder.batch) == (
        "whisper-encoder",
        "whisper-decoder",
        decoder.batch,
    )
    assert shapes(encoder.outputs)["cross.0.key"] == shapes(decoder.inputs)["cross.0.key"]


def test_a_decoder_has_a_profile_for_steps_and_one_for_prompts(submit, cli):
    [job] = submit("llama", "samples/texts.txt")
    inputs = shapes(job.report.inputs)
    assert inputs["attention_mask"] == ("batch", "past + sequence")
    assert inputs["past_key_values.1.value"] == ("batch", 2, "past", 8)
    status = " ".join(cli("status", job.id).out.split())
    assert "profile 0 batch 1, sequence 1, past + sequence 1..270 (opt 73), past 0..269 (opt 72)" in status
    assert "profile 1 batch 1, sequence 1..14 (opt 8), past + sequence 1..14 (opt 8), past 0" in status


@pytest.mark.parametrize(
    ("model", "samples"), [("llama", "texts.txt"), ("t5", "texts.txt"), ("resnet", "images")]
)
def test_the_readmes_flags_suit_any_model(submit, model, samples):
    jobs = submit(model, f"samples/{samples}", "--precision", "fp16", "--pad", "auto")
    assert [name for job in jobs for name in job.report.padding] == ["encoder_sequence"] * (model == "t5")


def test_a_decoder_needs_no_samples(submit):
    [job] = submit("llama", None, "--dim", "sequence=1:8:64", "--dim", "batch=1:4")
    assert [profile["attention_mask"].max for profile in job.report.profiles] == [(4, 320), (4, 64)]


def test_an_encoder_decoder(submit):
    encoder, _ = submit("t5", "samples/texts.txt")
    assert shapes(encoder.report.inputs)["input_ids"] == ("batch", "encoder_sequence")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["llama", "t5"])
def test_greedy_decoding_gives_pytorchs_tokens(submit, made, model):
    *encoder, decoder = (Engine.load(job.fetch(job.id)) for job in submit(model, "samples/texts.txt"))
    for text, expected in json.loads((made / model / "generated.json").read_text()):
        tokens = generate(decoder, [0], encode(*encoder, text)) if encoder else generate(decoder, text)
        assert list(islice(tokens, len(expected))) == expected


def test_a_pt2_file(submit):
    [job] = submit("program/scorer.pt2", "program")
    assert shapes(job.report.inputs) == {"x": ("batch", 6), "scale": ("batch", 1)}
    submit("program/scorer.pt2", None, "--dim", "batch=1:3:8")


def test_live_modules(farm, tmp_path):
    """Their process has the front end's packages, and after those the farm's."""
    script = Path(__file__).with_name("submit_modules.py")
    packages = [ROOT, sysconfig.get_path("purelib")]
    found = json.loads(subprocess.check_output([torch_python(), script, *packages], env=os.environ))
    for name in ("module", "program", "from files"):
        report = farm.job(found[name]).wait().report
        assert (report.verification.level, report.verification.outcome) == (LEVEL, "passed")
        assert (report.profiles[0]["x"].max[0], shapes(report.outputs)) == (8, {"scores": ("batch", 3)})
    assert "depends on the values in a tensor" in found["branch"]
    assert "if x.sum() > 0" in found["branch"]
    assert "ONNX has nothing for the operator" in found["operator"]
    assert found["is_training"]


def test_a_pickle_is_not_loaded_under_another_name(farm, made, tmp_path):
    folder = shutil.copytree(made / "classifier", tmp_path / "disguised")
    (folder / "model.safetensors").rename(folder / "model-1-of-1.safetensors")
    (folder / "vocab.txt").write_bytes(b"\x80\x02}q\x00.")
    index = {"metadata": {}, "weight_map": {"classifier.bias": "vocab.txt"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=r"pickled|cannot load"):
        farm.submit(folder)


def test_code_that_transformers_has_taken_in_is_not_needed(submit, farm, made, tmp_path):
    folder = shutil.copytree(made / "classifier", tmp_path / "own")
    (folder / "own.py").write_text("raise SystemExit")
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config))
    submit(folder, "samples/texts.txt")
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["OwnModel"]}))
    with pytest.raises(InputError, match="needs remote code"):
        farm.submit(folder)


def test_the_readmes_line_is_then_cached_and_exports_once(farm, tmp_path):
    [block] = [block for block in blocks("README.md", "sh") if "texts.txt" in block]
    [line] = [line for line in block.splitlines() if line.startswith("farm submit")]
    try:
        commit = open_repository(line.split()[2]).commit
    except InputError as error:
        pytest.skip(error.message)
    shutil.copy(ROOT / "LICENSE", "texts.txt")
    log = farm.settings.home / "exports/torch.log"

    assert "from the cache" not in run(line)
    log.unlink()  # each start of the front end writes it
    assert "from the cache" in run(f"PYTHONPROFILEIMPORTTIME=1 {line} 2>imports")
    assert not [row for row in Path("imports").read_text().splitlines() if row.endswith(" torch")]
    report = farm.job("all-MiniLM-L6-v2").report
    assert (report.source.endswith(f"@{commit}"), list(report.padding)) == (True, ["sequence"])
    assert (report.verification.outcome, shapes(report.outputs)["sentence_embedding"][1]) == ("passed", 384)
    assert "from the cache" not in run(f"{line} --target rtx:sm89")
    assert not log.exists()
