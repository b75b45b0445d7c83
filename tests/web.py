"""Run JavaScript against an export for the web, in Node.js or in headless Chromium."""

import functools
import http.server
import json
import queue
import subprocess
import tempfile
import threading

import numpy as np
from browser import chromium_command

# `body` has `load`, `read(name)` for a file's bytes, and `save(name, typed array)`.
_IN_NODE = """
import { readFileSync, writeFileSync } from "node:fs";
import { load } from "./model.js";
const read = async (name) => new Uint8Array(readFileSync(name));
const save = async (name, data) => writeFileSync(name, new Uint8Array(data.buffer));
console.log(JSON.stringify(await (async () => { BODY })() ?? null));
"""
_IN_A_PAGE = """<!DOCTYPE html><meta charset="utf-8"><body><script type="module">
const read = async (name) => new Uint8Array(await (await fetch(name)).arrayBuffer());
const save = (name, body) => fetch(name, { method: "PUT", body });
const tell = (answer) => fetch("/", { method: "POST", body: JSON.stringify(answer) });
(async () => { const { load } = await import("./model.js"); BODY })()
  .then((value = null) => tell({ value }), (error) => tell({ error: String(error.stack ?? error) }));
</script>"""


def in_node(folder, body, timeout=300):
    (folder / "script.js").write_text(_IN_NODE.replace("BODY", body))
    done = subprocess.run(["node", "script.js"], cwd=folder, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def in_chromium(folder, body, isolated=True, flags=(), timeout=300):
    """From a server of our own on loopback. A page that is `isolated` may have threads."""
    (folder / "script.html").write_text(_IN_A_PAGE.replace("BODY", body.replace("</", "<\\/")))
    answers = queue.Queue()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            if isolated:
                self.send_header("Cross-Origin-Opener-Policy", "same-origin")
                self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def do_PUT(self):
            sent = self.rfile.read(int(self.headers["Content-Length"]))
            if self.command == "PUT":
                (folder / self.path.rpartition("/")[2]).write_bytes(sent)
            else:
                answers.put(json.loads(sent))
            self.send_response(204)
            self.end_headers()

        do_POST = do_PUT

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=folder)
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        command = [*chromium_command(profile), *flags, f"http://127.0.0.1:{server.server_port}/script.html"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                answer = answers.get(timeout=timeout)
            finally:
                process.terminate()
                server.shutdown()
    assert "error" not in answer, answer["error"]
    return answer["value"]


def feeding(folder, feeds):
    """JavaScript that makes `feeds` for a loaded `model`."""
    for k, array in enumerate(feeds.values()):
        array.tofile(folder / f"in{k}")
    listed = json.dumps([[name, array.shape] for name, array in feeds.items()])
    return f"""const feeds = Object.fromEntries(await Promise.all({listed}.map(async ([name, dims], k) => {{
        const {{ array }} = model.inputs.find((port) => port.name === name);
        return [name, {{ data: new globalThis[array]((await read(`in${{k}}`)).buffer), dims }}];
    }})));"""


def run_exported(host, folder, feeds, options="{}", **keywords):
    """The outputs by name, and the model's device and threads. `host` is one of the functions above."""
    ports, device, threads = host(
        folder,
        f"""const model = await load({options}); {feeding(folder, feeds)}
        const results = Object.entries(await model.run(feeds));
        await model.release();
        await Promise.all(results.map(([, {{ data }}], k) => save(`out${{k}}`, data)));
        return [results.map(([name, x]) => [name, x.type, x.dims]), model.device, model.threads];""",
        **keywords,
    )
    found = {
        name: np.fromfile(folder / f"out{k}", kind).reshape(dims)
        for k, (name, kind, dims) in enumerate(ports)
    }
    return found, device, threads
