"""Print a comparison of treatments."""

import daskgraphtex as dgt

from .output import MAX_LISTED_ITEMS, print_lines, print_table


def print_treatments(comparison: dgt.TreatmentComparison, as_percent: bool) -> None:
    """Print the means and the differences of `comparison`, and then its significant differences in words."""
    for table in comparison.format_tables(as_percent):
        if len(table):
            print_lines("")
            print_table(table)
    print_lines("", *comparison.describe_differences(as_percent)[:MAX_LISTED_ITEMS])
    print_lines(*(f"Note: {note}" for note in comparison.notes))
