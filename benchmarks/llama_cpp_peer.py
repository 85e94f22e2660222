"""llama.cpp's server on a Llama, given our tokens. Its programs must be on the PATH."""

import json
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

import gguf
import torch
from transformers import AutoTokenizer

from benchmarks.peer import load_model

_SECONDS_TO_START = 60


def write_gguf(backbone: str, folder: Path, *, in_8_bits: bool) -> Path:
    """Writes a Llama in float32 or Q8_0. conda-forge's llama.cpp comes without its converter."""
    model, path = load_model(backbone), folder / "f32.gguf"
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_vocabulary(writer, backbone)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach()
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring features
            values = (
                values.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, (".weight",)) or name, values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    if not in_8_bits:
        return path
    command = ["llama-quantize", path, folder / "q8.gguf", "Q8_0"]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return folder / "q8.gguf"


def _add_vocabulary(writer: gguf.GGUFWriter, backbone: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(backbone)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)


class LlamaCppPeer:
    def __init__(self, port: int) -> None:
        self._address = f"http://127.0.0.1:{port}"

    def answer(self, ids: Sequence[int], most: int) -> list[int]:
        """Returns the greedy tokens."""
        body = {"prompt": ids, "n_predict": most, "temperature": 0, "top_k": 1}
        return list(self.ask("/completion", body | {"return_tokens": True})["tokens"])

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        request = Request(self._address + path, content, {"Content-Type": "application/json"})
        with urlopen(request) as response:
            return json.load(response)


@contextmanager
def llama_cpp(model: Path, *flags: str) -> Iterator[LlamaCppPeer]:
    """Yields a client of a server that has our threads."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["llama-server", "-m", model, "--port", port, "-t", torch.get_num_threads(), *flags]
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, [*command, "-c", 2048, "-np", 1])), **quiet) as server:
        try:
            yield _when_ready(LlamaCppPeer(port))
        finally:
            server.terminate()


def _when_ready(peer: LlamaCppPeer) -> LlamaCppPeer:
    deadline = time.monotonic() + _SECONDS_TO_START
    while time.monotonic() < deadline:
        with suppress(URLError):
            peer.ask("/health")
            return peer
        time.sleep(0.2)
    raise TimeoutError("llama-server did not start")
