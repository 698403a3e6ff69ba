// Runs the kernels in a process of their own, so that they can be built for Arm, emulated or sanitized.
// For each call: read the buffers' sizes, write their addresses, read them and the program, write the fault and them.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

extern const Isa ISA;

static void read_into(void *bytes, int64_t size) {
    if (fread(bytes, 1, size, stdin) != (size_t)size) _Exit(1);
}

static void *receive(int64_t *size) {
    if (fread(size, sizeof *size, 1, stdin) != 1) _Exit(0);
    void *bytes = malloc(*size);
    read_into(bytes, *size);
    return bytes;
}

static void send(const void *bytes, int64_t size) {
    fwrite(&size, sizeof size, 1, stdout);
    fwrite(bytes, 1, size, stdout);
    fflush(stdout);
}

int main(void) {
    Pool *pool = pool_create(3);
    send(&ISA.tile_width, sizeof ISA.tile_width);
    for (;;) {
        int64_t size, *sizes = receive(&size), count = size / sizeof *sizes;
        void *buffers[count];
        for (int i = 0; i < count; i++) buffers[i] = malloc(sizes[i]); // exact, so that AddressSanitizer sees any overrun
        send(buffers, sizeof buffers);
        for (int i = 0; i < count; i++) read_into(buffers[i], sizes[i]);
        int64_t *program = receive(&size);
        Fault fault = run_program(&ISA, pool, program, size / sizeof *program);
        send(fault ? fault : "", fault ? strlen(fault) : 0);
        for (int i = 0; i < count; i++) send(buffers[i], sizes[i]), free(buffers[i]);
        free(program);
        free(sizes);
    }
}
