"""The pages of a real fleet, as a member of its team sees them."""

import pytest
from playwright.sync_api import expect

from farm import Farm
from farm.db import tokens
from tests.integration import conftest as integration
from tests.support.fleet import until
from tests.support.remote import ServerProcess

pytestmark = [pytest.mark.team, pytest.mark.servers]
expect.set_options(timeout=60_000)
shared_fleet, worker, fleet = integration.shared_fleet, integration.worker, integration.fleet


def test_a_fleet_at_work_and_after_its_worker_has_died(browser, fleet, worker, tmp_path):
    secret = tokens.create(fleet.farm.database, "erin")
    login = {"username": "anybody", "password": secret}
    with (
        ServerProcess(tmp_path / "server", fleet.variables) as server,
        browser.new_context(http_credentials=login) as context,
    ):
        erin, page = Farm(url=server.url, token=secret), context.new_page()
        done = erin.submit(fleet.new_model(), name="team/done", target="rtx").wait()
        unserved = erin.submit(fleet.new_model(), name="for-a-gpu", target="trt:sm90")
        held, _ = fleet.submit_held(name="held")

        page.goto(server.url)
        expect(page.locator("#workers tbody tr")).to_contain_text([worker.name])
        expect(page.locator("#workers")).to_contain_text("1 of 2")
        expect(page.locator("#queue tr", has_text="trt:sm90")).to_contain_text("no worker")
        page.get_by_label("Submitter").select_option(label="erin (you)")
        expect(page.locator("#jobs td.name")).to_have_text(["for-a-gpu", "team/done"])

        # The browser sends its login with this, as it would with a form on another site.
        cancel = "id => fetch(`/api/jobs/${id}/cancel`, {method: 'POST'}).then(answer => answer.status)"
        assert (page.evaluate(cancel, unserved.id), unserved.state) == (403, "queued")

        page.goto(f"{server.url}/jobs/team/done")
        expect(page.locator("#summary")).to_contain_text("by erin")
        with page.expect_download() as download:
            page.get_by_role("link", name="model.plan").click()
        assert download.value.path().read_bytes() == (done.fetch("out") / "model.plan").read_bytes()

        page.goto(f"{server.url}/jobs/{held.id}")
        expect(page.locator("h1 .badge")).to_have_text("running")
        worker.kill()
        until(lambda: not worker.processes())
        expect(page.locator("h1 .badge")).to_have_text("queued")
        expect(page.locator("#timeline")).to_contain_text(f"worker {worker.name} stopped answering")
        fleet.release()
        fleet.start_worker()
        expect(page.locator("h1 .badge")).to_have_text("succeeded")
        expect(page.locator("#timeline .timeline-row")).to_have_count(2)
