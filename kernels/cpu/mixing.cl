{# Each work-item takes an equal, contiguous share of the squares, a vector of channels at a time. #}
{% import "common/square.cl" as common with context %}
const widest items = {{ c(items) }};
const idx first = items * worker / workers, last = items * (worker + 1) / workers;
AS_WRITTEN for (idx item = first; item < last; item++) {
    {{ common.square() }}
}
