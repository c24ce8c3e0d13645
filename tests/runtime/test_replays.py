from farm.runtime.replays import Replays

HERE, THERE = (256, 512), (256, 768)


def serve(replays, calls):
    """What became of each call, as ProfileContext would have it."""
    outcomes = []
    for addresses in calls:
        if graph := replays.find(addresses):
            assert graph == addresses
            outcomes.append("replayed")
        elif replays.is_due(addresses):
            replays.keep(addresses, addresses)
            outcomes.append("captured")
        else:
            outcomes.append("enqueued")
    return outcomes


def test_an_exact_profile_replays_from_the_third_call_for_good():
    replays = Replays(exact=True)
    assert serve(replays, [HERE] * 3) == ["enqueued", "captured", "replayed"]
    replays.leave_shape()
    assert set(serve(replays, [HERE] * 1000)) == {"replayed"}


def test_a_range_has_no_graph_of_another_shape():
    replays = Replays(exact=False)
    assert serve(replays, [HERE, THERE] * 30)[-2:] == ["replayed"] * 2
    replays.leave_shape()
    assert set(serve(replays, [HERE, THERE] * 15)) == {"enqueued"}


def test_sightings_at_other_shapes_do_not_add_up():
    replays = Replays(exact=False)
    for _ in range(100):
        assert set(serve(replays, [HERE] * 3)) == {"enqueued"}
        replays.leave_shape()


def test_a_range_is_captured_again_ever_more_rarely():
    outcomes = serve(Replays(exact=False), [HERE] * 10_000)
    assert [n for n, outcome in enumerate(outcomes) if outcome == "captured"] == [15, 95, 302, 1085, 4172]


def test_runs_that_are_too_short_to_pay_stop_being_captured():
    replays, outcomes = Replays(exact=False), []
    for _ in range(50):
        outcomes += serve(replays, [HERE] * 20)
        replays.leave_shape()
    assert outcomes.count("captured") == 1


def test_many_buffers_keep_few_graphs_and_cause_few_captures():
    replays = Replays(exact=True)
    outcomes = serve(replays, [(address,) for address in range(40)] * 250)
    assert len(replays.graphs) == 16
    assert outcomes.count("captured") < 30
