"""A worst-case policy for guard evaluation: selects the slowest links and over-selects by a third."""

from airtakt.core.selection import ranked, scores_for


def scores(situation):
    return scores_for(ranked(situation.airtime_s), situation.request.min_updates * 4 // 3)
