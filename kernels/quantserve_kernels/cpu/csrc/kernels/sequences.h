// Which of a step's rows belong to which sequence.
#pragma once

#include "vector.h"

typedef struct { const int32_t *starts; int64_t count, rows; } Sequences;

INLINE int64_t length_of(Sequences sequences, int64_t s) { return sequences.starts[s + 1] - sequences.starts[s]; }

static Fault check_sequences(Sequences sequences) {
    bool ordered = sequences.starts[0] == 0 && sequences.starts[sequences.count] <= sequences.rows;
    for (int64_t s = 0; s < sequences.count; s++) ordered &= length_of(sequences, s) >= 0;
    return ordered ? NULL : "the sequences do not fit the step's rows";
}
