// Prints the instruction sets that program.c finds on an Arm processor. Their kernels are left out.
#include <stdio.h>

#include "program.h"

const Isa neon_isa = {"neon"}, portable_isa = {"portable"};

int main(void) {
    for (int i = 0; supported_isa(i); i++) puts(supported_isa(i)->name);
}
