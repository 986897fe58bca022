"""BLEU, in whatever script the translations are written."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from functional_nn._extras import import_extra

# Scripts that put no spaces between words, by the start of their letters' Unicode names.
_UNSPACED = "CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"


def bleu(translations: Sequence[str], references: Sequence[str], *, tokenized: bool) -> float:
    """sacreBLEU's corpus score, from 0 to 100."""
    tokenizer = "none" if tokenized else _tokenizer("".join(references))
    metric = import_extra("sacrebleu", "translate").BLEU(tokenize=tokenizer, force=True)
    return metric.corpus_score(translations, [references]).score


def _tokenizer(text: str) -> str:
    scripts: Counter[str] = Counter()
    for letter, count in Counter(filter(str.isalpha, text)).items():
        scripts[unicodedata.name(letter, "").partition(" ")[0]] += count
    unspaced = sum(scripts[name] for name in _UNSPACED)
    # One such letter says as much as several Latin ones, so they need not be the majority.
    if 4 * unspaced <= scripts.total():
        return "13a"
    return "zh" if scripts["CJK"] > 0.9 * unspaced else "char"
