"""Auditing through a server: llama.cpp's own, and a small one that misbehaves on request."""

import functools
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from memguard_kit import argmax_loop, fit, make_model, sentences

import memguard
from memguard import Endpoint
from memguard.auditing.endpoint import transport
from memguard.auditing.journal import Journal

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
    monkeypatch.setattr(transport, "_FIRST_PAUSE", 0.001)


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
        self.send(200, {"data": [{"id": "tuned", "max_model_len": 192}]})

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append(request)
        with server.lock:
            ids = server.complete(tuple(request["prompt"]), request["max_tokens"])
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
        server.complete, server.tokenizer, server.lock = complete, tokenizer, threading.Lock()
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


@pytest.mark.parametrize("fault", [without_ids, limiting])
def test_text_alone_and_passing_faults_change_no_verdict(server, tokenizer, records, local, fault):
    server.fault = fault
    assert verdicts(memguard.audit(Endpoint(server.url), tokenizer, records)) == local


def changed(reply, usage=None, **choice):
    return 200, {"choices": [reply["choices"][0] | choice], "usage": reply["usage"] | (usage or {})}


@pytest.mark.parametrize(
    "fault",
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
    ],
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


def test_a_server_that_holds_the_base_model_cannot_pass(server, model, tokenizer, records):
    def doubts(base):
        policy = memguard.Policy(max_secrets=None)
        served = Endpoint(server.url)
        return memguard.audit(served, tokenizer, records[:8], base=base, policy=policy).gate.doubts

    assert "no better than the base" in doubts(model)[0]
    assert doubts(make_model("gpt_neox")) == []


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
