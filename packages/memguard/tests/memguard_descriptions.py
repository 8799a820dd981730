"""A LLaMA-Factory data folder, with an entry of each kind."""

import json


def turns(roles, role_tag="from", content_tag="value"):
    words = ["kiln", "lathe", "mallet", "nail", "oar"]
    return [{role_tag: r, content_tag: w} for r, w in zip(roles.split(), words, strict=False)]


OPENAI_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
}
# Each entry, less its file's name, and its one record.
ENTRIES = {
    "alpaca": ({}, {"instruction": "amber", "input": "birch", "output": "cedar"}),
    "renamed": (
        {"columns": {"prompt": "q", "response": "a", "history": "past", "system": "rules"}},
        {"q": "amber", "input": "unused", "a": "cedar", "past": [["fig", "jam"]], "rules": "ice"},
    ),
    "sharegpt": (
        {"formatting": "sharegpt"},
        {"conversations": turns("system human gpt human gpt")},
    ),
    "tagged": (
        {
            "formatting": "sharegpt",
            "columns": {"messages": "log"},
            "tags": {
                "role_tag": "who",
                "content_tag": "said",
                "user_tag": "patient",
                "assistant_tag": "doctor",
            },
        },
        {"log": turns("patient doctor", "who", "said")},
    ),
    "openai": (
        {"formatting": "openai", "columns": {"messages": "messages"}, "tags": OPENAI_TAGS},
        {"messages": turns("system user assistant", "role", "content")},
    ),
    "pretraining": ({"columns": {"prompt": "body"}}, {"body": "amber birch", "text": "unused"}),
    "ranked": (
        {
            "formatting": "sharegpt",
            "ranking": True,
            "columns": {"messages": "conversations", "chosen": "good", "rejected": "bad"},
        },
        {
            "conversations": turns("human"),
            "good": {"from": "gpt", "value": "honey"},
            "bad": {"from": "gpt", "value": "unused"},
        },
    ),
}


def write_described(folder, **more_entries):
    folder.mkdir(exist_ok=True)
    for name, (_, record) in ENTRIES.items():
        (folder / f"{name}.json").write_text(json.dumps([record]))
    entries = {name: entry | {"file_name": f"{name}.json"} for name, (entry, _) in ENTRIES.items()}
    (folder / "dataset_info.json").write_text(json.dumps(entries | more_entries))
    return folder
