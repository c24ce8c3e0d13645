import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from farm.records.padding import Fill, PaddedDimension, Router
from farm.runtime.blocks import blocks_of
from farm.runtime.padding import corner, pad_into
from tests.support.engines import between


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=5), st.sampled_from(["u1", "u4"]))
def test_the_blocks_of_a_corner_hold_exactly_that_corner(axes, dtype):
    kept, shape = tuple(size for size, _ in axes), tuple(map(sum, axes))
    whole = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    source, copied = whole.tobytes(), b""
    for block in blocks_of(kept, shape, whole.itemsize):
        assert block.offset == len(copied)
        assert block.rows == 1 or block.pitch >= block.width
        starts = (block.padded_offset + row * block.pitch for row in range(block.rows))
        copied += b"".join(source[start : start + block.width] for start in starts)
    assert copied == whole[corner(kept)].tobytes()


def test_a_batch_of_sequences_is_one_copy():
    assert len(list(blocks_of((3, 12, 20, 64), (4, 12, 32, 64), 2))) == 1


def test_a_repeated_row_is_repeated_with_its_own_padding():
    for fills in ([(0, 2, None), (1, 1, 9)], [(1, 1, 9), (0, 2, None)]):
        pad_into(target := np.full((3, 2), -1), np.array([[1], [2]]), fills)
        assert target.tolist() == [[1, 9], [2, 9], [1, 9]]


def test_a_request_goes_to_the_first_profile_that_holds_it():
    profiles = [{"x": between(shape)} for shape in ((1, 8), (2, 8), (1, 16))] + [
        {"x": between((0, 2), (2, 32))}
    ]
    router = Router(profiles, {"t": PaddedDimension(sizes=(8, 16), inputs={"x": Fill(axes=(1,))})})
    routes = {
        (1, 2): 0,
        (2, 5): 1,
        (1, 8): 0,
        (1, 9): 2,
        (2, 9): None,
        (1, 17): None,
        (1, 1): None,
        (0, 4): None,
    }
    for shape, profile in routes.items():
        padded = router.route({"x": shape}, {})
        assert (padded and padded.profile) == profile
