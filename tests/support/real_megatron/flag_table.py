"""Write known_flags.txt anew: python -m tests.support.real_megatron.flag_table

A release without a tree keeps its rows. That of 0.16 needs a checkout, named by MEGATRON_TREE.
"""

import csv
import io
import itertools

from configurator.megatron.known_flags import TABLE_FILE, rows_of
from configurator.megatron.releases import NEWEST, OLDEST, series
from configurator.recipes.schema import MEGATRON_RELEASES
from tests.support.real_megatron.client import ask_megatron, releases_at_hand

HEADER = ("spellings", "takes", "kind", "default", "choices", "dest", "turns", "first", "last")


def _rows(release):
    if release not in releases_at_hand():
        return set(rows_of(release))
    return set(map(tuple, ask_megatron([{"parser": True}], release)[0]))


def table_text():
    """Return the table with one row for each run of releases in which a flag stays the same."""
    rows = {release: _rows(release) for release in MEGATRON_RELEASES}
    table = []
    for row in set().union(*rows.values()):
        for has_it, run in itertools.groupby(MEGATRON_RELEASES, lambda x, row=row: row in rows[x]):
            releases = list(run)
            first = "" if releases[0] == OLDEST else series(releases[0])
            last = "" if releases[-1] == NEWEST else series(releases[-1])
            if has_it:
                table.append((*row, first, last))
    text = io.StringIO()
    table.sort(key=lambda row: (row[0], row[-2]))
    csv.writer(text, lineterminator="\n").writerows([HEADER, *table])
    return text.getvalue()


if __name__ == "__main__":
    TABLE_FILE.write_text(table_text(), encoding="utf-8")
