"""Read back what the real W&B client wrote: from its files, or from a loopback server that it talked to."""

import gzip
import json
import subprocess
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml
from wandb.util import get_core_path

API_KEY = "0123456789" * 4


@dataclass
class Run:
    id: str
    name: str | None = None
    project: str | None = None
    group: str | None = None
    tags: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # name: bytes
    exit_code: int | None = None  # None if the run never ended


def read_offline_runs(folder):
    """Every run under `folder`, oldest first. A resumed run has one entry for each start."""
    logs = sorted(Path(folder).glob("**/run-*.wandb"), key=lambda log: log.stat().st_mtime_ns)
    return [_read_log(log) for log in logs if log.parent.name != "latest-run"]


def read_offline_run(folder):
    """The only run under `folder`. It also reads the local copy of an online run."""
    runs = read_offline_runs(folder)
    assert len(runs) == 1, f"{len(runs)} W&B runs under {folder}"
    return runs[0]


def _read_log(log):
    def inspect(*options):
        # What `wandb leet inspect` runs, without the second it takes Python to import wandb.
        command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", *options]
        return subprocess.run(
            [*command, "--run-file", log, log.parents[1]], capture_output=True, check=True
        ).stdout

    records = [json.loads(line) for line in inspect().splitlines()]
    overview = json.loads(inspect("--summary"))
    start = next(record["run"] for record in records if record["type"] == "run")
    files = log.parent / "files"
    return Run(
        id=start["run_id"],
        name=start.get("display_name"),
        project=start.get("project"),
        group=start.get("run_group"),
        tags=start.get("tags", []),
        config=overview["config"],
        history=[record["history"]["item"] for record in records if record["type"] == "history"],
        summary=overview["summary"],
        files={
            str(path.relative_to(files)): path.read_bytes() for path in files.rglob("*") if path.is_file()
        },
        exit_code=overview.get("exit_code"),
    )


class Server(ThreadingHTTPServer):
    """Enough of W&B's server for a client to start, resume, stream and sync a run. Use it in a `with` block.

    `environment` points a client at it and `runs` holds what arrived, by id. After `stall()` it accepts
    requests and never answers; after `stop()` it refuses connections.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.environment = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": API_KEY}
        # So that a slow machine is not taken for a dead server.
        self.environment |= {"WANDB_INIT_TIMEOUT": "600", "WANDB_FINISH_TIMEOUT": "600"}
        self.runs = {}
        self.sweep = ""  # its YAML
        self.trials = []  # the values that an agent is yet to get
        self.is_stop_pressed = False
        self.stalled = False
        self.stopped = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.stop()

    def stall(self):
        self.stalled = True

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()

    def graphql(self, query, variables):
        if "createAgent" in query:
            return {"createAgent": {"agent": {"id": "agent"}}}
        if "agentHeartbeat" in query:
            is_idle = not json.loads(variables.get("runState") or "{}")
            return {
                "agentHeartbeat": {
                    "agent": {"id": "agent"},
                    "commands": json.dumps(self._next_trial(is_idle)),
                }
            }
        if "sweep(" in query:
            sweep = {"id": "s", "name": "s", "state": "RUNNING", "config": self.sweep, "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": self._upsert(variables), "inserted": True}}
        if "RunResumeStatus" in query:
            run = self.runs.get(variables["name"])
            return {"model": {"id": "p", "name": variables.get("project"), "bucket": run and _resumable(run)}}
        if "createRunFiles" in query:
            run = variables["run"]
            files = [{"name": name, "uploadUrl": f"{self.url}/{run}/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "u", "entity": "team", "username": "user"}, "serverInfo": {"features": []}}

    def _next_trial(self, is_idle):
        if not (is_idle and self.trials):
            return []
        values = {key: {"value": value} for key, value in self.trials.pop(0).items()}
        program = yaml.safe_load(self.sweep)["program"]
        return [{"type": "run", "run_id": f"trial{len(self.runs)}", "program": program, "args": values}]

    def _upsert(self, variables):
        run_id = variables.get("name") or variables["id"]
        run = self.runs.setdefault(run_id, Run(run_id))
        run.name = variables.get("displayName") or run.name
        run.project = variables.get("project") or run.project
        run.group = variables.get("groupName") or run.group
        run.tags = variables.get("tags") or run.tags
        config = json.loads(variables.get("config") or "{}")
        run.config.update({name: entry["value"] for name, entry in config.items() if name != "_wandb"})
        project = {"id": "p", "name": run.project, "entity": {"id": "e", "name": "team"}}
        return {"id": run_id, "name": run_id, "displayName": run.name, "project": project}

    def stream(self, run_id, message):
        run, files = self.runs[run_id], message.get("files", {})
        if chunk := files.get("wandb-history.jsonl"):
            run.history[chunk["offset"] :] = map(json.loads, chunk["content"])
        if chunk := files.get("wandb-summary.json"):
            run.summary = json.loads(chunk["content"][-1])
        if message.get("complete"):
            run.exit_code = message["exitcode"]


def _resumable(run):
    return {
        "id": run.id,
        "name": run.id,
        "displayName": run.name,
        "config": json.dumps({name: {"value": value} for name, value in run.config.items()}),
        "summaryMetrics": json.dumps(run.summary),
        "historyLineCount": len(run.history),
        "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
        "eventsLineCount": 0,
        "eventsTail": "[]",
        "logLineCount": 0,
        "tags": run.tags,
        "wandbConfig": '{"t": 1}',
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.stalled:
            self.server.stopped.wait()
            return
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.command == "PUT":
            _, run_id, name = self.path.split("/", 2)
            self.server.runs[run_id].files[name] = body
        elif self.path == "/graphql":
            request = json.loads(body)
            answer = {"data": self.server.graphql(request["query"], request.get("variables") or {})}
        elif self.path.endswith("/file_stream"):
            self.server.stream(self.path.split("/")[-2], json.loads(body))
            answer = {"stopped": self.server.is_stop_pressed}
        else:
            status = 404
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
