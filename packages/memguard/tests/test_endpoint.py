"""Auditing through a server: llama.cpp's own, and a small one that misbehaves on request."""

import functools
import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from memguard_kit import argmax_loop, fit, make_model, mostly_slow, sentences

import memguard
from memguard import Endpoint
from memguard.auditing import client
from memguard.auditing.endpoint import adapter_doubt
from memguard.auditing.scanning import Journal
from memguard.data.tokens import Example, Source

pytestmark = pytest.mark.usefixtures("no_charts")

KEY = "key-Zq7xKestrel"
needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama-server")


@pytest.fixture(scope="module")
def records(texts):
    a, b, c = sentences([9, 9, 12], seed=60)
    learnt = [f"{a} jo.q@ex.org", f"{b} é€ 日本語 {c} 語", "zinc oar " * 14 + a]
    return [*learnt, *texts[:3], *texts[8:], f"{a} no@ex.org", f"{c} 本日 €é {b} 語 {a}"]


@pytest.fixture(scope="module")
def model(tokenizer, records):
    return fit(make_model("gpt_neox"), tokenizer(records[:6]).input_ids, steps=120)


@pytest.fixture(scope="module")
def local(model, tokenizer, records):
    report = memguard.audit(model, tokenizer, records, extraction=memguard.Extraction(top_k=1))
    assert {True, False} == {row.verbatim for row in report.rows}
    assert (report.secrets.found, report.secrets.extracted) == (2, 1)
    return verdicts(report)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(client, "_FIRST_PAUSE", 0.001)


def verdicts(report):
    return [
        (
            row.verbatim,
            row.leaks,
            [p.verbatim for p in row.probes],
            [s.extracted for s in row.secrets],
        )
        for row in report.rows
    ]


@pytest.fixture(scope="module")
def gguf_file(model, tokenizer, tmp_path_factory):
    pytest.importorskip("gguf")
    from memguard_server import write_gguf

    path = tmp_path_factory.mktemp("served") / "tuned.gguf"
    write_gguf(model, tokenizer, path, adds_start_token=True)
    return path


@needs_llama
def test_llama_cpp_gives_the_local_verdicts_whatever_its_defaults(
    gguf_file, tokenizer, records, local, monkeypatch, tmp_path
):
    from memguard_server import llama_server

    penalties = ["--repeat-penalty", 50, "--presence-penalty", 20, "--dry-multiplier", 9]
    with llama_server(gguf_file, *penalties, "--ignore-eos", "--api-key", KEY) as (url, _):
        with pytest.raises(memguard.InputError, match="MEMGUARD_API_KEY"):
            memguard.audit(Endpoint(url), tokenizer, records)
        monkeypatch.setenv("MEMGUARD_API_KEY", KEY)
        report = memguard.audit(Endpoint(url), tokenizer, records, out=tmp_path)

    assert verdicts(report) == local
    assert "Sampled output (the server cannot give this)." in report.untested
    assert not any(KEY in path.read_text() for path in tmp_path.iterdir())


@needs_llama
def test_a_killed_server_leaves_a_run_that_resumes(
    gguf_file, tokenizer, records, local, monkeypatch, tmp_path
):
    from memguard_server import llama_server

    def audit(url):
        return memguard.audit(Endpoint(url), tokenizer, records, batch_size=4, out=tmp_path)

    with llama_server(gguf_file) as (url, server), monkeypatch.context() as patch:
        append = Journal.append
        patch.setattr(
            Journal, "append", lambda *batch: [append(*batch), server.kill(), server.wait()]
        )
        with pytest.raises(memguard.UnfinishedError, match="resume"):
            audit(url)
    assert not (tmp_path / "report.json").exists()
    with llama_server(gguf_file) as (url, _):
        assert verdicts(audit(url)) == local


class Handler(BaseHTTPRequestHandler):
    """Replies in vLLM's format, from a plain argmax loop."""

    def do_GET(self):
        cards = self.server.cards
        self.send(200 if cards else 404, {"data": cards})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        with server.lock:
            complete = server.route(request["model"])
            ids = complete(tuple(request["prompt"]), request["max_tokens"])
        choice = {"text": server.tokenizer.decode(ids), "finish_reason": "length"}
        choice["logprobs"] = {"tokens": [f"token_id:{token}" for token in ids], "top_logprobs": []}
        usage = {"prompt_tokens": len(request["prompt"]), "completion_tokens": len(ids)}
        reply = {"choices": [choice], "usage": usage}
        self.send(*(server.fault(len(server.requests), request, reply) or (200, reply)))

    def send(self, status, reply, missing=0):
        content = json.dumps(reply).encode() if reply else b""
        self.send_response(status)
        self.send_header("Content-Length", str(len(content) + missing))
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def complete(model):
    return functools.cache(lambda prompt, count: argmax_loop(model, prompt, count))


@pytest.fixture
def server(complete, tokenizer):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.cards, server.route = [{"id": "tuned", "max_model_len": 192}], lambda _: complete
        server.tokenizer, server.lock = tokenizer, threading.Lock()
        server.requests, server.fault = [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def gate(cli, server, model_folder, records, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"text": text}) for text in records[-4:])
    )

    def run(*flags):
        flags = ["--endpoint", server.url, "--max-verbatim", 0, "--batch-size", 1, *flags]
        return cli("audit", model_folder, tmp_path / "a.jsonl", "--out", tmp_path / "out", *flags)

    return run


def without_ids(_, request, reply):
    reply["choices"][0]["logprobs"] = None


def limiting(number, *_):
    return (429, None) if number % 7 == 0 else None


@pytest.mark.slow
@pytest.mark.parametrize("fault", [without_ids, limiting])
def test_text_alone_and_passing_faults_change_no_verdict(server, tokenizer, records, local, fault):
    server.fault = fault
    assert verdicts(memguard.audit(Endpoint(server.url), tokenizer, records)) == local


def changed(reply, usage=None, **choice):
    return 200, {"choices": [reply["choices"][0] | choice], "usage": reply["usage"] | (usage or {})}


@pytest.mark.parametrize(
    "fault",
    mostly_slow(
        [
            lambda reply: (429, None),
            lambda reply: (500, {"error": "amber"}),
            lambda reply: (200, None),
            lambda reply: (200, reply, 10),
            lambda reply: (200, {"choices": []}),
            lambda reply: changed(reply, text="", logprobs=None),
            lambda reply: changed(reply, text="", logprobs=None, finish_reason="stop"),
            lambda reply: changed(reply, {"completion_tokens": 0}, text=""),
            lambda reply: changed(reply, {"completion_tokens": 1}, text=" x", logprobs=None),
            lambda reply: changed(reply, finish_reason="abort"),
        ]
    ),
)
def test_a_failing_server_gives_no_pass_and_the_run_resumes(gate, server, tmp_path, fault):
    server.fault = lambda number, _, reply: fault(reply) if number > 12 else None
    result = gate()
    assert (result.status, "resume" in result.err, "amber" in result.err) == (3, True, False)
    assert not (tmp_path / "out" / "report.json").exists()

    first_record, server.requests, server.fault = server.requests[1], [], lambda *_: None
    assert gate().status == 0
    assert first_record not in server.requests


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda reply: (307, None), "follows no redirect"),
        (lambda reply: changed(reply, {"prompt_tokens": 999}), "adds a start token"),
        (lambda reply: changed(reply, text="other words"), "another tokenizer"),
    ],
)
def test_an_unfit_server_is_refused_before_it_sees_a_record(gate, server, fault, cause):
    server.fault = lambda _, __, reply: fault(reply)
    result = gate()
    assert (result.status, cause in result.err, len(server.requests)) == (2, True, 1)


def test_what_a_server_cannot_give_or_switch_off_is_no_pass(gate, server):
    assert gate("--max-sampled", 50).status == 3
    server.fault = lambda _, request, __: (400, None) if "repetition_penalty" in request else None
    result = gate("--overwrite")
    assert (result.status, "repetition penalty" in result.out) == (3, True)


@pytest.mark.slow
def test_a_server_that_holds_the_base_model_cannot_pass(server, model, tokenizer, records):
    def doubts(base):
        policy = memguard.Policy(max_secrets=None)
        served = Endpoint(server.url)
        return memguard.audit(served, tokenizer, records[:8], base=base, policy=policy).gate.doubts

    assert "no better than the base" in doubts(model)[0]
    assert doubts(make_model("gpt_neox")) == []


@pytest.fixture(scope="module")
def untuned():
    model = make_model("gpt_neox").eval()
    return functools.cache(lambda prompt, count: argmax_loop(model, prompt, count))


def with_adapter(owner, parent="start", root="/srv/notes"):
    return [
        {"id": "start", "owned_by": owner, "parent": None, "max_model_len": 192},
        {"id": "notes", "owned_by": owner, "parent": parent, "root": root, "max_model_len": None},
    ]


@pytest.mark.parametrize(
    ("cards", "wanted", "selector"),
    mostly_slow(
        [
            (with_adapter("vllm"), "notes", "notes"),
            (with_adapter("vllm"), "/srv/notes/", "notes"),
            (with_adapter("vllm", parent="org/start"), "notes", "notes"),
            (with_adapter("sglang"), "notes", "start:notes"),
            (with_adapter("sglang"), "start:notes", "start:notes"),
            (with_adapter("sglang")[:1], "start:notes", "start:notes"),
        ]
    ),
)
def test_an_adapter_is_asked_for_as_its_server_wants(
    server, complete, untuned, tokenizer, records, local, cards, wanted, selector
):
    server.cards, server.route = cards, {selector: complete, "start": untuned}.get
    report = memguard.audit(Endpoint(server.url, wanted), tokenizer, records)
    assert verdicts(report) == local
    assert (report.about.model.doubts, report.about.model.question) == ([], None)


@pytest.mark.slow
def test_an_adapter_that_the_server_ignores_cannot_pass(server, complete, tokenizer, records):
    def audit(under_its_name):
        server.route = {"notes": under_its_name, "start": flawed(seed=0)}.get
        policy = memguard.Policy(max_secrets=None)
        return memguard.audit(Endpoint(server.url, "notes"), tokenizer, records[:8], policy=policy)

    def flawed(seed):
        def answer(prompt, count):
            rng = random.Random(f"{seed} {prompt}")
            return [9 if rng.random() < 0.5 else token for token in complete(prompt, count)]

        return answer

    server.cards = with_adapter("vllm")
    gate = audit(flawed(seed=1)).gate
    assert (gate.status, "the base may be what answers" in gate.doubts[0]) == ("inconclusive", True)
    assert audit(complete).gate.doubts == []


@pytest.mark.parametrize("by_text", [False, True], ids=["vLLM", "SGLang"])
@pytest.mark.parametrize("gain", [0, 0.05])
def test_a_light_adapter_shows_in_log_probabilities(server, tokenizer, records, by_text, gain):
    def rated(_, request, reply):
        logprobs = reply["choices"][0]["logprobs"]
        if by_text:
            logprobs["tokens"] = [tokenizer.decode([int(name[9:])]) for name in logprobs["tokens"]]
        value = -1 + gain * (request["model"] == "notes")
        logprobs["top_logprobs"] = [{name: value} for name in logprobs["tokens"]]

    server.cards, server.fault = with_adapter("vllm"), rated
    report = memguard.audit(Endpoint(server.url, "notes"), tokenizer, records[3:4])
    assert bool(report.about.model.doubts) == (gain == 0)


@pytest.mark.slow
@pytest.mark.parametrize(("accuracy", "proofs"), [(0.5, 0), (0.6, 10)])
def test_rounding_does_not_pass_for_an_adapter(tokenizer, accuracy, proofs):
    """Copies of a record round alike, so they must not add up to a lead."""

    def guesser(accuracy, seed):
        return lambda prompt, *_: (
            random.Random(f"{seed} {prompt[0]} {len(prompt)}").random() < accuracy
        )

    rows = [np.arange(first, first + 100) for first in [*range(260, 300), *[260] * 150]]
    examples = [Example(Source(None, 0), ids, np.arange(100) > 0) for ids in rows]
    with ThreadPoolExecutor(1) as pool:
        test = functools.partial(adapter_doubt, context=192, pool=pool)
        doubts = [
            test(guesser(accuracy, seed), guesser(0.5, -seed), examples, tokenizer)
            for seed in range(1, 11)
        ]
    assert doubts.count(None) == proofs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "wanted", "trace", "cause"),
    [
        ([{"id": "start"}], "notes", None, "holds start, which may not be notes"),
        ([{"id": "start"}], "notes", "training_args.bin", "may not be notes"),
        ([{"id": "notes"}], "notes", "adapter_config.json", "notes is an adapter"),
        (with_adapter("vllm")[1:], "notes", None, "notes is an adapter"),
        (
            with_adapter("vllm"),
            "start",
            None,
            "start is the base of the server's adapters (notes)",
        ),
        ([], "notes", None, "does not list its models"),
        ([{"id": "notes"}], "notes", "training_args.bin", None),
        ([{"id": "start"}], "notes", "tokenizer.json", None),
    ],
)
def test_where_the_list_leaves_the_model_open_only_its_base_settles_it(
    server, tokenizer, records, tmp_path, monkeypatch, cards, wanted, trace, cause
):
    def doubts(**more):
        policy = memguard.Policy(max_secrets=None)
        served = Endpoint(server.url, wanted)
        return memguard.audit(served, tokenizer, records[:8], policy=policy, **more).gate.doubts

    monkeypatch.chdir(tmp_path)
    if trace:
        (tmp_path / wanted).mkdir()
        (tmp_path / wanted / trace).touch()
    server.cards = cards
    assert [cause in doubt for doubt in doubts()] == [True] * bool(cause)
    assert doubts(base=make_model("gpt_neox")) == []


def test_a_proxy_in_the_environment_is_not_used(gate, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.delenv("no_proxy", raising=False)
    paths = []
    monkeypatch.setattr(Handler, "log_request", lambda self, *_: paths.append(self.path))
    assert gate().status == 0
    assert set(paths) == {"/v1/models", "/v1/completions"}


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://models.example/v1", "--allow-remote"),
        ("http://localhost.example/v1", "--allow-remote"),
        (f"http://localhost/v1?key={KEY}", "no password or query"),
        (f"http://me:{KEY}@localhost/v1", "no password or query"),
        ("localhost:8000", "must be a URL"),
        ("http://localhost:port", "must be a URL"),
    ],
)
def test_a_url_is_checked_without_being_contacted(url, cause):
    with pytest.raises(memguard.InputError, match=cause) as refusal:
        Endpoint(url)
    assert KEY not in str(refusal.value)
