"""What is preferred: the rules that choose a schedule and a tile, from the numbers in `tuning.py`.

The rules are tried in order, from the fewest launches to the most. A rule for forward must not read
the batch size, so that a sample has the same bits in any batch.
"""

from dataclasses import replace

from ..choice import Choice
from ..problem import Hardware, Problem
from .channel_rows import ChannelRows
from .channels_first import ChannelsFirst
from .channels_last import ChannelsLast


def choose(problem: Problem, hardware: Hardware) -> Choice:
    """The choice may not be legal yet."""
    tuning, kind = hardware.tuning, ChannelsLast if problem.channels_last else ChannelsFirst
    if problem.channel_rows:
        choice = ChannelRows(problem, hardware).choose()
    else:
        choice = (rules := kind(problem, hardware)).short_sets() or rules.choose()
    limit = tuning.spans_one_sample if problem.samples == 1 else tuning.spans_batch
    is_small = problem.known_bytes <= limit and problem.known_samples <= tuning.spans_samples
    return replace(choice, spans_batch=is_small)
