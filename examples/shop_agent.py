"""A shop's assistant with two tools: made-up rows to tune on, and a client that runs it."""

import argparse
import json
from collections.abc import Callable
from random import Random
from typing import Any

Message = dict[str, Any]

ITEMS = ["kettle", "toaster", "blender", "iron", "fan", "lamp", "heater", "radio", "mixer"]
ABOUT_ORDERS = ["Where is order {}?", "Has order {} left yet?", "Any news of my parcel, {}?"]
ABOUT_STOCK = ["Do you have a {}?", "Is the {} in stock?", "Could I buy a {} today?"]
SMALL_TALK = {
    "Hello.": "Hello! How can I help?",
    "Thanks a lot.": "You are welcome.",
    "Where is my order?": "What is its number?",
}


def find_order(number: int) -> str:
    return ["packed", "on its way", "delivered"][number % 3]


def count_stock(item: str) -> str:
    return str(len(item) * 3)


FUNCTIONS: dict[str, Callable[..., str]] = {"find_order": find_order, "count_stock": count_stock}


def tool(name: str, argument: str, kind: str) -> Any:
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


TOOLS = [tool("find_order", "number", "integer"), tool("count_stock", "item", "string")]


def exchange(question: str, answer: str, name: str, **arguments: Any) -> list[Message]:
    """Returns the turns of a question, its call, the result and the answer that has it."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    result = FUNCTIONS[name](**arguments)
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": result},
        {"role": "assistant", "content": answer.format(result)},
    ]


def conversation(random: Random) -> list[Message]:
    number, item = random.randint(1000, 9999), random.choice(ITEMS)
    order, stock = random.choice(ABOUT_ORDERS), random.choice(ABOUT_STOCK)
    said, reply = random.choice(list(SMALL_TALK.items()))
    exchanges = [
        exchange(order.format(number), "Your order is {}.", "find_order", number=number),
        exchange(stock.format(item), "We have {} left.", "count_stock", item=item),
        [{"role": "user", "content": said}, {"role": "assistant", "content": reply}],
    ]
    return [turn for turns in random.sample(exchanges, 2) for turn in turns]


def ask(question: str, url: str) -> None:
    """Prints the served task's calls and their results, until it answers in words."""
    from openai import OpenAI

    chat = OpenAI(base_url=url, api_key="none").chat.completions
    messages: list[Any] = [{"role": "user", "content": question}]
    while True:
        reply: Any = chat.create(model="shop", messages=messages, tools=TOOLS).choices[0].message
        if not reply.tool_calls:
            print(reply.content)
            return
        messages.append(reply)
        for call in reply.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            print(f"{call.function.name}({call.function.arguments}) gave {result!r}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", help="without one, the rows are printed")
    parser.add_argument("--url", default="http://localhost:8000/v1")
    options, random = parser.parse_args(), Random(0)
    if options.question:
        ask(options.question, options.url)
        return
    for _ in range(200):
        print(json.dumps({"messages": conversation(random), "tools": TOOLS}))


if __name__ == "__main__":
    main()
