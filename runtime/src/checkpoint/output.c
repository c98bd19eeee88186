/* Turns a stream of bytes into aligned writes, and keeps its CRC. */
#include "writer.h"

void fstep_give_up(fstep_writer *writer, fstep_reason reason, const char *subject) {
    if (writer->status == FSTEP_OK) {
        writer->status = fstep_fail(writer->error, reason, subject);
    }
}

static void sum_up(fstep_writer *writer, const uint8_t *data, size_t size) {
    writer->crc =
        fstep_crc(writer->kernel, writer->crc, data + writer->summed, size - writer->summed);
    writer->summed = size;
}

uint32_t fstep_end_crc(fstep_writer *writer) {
    sum_up(writer, writer->medium->buffer, writer->buffered);
    const uint32_t crc = writer->crc;
    writer->crc = 0;
    return crc;
}

/* Writes the last `size` bytes before the position. */
static void emit(fstep_writer *writer, const void *data, size_t size) {
    const fstep_medium *medium = writer->medium;
    sum_up(writer, data, size);
    if (!medium->write(medium->context, medium->origin + writer->position - size, data, size)) {
        fstep_give_up(writer, FSTEP_WRITE_FAILED, FSTEP_THE_FILE);
    }
    writer->buffered = writer->summed = 0;
}

void fstep_put(fstep_writer *writer, const void *data, size_t size) {
    const fstep_medium *medium = writer->medium;
    if (!medium) {
        writer->position = fstep_add(writer->position, size);
        return;
    }
    const size_t full = medium->buffer_size - medium->buffer_size % fstep_unit(medium->write_size);
    for (const uint8_t *next = data; size && writer->status == FSTEP_OK;) {
        const size_t piece = fstep_min(size, full - writer->buffered);
        writer->position += piece;
        if (piece == full) { /* no need for a copy */
            emit(writer, next, full);
        } else {
            __builtin_memcpy((uint8_t *)medium->buffer + writer->buffered, next, piece);
            if ((writer->buffered += piece) == full) {
                emit(writer, medium->buffer, full);
            }
        }
        next += piece;
        size -= piece;
    }
}

void fstep_pad(fstep_writer *writer, char filler, size_t power_of_two) {
    for (size_t missing = -writer->position & (power_of_two - 1); missing; --missing) {
        fstep_put(writer, &filler, 1);
    }
}

void fstep_finish(fstep_writer *writer) {
    const fstep_medium *medium = writer->medium;
    while (writer->status == FSTEP_OK && writer->buffered % fstep_unit(medium->write_size)) {
        fstep_put(writer, "\xFF", 1);
    }
    if (writer->status == FSTEP_OK && writer->buffered) {
        emit(writer, medium->buffer, writer->buffered);
    }
    if (writer->status == FSTEP_OK && !fstep_sync(medium)) {
        fstep_give_up(writer, FSTEP_WRITE_FAILED, FSTEP_THE_FILE);
    }
}
