"""Reports and decisions, as calls on an estimator."""


class ReportingMixin:
    pass
