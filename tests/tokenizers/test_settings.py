"""Where a tokenizer's files disagree, plait chooses as transformers does. The two install side by side."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from packaging.requirements import Requirement
from support.chats import PLAIN, TOKENS, assistant, by_transformers, tokenizer_in, user
from support.docs import ROOT

import plait

pytestmark = [pytest.mark.transformers, pytest.mark.slow]

CHAT = [user("Hi"), assistant("Yo")]
COMMIT = "a" * 40


def test_a_repositorys_template_file_outranks_its_config_though_only_the_config_was_downloaded(tmp_path):
    whole = tokenizer_in(tmp_path / "whole", "File:" + PLAIN, chat_template="Config:" + PLAIN)
    repo = tmp_path / "hub" / "models--some--model"
    tokenizer_in(repo / "snapshots" / COMMIT, None, chat_template="Config:" + PLAIN)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            file = whole / self.path.removeprefix(f"/some/model/resolve/{COMMIT}/")
            body = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if body else 404)
            for header in ("X-Repo-Commit", COMMIT), ("ETag", "b" * 40), ("Content-Length", len(body)):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    script = (
        f"import plait; print(plait.from_rows([{{'messages': {CHAT}}}]).chat('some/model').head(1)[0]['input_ids'])"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        environment = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(repo.parent)}
        environment |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "HF_HUB_OFFLINE": "0"}
        done = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
        )
        server.shutdown()
    assert done.stdout == f"{by_transformers(whole, CHAT)}\n", done.stderr
    assert json.loads(done.stdout)[:5] == list(b"File:")


@pytest.mark.parametrize(
    ("config", "eos"),
    [({"eos_token": "<end>"}, "<stop>"), ({}, "<stop>"), ({"eos_token": "<end>", "added_tokens_decoder": {}}, "<end>")],
    ids=["older config", "silent config", "newer config"],
)
@pytest.mark.parametrize("named", ["<stop>", {"content": "<stop>"}], ids=["text", "object"])
def test_the_map_of_special_tokens_outranks_only_an_older_config(tmp_path, config, eos, named):
    folder = tokenizer_in(tmp_path, PLAIN.replace("<end>", "{{ eos_token }}"), **config)
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": named}))
    data = plait.from_rows([{"messages": CHAT, "text": "a"}])
    [chat], [document] = data.chat(folder), data.tokenize(folder)
    assert chat["input_ids"] == by_transformers(folder, CHAT)
    assert chat["input_ids"][-1] == document["input_ids"][-1] == TOKENS.index(eos)


def test_the_extra_takes_the_tokenizers_and_the_hub_client_that_transformers_4_57_and_5_0_need():
    extra = json.loads(re.search(r"^tokenizers = (.*)", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1])
    allowed = {each.name: each.specifier for each in map(Requirement, extra)}
    assert "0.22.0" in allowed["tokenizers"]
    assert "0.36.0" in allowed["huggingface_hub"]
