"""Just enough of W&B's server, on loopback, for its real clients to run sweeps and log artifacts."""

import gzip
import json
import re
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROJECT = {"id": "project", "name": "trial", "entity": {"id": "team", "name": "team"}}


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        self.calls = defaultdict(list)  # the variables of each GraphQL operation
        self.runs = defaultdict(dict)
        self.summaries = {}
        self.trials = {}  # to hand out: each run's id and values
        self.served = set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, folder):
        folder.mkdir(exist_ok=True)
        places = {f"WANDB_{name}DIR": str(folder) for name in ("", "CONFIG_", "CACHE_", "DATA_", "ARTIFACT_")}
        key = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
        return places | key | {"WANDB_ENTITY": "team", "WANDB_PROJECT": "trial", "no_proxy": "127.0.0.1"}

    def answer(self, operation, variables):
        self.calls[operation].append(variables)
        return getattr(self, operation, lambda _: {})(variables)

    def Viewer(self, _):
        return {"viewer": {"id": "user", "entity": "team", "username": "user", "flags": "{}"}}

    def UpsertSweep(self, variables):
        self.sweep = variables["config"]
        return {"upsertSweep": {"sweep": {"name": "sweep", "project": PROJECT}, "configValidationWarnings": []}}

    def SweepWithRuns(self, _):
        return {
            "project": {"sweep": {"id": "sweep", "name": "sweep", "config": self.sweep, "runs": {"edges": []}}}
        }

    def CreateAgent(self, _):
        return {"createAgent": {"agent": {"id": f"agent{len(self.calls['CreateAgent'])}"}}}

    def Heartbeat(self, variables):
        commands = []
        # Trials start only once both agents are there, so that they overlap.
        if self.trials and len(self.calls["CreateAgent"]) >= 2 and variables["id"] not in self.served:
            self.served.add(variables["id"])
            run_id, values = self.trials.popitem()
            args = {name: {"value": value} for name, value in values.items()}
            commands.append({"type": "run", "run_id": run_id, "program": "", "args": args})
        return {"agentHeartbeat": {"agent": {"id": variables["id"]}, "commands": json.dumps(commands)}}

    def UpsertBucket(self, variables):
        name = variables.get("name") or variables["id"]
        self.runs[name] |= {key: value for key, value in variables.items() if value is not None}
        bucket = {"id": name, "name": name, "displayName": name, "project": PROJECT}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}

    def CreateRunFiles(self, variables):
        files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
        return {"createRunFiles": {"runID": "run", "uploadHeaders": [], "files": files}}

    def ArtifactType(self, _):
        return {"project": None}

    def CreateArtifact(self, variables):
        """Claims to have every artifact's content already, so that no upload follows."""
        name = variables["input"]["artifactCollectionName"]
        artifact = {"id": name, "state": "COMMITTED", "artifactSequence": {"latestArtifact": None}}
        return {"createArtifact": {"artifact": artifact}}

    def ArtifactByID(self, variables):
        sequence = {"name": variables["id"], "project": PROJECT | {"internalId": "project"}}
        artifact = {"id": variables["id"], "artifactSequence": sequence, "artifactType": {"name": "any"}}
        artifact |= dict.fromkeys(["description", "metadata", "historyStep", "commitHash", "updatedAt"])
        artifact |= dict.fromkeys(["versionIndex", "ttlDurationSeconds", "size", "fileCount"], 0)
        artifact |= {"ttlIsInherited": False, "tags": [], "state": "COMMITTED", "digest": "", "createdAt": ""}
        return {"artifact": artifact}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.endswith(("graphql", "file_stream")):  # telemetry
            return self.send({})
        request = json.loads(gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body)
        reply = {}
        with self.server.lock:
            if self.path.endswith("graphql"):
                operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
                reply = {"data": self.server.answer(operation, request.get("variables"))}
            elif summary := (request.get("files") or {}).get("wandb-summary.json"):
                self.server.summaries[self.path.split("/")[-2]] = json.loads(summary["content"][-1])
        return self.send(reply)

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send({})

    def send(self, reply):
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
