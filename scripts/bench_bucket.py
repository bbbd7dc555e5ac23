"""Restores from a bucket and saves to one: ours against Ray's own transfer plus stock.

    python scripts/bench_bucket.py [--latency 0.03] [--bandwidth 90e6] [--cases small ...]

The bucket is an S3 in another process, on 127.0.0.1, that waits before each answer and keeps its
objects in memory. moto needs several milliseconds of CPU for a request, which would be measured
instead. "large" has a few large files and "league" many small ones, each also at a tenth.
"""

import argparse
import contextlib
import functools
import http.server
import io
import itertools
import math
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from timing import extra_memory, local_ray, race, report, wide_ppo

CASES = ["small", "large", "league"]


class Bucket(http.server.BaseHTTPRequestHandler):
    """As much of S3 as pyarrow uses."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    latency, bandwidth = 0.0, math.inf
    objects: dict[str, bytes] = {}  # noqa: RUF012
    parts: dict[str, dict[int, bytes]] = {}  # noqa: RUF012

    def answer(self) -> None:
        url, body = urlsplit(self.path), self.body()
        key, query = unquote(url.path)[1:].partition("/")[2], dict(parse_qsl(url.query, True))
        status, data = self.on_object(key, query, body) if key else self.on_bucket(query, body)
        size = len(body) + len(data) * (self.command != "HEAD")
        time.sleep(self.latency + size / self.bandwidth)
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", '"0"')
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def body(self) -> bytes:
        if self.headers["Transfer-Encoding"] == "chunked":
            data = unchunked(self.rfile)
        else:
            data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_chunked = "aws-chunked" in (self.headers["Content-Encoding"] or "")
        return unchunked(io.BytesIO(data)) if is_chunked else data

    def on_object(self, key: str, query: dict[str, str], body: bytes) -> tuple[int, Any]:
        if "uploads" in query:
            self.parts[key] = {}
            return 200, b"<Result><UploadId>1</UploadId></Result>"
        if "partNumber" in query:
            self.parts[key][int(query["partNumber"])] = body
        elif self.command == "POST":
            self.objects[key] = b"".join(part for _, part in sorted(self.parts.pop(key).items()))
            return 200, b"<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"
        elif source := self.headers["x-amz-copy-source"]:
            self.objects[key] = self.objects[unquote(source).lstrip("/").partition("/")[2]]
            return 200, b"<CopyObjectResult></CopyObjectResult>"
        elif self.command == "PUT":
            self.objects[key] = body
        elif self.command == "DELETE":
            self.objects.pop(key, None)
        elif key not in self.objects:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>"
        elif wanted := self.headers["Range"]:
            first, last = map(int, re.findall(r"\d+", wanted))
            return 206, memoryview(self.objects[key])[first : last + 1]
        else:
            return 200, self.objects[key]
        return 200, b""

    def on_bucket(self, query: dict[str, str], body: bytes) -> tuple[int, bytes]:
        for key in re.findall("<Key>(.*?)</Key>", body.decode()):
            self.objects.pop(key, None)
        if "list-type" not in query:
            return 200, b"<Result></Result>"
        prefix, rows = query.get("prefix", ""), {}
        for key in sorted(key for key in list(self.objects) if key.startswith(prefix)):
            name, slash, _ = key.removeprefix(prefix).partition("/")
            if slash and query.get("delimiter"):
                rows[name] = f"<CommonPrefixes><Prefix>{prefix}{name}/</Prefix></CommonPrefixes>"
            else:
                size = len(self.objects[key])
                rows[key] = f"<Contents><Key>{key}</Key><Size>{size}</Size></Contents>"
        listed = f"<KeyCount>{len(rows)}</KeyCount>{''.join(rows.values())}"
        return 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode()

    def log_message(self, *_: Any) -> None:
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


def unchunked(stream: Any) -> bytes:
    chunks = []
    while size := int(stream.readline().partition(b";")[0], 16):
        chunks.append(stream.read(size))
        stream.readline()
    while stream.readline().strip():  # the trailers
        pass
    return b"".join(chunks)


@contextlib.contextmanager
def bucket(latency: float, bandwidth: float) -> Iterator[str]:
    """Gives the bucket's URI, with `{}` for a key."""
    Bucket.latency, Bucket.bandwidth = latency, bandwidth
    with Server(("127.0.0.1", 0), Bucket) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        query = f"scheme=http&region=us-east-1&endpoint_override=127.0.0.1:{server.server_port}"
        try:
            yield f"s3://test:test@bucket/{{}}?{query}"
        finally:
            process.kill()


def league(stack: str, size: int) -> Any:
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    config = wide_ppo(2_000, stack).environment(MultiAgentCartPole, env_config={"num_agents": 1})
    return config.multi_agent(
        policies={f"player_{number}" for number in range(size)},
        policy_mapping_fn=lambda *_, **__: "player_0",
    )


def measure(name: str, config: Any, uri: str, rounds: int) -> dict[str, float]:
    """Returns our wall times and extra memory."""
    from pyarrow.fs import FileSystem
    from ray.train._internal.storage import _download_from_fs_path, _upload_to_fs_path
    from ray.tune import Checkpoint

    import rllib_ckpt as rc

    theirs, mine = config.copy().build_algo(), rc.enable(config, verify_every=0).build_algo()
    fs, root = FileSystem.from_uri(uri.format("bench"))
    new_names = (f"new/checkpoint_{number:06d}" for number in itertools.count())

    def stock_save(key: str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            theirs.save(folder)
            _upload_to_fs_path(folder, fs, f"{root}/{key}")

    def stock_restore() -> None:
        with tempfile.TemporaryDirectory() as folder:
            _download_from_fs_path(fs, f"{root}/stock", folder)
            theirs.restore(folder)

    def save(key: str) -> None:
        mine.save_to_path(f"{root}/{key}", filesystem=fs)

    def restore(key: str = "checkpoint_000001") -> None:
        mine.restore(Checkpoint(f"{root}/{key}", fs))

    for algorithm in (theirs, mine):
        algorithm.train()
    stock_save("stock"), save("checkpoint_000001"), save("final")
    stock, ours, named = race(rounds, stock_restore, restore, lambda: restore("final"))
    report(f"{name}: restore, wall / Ray's", ours.wall, stock.wall)
    report(f"{name}: restore of any other name, wall / Ray's", named.wall, stock.wall)
    report(f"{name}: restore, CPU / Ray's", ours.cpu, stock.cpu)
    figures = {"restore": ours.wall, "restore, memory": extra_memory(restore)}
    stocks = max(extra_memory(stock_restore), 1e6)
    report(f"{name}: restore, memory / Ray's", figures["restore, memory"], stocks, "MB")

    jobs = lambda: stock_save(next(new_names)), lambda: save(next(new_names)), lambda: save("final")
    clear = functools.partial(fs.delete_dir_contents, f"{root}/new", missing_dir_ok=True)
    stock, ours, again = race(max(rounds // 3, 1), *jobs, after=lambda _: clear())
    report(f"{name}: save, wall / Ray's", ours.wall, stock.wall)
    report(f"{name}: save over a checkpoint, wall / Ray's", again.wall, stock.wall)
    figures |= {"save": ours.wall, "save, memory": extra_memory(jobs[1])}
    stocks = max(extra_memory(jobs[0]), 1e6)
    report(f"{name}: save, memory / Ray's", figures["save, memory"], stocks, "MB")
    fs.delete_dir(root)
    for algorithm in (theirs, mine):
        algorithm.stop()
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0.03)
    parser.add_argument("--bandwidth", type=float, default=math.inf, help="bytes/s a connection")
    parser.add_argument("--parameters", type=int, default=25_000_000)
    parser.add_argument("--policies", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--stacks", nargs="+", default=["new", "old"])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    options = parser.parse_args()
    with bucket(options.latency, options.bandwidth) as uri, local_ray():
        for stack, case in itertools.product(options.stacks, options.cases):
            if case == "small":
                measure(f"{stack}, default net", wide_ppo(None, stack), uri, options.rounds)
                continue
            size = options.parameters if case == "large" else options.policies
            tenth, whole = (
                measure(
                    f"{stack}, {case} {each}",
                    wide_ppo(each, stack) if case == "large" else league(stack, each),
                    uri,
                    options.rounds,
                )
                for each in (size // 10, size)
            )
            for name, figure in whole.items():
                unit = "MB" if "memory" in name else "ms"
                report(f"{stack}, {case}: ten times, {name}", figure, max(tenth[name], 1e-9), unit)


if __name__ == "__main__":
    main()
