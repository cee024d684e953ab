"""Synthesis in the `strings` domain."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundling import Synthesizer
from groundling.synthesize.domains.strings import functions

# The last two pairs of each task are held out.
TASKS = {
    "figure": "Figure 1>Fig. 1|as in Figure 6a>as in Fig. 6a|a striking figure>a striking figure|"
    "Figure 2 and Figure 3>Fig. 2 and Fig. 3|go figure>go figure",
    "initials": "Ada Lovelace>A. Lovelace|Émile Borel>É. Borel|Łucja Żak>Ł. Żak|Sean O'Neil>S. O'Neil",
    "swap": "Hopper, Grace>Grace Hopper|van Rossum, Guido>Guido van Rossum|Li, Fei-Fei>Fei-Fei Li|"
    "de la Cruz, Ana>Ana de la Cruz",
    "title": "  ada   LOVELACE>Ada Lovelace|alan turing >Alan Turing|GRACE b. hopper>Grace B. Hopper|"
    " émile  borel>Émile Borel",
    "dates": "3/14/2021>2021-03-14|12/1/1999>1999-12-01|7/4/1776>1776-07-04|10/31/2030>2030-10-31",
    "months": "2021-03-14>14 March 2021|1999-12-01>1 December 1999|2004-07-09>9 July 2004|"
    "2030-10-31>31 October 2030",
    "phones": "(415) 555-0132>415-555-0132|212.555.0199>212-555-0199|6175550143>617-555-0143|"
    "303 555 0111>303-555-0111|(808)5550123>808-555-0123",
    "files": "/srv/a/report.final.pdf>report.final|docs/notes.txt>notes|/x/y/z/data_1.csv>data_1|"
    "a/b.tar.gz>b.tar",
    "slugs": "My Holiday Photo.JPG>my_holiday_photo.jpg|Tax 2024.PDF>tax_2024.pdf|"
    "A B C D.Txt>a_b_c_d.txt|x.PY>x.py",
    "mail": "ada@maths.org>maths.org|a.turing@npl.co.uk>npl.co.uk|x_1@b.io>b.io|Zoë@例え.jp>例え.jp",
    "ids": "7>ID-0007|123>ID-0123|45>ID-0045|9999>ID-9999",
    "money": "$1,234.50>1234.50|$12.00>12.00|$1,000,000.99>1000000.99|$5>5",
    "streets": "1 Oak St>1 Oak Street|5 Elm Ave>5 Elm Avenue|9 Stanley St>9 Stanley Street|"
    "2 Avery Ave>2 Avery Avenue|3 Mill Lane>3 Mill Lane",
    "either": "Curie, Marie>Marie Curie|Niels Bohr>Niels Bohr|Meitner, Lise>Lise Meitner|"
    "Max Born>Max Born|Wu, Chien>Chien Wu|Paul Dirac>Paul Dirac",
    "vowels": "banana>b_n_n_|queue>q____|stop it>st_p _t|rhythm>rhythm|aorta>__rt_",
}


def get_example_pairs(name):
    return [pair.split(">") for pair in TASKS[name].split("|")]


def solve_task(examples, inputs, text=None, **settings):
    rows = [{"task": "t", "examples": examples, "inputs": inputs, "text": text}]
    synthesizer = Synthesizer(**settings).fit(rows)
    return synthesizer, synthesizer.predict(rows)[0]


@pytest.mark.parametrize("name", TASKS)
def test_common_tasks_are_solved_and_exported(name):
    pairs, module = get_example_pairs(name), {}
    synthesizer, row = solve_task(pairs[:-2], [input_value for input_value, _ in pairs[-2:]])
    assert row["outputs"] == [expected for _, expected in pairs[-2:]]
    exec(synthesizer.source(), module)
    assert [module["transform"](input_value) for input_value, _ in pairs] == [
        expected for _, expected in pairs
    ]


def test_rivals_lists_inputs_on_which_programs_disagree():
    _, row = solve_task(
        [["Ada Lovelace", "Lovelace"], ["Alan Turing", "Turing"]], ["Grace Hopper", "John von Neumann"], top=3
    )
    assert row["outputs"] == ["Hopper", "Neumann"]
    assert [ambiguity["input"] for ambiguity in row["rivals"]] == ["John von Neumann"]
    assert "von" in row["rivals"][0]["outputs"]
    assert row["alternatives"][0]["program"] == row["program"] != row["alternatives"][1]["program"]


def test_date_with_ambiguous_field_order_has_rivals():
    _, row = solve_task([["1/1/2020", "January 2020"], ["5/5/1999", "May 1999"]], ["3/3/2001", "3/4/2001"])
    assert [ambiguity["input"] for ambiguity in row["rivals"]] == ["3/4/2001"]


def test_quoted_literal_in_description_is_used():
    examples = [["colour: colouring", "color: coloring"], ["no change", "no change"]]
    _, row = solve_task(examples, ["watercolours and flour"], "replace 'colour' with 'color'")
    assert row["outputs"] == ["watercolors and flour"]


def test_word_alignments_from_other_tasks_resolve_ambiguity():
    phrases = ["red green blue black", "one two three", "up down left right away"]
    rows = [
        {
            "task": f"{word} {suffix_length}",
            "text": f"the {word} word",
            "examples": [
                [phrase + "s" * suffix_length, (phrase + "s" * suffix_length).split()[index]]
                for phrase in phrases
            ],
        }
        for word, index in (("second", 1), ("final", -1))
        for suffix_length in range(3)
    ]
    synthesizer = Synthesizer().fit(rows)
    queries = [
        {"text": f"the {word} word", "examples": [["a bc", "bc"]], "inputs": ["p q r"]}
        for word in ("second", "final")
    ]
    assert [row["outputs"] for row in synthesizer.predict(queries)] == [["q"], ["r"]]


@pytest.mark.parametrize(
    "examples",
    [
        [["cat", "Tuesday"]],
        [["cat", "Tuesday"], ["dog", "Paris"], ["emu 1", "Seven"]],
        [["no 112", "no 110"], ["no 58", "no 60"]],
    ],
)
def test_program_that_memorizes_examples_is_rejected(examples):
    synthesizer, row = solve_task(examples, ["fox"])
    assert (row["program"], row.get("outputs"), row["filled"]) == (None, None, False)
    assert "No program was found" in synthesizer.report().notes[0]


def test_laps_method_solves_string_task():
    _, row = solve_task([["ab", "AB"], ["c d", "C D"]], ["j-k"], method="laps")
    assert row["outputs"] == ["J-K"]


@settings(max_examples=15)
@given(st.text(min_size=1, max_size=12))
def test_exported_literals_are_escaped(text):
    examples, module = [[word, f"{word}{text}"] for word in ("alpha", "be", "gamma ray")], {}
    synthesizer, row = solve_task(examples, ["delta"])
    exec(synthesizer.source(), module)
    assert row["outputs"] == [module["transform"]("delta")] == [f"delta{text}"]


def test_string_functions_handle_edge_cases():
    assert [
        functions.date(f"{day} May 2020", "dmy", "1st") for day in (1, 11, 13, 22, 31)
    ] == "1st 11th 13th 22nd 31st".split()
    assert functions.title("o'neil's 3rd e\u0301cole") == "O'Neil's 3rd E\u0301cole"
    assert functions.number("2.5", ".0f") == "3"
    assert functions.time("12:05 am", "%H") == "00"
    assert functions.part("नमस्ते दुनिया", "word", -1) == "दुनिया"
