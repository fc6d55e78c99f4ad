"""Find a card's tuning record. `python -m tools.sweep` writes one for the card that it runs on.

A record is a JSON file in `cards/`, named for the card. It has the numbers that differ from those
for its kind of chip.
"""

import dataclasses
import functools
import json
from pathlib import Path

from .tuning import HOPPER, WITHOUT_CLUSTERS, Tile, Tuning

CARDS = Path(__file__).with_name("cards")


def for_kind(has_clusters: bool) -> Tuning:
    return HOPPER if has_clusters else WITHOUT_CLUSTERS


@functools.cache
def for_card(card: str, has_clusters: bool) -> Tuning:
    """A record serves only with the features that it was timed with."""
    path, tuning = CARDS / f"{card}.json", for_kind(has_clusters)
    record = json.loads(path.read_text()) if path.is_file() else {}
    if record.get("has_clusters") != has_clusters:
        return tuning
    numbers = {n: Tile(**v) if isinstance(v, dict) else v for n, v in record["numbers"].items()}
    return dataclasses.replace(tuning, **numbers)  # type: ignore[arg-type]


def write(card: str, has_clusters: bool, tuning: Tuning) -> Path:
    usual = dataclasses.asdict(for_kind(has_clusters))
    numbers = {n: v for n, v in dataclasses.asdict(tuning).items() if v != usual[n]}
    CARDS.mkdir(exist_ok=True)
    path = CARDS / f"{card}.json"
    path.write_text(json.dumps({"has_clusters": has_clusters, "numbers": numbers}, indent=2) + "\n")
    for_card.cache_clear()
    return path
