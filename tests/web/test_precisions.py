"""A job's page has the table of its precisions, and their picture."""

import httpx
import pytest
from sqlalchemy import update

from farm.db.tables import builds
from farm.records.budget import Measurement
from farm.records.precisions import Precisions, TriedPrecision
from farm.web.trade_off import trade_off
from tests.support.dashboard import ODD, serving


def tried(precision, latency_ms, cosine, reason=None):
    measured = [("quiet", 1.0), (ODD, cosine)]
    return TriedPrecision(
        precision=precision,
        latency_ms=latency_ms,
        engine_bytes=45_000_000,
        measurements=[
            Measurement(output=n, measure="cosine", limit=0.999, value=v, rows=9) for n, v in measured
        ],
        reason=reason,
    )


TABLE = Precisions(
    kept="fp16",
    gpu="a card",
    shapes=12,
    tried=(
        tried("fp32", 2.0, 1.0),
        tried("fp16", 1.0, 0.99999),
        tried("bf16", 0.5, 0.99, "it misses the budget"),
        TriedPrecision(precision="fp8", reason="it needs sm89 or later"),
    ),
)


def test_the_picture_has_latency_from_zero_and_the_worst_outputs_loss_on_a_log_scale():
    picture = trade_off(TABLE)
    single, half, brain = picture.marks
    across, upward = dict(picture.across), dict(picture.upward)

    assert picture.label == f"1 - cosine of {ODD}"
    assert [mark.x for mark in picture.marks] == [across["2"], across["1"], across["0.5"]]
    assert (half.y, brain.y, picture.budget) == pytest.approx(
        [upward[own] for own in ("1e-05", "0.01", "0.001")]
    )
    assert brain.y < picture.budget < half.y < single.y <= 100
    assert [(own.is_kept, own.is_ruled_out) for own in (half, brain)] == [(True, False), (False, True)]


def test_one_engine_makes_no_picture():
    assert trade_off(TABLE.model_copy(update={"tried": TABLE.tried[:1]})) is None


def test_the_page_and_the_status_show_the_table(copy, cli, monkeypatch, tmp_path):
    build = update(builds).where(builds.c.id == copy.job("encoder").report.build)
    copy.database.write(build.values(result={"precisions": TABLE.to_json()}))
    with serving(tmp_path, copy.settings.home) as address:
        page = httpx.get(f"{address}/jobs/encoder", trust_env=False, follow_redirects=True).text
    section = page[page.index('id="precisions"') :].partition("</section>")[0]

    assert section.count("<circle") == 3 and ODD not in section
    assert all(text in section for text in ("0.500 ms", "45.0 MB", "cosine 0.99<", "it needs sm89 or later"))
    monkeypatch.setenv("FARM_HOME", str(copy.settings.home))
    assert "fp16  1.000 ms  45.0 MB  cosine 0.99999  kept" in cli("status", "encoder").out
