{# Fetching a product's sides on their way to local memory. The template declares `along`, and `at`, which counts vectors.
   Halves are converted only when they are put there, or the products would wait for their loads. #}
{% set fours = tile.depth // 4 %}
{% set counters = {"left": "k" if readings.left == "along" else "m", "right": "k" if readings.right == "along" else "n"} %}
{% set as_stored = {"left": hooks.halves("left", counters.left), "right": hooks.halves("right", counters.right)} %}

{# `line` is m or n. The tile starts at the `first` of the side's `lines`, and repeats the last where it reaches beyond. #}
{% macro load(to, side, line, first, width, lines) %}
{% if readings[side] == "along" %}
    const idx {{ line }} = MIN({{ first }} * {{ width }} + at / {{ fours }}, {{ c(lines - 1) }}), k = along * {{ fours }} + at % {{ fours }};
{% else %}
    const idx {{ line }} = MIN({{ first }} * {{ width // 4 }} + at % {{ width // 4 }}, {{ c(lines // 4 - 1) }}), k = along * {{ tile.depth }} + at / {{ width // 4 }};
{% endif %}
    {{ (hooks.load_halves if as_stored[side] else hooks.load)(to, side, counters[side]) }}
{% endmacro %}
