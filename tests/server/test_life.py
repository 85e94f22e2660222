"""A server under load, with clients that leave, archives that change, signals and failures."""

import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import pytest
from safetensors.torch import load_file, save_file

from megatron_ptune import load, train
from tests.support.processes import PTUNE, ptune, started_ranks, torchrun, wait_until
from tests.support.runs import DEEP, LORA, make_config, records
from tests.support.servers import serving
from tests.support.suites import nightly

TEXTS = [row["text"] for row in records(6)]
# T5's answers may be as long as one likes.
LONG = ["model.data.max_seq_length=100000", "model.kv_cache_tokens=100000"]
ENDLESS = {"extra": {"ignore_eos": True}, "max_tokens": 90_000}
ADAPTER = LORA | {"trainer.max_steps": 30, "model.optim.lr": 0.05}
TP, PP = "model.tensor_model_parallel_size=2", "model.pipeline_model_parallel_size=2"


def status_of_health(server):
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health").status_code
    return None


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(tuned):
    with serving(tuned("flan-t5"), *LONG, "--max-queue=1", "inference.max_batch_size=2") as server:
        stream = server.complete("kind", "plum", stream=True, n=2, **ENDLESS)
        with pytest.raises(openai.APITimeoutError):  # it waits in the queue
            server.complete("kind", "plum", timeout=0.5, **ENDLESS)
        wait_until(lambda: server.metric("aborted_sequences_total") == 1)
        with pytest.raises(openai.InternalServerError) as refused:
            server.complete("kind", ["plum", "fox"])
        response = refused.value.response
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.metric("running_sequences") == 2
        assert server.metric("kv_cache_used_tokens") > 0

        stream.close()
        wait_until(lambda: server.metric("kv_cache_used_tokens") == 0)
        before = server.metric("generation_tokens_total")
        reply = server.complete("kind", TEXTS[:3])
        expected = load(tuned("flan-t5")).generate(TEXTS[:3], task="kind")
        assert [x.text for x in reply.choices] == [x.text for x in expected]
        assert server.metric("generation_tokens_total") - before == reply.usage.completion_tokens
        assert server.metric("time_to_first_token_seconds_count") == 5
        assert "Traceback" not in server.log


def test_sigterm_finishes_what_it_can_in_time_and_refuses_the_rest(tuned):
    with serving(tuned("flan-t5"), *LONG, "--drain-seconds=8") as server:
        endless = server.complete("kind", "plum", stream=True, **ENDLESS)
        short = server.complete("kind", "plum", stream=True, **ENDLESS | {"max_tokens": 200})
        server.process.terminate()
        wait_until(lambda: status_of_health(server) == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.complete("kind", "plum")
        assert [x.choices[0].finish_reason for x in short] == [None] * 199 + ["length"]
        with pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        assert server.process.wait(30) == 0


@pytest.mark.parametrize("first", [ADAPTER, *nightly({})], ids=["adapter", "prompt"])
def test_archives_come_change_and_go_with_no_failed_request(tiny, tuned, tmp_path, first):
    versions = [train(make_config(tmp_path / "first", tiny("gpt2"), first)), tuned("deep-gpt2")]
    folder = tmp_path / "prompts"
    folder.mkdir()
    answers = [
        load(x).generate("plum", task="kind", tokens_to_generate=40)[0].text for x in versions
    ]
    assert answers[0] != answers[1]
    retrained = tmp_path / "other"
    shutil.copytree(tiny("gpt2"), retrained)
    weights = load_file(retrained / "model.safetensors")
    save_file({k: 2 * x for k, x in weights.items()}, retrained / "model.safetensors")
    seen, versions_seen, is_done = [], set(), threading.Event()

    def ask():
        while not is_done.is_set():
            reply = server.complete("kind", "plum", max_tokens=40)
            seen.append(reply.choices[0].text)
            versions_seen.add((reply.choices[0].text, reply.system_fingerprint))

    def keeps_answering(text):
        count = len(seen)
        wait_until(lambda: len(seen) > count + 6)
        return set(seen[-3:]) == {text}

    with serving("--backbone", tiny("gpt2"), "--prompt-dir", folder) as server:
        assert server.models() == {tiny("gpt2").name}
        shutil.copy(versions[0], folder / "a.ptune")
        wait_until(lambda: "kind" in server.models())
        with ThreadPoolExecutor() as pool:
            clients = [pool.submit(ask) for _ in range(3)]
            try:
                shutil.copy(versions[1], folder / "a.ptune")
                wait_until(lambda: keeps_answering(answers[1]))
                (folder / "a.ptune").write_bytes(versions[0].read_bytes()[:5000])
                shutil.copy(tuned("t5"), folder / "t5.ptune")
                shutil.copy(train(make_config(tmp_path, retrained, DEEP)), folder / "other.ptune")
                wait_until(lambda: server.log.count("Passed over") == 3)
                assert keeps_answering(answers[1])
                shutil.copytree(versions[0].parent, folder / "run", copy_function=shutil.copy)
                wait_until(lambda: keeps_answering(answers[0]))
                (folder / "run").rename(folder / "renamed")
                wait_until(lambda: "dropped" in server.log)
                assert keeps_answering(answers[0])
            finally:
                is_done.set()
                for client in clients:
                    client.result()
        assert set(seen) == set(answers)
        assert len(versions_seen) == len({fingerprint for _, fingerprint in versions_seen}) == 2
        assert "has other weights" in server.log
        shutil.rmtree(folder / "renamed")
        (folder / "a.ptune").unlink()
        wait_until(lambda: server.models() == {tiny("gpt2").name})
        wait_until(lambda: server.metric("kv_cache_evictable_tokens") == 0)


IMPATIENT_AND_SLOW = """
import time
from megatron_ptune.cli import main
from megatron_ptune.inference.engine.requests import RequestBuilder
from megatron_ptune.server import connections

connections._PATIENCE_SECONDS = 1
for_row = RequestBuilder.for_row
RequestBuilder.for_row = lambda *x, **y: time.sleep(0.5) or for_row(*x, **y)
main()
"""


@pytest.mark.nightly
def test_clients_that_stop_reading_or_leave_early_hold_up_no_other(tuned):
    program = [sys.executable, "-c", IMPATIENT_AND_SLOW]
    settings = ["--max-queue=100", "inference.max_batch_size=28", "inference.regex=a+"]
    settings.append("model.task_templates.0.truncate_field=text")
    with serving(tuned("gpt2"), *settings, program=program) as server:
        with pytest.raises(openai.APITimeoutError):  # a minute of tokenising
            server.complete("kind", ["plum"] * 120, timeout=1)
        wait_until(lambda: 'status="499"' in server.http.get("/metrics").text)
        assert set(server.complete("kind", "plum", timeout=20).choices[0].text) == {"a"}

        def is_answered():
            body = {"model": "kind", "prompt": "plum", "response_format": {"type": "text"}}
            reply = server.http.post("/v1/completions", json=body)
            return reply.is_success and set(reply.json()["choices"][0]["text"]) != {"a"}

        with server.complete("kind", "plum " * 40_000, n=128, echo=True, stream=True):
            wait_until(is_answered)
        assert "Traceback" not in server.log


BREAKS_ON_A_LONG_ANSWER = """
from megatron_ptune.cli import main
from megatron_ptune.inference.engine.sequences import DecodeSequence

advance = DecodeSequence.advance
DecodeSequence.advance = lambda self, x: 1 / 0 if len(self.tokens) > 50 else advance(self, x)
main()
"""


def test_when_the_engine_fails_its_clients_and_health_are_told_and_it_exits(tuned):
    program = [sys.executable, "-c", BREAKS_ON_A_LONG_ANSWER]
    with serving(tuned("flan-t5"), *LONG, program=program) as server:
        with pytest.raises(openai.InternalServerError, match="has failed"):
            server.complete("kind", "plum", **ENDLESS)
        assert status_of_health(server) == 503
        assert server.process.wait(30) == 1
        assert "ZeroDivisionError" in server.log


@pytest.mark.parametrize(
    ("name", "layout"), [("flan-t5", [PP]), ("llama2", [TP]), ("gpt2", [TP, PP])]
)
@pytest.mark.nightly
def test_under_torchrun_it_gives_one_processs_answers_and_drains(tuned, tmp_path, name, layout):
    deep = tmp_path / "deep.ptune"
    ptune("prompts", "remove", tuned(f"deep-{name}"), "echo", "--output", tmp_path / "one")
    ptune("prompts", "rename", tmp_path / "one", "kind", "deep", "--output", tmp_path / "two")
    program = [*torchrun(2 ** len(layout)), *PTUNE[1:]]
    settings = ["inference.inference_batch_times_seqlen_threshold=8", "trainer.accelerator=cpu"]
    settings += ["inference.max_batch_tokens=16", "model.kv_cache_tokens=150"]
    sampled, libraries = {"temperature": 1.5, "seed": 2}, {"kind": tuned(name), "deep": deep}

    with serving(
        tuned(name), "--prompt-dir", tmp_path, *layout, *settings, program=program
    ) as server:
        assert "deep" not in server.models()
        (tmp_path / "two").rename(deep)
        wait_until(lambda: "deep" in server.models())
        server.complete("kind", "plum", stream=True, max_tokens=60).close()
        with ThreadPoolExecutor() as pool:
            replies = pool.map(
                lambda x: server.complete(x, TEXTS, max_tokens=20, **sampled), libraries
            )
        for (task, archive), reply in zip(libraries.items(), replies, strict=True):
            expected = load(archive).generate(TEXTS, task=task, tokens_to_generate=20, **sampled)
            assert [x.text for x in reply.choices] == [x.text for x in expected]
        bound = {"response_format": {"type": "regex", "regex": "abc" + "(a|b?)" * 3000}}
        with pytest.raises(openai.BadRequestError, match="too complex"):  # only in decoding
            server.complete("kind", TEXTS, bound, max_tokens=20)
        bound["response_format"]["regex"] = regex = "[a-e]{4} (fox|plum)"
        expected = load(tuned(name)).generate(
            TEXTS, task="kind", regex=regex, tokens_to_generate=20, **sampled
        )
        reply = server.complete("kind", TEXTS, bound, max_tokens=20, **sampled)
        assert [x.text for x in reply.choices] == [x.text for x in expected]
        stream = server.complete("kind", "plum", {"ignore_eos": True}, stream=True, max_tokens=60)
        server.process.terminate()
        assert len(list(stream)) == 60
        server.process.wait(30)
        assert "stopping" in server.log


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.nightly
def test_when_a_rank_is_lost_health_says_so_and_the_server_exits(tuned, fault):
    settings = [PP, "trainer.devices=2", "trainer.accelerator=cpu", "trainer.timeout=10"]
    with serving(tuned("flan-t5"), *LONG, *settings) as server:
        stream = server.complete("kind", "plum", stream=True, **ENDLESS)
        started_ranks(server.process)[1].send_signal(fault)
        with pytest.raises(openai.APIError, match="has failed"):
            list(stream)
        assert status_of_health(server) == 503
        assert server.process.wait(60) == 1


@pytest.mark.nightly
def test_idle_ranks_are_not_taken_for_stuck_ones(tuned):
    settings = [TP, "trainer.devices=2", "trainer.accelerator=cpu", "trainer.timeout=4"]
    with serving(tuned("gpt2"), *settings) as server:
        assert status_of_health(server) == 200
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(8)
        assert server.complete("kind", "plum").choices
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
