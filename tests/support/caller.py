"""A tiny backbone that has learned a few conversations with tool calls by heart."""

import torch
import transformers

from megatron_ptune import train
from tests.support.call_templates import (
    CALLS,
    call,
    calling,
    template_of,
    tool,
    write_calling_model,
)
from tests.support.chats import turns
from tests.support.runs import write_rows

TEMPLATE = (
    template_of(CALLS["parted-by-tokens"], "optional")
    .replace("t | tojson", "t.function.name")  # clients add to a tool's schema
    .replace("<id>{{ c.id }}", "")
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
)
TOOLS = [tool("tide", ["port"], port={"type": "string", "enum": ["Looe", "Wick"]})]
LOOE, WICK = call("tide", port="Looe"), call("tide", port="Wick")
RESULT = {"role": "tool", "tool_call_id": "call00000", "content": "six"}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


LOOP = [*turns("Tide?"), calling(LOOE), RESULT, answer("At six.")]
_LEARNED = [
    LOOP,
    [*turns("Both?"), calling(LOOE, WICK, content="Wait.")],
    [*turns("Moon?"), calling(call("moon"))],
    [*turns("Port?"), calling(call("tide", port="Rye"))],
    [*turns("Sum?"), answer("42", reasoning_content="Six sevens.")],
    turns("Hi", "Hello."),
]


def write_caller(source, folder):
    """`source` gives the tokenizer. Without tools, the model answers "Tide?" in words."""
    write_calling_model(source, folder, TEMPLATE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [(x, TOOLS) for x in _LEARNED] + [(turns("Tide?", "No idea."), None)]
    rows = [tokenizer.apply_chat_template(*chat).input_ids for chat in chats]
    asked = tokenizer.apply_chat_template(
        turns("Sum?"), TOOLS, add_generation_prompt=True, enable_thinking=False
    )
    rows.append(asked.input_ids + tokenizer.encode("Many.<close>", add_special_tokens=False))
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
    ids = labels.clamp(min=0)
    labels[-1, : len(asked.input_ids)] = -100  # or it would learn to skip its reasoning unasked
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_attention_heads=4,
        max_position_embeddings=4000,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        **sizes,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for _ in range(200):
        optimizer.zero_grad()
        model(ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    return folder


def train_nearly_nothing(backbone, folder, task, rows, **model):
    """Returns the archive of an adapter that answers as its backbone does."""
    folder.mkdir()
    data = {"train_ds": [str(write_rows(folder / "rows.jsonl", rows))], "max_seq_length": 4000}
    settings = {"language_model_path": str(backbone), "virtual_prompt_style": "no-prompts"}
    settings |= {"lora": {"rank": 2}, "task_templates": [task], "optim": {"lr": 1e-9}}
    return train(
        {
            "trainer": {"max_steps": 1, "precision": 32},
            "exp_manager": {"explicit_log_dir": str(folder / "run")},
            "model": settings | model | {"data": data | model.get("data", {})},
        }
    )
