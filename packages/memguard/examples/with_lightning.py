"""Lightning: python with_lightning.py MODEL TEXTS OUT"""

import sys
from pathlib import Path

import lightning
import torch
import transformers

import memguard

name, texts, out = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").train()
loader = torch.utils.data.DataLoader(
    [tokenizer(line) for line in Path(texts).read_text("utf-8").splitlines()],
    batch_size=8,
    shuffle=True,
    collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
guard = memguard.LightningGuard(model, loader, goldfish=True, monitor=True)  # memguard


class Tuner(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return guard.loss(self.model, batch)  # memguard

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 5e-5)


trainer = lightning.Trainer(
    default_root_dir=out,
    max_epochs=2,
    enable_checkpointing=False,
    callbacks=[guard],  # memguard
)
trainer.fit(Tuner(model), loader)
print(guard.guard.take_metrics(), guard.outcome.message)
model.save_pretrained(out)
