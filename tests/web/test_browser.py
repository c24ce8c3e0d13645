import hashlib
import shlex

import pytest
from playwright.sync_api import expect

from farm import Farm
from farm.db import claims
from farm.records.reports import StageTiming
from farm.records.results import Failure, ProfileTiming
from tests.support.dashboard import ODD, ODD_AS_SHOWN, queue_only, serving
from tests.support.fleet import write_layers

pytestmark = pytest.mark.servers
expect.set_options(timeout=60_000)


def names(page):
    return page.locator("#jobs td.name")


def test_the_front_page_follows_a_job_by_itself(page, tmp_path):
    farm = Farm()
    with serving(tmp_path, farm.settings.home) as address:
        page.goto(address)
        expect(page.locator("#jobs")).to_contain_text("No jobs yet")
        page.get_by_label("Name").fill("half-typed")

        farm.submit(write_layers(tmp_path / "fresh.onnx", 0), target="rtx", verify="off")

        expect(page.locator("#jobs .badge")).to_have_text("succeeded")
        expect(names(page)).to_have_text("fresh")
        expect(page.locator("#totals")).to_contain_text("0 cached, 1 built")
        expect(page.get_by_label("Name")).to_have_value("half-typed")
    expect(page.locator("#stale")).to_be_visible()


def test_filters_and_paging(page, address):
    page.goto(f"{address}/?limit=2")
    expect(page.locator("#totals")).to_contain_text("25%")
    expect(names(page)).to_have_count(2)
    page.get_by_role("link", name="Next").click()
    expect(page.locator(".pager")).to_contain_text("Page 2")
    page.get_by_role("link", name="Next").click()
    expect(names(page)).to_have_count(1)
    expect(page.get_by_role("link", name="Next")).to_have_count(0)

    page.get_by_label("State").select_option("failed")
    expect(names(page)).to_have_text(["refused"])
    page.goto(address)
    page.get_by_label("Name").fill("ncod")
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(["encoder"])

    page.locator("#batches td.name a").click()
    expect(page.locator("#summary")).to_contain_text("3 built, 1 failed")
    expect(names(page)).to_have_text(["encoder", ODD_AS_SHOWN, "refused", "bundle"])
    page.get_by_label("State").select_option("failed")
    expect(names(page)).to_have_text(["refused"])


def test_a_finished_job(page, address, built):
    job = built.job("encoder")
    page.goto(f"{address}/jobs/encoder")

    assert page.url == f"{address}/jobs/{job.id}"
    expect(page.locator("#timeline")).to_contain_text("build")
    expect(page.locator("#repairs")).to_contain_text(job.report.repairs[0].description)
    expect(page.locator("#verification td").first).to_have_text("y")
    expect(page.locator("#tensors")).to_contain_text("in the engine: x, float32")
    with page.expect_download() as download:
        page.get_by_role("link", name="model.plan").click()
    assert download.value.suggested_filename == "model.plan"
    assert hashlib.sha256(download.value.path().read_bytes()).hexdigest() == job.report.artifacts[0].sha256
    page.locator("#repeat button").click()
    expect(page.locator("#repeat button")).to_have_text("Copied")
    assert shlex.split(page.evaluate("navigator.clipboard.readText()")) == shlex.split(job.command())


def test_the_picture_puts_hits_inside_the_profile_and_misses_outside(page, address):
    def centre(mark):
        box = mark.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    def is_inside(mark):
        (x, y), box = centre(mark), page.locator(".box > rect").bounding_box()
        return box["x"] <= x <= box["x"] + box["width"] and box["y"] <= y <= box["y"] + box["height"]

    page.goto(f"{address}/jobs/encoder")
    dots = page.locator(".dot circle").all()
    assert [is_inside(dot) for dot in dots] == [True] * 3
    widths = [dot.bounding_box()["width"] for dot in dots]
    assert widths[0] > widths[1] > widths[2]
    expect(page.locator(".dot title").first).to_contain_text("100 requests, profile 0")

    page.get_by_label("Shape set").select_option("july/../eu")
    expect(page.locator("#coverage")).to_contain_text("10% missed")
    assert is_inside(page.locator(".dot circle"))
    assert not is_inside(page.locator(".dot.miss path"))

    page.get_by_role("link", name="Shape sets").click()
    page.get_by_role("link", name="june").click()
    expect(page.locator("#coverage")).to_contain_text("100% of 126 requests")
    page.get_by_label("Job whose profiles").select_option("")
    expect(page.locator(".dot.plain")).to_have_count(3)


def test_a_failed_job_and_a_bundle(page, address, built):
    error = built.job("refused").error
    page.goto(f"{address}/jobs/refused")
    expect(page.get_by_role("alert")).to_contain_text(error.message)
    expect(page.get_by_role("alert")).to_contain_text("--freeze")
    expect(page.get_by_role("link", name="model.plan")).to_have_count(0)

    partition = built.job("bundle").report.partition
    page.goto(f"{address}/jobs/bundle")
    expect(page.locator("#partition")).to_contain_text(partition.nodes.percent)
    expect(page.locator("#partition")).to_contain_text(partition.outside[0].reason)


def test_a_running_job_is_followed_to_its_end(page, copy, tmp_path):
    database = copy.database
    job_id = queue_only(database, copy.job("encoder").spec, "slow", "trt:sm90")
    timing = {"median_ms": 0.25, "p99_ms": 0.5, "calls_per_second": 4000, "activation_bytes": 1000}
    copy.job("encoder").record_timings([ProfileTiming(profile=0, gpu="G", shapes={"x": (1, 8)}, **timing)])
    with serving(tmp_path, copy.settings.home) as address:
        page.goto(f"{address}/jobs/encoder")
        expect(page.locator("#latency")).to_contain_text("0.250 ms")
        page.goto(f"{address}/jobs/{job_id}")
        expect(page.locator("#summary")).to_contain_text("no live worker can build trt:sm90")

        held = claims.claim(database, job_id, ODD, 600)
        for line in ("first\n", f"\n{ODD}\n"):
            claims.renew_lease(database, held, 600, claims.Progress([StageTiming(name="build")], line))
            expect(page.locator("#log")).to_contain_text(line.strip()[:20])
        assert page.locator("#log").text_content() == f"first\n\n{ODD_AS_SHOWN}\n"
        expect(page.locator("#timeline")).to_contain_text(ODD_AS_SHOWN)

        failure = Failure(code="crashed", message=ODD, hint=ODD)
        claims.finish(database, held, claims.Outcome(failure=failure), claims.Progress())
        expect(page.get_by_role("alert")).to_contain_text(ODD_AS_SHOWN)
        expect(page.locator("main img, main b")).to_have_count(0)


def test_every_page_fits_a_phone_and_keeps_odd_names_as_text(page, address, built):
    odd, width = built.jobs(name=ODD)[0], 340
    page.set_viewport_size({"width": width, "height": 800})
    with_odd_text = ["/", f"/jobs/{odd.id}", f"/batches/{odd.batch}", f"/shapes?name=june&job={odd.id}"]
    for path in [*with_odd_text, "/jobs/bundle", "/jobs/refused", "/batches", "/shapes", "/jobs/<b>x"]:
        page.goto(address + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.locator("main img, main b, main i").count() == 0, path
        assert "\x1b" not in page.content(), path
        assert path not in with_odd_text or ODD_AS_SHOWN in page.locator("main").text_content(), path
