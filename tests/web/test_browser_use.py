"""The dashboard as people move through it. Jobs are recorded as a worker does it, so that none is built."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from farm import Farm
from farm.db import actions, claims, registry
from farm.records.capabilities import Capabilities, Gpu
from farm.records.orders import Order
from farm.records.padding import Fill, PaddedDimension
from farm.records.results import BuildResult, OutputError, ProfileTiming, Toolchain, Verification
from farm.records.shape_request import Observation, ShapeRequest
from farm.records.signature import Signature, TensorSpec
from tests.support.engines import between
from tests.support.history import end_job, queue_job
from tests.support.remote import Served

pytestmark = [pytest.mark.team, pytest.mark.servers]
expect.set_options(timeout=60_000)
INPUTS = (TensorSpec(name="x", dtype="float32", shape=("batch", "height", "width")),)


def seen(*shape, count=1):
    return Observation(shapes={"x": shape}, count=count)


def planned(served, name, traffic, profiles, left_out=(), **result):
    spec = queue_job(served.farm).spec
    changes = {
        "signature": Signature(inputs=INPUTS, outputs=()),
        "shapes": ShapeRequest(observations=traffic),
    }
    order = Order(
        key=name, name=name, source="m.onnx", spec=spec.model_copy(update=changes), left_out=left_out
    )
    job_id = served.backend.place(order, {})
    outcome = claims.Outcome(BuildResult(inputs=INPUTS, profiles=[{"x": p} for p in profiles], **result))
    database = served.farm.database
    claims.finish(database, claims.claim(database, job_id, "w", 60), outcome, claims.Progress())
    return f"{served.url}/jobs/{job_id}"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("use") / "home"
    with Served(Farm(home=home, database_url=f"sqlite:///{home}/farm.db")) as served:
        served.backend.dispatcher.keep_going = lambda: None
        yield served


def test_menus_by_keyboard_and_after_back(page, served):
    failed = end_job(served.farm, queue_job(served.farm, submitter="alice"), fails=True)
    queue_job(served.farm, submitter="bob")
    page.goto(served.url)
    state = page.get_by_label("State")

    state.focus()
    for _ in range(5):
        page.keyboard.press("ArrowDown")
    assert (page.url, state.input_value()) == (f"{served.url}/", "failed")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("state=failed"))
    expect(state).to_be_focused()
    expect(page.locator("#jobs tbody tr")).to_contain_text([failed.id])

    page.get_by_label("Submitter").click()
    page.get_by_label("Submitter").select_option("bob")
    expect(page.locator("#jobs")).to_contain_text("No job matches")
    page.go_back()
    expect(page.get_by_label("Submitter")).to_have_value("")
    page.go_back()
    expect(state).to_have_value("")
    page.get_by_label("Name or id").fill(failed.id[:7].upper())
    page.keyboard.press("Enter")
    expect(page.locator("#jobs td.by")).to_have_text(["alice"])


def test_a_failed_jobs_page_follows_its_retry_and_the_loss_of_its_worker(page, served):
    database = served.farm.database
    job = end_job(served.farm, queue_job(served.farm), fails=True)
    page.goto(f"{served.url}/jobs/{job.id}")
    expect(page.locator("h1 .badge")).to_have_text("failed")

    actions.retry(database, job.id, 3, None)
    claims.claim(database, job.id, "dead", -1)
    expect(page.locator("#timeline")).to_contain_text("worker dead stopped answering")
    expect(page.locator("h1 .badge")).to_have_text("queued")
    expect(page.locator(".badge.running, [role=alert]")).to_have_count(0)


def test_the_chosen_axes_and_job_last_from_page_to_page(page, served):
    traffic = [seen(1, 8, 8), seen(2, 16, 32), seen(2, 24, 64), seen(1, 32, 64)]
    for name in ("june", "july"):
        served.farm.shape_sets.add(name, traffic)
    page.goto(planned(served, "images", traffic, [between((1, 8, 8), (2, 32, 64))]))
    across = page.locator(".axis.across")

    page.get_by_label("Across").select_option(label="batch")
    expect(across).to_contain_text("batch")
    page.get_by_label("Shape set").select_option("june")
    expect(page.locator("h1")).to_have_text("june")
    expect(across).to_contain_text("batch")
    page.get_by_role("link", name="Shape sets").click()
    page.get_by_role("link", name="july").click()
    expect(across).to_contain_text("batch")
    page.get_by_role("link", name="images").click()
    expect(page.locator("h1")).to_contain_text("images")
    expect(across).to_contain_text("batch")
    page.go_back()
    page.get_by_label("Job whose profiles").select_option("")
    expect(across).to_contain_text("x.0")


def test_labels_ticks_and_requests_that_were_left_out(page, served):
    shapes = [
        (1, 0, 8),
        (1, 8, 8),
        (2, 8, 8),
        (1, 9, 9),
        (1, 10, 9),
        (1, 11, 10),
        (1, 12, 11),
        (1, 999_999, 512),
    ]
    traffic = [seen(*shape, count=12) for shape in shapes]
    page.goto(planned(served, "crowded", traffic, map(between, shapes), left_out=[seen(7, count=4)]))

    for width in (340, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        boxes = page.locator(".plot .label").evaluate_all("all => all.map(l => l.getBoundingClientRect())")
        for a, b in itertools.combinations(boxes, 2):
            assert (
                a["right"] <= b["left"]
                or b["right"] <= a["left"]
                or a["bottom"] <= b["top"]
                or b["bottom"] <= a["top"]
            )
    assert page.locator(".plot .label").all_text_contents() == ["0", "1,2", "3", "4", "5", "6", "7"]
    assert {"0", "1M"} <= set(page.locator(".plot text").all_text_contents())
    expect(page.locator(".axis.across")).to_contain_text("log scale")
    expect(page.locator("#coverage")).to_contain_text("96% of 100 requests")
    expect(page.locator("#coverage")).to_contain_text("4 requests left out")
    expect(page.locator("#undrawn")).to_contain_text("x 7")


def test_a_padded_request_lies_in_the_step_of_its_profile(page, served):
    padding = {"width": PaddedDimension(sizes=(16, 32), inputs={"x": Fill(axes=(2,))})}
    traffic = [seen(1, 1, 8, count=2), seen(1, 1, 16), seen(1, 1, 24)]
    profiles = [between((1, 1, 16)), between((1, 1, 32)), between((1, 1, 4), (1, 1, 32))]
    page.goto(planned(served, "padded", traffic, profiles, padding=padding))

    expect(page.locator("#coverage")).to_contain_text("75% padded, with 42.9% waste")  # 24 more than 56
    expect(page.locator(".padding")).to_have_text("Padding: width to 16, 32 (x with 0)")
    steps = [page.locator(f".step.p{index}").bounding_box() for index in (0, 1)]
    assert steps[0]["x"] + steps[0]["width"] == pytest.approx(steps[1]["x"], abs=0.5)
    for index, step in enumerate(steps):
        dots = [dot.bounding_box() for dot in page.locator(f".dot.p{index} circle").all()]
        assert len(dots) == 2 - index
        assert all(step["x"] < dot["x"] + dot["width"] / 2 < step["x"] + step["width"] + 0.5 for dot in dots)


def test_a_gpu_worker_and_a_job_that_ran_there(page, served):
    """The figures are those of the demo's classifier in fp16 on an H200."""
    card, figures = "NVIDIA H200 (sm90)", {"error": 0.00066, "noise": 0.00037, "tolerance": 0.0012}
    scores = OutputError(name="scores", outcome="passed", max_abs_error=0.00027, **figures)
    check = Verification(
        level="engine", outcome="passed", gpu=card, cases=23, precision="fp16", outputs=[scores]
    )
    toolchain = Toolchain(flavour="rtx", version="1.6.1.120", converter=1)
    address = planned(served, "on-a-gpu", [], [between((1, 64, 64))], verification=check, toolchain=toolchain)
    timing = {"median_ms": 0.051, "p99_ms": 1.948, "calls_per_second": 9819.4, "activation_bytes": 8_300_000}
    served.farm.job("on-a-gpu").record_timings(
        [ProfileTiming(profile=0, gpu=card, shapes={"x": (1, 64, 64)}, **timing)]
    )
    gpus = [Gpu(uuid=uuid, name="NVIDIA H200", capability=90, memory=150_000_000_000) for uuid in "ab"]
    registry.check_in(
        served.farm.database, "gpu-1", Capabilities(toolchains=[toolchain], gpus=gpus), 8, None, False, 600
    )

    page.goto(served.url)
    expect(page.locator("#workers")).to_contain_text("2 \N{MULTIPLICATION SIGN} NVIDIA H200")
    expect(page.locator("#workers")).to_contain_text("sm90, 150.0 GB")
    expect(page.locator("#jobs tr", has_text="on-a-gpu")).to_contain_text("verified")
    page.get_by_role("link", name="on-a-gpu").click()
    expect(page).to_have_url(address)
    expect(page.locator("#summary")).to_contain_text("TensorRT-RTX 1.6.1.120")
    expect(page.locator("#verification p").first).to_contain_text(f"The engine ran on {card}")
    expect(page.locator("#verification td")).to_have_text(
        ["scores", "passed", "0.00066", "0.00037", "0.0012", "0.00027"]
    )
    expect(page.locator("#latency td")).to_contain_text([card, "0.051 ms", "1.948 ms", "9,819", "8.3 MB"])
    page.set_viewport_size({"width": 340, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
