"""Files and data sets to token ids with a loss mask. A record passes these modules in turn.

1. `sources` finds the files, as `options` say, and yields their raw records.
2. `layouts` tells which field holds what, unless LLaMA-Factory's `dataset_info` does.
3. `contents` reads those fields as text, a prompt and answer, token ids, or a chat of `messages`.
4. `accounting` names any text of the record that the contents do not hold.
5. `rendering` makes the training text and tokenises it. For a chat, `chat_templates` makes the
   text and common's `turn_spans` finds each turn in it.
6. `corpus` runs these steps, and yields the `Example`s that `tokens` defines. They wait in a
   `spool` between readings.
"""
