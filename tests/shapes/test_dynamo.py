"""Decoders as dynamo exports them: sums or symbols for names, and a mask that is read with GatherND."""

import shlex

import pytest

from farm.cli.job_views import tensor_rows
from farm.shapes.dimensions import size_of
from tests.support.engines import write_model
from tests.support.shapes import write_log

DECODER = """(
    int64[{b}, {new}] ids, int64[{mask_b}, {total}] attention_mask, float[{b}, {heads}, {past}, 8] {cache},
    float[{b}, 2, {past}, 8] v0, float[{b}, 2, {past}, 8] k1, float[{b}, 2, {past}, 8] v1
) => (int64[?, ?] seen, float[{b}, 2, {grown}, 8] cat_7)
<int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{-1}},
 int64[2] inner = {{1, 3}}, int64[4] tile = {{1, 2, 1, 8}}> {{
    tokens = Cast<to=1>(ids)
    column = Unsqueeze(tokens, inner)
    keys = Tile(column, tile)
    cat_7 = Concat<axis=2>({cache}, keys)
    sizes = Shape(cat_7)
    two = Add(one, one)
    batch = Gather(sizes, zero)
    total = Gather(sizes, two)
    rows = Range(zero, batch, one)
    places = Range(zero, total, one)
    upright = Unsqueeze(rows, last)
    both = Max(upright, places)
    grid = Shape(both)
    all_rows = Expand(upright, grid)
    all_places = Expand(places, grid)
    first = Unsqueeze(all_rows, last)
    second = Unsqueeze(all_places, last)
    indices = Concat<axis=-1>(first, second)
    seen = GatherND(attention_mask, indices)
}}"""
NAMED = {"b": "batch", "mask_b": "batch", "new": "seq", "past": "past", "heads": 2, "cache": "k0"}
NAMED |= dict.fromkeys(("total", "grown"), '"past + seq"')
SYMBOLS = {"b": "s17", "mask_b": "s43", "new": "s70", "past": "s86", "total": "s53", "heads": '"2"'}
SYMBOLS |= {"grown": '"s86 + s70"', "cache": "k0"}


@pytest.mark.parametrize(
    ("names", "profile"),
    [
        (
            NAMED,
            "batch 1..16 (opt 4), seq 1..256 (opt 1), past + seq 1..512 (opt 129), past 0..256 (opt 128)",
        ),
        (SYMBOLS, "s70 1..256 (opt 1), s43 1..16 (opt 4), s53 1..512 (opt 129), s86 0..256 (opt 128)"),
        (SYMBOLS | {"grown": "?", "cache": "past_key_values_0_0"}, "s86 0..256 (opt 128)"),
    ],
)
def test_the_suggested_flags_run_and_the_profile_is_printed_by_dimension(cli, tmp_path, names, profile):
    write_model(tmp_path / "m.onnx", DECODER.format(**names))
    hint = cli("shapes", "plan", "m.onnx", "--json").json["error"]["hint"]
    ran = cli("shapes", "plan", "m.onnx", *shlex.split(hint.removeprefix("add ").partition(", or")[0]))
    assert (ran.status, profile in " ".join(ran.out.split())) == (0, True), ran.out + ran.err


def test_a_mask_that_is_shorter_than_its_cache_is_refused_at_any_size(cli, tmp_path):
    write_model(tmp_path / "m.onnx", DECODER.format(**NAMED))
    flags = [f"--dim={dim}" for dim in ("batch=64", "seq=1:512", "past=0:2048", "past + seq=1:2048")]
    error = cli("shapes", "plan", "m.onnx", *flags, "--json").json["error"]
    assert error["message"].endswith("index 2559 of attention_mask, [64, 2048]: dimension 1 is only 2048")


def test_traffic_of_prompts_and_steps_gets_corners_whose_lengths_add_up(cli, tmp_path):
    write_model(tmp_path / "m.onnx", DECODER.format(**NAMED))
    calls = [(n, 0) for n in range(20, 30)] + [(1, past) for past in range(20, 40)]
    write_log(tmp_path / "log.jsonl", [{"shapes": {"ids": [1, n], "k0": [1, 2, p, 8]}} for n, p in calls])
    plan = cli("shapes", "plan", "m.onnx", "--samples", "log.jsonl", "--json").json
    tops = [(p["attention_mask"]["max"][1], p["ids"]["max"][1] + p["k0"]["max"][2]) for p in plan["profiles"]]
    padded = cli("shapes", "plan", "m.onnx", "--samples", "log.jsonl", "--pad", "auto", "--json").json
    assert (padded["profiles"], "has a KV cache" in padded["warnings"][-1]) == (plan["profiles"], True)
    assert (plan["coverage"], all(mask >= total for mask, total in tops)) == (1, True)


@pytest.mark.parametrize(
    ("name", "size"),
    [("2*s0 + 1", 9), ("s0 - 1", 3), ("8", 8), ("s0+s0", 8), ("s0//2", None), ("s0 - 5", None)],
)
def test_a_derived_dimension_follows_from_its_name(name, size):
    assert size_of(name, {"s0": 4}) == size


def test_the_layers_of_a_cache_share_a_row():
    tensors = {"ids": "int64", **{f"past.{n}.{kind}": "float32" for n in range(12) for kind in "kv"}}
    assert [text for _, text in tensor_rows("input", tensors)] == [
        "ids int64",
        "past.0.k float32, and 11 more up to past.11.k",
        "past.0.v float32, and 11 more up to past.11.v",
    ]
