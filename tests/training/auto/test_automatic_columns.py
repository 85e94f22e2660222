"""Without a config, the target and the inputs are right, or they are asked for."""

import random
import shlex

import pytest

from megatron_ptune import UserError
from megatron_ptune.cli.arguments import parse_arguments
from megatron_ptune.data.records import Record
from megatron_ptune.training.auto.held_out import told_by_value
from megatron_ptune.training.auto.inputs import choose_inputs
from megatron_ptune.training.auto.survey import survey_rows
from megatron_ptune.training.auto.targets import find_target

TEAMS = ["billing", "delivery", "repairs", "returns"]
WORDS = [first + second for first in "bdfgklmnprst" for second in ("an", "el", "it", "or", "us")]


class Row:
    """What a made-up row's cells are drawn from. The rows are sorted by their team."""

    def __init__(self, number, rows):
        self.n, self.k, self.draw = number, 4 * number // rows, random.Random(number)
        self.team = TEAMS[self.k]

    def words(self, count=8):
        return " ".join(self.draw.choices(WORDS, k=count))

    def pick(self, values):
        return self.draw.choice(values)

    def rated(self, accuracy):
        return self.team if self.draw.random() < accuracy else self.pick(TEAMS)


def surveyed(make, rows=240):
    records = (Record(f"row {n}", make(Row(n, rows))) for n in range(rows))
    return survey_rows([("rows.csv", records)])


def beside_a_text(more, rows=240):
    survey = surveyed(lambda x: {"wording": x.words(), **more(x), "label": x.team}, rows)
    return choose_inputs(survey, "label")


def votes(x):
    cast = [x.rated(0.8) for _ in range(x.pick([3, 4, 5]))]
    return {"raters": len(cast)} | {f"n {team}": cast.count(team) for team in TEAMS}


LEAKS = {
    "copy": lambda x: {"checked": x.team.upper()},
    "number": lambda x: {"code": x.k},
    "parent": lambda x: {"area": "xy"[x.k // 2]},
    "child": lambda x: {"detail": f"{x.k}{x.pick('ab')}"},
    "tags": lambda x: {"tags": [x.team, "new"]},
    "description": lambda x: {"about": f"This goes to desk number {x.k} upstairs"},
    "rare copy": lambda x: {"checked": x.team if x.n % 80 == 0 else ""},
    "reason": lambda x: {"why": x.pick(["late", "lost", ""]) if x.k == 1 else ""},
    "reason with a filler": lambda x: {"why": x.pick(["late", "-"]) if x.k == 1 else "-"},
    "raters": lambda x: {f"judge{n}": x.rated(0.6) for n in range(3)},
    "list of raters": lambda x: {"judges": [x.rated(0.6) for _ in range(3)]},
    "votes": votes,
    "score": lambda x: {"p": round(x.k + x.draw.random(), 4)},
    "path": lambda x: {"where": f"my data/{x.team}/{x.n}.txt"},
    "row number": lambda x: {"no": x.n},
    "time": lambda x: {"when": f"2024-0{x.k + 1}-{x.n % 28 + 1:02} 10:{x.n % 60:02}:00"},
    "time in words": lambda x: {"when": f"Mon Apr {x.k + 1:02} 22:{x.n % 60:02}:45 PDT 2009"},
    "whole row": lambda x: {"other": x.team, "id": f"{x.team}-{x.n}"},
}


@pytest.mark.parametrize(
    ("kind", "rows"), [*((kind, 240) for kind in LEAKS), ("parent", 5000), ("rare copy", 5000)]
)
def test_what_gives_the_label_away_is_left_out_and_named(kind, rows):
    inputs, left_out = beside_a_text(LEAKS[kind], rows)
    assert (inputs, list(left_out)) == (["wording"], list(LEAKS[kind](Row(0, rows))))


@pytest.mark.parametrize(
    "more",
    [
        lambda x: {"channel": x.pick(["web", "mail", "phone"]), "amount": x.pick(range(900))},
        lambda x: {"aspect": x.words(1), "remark": x.words() * x.pick([0, 1])},
        lambda x: {"unnamed#1": x.words(), "user_query": x.words(2)},
        lambda x: {"body": f"{x.words()} cue{x.k}"},
        lambda x: {"正文": "".join(chr(0x4E00 + x.pick(range(500))) for _ in range(20))},
    ],
)
def test_what_does_not_is_kept(more):
    assert beside_a_text(more) == (["wording", *more(Row(0, 1))], {})


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (lambda x: {"extra": f"product {TEAMS.index(x.rated(0.5))}"}, "predicts 'label', by"),
        (lambda x: {"extra": x.words() if x.k == 1 else ""}, "is filled in for some values"),
        (lambda x: {"extra": x.words() if x.k == 1 else "n/a"}, "predicts 'label', by"),
        (lambda x: {"extra": f"{x.words()} desk{x.k} {x.words()}"}, "has single words"),
        (lambda x: {"extra": f"[{x.team}] {x.words()}"}, "has the answer in it"),
        (lambda x: {"extra": f"shop{x.k}{x.pick('abcde')}"}, "predicts 'label', by"),
        (lambda x: {"extra": x.pick(TEAMS)}, "is named or rated like 'label'"),
        (lambda x: {"extra": x.words() if x.n % 80 == 0 else ""}, "is filled in too few rows"),
        (lambda x: {"extra": str([[x.rated(0.9)] for _ in range(5)])}, "has the answer in it"),
        (lambda x: {key: x.pick("xy") for key in ("extra", "p", "q", "r")}, "is one of many"),
        (lambda x: {"extra": x.words(20).split()}, "is a list of more than 12"),
    ],
)
def test_a_doubtful_column_is_asked_about(more, reason):
    with pytest.raises(UserError, match=f"(?s)'extra' {reason}.*Without these: --inputs wording\n"):
        beside_a_text(more)


def by_two_coins(x):
    first = x.pick([0, 1])
    return {"one": "ab"[first], "other": "cd"[(first + x.k) % 2]}


def by_three_coins(x):
    first, second = x.pick([0, 1]), x.pick([0, 1])
    return {"one": "ab"[first], "other": "cd"[second], "third": "ef"[(first + second + x.k) % 2]}


def by_which_is_larger(x):
    score = x.pick(range(10, 9000))
    return {"one": score, "other": score + (x.pick([1, 2, 3]) if x.k % 2 else -1)}


def by_being_equal(x):
    key = f"w{x.pick(WORDS)}{x.pick(WORDS)}"
    return {"one": key, "other": key if x.k % 2 else f"w{x.pick(WORDS)}{x.pick(WORDS)}"}


@pytest.mark.parametrize("more", [by_two_coins, by_three_coins, by_which_is_larger, by_being_equal])
def test_columns_that_give_the_label_away_only_together_are_asked_about(more):
    with pytest.raises(UserError, match=r"(?s)'one' helps to predict.*'other' helps.*wording\n"):
        beside_a_text(more)


def test_a_column_that_adds_nothing_to_such_a_pair_is_not_blamed():
    with pytest.raises(UserError, match=r"Without these: --inputs wording,channel\n"):
        beside_a_text(lambda x: by_two_coins(x) | {"channel": x.pick(["web", "mail"])})


@pytest.mark.parametrize(
    ("target", "more"),
    [
        ("answer", lambda x: {"answer_text": x.words(3)}),
        ("answer", lambda x: {"score": x.pick(range(900))}),
        ("label", lambda x: {"label_reason": x.words()}),
        ("rating", lambda x: {"food": f"{x.pick(range(4))}.0"}),
    ],
)
def test_what_may_come_with_a_label_is_asked_about_though_it_predicts_nothing(target, more):
    survey = surveyed(lambda x: {"text_a": x.words(), "text_b": x.words(), target: x.k} | more(x))
    with pytest.raises(UserError, match=r"or rated like .*\nWithout these: --inputs text_a,text_b"):
        choose_inputs(survey, target)


def test_with_no_text_the_columns_that_predict_together_are_the_task():
    survey = surveyed(lambda x: by_two_coins(x) | {"label": x.team})
    assert choose_inputs(survey, "label")[0] == ["one", "other"]


@pytest.mark.parametrize("name", ["topic", "summary2", "reference", "score", "gold_text"])
def test_beside_a_free_answer_only_usual_inputs_are_read_unasked(name):
    def row(x):
        return {"title": x.words(2), "text_a": x.words(), name: x.words(3), "y": x.words()}

    with pytest.raises(UserError, match=r"no usual name .*\nWithout these: --inputs title,text_a"):
        choose_inputs(surveyed(row), "y")


@pytest.mark.parametrize("name", ["message", "wording", "user", "id"])
@pytest.mark.parametrize("repeated", [0.05, 1])
def test_the_text_is_kept_however_well_it_predicts(name, repeated):
    def row(x):
        text = f"please see to my {x.team}" if x.draw.random() < repeated else x.words(4)
        return {"at": f"2024-03-01T10:{x.n % 60:02}:{x.n // 60:02}Z", name: text, "label": x.team}

    assert choose_inputs(surveyed(row), "label")[0] == [name]


@pytest.mark.parametrize(
    "row",
    [
        lambda x: {"page": f"https://a.example/{x.n}", "site": x.pick("ab"), "label": x.team},
        lambda x: {"page": f"a/{x.n}.png", "about": f"it is for desk {x.k}", "label": x.team},
        lambda x: {"ask": f"fix {x.k}{x.n % 2}", "town": x.words(2), "label": x.team},
    ],
)
def test_nothing_is_left_out_unasked_unless_a_text_remains(row):
    with pytest.raises(UserError, match="--inputs"):
        choose_inputs(surveyed(row), "label")


@pytest.mark.parametrize("options", [["answer_a", "answer_b"], ["A", "B"], ["option1", "option2"]])
@pytest.mark.parametrize("by_letter", [True, False])
def test_options_are_kept_and_the_right_one_is_not(options, by_letter):
    def row(x):
        texts, right = x.draw.sample(TEAMS, 2), x.pick([0, 1])
        answer = "ab"[right] if by_letter else texts[right]
        fields = dict(zip(options, texts, strict=True))
        return {"question": x.words(), **fields, "picked": texts[right], "answer": answer}

    survey = surveyed(row)
    assert find_target(survey, None) == "answer"
    assert choose_inputs(survey, "answer")[0] == ["question", *options]


def test_numbers_are_options_unless_they_predict_the_answer():
    def row(x):
        options = {f"answer{n}": x.pick(range(5)) for n in range(3)}
        scores = {name: x.draw.random() + (name == "AB"[x.k % 2]) for name in "AB"}
        return {"question": x.words(), **options, **scores, "answer": "AB"[x.k % 2]}

    assert choose_inputs(surveyed(row), "answer")[0] == [
        "question",
        "answer0",
        "answer1",
        "answer2",
    ]


@pytest.mark.parametrize(
    "row",
    [
        lambda x: {"title": f"t{x.n}", "context": f"t{x.n} {x.words()} z{x.n}", "y": f"z{x.n}"},
        lambda x: {"solution": x.words(), "y": x.pick(["right", "wrong"])},
    ],
)
def test_a_second_text_is_never_left_out_on_a_suspicion(row):
    with pytest.raises(UserError, match=r"With these: --inputs question,\w+"):
        choose_inputs(surveyed(lambda x: {"question": x.words()} | row(x)), "y")


@pytest.mark.parametrize("rows", [12, 240])
@pytest.mark.parametrize(
    "row",
    [
        lambda x: {"text": f"{x.words()}\nLabel: {x.team}.", "y": x.team},
        lambda x: {"text": f"__label__{x.team} {x.words()}", "y": x.team},
        lambda x: {"text": f"{x.k + 1} of five stars. {x.words()}", "y": x.k + 1},
        lambda x: {"text": f"{', '.join(TEAMS)}? {x.words()} [/INST] {x.team}", "y": x.team},
        lambda x: {"text": f"{x.words()}? It is {x.n} or so.</s>", "y": f"It is {x.n} or so."},
    ],
)
def test_an_only_text_with_its_answer_written_in_is_asked_about(row, rows):
    with pytest.raises(UserError, match="'text' has the answer in it"):
        choose_inputs(surveyed(row, rows), "y")


@pytest.mark.parametrize(
    "row",
    [
        lambda x: {"text": f"{x.words()}\nOne of: {', '.join(TEAMS)}", "y": x.team},
        lambda x: {"text": f"{x.words()} (yes/no)", "y": x.pick(["yes", "no"])},
        lambda x: {"text": f"{x.words()}, Z{x.n}, {x.words()}", "y": f"Z{x.n}"},
    ],
)
def test_one_that_lists_the_labels_or_holds_what_is_to_be_found_is_read(row):
    assert choose_inputs(surveyed(row), "y") == (["text"], {})


def test_another_rating_is_asked_about_though_it_predicts_nothing():
    def row(x):
        ratings = {name: round(x.draw.uniform(1, 5), 1) for name in "VAD"}
        return {"text": x.words(), "price": x.pick(range(900))} | ratings

    with pytest.raises(UserError, match=r"Without these: --inputs text,price\n"):
        choose_inputs(surveyed(row), "V")


def test_an_option_that_is_always_right_is_asked_about():
    survey = surveyed(
        lambda x: {"question": x.words(), "choices": [f"a{x.n}", f"b{x.n}"], "y": f"a{x.n}"}
    )
    with pytest.raises(UserError, match="is the right option in every row"):
        choose_inputs(survey, "y")


def test_a_code_is_asked_about_if_the_rows_are_alike_without_it():
    tasks = ["Work out this sum.", "Please solve this one."]
    survey = surveyed(lambda x: {"task": x.pick(tasks), "sum": f"{x.n + 100}-7", "y": x.n + 93})
    with pytest.raises(UserError, match="With these: --inputs task,sum"):
        choose_inputs(survey, "y")


def test_one_odd_row_does_not_hide_a_text():
    assert beside_a_text(lambda x: {"body": x.words() if x.n else [1]})[0] == ["wording", "body"]


def test_a_number_that_the_answers_cite_is_kept():
    survey = surveyed(
        lambda x: {"id": x.n + 500, "order_id": f"Z-{x.n}", "text": x.words(), "reply": f"Z-{x.n}!"}
    )
    assert choose_inputs(survey, "reply")[0] == ["order_id", "text"]


def test_a_mark_of_bad_answers_is_no_input():
    survey = surveyed(lambda x: {"prompt": x.words(), "completion": x.words(), "label": x.n % 2})
    assert choose_inputs(survey, "completion")[0] == ["prompt"]


def test_the_flag_that_a_question_offers_names_the_fields():
    with pytest.raises(UserError) as error:
        beside_a_text(lambda x: {'Notes, "if any"': x.words() if x.k else ""})
    flag = shlex.split(str(error.value).rpartition("With these: ")[2])
    options = parse_arguments(["check", "--backbone", "b", "--data", "d", *flag])
    assert options.inputs == ["wording", 'Notes, "if any"']


def table(texts, labels):
    def row(x):
        return {name: x.words(9 - n) for n, name in enumerate(texts.split())} | {
            name: x.pick(TEAMS) for name in labels.split()
        }

    return surveyed(row, 40)


@pytest.mark.parametrize(
    ("texts", "labels", "target"),
    [
        ("title summary", "label category", "label"),
        ("premise hypothesis", "gold_label label1 label2", "gold_label"),
        ("instruction response", "category", "response"),
        ("article highlights", "", "highlights"),
        ("subject body", "Category", "Category"),
        ("subject description", "label", "label"),
        ("q1 q2", "label", "label"),
        ("message", "team split", "team"),
    ],
)
def test_a_target_without_a_rival_is_chosen(texts, labels, target):
    assert find_target(table(texts, labels), None) == target


@pytest.mark.parametrize(
    ("texts", "labels"),
    [
        ("title summary", "category"),
        ("title summary", "desk"),
        ("text", "category priority"),
        ("text", "label1 label2"),
        ("text", "author language"),
        ("tweet", "target abusive"),
        ("question answer", "grade"),
        ("prompt completion", "label"),
        ("Q A", "label"),
        ("english french", "topic"),
    ],
)
def test_a_target_with_a_rival_is_asked_for(texts, labels):
    with pytest.raises(UserError, match="--target"):
        find_target(table(texts, labels), None)


def test_a_second_text_is_a_rival_if_it_follows_a_question_and_shares_few_words():
    survey = surveyed(lambda x: {"question": x.words() + "?", "said": x.words(), "label": x.team})
    with pytest.raises(UserError, match=r"--target .*: said, label"):
        find_target(survey, None)
    survey = surveyed(
        lambda x: {"Titel": (title := x.words()), "Inhalt": f"{title} {x.words()}", "label": x.team}
    )
    assert find_target(survey, None) == "label"


def test_a_date_that_repeats_is_no_rival():
    survey = surveyed(lambda x: {"day": f"2024-01-0{x.n % 3}", "text": x.words(), "team": x.team})
    assert find_target(survey, None) == "team"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (lambda x: {"label": "", "category": x.team}, "'label' is empty in every row"),
        (lambda x: {"label": -1, "category": x.team}, "'label' is the same in every row"),
        (lambda x: {"summary": x.words(30)}, "no text is longer than 'summary'"),
    ],
)
def test_a_target_that_the_rows_belie_is_asked_for(more, cause):
    with pytest.raises(UserError, match=f"{cause}, so which field"):
        find_target(surveyed(lambda x: {"text": x.words()} | more(x)), None)


@pytest.mark.parametrize("rows", [12, 40, 400])
def test_a_column_of_noise_is_seldom_taken_to_predict(rows):
    draw = random.Random(0)
    told = [
        told_by_value(draw.choices(range(values), k=rows), draw.choices(range(3), k=rows))
        for values in (2, 5, 20) * 30
    ]
    assert sum(x >= 0.1 for x in told) <= 2
