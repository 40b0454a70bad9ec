"""The page in Firefox, driven by WebDriver BiDi. Playwright can drive only its own build of it."""

import base64
import json
import re
import shutil
import subprocess

import pytest
from websockets.sync.client import connect

from mrsearch_jax.report import write_report

# All that it would fetch by itself meets a closed port on loopback.
OFFLINE = {"proxy.type": 1, "proxy.failover_direct": False, "proxy.allow_bypass": False, "dns.disabled": True}
OFFLINE |= {"proxy.http": "127.0.0.1", "proxy.http_port": 9, "proxy.ssl": "127.0.0.1", "proxy.ssl_port": 9}


@pytest.fixture
def send(tmp_path, unavailable):
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        unavailable("Firefox is not on the PATH")
    (profile := tmp_path / "profile").mkdir()
    lines = [f'user_pref("network.{name}", {json.dumps(value)});' for name, value in OFFLINE.items()]
    (profile / "user.js").write_text("\n".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as firefox:
        try:
            address = next(found[0] for line in firefox.stderr if (found := re.search(r"ws://\S+", line)))
            with connect(f"{address}/session", proxy=None, max_size=None) as socket:

                def send(method, **params):
                    socket.send(json.dumps({"id": 1, "method": method, "params": params}))
                    return json.loads(socket.recv(60))["result"]

                yield send
        finally:
            firefox.kill()


def test_it_draws_filters_and_keeps_its_view(send, runs, tmp_path):
    def run(script):
        reply = send("script.evaluate", expression=f"JSON.stringify({script})", target=tab, awaitPromise=False)
        return json.loads(reply["result"]["value"])

    def texts(selector):
        return run(f"[...document.querySelectorAll('{selector}')].map(node => node.textContent)")

    write_report(runs, out := tmp_path / "report.html")
    send("session.new", capabilities={})
    tab = {"context": send("browsingContext.create", type="tab")["context"]}
    send("browsingContext.navigate", url=out.as_uri(), wait="complete", **tab)
    assert texts("#curves .entry") == ["ours 0.8", "plain 0.1 (at step 1)"] and len(texts("#scores tbody tr")) == 3
    picture = send("browsingContext.captureScreenshot", origin="document", **tab)["data"]
    (tmp_path / "page.png").write_bytes(base64.b64decode(picture))  # for a person to look at

    run("[document.getElementById('text').focus()]")
    keys = [{"type": kind, "value": letter} for letter in "zebra" for kind in ("keyDown", "keyUp")]
    send("input.performActions", actions=[{"type": "key", "id": "keys", "actions": keys}], **tab)
    send("browsingContext.reload", wait="complete", **tab)
    assert texts(".question") == ["Capital c?"] and texts(".passage .found") == ["Zebra", "Zebra"]
