"""Who may call the server, and how it bears load, bad clients and being stopped."""

import json
import os
import random
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

import monojog
from checkpoints import llama_config, random_ids, run, save
from servers import HELLO, Server, wait_until

# It would go on for minutes.
ENDLESS = {"prompt": "a", "max_tokens": 200_000, "ignore_eos": True, "temperature": 1}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return save(tmp_path_factory.mktemp("roomy"), llama_config(max_position_embeddings=300_000))


@pytest.fixture(scope="module")
def server(roomy):
    with Server("-m", roomy, "--queue", 3, "--allow-origin", "https://app.test", "--allow-host", "box") as server:
        yield server


def in_flight(server, count):
    wait_until(lambda: server.metric("replies_in_flight") == count)


def test_another_address_needs_a_key_or_the_word_that_none_is_wanted(tiny):
    refused = run("serve", "-m", tiny, "--host", "0.0.0.0", "--port", 0)
    assert refused.returncode == 1 and "--no-api-key" in refused.stderr
    assert "not empty" in run("serve", "-m", tiny, "--port", 0, env={"MONOJOG_API_KEY": " "}).stderr
    assert "sesame" not in run("serve", "--help", env={"MONOJOG_API_KEY": "sesame"}).stdout


def test_a_key_guards_all_but_health_and_no_log_has_it_or_any_text(tiny):
    with Server("-m", tiny, key="sesame", env={"MONOJOG_API_KEY": "sesame"}) as server:
        assert "127.0.0.1" in server.log[0] and server.request("/health").status == 200
        for path, body in [("/v1/models", None), ("/metrics", None), ("/v1/completions", {}), ("/v1/inspect", {})]:
            for headers in [{}, {"Authorization": "Bearer sesam"}]:
                assert server.request(path, body, headers).status == 401
        server.complete("a private word", model="a private name", max_tokens=2)
        server.request("/a-private-path?private")
        metrics = server.request("/metrics", headers={"Authorization": "bearer sesame"}).text
    log = "".join(server.log)
    assert "prompt=14 cached=0 completion=2" in log and "other status=404" in log
    assert not any(secret in log + metrics for secret in ["private", "sesam"])


def test_pages_of_other_origins_and_names_are_refused(server):
    own = f"localhost:{server.port}"
    for headers, status in [
        ({"Origin": "https://other.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:1", "Host": own}, 403),
        ({"Origin": "http://other.test", "Host": "other.test"}, 403),
        ({"Origin": f"http://{own}", "Host": own}, 200),
        ({"Host": "BOX:80"}, 200),
        ({"Origin": "https://app.test"}, 200),
    ]:
        response = server.request("/v1/completions", {"prompt": "a"}, headers)
        assert response.status == status
        assert ("Access-Control-Allow-Origin" in response.headers) == ("app" in headers.get("Origin", ""))
    preflight = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST"}
    assert server.request("/v1/completions", None, preflight, "OPTIONS").status == 200


@pytest.mark.parametrize(
    "path, body, status",
    [
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b'{"prompt": ' + b"[" * 100_000, 400),
        ("/v1/completions", b" " * (9 << 20), 413),
        ("/v1/completions", iter([b" " * (9 << 20)]), 413),
        ("/v1/completions", {"prompt": "a", "n": 4}, 400),
        ("/v1/completions", None, 405),
        ("/v1/models/../../etc", {}, 405),
        ("/chat", {}, 404),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_bad_request_gets_an_error_in_json(server, path, body, status):
    response = server.request(path, body)
    assert response.status == status and json.loads(response.text)["error"]["message"]


def test_a_full_queue_refuses_and_leaving_frees_a_place(server):
    # They are decoding, streaming, and reading a long prompt.
    waiting = [server.send(ENDLESS | extra) for extra in [{}, {"stream": True}, {"prompt": random_ids(200_000)}]]
    in_flight(server, 3)
    with pytest.raises(openai.RateLimitError) as caught:
        server.chat()
    assert caught.value.response.headers["Retry-After"] == "1" and server.request("/health").status == 200
    left = server.metric("requests_total", status="499")
    for remaining in [2, 1, 0]:
        waiting.pop().close()
        in_flight(server, remaining)
    wait_until(lambda: server.metric("requests_total", status="499") == left + 3)
    tokens = server.metric("completion_tokens_total")
    assert server.complete("a", max_tokens=4, extra_body={"ignore_eos": True}).usage.completion_tokens == 4
    assert server.metric("completion_tokens_total") == tokens + 4


def test_clients_that_stall_lose_their_place(server):
    with (
        server.send(ENDLESS | {"stream": True, "logprobs": 20}),
        server.send({}, length=99) as upload,
        server.send({}, length=1 << 40) as huge,
        socket.create_connection(("127.0.0.1", server.port), 60) as silent,
    ):
        assert b" 413 " in huge.recv(99)
        in_flight(server, 1)
        assert b" 408 " in upload.recv(99)
        in_flight(server, 0)
        assert silent.recv(99) == b""


def test_a_long_prompt_does_not_stall_a_stream(server):
    with server.send(ENDLESS | {"prompt": random_ids(200_000, 1)}):
        in_flight(server, 1)
        # Once a stream has started, it gets a token at every step.
        with server.send(ENDLESS | {"stream": True}):
            before = server.metric("completion_tokens_total")
            wait_until(lambda: server.metric("completion_tokens_total") > before + 20, 5)
    in_flight(server, 0)


def test_a_small_cache_makes_requests_wait_and_refuses_only_what_never_fits(roomy, server):
    prompts, options = [random_ids(150, seed) for seed in range(12)], {"max_tokens": 100, "seed": 1, "temperature": 1}
    expected = [server.complete(prompt, **options).choices[0].text for prompt in prompts]
    with Server("-m", roomy, "--cache-memory", "200KB") as small:
        assert [choice.text for choice in small.complete(prompts, **options).choices] == expected
        context = small.client.models.list().data[0].max_model_len
        with pytest.raises(openai.BadRequestError, match=f"holds {context}"):
            small.complete(random_ids(context))
        assert 250 <= context < 600


def test_requests_that_arrive_together_share_their_prefix(server):
    shared = random_ids(700, 77)
    usage = server.complete([[*shared, last] for last in range(3)], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 2 * 700


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_stopping_lets_running_requests_finish(roomy):
    with Server("-m", roomy) as server:
        options = {"max_tokens": 9000, "stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
        stream = server.complete("a", stream=True, temperature=1, **options)
        next(stream)
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 9000
        assert server.process.wait(30) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def test_nginx_keeps_a_conversation_on_one_replica_until_it_stops(tmp_path, tiny):
    with Server("-m", f"one={tiny}") as first, Server("-m", f"one={tiny}") as second:
        port, config = free_port(), (Path(__file__).parent.parent / "deploy" / "nginx.conf").read_text()
        for old, new in [(8080, port), (8081, first.port), (8082, second.port)]:
            config = config.replace(f":{old};", f":{new};")
        folders = "".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; pid pid; events {{}} http {{ access_log off; {folders}\n{config} }}"
        )
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        with subprocess.Popen([program, "-p", tmp_path, "-c", "nginx.conf", "-e", "log"]) as nginx:
            try:
                wait_until((tmp_path / "pid").exists)
                client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
                chats = [[{"role": "system", "content": "Be brief."}] for _ in range(24)]

                def take_turns(text):
                    for index, chat in enumerate(chats):
                        turn = {"role": "user", "content": f'{index} "{text}" ' + "কথা " * 8}
                        chat.append(dict(reversed(turn.items())) if index % 2 else turn)
                        yield client.chat.completions.create(model="one", messages=chat, max_tokens=1).usage
                        chat.append({"role": "assistant", "content": "Yes."})

                before = list(take_turns("first"))
                assert all(server.metric("requests_total", route="/v1/chat/completions") for server in (first, second))
                for text in ["second", "third"]:
                    after = list(take_turns(text))
                    assert all(
                        new.prompt_tokens_details.cached_tokens >= old.prompt_tokens
                        for old, new in zip(before, after, strict=True)
                    )
                    before = after
                first.process.kill()
                assert all(usage.completion_tokens == 1 for usage in take_turns("fourth"))
                assert list(client.chat.completions.create(model="one", messages=HELLO, max_tokens=5, stream=True))
            finally:
                nginx.terminate()


@pytest.mark.large
def test_ten_minutes_of_abuse_leave_memory_flat_and_no_request_unanswered(roomy):
    def abuse(seed):
        choose, statuses = random.Random(seed), set()
        while time.monotonic() < end:
            body = {"prompt": random_ids(choose.randint(1, 2000), choose.randrange(999)), "max_tokens": 200}
            body |= choose.choice(
                [{}, {"stream": True}, {"n": 4, "logprobs": 5}, {"response_format": {"type": "json_object"}}]
            )
            match choose.randrange(5):
                case 0:
                    with server.send(ENDLESS | {"stream": choose.random() < 0.5}):
                        time.sleep(choose.random() / 10)
                case 1:
                    server.send(body, length=10**6).close()
                case 2:
                    statuses.add(server.request("/v1/completions", json.dumps(body).encode()[:-9]).status)
                case _:
                    response = server.request("/v1/completions", body)
                    assert response.status != 200 or response.text.endswith("[DONE]\n\n" if "stream" in body else "}")
                    statuses.add(response.status)
                    time.sleep(0.1 * (response.status == 429))
        return statuses

    end = time.monotonic() + 600
    with Server("-m", roomy, "--queue", 16, "--cache-memory", "20MB") as server, ThreadPoolExecutor(32) as pool:
        workers, process, sizes = pool.map(abuse, range(32)), psutil.Process(server.process.pid), []
        while time.monotonic() < end:
            time.sleep(10)
            sizes.append(process.memory_info().rss)
        assert set().union(*workers) == {200, 400, 429}
        in_flight(server, 0)
        print([size // 10**6 for size in sizes])
        assert max(sizes[30:]) < 1.1 * max(sizes[:30])
        wait_until(lambda: process.num_fds() < 20)


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_stops_the_work_and_spares_the_cache(server, roomy, stream):
    prompt, process = random_ids(200_000, 5 + stream), psutil.Process(server.process.pid)
    options = {"max_tokens": 20, "temperature": 1, "seed": 1}
    with server.send(ENDLESS | {"prompt": prompt, "stream": stream}):
        in_flight(server, 1)
        wait_until(lambda: process.cpu_percent(0.1) > 20)
        # This one waits, since the first takes every step's tokens.
        with server.send(ENDLESS | {"prompt": prompt, "stream": stream}):
            in_flight(server, 2)
        in_flight(server, 1)
    in_flight(server, 0)
    wait_until(lambda: process.cpu_percent(0.3) < 5, 10)
    expected = monojog.Model(roomy).generate(prompt[:300], **options)
    assert server.complete(prompt[:300], **options).choices[0].text == expected.text
