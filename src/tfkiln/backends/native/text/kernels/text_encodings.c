#include "text_encodings.h"

#include "sizes.h"
#include "text_wire.h"

KILN_API kiln_status kiln_count_raw_elements(kiln_text *text, int64_t count, const kiln_handle *x, int64_t width,
                                             int64_t *elements) {
    const int64_t bytes = count ? kiln_length_of(x[0]) : 0;
    for (int64_t i = 1; i < count; i++)
        if (kiln_length_of(x[i]) != bytes)
            return kiln_refuse(text, "all strings must have one length, but string %lld has %lld bytes and not %lld",
                               (long long)i, (long long)kiln_length_of(x[i]), (long long)bytes);
    *elements = bytes / width;
    if (bytes % width == 0) return KILN_OK;
    return kiln_refuse(text, "%lld bytes do not divide into elements of %lld", (long long)bytes, (long long)width);
}

typedef struct {
    const kiln_handle *x;
    int64_t bytes, swapped;
    uint8_t *y;
} raw_job;

static kiln_status decode_raw_row(const kiln_text *text, const void *job, int64_t index) {
    const raw_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]);
    const int64_t copied = kiln_size_min(x.size, self->bytes);
    uint8_t *row = self->y + index * self->bytes;
    memcpy(row, x.data, (size_t)copied);
    memset(row + copied, 0, (size_t)(self->bytes - copied));
    for (int64_t at = 0; self->swapped > 1 && at < copied; at += self->swapped)
        for (uint8_t *low = row + at, *high = low + self->swapped - 1; low < high; low++, high--) {
            const uint8_t byte = *low;
            *low = *high, *high = byte;
        }
    return KILN_OK;
}

KILN_API kiln_status kiln_decode_raw(kiln_text *text, int64_t count, const kiln_handle *x, int64_t bytes,
                                     int64_t swapped, void *y) {
    const double cycles = (double)count * (20 + (double)bytes * (swapped > 1 ? 1 : 0.05));
    return kiln_each_item(text, decode_raw_row, &(raw_job){x, bytes, swapped, y}, count, cycles);
}

/* Base64 */

static const char base64_alphabet[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";

typedef struct {
    const kiln_handle *x;
    bool pads;
    uint8_t values[256]; /* 255 for the bytes that are not in the alphabet. */
} base64_job;

static kiln_status compose_from_base64(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const base64_job *self = job;
    kiln_string x = kiln_read(text, self->x[index]);
    if (x.size && x.size % 4 == 0 && x.data[x.size - 1] == '=') x.size -= x.data[x.size - 2] == '=' ? 2 : 1;
    if (x.size && x.data[x.size - 1] == '=')
        return kiln_refuse(text, "this Base64 has the wrong number of = at its end");
    if (x.size % 4 == 1) return kiln_refuse(text, "the length of Base64 cannot be one more than a multiple of four");
    uint8_t *to = kiln_extend(out, x.size * 3 / 4), seen = 0;
    for (int64_t at = 0; at < x.size; at += 4) {
        const int64_t digits = kiln_size_min(x.size - at, 4);
        uint32_t group = 0;
        KILN_UNROLL
        for (int i = 0; i < 4; i++) {
            const uint8_t value = i < digits ? self->values[x.data[at + i]] : 0;
            seen |= value;
            group = group << 6 | value;
        }
        *to++ = (uint8_t)(group >> 16);
        if (digits > 2) *to++ = (uint8_t)(group >> 8);
        if (digits > 3) *to++ = (uint8_t)group;
    }
    if (seen < 64) return KILN_OK;
    return kiln_refuse(text, "%s is not Base64 with - and _, as base64.urlsafe_b64encode writes it",
                       kiln_quoted(x).text);
}

KILN_API kiln_status kiln_decode_base64(kiln_text *text, int64_t count, const kiln_handle *x, kiln_handle *y) {
    base64_job job = {.x = x};
    memset(job.values, 255, sizeof job.values);
    for (uint8_t value = 0; value < 64; value++)
        job.values[(uint8_t)base64_alphabet[value]] = value;
    return kiln_compose(text, compose_from_base64, &job, count, kiln_text_cycles(x, count, 20, 2), x, 0, y);
}

static kiln_status compose_base64(const kiln_text *text, const void *job, int64_t index, kiln_writer *out) {
    const base64_job *self = job;
    const kiln_string x = kiln_read(text, self->x[index]);
    const int64_t digits = (x.size * 4 + 2) / 3, size = self->pads ? (digits + 3) / 4 * 4 : digits;
    uint8_t *to = kiln_extend(out, size);
    if (!to) return KILN_OK;
    for (int64_t digit = 0; digit < digits; digit++) {
        const int64_t at = digit * 6 / 8;
        const unsigned pair = (unsigned)x.data[at] << 8 | (at + 1 < x.size ? x.data[at + 1] : 0u);
        to[digit] = (uint8_t)base64_alphabet[pair >> (10 - digit * 6 % 8) & 63];
    }
    memset(to + digits, '=', (size_t)(size - digits));
    return KILN_OK;
}

KILN_API kiln_status kiln_encode_base64(kiln_text *text, int64_t count, const kiln_handle *x, bool pads,
                                        kiln_handle *y) {
    const base64_job job = {.x = x, .pads = pads};
    return kiln_compose(text, compose_base64, &job, count, kiln_text_cycles(x, count, 20, 3), NULL, 0, y);
}

/* WAV. TensorFlow reads chunks one after another, without the padding that the format puts after an odd size. */

static const char wav_cut_short[] = "the WAV file is cut short";

static bool read_chunk_header(kiln_string *reader, const uint8_t **name, int64_t *size) {
    kiln_string header;
    if (!kiln_read_bytes(reader, 8, &header)) return false;
    *name = header.data, *size = (int64_t)kiln_little_endian(header.data + 4, 4);
    return true;
}

static bool may_precede_format(const uint8_t *name) {
    for (const char *known = "JUNKbextiXMLqltymextlevllinkaxml"; *known; known += 4)
        if (memcmp(name, known, 4) == 0) return true;
    return false;
}

/* Each of these gives what is wrong, or NULL. */
static const char *read_wav_format(kiln_string *reader, int64_t *channels, int64_t *rate) {
    kiln_string bytes;
    if (!kiln_read_bytes(reader, 12, &bytes) || memcmp(bytes.data, "RIFF", 4) || memcmp(bytes.data + 8, "WAVE", 4))
        return "the string is not a WAV file";
    const uint8_t *name;
    int64_t size;
    for (;;) {
        if (!read_chunk_header(reader, &name, &size)) return wav_cut_short;
        if (memcmp(name, "fmt ", 4) == 0) break;
        if (!may_precede_format(name)) return "the WAV file has an unknown chunk before its format";
        if (!kiln_read_bytes(reader, size, &bytes)) return wav_cut_short;
    }
    if (size != 16 && size != 18) return "only 16-bit PCM WAV files can be decoded";
    if (!kiln_read_bytes(reader, size, &bytes)) return wav_cut_short;
    *channels = (int64_t)kiln_little_endian(bytes.data + 2, 2), *rate = (int64_t)kiln_little_endian(bytes.data + 4, 4);
    if (kiln_little_endian(bytes.data, 2) != 1 || kiln_little_endian(bytes.data + 14, 2) != 16 || !*channels)
        return "only 16-bit PCM WAV files can be decoded";
    const bool adds_up = (int64_t)kiln_little_endian(bytes.data + 12, 2) == 2 * *channels &&
                         (int64_t)kiln_little_endian(bytes.data + 8, 4) == 2 * *channels * *rate;
    return adds_up ? NULL : "the WAV file's sizes disagree with its rate and its channels";
}

static const char *find_wav_samples(kiln_string reader, int64_t frame_bytes, kiln_string *samples) {
    bool is_found = false;
    while (reader.size) {
        const uint8_t *name;
        int64_t size;
        if (!read_chunk_header(&reader, &name, &size) || size > INT32_MAX) return wav_cut_short;
        if (memcmp(name, "data", 4)) {
            kiln_advance(&reader, kiln_size_min(size, reader.size));
            continue;
        }
        if (is_found) return "the WAV file has two chunks of samples";
        if (!kiln_read_bytes(&reader, size - size % frame_bytes, samples)) return wav_cut_short;
        is_found = true;
    }
    return is_found ? NULL : "the WAV file lacks its samples";
}

KILN_API kiln_status kiln_open_wav(kiln_text *text, const kiln_handle *file, int64_t *facts, kiln_handle *samples) {
    kiln_string reader = kiln_read(text, *file), found = {reader.data, 0};
    const char *problem = read_wav_format(&reader, &facts[1], &facts[2]);
    if (problem || (problem = find_wav_samples(reader, 2 * facts[1], &found))) return kiln_refuse(text, "%s", problem);
    facts[0] = found.size / (2 * facts[1]);
    *samples = kiln_substring(text, *file, found);
    return KILN_OK;
}

KILN_INLINE float wav_sample(const uint8_t *samples, int64_t at) {
    return (float)(int16_t)kiln_little_endian(samples + 2 * at, 2) * 0x1p-15f;
}

KILN_API kiln_status kiln_decode_wav(kiln_text *text, const int64_t *facts, const kiln_handle *samples, int64_t frames,
                                     int64_t channels, float *y) {
    const uint8_t *from = kiln_read(text, *samples).data;
    const int64_t heard = kiln_size_min(facts[0], frames), recorded = facts[1];
    if (channels == recorded)
        for (int64_t at = 0; at < heard * channels; at++)
            y[at] = wav_sample(from, at);
    else
        for (int64_t frame = 0; frame < heard; frame++)
            for (int64_t channel = 0; channel < channels; channel++)
                y[frame * channels + channel] =
                    wav_sample(from, frame * recorded + kiln_size_min(channel, recorded - 1));
    memset(y + heard * channels, 0, (size_t)((frames - heard) * channels) * sizeof *y);
    return KILN_OK;
}
