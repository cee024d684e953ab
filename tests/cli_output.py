"""Parsing of the command line's output."""

import json


def parse_output_rows(outcome):
    """Assert that the command succeeded, and return the rows that it wrote to standard output."""
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]
