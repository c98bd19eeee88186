/* Turns a stream of bytes into aligned writes, and keeps its CRC. */
#include "writer.h"

static void sum_up(fstep_writer *writer, const uint8_t *data) {
    const size_t size = writer->buffered;
    writer->crc =
        fstep_crc(writer->crc_method, writer->crc, data + writer->summed, size - writer->summed);
    writer->summed = size;
}

uint32_t fstep_end_crc(fstep_writer *writer) {
    sum_up(writer, writer->medium->buffer);
    const uint32_t crc = writer->crc;
    writer->crc = 0;
    return crc;
}

/* Writes the bytes that wait. `data` is the buffer, or stands in for it. */
static void emit(fstep_writer *writer, const void *data) {
    const fstep_medium *medium = writer->medium;
    const size_t size = writer->buffered;
    sum_up(writer, data);
    if (!medium->write(medium->context, medium->origin + writer->position - size, data, size)) {
        writer->fault = FSTEP_WRITE_FAILED;
    }
    writer->buffered = writer->summed = 0;
}

void fstep_put(fstep_writer *writer, const void *data, size_t size) {
    const fstep_medium *medium = writer->medium;
    if (!medium) {
        writer->position = fstep_add(writer->position, size);
        return;
    }
    for (const uint8_t *next = data; size && !writer->fault;) {
        const size_t piece = fstep_min(size, writer->capacity - writer->buffered);
        uint8_t *const room = (uint8_t *)medium->buffer + writer->buffered;
        const bool direct = !FSTEP_COMPACT && medium->direct_writes && piece == writer->capacity;
        if (!direct && next != room) {
            __builtin_memcpy(room, next, piece);
        }
        writer->position += piece;
        if ((writer->buffered += piece) == writer->capacity) {
            emit(writer, direct ? next : medium->buffer);
        }
        next += piece;
        size -= piece;
    }
}

/* Gathers straight into the buffer, but for a value that straddles its end. */
void fstep_put_strided(fstep_writer *writer, const fstep_part *part) {
    for (size_t done = 0, piece; done < part->bytes && !writer->fault; done += piece) {
        uint8_t value[8];
        const size_t room = (writer->capacity - writer->buffered) / part->width * part->width;
        uint8_t *const packed = room ? (uint8_t *)writer->medium->buffer + writer->buffered : value;
        piece = fstep_min(part->bytes - done, room ? room : part->width);
        fstep_copy_part(FSTEP_GATHER, part, done, piece, packed);
        fstep_put(writer, packed, piece);
    }
}

void fstep_pad(fstep_writer *writer, char filler) {
    for (size_t missing = -writer->position % 8; missing; --missing) {
        fstep_put(writer, &filler, 1);
    }
}

void fstep_finish(fstep_writer *writer) {
    const fstep_medium *medium = writer->medium;
    while (!writer->fault && writer->buffered % fstep_unit(medium->write_size)) {
        fstep_put(writer, "\xFF", 1);
    }
    if (!writer->fault && writer->buffered) {
        emit(writer, medium->buffer);
    }
    if (!writer->fault && !fstep_sync(medium)) {
        writer->fault = FSTEP_WRITE_FAILED;
    }
}
