"""The service under faults and load, on real servers. docs/performance.md has the figures.

python -m benchmarks.service [faults] [latency] [upload] [status] [large]
"""

import argparse
import gc
import hashlib
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import timedelta
from pathlib import Path

import numpy as np
import onnx
import sqlalchemy as sa

from app.example import example_model
from tests.support.checks import ALL_TARGETS
from tests.support.models import Net
from tests.support.servers import Postgres, Process, S3Server, Server, free_port, lowerdeck, redis_server
from workers.settings import Settings
from workers.store import Store
from workers.store.tables import Job, new_id, now


def example(folder):
    onnx.save(example_model(), folder / "example.onnx")
    return folder / "example.onnx"


def timed(action):
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def spread(milliseconds):
    return f"median {statistics.median(milliseconds):.0f} ms, p99 {np.percentile(milliseconds, 99):.0f} ms"


def faults(folder, count=1000):
    """Runs jobs while workers and Redis are killed. Half are single uploads, each sent twice, and half one batch."""
    model, port, chance = example(folder), free_port(), random.Random(0)
    with Postgres() as database, ExitStack() as stack, ExitStack() as broker:
        settings = {"broker_url": broker.enter_context(redis_server(port)), "database_url": database.url}
        settings |= {"blob_url": folder / "blobs", "lease_seconds": 3, "max_attempts": 10, "targets": "tosa"}
        api = stack.enter_context(Server(folder / "api", "--workers", 0, **settings))
        everyone = []

        def worker():
            everyone.append(Process("worker", data_dir=folder / f"worker{len(everyone)}", **settings))
            return everyone[-1]

        def upload(number):
            return api.submit(model, "tosa", headers={"Idempotency-Key": str(number // 2)})

        workers, started, harm = [worker(), worker()], time.monotonic(), Counter()
        try:
            with ThreadPoolExecutor(2) as pool:
                accepted = pool.map(upload, range(count))
                api.batch([model], option_sets=[{}] * (count // 2)).raise_for_status()
                while api.metric("lowerdeck_jobs_ended_total") < count:
                    assert time.monotonic() - started < count, "jobs are stuck"
                    time.sleep(chance.uniform(2, 8))
                    harm[victim := chance.choice([0, 1, "redis"])] += 1
                    if victim == "redis":
                        broker.close()
                        time.sleep(1)
                        broker.enter_context(redis_server(port))
                    else:
                        workers[victim].process.kill()
                        workers[victim] = worker()
            seconds, jobs = time.monotonic() - started, [*api.all_jobs()]
            assert len(jobs) == api.metric("lowerdeck_jobs_ended_total") == count
            assert set(accepted) == {job["id"] for job in jobs if not job["batch_id"]}
            for job in jobs:
                api.assert_whole(job)
            logs = "".join(one.log for one in everyone)
            assert max(logs.count(f"Job {job['id']} (tosa) succeeded") for job in jobs) == 1
        finally:
            for one in workers:
                one.process.kill()
    again = sum(job["attempts"] > 1 for job in jobs)
    print(
        f"{count} jobs in {seconds:.0f} s, through {harm[0] + harm[1]} killed workers and {harm['redis']} empty Redis"
    )
    print(f"  all succeeded once, with whole artifacts; {again} needed another attempt")


def layouts(folder):
    yield "embedded", {"data_dir": folder / "embedded"}
    with Postgres() as database, redis_server() as broker:
        yield (
            "PostgreSQL and Redis",
            {"data_dir": folder / "servers", "database_url": database.url, "broker_url": broker},
        )


def latency(folder):
    model = example(folder)
    for layout, settings in layouts(folder):
        with Server(**settings) as server:
            for target in ALL_TARGETS:
                server.assert_whole(server.convert(model, target))
                times = [timed(lambda target=target: server.convert(model, target)) for _ in range(15)]
                print(f"{layout}: upload to verified result on {target}: {spread(times)}")
            assert server.convert(model, "tosa", cache=True)["cached"]
            hits = [timed(lambda: server.convert(model, "tosa", cache=True)) for _ in range(300)]
            print(f"{layout}: cache hit: {spread(hits)}")


def peak_megabytes(process, action):
    (thread := threading.Thread(target=action)).start()
    peak = 0
    while thread.is_alive():
        peak = max(peak, process.memory_info().rss)
        thread.join(0.01)
    return peak >> 20


def upload(folder):
    with (folder / "big").open("wb") as file:
        file.truncate(2 << 30)
    for name, backend in (("a folder", nullcontext()), ("S3", S3Server())):
        with backend as s3, Postgres() as database:
            settings = {"database_url": database.url} | ({"environment": s3.credentials, **s3.settings} if s3 else {})
            with Server(folder / name, "--workers", 0, **settings) as api:
                peak = peak_megabytes(api.process, lambda api=api: api.submit(folder / "big", "tosa"))
                assert len(api.get("/v1/jobs")["jobs"]) == 1
                print(f"2 GB upload into {name}: the API's peak is {peak} MB")


def status(folder, count=100_000):
    model, chance = example(folder), random.Random(0)
    for layout, settings in layouts(folder):
        with Server(**settings) as server:
            batch = server.batch([model], wait=60).json()["id"]
            with Store(Settings(**settings)).database.transaction() as session:
                real = session.execute(sa.select(Job.__table__)).one()._asdict()
                rows = [
                    real
                    | {"id": new_id(), "created_at": now() - timedelta(seconds=n), "target": chance.choice(ALL_TARGETS)}
                    | {"status": "failed" if n % 50 == 0 else "succeeded", "batch_id": batch if n % 10 == 0 else None}
                    | {"model_sha256": hashlib.sha256(b"%d" % (n % 999)).hexdigest(), "cache_key": new_id()}
                    for n in range(count)
                ]
                session.execute(sa.insert(Job), rows)
            gc.freeze()  # Otherwise the timings would include this process's garbage collection.
            paths = {
                "a job": "/v1/jobs/{id}",
                "a batch of 10,000": f"/v1/batches/{batch}",
                "50 jobs with reports": "/v1/jobs?created_before={created_at:%Y-%m-%dT%H:%M:%SZ}",
                "50 failed jobs of a target": "/v1/jobs?status=failed&target={target}",
                "50 jobs of the batch": f"/v1/jobs?batch_id={batch}",
                "50 jobs of a model": "/v1/jobs?model_id={model_sha256}",
                "metrics": "/metrics",
            }
            for name, path in paths.items():
                urls = [path.format(**row) for row in chance.sample(rows, 300)]
                times = [timed(lambda url=url: server.http.get(url).raise_for_status()) for url in urls]
                print(f"{layout}, {count:,} jobs: {name}: {spread(times)}")


def large(folder):
    """Times a model with 2.3 GB of external weights, from the command line to a verified result."""
    net, side, rows = Net(), 8192, np.random.default_rng(0).standard_normal((8192, 8192), np.float32) / 90
    x = net.input("x", [1, side])
    for _ in range(9):
        x = net.Tanh(net.MatMul(x, net.weight(np.zeros(1, np.float32))))
    model = net.model(x)
    with (folder / "weights").open("wb") as file:
        for number, tensor in enumerate(model.graph.initializer):
            onnx.external_data_helper.set_external_data(tensor, "weights", file.tell(), rows.nbytes)
            tensor.ClearField("raw_data")
            tensor.dims[:] = rows.shape
            np.roll(rows, number).tofile(file)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    with Server(folder / "data") as server:
        started = time.monotonic()
        done = lowerdeck(
            "convert", folder / "large.onnx", "--target", "adreno", "--out", folder / "out", "--server", server.url
        )
        print(f"2.3 GB of external weights, {time.monotonic() - started:.0f} s: {done.stdout[:200]}{done.stderr}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (faults, latency, upload, status, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), metavar="PART")
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
