import subprocess

from jupyter_client.manager import run_kernel

CELL = """
from megatron_ptune.utils.progress_bar import RowProgress

with RowProgress(3) as progress:
    for _ in range(3):
        progress.advance(1)
"""


def test_a_notebook_gets_one_bar_that_is_updated():
    messages = []
    with run_kernel(stderr=subprocess.DEVNULL) as client:
        reply = client.execute_interactive(CELL, output_hook=messages.append, timeout=60)
    assert reply["content"]["status"] == "ok"
    outputs = [x for x in messages if x["msg_type"] not in ("status", "execute_input")]
    assert outputs[0]["msg_type"] == "display_data"
    assert {x["msg_type"] for x in outputs[1:]} == {"update_display_data"}
    assert '<progress value="3" max="3">' in outputs[-1]["content"]["data"]["text/html"]
