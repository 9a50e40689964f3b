"""A table with mixed columns and missing values, through a ColumnTransformer. Needs pandas and the extra "report".

python examples/tabular_pipeline.py
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import load_breast_cancer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder

from posthocdir import DirichletDistiller, make_pipeline

# The Wisconsin breast cancer table, roughened: one column becomes words, and 3% of the cells go missing
data = load_breast_cancer(as_frame=True)
X, y = data.data.filter(regex="mean|worst"), data.target_names[data.target]
X = X.assign(**{"mean texture": pd.qcut(X["mean texture"], 3, labels=["smooth", "medium", "coarse"])})
X = X.mask(np.random.default_rng(0).random(X.shape) < 0.03)
X_train, X_rest, y_train, y_rest = train_test_split(X, y, train_size=0.5, stratify=y, random_state=0)
X_val, X_test, y_val, y_test = train_test_split(X_rest, y_rest, train_size=0.5, stratify=y_rest, random_state=0)

columns = make_column_transformer(
    (SimpleImputer(strategy="median"), make_column_selector(dtype_include="number")),
    (OneHotEncoder(handle_unknown="ignore"), ["mean texture"]),
)
pipeline = make_pipeline(columns, DirichletDistiller(random_state=0))
pipeline.fit(X_train, y_train, validation=(X_val, y_val))
print(f"Accuracy: {pipeline.score(X_test, y_test):.1%}")

# Two slips that a feed of data can make without breaking its schema
slips = {
    "areas ten times too large": X_test.assign(**(10 * X_test.filter(like="area"))),
    "radius and perimeter swapped": X_test.assign(
        **{"mean radius": X_test["mean perimeter"], "mean perimeter": X_test["mean radius"]}
    ),
}
print(f"Flagged among the test rows: {pipeline.predict_uncertainty(X_test).is_ood.mean():.0%}")
for name, rows in slips.items():
    flagged, auroc = pipeline.predict_uncertainty(rows).is_ood.mean(), pipeline.score_ood(X_test, rows).auroc
    print(f"  with {name}: {flagged:.0%} (AUROC {auroc:.3f})")

Path("output").mkdir(exist_ok=True)
pipeline.report((X_test, y_test), ood=slips).save("output/tabular-report.html")
print("Saved output/tabular-report.html")
