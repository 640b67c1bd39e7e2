"""Real servers on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest

import recmodels
from tests.support import case

FRAME = recmodels.generate(users=60, items=40, ratings=900).to_frame()
ROOT = Path(__file__).parents[2]


@pytest.fixture
def port(tmp_path, monkeypatch):
    """A free one. The current folder has a model in runs/final."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    recmodels.fit("svdpp", FRAME, trainer={"max_epochs": 2}).save("runs/final/model")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answer_once(holds, url, body):
    deadline = time.monotonic() + 90
    while time.monotonic() < deadline:
        with suppress(httpx.ConnectError):
            if holds(response := httpx.post(url, json=body, timeout=60)):
                return response
        time.sleep(0.1)
    raise TimeoutError(url)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_guide_ends_in_a_service_that_follows_a_nightly_update(port):
    guide = (ROOT / "docs/production.md").read_text(encoding="utf-8").replace("8000", str(port))
    start, ask, nightly, retrain = re.findall(r"^```bash\n(.*?)^```", guide, re.DOTALL | re.MULTILINE)
    new_rows = FRAME[:9].assign(user=777)
    new_rows.to_csv("new_rows.csv", index=False)
    pd.concat([FRAME, new_rows, new_rows.assign(user=888)]).to_csv("all_rows.csv", index=False)
    server, url = (
        subprocess.Popen(["bash", "-ec", start], start_new_session=True),
        f"http://127.0.0.1:{port}/recommend",
    )
    try:
        assert answer_once(bool, url, {"users": [777]}).json()["rows"][0]["source"] == "fallback"
        printed = subprocess.run(["bash", "-ec", ask], check=True, capture_output=True).stdout
        assert [row["item"] for row in json.loads(printed)["rows"]] == recmodels.load("live").recommend(
            1
        ).item.tolist()
        for commands, user in (nightly, 777), (retrain, 888):
            subprocess.run(["bash", "-ec", commands], check=True)
            answer_once(
                lambda response: response.json()["rows"][0]["source"] == "model", url, {"users": [user]}
            )
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)


@pytest.mark.parametrize("workers", [case(1, is_quick=False), case(2, is_quick=False)])
def test_sigterm_lets_a_request_in_flight_finish_and_the_log_holds_no_history_or_key(
    port, monkeypatch, workers
):
    monkeypatch.setenv("RECMODELS_API_KEY", "s3cret")
    words = f"-m recmodels serve runs/final --port {port} --workers {workers}".split()
    server = subprocess.Popen(
        [sys.executable, *words], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        assert answer_once(bool, f"http://127.0.0.1:{port}/recommend?key=s3cret", {}).status_code == 401
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"X-API-Key": "s3cret"}) as client:
            assert client.post("/recommend", json={"members": [1, "a-private-name"]}).status_code == 200
            assert 'route="/recommend",status="401"} 1.0' in client.get("/metrics").text

            def interrupted_body():
                yield b'{"history": [1, '
                time.sleep(0.3)
                server.send_signal(signal.SIGTERM)
                time.sleep(1.5)
                yield b'"a-private-item"]}'

            response = client.post(
                "/recommend", content=interrupted_body(), headers={"content-type": "application/json"}
            )
        assert len(response.json()["rows"]) == 10
        printed = server.communicate(timeout=60)[0]
    finally:
        server.kill()
    assert server.returncode == 0 and not re.search("s3cret|private", printed)


def test_another_address_needs_a_key_or_a_flag_and_a_missing_model_is_named(command, monkeypatch):
    monkeypatch.delenv("RECMODELS_API_KEY", raising=False)
    with pytest.raises(SystemExit, match="Set RECMODELS_API_KEY, or pass --no-api-key"):
        command("serve", "nowhere", "--host", "0.0.0.0")
    with pytest.raises(SystemExit, match="no saved model in nowhere"):  # so it never listens
        command("serve", "nowhere", "--host", "0.0.0.0", "--no-api-key", "--workers", "2")
