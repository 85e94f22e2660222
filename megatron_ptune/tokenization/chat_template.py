"""A backbone's chat template, reduced once to plain text with slots.

The template is a Jinja program. Rendering it for stand-in messages shows what it puts around each
turn, so rows need no Jinja, values cannot become special tokens, and an archive holds no program.
"""

import json
import re
import signal
import subprocess
import sys
from itertools import product

from megatron_ptune.config.limits import MAX_BYTES
from megatron_ptune.pretrained.model_folder import ModelFolder
from megatron_ptune.specs.template_syntax import STRIP_METHODS, escape_braces
from megatron_ptune.tokenization import jinja_worker
from megatron_ptune.tokenization.tokenizer import Tokenizer
from megatron_ptune.utils.errors import PtuneError, UserError
from megatron_ptune.utils.text_files import TextFile

_ROLES = {"system": "system", "user": "user", "answer": "assistant"}
# With the characters that a template might escape or change.
_STAND_INS = {slot: f"\ufdd0{slot} <É> & \"'\\\n\n  {slot}\ufdd1" for slot in _ROLES}
_PADDING = " \n"
_BY_HAND = "Write the turns out in a prompt_template"
_WITHOUT_SYSTEM = "Move any system text into user, or write the turns out in a prompt_template"
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def read_chat_format(task: str, has_system: bool, folder: ModelFolder, tokenizer: Tokenizer) -> str:
    template = _ChatTemplate(folder, tokenizer, task)
    slots = [slot for slot in _ROLES if slot != "system" or has_system]
    turns_as_is = {slot: _STAND_INS[slot] for slot in slots}
    padded = {slot: f"{_PADDING}{_STAND_INS[slot]}{_PADDING}" for slot in slots[:-1]}
    bare, with_padding = template.render(turns_as_is, turns_as_is | padded)
    pattern = "(.*)".join(["", *map(re.escape, turns_as_is.values()), ""])
    found = re.fullmatch(pattern, bare, re.S) if bare.count("\ufdd0") == len(slots) else None
    if found is None:
        raise template.refusal("changes, repeats or leaves out a turn's text")
    *leads, tail = found.groups()
    methods = _strip_methods(template, padded, bare, with_padding)

    special = sorted(tokenizer.special_ids, key=len, reverse=True)
    end_of_turn = re.search("|".join(map(re.escape, special)) or "(?!)", tail)
    texts = dict(zip(slots, map(escape_braces, leads), strict=True))
    opening, texts[slots[0]] = template.split_bos(texts[slots[0]])
    # The user's turn starts after the end of the one before it, if there is one.
    ending = re.escape(escape_braces(end_of_turn[0])) if end_of_turn else "(?!)"
    earlier_turn = re.match(rf".*{ending}\s*", texts["user"], re.S)
    start = earlier_turn.end() if earlier_turn else 0
    texts["user"] = f"{texts['user'][:start]}{{before_user}}{texts['user'][start:]}"
    turns = []
    for slot in slots:
        method = methods.get(slot)
        turns += [texts[slot], f"{{{slot}.{method}}}" if method else f"{{{slot}}}"]
    tail = tail[: end_of_turn.end()] if end_of_turn else tail
    return f"{opening}{{before_system}}{''.join(turns)}{escape_braces(tail)}"


def _strip_methods(
    template: "_ChatTemplate", padded: dict[str, str], bare: str, rendered: str
) -> dict[str, str]:
    """For each turn before the answer, what the template does to white space at its ends."""
    for choice in product(STRIP_METHODS, repeat=len(padded)):
        expected, methods = bare, dict(zip(padded, choice, strict=True))
        for slot, method in methods.items():
            text = getattr(padded[slot], method)() if method else padded[slot]
            expected = expected.replace(_STAND_INS[slot], text)
        if expected == rendered:
            return methods
    raise template.refusal("changes the white space in a turn")


class _ChatTemplate:
    def __init__(self, folder: ModelFolder, tokenizer: Tokenizer, task: str) -> None:
        self._name, self._task, self._tokenizer = folder.name, task, tokenizer
        settings = folder.settings("special_tokens_map.json")
        settings |= folder.settings("tokenizer_config.json")
        source = settings.get("chat_template")
        if path := folder.find("chat_template.jinja"):
            with TextFile(path, max_bytes=MAX_BYTES) as file:
                source = file.read()
        elif isinstance(source, list):
            source = next((x["template"] for x in source if x["name"] == "default"), None)
        if not isinstance(source, str):
            raise UserError(
                f"{folder.name} has no chat template, which the task {task!r} needs. Name a chat "
                "model, or give the task a prompt_template."
            )
        self._source = _GENERATION_TAG.sub(
            lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source
        )
        names = {id_: name for name, id_ in tokenizer.special_ids.items()}
        roles = {f"{r}_token": names.get(getattr(tokenizer.special, r)) for r in ("bos", "eos")}
        named = {key: x for key, x in settings.items() if key.endswith("_token")}
        self._tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in (roles | named).items()
            if isinstance(token, str | dict)
        }

    def render(self, *chats: dict[str, str]) -> list[str]:
        shared = {"tools": None, "documents": None, "add_generation_prompt": False} | self._tokens
        contexts = []
        for turns in chats:
            messages = [{"role": _ROLES[slot], "content": text} for slot, text in turns.items()]
            contexts.append(shared | {"messages": messages})
        worker = subprocess.run(
            [sys.executable, "-P", jinja_worker.__file__],
            input=json.dumps({"source": self._source, "contexts": contexts}).encode(),
            capture_output=True,
            process_group=0,  # a signal to the job is for the job to handle
        )
        if worker.returncode == -signal.SIGPROF:
            raise self.refusal("runs for too long", _BY_HAND)
        if worker.returncode:
            raise PtuneError(
                f"The process that renders the chat template of {self._name} ended with status "
                f"{worker.returncode}. {worker.stderr.decode(errors='replace')[-500:]}"
            )
        answer = json.loads(worker.stdout)
        if "excess" in answer:
            raise self.refusal(answer["excess"], _BY_HAND)
        if "error" in answer:
            raise self.refusal(f"fails ({answer['error']})")
        return list(answer["texts"])

    def split_bos(self, text: str) -> tuple[str, str]:
        """Where the BOS is just the token that opens every turn, it stays in its turn."""
        bos = escape_braces(self._tokens.get("bos_token", ""))
        is_bos = "bos_token" in self._source or self._tokenizer.special.starts_with_bos
        return (bos, text.removeprefix(bos)) if is_bos and text.startswith(bos) else ("", text)

    def refusal(self, fault: str, fix: str = _WITHOUT_SYSTEM) -> UserError:
        return UserError(
            f"For the task {self._task!r}, the chat template of {self._name} {fault}. {fix}."
        )
