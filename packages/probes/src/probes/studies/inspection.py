"""What a file holds, as the other commands would read it."""

from collections import Counter
from typing import Any

from probes._common.files import PathLike
from probes._common.stored import FORMAT_VERSION
from probes.corpus import node_depths
from probes.readers.corpora import read_corpus


def inspect(
    file: PathLike,
    *,
    label: str | None = None,
    text_column: str | None = None,
    function_tags: bool = False,
) -> dict[str, Any]:
    """Counts of sentences, words, labels and depths. A word's depth is its number of ancestors."""
    corpus = read_corpus(file, label=label, text_column=text_column, function_tags=function_tags)
    sentences = corpus.sentences
    depths = Counter(depth for s in sentences for depth in node_depths(s.parents)[: len(s.words)])
    tagged = [sentence for sentence in sentences if sentence.columns]

    def counted(values: Any) -> dict[str, int]:
        return dict(sorted(Counter(values).items(), key=lambda pair: (-pair[1], pair[0])))

    return {
        "format_version": FORMAT_VERSION,
        "format": corpus.format,
        "sentences": len(sentences),
        "words": sum(corpus.lengths),
        "word_types": len(set(corpus.words)),
        "longest": max(corpus.lengths),
        "repeated_sentences": len(sentences) - len({sentence.words for sentence in sentences}),
        "labels": counted(one for s in sentences for one in s.labels or [s.label]),
        "relations": counted(one for s in tagged for one in s.columns["deprel"] if one != "_"),
        "features": counted(key for s in tagged for own in s.features() for key in own),
        "depths": {str(depth): depths[depth] for depth in sorted(depths)},
        "left_out": dict(corpus.dropped),
    }
