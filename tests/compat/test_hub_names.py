"""A launched script's old names, against a hub on loopback that knows only names with an owner."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

COMMIT = "a" * 40
SCRIPT = """
import os
os.environ["HF_DATASETS_CACHE"] = "chosen"
import datasets, peft.utils.config, transformers
datasets.config.USE_PARQUET_EXPORT = False  # that would ask another host
assert datasets.config.HF_DATASETS_CACHE.name == "chosen"
assert peft.utils.config.TaskType is peft.TaskType
assert transformers.AutoModelForCausalLM.from_pretrained("gpt2").config.n_embd == 32
assert transformers.AutoTokenizer.from_pretrained("gpt2").eos_token == "</s>"
assert datasets.load_dataset("imdb")["train"]["text"] == ["from the hub"]
assert datasets.load_dataset("xsum")["train"]["text"] == ["from the folder"]
"""


def hub(repositories):
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            files = next((files for name, files in repositories.items() if f"/{name}/" in f"{path}/"), None)
            if files is None or "/resolve/" in path:
                return (files or {}).get(path.rpartition("/")[2])
            if "/tree/" not in path and "/paths-info/" not in path:
                return json.dumps({"id": "any/name", "sha": COMMIT}).encode()
            listing = [{"type": "file", "path": k, "size": len(v), "oid": COMMIT} for k, v in files.items()]
            return json.dumps(listing).encode() if path.rstrip("/").endswith((COMMIT, "main")) else None

        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = self.answer() or b""
            self.send_response(200 if body else 404)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": f'"{len(body)}"'}
            for name, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_POST = do_GET

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@pytest.mark.slow
def test_names_without_an_owner_load(gpt2_folder, tmp_path):
    pytest.importorskip("datasets")
    model = {file.name: file.read_bytes() for file in Path(gpt2_folder).iterdir()}
    rows = {"README.md": b"# Reviews\n", "train.jsonl": b'{"text": "from the hub"}\n'}
    (tmp_path / "xsum").mkdir()
    (tmp_path / "xsum" / "train.jsonl").write_text('{"text": "from the folder"}\n')
    (tmp_path / "script.py").write_text(SCRIPT)
    with hub({"openai-community/gpt2": model, "stanfordnlp/imdb": rows}) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        variables |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        variables |= {
            "NO_PROXY": "127.0.0.1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", "sayso", "launch", "--as", "trl", "script.py"]
        status = subprocess.run(command, cwd=tmp_path, env=variables).returncode
        server.shutdown()
    assert status == 0
