from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from farm.workers.graph.segments import cut


def chain(length):
    return {node: [node - 1] if node else [] for node in range(length)}


def parts(found):
    return [("engine" if segment.is_engine else "outside", *segment.nodes) for segment in found.segments]


@st.composite
def graphs(draw, most=30):
    count = draw(st.integers(1, most))
    sources = {
        node: draw(st.lists(st.integers(0, node - 1), max_size=3)) if node else [] for node in range(count)
    }
    edges = [(source, node) for node in sources for source in sources[node]]
    breaks = draw(st.sets(st.sampled_from(edges), max_size=2)) if edges else set()
    return sources, draw(st.sets(st.integers(0, count - 1), max_size=count // 2 + 1)), breaks


def test_a_way_round_a_blocked_node_does_not_join_its_two_sides():
    sources = {0: [], 1: [0], 2: [0, 1]}
    assert parts(cut(sources, {1})) == [("engine", 0), ("outside", 1), ("engine", 2)]


def test_parallel_branches_share_their_engines():
    sources = {0: [], 1: [0], 2: [1], 3: [], 4: [3], 5: [4]}
    assert parts(cut(sources, {1, 4})) == [("engine", 0, 3), ("outside", 1, 4), ("engine", 2, 5)]


def test_a_break_gives_two_engines_with_nothing_between():
    assert parts(cut(chain(4), set(), {(1, 2)})) == [("engine", 0, 1), ("engine", 2, 3)]


def test_a_small_segment_joins_what_is_outside():
    found = cut(chain(10), {3, 6}, least=3)
    assert parts(found) == [("engine", 0, 1, 2), ("outside", 3, 4, 5, 6), ("engine", 7, 8, 9)]
    assert found.too_few == {4: 2, 5: 2}


def test_a_node_that_can_wait_goes_to_the_engine_that_is_large_enough():
    sources = chain(5) | {5: [0], 6: [4, 5]}
    assert parts(cut(sources, {1}, least=3)) == [("outside", 0, 1), ("engine", 2, 3, 4, 5, 6)]


def test_a_long_chain_of_small_segments_is_settled_at_once():
    found = cut(chain(30_000), set(range(0, 30_000, 3)), least=3)
    assert [segment.is_engine for segment in found.segments] == [False]


@given(graphs(), st.integers(1, 4))
def test_every_cut_can_be_run_in_order(graph, least):
    sources, blocked, breaks = graph
    found = cut(sources, blocked, breaks, least)
    places = {node: place for place, segment in enumerate(found.segments) for node in segment.nodes}
    inside = {node for segment in found.segments if segment.is_engine for node in segment.nodes}
    assert sorted(node for segment in found.segments for node in segment.nodes) == list(sources)
    assert all(places[source] <= places[node] for node in sources for source in sources[node])
    assert inside == sources.keys() - blocked - found.too_few.keys()
    assert all(places[first] < places[second] for first, second in breaks if {first, second} <= inside)
    assert all(len(segment.nodes) >= least for segment in found.segments if segment.is_engine)


@given(graphs(most=7))
def test_no_cut_has_fewer_engines(graph):
    sources, blocked, _ = graph
    engines = sum(segment.is_engine for segment in cut(sources, blocked).segments)
    # Every way to put the nodes in one engine fewer, with onnxruntime before, between and after.
    choices = [range(node not in blocked, 2 * engines - 1, 2) for node in sources]
    assert not any(
        all(stages[source] <= stages[node] for node in sources for source in sources[node])
        for stages in product(*choices)
    )
