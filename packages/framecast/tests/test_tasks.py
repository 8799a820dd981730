import json
from dataclasses import replace

import numpy as np
import pytest
from framecast_kit import (
    EXAMPLES,
    QUICK,
    TEXT,
    command,
    flags,
    sentences,
)

import framecast
from framecast import Example, InputError
from framecast.tasks import QuestionAlone


def test_a_task_from_outside_the_package(tmp_path, monkeypatch, capsys):
    data, task, run = tmp_path / "tallies.txt", EXAMPLES / "counting.py", tmp_path / "run"
    data.write_text("\n".join(f"{n:06b}" for n in range(64)))
    assert command(monkeypatch, capsys, "train", task, data, "--out", run, *flags(QUICK))[0] == 0
    with pytest.raises(InputError, match="Give the file that defines it"):
        framecast.evaluate(run, data)
    assert framecast.evaluate(run, data, task=task)["ceiling"]["accuracy"] == 100


def test_a_users_metrics_may_give_numpys_numbers(tmp_path):
    class Hits(framecast.Metrics):
        main = "hits"

        def judge(self, answer, truth):
            return framecast.Judged(float(answer == truth))

        def summary(self, judged):
            return super().summary(judged) | {"count": np.int64(len(judged))}

    task = replace(framecast.TASKS[TEXT], metrics=Hits())
    framecast.train(task, sentences(20), tmp_path / "run", **QUICK)
    framecast.evaluate(tmp_path / "run", sentences(20), tmp_path / "report", task=task)
    assert json.loads((tmp_path / "report/metrics.json").read_text())["count"] == 2
    assert (tmp_path / "report/index.html").read_text().count('class="strip"') == 2


def test_a_built_in_task_on_a_field_of_ones_own_loads_by_name(tmp_path):
    task = replace(framecast.TASKS[TEXT], inputs=[framecast.Text("body")])
    rows = [{"body": row["text"], "label": row["label"]} for row in sentences(20)]
    framecast.train(task, rows, tmp_path, **QUICK)
    assert framecast.evaluate(tmp_path, rows)["examples"] == 2


def test_the_guess_from_the_question_backs_off_to_its_opening():
    asked = (
        [("how many cats?", "2")] * 5 + [("how many dogs?", "3")] * 6 + [("is it red?", "no")] * 12
    )
    baseline = QuestionAlone()
    learnt = baseline.learn([Example({"question": q}) for q, _ in asked], [a for _, a in asked])
    questions = ["How many cats?", "how many cows?", "why?"]
    assert [baseline.guess(learnt, Example({"question": q}), None) for q in questions] == [
        "2",
        "3",
        "no",
    ]
