"""The process in which a user's reward function runs, so that no fault of it can end a run.

Requests and replies are lines of JSON. The first request names the function.
"""

import faulthandler
import json
import math
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from megatron_ptune.utils.errors import UserError
from megatron_ptune.utils.user_functions import load_function


def serve() -> None:
    """Answers requests until there are no more."""
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the function prints is progress, and no reply

    def reply(**fields: Any) -> None:
        sys.stdout.flush()
        print(json.dumps(fields), file=replies, flush=True)

    name, setting, seconds, sys.path[:] = json.loads(requests.readline())
    if (place := name.rpartition(":")[0]).endswith(".py"):  # it may import the files beside it
        sys.path.insert(0, str(Path(place).expanduser().absolute().parent))
    try:
        function = load_function(name, setting)
    except UserError as error:
        reply(error=str(error))
        return
    reply()
    for line in requests:
        # Its timer needs no lock of Python's, which a runaway regular expression never gives up.
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            reward = function(*json.loads(line))
            if not (hasattr(reward, "__float__") and math.isfinite(reward)):
                raise ValueError(f"it gave {reward!r:.80}, and no finite number")
            reply(reward=float(reward))
        except (Exception, SystemExit) as error:
            *_, frame = traceback.extract_tb(error.__traceback__)
            where = f", in {frame.filename}, line {frame.lineno}" * (frame.filename != __file__)
            reply(error=f"fails ({error!r:.300}{where})")
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    serve()
