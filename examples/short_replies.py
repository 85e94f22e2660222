"""Made-up complaints with a better and a worse reply each, and a reward for brief replies."""

import json
from random import Random
from typing import Any

ITEMS = ["kettle", "toaster", "blender", "iron", "fan", "lamp", "heater", "radio", "mixer", "drill"]
FAULTS = ["has stopped working", "arrived broken", "makes a loud noise", "smells of smoke"]
OPENINGS = ["My {} {}.", "The {} that I bought {}.", "Help, my new {} {}!"]
MAX_WORDS = 15


def reward(prediction: str, row: dict[str, Any]) -> float:
    """A point for naming the item, and up to another for a reply that is brief."""
    brevity = min(1, MAX_WORDS / max(1, len(prediction.split())))
    return (row["item"] in prediction.lower()) + brevity


def main() -> None:
    random = Random(0)
    rows = [(x, y, z) for x in ITEMS for y in FAULTS for z in OPENINGS]
    for item, fault, opening in random.sample(rows, len(rows)):
        row = {"prompt": opening.format(item, fault), "item": item}
        row["chosen"] = f"I'm sorry about your {item}. We will replace it."
        row["rejected"] = "I'm sorry to hear that. There are many things that could be the cause."
        print(json.dumps(row))


if __name__ == "__main__":
    main()
