{# A work-item holds one vector of channels of one square in its registers. #}
{% import "common/square.cl" as common with context %}
const idx item = (idx)worker * {{ size }} + get_local_id(0);
if (item >= {{ c(items) }}) return;
{{ common.square() }}
