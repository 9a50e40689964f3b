"""From the heart table to a certified miss rate, by hospital and sex. Needs pandas and the extra "report".

The table is heart-disease.csv, as docs/results/data.md describes. Its patients were diagnosed at four hospitals, and
published by A. Janosi, W. Steinbrunn, M. Pfisterer and R. Detrano.

python examples/heart.py DATA_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from posthocdir import DirichletDistiller, make_pipeline

if len(sys.argv) < 2:
    sys.exit(__doc__)
table = pd.read_csv(Path(sys.argv[1]) / "heart-disease.csv").sample(frac=1, random_state=0)
y = np.where(table.pop("HeartDisease") > 0, "sick", "well")
train, held, test = np.split(np.arange(len(y)), [len(y) * 3 // 10, len(y) * 8 // 10])

numbers = (SimpleImputer(strategy="median"), ["Age", "trestbps", "thalch", "oldpeak"])
words = (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["sex", "cp", "restecg", "slope", "thal"])
uq = make_pipeline(make_column_transformer(numbers, words), DirichletDistiller(random_state=0))
uq.fit(table.iloc[train], y[train])


def certify(title: str, by: pd.Series | None) -> None:
    """With 80% confidence, at most 15% of the sick get a set without "sick", in each subgroup."""
    levels = {"sick": 0.85, "well": 0.6}
    uq.conformalize((table.iloc[held], y[held]), levels, confidence=0.8, by=None if by is None else by.iloc[held])
    sets, rule = uq.predict_set(table.iloc[test]), uq[-1].conformal_
    missed = pd.Series(~sets[:, 0])[y[test] == "sick"].groupby(table["sex"].iloc[test].to_numpy()[y[test] == "sick"])
    print(f"\n{title}. Binding: {rule.get('binding', '-')}. Too few rows: {len(rule.get('too_few', []))} cells.")
    print(*(f"Missed {rows.sum()} of {len(rows)} sick, {sex.lower()}." for sex, rows in missed), end=" ")
    print(f"{sets.all(1).mean():.0%} of the sets hold both classes.")


certify("Over all patients", None)
certify("By hospital and sex", table["dataset"] + ", " + table["sex"])  # it warns: no hospital has enough sick women
subgroup = ("men, " + table["dataset"]).where(table["sex"] == "Male", "women")
certify("Men by hospital, and women together", subgroup)

Path("output").mkdir(exist_ok=True)
print("\nWrote", uq.report((table.iloc[test], y[test]), by=subgroup.iloc[test]).save("output/heart-report.html"))
