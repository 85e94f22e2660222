"""The real server, in a process of its own on loopback."""

import re
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from subprocess import Popen

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import PTUNE, started, wait_until

KEY = "s3cret"


@dataclass
class Server:
    process: Popen
    log_file: Path

    @property
    def log(self):
        return self.log_file.read_text()

    @cached_property
    def url(self):
        def address():
            assert self.process.poll() is None, self.log
            return re.search(r"serving .* at (http://\S+)/v1\n", self.log)

        wait_until(address)
        return address()[1]

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, timeout=120)

    @cached_property
    def http(self):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120)

    def complete(self, model, prompt, extra=None, **parameters):
        create = self.client.completions.create
        return create(model=model, prompt=prompt, extra_body=extra, **parameters)

    def chat(self, model, messages, extra=None, **parameters):
        create = self.client.chat.completions.create
        return create(model=model, messages=messages, extra_body=extra, **parameters)

    def models(self):
        return {model.id for model in self.client.models.list()}

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = (x.value for f in families for x in f.samples if x.name == f"ptune_{name}")
        return value


@contextmanager
def serving(*arguments, program=PTUNE, **options):
    command = [*program, "serve", "--port=0", f"--api-key={KEY}", *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile("a") as log,
        started(command, stdout=log, stderr=log, **options) as process,
    ):
        yield Server(process, Path(log.name))
