"""A plain accelerate loop: python with_accelerate.py MODEL TEXTS OUT"""

import sys
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator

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
accelerator = Accelerator()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

epochs = 2
steps = epochs * len(loader)
guard = memguard.Guard(model, loader, goldfish=True, monitor=True, steps=steps)  # memguard
for batch in (batch for _ in range(epochs) for batch in loader):
    loss = guard.loss(model, batch)  # memguard
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    if guard.step():  # memguard
        break
accelerator.print(guard.take_metrics(), guard.outcome.message)
accelerator.unwrap_model(model).save_pretrained(out, is_main_process=accelerator.is_main_process)
