from farm.runtime.replays import Replays

HERE, THERE = (256, 512), (256, 768)


def serve(replays, calls):
    """What became of each call, as ProfileContext would have it."""
    outcomes = []
    for addresses in calls:
        if graph := replays.graphs.get(addresses):
            assert graph == addresses
            outcomes.append("replayed")
        elif replays.is_due(addresses):
            replays.keep(addresses, addresses)
            outcomes.append("captured")
        else:
            outcomes.append("enqueued")
    return outcomes


def test_each_set_of_addresses_is_replayed_from_its_third_call():
    outcomes = serve(Replays(), [HERE, THERE] * 4)
    assert outcomes[::2] == outcomes[1::2] == ["enqueued", "captured", "replayed", "replayed"]


def test_addresses_that_never_come_back_are_never_captured():
    assert set(serve(Replays(), [(address,) for address in range(5000)])) == {"enqueued"}


def test_many_buffers_keep_few_graphs_and_cause_few_captures():
    replays = Replays()
    outcomes = serve(replays, [(address,) for address in range(40)] * 250)
    assert len(replays.graphs) == 16
    assert outcomes.count("captured") < 30
