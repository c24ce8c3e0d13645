"""The profiles and traffic of a decoder that the farm exported."""

import pytest

from farm import InputError
from farm.shapes.generation import Generation
from tests.support.shapes import corners, signature, traffic

DECODER = signature(ids=["batch", "sequence"], mask=["batch", "past + sequence"], key=["batch", 2, "past", 8])
PROMPTS = traffic({(1, 5): 3, (1, 40): 1}, "ids")


def generation(dims=(), most_tokens=None):
    return Generation(DECODER.inputs, DECODER.inputs[:1], PROMPTS, dict(dims), most_tokens)


def test_steps_and_prompts_each_get_a_profile_whose_lengths_add_up():
    steps, prompts = generation().profiles()
    assert corners(steps["mask"]) == ((1, 1), (1, 70), (1, 296))
    assert corners(prompts["mask"]) == corners(prompts["ids"]) == ((1, 1), (1, 5), (1, 40))
    [both] = generation({"past": (0, 8, 16), "sequence": (1, 1, 4)}).profiles()
    assert both["mask"].max == (1, 20)


def test_the_traffic_has_steps_all_the_way():
    pasts = sorted({seen.shapes["key"][2] for seen in generation().traffic()})
    assert (pasts[:3], pasts[-1], len(pasts)) == ([0, 5, 15], 295, 31)


def test_no_call_goes_past_the_models_positions():
    assert generation(most_tokens=100).profiles()[0]["mask"].max == (1, 100)
    with pytest.raises(InputError, match="would reach 101"):
        generation({"past": (0, 50, 100)}, most_tokens=100).profiles()
