"""A run's JSON files as the fields that a report shows, converted so that a wrong type raises."""

import numpy as np

from foresail.reporting.statistics import describe_difference
from foresail.runs.layout import COMPARISON, MODEL_CHECK
from foresail.runs.migrations import Json


def _convert_traces(data: Json) -> list[dict[str, np.ndarray]]:
    traces = [{str(k): np.array(x, float) for k, x in trace.items()} for trace in data["traces"]]
    if any(x.shape != (len(trace["step"]),) for trace in traces for x in trace.values()):
        raise ValueError("the series of a trace differ in length")
    return [traces[0], traces[1]]


def _convert_comparison(data: Json) -> Json:
    means = [
        {"return": x["mean_return"]} | x.get("mean_info", {}) for x in (data, data["baseline"])
    ]
    return {
        "name": str(data["name"]),
        "summary": f"{describe_difference(data)}. Each ran {int(data['episodes'])} episodes.",
        "means": {str(key): [float(x.get(key, 0)) for x in means] for key in means[0]},
        "traces": _convert_traces(data),
    }


def _convert_model_check(data: Json) -> Json:
    errors = [list(map(float, data[name])) for name in ("errors", "constant_errors")]
    curves = [{"step": np.arange(1, len(x) + 1), "error by horizon": x} for x in errors]
    return {"errors": curves, "traces": _convert_traces(data)}


CONVERTERS = {COMPARISON: _convert_comparison, MODEL_CHECK: _convert_model_check}
