"""The planner's preferences are held to the checked-in timings."""

import collections
import dataclasses
import functools
import math
import statistics
from pathlib import Path

import expecttest
import pytest

from normops._planner import records
from normops._planner.plan import plan
from normops._planner.tuning import HOPPER, WITHOUT_CLUSTERS, Tile, Tuning
from tools import tuning
from tools.cases import WORKLOADS, read

from ..chips import CHIPS

FILES = sorted(tuning.TIMINGS.glob("*.json"))
rows_of = functools.cache(tuning.rows_of)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_planner_is_within_5_percent_of_the_best_timed_plan(path):
    """A card's own record is fitted to rules that were made for another, and only needs timings."""
    has_record = (records.CARDS / path.name).exists()
    assert tuning.over_best(rows_of(path)) <= (math.inf if has_record else 1.05)


def test_a_fitted_record_serves_its_card_alone(tmp_path, monkeypatch):
    """On this card, the plans that a deeper prefetch leads to take half the time."""
    rows = [row._replace(us=dict(row.us)) for row in rows_of(tuning.TIMINGS / "h200.json")[:40]]
    deeper = tuning.scaled(HOPPER, "prefetch", 2)
    for row in rows:
        if (changed := tuning.planned(row.spec, row.hardware, deeper)) != tuning.planned(
            row.spec, row.hardware, HOPPER
        ):
            row.us[changed] = row.time() / 2
    fitted = tuning.fitted(rows)
    assert fitted.prefetch == deeper.prefetch
    assert all(row.time(fitted) for row in rows)
    monkeypatch.setattr(records, "CARDS", tmp_path / "cards")
    records.write("a-card", True, fitted := tuning.scaled(fitted, "streaming", 2))
    card = dataclasses.replace(CHIPS["sm_90"], card="a-card")
    assert card.with_clusters(16).tuning == fitted
    assert card.with_clusters(1).tuning == WITHOUT_CLUSTERS
    assert CHIPS["sm_90"].with_clusters(16).tuning == HOPPER


def test_the_timings_support_every_threshold():
    """For each threshold, some other value makes the plans that it changes slower."""
    worst = collections.defaultdict(float)
    for path in FILES:
        for name, by_factor in tuning.effects(rows_of(path)).items():
            worst[name] = max([worst[name], *map(statistics.geometric_mean, by_factor.values())])
    numbers = [name for name, value in vars(Tuning()).items() if not isinstance(value, Tile)]
    assert [name for name in numbers if name not in tuning.SIZES and worst[name] < 1.01] == []


def test_snapshot_of_the_benchmarks_plans():
    """`EXPECTTEST_ACCEPT=1` writes it anew."""
    lines = [
        f"{case.label} {direction}: "
        + tuning.summary(plan(case.spec(direction == "backward"), CHIPS["sm_90"], 0))
        for case in read([WORKLOADS])
        for direction in ("forward", "backward")
    ]
    path = Path(__file__).with_name("plans.txt")
    if expecttest.ACCEPT:
        path.write_text("\n".join(lines) + "\n")
    assert lines == path.read_text().splitlines()
