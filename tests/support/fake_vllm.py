"""A loopback server with the routes of vLLM that sayso uses, on plain transformers and PEFT."""

import copy
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


class FakeVllm(ThreadingHTTPServer):
    """`fault(route, body)` may wait, raise ConnectionError, or give a status and a reply."""

    request_queue_size = 256

    def __init__(self, model, noise=0.0, raw_logprobs=False, reloads=True, fault=lambda route, body: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.base = AutoModelForCausalLM.from_pretrained(model).eval()
        self.bias = noise * torch.randn(
            self.base.config.vocab_size, generator=torch.Generator().manual_seed(0)
        )
        self.raw_logprobs, self.reloads, self.fault = raw_logprobs, reloads, fault
        self.adapters, self.requests, self.loads = {}, [], 0
        self.lock = threading.Lock()

    def answer(self, route, body):
        if route == "/health":
            return 200, ""
        if route == "/v1/load_lora_adapter":
            if body["lora_name"] in self.adapters:
                return error(400, "The adapter has already been loaded.")
            loaded = PeftModel.from_pretrained(copy.deepcopy(self.base), body["lora_path"]).eval()
            self.adapters[body["lora_name"]] = loaded if self.reloads else self.base
            self.loads += 1
            return 200, "Success"
        if route == "/v1/unload_lora_adapter":
            return (
                (200, "Success") if self.adapters.pop(body["lora_name"], None) else error(404, "No adapter.")
            )
        if route != "/v1/completions" or body["model"] not in self.adapters:
            return error(404, "It does not exist.")
        return 200, {"choices": [self.complete(self.adapters[body["model"]], body)]}

    @torch.no_grad()
    def complete(self, model, body):
        def logits(ids):
            return model(input_ids=torch.tensor([ids])).logits[0] + self.bias

        prompt, temperature, tokens, logprobs = body["prompt"], body["temperature"], [], []
        generator = torch.Generator().manual_seed(body["seed"])
        while len(tokens) < body["max_tokens"] and not set(tokens) & set(body.get("stop_token_ids", ())):
            raw = logits(prompt + tokens)[-1].log_softmax(-1)
            tempered = (raw / (temperature or 1)).log_softmax(-1)
            token = int(tempered.exp().multinomial(1, generator=generator) if temperature else raw.argmax())
            tokens.append(token)
            logprobs.append(float((raw if self.raw_logprobs else tempered)[token]))
        stopped = tokens[-1] in body.get("stop_token_ids", ())
        choice = {"index": 0, "finish_reason": "stop" if stopped else "length"}
        if body.get("return_token_ids"):
            choice |= {"token_ids": tokens, "prompt_token_ids": prompt}
        if body.get("logprobs") is not None:
            choice["logprobs"] = {"token_logprobs": logprobs}
        if body.get("prompt_logprobs") is not None:
            rows = zip(logits(prompt).log_softmax(-1), prompt[1:], strict=False)
            choice["prompt_logprobs"] = [
                None,
                *({token: {"logprob": float(row[token])}} for row, token in rows),
            ]
        return choice


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        server.requests.append((self.path, body, self.headers.get("Authorization")))
        with suppress(ConnectionError):
            if (found := server.fault(self.path, body)) is None:
                with server.lock:
                    found = server.answer(self.path, body)
            status, reply = found
            content = (reply if isinstance(reply, str) else json.dumps(reply)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *_):
        pass


def error(status, message):
    return status, {"error": {"message": message, "type": "Error", "param": None, "code": status}}


@contextmanager
def serving(model, **options):
    with FakeVllm(model, **options) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
