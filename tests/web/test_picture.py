import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.records.padding import Fill, PaddedDimension
from farm.records.shape_request import Observation
from farm.records.signature import TensorSpec
from farm.web.picture import MISS, MOST_DOTS, Picture
from farm.web.scale import Scale
from tests.support.engines import between


def seen(count=1, values=None, **shapes):
    return Observation(shapes=shapes, values=values or {}, count=count)


def test_axes_that_agree_are_one_and_the_most_varied_goes_across():
    inputs = [TensorSpec(name=name, dtype="int64", shape=("batch", "seq")) for name in ("ids", "mask")]
    traffic = [seen(ids=shape, mask=shape) for shape in ((1, 8), (1, 16), (2, 32))]
    assert [axis.label for axis in Picture(traffic, None, inputs).axes] == ["seq", "batch"]
    assert [axis.label for axis in Picture(traffic, None).axes] == ["ids.1", "ids.0"]
    turned = Picture(traffic, None, inputs, x="batch", y="batch")
    assert (turned.x.label, turned.y.label) == ("batch", "seq")


def test_one_varying_axis_gives_a_histogram():
    picture = Picture([seen(30, x=(1, 3)), seen(10, x=(9, 3))], [{"x": between((1, 3), (4, 3))}])
    hit, miss = picture.dots
    assert (picture.y.label, hit.profile, miss.profile) == ("requests", 0, MISS)
    assert hit.y < miss.y
    assert hit.x == picture.boxes[0].left < picture.boxes[0].left + picture.boxes[0].width < miss.x


def test_a_shape_tensor_is_drawn_by_its_values():
    traffic = [seen(size=(2,), values={"size": values}) for values in ((-1, 4), (8, 2), (8, 5))]
    picture = Picture(traffic, [{"size": between((-1, 2), (8, 4), "values")}])
    assert {axis.label for axis in picture.axes} == {"size[0]", "size[1]"}
    assert [dot.profile for dot in picture.dots] == [0, 0, MISS]


def test_a_malformed_request_is_counted_though_it_cannot_be_drawn():
    picture = Picture([seen(5, x=(1, 2)), seen(5, x=(2, 5)), seen(3, x=(7,))], None)
    assert (len(picture.dots), picture.undrawn, picture.requests) == (2, 3, 13)


def test_profiles_that_disagree_are_drawn_by_what_they_share():
    profiles = [{"x": between((1,), (4,)), "k": between((2,))}, {"x": between((8,))}]
    assert len(Picture([], profiles).boxes) == 2


def test_many_shapes_merge_and_no_request_or_miss_is_lost():
    traffic = [seen(x=(a, b)) for a in range(1, 101) for b in range(1, 101)]
    picture = Picture(traffic, [{"x": between((1, 1), (100, 99))}])
    assert len(picture.dots) <= MOST_DOTS
    assert sum(dot.requests for dot in picture.dots) == 10_000
    assert sum(dot.requests for dot in picture.dots if dot.profile == MISS) == 100


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        ([1, 999_999], ("1", "1M")),
        ([0, 999_499], ("0", "999k")),
        ([-(10**12), 2**63], ("-1T", "9.22E")),
        ([100_001, 100_002], ("100001", "100002")),
    ],
)
def test_ticks_read_as_people_write_them(values, ends):
    labels = [label for label, _ in Scale("", values).labelled_ticks()]
    assert (labels[0], labels[-1], len(set(labels))) == (*ends, len(labels))


def test_a_zero_leaves_the_log_scale_on():
    scale = Scale("", [0, 1, 2, 4, 8, 4096])
    assert scale.is_log
    assert scale.place(0) < scale.place(1) == pytest.approx(2 * scale.place(2) - scale.place(4), abs=0.02)


def test_an_axis_is_found_by_any_of_its_names():
    inputs = [TensorSpec(name=name, dtype="int64", shape=("batch", "seq")) for name in ("ids", "mask")]
    traffic = [seen(ids=shape, mask=shape) for shape in ((1, 8), (1, 16), (2, 32))]
    assert {Picture(traffic, None, inputs, x=x).chosen["x"] for x in ("batch", "ids.0", "mask.0")} == {
        "ids.0"
    }


def test_steps_tile_the_padded_sizes_and_labels_keep_apart():
    padding = {"seq": PaddedDimension(sizes=(16, 17), inputs={"x": Fill(axes=(1,))})}
    profiles = [{"x": between(*ends)} for ends in ([(1, 16)], [(1, 17)], [(1, 4), (1, 400)])]
    picture = Picture([seen(3, x=(1, 8)), seen(x=(1, 17))], profiles, padding=padding)

    upper, lower = picture.steps
    assert [round(edge, 2) for step in (lower, upper) for edge in (step.left, step.left + step.width)] == [
        picture.x.place(size) for size in (4, 16, 16, 17)
    ]
    assert [dot.profile for dot in picture.dots] == [0, 1]
    assert (picture.coverage.padded, picture.coverage.waste) == (0.75, 24 / 41)
    assert [label.dy for label in picture.labels] == [-4, 13, -4]


@given(st.lists(st.integers(-(2**63), 2**63) | st.integers(0, 4096), min_size=1))
def test_a_scale_keeps_order_and_stays_inside_the_picture(values):
    scale = Scale("", values)
    places = [scale.place(value) for value in sorted(values)]
    assert places == sorted(places)
    assert 0 < places[0] <= places[-1] < 100
    ticks = [value for value, _ in scale.ticks()]
    assert (ticks[0], ticks[-1]) == (min(values), max(values))
    assert len(ticks) <= 10
