"""Ten minutes at twice the load that a server sustains, with bad files and dropped connections.

Requests arrive at random, whether or not earlier ones have been answered. Each map is compared with
the idle server's answer to the same question. It exits with 1 on any wrong answer or unclean
refusal, if memory grows, or if service is not normal afterwards. Linux only.
"""

import argparse
import asyncio
import contextlib
import io
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path

import httpx2
import numpy as np
from service import PHOTOS, SMALL, megabytes, server

QUESTIONS = [
    (photo, method, target)
    for photo in range(len(PHOTOS))
    for method in ("gradient", "gradcam")
    for target in (281, 968)
]
BAD_FILES = [PHOTOS[0][:9000], b"", random.Random(0).randbytes(200_000), b"P5 60000 60000 255\n"]
EXTRA = 0.15  # Bad files, and as many dropped connections, for each good request.
TOLERANCE = 0.02


class Soak:
    def __init__(self, client):
        self.client, self.random = client, random.Random(0)
        self.expected, self.worst = {}, 0.0
        self.outcomes, self.seconds = Counter(), defaultdict(list)

    async def good(self, question=None):
        photo, method, target = question = question or self.random.choice(QUESTIONS)
        options = {"format": "npy", "method": method, "target": target}
        answer = await self.client.post("/v1/saliency", params=options, content=PHOTOS[photo])
        if not answer.is_success:
            return refusal(answer, expected=())
        found = np.load(io.BytesIO(answer.content))
        expected = self.expected.setdefault(question, found)
        error = np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-30)
        self.worst = max(self.worst, error)
        return "right" if error <= TOLERANCE else "FAULT: a wrong map"

    async def bad(self):
        files = {"image": self.random.choice(BAD_FILES)}
        return refusal(await self.client.post("/v1/saliency", files=files), (413, 415, 422))

    async def dropped(self):
        """In the middle of the upload, or while it waits for its answer."""
        photo, url = PHOTOS[0], self.client.base_url
        _, writer = await asyncio.open_connection(url.host, url.port)
        head = f"POST /v1/saliency HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(photo)}\r\n"
        sent = self.random.choice([photo, photo[: len(photo) // 2]])
        writer.write(f"{head}\r\n".encode() + sent)
        await asyncio.sleep(self.random.random())
        writer.transport.abort()
        return "left"

    async def count(self, request):
        began = time.perf_counter()
        try:
            outcome = await request()
        except (httpx2.TransportError, OSError) as error:
            outcome = f"FAULT: {type(error).__name__}"
        self.outcomes[request.__name__, outcome] += 1
        self.seconds[request.__name__, outcome].append(time.perf_counter() - began)

    async def sustained_rate(self, seconds=20, clients=16):
        began = time.perf_counter()

        async def ask_in_turn():
            answers = 0
            while time.perf_counter() - began < seconds:
                assert await self.good() == "right"
                answers += 1
            return answers

        answers = await asyncio.gather(*(ask_in_turn() for _ in range(clients)))
        return sum(answers) / (time.perf_counter() - began)

    async def overload(self, rate, seconds):
        kinds, shares = (self.good, self.bad, self.dropped), (1, EXTRA, EXTRA)
        due = began = time.perf_counter()
        async with asyncio.TaskGroup() as group:
            while (due := due + self.random.expovariate(rate * sum(shares))) < began + seconds:
                await asyncio.sleep(due - time.perf_counter())
                group.create_task(self.count(self.random.choices(kinds, shares)[0]))


def refusal(answer, expected):
    is_problem = answer.headers.get("content-type") == "application/problem+json"
    if is_problem and answer.status_code == 503 and "retry-after" in answer.headers:
        return "shed"
    if is_problem and answer.status_code in expected:
        return "refused"
    return f"FAULT: {answer.status_code}"


@contextlib.asynccontextmanager
async def watching_memory(service, seconds):
    sizes = []

    async def watch():
        while True:
            await asyncio.sleep(seconds / 200)
            sizes.append(megabytes(service))

    watcher = asyncio.create_task(watch())
    yield sizes
    watcher.cancel()


def open_files(service):
    return len(list(Path(f"/proc/{service.process.pid}/fd").iterdir()))


async def run(service, seconds):
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(base_url=service.base_url, limits=limits, timeout=120) as client:
        soak = Soak(client)
        for question in QUESTIONS:
            assert await soak.good(question) == "right"
        before, files_before = await soak.sustained_rate(), open_files(service)
        print(f"It sustains {before:.1f} requests/s; offering {2 * before:.1f} for {seconds} s")
        async with watching_memory(service, seconds) as sizes:
            await soak.overload(2 * before, seconds)
        after, files_after = await soak.sustained_rate(), open_files(service)

    for (kind, outcome), count in sorted(soak.outcomes.items()):
        median, slowest = np.percentile(soak.seconds[kind, outcome], [50, 99])
        print(f"{kind}, {outcome}: {count:,}; median {median:.3f} s, 99% in {slowest:.3f} s")
    tenths = [round(statistics.median(part)) for part in np.array_split(sizes, 10)]
    held = float(
        re.search(r"\ngradsight_requests_in_progress (.*)", service.get("/metrics").text)[1]
    )
    print(f"Served {soak.outcomes['good', 'right'] / seconds:.1f} maps/s under overload")
    print(f"The largest distance from the idle server's map: {soak.worst:.2%}")
    print(f"Resident MB in each tenth of the run: {tenths}")
    print(f"Afterwards: {after:.1f} requests/s, {files_after} open files ({files_before} before)")
    return {
        "only right answers and clean refusals": all("FAULT" not in o for _, o in soak.outcomes),
        "flat memory": max(tenths[2:]) <= 1.1 * tenths[1],
        "normal service afterwards": after >= 0.8 * before
        and held == 0
        and files_after <= files_before + 2
        and service.get("/readyz").is_success,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    with server(["gradsight", "serve", arguments.model]) as service:
        verdicts = asyncio.run(run(service, arguments.seconds))
    for goal, met in verdicts.items():
        print(f"{'Met' if met else 'NOT MET'}: {goal}")
    raise SystemExit(not all(verdicts.values()))


if __name__ == "__main__":
    main()
