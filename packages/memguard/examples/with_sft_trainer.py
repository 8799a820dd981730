"""trl.SFTTrainer: python with_sft_trainer.py MODEL TEXTS OUT"""

import sys
from pathlib import Path

import datasets
import torch
import trl

import memguard

name, texts, out = sys.argv[1:]
trainer = trl.SFTTrainer(
    name,
    trl.SFTConfig(
        out, num_train_epochs=2, logging_steps=2, save_strategy="no", bf16=torch.cuda.is_available()
    ),
    train_dataset=datasets.Dataset.from_dict({"text": Path(texts).read_text("utf-8").splitlines()}),
)
memguard.protect(trainer, regulariser=True, goldfish=True, monitor=True)  # memguard
trainer.train()
trainer.save_model()
