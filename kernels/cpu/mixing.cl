{# Each work-item takes an equal, contiguous share of the squares, a vector of channels at a time. #}
{% import "common/square.cl" as common with context %}
const widest items = {{ c(items) }};
const idx first = items * get_global_id(0) / get_global_size(0), last = items * (get_global_id(0) + 1) / get_global_size(0);
AS_WRITTEN for (idx item = first; item < last; item++) {
    {{ common.square("#pragma unroll 1\nAS_WRITTEN") }}
}
