"""The regulariser and the monitor under Liger's fused loss, run by Triton's interpreter."""

import sys

from memguard_kit import collate, make_trainer
from memguard_updates import ONE_STEP, ROWS, after_one_step, by_hand, distance, start

import memguard

rows = ROWS[:2]
expected = by_hand(rows, goldfish=True)
only_the_loss = dict.fromkeys(["rope", "rms_norm", "swiglu"], False)
liger = {"use_liger_kernel": True, "liger_kernel_config": only_the_loss}

trainer = make_trainer(start(), rows, sys.argv[1], [], **ONE_STEP | liger)
assert distance(after_one_step(trainer, goldfish=True), expected) < 2e-6
assert trainer.model(**collate(rows)).logits is None

guard, rows = memguard.MemGuardCallback(every=1), ROWS[1:2]
trainer = make_trainer(start(), rows, sys.argv[1], [guard], learning_rate=1e-2, **liger)
trainer.train()
assert guard.outcome.rolled_back
assert guard.outcome.step > 0
