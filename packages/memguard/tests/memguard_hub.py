"""A hub on 127.0.0.1 that keeps every file of every commit, and runs that push to it."""

import base64
import contextlib
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
from memguard_kit import Preempt, make_model, make_tokenizer, make_trainer, sentences
from transformers import TrainerCallback

import memguard

RECORDS = make_tokenizer()(sentences(range(36, 44))).input_ids


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            self.answer({"url": f"{self.server.url}/me/{json.loads(body)['name']}"})
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [file | plain for file in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            name = self.path.split("/")[4]
            files = (line["value"] for line in map(json.loads, body.splitlines()))
            self.server.files[name] += [
                (file["path"], base64.b64decode(file["content"]))
                for file in files
                if "content" in file
            ]
            self.answer({"commitUrl": f"{self.server.url}/me/{name}/commit/0", "commitOid": "0"})
        else:
            self.answer({})

    def do_GET(self):
        self.answer({}, 404)

    do_HEAD = do_GET

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(home):
    """`files` has each repository's uploads, and `variables` point a process at this hub alone."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.url, hub.files = f"http://127.0.0.1:{hub.server_port}", defaultdict(list)
        hub.variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_TOKEN": "made-up",
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def model_for(lora):
    if not lora:
        return make_model()
    adapter = peft.LoraConfig(r=32, lora_alpha=32, target_modules="all-linear")
    return peft.get_peft_model(make_model("llama", initializer_range=0.1), adapter)


class _Kill(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def run(folder, *, monitor, lora=False, kill_at=None, resume=None, saves=None, **overrides):
    """As a user's script would: train, then save and push whatever came of it."""
    callbacks = [memguard.MemGuardCallback(**monitor), _Kill(kill_at)]
    settings = {"save_strategy": "steps", "save_steps": 8, "max_steps": 64, "push_to_hub": True}
    settings["hub_always_push"] = True
    trainer = make_trainer(model_for(lora), RECORDS, folder, callbacks, **settings | overrides)
    if trainer.args.enable_jit_checkpoint:
        Preempt(trainer, "on_step_end", 11)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_state()
    savers = {
        "save_model": trainer.save_model,
        "trainer": trainer.push_to_hub,
        "model": lambda: trainer.model.push_to_hub(f"me/{folder.name}"),
    }
    for name in savers if saves is None else saves:
        with contextlib.suppress(memguard.VerdictError):
            savers[name]()


def _only_this_machine(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        if "127.0.0.1" not in str(address):
            raise SystemExit(f"Refused to reach {address}.")


if __name__ == "__main__":
    sys.addaudithook(_only_this_machine)
    for name, options in json.loads(sys.argv[2]).items():
        run(Path(sys.argv[1], name), **options)
