"""The settings under which LoadGen can find a run valid, and the next to try when it does not."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnxcl.errors import InputError

SCENARIOS = ("SingleStream", "Offline", "Server")
ATTEMPTS = 5
# The fewest with which LoadGen trusts a 90th and a 99th percentile.
_FEWEST_QUERIES = {"SingleStream": 64, "Offline": 1, "Server": 459}
_LOAD = 0.7  # a server's first rate as a fraction of its capacity, and each next rate as one of the last
_SWAMPED = 0.2  # with this fraction of its queries late, the rate is halved instead
_SURPLUS = 1.25  # an offline run ends too soon unless LoadGen expects more than we deliver
_BOUND, _CALLS_IN_BOUND = 0.1, 10  # LoadGen's own default, in seconds; a slow model gets more


@dataclass(frozen=True)
class Demands:
    seconds: float  # that a run lasts at least
    qps: float | None = None  # of Server
    latency_ms: float | None = None  # which 99% of Server's queries must meet

    def __post_init__(self) -> None:
        for flag, value in (("--qps", self.qps), ("--latency-ms", self.latency_ms)):
            if value is not None and not 0 < value < 1e9:
                raise InputError(f"{flag} must be a positive number below a billion, not {value}.")


def scenarios_named(names: list[str]) -> list[str]:
    known = {name.lower(): [name] for name in SCENARIOS} | {"all": list(SCENARIOS)}
    try:
        return list(dict.fromkeys(x for name in names for x in known[re.sub("[-_ ]", "", name.lower())]))
    except KeyError as error:
        raise InputError(f"There is no scenario {error}. Choose from: {', '.join(SCENARIOS)}, all.") from None


def first_settings(scenario: str, demands: Demands, call: float, batch: int) -> dict[str, float]:
    """`call` is the seconds that `batch` samples take."""
    settings: dict[str, float] = {
        "min_duration_ms": math.ceil(demands.seconds * 1e3),
        "min_query_count": _FEWEST_QUERIES[scenario],
    }
    if scenario == "SingleStream":
        return settings | {"single_stream_expected_latency_ns": math.ceil(call * 1e9)}
    if scenario == "Offline":
        return settings | {"min_query_count": batch, "offline_expected_qps": _SURPLUS * batch / call}
    bound = demands.latency_ms / 1e3 if demands.latency_ms else max(_BOUND, _CALLS_IN_BOUND * call)
    rate = demands.qps or _LOAD * batch / call
    return settings | {"server_target_qps": rate, "server_target_latency_ns": math.ceil(bound * 1e9)}


def next_settings(
    scenario: str, demands: Demands, last: Mapping[str, float], log: Mapping[str, Any]
) -> dict[str, float] | None:
    """The settings to try after an invalid run, or None if none can help."""
    if scenario == "Offline":
        rate = max(last["offline_expected_qps"], log["result_samples_per_second"])
        return {**last, "offline_expected_qps": _SURPLUS * rate}
    if scenario != "Server" or log["result_min_latency_ns"] > last["server_target_latency_ns"]:
        return None
    wanted = re.search(r"at least (\d+) more", log["early_stopping_result"])
    if wanted and log["result_perf_constraints_met"] and last["min_query_count"] == _FEWEST_QUERIES[scenario]:
        # Few enough were late, but too few ran for LoadGen to be sure of that.
        return {**last, "min_query_count": 2 * (log["result_query_count"] + int(wanted[1]))}
    if demands.qps:
        return None
    is_swamped = log["result_overlatency_query_count"] > _SWAMPED * log["result_query_count"]
    rate = (0.5 if is_swamped else _LOAD) * min(last["server_target_qps"], log["result_completed_samples_per_sec"])
    return {**last, "server_target_qps": rate, "min_query_count": _FEWEST_QUERIES[scenario]}


def why_invalid(settings: Mapping[str, float], log: Mapping[str, Any]) -> str:
    if not log.get("result_perf_constraints_met", True):
        bound, best = settings["server_target_latency_ns"], log["result_min_latency_ns"]
        late = f"{log['result_overlatency_query_count']} of {log['result_query_count']} queries were late, over 1%"
        if best > bound:
            return f"{late}. Even the fastest took {best / 1e6:.3g} ms: raise --latency-ms."
        return f"{late}. Try a --qps below {settings['server_target_qps']:.4g}, or raise --latency-ms."
    said = f"{log.get('result_invalid_reason', '')} {log.get('early_stopping_result', '')}"
    return f"LoadGen says: {' '.join(said.replace('*', '').split())}"
