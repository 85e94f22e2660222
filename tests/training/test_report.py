"""What a run leaves for people to read: report.html."""

from html.parser import HTMLParser

from megatron_ptune import load, train
from tests.support.runs import KIND_TASK, make_config, read_metrics, records, run_folder, write_rows

MARKUP = '<script>alert("x")</script><img src=x>'
WITH_SCORES = {"exp_manager.report_rows": 6}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows, self._cell = [], [], None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self._cell = ""

    def handle_data(self, data):
        if self._cell is not None:
            self._cell += data

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1].append(self._cell)
            self._cell = None


def test_the_report_has_the_curves_the_scores_and_the_errors(tiny, tmp_path):
    task = KIND_TASK | {"choices": "auto"}
    config = make_config(tmp_path, tiny("gpt2"), WITH_SCORES | {"name": MARKUP}, [task])
    rows = [{"text": MARKUP, "label": label} for label in ("fruit", "tool", "animal")] * 2
    data = write_rows(tmp_path / "valid.jsonl", rows)
    model = load(train(config))
    page = Page(run_folder(config) / "report.html")

    untuned = make_config(
        tmp_path / "b", tiny("gpt2"), {"model.virtual_prompt_style": "no-prompts"}
    )
    before, after = load(train(untuned)).evaluate(data), model.evaluate(data)
    assert ["loss", f"{before['loss']:.3f}", f"{after['loss']:.3f}"] in page.rows
    predicted = model.generate(MARKUP)[0].text
    for label in {"fruit", "tool", "animal"} - {predicted}:
        assert [label, predicted, "2"] in page.rows
        assert page.rows.count([f"text: {MARKUP}", label, predicted]) == 2
    curves = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    assert list(map(len, curves)) == [3, 1, 1, 1]  # the last is of coverage
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}


def test_a_run_without_validation_rows_still_has_its_curve(tiny, tmp_path):
    config = make_config(tmp_path, tiny("t5"), WITH_SCORES | {"model.data.validation_ds": None})
    train(config)
    assert [tag for tag, _ in Page(run_folder(config) / "report.html").tags].count("svg") == 1


def test_a_row_that_is_empty_without_its_prompt_has_no_before(tiny, tmp_path):
    task = KIND_TASK | {"prompt_template": "<|VIRTUAL_PROMPT_0|>{text}{label}"}
    config = make_config(tmp_path, tiny("gpt2"), WITH_SCORES, [task])
    write_rows(tmp_path / "valid.jsonl", [*records(2), {"text": "", "label": "tool"}])
    train(config)
    rows = Page(run_folder(config) / "report.html").rows
    assert ["loss", "none", f"{read_metrics(config, 'val_loss')[-1]:.3f}"] in rows
