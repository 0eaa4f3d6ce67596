"""A stand-in for wandb's server on loopback, with just enough answers for wandb's real clients."""

import contextlib
import gzip
import http.server
import json
import threading

PROJECT = {"id": "p", "name": "stampede", "entity": {"id": "e", "name": "me"}}


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.heard = {}  # the variables of the latest request, by the field that it asked for
        self.summary = {}
        self.history = []  # a line that is sent for a place that is taken overwrites the one there
        self.agent_commands = []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.variables = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}

    def answer(self, query, variables):
        sweep = {"id": "s", "name": "sweep1", "project": PROJECT, "runs": {"edges": []}}
        sweep["config"] = self.heard.get("upsertSweep", {}).get("config")
        run = {"id": "r", "name": variables.get("name"), "displayName": "run", "project": PROJECT}
        stored = run | {"historyLineCount": len(self.history), "historyTail": json.dumps(self.history[-1:])}
        stored |= {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "config": "{}", "tags": []}
        stored |= {"summaryMetrics": json.dumps(self.summary), "wandbConfig": '{"t": {}}'}
        if "RunResumeStatus" in query:
            return {"model": PROJECT | {"bucket": stored if self.history else None}}
        answers = {
            "upsertView": lambda: {"view": {"id": "v", "name": variables["name"]}, "inserted": True},
            "upsertSweep": lambda: {"sweep": sweep, "configValidationWarnings": []},
            "upsertBucket": lambda: {"bucket": run, "inserted": True},
            "createRunFiles": lambda: {"files": [{"name": name, "uploadUrl": self.url} for name in variables["files"]]},
            "createAgent": lambda: {"agent": {"id": "a"}},
            "agentHeartbeat": lambda: {
                "commands": json.dumps([self.agent_commands.pop()] if self.agent_commands else [])
            },
            "viewer": lambda: {"id": "u", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
            "project": lambda: PROJECT | {"sweep": sweep, "internalId": "p"},
        }
        for field, answer in answers.items():
            if f"{field}(" in query or f"{field} {{" in query:
                self.heard[field] = self.heard.get(field, {}) | {k: v for k, v in variables.items() if v is not None}
                return {field: answer()}
        return {}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        for line in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
            self.server.summary = json.loads(line)
        if rows := request.get("files", {}).get("wandb-history.jsonl"):
            self.server.history[rows["offset"] : rows["offset"] + len(rows["content"])] = rows["content"]
        data = self.server.answer(request["query"], request.get("variables") or {}) if "query" in request else {}
        reply = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
