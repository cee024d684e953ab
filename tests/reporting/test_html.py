import re

from helpers import states
from hypothesis import given

from groundling import Report
from groundling.reporting.sections import LineChart, StateDiagram, Table


def test_a_page_escapes_users_text_and_needs_no_other_file():
    markup = '"><script>$x^$'
    table = Table(
        markup, markup, [markup], [[markup, StateDiagram({markup: [[markup]]}), StateDiagram(markup, "a")]]
    )
    page = Report(
        markup, {"rate": 0.5}, [markup], [table, LineChart("c", "", "n", [1, 2], {"rate": [0, 1]})]
    ).html()
    assert "<script" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


@given(states, states)
def test_any_state_can_be_drawn(before, after):
    page = Report(
        "", {}, [], [Table("", "", [], [[StateDiagram(before), StateDiagram(after, before)]])]
    ).html()
    assert page.count("<span") == page.count("</span>") >= 2
