"""A stand-in for a hosted model on loopback, and scripts for it that play the demo's world and judge it."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from mrsearch_jax.tasks.relations import parse_question, read_fact


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        sent = {"key": self.headers["Authorization"], "organization": self.headers["OpenAI-Organization"]}
        self.server.requests.append(request | {"path": self.path, **sent})
        reply = self.server.script(request)
        status, body = reply if isinstance(reply, tuple) else (200, completion(reply, request.get("stop", ())))
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", "Content-Length": len(data)}.items():
                self.send_header(name, value)
            self.send_header("Retry-After", "0.001")
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def endpoint(script):
    """`script` takes a request, and gives the model's text or (status, body). The server's `model` names it."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests, server.model = script, [], f"http://127.0.0.1:{server.server_port}/v1#big"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def completion(text, stops=(), finish="stop"):
    """As OpenAI does, it leaves out the string that it stopped at."""
    for stop in stops:
        text = text.partition(stop)[0]
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    return {"object": "chat.completion", "choices": [choice], "usage": {"completion_tokens": 5}}


def error(status, message="no", **fields):
    return status, {"error": {"message": message, **fields}}


def sometimes_busy(script, every=3):
    """One request in `every` gets a 429, but none twice, so that no order of arrival can use up the retries."""
    lock, seen = threading.Lock(), set()

    def busy(request):
        with lock:
            new = json.dumps(request) not in seen
            seen.add(json.dumps(request))
            busy.refusals += (refused := new and len(seen) % every == 1)
        return error(429, "slow down") if refused else script(request)

    busy.refusals = 0
    return busy


def solver(request):
    """It knows no facts, so it is right only if the passages reach it."""
    told = [message["content"] for message in request["messages"] if message["role"] == "user"]
    person, relations = parse_question(told[0])
    for relation in relations:
        if not (found := read_fact(person, relation, told)):
            return f"<search> {person} {relation}</search><information>made up</information>"
        person = found
    return f"<answer> {person}</answer>"


def judging(is_right):
    def script(request):
        system, case = (message["content"] for message in request["messages"][:2])
        code = re.search(r'"(\w+): correct"', system)[1]
        return f"Let me see.\n**{code}**: {'Correct' if is_right(json.loads(case)) else 'Incorrect'}."

    return script


def grading(score):
    """A judge with a rubric. `score(criterion, case)` gives each criterion's."""

    def script(request):
        system, case = (message["content"] for message in request["messages"][:2])
        code = re.search(r'"(\w+): S1', system)[1]
        criteria = map(json.loads, re.findall(r'^\d+\. (".*")$', system, re.MULTILINE))
        return f"Let me see.\n{code}: {', '.join(str(score(each, json.loads(case))) for each in criteria)}"

    return script
