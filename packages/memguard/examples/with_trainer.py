"""transformers.Trainer, with or without LoRA: python with_trainer.py MODEL TEXTS OUT [--lora]"""

import sys
from pathlib import Path

import transformers

import memguard

name, texts, out, *flags = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
if "--lora" in flags:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))

trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(out, num_train_epochs=2, logging_steps=2, save_strategy="no"),
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[tokenizer(line) for line in Path(texts).read_text("utf-8").splitlines()],
)
memguard.protect(trainer, regulariser=True, goldfish=True, monitor=True)  # memguard
trainer.train()
trainer.save_model()
