"""The default linear probe beside scikit-learn's, on BERT's features of SST.

python benchmarks/probes/agreement.py --data FOLDER --out DIR, with the --out of studies.py
"""

import argparse
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from probes.corpus import Splits
from probes.features.activations import load_features
from probes.features.options import FeatureSettings
from probes.methods.classifiers import PROTOCOLS, ProbeTrainer
from probes.methods.labels import Target, ancestor_labels
from probes.readers.corpora import read_corpus

LAYER, LEVEL = 8, "parent2"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    corpora = Splits(
        *(read_corpus(arguments.data / f"treebanks/sst/{s}.txt") for s in Splits._fields)
    )
    options = FeatureSettings(layers=[LAYER], pooling="first", cache=arguments.out / "cache")
    rows = load_features("google-bert/bert-base-cased", corpora, options).layer(LAYER)
    labels = (
        [one for s in c.sentences for one in ancestor_labels(s, s.labels, LEVEL)] for c in corpora
    )
    target = Target.of(LEVEL, Splits(*labels))
    trainer = ProbeTrainer({LAYER: rows}, PROTOCOLS["default"], "linear", torch.device("cpu"))
    ours = trainer.fit([target], 0)[LAYER, LEVEL]
    scaler = StandardScaler(copy=False)
    theirs = LogisticRegression(max_iter=200, tol=1e-3)
    theirs.fit(scaler.fit_transform(rows.train.float().numpy()), target.labels.train)
    predicted, gold = (
        theirs.predict(scaler.transform(rows.test.float().numpy())),
        target.labels.test.numpy(),
    )
    print(f"ours {(ours.test.numpy() == gold).mean():.2%} after {ours.steps:,} steps")
    print(f"scikit-learn {(predicted == gold).mean():.2%} after {theirs.n_iter_[0]} iterations")
    print(f"the same prediction on {(predicted == ours.test.numpy()).mean():.2%} of test words")


if __name__ == "__main__":
    main()
