{# One work-item clears the places, and then writes each position to its place in turn. #}
AS_WRITTEN for (idx place = 0; place < {{ c(places) }}; place++) {{ result }}[place] = -1;
AS_WRITTEN for (idx position = 0; position < {{ c(positions) }}; position++) {
    idx place;
    {{ load }}
    {{ result }}[place] = position;
}
