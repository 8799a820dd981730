"""How much of each whole public set an audit tests. That depends on the tokenizer alone."""

from functools import partial

import transformers
import workloads

import memguard

SETS = {
    "Clinical dialogues": ("mts_dialog_train.csv", "dialogue"),
    "Service chats": ("taskmaster4_messages.jsonl", None),
    "Abstracts": ("scitldr_a_train.jsonl", "source"),
    "Clinical notes": ("mts_dialog_train.csv", "section_text"),
    "Role-play answers": ("gpteacher_roleplay_alpaca.json", None),
}


def coverage(options, file, field):
    # Untrained and tiny, with the named model's vocabulary and context.
    config = transformers.AutoConfig.from_pretrained(options.model)
    tiny = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config.update(tiny | {"num_hidden_layers": 1})
    report = memguard.audit(
        transformers.AutoModelForCausalLM.from_config(config).float(),
        memguard.load_tokenizer(options.model),
        options.data / file,
        options=memguard.DataOptions(text_field=field),
        verbatim_only=True,
    )
    plain_tokens = sum(
        len(
            {
                probe.start + probe.k + offset
                for probe in row.probes
                if probe.kind == "plain" and probe.counted
                for offset in range(probe.target_tokens)
            }
        )
        for row in report.rows
    )
    return [
        f"{report.coverage.records:.1f}% of {report.summary.records:,}",
        f"{report.coverage.tokens:.1f}%",
        f"{100 * plain_tokens / report.coverage.supervised_tokens:.1f}%",
        str(report.secrets.found),
    ]


if __name__ == "__main__":
    options = workloads.parser(__doc__).parse_args()
    print("| Set | Records tested | Tokens tested | By plain probes | Secrets found |")
    for name, source in SETS.items():
        cells = workloads.once(options.out / f"{name}.json", partial(coverage, options, *source))
        print("|", " | ".join([name, *cells]), "|", flush=True)
