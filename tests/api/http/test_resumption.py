"""Idempotency keys: replay, takeover, the store's faults, and a server that is killed."""

import json
import random
import shutil
import signal
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import httpx
import pytest

from support.processes import served
from support.serving import serving, wait_until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": [{"role": "user", "content": "Go."}], "max_tokens": 25, "ignore_eos": True}
ENDLESS = ASK | {"max_tokens": None}
STORED = Path(__file__).parents[2] / "stored"
keys = map(str, count())


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny(), {"composition.grammar_jump": True}) as running:
        yield running


def post(http, body, key, last=None, path=CHAT, **headers):
    headers |= {"Idempotency-Key": key} | ({"Last-Event-ID": last} if last else {})
    return http.send(http.build_request("POST", path, json=body, headers=headers), stream=True)


def events(response):
    """Each whole event's id and data."""
    assert response.status_code == 200, response.read()
    fields = {}
    with closing(response):
        for line in response.iter_lines():
            if line:
                fields |= [line.split(": ", 1)]
            elif "data" in fields:
                yield fields.get("id"), fields["data"]
                fields = {}


def whole(*arguments, **options):
    response = post(*arguments, **options)
    return response.status_code, json.loads(response.read())


def text_of(found):
    chunks = (json.loads(data) for _, data in found if data != "[DONE]")
    return "".join(c["delta"].get("content", "") for chunk in chunks for c in chunk["choices"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, ASK | {"n": 2, "logprobs": True, "max_tokens": 6, "stop": "eee"}),
        (CHAT, {"messages": ASK["messages"], "guided_regex": "a long forced start[a-z]{3}"}),
        (TEXT, {"prompt": ["a b", "c"], "echo": True, "logprobs": 1, "max_tokens": 4}),
    ],
)
def test_from_every_event_the_rest_follows(server, path, body):
    key, body = next(keys), body | {"stream": True}
    first = list(events(post(server.http, body, key, path=path)))
    forwards = server.runtime.batch.stats.forwards
    for at, (last, _) in enumerate(first[:-1], 1):
        rest = list(events(post(server.http, body, key, last, path)))
        assert sorted(data for _, data in rest) == sorted(data for _, data in first[at:])
        assert rest[-1] == first[-1]
    assert server.runtime.batch.stats.forwards == forwards


def test_streamed_and_whole_replies_share_a_key(server):
    key, body = next(keys), ASK | {"max_tokens": 300}
    caller = {"authorization": f"Bearer {server.openai.api_key}"}
    stream = events(post(server.http, body | {"stream": True}, key, **caller))
    begun = [next(stream) for _ in range(5)]
    stream.close()
    status, reply = whole(server.http, body | {"seed": None}, key, **caller)
    assert (status, reply["id"]) == (200, json.loads(begun[0][1])["id"])
    assert reply["usage"]["completion_tokens"] == 300
    text = reply["choices"][0]["message"]["content"]
    assert text.startswith(text_of(begun))
    chunks = server.openai.chat.completions.create(
        model=None,
        messages=ASK["messages"],
        stream=True,
        extra_body=body,
        extra_headers={"Idempotency-Key": key},
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text


def test_only_resumable_requests_have_ids_and_keys_belong_to_their_caller(server):
    assert "id:" not in server.http.post(CHAT, json=ASK | {"stream": True}).text
    key = next(keys)
    callers = [{}, {"authorization": "Bearer a"}, {"authorization": "Bearer b"}, {"x-api-key": "a"}]
    ids = [whole(server.http, ASK, key, **caller)[1]["id"] for caller in callers]
    assert (len(set(ids)), ids[1]) == (3, ids[3])


def test_a_retry_takes_over_and_another_body_does_not(server):
    key, body = next(keys), ENDLESS | {"stream": True}
    old = events(post(server.http, body, key))
    had = [next(old) for _ in range(3)]
    assert whole(server.http, body | {"seed": 1}, key)[0] == 422
    assert whole(server.http, body, key, "no id")[0] == 400
    had += [next(old) for _ in range(200)]
    new = events(post(server.http, body, key, had[-1][0]))
    following = next(new)
    *unread, (_, ending) = old
    assert "took over" in ending
    assert unread[:1] in ([], [following])
    wait_until(lambda: server.runtime.batch.stats.rows == 1)
    new.close()
    wait_until(lambda: not server.runtime.batch.stats.rows)


def test_wrong_headers(server):
    key, body = next(keys), ASK | {"stream": True}
    assert whole(server.http, body, key, "3.1")[0] == 404
    assert whole(server.http, ASK, key)[0] == 200
    assert whole(server.http, body, key, "3")[0] == 400
    assert whole(server.http, ASK, key, "3.1")[0] == 400
    assert whole(server.http, body, "k" * 256)[0] == 400
    assert server.http.post(CHAT, json=body, headers={"Last-Event-ID": "3.1"}).status_code == 400


def test_the_size_cap_and_the_expiry(tiny, monkeypatch):
    with serving(tiny(), {"checkpoints": {"size": "8kB", "expiry_seconds": 1000}}) as small:
        ids = [whole(small.http, ASK, key)[1]["id"] for key in "abcdefa"]
        assert whole(small.http, ASK, "f")[1]["id"] == ids[5]
        assert ids[0] != ids[6]
        *_, (_, ending) = events(post(small.http, ENDLESS | {"stream": True}, "long"))
        assert "checkpoints.size" in ending
        kept = whole(small.http, ASK, "g")[1]["id"]
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2000)
        assert whole(small.http, ASK, "g")[1]["id"] != kept


def test_the_store_is_private_and_tied_to_the_model_and_scheme(tiny, tmp_path):
    store = {"checkpoints.dir": tmp_path / "store"}
    with serving(tiny(), store) as running:
        want = whole(running.http, ASK, "a")[1]["choices"]
        modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("store/*")}
        assert (modes, stat.S_IMODE((tmp_path / "store").stat().st_mode)) == ({0o600}, 0o700)
    for folder, settings in ((tiny(seed=1), {}), (tiny(), {"composition.kv.override": 8})):
        with serving(folder, store | settings) as running:
            assert whole(running.http, ASK, "a")[0] == 422
    with serving(tiny(), store) as running:
        assert whole(running.http, ASK, "a")[1]["choices"] == want


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("UPDATE pieces SET data = data || x'20' WHERE number = 3", "damaged"),
        ("DELETE FROM pieces WHERE number = 3", "missing"),
        ("PRAGMA user_version = 2", "newer stepfuse"),
        (None, "not a database"),
    ],
)
def test_a_damaged_store_fails_only_resumable_requests(tiny, tmp_path, damage, complaint):
    file = Path(shutil.copy(STORED / "journal-v1.sqlite", tmp_path / "checkpoints.sqlite"))
    with closing(sqlite3.connect(file)) as db, db:
        db.execute(damage or "SELECT 1")
    if not damage:
        file.write_bytes(b"x" * 9000)
    with serving(tiny(), {"checkpoints": {"dir": tmp_path, "expiry_seconds": 10**9}}) as running:
        status, reply = whole(running.http, ASK, "stored")
        assert (status, complaint in reply["error"]["message"]) == (503, True)
        assert running.http.post(CHAT, json=ASK).status_code == 200


def test_a_full_disk_ends_the_stream_before_an_unjournalled_token(tiny, tmp_path):
    with serving(tiny(), {"checkpoints.dir": tmp_path}) as running:
        body, db = ASK | {"stream": True, "max_tokens": 900}, running.runtime.journal._connection
        db.execute("PRAGMA max_page_count = 1")  # that is, no more than it has
        *had, (_, ending) = events(post(running.http, body, "a"))
        assert "disk is full" in ending
        assert running.http.post(CHAT, json=ASK).status_code == 200
        assert db.execute("SELECT count(*) FROM pieces").fetchone()[0] >= len(had) - 1 > 0
        db.execute("PRAGMA max_page_count = 100000")
        rest = list(events(post(running.http, body, "a", had[-1][0])))
        assert text_of(had + rest) == text_of(events(post(running.http, body, "a")))


def test_a_journal_of_version_1(tiny, tmp_path):
    shutil.copy(STORED / "journal-v1.sqlite", tmp_path / "checkpoints.sqlite")
    want = json.loads((STORED / "journal-v1.json").read_text())
    with serving(tiny(), {"checkpoints": {"dir": tmp_path, "expiry_seconds": 10**9}}) as running:
        reply = whole(running.http, ASK, "stored")[1]
    assert {name: reply[name] for name in want} == want
    assert 0 < reply["usage"]["execution"]["steps"] < 25


def test_streams_go_on_unchanged_through_many_kills(tiny, tmp_path):
    items = {"type": "object", "properties": {"the tide": {"enum": ["in", "out"]}}}
    items |= {"required": ["the tide"], "additionalProperties": False}
    common = {"messages": ASK["messages"], "stream": True, "max_tokens": 3000}
    bodies = [
        common | {"ignore_eos": True, "seed": 1, "logprobs": True},
        common | {"ignore_eos": True, "logit_bias": dict.fromkeys(range(70, 73), 20)},
        common | {"guided_json": {"type": "array", "items": items, "minItems": 900}},
    ]
    composition = ["echo=true", "grammar_jump=true", f"draft.model='{tiny(blur=0.1)}'"]
    settings = [f"checkpoints.dir='{tmp_path}'", *(f"composition.{each}" for each in composition)]
    had, draw = [[] for _ in bodies], random.Random(0)

    def follow(http, at):
        with suppress(httpx.TransportError):
            last = had[at][-1][0] if had[at] else None
            for event in events(post(http, bodies[at], str(at), last)):
                had[at].append(event)

    kills = 4
    for _ in range(kills):
        with served(tiny(), *settings) as (process, http), ThreadPoolExecutor() as threads:
            goals = [len(own) + draw.randint(40, 240) // kills for own in had]
            readers = [threads.submit(follow, http, at) for at in range(len(bodies))]
            wait_until(lambda goals=goals: all(map(int.__ge__, map(len, had), goals)))
            process.send_signal(signal.SIGKILL)
            for reader in readers:
                reader.result()
    with closing(sqlite3.connect(tmp_path / "checkpoints.sqlite")) as db:
        plans = [
            json.loads(data[4:])["checkpoint"]["plans"][0]
            for (data,) in db.execute("SELECT data FROM replies")
        ]
    with serving(tiny()) as plain:
        for body, own in zip(bodies, had, strict=True):
            # A request without a seed drew one, which only the journal knows.
            (seed,) = (
                plan["seed"]
                for plan in plans
                if bool(plan["grammar"]) == ("guided_json" in body)
                and bool(plan["sampling"]["logit_bias"]) == ("logit_bias" in body)
            )
            got, want = text_of(own), ""
            for event in events(post(plain.http, body | {"seed": seed}, next(keys))):
                if len(want := want + text_of([event])) >= len(got):
                    break
            assert (len(got) > 100, got) == (True, want)


def test_sigterm_drains_and_then_ends_streams_so_that_they_can_go_on(tiny, tmp_path):
    settings = (f"checkpoints.dir='{tmp_path}'", "server.drain_seconds=3")
    body = ENDLESS | {"stream": True, "seed": 0}
    with served(tiny(), *settings) as (process, http):
        long = events(post(http, body, "long"))
        short = events(post(http, body | {"max_tokens": 150}, "short"))
        process.terminate()
        wait_until(lambda: http.get("/health").status_code == 503)
        assert http.post(CHAT, json=ASK).status_code == 503
        assert list(short)[-1][1] == "[DONE]"
        *had, (_, ending) = long
        assert "shutting down" in ending
        assert process.wait(30) == 0
    with serving(tiny(), {"checkpoints.dir": tmp_path}) as running:
        following = next(events(post(running.http, body, "long", had[-1][0])))
        replayed = events(post(running.http, body, "long"))
        assert [next(replayed) for _ in range(len(had) + 1)] == [*had, following]
        replayed.close()
