"""Metrics, baselines, weights and thresholds, against their definitions."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from functional_nn.data import Examples
from functional_nn.training.tasks.heads._classes import Classes
from functional_nn.training.tasks.heads._head import Judged
from functional_nn.training.tasks.heads._labels import Labels
from functional_nn.training.tasks.heads._numbers import Numbers
from functional_nn.training.tasks.heads._options import SupervisedData


def classified(classes, count=300):
    """Informative logits with many ties."""
    rng = np.random.default_rng(classes)
    y = rng.choice(classes, count, p=special.softmax(-np.arange(classes)))
    return Judged(y, np.float32(np.eye(classes)[y] + rng.normal(size=(count, classes))).round(1))


def head_for(y, **options):
    pool, section = Examples("y", np.zeros((len(y), 1)), np.array(y)), SupervisedData(**options)
    rows = dict.fromkeys(["train", "validation"], (pool, np.arange(len(y))))
    return section.new_head(section.problem(pool, None), rows)


def test_two_classes_are_scored_by_the_definitions():
    y, logits = classified(2)
    margins = logits[:, 1]
    got = Classes(["a", "b"], one_logit=True).score(Judged(y, margins[:, None]))
    pairs = stats.mannwhitneyu(margins[y == 1], margins[y == 0]).statistic
    assert got["auc"] == pytest.approx(pairs / y.sum() / (1 - y).sum())
    precisions = [y[margins >= margin].mean() for margin in margins[y == 1]]
    assert got["average_precision"] == pytest.approx(np.mean(precisions))
    assert got["precision"] == got["precision/b"] == pytest.approx(y[margins > 0].mean())
    assert got["recall/a"] == pytest.approx((margins[y == 0] <= 0).mean())
    assert got["baseline/accuracy"] == pytest.approx(1 - y.mean())
    assert got["baseline/loss"] == pytest.approx(stats.entropy(np.bincount(y)))


def test_confident_scores_are_still_ranked_and_absent_classes_have_no_metrics():
    logits = np.float32([[0, 50, -99], [0, 60, -99], [0, 70, -99]])
    got = Classes(list("abc")).score(Judged(np.array([0, 1, 1]), logits))
    assert got["auc/b"] == 1 and "f1/c" not in got and np.isfinite(list(got.values())).all()


@pytest.mark.peers
def test_metrics_are_scikit_learns():
    from sklearn import metrics

    y, logits = judged = classified(4)
    chances, said = special.softmax(np.float64(logits), axis=1), logits.argmax(1)
    got = Classes(list("abcd")).score(judged)
    assert got["auc"] == pytest.approx(metrics.roc_auc_score(y, chances, multi_class="ovr"), 1e-4)
    assert got["f1"] == pytest.approx(metrics.f1_score(y, said, average="macro"))
    assert got["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(y, said))
    present = np.eye(4, dtype=bool)[y] | (logits > 1.5)
    got = Labels(list("abcd")).score(Judged(present, logits))
    want = metrics.average_precision_score(present, logits)
    assert got["average_precision"] == pytest.approx(want)
    got = Numbers([3.0] * 4, [2.0] * 4).score(Judged(np.float32(present), logits))
    assert got["r2"] == pytest.approx(metrics.r2_score(present, logits), 1e-5)


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize("goal", ["f1", "accuracy", "balanced_accuracy"])
def test_no_threshold_beats_the_chosen_one(goal, positive):
    judged = classified(2)
    chosen = Classes(["a", "b"], positive=positive, goal=goal).calibrated(judged)
    others = [Classes(["a", "b"], positive=positive, threshold=t) for t in np.arange(1, 40) / 40]
    assert chosen.score(judged)[goal] >= max(each.score(judged)[goal] for each in others)
    assert chosen.calibrated(None).threshold is None


def test_a_model_that_says_one_thing_is_called_no_better():
    y = np.arange(100) < 3
    head = Classes(["no", "yes"])
    lines = head.verdict(head.score(Judged(y.astype(int), np.float32([[3, 0]] * 100))))
    assert "accuracy, 0.9700, is no better" in "\n".join(lines)
    assert "no better" not in "\n".join(head.verdict(head.score(Judged(y * 1, np.eye(2)[y * 1]))))
    flat = Numbers([0.0], [1.0])
    metrics = flat.score(Judged(np.float32([[1], [3]]), np.float32([[2], [2]])))
    assert metrics["r2"] == 0 and "no better" in flat.verdict(metrics | {"rmse": 1.0})[-1]


def test_options_make_the_head():
    y = ["stayed"] * 6 + ["churned"] * 2
    assert head_for(y).positive == 0 and head_for(["yes", "yes", "no"]).positive == 1
    assert head_for(y, class_weights="balanced").weights == pytest.approx([2, 2 / 3])
    assert head_for(y, class_weights={"Stayed": 3.0}).weights == [1, 3]
    assert head_for([[1, 1], [0, 1], [0, 0]], class_weights="balanced").weights == [2, 0.5]
    with pytest.raises(ValueError, match=r"class_weights has the label 'left'"):
        head_for(y, class_weights={"left": 2.0})
    with pytest.raises(ValueError, match="threshold does not apply to 3 classes"):
        head_for(list("abc"), threshold="f1")


def test_an_ensemble_is_weighted_by_member_and_averaged_in_probability():
    members = np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
    y, head = np.array([0, 1, 1, 0, 1]), Classes(["a", "b"], weights=[1.0, 4.0])
    chances = special.softmax(members, axis=-1)
    want = -np.log(chances[np.arange(5), :, y]) * np.array([1, 4])[y, None]
    np.testing.assert_allclose(head.losses(members, y, training=True), want, rtol=1e-5)
    np.testing.assert_allclose(np.exp(jax.jit(head.combine)(members)), chances.mean(1), rtol=1e-5)
    got = special.expit(jax.jit(Labels(["a", "b"]).combine)(members))
    np.testing.assert_allclose(got, special.expit(members).mean(1), rtol=1e-5)


@pytest.mark.parametrize(("share", "is_advised"), [(0.5, False), (0.9, True)])
def test_a_threshold_is_advised_only_where_a_class_is_rare(share, is_advised):
    head, y = Classes(["cat", "ship"]), (np.arange(100) >= 100 * share).astype(int)
    always_cat = np.stack([np.full(100, 5.0), y], axis=1)
    lines = head.verdict(head.score(Judged(y, always_cat)))
    assert any("no better" in line for line in lines)
    assert any("rare examples" in line for line in lines) == is_advised
