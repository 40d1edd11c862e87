"""Evaluation of predictions: scores, trivial baselines, audits, comparisons, figures, reports and human ratings."""
